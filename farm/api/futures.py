"""Where results meet their callers: a future for one, and an iterator for many."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any, TypeVar

from ..server.functions import Ending
from ..server.loop import Server
from ..store.rows import as_text
from ..task import Result
from .pickling import outcome

T = TypeVar("T")


class FarmFuture(Future[T]):
    """Counts as running once it is lent. A call's has `stdout`, `stderr` and `altered`.

    Underneath it stays pending until it ends, since a lent task may yet be taken back.
    """

    stdout = stderr = ""
    altered = False
    task = 0

    def __init__(self, server: Server) -> None:
        super().__init__()
        self._server = server

    def running(self) -> bool:
        with self._server.lock:
            return self._server.has_lent(self.task) and not self.done()

    def cancel(self) -> bool:
        server = self._server
        with server.lock:
            if self.done() or server.closed or not server.is_waiting(self.task):
                return self.cancelled()
            server.cancel([self.task], kill=False)
        self.abandon(None)
        return True

    def ended(self, endings: list[tuple[int, Ending]]) -> None:
        ending = endings[0][1]
        if ending.state == "cancelled":
            return self.abandon(None)
        if ending.stdout or ending.stderr:
            self.stdout, cut_out = as_text(ending.stdout)
            self.stderr, cut_err = as_text(ending.stderr)
            self.altered = cut_out or cut_err
        value, error = outcome(ending)
        if error is None:
            self.set_result(value)
        else:
            self.set_exception(error)

    def take(self, task: int, result: Any) -> None:
        if result.state == "cancelled":
            self.abandon(None)
        else:
            self.set_result(result)

    def abandon(self, error: BaseException | None) -> None:
        """It will never end: it is cancelled, or the run failed with `error`."""
        try:
            if error:
                self.set_exception(error)
            elif super().cancel():
                with self._condition:
                    if self._state == "CANCELLED":
                        self.set_running_or_notify_cancel()  # which is what `wait` waits for
        except InvalidStateError:
            pass


class Collector:
    """Gathers what ends, for one consumer."""

    def __init__(self) -> None:
        self.endings: dict[int, Ending] = {}  # of calls, by their place
        self.results: deque[Result] = deque()
        self._failure: BaseException | None = None
        self._changed = threading.Condition()

    def ended(self, endings: list[tuple[int, Ending]]) -> None:
        with self._changed:
            self.endings.update(endings)
            self._changed.notify()

    def take(self, task: int, result: Result) -> None:
        with self._changed:
            self.results.append(result)
            self._changed.notify()

    def abandon(self, error: BaseException | None) -> None:
        with self._changed:
            self._failure = error or CancelledError()
            self._changed.notify()

    def wait(self, until: Callable[[], object], seconds: float | None = None) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: until() or self._failure, seconds)
            if not until() and self._failure:
                raise self._failure
            return bool(until())
