"""Collections of task numbers whose size does not grow with an array's."""

from array import array
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from math import inf
from typing import Generic, TypeVar

T = TypeVar("T")

_SHORT_RANGE = 16  # up to this many numbers take less room than a range of their own
_MOST_PACKED = 1024  # numbers in one part, which bounds the cost of finding one


class _Part:
    """A range, or packed numbers in any order. All are from `low` to `high`."""

    __slots__ = ("high", "low", "tasks")

    def __init__(self, tasks: "range | array[int]") -> None:
        self.tasks = tasks
        ends = (tasks[0], tasks[-1]) if isinstance(tasks, range) else tasks
        self.low, self.high = min(ends), max(ends)


class TaskQueue:
    """Task numbers in order: consecutive ones as ranges, and the others in 8 bytes each."""

    __slots__ = ("_parts", "size")

    def __init__(self, tasks: Sequence[int] = ()) -> None:
        self._parts: list[_Part] = []
        self.size = 0
        self.extend(tasks)

    def __len__(self) -> int:
        return self.size

    @property
    def first(self) -> int:
        return self._parts[0].tasks[0]

    def parts(self) -> Iterator[Sequence[int]]:
        """Its tasks in order, as ranges and as lists of bounded length."""
        return (part.tasks for part in self._parts)

    def spans(self) -> Iterator[range]:
        """Its tasks in order, as ranges only."""
        for tasks in self.parts():
            yield from as_ranges(tasks)

    def append(self, task: int) -> None:
        last = self._parts[-1] if self._parts else None
        if last is None or isinstance(last.tasks, range) or len(last.tasks) == _MOST_PACKED:
            self._parts.append(_Part(array("q", [task])))
        else:
            last.tasks.append(task)
            if task > last.high:
                last.high = task
            elif task < last.low:
                last.low = task
        self.size += 1

    def extend(self, tasks: Sequence[int]) -> None:
        if len(tasks) <= _SHORT_RANGE:
            for task in tasks:
                self.append(task)
            return
        self.size += len(tasks)
        if not isinstance(tasks, range):
            starts = range(0, len(tasks), _MOST_PACKED)
            self._parts += (_Part(array("q", tasks[at : at + _MOST_PACKED])) for at in starts)
            return
        last = self._parts[-1].tasks if self._parts else None
        if isinstance(last, range) and last.stop == tasks.start:
            self._parts[-1] = _Part(range(last.start, tasks.stop))
        else:
            self._parts.append(_Part(tasks))

    def join(self, later: "TaskQueue") -> None:
        """Put another queue's tasks behind these. That queue must not be used again."""
        if later.size <= _MOST_PACKED:  # so that many small additions do not make many parts
            for tasks in later.parts():
                self.extend(tasks)
        else:
            self._parts += later._parts
            self.size += later.size

    def take(self, most: int, up_to: float = inf) -> Sequence[int]:
        """Remove tasks from the first part: at least one, and then none numbered past `up_to`."""
        part = self._parts[0]
        tasks = part.tasks
        count = min(most, len(tasks))
        if part.high > up_to:
            count = next((at for at in range(1, count) if tasks[at] > up_to), count)
        if count == len(tasks):
            del self._parts[0]
        else:
            part.tasks = tasks[count:]
        self.size -= count
        return tasks[:count]

    def remove(self, span: range) -> list[range]:
        """Take out those of its tasks that are in `span`, and return them."""
        removed: list[range] = []
        count = at = 0
        while at < len(self._parts) and count < len(span):
            part, kept = self._parts[at], 1
            if part.low < span.stop and span.start <= part.high:
                found, rest = _split(part.tasks, span)
                if found:
                    self._parts[at : at + 1] = rest
                    removed += found
                    count += sum(map(len, found))
                    kept = len(rest)
            at += kept
        self.size -= count
        return removed


def _split(tasks: "range | array[int]", span: range) -> tuple[list[range], list[_Part]]:
    """What lies in `span`, and what does not."""
    if not isinstance(tasks, range):
        if len(span) == 1 and span.start not in tasks:
            return [], []
        rest = array("q", [task for task in tasks if task not in span])
        return as_ranges(filter(span.__contains__, tasks)), [_Part(rest)] if rest else []
    found = overlap(tasks, span)
    if not found:
        return [], []
    # What lies near the cut is packed, so that more cuts there do not each make a part.
    before, after = range(tasks.start, found.start), range(found.stop, tasks.stop)
    near = array("q", before[-_MOST_PACKED:]), array("q", after[:_MOST_PACKED])
    remains = before[:-_MOST_PACKED], *near, after[_MOST_PACKED:]
    return [found], [_Part(part) for part in remains if part]


class RangeMap(Generic[T]):
    """Values for ranges of tasks that do not overlap."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._items: list[tuple[range, T]] = []

    def __bool__(self) -> bool:
        return bool(self._items)

    def add(self, span: range, value: T) -> None:
        at = bisect_right(self._starts, span.start)
        self._starts.insert(at, span.start)
        self._items.insert(at, (span, value))

    def get(self, task: int) -> T | None:
        if at := bisect_right(self._starts, task):
            span, value = self._items[at - 1]
            if task in span:
                return value
        return None

    def discard(self, task: int) -> None:
        """Remove the range that `get` finds for this task."""
        at = bisect_right(self._starts, task) - 1
        del self._starts[at], self._items[at]

    def values(self) -> list[T]:
        return [value for _, value in self._items]


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def within(some: Sequence[int], others: Collection[int]) -> list[int]:
    """The tasks that are in both. If `some` is a range, only the smaller is gone through."""
    if isinstance(some, range) and len(some) > len(others):
        return [task for task in others if task in some]
    return [task for task in some if task in others]


def as_ranges(tasks: Iterable[int]) -> list[range]:
    """The same numbers, with each run of consecutive ones as one range."""
    if isinstance(tasks, range):
        return [tasks]
    spans: list[range] = []
    for task in tasks:
        if spans and spans[-1].stop == task:
            spans[-1] = range(spans[-1].start, task + 1)
        else:
            spans.append(range(task, task + 1))
    return spans
