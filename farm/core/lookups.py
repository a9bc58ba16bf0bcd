"""Tasks whose gate has opened, while their inputs are looked up outside the loop."""

from collections.abc import Iterator

from msgspec import Struct

from .actions import LookUp
from .ranges import TaskQueue
from .records import Kind, Lookup

# Lookups start small, so that the first tasks start soon, and double, so that there are few.
_FIRST_TASKS, _MOST_TASKS = 16, 2048


class _Turn(Struct):
    asked: TaskQueue
    rest: TaskQueue
    most: int = _FIRST_TASKS


class Lookups:
    """Each kind has one lookup under way."""

    def __init__(self) -> None:
        self._turns: dict[Kind, _Turn] = {}

    def add(self, kind: Kind, tasks: TaskQueue) -> list[LookUp]:
        if turn := self._turns.get(kind):
            turn.rest.join(tasks)
            return []
        self._turns[kind] = _Turn(TaskQueue(), tasks)
        return self._ask(kind)

    def finish(self, kind: Kind) -> tuple[TaskQueue, list[LookUp]]:
        """The tasks that are now ready, and what to look up next."""
        return self._turns[kind].asked, self._ask(kind)

    def remove(self, kind: Kind, span: range) -> list[range]:
        turn = self._turns.get(kind)
        return [*turn.asked.remove(span), *turn.rest.remove(span)] if turn else []

    def has(self, kind: Kind, task: int) -> bool:
        turn = self._turns.get(kind)
        return bool(
            turn and any(task in part for part in (*turn.asked.parts(), *turn.rest.parts()))
        )

    def counts(self) -> Iterator[tuple[Kind, int]]:
        return ((kind, t.asked.size + t.rest.size) for kind, t in self._turns.items())

    def _ask(self, kind: Kind) -> list[LookUp]:
        turn = self._turns[kind]
        if not turn.rest:
            del self._turns[kind]
            return []
        first = next(turn.rest.parts())
        if kind.lookup is Lookup.BY_LINE and isinstance(first, range):  # one speaks for its array
            turn.asked = TaskQueue(turn.rest.take(len(first)))
            return [LookUp(kind, first[:1])]
        tasks = turn.rest.take(turn.most)
        turn.asked, turn.most = TaskQueue(tasks), min(2 * turn.most, _MOST_TASKS)
        return [LookUp(kind, tasks)]
