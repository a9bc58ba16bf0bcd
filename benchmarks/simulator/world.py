"""The clock, the tasks and the network of a simulated pool."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from heapq import heappop, heappush
from itertools import count
from random import Random
from typing import Any, NamedTuple

from farm.protocol import Room
from farm.store.numbers import tasks_of
from farm.task import Limits, Line, Task

INPUT = "data"  # a file in the submit directory


@dataclass(frozen=True)
class Array:
    """A line of tasks, which is also a stage."""

    count: int
    seconds: tuple[float, float]  # the shortest and the longest, on a worker of speed 1
    need: Room = Room(1, 0, 0)  # noqa: RUF009
    priority: int = 0
    retries: int = 0
    limit: int | None = None
    after: tuple[int, ...] = ()  # earlier lines
    after_any: tuple[int, ...] = ()
    failing: frozenset[int] = frozenset()  # indexes that always fail
    poison: frozenset[int] = frozenset()  # indexes that kill their worker
    has_input: bool = False
    writing: frozenset[int] = frozenset()  # indexes that bring back a file
    output_bytes: int = 0

    def duration(self, index: int) -> float:
        low, high = self.seconds
        return low + (high - low) * (index * 2654435761 % 1000003) / 1000003


class Member(NamedTuple):
    line: int
    array: Array
    number: int  # its index

    @property
    def id(self) -> str:
        return f"a{self.line}.{self.number}"


class Observer:
    """Is told what really happens. This one does not mind."""

    def started(self, worker: Any, job: Any) -> None:
        pass

    def stopped(self, worker: Any, job: Any, interrupted: bool) -> None:
        pass

    def died(self, worker: Any) -> None:
        pass

    def decided(self, actions: Any) -> None:
        pass


class _Event(NamedTuple):
    when: float
    serial: int
    action: Callable[..., object]
    arguments: tuple[Any, ...]


@dataclass
class World:
    arrays: list[Array]
    random: Random
    bundle_seconds: float = 600.0
    timeout: float = 120.0
    latency: float = 0.002
    disk_seconds: float = 0.001  # the longest that a job outside the master's loop takes
    loss: float = 0.0  # the chance that a frame is lost, and again that it comes twice
    now: float = 0.0
    observer: Observer = field(default_factory=Observer)
    _events: list[_Event] = field(default_factory=list)
    _serial: Iterator[int] = field(default_factory=count)

    @cached_property
    def tasks(self) -> list[range]:
        """Of each line."""
        return [tasks_of(line + 1, array.count) for line, array in enumerate(self.arrays)]

    def member(self, task: int) -> Member:
        for line, tasks in enumerate(self.tasks):
            if task in tasks:
                return Member(line, self.arrays[line], task - tasks.start)
        raise AssertionError(f"there is no task {task}")

    def lines(self) -> Iterator[Line]:
        """The task file. A line is named by its stage in `after`, and by its id in `after_any`."""
        for line, array in enumerate(self.arrays):
            task = Task(
                ["simulated"],
                id=f"a{line}",
                count=array.count,
                inputs=[INPUT] if array.has_input else None,
                stage=f"s{line}",
                after=[f"s{other}" for other in array.after],
                after_any=[f"a{other}" for other in array.after_any],
                priority=array.priority,
                retries=array.retries,
                cpus=array.need.cpus,
                memory=array.need.memory or None,
                gpus=array.need.gpus,
            )
            yield Line("tasks", line + 1, task)
            if array.limit:
                yield Line("tasks", line + 1, Limits({f"s{line}": array.limit}))

    def at(self, when: float, action: Callable[..., object], *arguments: Any) -> None:
        heappush(self._events, _Event(when, next(self._serial), action, arguments))

    def carry(self, deliver: Callable[..., object], *arguments: Any) -> None:
        """Send a frame. All take equally long, so those of a connection stay in order."""
        chance = self.random.random() if self.loss else 1
        if chance >= self.loss:
            self.at(self.now + self.latency, deliver, *arguments)
        if chance > 1 - self.loss:
            self.at(self.now + self.latency * self.random.uniform(1, 500), deliver, *arguments)

    def run(self, until: Callable[[], bool], limit: float) -> None:
        while not until():
            when, _, action, arguments = heappop(self._events)
            self.now = max(self.now, when)
            if self.now > limit:
                raise AssertionError(f"the run has not finished after {limit:,.0f} s")
            action(*arguments)
