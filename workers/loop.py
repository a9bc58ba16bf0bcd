"""The worker's event loop: descriptors, signals, and slow jobs done in a thread."""

import os
import select
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from math import ceil


class Loop:
    def __init__(self) -> None:
        self._poll = select.poll()
        self._readers: dict[int, Callable[[], object]] = {}
        self._callbacks: deque[Callable[[], object]] = deque()  # of jobs that have ended
        self._signals: deque[int] = deque()
        self._wakeup_read_end, self._wakeup_write_end = os.pipe()
        os.set_blocking(self._wakeup_write_end, False)
        self.watch(self._wakeup_read_end, self._woken)

    def catch(self, signals: Iterable[int]) -> None:
        """Keep these signals for `next_signal`. They end a `wait`, and so does a child's exit."""
        signal.set_wakeup_fd(self._wakeup_write_end, warn_on_full_buffer=False)
        for number in signals:
            signal.signal(number, lambda number, _: self._signals.append(number))
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.siginterrupt(signal.SIGCHLD, False)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # a mask is inherited, and passed on

    def next_signal(self) -> signal.Signals | None:
        return signal.Signals(self._signals.popleft()) if self._signals else None

    def watch(self, descriptor: int, reader: Callable[[], object]) -> None:
        """Call `reader` when there is input. It must not block, since it may be called in vain."""
        self._readers[descriptor] = reader
        self._poll.register(descriptor, select.POLLIN)

    def unwatch(self, descriptor: int) -> None:
        if self._readers.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def defer(
        self, job: Callable[[], object], then: Callable[[BaseException | None], object]
    ) -> None:
        """Do `job` in a thread, and call `then` from the loop with whatever it raised, or None."""

        def run() -> None:
            try:
                job()
            except BaseException as error:
                self._call_soon(partial(then, error))
            else:
                self._call_soon(partial(then, None))

        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError as error:  # the limit on processes or on memory
            self._call_soon(partial(then, error))

    def wait(self, seconds: float) -> None:
        for descriptor, _ in self._poll.poll(ceil(max(0, seconds) * 1000)):
            if reader := self._readers.get(descriptor):
                reader()

    def _call_soon(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        with suppress(BlockingIOError):  # a full pipe wakes the loop too
            os.write(self._wakeup_write_end, b"\0")

    def _woken(self) -> None:
        os.read(self._wakeup_read_end, 4096)
        while self._callbacks:
            self._callbacks.popleft()()
