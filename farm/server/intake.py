"""Takes a batch of task lines into the run: all of them, or none and an error.

Lines stream through to the database. What stays in memory is one number for each task that is to
run, or one range for an array.
"""

import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import inf
from typing import Any

from ..core.records import STRIDE, Kind, tasks_of
from ..core.scheduler import Scheduler
from ..placeholders import destination, member
from ..protocol import Room, unpack_entries
from ..software.programs import programs
from ..store.database import Database
from ..task import InputError, Limits, Line, PilotOptions, Task
from .checks import bytes_of, check, is_glob, seconds_of, with_defaults
from .graph import Clause, Graph, names_of
from .lines import Lines
from .reuse import Reuse
from .staging import Staging

_SMALL_ARRAY = 16  # its numbers take less room than a range of its own
_MOST_CHECKED_MEMBERS = 10_000  # for clashing destinations; past it, no file is lost either


@dataclass(slots=True)
class Batch:
    total: int = 0
    reused: int = 0
    tasks: list[range] = field(default_factory=list)  # line by line, if they are awaited
    pilot_options: dict[str, str] = field(default_factory=dict)
    limits: dict[str, int] = field(default_factory=dict)
    blocks: dict[Clause | None, dict[Kind, list[Any]]] = field(default_factory=dict)
    junctions: list[Kind] = field(default_factory=list)  # empty arrays
    columns: dict[str, str] = field(default_factory=dict)
    checked_destinations: bool = False


