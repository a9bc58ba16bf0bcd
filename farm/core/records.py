"""What the core remembers of tasks, workers and loans."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from enum import IntEnum, auto
from math import inf
from typing import Any, NamedTuple

from msgspec import Struct, field

from ..protocol import Link, Outcome, Room
from .ranges import TaskQueue
from .standing import TRANSITIONS, USABLE, Change, Standing

# A rank is a priority, and below that these two bits.
_PRIORITY_STEP = 4
LIMITED = 2  # a place under a limit must not wait in a backlog
_NEWLY_READY = 1


class Group(Struct, eq=False):
    """Tasks that others can come after: one task, an array or a stage."""

    name: str | None
    pending: int = 0
    spoiled: bool = False  # a member ended without succeeding
    waiting: list[Wait] = []  # for it to end


class Wait(NamedTuple):
    gate: Gate
    needs_success: bool


class Stage(Group, eq=False):
    order: int = 0  # of first mention
    dependents: list[Wait] = []  # all that ever waited for it
    limit: int | None = None
    lent: int = 0
    total: int = 0
    reused: int = 0
    ended: dict[str, int] = {}  # by state
    samples: int = 0
    mean_seconds: float = 0.0
    spread_seconds: float = 0.0

    def measure(self, durations: Iterable[float]) -> None:
        samples, mean, spread = self.samples, self.mean_seconds, self.spread_seconds
        for seconds in durations:
            # A plain mean at first; then the last twenty or so, to follow durations that drift.
            samples += 1
            error = seconds - mean
            weight = 0.05 if samples > 20 else 1 / samples
            mean += weight * error
            if samples > 1:
                spread += weight * (abs(error) - spread)
        self.samples, self.mean_seconds, self.spread_seconds = samples, mean, spread

    @property
    def high_seconds(self) -> float:
        return self.mean_seconds + 2 * self.spread_seconds

    @property
    def full(self) -> bool:
        return self.limit is not None and self.lent >= self.limit

    @property
    def may_grow(self) -> bool:
        """Whether nothing that comes after it has been set free."""
        return all(wait.gate.waits for wait in self.dependents)


class Gate(Struct, eq=False):
    """One `after`, shared by all the tasks that say it, so that N after M costs N + M."""

    waits: int = 1  # groups yet to end, and one more until it is armed
    groups: Sequence[Group] = ()
    spoiler: str | None = None  # the group whose failure skips these tasks
    wave: int = 0  # when it opened
    behind: dict[Kind, TaskQueue] = {}
    relays: list[Group] = []  # each has an empty array behind this gate


class Lookup(IntEnum):
    """Whether a task's inputs are looked up once its gate opens, before it is ready."""

    NONE = auto()
    BY_LINE = auto()
    BY_MEMBER = auto()  # they differ within an array


class Kind(Struct, eq=False):
    """Tasks that are scheduled alike. Each line has one."""

    stage: Stage
    gate: Gate | None = None
    priority: int = 0
    need: Room = Room(1, 0, 0)
    retries: int = 0
    timeout: float = 0.0
    size: int = 0  # of its description in bytes, roughly, where that is large
    awaited: bool = False  # by a caller in Python
    has_files: bool = False  # to check or to write after any attempt, whatever that brings back
    lookup: Lookup = Lookup.NONE

    @property
    def rank(self) -> int:
        limited = 0 if self.stage.limit is None else LIMITED
        return self.priority * _PRIORITY_STEP + limited + (_NEWLY_READY if self.gate else 0)


class Loan(NamedTuple):
    """The terms on which a worker holds some tasks. A task and a loan's number name an attempt."""

    worker: Worker
    number: int
    kind: Kind
    need: Room  # of these attempts
    cores: int  # each one's share of the worker
    rank: int


class Accepted(Struct, eq=False):
    """Outcomes of one loan that count, while their files are being put in place."""

    loan: Loan
    outcomes: Sequence[Outcome]
    link: Link  # of the session in which they came, with their uploads
    frame: int  # which cannot be acknowledged as saved until then


class Worker(Struct, eq=False):
    name: str
    host: str = ""
    pid: int = 0
    group: str = ""  # of its pilot
    pilot: str = ""
    room: Room = Room(0, 0, 0)
    first_slot: int = -1
    deadline: float = inf
    standing: Standing = Standing.WORKING
    # Its session.
    peer: Hashable | None = None  # None while a restarted master waits for it
    link: Link = field(default_factory=Link)
    outbox: list[Any] = []
    heard: float = 0.0
    saved: int = 0
    unwritten: deque[int] = field(default_factory=deque)  # frames with uploads not yet on disk
    uploading: set[int] = set()  # tasks
    # What it holds, by task.
    held: dict[int, Loan] = {}
    placing: dict[int, Accepted] = {}
    doubts: dict[int, tuple[Kind, Outcome]] = {}  # provisional failures
    load: int = 0  # cores of all that it holds
    limited: int = 0  # of those, under a limit
    ranks: dict[int, int] = {}  # of those, by rank
    low: int = 0  # cores of backlog under which it needs more
    task_seconds: float = 1.0  # the usual length of a task in its last bundle
    running: Sequence[int] = ()
    staging: int = 0
    busy_at: float = 0.0
    bucket: int | None = None  # where the pool has filed its backlog
    barren: set[Room] = set()  # it had nothing to give back for these
    successes: int = 0
    failures: int = 0

    def __repr__(self) -> str:
        return f"Worker({self.name!r})"

    @property
    def usable(self) -> bool:
        return self.standing in USABLE and self.peer is not None

    @property
    def is_empty(self) -> bool:
        """Whether no task depends on it any more."""
        return not (self.held or self.placing or self.doubts)

    def undergo(self, change: Change) -> bool:
        """Returns whether that changed its standing."""
        before = self.standing
        self.standing = TRANSITIONS.get((before, change), before)
        return self.standing is not before

    def cores(self, need: Room) -> int:
        """A task's share of this worker, in cores, by whichever resource it takes most of."""
        cpus, memory, gpus = self.room
        return max(
            need.cpus,
            divide_up(need.memory * cpus, memory) if memory else 0,
            divide_up(need.gpus * cpus, gpus) if gpus else 0,
        )


def divide_up(amount: int, unit: int) -> int:
    return -(-amount // unit)
