"""Task lines that have been checked and stored, and are ready to join the run."""

from typing import NamedTuple

from msgspec import Struct

from ..core.events import GateMade, LoanFound
from ..core.ranges import TaskQueue
from ..core.records import Gate, Group, Kind, Stage
from ..core.shapes import Demand
from ..store.attempts import Progress
from ..store.lines import Membership


class Growth(Struct):
    """What a batch adds to a stage."""

    origin: str  # of its first line there
    to_run: int = 0
    reused: int = 0
    junctions: list[Gate] = []  # of its empty arrays


class Named(NamedTuple):
    """A task or an array that something comes after."""

    group: Group
    tasks: range
    junction: Gate | None  # its own gate, if it is an empty array
    progress: Progress | None  # None if it may be running, so that only the loop can tell


class Batch(Struct):
    total: int = 0
    reused: int = 0
    tasks: list[range] = []  # line by line, if they are awaited
    # For the core.
    stages: dict[Stage, Growth] = {}
    named: list[Named] = []
    gates: list[GateMade] = []
    to_run: dict[Kind, TaskQueue] = {}
    loans: list[LoanFound] = []
    limits: dict[str, int] = {}
    demand: Demand = Demand()
    # For the store, and for backends.
    columns: dict[str, str] = {}
    memberships: dict[str, Membership] = {}
    pilot_options: dict[str, str] = {}
