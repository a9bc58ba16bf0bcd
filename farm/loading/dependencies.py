"""What comes after what: resolves names, refuses cycles, and finds what is too old to reuse."""

from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from math import inf
from typing import NamedTuple

from msgspec import Struct, field

from ..core.events import GateMade
from ..core.records import Gate, Group
from ..placeholders import member
from ..store.attempts import Progress
from ..store.lines import Found, Membership
from ..store.store import Store
from ..task import InputError, Task, suggest
from .batch import Batch, Named
from .kinds import Kinds

_PRIME = (1 << 61) - 1


class Names(NamedTuple):
    after: tuple[str, ...]
    after_any: tuple[str, ...]


class Clause(Struct, eq=False):
    """One `after`, and the gate of all the tasks that say it."""

    names: Names
    origin: str
    gate: Gate = field(default_factory=Gate)
    latest: float = 0  # the latest loan of all before it; infinite if some of that is to run


def names_of(task: Task) -> Names | None:
    if not (task.after or task.after_any):
        return None
    return Names(tuple(map(str, task.after or ())), tuple(map(str, task.after_any or ())))


class Graph(Struct):
    """The dependencies of a run, or those that one batch adds."""

    clauses: dict[Names, Clause] = {}
    stages: dict[str, set[Clause]] = {}  # with the clauses of their members
    members: dict[str, int] = {}  # by stage: a sum that tells its tasks from others
    latest: dict[str, float] = {}  # by stage, as for a clause
    awaited: set[str] = set()  # stages that something comes after
    groups: dict[tuple[int, bool], Group] = {}  # by first task, and whether it is a whole line

    def add(self, new: "Graph") -> None:
        self.clauses |= new.clauses
        self.members |= new.members
        self.latest |= new.latest
        self.awaited |= new.awaited
        self.groups |= new.groups
        for stage, clauses in new.stages.items():
            self.stages.setdefault(stage, set()).update(clauses)


