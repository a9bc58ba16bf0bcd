"""The master's threads: none dies unnoticed, and none takes a signal meant for the main thread."""

import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# For waits in a user's thread. Python runs a signal's handler only once the main thread wakes, and
# the kernel may have given the signal to a thread of some library.
WAKE_SECONDS = 0.25
_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2

Job = Callable[[], object]
Failed = Callable[[BaseException], object]


def start_thread(name: str, job: Job, failed: Failed) -> threading.Thread:
    """`failed` is told of whatever `job` raises.

    The thread blocks signals. After Ctrl-Z, the kernel hands a pending one to whichever thread
    wakes first, and a main thread that waits for a lock would never learn of it.
    """

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            job()
        except BaseException as error:
            failed(error)

    thread = threading.Thread(target=run, name=f"farm-{name}", daemon=True)
    thread.start()
    return thread


@contextmanager
def taking_signals() -> Iterator[None]:
    """For code that may start processes, which would inherit the blocked signals."""
    before = signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Lane:
    """Runs jobs one after another, on threads that are started as they are needed.

    With a `width` above 1, a job that has run for `patience` seconds no longer holds up the next.
    `failed` is told of whatever a job raises, and the lane goes on.
    """

    def __init__(self, name: str, failed: Failed, width: int = 1, patience: float = 0.0) -> None:
        self._name, self._failed, self._width, self._patience = name, failed, width, patience
        self._jobs: deque[Job] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._latest = 0  # the thread that began the latest job
        self._next_at = 0.0  # when another may begin beside that one
        self._is_timed = False  # an idle thread waits for that moment
        self._is_closed = False
        if sys.version_info[:2] == (3, 12):  # it starts none in `atexit`, where a run may finish
            self._start()

    def run(self, job: Job) -> None:
        with self._changed:
            if not self._is_closed:
                self._jobs.append(job)
                self._call_thread()

    def close(self, finish: bool) -> None:
        """Take no more jobs. Without `finish`, those that have not begun are dropped."""
        with self._changed:
            self._is_closed = True
            if not finish:
                self._jobs.clear()
            self._changed.notify_all()

    def join(self, seconds: float = float("inf")) -> None:
        """Wait for the threads of a closed lane to end, unless this is one of them."""
        deadline = time.monotonic() + seconds
        for thread in () if threading.current_thread() in self._threads else self._threads:
            while thread.is_alive() and time.monotonic() < deadline:
                thread.join(WAKE_SECONDS)

    def _call_thread(self) -> None:
        if not self._idle and len(self._threads) < self._width:
            self._start()
        elif not self._is_timed:
            self._changed.notify()

    def _start(self) -> None:
        try:
            self._threads.append(start_thread(self._name, self._work, self._failed))
            self._idle += 1
        except RuntimeError:  # there can be no more threads, so jobs must wait their turn
            if not self._threads:
                raise

    def _work(self) -> None:
        while job := self._take():
            try:
                job()
            except BaseException as error:
                self._failed(error)
            del job  # or what it holds would be kept until the next one
            with self._changed:
                self._idle += 1
                if self._latest == threading.get_ident():
                    self._next_at = 0.0
                    if self._is_timed and not self._jobs:
                        self._changed.notify_all()

    def _take(self) -> Job | None:
        with self._changed:
            while not self._jobs or (seconds := self._next_at - time.monotonic()) > 0:
                if self._is_closed and not self._jobs:
                    self._changed.notify_all()
                    return None
                if self._jobs and not self._is_timed:
                    self._is_timed = True
                    self._changed.wait(seconds)
                    self._is_timed = False
                else:
                    self._changed.wait()
            self._idle -= 1
            self._latest, self._next_at = threading.get_ident(), time.monotonic() + self._patience
            job = self._jobs.popleft()
            if self._jobs:
                self._call_thread()
            return job
