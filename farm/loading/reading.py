"""Goes through a batch's lines: checks each, finds its files, and stores it.

Lines stream through to the store. What stays in memory is one number for each task, or one range
for an array.
"""

import os
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ..core.ranges import TaskQueue
from ..core.records import Kind, Lookup
from ..core.shapes import Demand
from ..files.inputs import InputFinder, files_vary, has_entries, may_need_files
from ..files.paths import is_glob
from ..placeholders import destination, member
from ..protocol import Room, unpack_entries
from ..store.files import TaskFiles
from ..store.lines import NewLine
from ..store.store import Store
from ..task import InputError, Limits, Line, PilotOptions, Task
from .batch import Batch, Growth
from .checks import bytes_of, check, seconds_of
from .dependencies import Clause, Dependencies, names_of
from .identity import content_of, key_of
from .kinds import Kinds, size_class
from .late_inputs import inherits

_MEMBERS_A_WRITE = 400
_MOST_CHECKED_MEMBERS = 10_000  # for clashing destinations; past it, no file is lost either


class _Alike(NamedTuple):
    kind: int
    tasks: TaskQueue


class Reading:
    def __init__(
        self,
        store: Store,
        finder: InputFinder,
        kinds: Kinds,
        dependencies: Dependencies,
        batch: Batch,
        *,
        awaited: bool,
        may_be_blind: bool,
    ) -> None:
        self._store, self._finder, self._kinds = store, finder, kinds
        self._dependencies, self._batch = dependencies, batch
        self._awaited, self._may_be_blind = awaited, may_be_blind
        self.tasks: dict[Clause | None, dict[Kind, TaskQueue]] = {}
        self._alike: dict[Hashable, _Alike] = {}  # by the fields that make a kind, as written
        self._last_files = b""

    def take(self, line: Line, added: bool) -> None:
        item = line.item
        if isinstance(item, Limits):
            self._batch.limits.update(item.limit)
        elif isinstance(item, PilotOptions):
            self._batch.pilot_options.update(item.pilot)
        else:
            self._take_task(item, line.origin, added)

    def _take_task(self, task: Task, origin: str, added: bool) -> None:
        batch = self._batch
        try:
            spec = check(task)
            varies = task.count is not None and b"{index}" in spec and files_vary(task)
            files, lookup = self._find_files(task, varies)
            alike = self._alike_to(task, origin, len(spec), files, lookup)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
        content = content_of(task, spec)
        new = NewLine(task, spec, key_of(task, content), content, files, alike.kind, origin, added)
        tasks = self._store.lines.add(new)
        if task.count is None:
            alike.tasks.append(tasks.start)
        else:
            alike.tasks.extend(tasks)
        batch.total += len(tasks)
        if task.stage:
            self._dependencies.count(task.stage, tasks)
        if self._awaited:
            batch.tasks.append(tasks)
        if task.columns:
            batch.columns.update(task.columns)
        try:
            if files is None and lookup is Lookup.NONE:
                self._store_member_files(spec, tasks)
            if (task.stdout or task.stderr or isinstance(task.outputs, dict)) and not task.replace:
                self._check_destinations(spec, tasks, origin)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None

    def _find_files(self, task: Task, varies: bool) -> tuple[bytes | None, Lookup]:
        """Those that all of a line's tasks have, if they can be known now."""
        if task.after or task.after_any:
            if inherits(task, self._may_be_blind) or may_need_files(task):
                return None, Lookup.BY_MEMBER if varies else Lookup.BY_LINE
            return b"", Lookup.NONE
        if varies:
            return None, Lookup.NONE
        return b"" if task.count == 0 else self._files(task), Lookup.NONE

    def _files(self, task: Task) -> bytes:
        files = self._finder.files(task)
        if files is not self._last_files and files:
            self._last_files = files
            staged = Demand(staged_bytes=sum(entry.size for entry in unpack_entries(files)))
            self._batch.demand = self._batch.demand.plus(staged)
        return files

    def _alike_to(
        self, task: Task, origin: str, size: int, files: bytes | None, lookup: Lookup
    ) -> _Alike:
        names, size = names_of(task), size_class(size + len(files or b""))
        by_member = files is None and lookup is Lookup.NONE
        has_files = has_entries(files) or by_member or bool(task.stdout or task.stderr)
        needs = task.cpus, task.memory, task.gpus, task.timeout
        key = task.stage, names, task.priority, task.retries, needs, size, has_files, lookup
        if (alike := self._alike.get(key)) and task.count != 0:
            return alike
        clause = self._dependencies.clause(names, origin) if names else None
        if task.stage:
            self._dependencies.join(task.stage, clause)
        stage = self._kinds.stage(task.stage)
        growth = self._batch.stages.setdefault(stage, Growth(origin))
        if task.count == 0 and task.stage and clause:
            growth.junctions.append(clause.gate)
        number = self._kinds.number(
            Kind(
                stage,
                clause.gate if clause else None,
                task.priority,
                Room(task.cpus, 0 if task.memory is None else bytes_of(task.memory), task.gpus),
                task.retries or 0,
                0.0 if task.timeout is None else seconds_of(task.timeout),
                size,
                self._awaited,
                has_files,
                lookup,
            )
        )
        queues = self.tasks.setdefault(clause, {})
        alike = _Alike(number, queues.setdefault(self._kinds.by_number[number], TaskQueue()))
        self._alike[key] = alike
        return alike

    def _store_member_files(self, spec: bytes, tasks: range) -> None:
        for start in range(0, len(tasks), _MEMBERS_A_WRITE):
            indexes = range(start, min(start + _MEMBERS_A_WRITE, len(tasks)))
            rows = [TaskFiles(tasks[index], self._files(member(spec, index))) for index in indexes]
            self._store.files.set_for_tasks(rows)

    def _check_destinations(self, spec: bytes, tasks: range, origin: str) -> None:
        for index, number in enumerate(tasks[:_MOST_CHECKED_MEMBERS]):
            task = member(spec, index)
            for shown in _destinations(task):
                named = destination(task, shown, f"\1{number}\1")  # its id is not yet sure
                path = os.path.normpath(os.path.join(self._finder.directory, named))
                if path == os.devnull:
                    continue
                if other := self._store.files.reserve_destination(path, origin):
                    who = "more than once" if other == origin else f"by {other} too"
                    stem, ending = os.path.splitext(shown)
                    raise InputError(
                        f'the destination "{shown}" is written {who}, so one would be lost. Give '
                        f'each task its own, as in "{stem}-{{id}}{ending}"'
                    )


def _destinations(task: Task) -> Iterator[str]:
    yield from {stream for stream in (task.stdout, task.stderr) if stream}
    for name, path in task.outputs.items() if isinstance(task.outputs, dict) else ():
        if not is_glob(name) and not name.endswith("/"):  # directories merge
            yield path + os.path.basename(name) if path.endswith("/") else path