class Dependencies:
    """Of one batch. It changes nothing of the run's graph, and gathers its own in `new`."""

    def __init__(self, run: Graph, store: Store, kinds: Kinds, batch: Batch) -> None:
        self._run, self._store, self._kinds, self._batch = run, store, kinds, batch
        self.new = Graph()
        self._found: dict[str, tuple[Found, Clause | None]] = {}
        self._progress: dict[str, Progress] = {}

    def clause(self, names: Names, origin: str) -> Clause:
        return self._known(names) or self.new.clauses.setdefault(names, Clause(names, origin))

    def join(self, stage: str, clause: Clause | None) -> None:
        clauses = self.new.stages.setdefault(stage, set())
        if clause:
            clauses.add(clause)

    def count(self, stage: str, tasks: range) -> None:
        self.new.members[stage] = self._members(stage) + _mark(tasks)

    def sifted(self, stage: str, latest: float) -> None:
        """Tell it the latest loan among some of a stage's tasks, or infinity if any is to run."""
        self.new.latest[stage] = max(self._stage_latest(stage), latest)

    def in_order(self, used: Iterable[Clause | None]) -> Iterator[Clause | None]:
        """The clauses that the batch `used`, each after all that it depends on.

        Names and cycles are checked before the first. The caller must have sifted a clause's tasks
        before it asks for the next, whose `latest` is then set.
        """
        needs = self._dependencies()
        try:
            order = list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            raise _cycle(error.args[1]) from None
        for stage in self._run.awaited.intersection(self.new.stages):
            self._changed_at(stage)
        yield from [c for c in used if c is None or c.names in self._run.clauses]
        latest: dict[Clause | str, float] = {}
        for node in order:
            before = [latest[other] for other in needs.get(node, ())]
            if isinstance(node, str):
                latest[node] = max(self._latest_of(node), *before, 0)
            elif node.names in self._run.clauses:
                latest[node] = node.latest
            else:
                latest[node] = node.latest = max(before)
                yield node

    def finish(self) -> None:
        """Put the new gates, and the groups that they wait for, in the batch."""
        groups = {name: self._group(name, *found) for name, found in self._found.items()}

        def named(names: Iterable[str]) -> Iterator[Group]:
            for name in names:
                if name in groups:
                    yield groups[name]
                if name in self._run.stages or name in self.new.stages:
                    self.new.awaited.add(name)
                    yield self._kinds.stage(name)

        for (after, after_any), clause in self.new.clauses.items():
            self._batch.gates.append(GateMade(clause.gate, [*named(after)], [*named(after_any)]))

    def _known(self, names: Names | None) -> Clause | None:
        return names and (self._run.clauses.get(names) or self.new.clauses.get(names))

    def _members(self, name: str) -> int:
        return self.new.members.get(name) or self._run.members.get(name, 0)

    def _stage_latest(self, name: str) -> float:
        return self.new.latest.get(name) or self._run.latest.get(name, 0)

    def _dependencies(self) -> dict[Clause | str, Iterable[Clause | str]]:
        # Old clauses can be part of a new cycle only if the batch joins a stage that they await.
        whole = not self._run.awaited.isdisjoint(self.new.stages)
        needs: dict[Clause | str, Iterable[Clause | str]] = {}
        todo = list(self.new.clauses.values())
        for clauses in self.new.stages.values() if whole else ():
            todo += clauses
        while todo:
            clause = todo.pop()
            if clause in needs or (clause.names in self._run.clauses and not whole):
                continue
            needs[clause] = names = [*clause.names.after, *clause.names.after_any]
            for name in names:
                if name not in needs:
                    needs[name] = members = self._resolve(name, clause)
                    todo += members
        return needs

    def _resolve(self, name: str, asker: Clause) -> set[Clause]:
        """The clauses of all the tasks that a name means."""
        old, new = self._run.stages, self.new.stages
        clauses = old.get(name, set()) | new.get(name, set())
        if found := self._store.lines.find_with_batch(name):
            clause = self._known(names_of(member(found.line.spec, None)))
            self._found[name] = found, clause
            if clause:
                clauses.add(clause)
        elif name not in old and name not in new:
            known = [*old, *new, *self._store.lines.some_ids()]
            hint = " Give each task its own line." if "{index}" in name else suggest(name, known)
            raise InputError(
                f'{asker.origin}: it comes after "{name}", which is no task or stage.{hint}'
            )
        return clauses

    def _latest_of(self, name: str) -> float:
        latest = max(self._stage_latest(name), self._changed_at(name))
        if name not in self._found:
            return latest
        found, store = self._found[name][0], self._store
        is_new = found.line.position >= store.lines.end
        has_run = store.lines.resumed or not is_new
        progress = store.attempts.progress(found.tasks) if has_run else Progress()
        if is_new:
            self._progress[name] = progress
        stands = progress.ended == len(found.tasks) and not progress.spoiled
        if stands and progress.latest_loan < store.first_loan:
            return max(latest, progress.latest_loan)
        return inf

    def _changed_at(self, name: str) -> int:
        """The last loan before this stage or array last gained or lost a member."""
        members = self._members(name)
        if name in self._found:
            found = self._found[name][0]
            if found.whole and found.line.count is not None:
                members += _mark(found.tasks)
        if not members:
            return 0
        known = self._store.lines.membership(name)
        if known and known.members == members % _PRIME:
            return known.changed
        changed = self._store.first_loan - 1 if known else 0
        self._batch.memberships[name] = Membership(members % _PRIME, changed)
        return changed

    def _group(self, name: str, found: Found, clause: Clause | None) -> Group:
        key = found.tasks.start, found.whole
        if group := self._run.groups.get(key):
            return group
        group = self.new.groups[key] = Group(name)
        junction = clause.gate if clause and not found.tasks else None
        self._batch.named.append(Named(group, found.tasks, junction, self._progress.get(name)))
        return group


def _mark(tasks: range) -> int:
    return pow(tasks.start * (1 << 30) + len(tasks), 5, _PRIME)


def _cycle(nodes: list[Clause | str]) -> InputError:
    names = [f'"{node}"' for node in reversed(nodes[1:]) if isinstance(node, str)]
    origin = next(node.origin for node in nodes if isinstance(node, Clause))
    shown = names if len(names) <= 12 else [*names[:10], f"({len(names) - 10:,} more)"]
    return InputError(
        f"{origin}: a cycle, in which nothing can start: {' after '.join([*shown, names[0]])}. "
        'Take one of these out of its "after"'
    )
