"""`Master`: a farm as a `concurrent.futures.Executor`."""

import atexit
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import contextmanager, suppress
from itertools import islice
from math import inf
from pickle import PicklingError
from typing import Any, Literal, TypeVar

from ..core.events import Reach
from ..loading.checks import typed
from ..pilots.backend import Backend
from ..pilots.backends.local import Local
from ..requests import (
    Add,
    AddCalls,
    Added,
    AddFunction,
    Call,
    Cancel,
    Progress,
    RunEnded,
    Set,
    Status,
    Stop,
    Subscriber,
)
from ..service.service import Service, Settings
from ..software.modules import OwnModules
from ..store.directory import RunDirectory
from ..task import InputError, Line, Result, Task, parse_seconds
from ..threads import PatientLane
from .futures import CallCollector, CallFuture, ResultCollector, TaskFuture
from .pickling import Packer, Shared, outcome
from .progress import ProgressDisplay, say

T = TypeVar("T")
# `run` reads this far ahead of its results: enough for whole bundles on every slot.
AHEAD_TASKS, AHEAD_A_SLOT = 5000, 150
_CHUNK = 1000
# A callback that takes longer than this no longer holds up those of other futures.
CALLBACK_SECONDS, MOST_CALLBACK_THREADS = 0.5, 1000