class Intake:
    def __init__(
        self, db: Database, scheduler: Scheduler, staging: Staging, first_loan: int, fresh: bool
    ) -> None:
        self._db, self._work, self._staging = db, scheduler.work, staging
        self.lines = Lines(db)
        self.graph = Graph(db, self._work, self.lines.first, first_loan)
        self.reuse = Reuse(db, staging)
        self.defaults: Task | None = None
        self.adding = False  # the lines being read are from `farm add`
        self.need = Room(1, 0, 0)  # the most that any task needs, of each
        self.memory_a_core = 0
        self.staged_bytes = 0  # the most that any task stages
        self.fresh = fresh
        self._kinds: dict[tuple[Any, ...], list[Any]] = {}  # of the batch, with its blocks
        self._last_files = b""

    def add(self, lines: Iterable[Line], added: bool = False, awaited: bool = False) -> Batch:
        db, batch = self._db, Batch()
        self.adding = added
        self._kinds.clear()
        self._staging.forget()
        self.lines.begin()
        self.graph.begin()
        if not db.in_transaction:
            db.execute("BEGIN")
        db.execute("SAVEPOINT batch")
        try:
            for line in lines:
                self._take(line, batch, awaited)
            self.lines.finish()
            ready = list(self._sift(batch))
            db.insert("INSERT OR IGNORE INTO columns", [(name,) for name in batch.columns])
            if batch.checked_destinations:
                db.execute("DELETE FROM destinations")
        except BaseException:
            if db.in_transaction:
                db.execute("ROLLBACK TO batch")
            self.lines.undo()
            raise
        finally:
            if db.in_transaction:
                db.execute("RELEASE batch")
        for name, limit in batch.limits.items():
            self._work.set_limit(name, limit)
        for kind, tasks, reused in ready:
            self._work.add(kind, tasks, reused)
            if tasks:
                self._note_need(kind.need)
        for kind in batch.junctions:
            self._work.relay(kind.gate, kind.stage)
        self.graph.arm()
        self._work.advance()
        batch.blocks.clear()
        return batch

    def kind_of(self, task: Task, size: int = 0, awaited: bool = False) -> Kind:
        names = names_of(task)
        return Kind(
            self._work.stage(task.stage),
            self.graph.clause(names, "").gate if names else None,
            task.priority,
            Room(task.cpus, 0 if task.memory is None else bytes_of(task.memory), task.gpus),
            task.retries or 0,
            0.0 if task.timeout is None else seconds_of(task.timeout),
            size,
            awaited,
        )

    def _take(self, line: Line, batch: Batch, awaited: bool) -> None:
        task = line.item
        if isinstance(task, Limits):
            batch.limits.update(task.limit)
            return
        if isinstance(task, PilotOptions):
            batch.pilot_options.update(task.pilot)
            return
        if self.defaults:
            task = with_defaults(task, self.defaults)
        count, origin = task.count, line.origin
        try:
            spec = check(task)
            names = names_of(task)
            varies = count is not None and b"{index}" in spec and _files_vary(task)
            files = None if names or varies else self._files(task) if count != 0 else b""
            size = len(spec) + len(files or b"")
            needs = task.cpus, task.memory, task.gpus, size >> 11 and size.bit_length()
            key = task.stage, names, task.priority, task.retries, task.timeout, needs
            blocks = self._kinds.get(key)
            if blocks is None or count == 0:
                blocks = self._kinds[key] = self._new_kind(task, origin, size, batch, awaited)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
        tasks = tasks_of(self.lines.add(task, spec, files, origin, self.adding), count)
        if len(tasks) > _SMALL_ARRAY:
            blocks += [tasks, array("q")]
        else:
            blocks[-1].extend(tasks)
        batch.total += len(tasks)
        if task.stage:
            self.graph.count(task.stage, tasks)
        if awaited:
            batch.tasks.append(tasks)
        if task.columns:
            batch.columns.update(task.columns)
        try:
            if files is None and self.lines.resumed:
                self._db.execute(
                    "DELETE FROM member_files WHERE task BETWEEN ? AND ?",
                    (tasks.start, tasks.start + STRIDE - 1),
                )
            if varies and not names:
                self._store_member_files(spec, tasks)
            if (task.stdout or task.stderr or isinstance(task.outputs, dict)) and not task.replace:
                self._check_destinations(spec, tasks, origin, batch)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None

    def _new_kind(self, task: Task, origin: str, size: int, batch: Batch, awaited: bool) -> Any:
        names = names_of(task)
        clause = self.graph.clause(names, origin) if names else None
        if task.stage:
            self.graph.join(task.stage, clause)
        kind = self.kind_of(task, size >> 11 and 1 << size.bit_length(), awaited)
        if task.count == 0 and task.stage:
            batch.junctions.append(kind)
        return batch.blocks.setdefault(clause, {}).setdefault(kind, [array("q")])

    def _files(self, task: Task) -> bytes:
        files = self._staging.files(task)
        if files is not self._last_files and files:
            self._last_files = files
            self.staged_bytes = max(self.staged_bytes, sum(e.size for e in unpack_entries(files)))
        return files

    def _store_member_files(self, spec: bytes, tasks: range) -> None:
        for start in range(0, len(tasks), 400):
            rows = [(t, self._files(member(spec, t % STRIDE))) for t in tasks[start : start + 400]]
            self._db.insert("REPLACE INTO member_files", rows)

    def _check_destinations(self, spec: bytes, tasks: range, origin: str, batch: Batch) -> None:
        db = self._db
        if not batch.checked_destinations:
            db.execute("CREATE TEMP TABLE IF NOT EXISTS destinations (path PRIMARY KEY, origin)")
            batch.checked_destinations = True
        for number in tasks[:_MOST_CHECKED_MEMBERS]:
            task = member(spec, number % STRIDE)
            for shown in _destinations(task):
                named = destination(task, shown, f"\1{number}\1")
                path = os.path.normpath(os.path.join(self._staging.directory, named))
                insert = "INSERT OR IGNORE INTO destinations VALUES (?, ?)"
                if path != os.devnull and not db.execute(insert, (path, origin)).rowcount:
                    (other,) = db.one("SELECT origin FROM destinations WHERE path = ?", path)
                    who = "more than once" if other == origin else f"by {other} too"
                    stem, ending = os.path.splitext(shown)
                    raise InputError(
                        f'the destination "{shown}" is written {who}, so one would be lost. Give '
                        f'each task its own, as in "{stem}-{{id}}{ending}"'
                    )

    def _sift(self, batch: Batch) -> Iterator[tuple[Kind, Sequence[int], int]]:
        """Each block's tasks that have to run, and how many of it are reused."""
        old = [clause for clause in batch.blocks if clause is None or clause.armed]
        for clause in chain(old, self.graph.in_order()):
            before = inf if self.fresh else clause.latest if clause else 0
            for kind, blocks in batch.blocks.get(clause, {}).items():
                for block in filter(None, blocks):
                    tasks, latest = (
                        self.reuse.sift(block, before) if self.lines.resumed else (block, 0)
                    )
                    stage = kind.stage.name
                    self.graph.latest[stage] = (
                        inf if tasks else max(self.graph.latest.get(stage, 0), latest)
                    )
                    batch.reused += len(block) - len(tasks)
                    yield kind, tasks, len(block) - len(tasks)

    def _note_need(self, need: Room) -> None:
        self.need = Room(*map(max, self.need, need))
        self.memory_a_core = max(self.memory_a_core, need.memory // need.cpus)


def _files_vary(task: Task) -> bool:
    """Whether the members of an array may have different programs, inputs or stdin."""
    found = programs(task.cmd, task.cwd or "") if task.cmd else task.call
    return not task.literal and "{index}" in repr((found, task.inputs, task.stdin, task.cwd))


def _destinations(task: Task) -> Iterator[str]:
    yield from {stream for stream in (task.stdout, task.stderr) if stream}
    for name, path in task.outputs.items() if isinstance(task.outputs, dict) else ():
        if not is_glob(name) and not name.endswith("/"):  # directories merge
            yield path + os.path.basename(name) if path.endswith("/") else path
