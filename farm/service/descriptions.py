"""Turns the core's bundles of numbers into messages, and remembers what each attempt is."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct

from ..core.records import Kind
from ..files.digests import task_fingerprint
from ..files.paths import is_glob
from ..loading.checks import encode
from ..loading.dependencies import Names, names_of
from ..loading.late_inputs import inherits
from ..placeholders import for_attempt, member
from ..protocol import PROGRAM, Entry, Lot, Recipe, Terms, unpack_entries
from ..store.files import TaskFiles
from ..store.lines import StoredLine
from ..store.rows import task_id
from ..store.store import Store
from ..task import Task, column_variable
from .calls import Calls

_PLAIN_TASK = Task()


class Description(Struct, gc=False):
    """What must be remembered of an attempt until it ends. Attempts that are alike share one."""

    line: StoredLine
    recipe: Recipe
    fingerprint: int
    task: Task  # an empty one, unless it says where things go
    blobs: Mapping[bytes, bytes] | None = None  # of a pickled call

    @property
    def is_stored(self) -> bool:
        """Whether its loan and its value are. A pickled call's are not."""
        return self.blobs is None


class Descriptions:
    def __init__(
        self,
        store: Store,
        calls: Calls,
        inherited: Mapping[Names, Sequence[Entry]],
        failures: Mapping[int, int],
    ) -> None:
        """`failures` has the failed attempts of each task so far."""
        self._store, self._calls = store, calls
        self._inherited, self._failures = inherited, failures
        self._unpack = lru_cache(64)(unpack_entries)
        self.by_attempt: dict[tuple[int, int], Description] = {}  # by task and loan

    def lots(
        self, loan: int, kind: Kind, terms: Terms, tasks: Sequence[int], blind: bool
    ) -> list[Lot]:
        """`blind` says that the worker may not see the submit directory."""
        lots: list[Lot] = []
        numbers: list[int] = []
        data: list[Any] = []
        for task, description, item in self.describe(loan, kind, tasks, blind):
            recipe = description.recipe
            if not lots or (recipe is not lots[-1].recipe and recipe != lots[-1].recipe):
                numbers, data = [], []
                lots.append(Lot(terms, recipe, numbers, data))
            numbers.append(task)
            data.append(item)
        return lots

    def describe(
        self, loan: int, kind: Kind, tasks: Sequence[int], blind: bool
    ) -> list[tuple[int, Description, Any]]:
        """Each task, with what differs between those that are alike, as `Lot` has it."""
        if function := self._calls.functions.get(kind):
            described = list(self._pickled(function.line, tasks))
        else:
            described = list(self._stored(tasks, blind))
        self.by_attempt.update(((task, loan), description) for task, description, _ in described)
        return described

    def _pickled(
        self, line: StoredLine, tasks: Iterable[int]
    ) -> Iterator[tuple[int, Description, Any]]:
        code = None
        for task in tasks:
            call = self._calls.by_task[task]
            if call.code is not code:
                code = call.code
                description = Description(line, code.recipe, 0, _PLAIN_TASK, code.blobs)
            yield task, description, call.arguments

    def _stored(self, tasks: Sequence[int], blind: bool) -> Iterator[tuple[int, Description, Any]]:
        lines, last = self._store.lines.of(tasks), None
        elsewhere = [(t, line) for t, line in zip(tasks, lines, strict=True) if line.files is None]
        files = self._store.files.of_tasks(
            list({key for task, line in elsewhere for key in (task, line.first)})
        )
        for number, line in zip(tasks, lines, strict=True):
            spec, first = line.spec, line.first
            index, attempt = number - first, self._failures.get(number, 0)
            if line is not last or b"{index}" in spec or b"{attempt}" in spec:
                last, task = line, member(spec, index)
                if b"{attempt}" in spec:
                    task = for_attempt(task, attempt)
                own = files.get(number) or files.get(first) or TaskFiles(number, line.files or b"")
                description = self._description(line, task, own, blind)
                work = task.cmd or encode((task.args or (), task.kwargs or {})).decode()
            yield number, description, (task_id(line.id, line.count, number), index, attempt, work)

    def _description(
        self, line: StoredLine, task: Task, files: TaskFiles, blind: bool
    ) -> Description:
        if files.refusal:
            return Description(line, Recipe(refusal=files.refusal), 0, _PLAIN_TASK)
        entries: Sequence[Entry] = self._unpack(files.staged) if files.staged else ()
        if self._inherited and inherits(task, blind) and (names := names_of(task)):
            programs = {entry.name for entry in entries if entry.kind == PROGRAM}
            earlier = (e for e in self._inherited.get(names, ()) if e.name not in programs)
            entries = [*entries, *earlier]
        watched = files.staged if files.watched is None else files.watched
        has_destinations = task.outputs is not None or task.stdout or task.stderr or task.replace
        return Description(
            line,
            _recipe(task, entries),
            task_fingerprint(line.content, watched),
            task if has_destinations else _PLAIN_TASK,
        )


@lru_cache(64)
def _plain_recipe(function: str) -> Recipe:
    return Recipe(function=function)


def _recipe(task: Task, entries: Sequence[Entry]) -> Recipe:
    env, sandboxed = task.env, task.is_sandboxed
    if task.columns:
        env = {column_variable(name): cell for name, cell in task.columns.items()} | (env or {})
    if not (entries or sandboxed or env or task.cwd or task.stdout or task.stdin):
        return _plain_recipe(task.call or "")
    outputs = [(os.path.normpath(name), is_glob(name)) for name in task.outputs or ()]
    return Recipe(
        entries,
        task.sandbox or sandboxed,
        None if task.outputs is None else outputs,
        env,
        task.cwd or "",
        task.stdin or "",
        task.stdout is not None and task.stdout == task.stderr,
        task.call or "",
    )
