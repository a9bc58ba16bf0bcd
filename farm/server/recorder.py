"""Writes down what the core has decided, and tells whoever waits for it once that is safe."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

from ..core.records import STRIDE, Actions, Stage, Worker
from ..protocol import Outcome
from ..store.database import ATTEMPT, Database
from ..store.directory import RunDirectory
from ..store.queries import rows_of
from ..store.rows import MOST_TEXT_BYTES
from ..task import Result
from .diagnosis import cause
from .functions import Caller, Ending, Functions
from .returns import Kept
from .shipping import Lent

_NOTHING = Kept()
# Most results have only these. Binding a NULL costs Python's sqlite3 more than all of them.
_PLAIN = ATTEMPT.partition(", max_rss_bytes")[0]
_LAZY_SECONDS = 1.0  # between commits of what no promise depends on


class Sink(Protocol):
    def take(self, task: int, result: Result) -> None:
        """Called outside the lock."""

    def abandon(self, error: BaseException | None) -> None:
        """The run has ended without it."""


class Recorder:
    def __init__(
        self,
        db: Database,
        run: RunDirectory,
        lent: dict[int, Lent],
        functions: Functions,
        first_loan: int,
    ) -> None:
        self._db, self._run, self._lent, self._functions = db, run, lent, functions
        self.kept: dict[tuple[int, int], Kept] = {}  # by task and loan
        self.sinks: dict[int, Sink] = {}  # by line
        self.ended: deque[int] | None = None  # for a caller that follows all results
        self.deliveries: list[partial[Any]] = []  # to be made after the commit
        self.must_commit = False
        self.bundles = self.workers = 0
        self.task_seconds = 0.0
        self._ids: dict[str, int] = dict(
            db.execute("SELECT name, worker FROM workers WHERE why IS NULL")
        )
        self._joined: set[str] = set()
        self._stages: set[Stage] = set()
        self._committed = 0.0
        # A task that runs again gives up the paths that it brought back then, and not now.
        self._disown = db.one("SELECT 1 FROM brought") and (
            f"DELETE FROM brought WHERE loan < {first_loan} AND task IN"
        )

    def joined(self, worker: Worker, local: bool, submitted: float | None) -> None:
        self._db.execute(
            """INSERT INTO workers VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, NULL, NULL)
            ON CONFLICT (name) DO UPDATE SET left_at = NULL, why = NULL""",
            (
                worker.name,
                worker.host,
                worker.pilot,
                local,
                worker.room.cpus,
                submitted,
                time.time(),
            ),
        )
        self._ids[worker.name] = self._db.one(
            "SELECT worker FROM workers WHERE name = ?", worker.name
        )[0]
        self._joined.add(worker.name)
        self.workers = len(self._joined)

    def record(self, actions: Actions) -> None:
        db = self._db
        if actions.tried:
            db.insert(
                "INSERT INTO history", [self._row(w, o, why, 0) for w, o, why in actions.tried]
            )
        if actions.released:
            db.delete("loans", actions.released)
            for task in actions.released:
                self._lent.pop(task, None)
        if actions.ended:
            self._record_results(actions.ended)
        for tasks, state, reason in actions.closed:
            for start in range(0, len(tasks), 5000):
                self._record_closed(tasks[start : start + 5000], state, reason)
        for worker, why in actions.left:
            update = "UPDATE workers SET left_at = ?, why = ? WHERE name = ?"
            db.execute(update, (time.time(), why, worker.name))
        self._stages |= actions.stages

    def lent(self, worker: Worker, loan: int, size: int, stored: Sequence[int]) -> None:
        who = self._ids[worker.name]
        self._db.execute("INSERT INTO bundles VALUES (?, ?, ?, ?)", (loan, who, time.time(), size))
        self._db.insert("REPLACE INTO loans", [(t, loan, who, self._lent[t].print) for t in stored])
        self.bundles += 1
        self.must_commit |= bool(stored)

    def commit(self, now: float, figures: Callable[[], Any], force: bool = False) -> None:
        due = force or now - self._committed > _LAZY_SECONDS
        if self.must_commit or (due and (self._db.in_transaction or self._stages)) or force:
            self.write_stages()
            if due:
                self._db.put("figures", figures())
                self._committed = now
            self._db.commit()
            self.must_commit = False

    def announce(self, tasks: Sequence[int]) -> None:
        """Pass on the results of those of these tasks that have one."""
        if self.ended is not None:
            self.deliveries.append(partial(self.ended.extend, tasks))
        if (
            awaited := [task for task in tasks if task // STRIDE in self.sinks]
            if self.sinks
            else ()
        ):
            for row in rows_of(self._db, awaited):
                line = row.task // STRIDE
                sink = self.sinks.pop(line) if row.members is None else self.sinks[line]
                self.deliveries.append(partial(sink.take, row.task, row.result(self._run)))

    @property
    def unsaved(self) -> list[Sink]:
        """Those whose results were ready, but could not be committed."""
        owners = (getattr(delivery.func, "__self__", None) for delivery in self.deliveries)
        return [owner for owner in owners if hasattr(owner, "abandon")]  # type: ignore[misc]

    def write_stages(self) -> None:
        states = "succeeded", "failed", "skipped", "cancelled"
        rows = []
        for stage in self._stages:
            succeeded, *others = (stage.ended.get(state, 0) for state in states)
            rows.append(
                (
                    stage.order,
                    stage.name or "",
                    stage.total,
                    stage.reused,
                    succeeded + stage.reused,
                    *others,
                )
            )
        self._db.insert("REPLACE INTO stages", rows)
        self._stages.clear()

    def _row(self, worker: Worker, outcome: Outcome, state: str, attempts: int) -> tuple[Any, ...]:
        task, loan, failure, code, started, seconds, cpu, rss, staging, *_ = outcome
        reason = failure.text if failure else None
        value, stdout, stderr, files = self.kept.pop((task, loan), _NOTHING)
        lent, alike = self._lent.get(task), None
        if lent and value is None:
            value = outcome.value or None
        if reason is not None:
            reason = reason.encode(errors="backslashreplace").decode()
            alike = cause(reason, b"".join(self._run.read_stream(stderr, tail=1000)))
        self.task_seconds += seconds
        head = task, state, loan, lent.print if lent else 0, self._ids.get(worker.name), attempts
        return (
            *head,
            code,
            started,
            seconds,
            cpu,
            staging,
            rss,
            reason,
            alike,
            value,
            stdout,
            stderr,
            files,
        )

    def _record_results(self, ended: list[tuple[Worker, Outcome, int]]) -> None:
        calls, kept, ids = self._functions.calls, self.kept, self._ids
        plain, valued, full, stored = [], [], [], []
        endings: dict[Caller, list[tuple[int, Ending]]] = {}
        total = 0.0
        for worker, outcome, attempts in ended:
            task, loan, failure, code, started, seconds, cpu, rss, staging, value, _, _ = outcome
            reason = failure.text if failure else None
            state = "succeeded" if reason is None else "failed"
            extra = kept.get((task, loan)) if kept else None
            if extra is None and reason is None and rss is None:
                lent = self._lent.get(task)
                head = task, state, loan, lent.print if lent else 0, ids[worker.name], attempts
                row = (*head, code, started, seconds, cpu, staging)
                if lent and value:
                    valued.append((*row, value))
                else:
                    plain.append(row)
                total += seconds
            else:
                full.append(self._row(worker, outcome, state, attempts))
            if call := calls.pop(task, None):
                streams = (self._head(extra.stdout), self._head(extra.stderr)) if extra else ()
                endings.setdefault(call[2], []).append(
                    (call[3], Ending(state, reason, value, *streams))
                )
            else:
                stored.append(task)
        self.task_seconds += total
        self._db.insert(f"REPLACE INTO results ({_PLAIN})", plain)
        self._db.insert(f"REPLACE INTO results ({_PLAIN}, value)", valued)
        self._db.insert("REPLACE INTO results", full)
        if self._disown:
            list(self._db.among(self._disown, [o.task for _, o, _ in ended if not o.failure]))
        self._settled(stored, endings.items())

    def _record_closed(self, tasks: Sequence[int], state: str, reason: str) -> None:
        alike = cause(reason, b"") if state != "cancelled" else None
        rows = [(task, state, reason, alike) for task in tasks]
        self._db.insert("REPLACE INTO results (task, state, reason, cause)", rows)
        stored = []
        endings: dict[Caller, list[tuple[int, Ending]]] = {}
        for task in tasks:
            if call := self._functions.calls.pop(task, None):
                endings.setdefault(call[2], []).append((call[3], Ending(state, reason, None)))
            else:
                stored.append(task)
        self._settled(stored, endings.items())

    def _settled(
        self, stored: list[int], endings: Iterable[tuple[Caller, list[tuple[int, Ending]]]]
    ) -> None:
        self.deliveries += [partial(caller.ended, some) for caller, some in endings]
        if stored:
            self.must_commit = True
            self._db.delete("loans", stored)
            for task in stored:
                self._lent.pop(task, None)
            self.announce(stored)

    def _head(self, stream: bytes | str | None) -> bytes:
        """One byte more than is shown, so that a cut can be told."""
        return next(self._run.read_stream(stream))[: MOST_TEXT_BYTES + 1]
