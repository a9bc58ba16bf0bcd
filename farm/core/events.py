"""All that can happen to the core. `Scheduler.handle` takes these, and nothing else changes it."""

from collections.abc import Hashable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct

from ..protocol import Chunks, Frame, Link, Outcome
from .ranges import TaskQueue
from .records import Accepted, Gate, Group, Kind, Stage, Worker
from .shapes import Demand, Sizes


class Event(Struct):
    pass


class TimePassed(Event):
    now: float


# New tasks come as the next five, in this order. Stages first count all of them, so the rest may
# be spread over many steps.


class StageGrew(Event):
    stage: Stage
    to_run: int
    reused: int = 0
    junctions: Sequence[Gate] = ()  # of its new empty arrays


class GroupNamed(Event):
    """Something comes after a task or an array."""

    group: Group
    tasks: range
    ended: int
    spoiled: bool
    junction: Gate | None = None  # its own gate, if it is an empty array


class GateMade(Event):
    gate: Gate
    after: Sequence[Group]
    after_any: Sequence[Group]


class TasksAdded(Event):
    kind: Kind
    tasks: TaskQueue


class LoanFound(Event):
    """An earlier master left these tasks with a worker that may still live."""

    kind: Kind
    tasks: list[int]
    number: int
    worker: str
    group: str
    pilot: str


class DemandGrew(Event):
    demand: Demand


# Requests.


class LimitSet(Event):
    stage: str
    limit: int


class Reach(IntEnum):
    """Which of the tasks that it names a cancellation ends."""

    WAITING = 0  # those that are not lent
    UNSTARTED = 1  # also those in a worker's backlog
    RUNNING = 2  # all


class CancelAsked(Event):
    spans: Sequence[tuple[Kind, range]]
    reach: Reach


class StopAsked(Event):
    pass


# Workers, and the work on their files.


class FrameReceived(Event):
    peer: Hashable
    frame: Frame


class InputsFound(Event):
    """The lookup that was asked for this kind is done."""

    kind: Kind
    has_files: bool


class ChunksRead(Event):
    worker: Worker
    link: Link
    chunks: Chunks


class UploadWritten(Event):
    worker: Worker
    link: Link


class FilesPlaced(Event):
    accepted: Accepted
    outcomes: Sequence[Outcome]  # some or all of those; each a failure if its files could not be


# Pilots.


class Pilot(NamedTuple):
    """A pilot as the batch system sees it. `state` is "queued", "running", "held" or "ended"."""

    state: str
    reason: str = ""
    host: str = ""


class GroupOpened(Event):
    """There is a backend to ask for pilots."""

    name: str
    sizes: Sizes
    most: int
    most_queued: int
    poll_seconds: float
    is_local: bool  # its workers are processes of the master's, which start at once
    addresses: Sequence[str]  # what its nodes must reach


class PilotsSubmitted(Event):
    group: str
    ids: Sequence[str]


class SubmitFailed(Event):
    group: str
    said: str


class PilotsPolled(Event):
    group: str
    found: Mapping[str, Pilot]
    logs: Mapping[str, str]  # the end of the stderr of those that are held or have ended


class PollFailed(Event):
    group: str
    said: str
