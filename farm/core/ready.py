"""The tasks that are ready, in the order in which they are lent."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import NamedTuple

from .ranges import TaskQueue
from .records import Kind


class _Entry(NamedTuple):
    """A kind's place in line. The smallest goes first."""

    urgency: tuple[int, int]  # its rank, and how new its gate is; both negated
    first: int  # task
    serial: int
    kind: Kind
    tasks: TaskQueue


class Choice(NamedTuple):
    kind: Kind
    heap: list[_Entry]  # of which it is the first


class Ready:
    """A queue for each kind, and a heap of those. A kind that some worker could not take moves to
    a side heap of kinds with the same needs, so that it is looked at once and holds up no other."""

    def __init__(self) -> None:
        self.size = 0
        self._entries: dict[Kind, _Entry] = {}  # any other that is in a heap is out of date
        self._main: list[_Entry] = []
        self._sides: dict[Hashable, list[_Entry]] = {}
        self._serial = count()

    def push(self, kind: Kind, tasks: TaskQueue) -> None:
        self.size += tasks.size
        if entry := self._entries.get(kind):
            entry.tasks.join(tasks)
        else:
            self._enter(kind, tasks, self._main)

    def push_front(self, kind: Kind, tasks: TaskQueue) -> None:
        self.size += tasks.size
        if entry := self._entries.get(kind):
            tasks.join(entry.tasks)
        self._enter(kind, tasks, self._main)

    def remove(self, kind: Kind, span: range) -> list[range]:
        """Returns those that were here."""
        if (entry := self._entries.get(kind)) is None:
            return []
        removed = entry.tasks.remove(span)
        self.size -= sum(map(len, removed))
        if not entry.tasks:
            del self._entries[kind]
        return removed

    def best(self, suits: Callable[[Kind], bool]) -> Choice | None:
        while (first := self._first(self._main)) and not suits(kind := first.kind):
            needs: Hashable = kind.need, kind.stage if kind.stage.limit else None
            heappush(self._sides.setdefault(needs, []), heappop(self._main))
        best = self._main
        for needs, heap in list(self._sides.items()):
            if (first := self._first(heap)) is None:
                del self._sides[needs]
            elif (not best or first < best[0]) and suits(first.kind):
                best = heap
        return Choice(best[0].kind, best) if best else None

    def take(self, choice: Choice, most: int) -> Sequence[int]:
        """At least one task. Kinds that are equally urgent take turns, in the order of numbers."""
        entry = heappop(choice.heap)
        rival = self._first(choice.heap)
        up_to = rival.first if rival and rival.urgency == entry.urgency else inf
        taken = entry.tasks.take(most, up_to)
        self.size -= len(taken)
        self._enter(entry.kind, entry.tasks, choice.heap)
        return taken

    def counts(self) -> Iterator[tuple[Kind, int]]:
        return ((kind, entry.tasks.size) for kind, entry in self._entries.items())

    def _enter(self, kind: Kind, tasks: TaskQueue, heap: list[_Entry]) -> None:
        if tasks.size:
            urgency = -kind.rank, -kind.gate.wave if kind.gate else 0
            entry = _Entry(urgency, tasks.first, next(self._serial), kind, tasks)
            self._entries[kind] = entry
            heappush(heap, entry)
        else:
            self._entries.pop(kind, None)

    def _first(self, heap: list[_Entry]) -> _Entry | None:
        while heap and self._entries.get(heap[0].kind) is not heap[0]:
            heappop(heap)
        return heap[0] if heap else None