class Master(Executor):
    """Runs functions and tasks on a backend's workers. `docs/python.md` is its manual.

    `backend` is `Local()` by default; "none" waits for `farm worker`.
    """

    def __init__(
        self,
        backend: Backend | Literal["none"] | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        *,
        bundle_time: float | str = "10m",
        worker_timeout: float | str = "2m",
        listen: str | None = None,
        advertise: str | None = None,
        limits: dict[str, int] | None = None,
        fresh: bool = False,
        progress: bool = False,
        initializer: Callable[..., object] | None = None,
        initargs: Sequence[Any] = (),
    ) -> None:
        self._backends = _checked(backend)
        if any(limit < 1 for limit in (limits or {}).values()):
            raise InputError(f"each limit must be at least 1, not as in {limits}")
        times = parse_seconds(bundle_time), parse_seconds(worker_timeout)
        are_local = bool(self._backends) and all(each.is_local for each in self._backends)
        self._packer = Packer(initializer, initargs, OwnModules(are_local, list(sys.path)))
        self._lock = threading.RLock()  # so that calls are numbered and sent in one order
        self._next_calls: dict[str, range] = {}  # by function: from its first task up to its next
        self._is_shut = False
        self._callbacks = PatientLane("callbacks", print, MOST_CALLBACK_THREADS, CALLBACK_SECONDS)
        self._display = ProgressDisplay() if progress else None
        settings = Settings(*times, listen, advertise, fresh, is_temporary=run_dir is None)
        self.run_dir = os.fspath(run_dir or tempfile.mkdtemp(prefix="farm-", suffix=".farm"))
        note = self._display.note if self._display else say
        self._service = Service(
            RunDirectory(self.run_dir), self._backends, settings, note, self._closed
        )
        atexit.register(self._at_exit)
        if limits:
            self._service.tell(Set(dict(limits)))
        if self._display:
            self._display.start(self._service)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Call a function on a worker. What cannot be pickled fails only this future."""
        future: CallFuture[T] = CallFuture(self._service, self._callbacks)
        try:
            call = self._packer.call(self._packer.code(fn), args, kwargs)
        except Exception as error:
            self._require_open()
            future.set_exception(_unpicklable(error))
            return future
        future.task = self._add_calls((call,), future).start
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[T]:
        """Results in order. `chunksize` is ignored: bundles size themselves."""
        deadline = inf if timeout is None else time.monotonic() + timeout
        packer, collector = self._packer, CallCollector(self._service)
        self._require_open()
        try:
            code = packer.code(fn)
        except Exception as error:
            raise _unpicklable(error) from error
        parts: list[range | Exception] = []  # in order: tasks, or what could not be pickled
        calls: list[Call] = []

        def hand_over() -> None:
            if calls:
                parts.append(self._add_calls(calls.copy(), collector))
                calls.clear()

        for args in zip(*iterables, strict=False):
            try:
                calls.append(packer.call(code, args, {}))
            except Exception as error:
                hand_over()
                parts.append(_unpicklable(error))
            if len(calls) == _CHUNK:
                hand_over()
        hand_over()
        return self._in_order(collector, parts, deadline)

    def submit_task(self, task: Task) -> Future[Result]:
        """Run one task. A failure is a `Result` too; a task that is wrong raises `InputError`."""
        if (task := typed(task)).count is not None:
            raise InputError("an array has many results. Pass it to run([...])")
        future = TaskFuture(self._service, self._callbacks)
        future.task = self._add_tasks([task], future).tasks[0].start
        return future

    def run(self, tasks: Iterable[Task]) -> Iterator[Result]:
        """Results as they end. A list is checked whole; a generator is read as there is room."""
        collector, whole = ResultCollector(self._service), isinstance(tasks, Sequence)
        source = iter([tasks] if isinstance(tasks, Task) else tasks)
        chunks = iter([list(source)]) if whole else _chunks(source)
        first = self._add_tasks(map(typed, next(chunks, [])), collector)
        return self._as_they_end(collector, chunks, first.total)

    def share(self, value: Any) -> Shared:
        """A handle to pass as an argument in place of `value`, which each worker is sent once."""
        return Shared(value)

    def status(self) -> dict[str, Any]:
        """What `farm status --json` prints."""
        try:
            return self._service.ask(Status())
        except RunEnded:
            assert self._service.summary
            return self._service.summary.status

    @property
    def slots(self) -> int:
        """How many slots there are, or may come."""
        planned = sum(backend.workers * (backend.slots or 1) for backend in self._backends)
        with suppress(RunEnded):
            return int(max(1, planned, self._service.ask(Progress())["slots"]))
        return max(1, planned)

    @contextmanager
    def joblib(self) -> Iterator[None]:
        """Within this block joblib, and so scikit-learn, runs its jobs on this master."""
        from .joblib_backend import configure

        with configure(self):
            yield

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._service.require_own_process()
        if wait and not self._is_shut:  # those of futures that are done may yet submit
            self._callbacks.await_turn()
        with self._lock:
            self._is_shut = True
        if cancel_futures:
            with suppress(RunEnded):
                self._service.ask(Cancel(Reach.UNSTARTED, awaited=True))
        self._service.tell(Stop(when_done=True))
        if wait:
            try:
                if self._service.wait():
                    self._callbacks.close(finish=True)
            except BaseException:
                self.stop()
                raise

    def stop(self) -> None:
        """End the run now. What is running is ended, and what has finished is kept."""
        self._is_shut = True
        self._service.tell(Stop())
        if self._service.wait():  # the script's end waits for a callback that is slower
            self._callbacks.close(finish=True, seconds=CALLBACK_SECONDS)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._service.is_inherited:  # the run is the parent's, and goes on
            return
        if kind is None:
            self.shutdown()
        else:
            self.stop()

    def _at_exit(self) -> None:
        if not self._service.is_inherited:
            self.__exit__(getattr(sys, "last_type", None), None, None)
            self._callbacks.close(finish=True)

    def _closed(self) -> None:
        self._callbacks.close(finish=True, seconds=0)
        if self._display:
            self._display.stop()
        if self._callbacks.is_idle:
            atexit.unregister(self._at_exit)

    def _require_open(self) -> None:
        service = self._service
        service.require_own_process()
        if error := service.error:
            raise error
        if self._is_shut or service.is_ending:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _add(self, request: Add | AddFunction) -> Added:
        self._require_open()
        try:
            return self._service.ask(request)
        except (InputError, RunEnded):
            self._require_open()  # it may have been refused because the run is ending
            raise

    def _add_tasks(self, tasks: Iterable[Task], subscriber: Subscriber) -> Added:
        lines = [Line(f"task {task.id or task.call or task.cmd!r:.80}", 0, task) for task in tasks]
        return self._add(Add(lines, subscriber))

    def _add_calls(self, calls: Sequence[Call], subscriber: Subscriber) -> range:
        """Of one function. Returns their tasks."""
        name = calls[0].code.name
        self._require_open()
        if name not in self._next_calls:  # without the lock, as this waits for any other load
            self._next_calls.setdefault(name, self._add(AddFunction(name)).tasks[0])
        with self._lock:
            if self._is_shut:
                self._require_open()
            line = self._next_calls[name]
            self._next_calls[name] = range(line.start, line.stop + len(calls))
            self._service.tell(AddCalls(line.start, line.stop, calls, subscriber))
        return range(line.stop, line.stop + len(calls))

    def _as_they_end(
        self, collector: ResultCollector, chunks: Iterator[list[Task]], owed: int
    ) -> Iterator[Result]:
        more = True
        while owed or more:
            has_room = more and (owed < AHEAD_TASKS or owed < AHEAD_A_SLOT * self.slots)
            if has_room and (chunk := next(chunks, None)):
                owed += self._add_tasks(map(typed, chunk), collector).total
            elif has_room:
                more = False
            for result in collector.take(wait=not has_room):
                owed -= 1
                yield result

    def _in_order(
        self, collector: CallCollector, parts: list[range | Exception], deadline: float
    ) -> Iterator[Any]:
        unwanted = [part for part in parts if isinstance(part, range)]
        try:
            for part in parts:
                if isinstance(part, Exception):
                    raise part
                for task in part:
                    if (ending := collector.take(task, deadline)) is None:
                        raise FutureTimeout
                    if ending.state == "cancelled":
                        raise CancelledError
                    value, error = outcome(ending.reason, ending.value)
                    if error is not None:
                        raise error
                    yield value
            unwanted = []
        finally:
            if unwanted and not self._service.is_inherited:
                # Only told, since a generator may be collected in any thread, the loop's too.
                self._service.tell(Cancel(Reach.UNSTARTED, tasks=unwanted))


def _checked(backend: Backend | Literal["none"] | None) -> list[Backend]:
    if backend == "none":
        return []
    backend = backend or Local()
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be a Backend, such as Local(slots=8), not {backend!r}")
    backend.check()
    return [backend]


def _chunks(source: Iterator[Task]) -> Iterator[list[Task]]:
    """Many at a time from a quick source, and one at a time from a slow one."""
    while True:
        chunk, until = [], time.monotonic() + 0.01
        for task in islice(source, _CHUNK):
            chunk.append(task)
            if time.monotonic() > until:
                break
        if not chunk:
            return
        yield chunk


def _unpicklable(error: Exception) -> Exception:
    failure = PicklingError(f"the function or an argument cannot be pickled: {error}")
    failure.__cause__ = error
    return failure
