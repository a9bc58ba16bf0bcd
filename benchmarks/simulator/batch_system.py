"""A simulated batch system, as a `Backend`: pilots queue, start, are held, or never connect."""

from collections.abc import Callable, Sequence

from farm.pilots.backend import Backend, Pilot, PilotRequest
from farm.protocol import Room

from .worker import SimulatedWorker
from .world import World

Start = Callable[[Room, str], SimulatedWorker]  # given its room, and its pilot's id
_DEFAULT_MEMORY = 1 << 30


class BatchSystem(Backend):
    name = "simulated"
    sends_runtime = True

    def __init__(
        self, world: World, start: Start, workers: int, slots: int, walltime: float | None
    ) -> None:
        super().__init__(workers, slots, walltime=walltime, max_idle=2)
        self._world, self._start = world, start
        self.trouble = 0.0  # the chance that a command or a pilot fails
        self.submitted = self.most_at_once = 0
        self._waiting: dict[str, Pilot] = {}  # queued or held
        self._running: dict[str, SimulatedWorker] = {}

    @property
    def pilots(self) -> dict[str, Pilot]:
        self._running = {id: worker for id, worker in self._running.items() if worker.alive}
        return self._waiting | dict.fromkeys(self._running, Pilot("running"))

    def submit(self, request: PilotRequest, count: int) -> list[str]:
        self._may_fail()
        ids = [f"p{self.submitted + n}" for n in range(count)]
        self.submitted += count
        for id in ids:
            self._waiting[id] = Pilot("queued")
            self._world.at(
                self._world.now + self._world.random.uniform(0, 8), self._run, id, request
            )
        alive = sum(pilot.state != "held" for pilot in self.pilots.values())
        self.most_at_once = max(self.most_at_once, alive)
        return ids

    def poll(self, request: PilotRequest) -> dict[str, Pilot]:
        self._may_fail()
        return self.pilots

    def cancel(self, request: PilotRequest, ids: Sequence[str]) -> None:
        for id in ids:
            self._waiting.pop(id, None)
            if id in self._running:
                self._running[id].evict()

    def close(self, request: PilotRequest, ids: Sequence[str]) -> None:
        self.cancel(request, list(self.pilots))  # by the run's name, as the real ones do

    def _run(self, id: str, request: PilotRequest) -> None:
        if self._waiting.pop(id, None) is None:
            return
        chance = self._world.random.random()
        if chance >= self.trouble:
            room = Room(request.slots, request.memory or _DEFAULT_MEMORY, request.gpus)
            self._running[id] = self._start(room, id)
        elif chance < self.trouble / 2:
            self._waiting[id] = Pilot("held", "no such image")

    def _may_fail(self) -> None:
        if self.trouble and self._world.random.random() < self.trouble:
            raise OSError("the batch system is down")
