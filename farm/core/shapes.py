"""How large a pilot may be, and how large it should be for the tasks."""

from collections.abc import Sequence
from typing import NamedTuple

from ..protocol import Room
from .records import Kind

UNLIMITED = 1 << 60
WORKER_MEMORY = 128 << 20  # a pilot's own needs, with a margin
WORKER_DISK, DISK_A_SLOT = 512 << 20, 256 << 20


class Demand(NamedTuple):
    """The most that any task needs, of each."""

    need: Room = Room(1, 0, 0)
    memory_a_core: int = 0
    staged_bytes: int = 0

    def plus(self, other: "Demand") -> "Demand":
        return Demand(
            Room(*map(max, self.need, other.need)),
            max(self.memory_a_core, other.memory_a_core),
            max(self.staged_bytes, other.staged_bytes),
        )


class Shape(NamedTuple):
    """What to ask of the batch system for each pilot."""

    slots: int
    memory: int | None
    disk: int
    gpus: int
    walltime: float | None

    @property
    def room(self) -> Room:
        return Room(self.slots, self.memory or UNLIMITED, self.gpus)


class Sizes(NamedTuple):
    """What the user has fixed of a group's pilots. The rest follows the tasks."""

    slots: int | None = None
    memory: int | None = None
    disk: int | None = None
    gpus: int | None = None
    walltime: float | None = None
    setup_bytes: int = 0

    @property
    def largest(self) -> Room:
        gpus = UNLIMITED if self.gpus is None else self.gpus
        return Room(self.slots or UNLIMITED, self.memory or UNLIMITED, gpus)

    def shape_for(self, demand: Demand) -> Shape:
        need, memory = demand.need, self.memory
        slots = self.slots or need.cpus
        if need.memory and not memory:
            memory = max(need.memory, demand.memory_a_core * slots) + WORKER_MEMORY
        # An environment unpacks to several times its size.
        staged = 2 * demand.staged_bytes + 5 * self.setup_bytes
        disk = self.disk or WORKER_DISK + slots * DISK_A_SLOT + staged
        gpus = need.gpus if self.gpus is None else self.gpus
        return Shape(slots, memory, disk, gpus, self.walltime)

    def misfit(self, kind: Kind) -> str:
        """Why no such pilot could run such a task; or nothing."""
        options = ("cpus", "--slots"), ("memory", "--memory"), ("gpus", "--gpus")
        limits = self.slots, self.memory, self.gpus
        for (name, option), need, most in zip(options, kind.need, limits, strict=True):
            if most is not None and need > most:
                shown = [f"{n >> 20:,}M" if name == "memory" else n for n in (need, most)]
                return (
                    f"larger than any worker: it needs {name} {shown[0]}, and a worker has "
                    f"{shown[1]}. Ask for less, or raise {option}"
                )
        if self.walltime and kind.timeout > self.walltime:
            return (
                f"longer than any worker lives: its timeout is {kind.timeout:g} s, and the "
                f"walltime {self.walltime:g} s. Lower the timeout, or raise --walltime"
            )
        return ""


def misfit(kind: Kind, groups: Sequence[Sizes]) -> str:
    """Why none of these groups could run such a task; or nothing. With none, any may join."""
    reasons = [sizes.misfit(kind) for sizes in groups]
    return reasons[0] if reasons and all(reasons) else ""
