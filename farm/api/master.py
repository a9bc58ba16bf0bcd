"""`Master`: a farm as a `concurrent.futures.Executor`. The command line is built on it too."""

import atexit
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from ..core.records import STRIDE
from ..pilots.backend import Backend
from ..pilots.backends.local import Local
from ..server.checks import typed
from ..server.functions import Ending
from ..server.intake import Batch
from ..server.loop import Server, Settings
from ..store.directory import RunDirectory
from ..task import InputError, Line, Result, Task, parse_seconds

if TYPE_CHECKING:
    from .futures import Collector
    from .pickling import Packer, Shared

T = TypeVar("T")
# `run` reads this far ahead of its results: enough for whole bundles on every slot.
AHEAD_TASKS, AHEAD_A_SLOT = 5000, 150
_CHUNK = 1000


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
        supplier = None if backend == "none" else backend or Local()
        if not isinstance(supplier, Backend | None):
            raise TypeError(f"backend must be a Backend, such as Local(slots=8), not {backend!r}")
        if supplier:
            supplier.check()
        listen = listen or ("*" if supplier and not supplier.is_local else "127.0.0.1")
        if any(limit < 1 for limit in (limits or {}).values()):
            raise InputError(f"each limit must be at least 1, not as in {limits}")
        times = parse_seconds(bundle_time), parse_seconds(worker_timeout)
        self._initializer = initializer, initargs
        self._local, self._path = bool(supplier and supplier.is_local), list(sys.path)
        if initializer:
            self._packer  # noqa: B018 - so that one which cannot be pickled fails here
        self._temporary = run_dir is None
        if run_dir is None:
            import tempfile

            run_dir = tempfile.mkdtemp(prefix="farm-", suffix=".farm")
        self.run_dir = os.fspath(run_dir)
        self._progress: Any = None
        self._pid = os.getpid()
        run = RunDirectory(self.run_dir)
        self._is_new = not run.exists
        try:
            self._server = Server(
                run, supplier, Settings(*times, listen, advertise, fresh, self._note)
            )
        except BaseException:
            if self._temporary:
                shutil.rmtree(run.path, ignore_errors=True)
            raise
        self._server.on_close.append(self._closed)
        for stage, limit in (limits or {}).items():
            self._server.scheduler.work.set_limit(stage, limit)
        if progress:
            from .progress import Progress

            self._progress = Progress(self._server)
        self._begin()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Call a function on a worker. What cannot be pickled fails only this future."""
        server, packer = self._server, self._packer
        future: Any = self._new_future(server)
        try:
            call = packer.call(packer.code(fn), args, kwargs)
        except Exception as error:
            self._require_open()
            future.set_exception(_unpicklable(error))
            return future  # type: ignore[no-any-return]
        with server.lock:
            self._require_open()
            future.task = server.functions.add((call,), future)
            server.wake()
        return future  # type: ignore[no-any-return]

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[T]:
        """Results in order. `chunksize` is ignored: bundles size themselves."""
        from .futures import Collector

        deadline = None if timeout is None else time.monotonic() + timeout
        server, packer, collector = self._server, self._packer, Collector()
        self._require_open()
        try:
            code = packer.code(fn)
        except Exception as error:
            raise _unpicklable(error) from error
        spans: list[range] = []
        failures: dict[int, Exception] = {}
        calls: list[Any] = []
        total = 0

        def hand_over() -> None:
            with server.lock:
                self._require_open()
                if calls:
                    first = server.functions.add(calls, collector, total - len(calls))
                    spans.append(range(first, first + len(calls)))
                    calls.clear()
                    server.wake()

        for args in zip(*iterables, strict=False):
            try:
                calls.append(packer.call(code, args, {}))
            except Exception as error:
                hand_over()
                failures[total] = _unpicklable(error)
            total += 1
            if len(calls) == _CHUNK:
                hand_over()
        hand_over()
        return self._in_order(collector, total, failures, spans, deadline)

    def submit_task(self, task: Task) -> Future[Result]:
        """Run one task. A failure is a `Result` too; a task that is wrong raises `InputError`."""
        if (task := typed(task)).count is not None:
            raise InputError("an array has many results. Pass it to run([...])")
        future = self._new_future(self._server)
        with self._server.lock:
            future.task = self._add([task], future).tasks[0].start
        return future  # type: ignore[no-any-return]

    def run(self, tasks: Iterable[Task]) -> Iterator[Result]:
        """Results as they end. A list is checked whole; a generator is read as there is room."""
        from .futures import Collector

        collector, whole = Collector(), isinstance(tasks, Sequence)
        source = iter([tasks] if isinstance(tasks, Task) else tasks)
        chunks = iter([list(source)]) if whole else _chunks(source)
        return self._as_they_end(
            collector, chunks, self._add(map(typed, next(chunks, [])), collector).total
        )

    def share(self, value: Any) -> "Shared":
        """A handle to pass as an argument in place of `value`, which each worker is sent once."""
        from .pickling import Shared

        return Shared(value)

    def status(self) -> dict[str, Any]:
        """What `farm status --json` prints."""
        server = self._server
        with server.lock:
            return server.admin.summary["status"] if server.closed else server.admin.ask("status")  # type: ignore[no-any-return]

    @property
    def slots(self) -> int:
        """How many slots there are, or may come."""
        backend = self._server.backend
        return max(
            backend.workers * (backend.slots or 1) if backend else 1,
            self._server.scheduler.pool.cpus,
        )

    @contextmanager
    def joblib(self) -> Iterator[None]:
        """Within this block joblib, and so scikit-learn, runs its jobs on this master."""
        from .joblib_backend import configure

        with configure(self):
            yield

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        server = self._server
        with server.lock:
            server.closing = True
            if cancel_futures and not server.closed:
                server.cancel(server.awaited_tasks(), kill=False)
            server.wake()
        if wait:
            try:
                self._join()
            except BaseException:
                self.stop()
                raise

    def stop(self) -> None:
        """End the run now. What is running is ended, and what has finished is kept."""
        self._server.interrupted = self._server.closing = True
        with self._server.lock:
            self._server.wake()
        self._join()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None:
            self.shutdown()
        else:
            self.stop()

    def _begin(self) -> None:
        atexit.register(self._at_exit)
        self._server.thread.start()
        if self._progress:
            self._progress.start()

    def _join(self) -> None:
        if threading.current_thread() is not self._server.thread:
            self._server.finished.wait()
            self._server.thread.join()

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            self.__exit__(getattr(sys, "last_type", None), None, None)

    def _closed(self) -> None:
        server = self._server
        if self._progress:
            self._progress.stop()
        atexit.unregister(self._at_exit)
        if self._temporary:
            with suppress(OSError):
                server.run.remove()
        callers = (call[2] for call in server.functions.calls.values())
        waiters: set[Any] = {*callers, *server.recorder.sinks.values(), *server.recorder.unsaved}
        for waiter in waiters:
            waiter.abandon(server.error)

    def _note(self, text: str) -> None:
        if self._progress:
            self._progress.note(text)
        else:
            print(text, file=sys.stderr, flush=True)

    def _require_open(self) -> None:
        server = self._server
        if server.error:
            raise server.error
        if server.closing or server.interrupted or server.closed:
            raise RuntimeError("cannot schedule new futures after shutdown")

    @cached_property
    def _packer(self) -> "Packer":
        from ..software.modules import OwnModules
        from .pickling import Packer  # a task file has no use for cloudpickle

        return Packer(*self._initializer, OwnModules(self._local, self._path))

    @cached_property
    def _new_future(self) -> Any:
        from .futures import FarmFuture

        return FarmFuture

    def _add(self, tasks: Iterable[Task], sink: Any) -> Batch:
        server = self._server
        lines = [Line(f"task {task.id or task.call or task.cmd!r:.80}", 0, task) for task in tasks]
        with server.lock:
            self._require_open()
            batch = server.add(lines, awaited=True)
            server.recorder.sinks.update((span.start // STRIDE, sink) for span in batch.tasks)
            if batch.reused:
                server.recorder.announce(list(chain.from_iterable(batch.tasks)))
        return batch

    def _as_they_end(
        self, collector: "Collector", chunks: Iterator[list[Task]], owed: int
    ) -> Iterator[Result]:
        results, more = collector.results, True
        while owed or more:
            if (
                more
                and owed < max(AHEAD_TASKS, AHEAD_A_SLOT * self.slots)
                and len(results) < _CHUNK
            ):
                chunk = next(chunks, [])
                more = bool(chunk)
                owed += self._add(map(typed, chunk), collector).total if chunk else 0
            else:
                collector.wait(lambda: results)
            for _ in range(len(results)):
                owed -= 1
                yield results.popleft()

    def _in_order(
        self,
        collector: "Collector",
        total: int,
        failures: dict[int, Exception],
        spans: list[range],
        deadline: float | None,
    ) -> Iterator[Any]:
        from .pickling import outcome

        endings, server = collector.endings, self._server
        try:
            for place in range(total):
                if place in failures:
                    raise failures[place]
                if place not in endings:
                    left = None if deadline is None else max(0, deadline - time.monotonic())
                    if not collector.wait(lambda: place in endings, left):  # noqa: B023
                        raise FutureTimeout
                ending: Ending = endings.pop(place)
                if ending.state == "cancelled":
                    raise CancelledError
                value, error = outcome(ending)
                if error is not None:
                    raise error
                yield value
            spans = []
        finally:
            if spans:
                # Posted, since a generator may be collected in the middle of the master's own step.
                server.post(
                    lambda: server.cancel(
                        filter(server.functions.calls.__contains__, chain(*spans)), False
                    )
                )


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
    from pickle import PicklingError

    failure = PicklingError(f"the function or an argument cannot be pickled: {error}")
    failure.__cause__ = error
    return failure
