"""Looks up the files of tasks with `after`, once their gate has opened."""

import os
from collections.abc import Sequence

from ..core.records import Lookup
from ..files.inputs import InputFinder, has_entries
from ..placeholders import member
from ..protocol import Entry
from ..store.files import TaskFiles
from ..store.store import Store
from ..task import RunError, Task
from .dependencies import Names, names_of


def inherits(task: Task, blind: bool) -> bool:
    """Whether it is given what the tasks before it brought back. `blind` says that its worker may
    not see the submit directory."""
    return task.inputs is None and (blind or task.is_sandboxed)


class LateInputs:
    """Looks at each path once, so make a new one when more tasks have ended."""

    def __init__(
        self,
        store: Store,
        finder: InputFinder,
        inherited: dict[Names, Sequence[Entry]],
        may_be_blind: bool,
    ) -> None:
        self._store, self._finder, self._may_be_blind = store, finder, may_be_blind
        self._inherited = inherited  # the run's, which this brings up to date
        self._seen: set[Names] = set()

    def look_up(self, tasks: Sequence[int], lookup: Lookup) -> bool:
        """Stores what it finds, and returns whether that is any file of a task's own.

        A task whose files are wrong fails when it is lent.
        """
        rows, last = [], None
        for number, line in zip(tasks, self._store.lines.of(tasks), strict=True):
            first = line.first
            if lookup is Lookup.BY_MEMBER:
                rows.append(self._files(member(line.spec, number - first), number))
            elif line is not last:
                last, files = line, self._files(member(line.spec, number - first), first)
                if files.staged or files.refusal:
                    rows.append(files)
        self._store.files.set_for_tasks(rows)
        return any(has_entries(row.staged) for row in rows)

    def _files(self, task: Task, number: int) -> TaskFiles:
        try:
            staged = self._finder.files(task)
            watched = self._finder.watched(task) if task.replace else None
            if inherits(task, self._may_be_blind) and (names := names_of(task)):
                self._find_inherited(names)
        except RunError:
            raise
        except Exception as error:
            return TaskFiles(number, b"", refusal=str(error))
        return TaskFiles(number, staged, watched)

    def _find_inherited(self, names: Names) -> None:
        """The files that the tasks before a gate brought back, and that are still there."""
        store, paths = self._store, list[str]()
        if names in self._seen or not store.files.any_brought():
            return
        for name in (*names.after, *names.after_any):
            if found := store.lines.find_with_batch(name):
                paths += store.files.brought_by(found.tasks)
            paths += store.files.brought_by_stage(name)
        whole = (os.path.join(self._finder.directory, path) for path in paths)
        self._inherited[names] = self._finder.entries(filter(os.path.isfile, whole), strict=False)
        self._seen.add(names)
