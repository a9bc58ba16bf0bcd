"""How other threads reach the loop. A signal's handler may use it too."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from ..core.events import Event
from ..requests import Request
from ..threads import Job

Answer = Callable[[Any, BaseException | None], object]  # a value, or else an error


class Bell:
    """Wakes a thread that polls `descriptor`."""

    def __init__(self) -> None:
        self.descriptor, self._inlet = os.pipe()
        self._has_rung = self._is_closed = False
        self._lock = threading.RLock()  # a signal's handler may interrupt its holder

    def ring(self) -> None:
        if not self._has_rung:
            with self._lock:
                if not self._is_closed:
                    self._has_rung = True
                    os.write(self._inlet, b"\0")

    def silence(self, is_readable: bool) -> None:
        """Call after each poll, before looking at what it rang for."""
        if is_readable:
            os.read(self.descriptor, 64)
        self._has_rung = False

    def close(self) -> None:
        self._is_closed = True
        if self._lock.acquire(timeout=1):  # else such a handler waits for this, and the pipe stays
            os.close(self.descriptor)
            os.close(self._inlet)
            self._lock.release()


class Mailbox:
    def __init__(self, wake: Job) -> None:
        self.wake = wake
        self.events: deque[Event] = deque()
        self.requests: deque[tuple[Request[Any], Answer | None]] = deque()
        self.answers: deque[Job] = deque()  # to requests that were finished elsewhere
        self.error: BaseException | None = None  # why the run cannot go on
        self.is_fatal = False  # nor even wait for its workers to leave

    def post(self, events: Iterable[Event]) -> None:
        self.events.extend(events)
        self.wake()

    def ask(self, request: Request[Any], answer: Answer | None) -> None:
        self.requests.append((request, answer))
        self.wake()

    def answer_from_loop(self, answer: Answer, value: Any, error: BaseException | None) -> None:
        """A socket belongs to the loop's thread."""
        self.answers.append(lambda: answer(value, error))
        self.wake()

    def stop_with(self, error: BaseException) -> None:
        self.error = self.error or error
        self.wake()

    def abort_with(self, error: BaseException) -> None:
        self.error, self.is_fatal = self.error or error, True
        self.wake()
