"""Where results meet their callers: a future for one, and a collector for many."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from math import inf
from typing import Any, TypeVar

from msgspec import Struct

from ..core.events import Reach
from ..requests import Cancel, IsLent, RunEnded, Subscriber
from ..service.service import Service
from ..store.rows import Row, text_of
from ..task import Result
from ..threads import WAKE_SECONDS, PatientLane, taking_signals
from .pickling import is_plain, outcome

T = TypeVar("T")
QUICK_CALLBACK_SECONDS = 0.05


class FarmFuture(Future[T], Subscriber):
    """Counts as running once it is lent. Underneath it stays pending until it ends, since a lent
    task may yet be taken back."""

    task = 0
    _called_back: threading.Event | None = None  # if it was given a callback before it was done

    def __init__(self, service: Service, callbacks: PatientLane) -> None:
        super().__init__()
        self._service, self._callbacks = service, callbacks

    def result(self, timeout: float | None = None) -> T:
        self._wait(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        with self._condition:
            if not self.done() and self._called_back is None:
                self._called_back = threading.Event()
        super().add_done_callback(fn)

    def running(self) -> bool:
        with suppress(RunEnded):
            return not self.done() and self._service.ask(IsLent(self.task)) and not self.done()
        return False

    def cancel(self) -> bool:
        request = Cancel(Reach.WAITING, tasks=[range(self.task, self.task + 1)])
        with suppress(RunEnded):
            if not self.done() and self._service.ask(request):
                self.abandon(None)
                self._await_callbacks()
        return self.cancelled()

    def ended(self, rows: Iterable[Row]) -> None:
        for row in rows:
            if row.state == "cancelled":
                self.abandon(None)
            else:
                self._resolve(row)

    def abandon(self, error: BaseException | None) -> None:
        """It will never end: it is cancelled, or the run failed with `error`."""
        with suppress(InvalidStateError):
            if error:
                self.set_exception(error)
                return
            with self._condition:
                if not self.done() and super().cancel():
                    self.set_running_or_notify_cancel()  # which is what `wait` waits for

    def _resolve(self, row: Row) -> None:
        raise NotImplementedError

    def _wait(self, timeout: float | None) -> None:
        if self._state == "PENDING":
            self._service.require_own_process()
            super().exception(timeout)
        if self._called_back:
            self._await_callbacks()

    def _await_callbacks(self) -> None:
        """For a moment, so that whoever waited for the future sees what quick ones have done."""
        if self._called_back and not self._callbacks.is_current:
            self._called_back.wait(QUICK_CALLBACK_SECONDS)

    def _invoke_callbacks(self) -> None:
        """In a lane of their own, so that none can hold up or end the delivery of results."""
        if self._done_callbacks:  # type: ignore[attr-defined]
            self._callbacks.run(self._call_back)

    def _call_back(self) -> None:
        with taking_signals():
            for callback in self._done_callbacks:  # type: ignore[attr-defined]
                try:
                    callback(self)
                except BaseException:
                    log = logging.getLogger("concurrent.futures")
                    log.exception("exception calling callback for %r", self)
        if self._called_back:
            self._called_back.set()


class TaskFuture(FarmFuture[Result]):
    def _resolve(self, row: Row) -> None:
        self.set_result(row.result(self._service.run))


class CallFuture(FarmFuture[T]):
    stdout = stderr = ""
    altered = False

    def is_quick(self, rows: Iterable[Row]) -> bool:
        if not isinstance(rows, list):
            return False
        (row,) = rows
        return not (row.reason or row.stdout or row.stderr) and is_plain(row.value)

    def _resolve(self, row: Row) -> None:
        if row.stdout or row.stderr:
            self.stdout, cut_out = text_of(self._service.run, row.stdout)
            self.stderr, cut_err = text_of(self._service.run, row.stderr)
            self.altered = cut_out or cut_err
        value, error = outcome(row.reason, row.value)
        if error is None:
            self.set_result(value)
        else:
            self.set_exception(error)


class _Collector(Subscriber):
    """Gathers what ends, for one consumer."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._failure: BaseException | None = None
        self._changed = threading.Condition()

    def abandon(self, error: BaseException | None) -> None:
        with self._changed:
            self._failure = error or CancelledError()
            self._changed.notify()

    def _wait(self, until: Callable[[], object], deadline: float = inf) -> bool:
        self._service.require_own_process()
        with self._changed:
            while not until():
                if self._failure:
                    raise self._failure
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._changed.wait(min(left, WAKE_SECONDS))
        return True


class Ending(Struct, gc=False):
    """As much of a call's row as `map` needs."""

    state: str
    reason: str | None
    value: Any


class CallCollector(_Collector):
    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self._endings: dict[int, Ending] = {}  # by task

    def ended(self, rows: Iterable[Row]) -> None:
        endings = {row.task: Ending(row.state, row.reason, row.value) for row in rows}
        with self._changed:
            self._endings.update(endings)
            self._changed.notify()

    def take(self, task: int, deadline: float) -> Ending | None:
        """None if it has not ended by then."""
        if task in self._endings or self._wait(lambda: task in self._endings, deadline):
            return self._endings.pop(task)
        return None


class ResultCollector(_Collector):
    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self._batches: deque[Iterable[Result]] = deque()

    def ended(self, rows: Iterable[Row]) -> None:
        run = self._service.run
        results: Iterable[Result] = (row.result(run) for row in rows)
        if isinstance(rows, list):  # their output may be in a run directory that is about to go
            results = list(results)
        with self._changed:
            self._batches.append(results)
            self._changed.notify()

    def take(self, wait: bool) -> Iterator[Result]:
        """Those that have come; with `wait`, at least one."""
        if wait:
            self._wait(lambda: self._batches)
        for _ in range(len(self._batches)):
            yield from self._batches.popleft()
