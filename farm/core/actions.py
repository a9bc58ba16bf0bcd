"""All that the core can ask of its driver. `Scheduler.decide` returns one `Actions`."""

from collections.abc import Hashable, Sequence
from enum import Enum
from typing import NamedTuple

from msgspec import Struct

from ..protocol import Fetch, Frame, Link, Outcome, Put, Terms
from .records import Accepted, Kind, Stage, Worker
from .shapes import Shape


class Fate(Enum):
    """Why an attempt is not its task's result."""

    RETRIED = "retried"
    INTERRUPTED = "interrupted"
    WORKER_BENCHED = "its worker was benched"
    WORKER_LEFT = "its worker left before it could be judged"
    TRIED_ELSEWHERE = "tried elsewhere to judge its worker"


class Ended(Struct):
    """An attempt that is its task's result."""

    worker: Worker
    outcome: Outcome
    attempts: int


class Discarded(NamedTuple):
    worker: Worker
    outcome: Outcome
    fate: Fate


class Closed(NamedTuple):
    """Tasks of one line that ended with no attempt as their result."""

    tasks: range
    state: str
    reason: str


class Departure(NamedTuple):
    worker: Worker
    reason: str
    planned: bool  # it left because it was told to


class Bundle(Struct):
    """Stands in a frame for a `Lend`, until the driver has described its tasks."""

    worker: Worker
    number: int
    lots: list[tuple[Terms, Sequence[int]]]


class Greeting(NamedTuple):
    """Stands in a frame for a `Site`, which the driver knows."""

    worker: Worker


class LookUp(NamedTuple):
    """Answered by `InputsFound`."""

    kind: Kind
    tasks: Sequence[int]


class Serve(NamedTuple):
    """Answered by `ChunksRead`."""

    worker: Worker
    link: Link
    fetch: Fetch


class Write(NamedTuple):
    """Answered by `UploadWritten`."""

    worker: Worker
    link: Link
    put: Put


class Submit(NamedTuple):
    """Answered by `PilotsSubmitted` or `SubmitFailed`."""

    group: str
    shape: Shape
    pilots: int


class Poll(NamedTuple):
    """Answered by `PilotsPolled` or `PollFailed`."""

    group: str
    shape: Shape
    unconnected: Sequence[str]  # whose logs matter, should they have ended


class Remove(NamedTuple):
    group: str
    shape: Shape
    pilot: str


class Actions(Struct):
    # To be recorded in this order, and committed.
    joined: list[Worker] = []
    discarded: list[Discarded] = []
    released: list[tuple[int, int]] = []  # attempts that will be no result: task and loan
    ended: list[Ended] = []
    closed: list[Closed] = []
    left: list[Departure] = []
    stages: set[Stage] = set()  # whose counts have changed
    lent: dict[Worker, Bundle] = {}
    # To be sent only after that.
    frames: list[tuple[Hashable, Frame]] = []
    # To be done outside the loop, in this order.
    look_up: list[LookUp] = []
    serve: list[Serve] = []
    write: list[Write] = []
    place: list[Accepted] = []  # answered by `FilesPlaced`
    ended_sessions: list[Link] = []  # what is left of their uploads is of no use
    pilots: list[Submit | Poll | Remove] = []
    # For the user.
    notes: list[str] = []
    trouble: str = ""  # why the run cannot go on
