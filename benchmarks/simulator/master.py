"""A simulated master: the real scheduler, with dictionaries for its store."""

import time
from typing import Any, NamedTuple

from farm.core.records import STRIDE, Actions, Gate, Kind
from farm.core.scheduler import Scheduler
from farm.protocol import Frame, Lend, Lot, Recipe

from .world import World

RECIPE = Recipe()


class Peer(NamedTuple):
    """One connection."""

    worker: Any
    start: int  # of the master that it leads to
    serial: int


class SimulatedMaster:
    def __init__(self, world: World, durable: bool = False) -> None:
        self.world, self._durable = world, durable
        self.results: dict[int, tuple[str, int]] = {}  # state and attempts, if `durable`
        self.loans: dict[int, tuple[str, int]] = {}  # worker and loan, likewise
        self.bundles = self.starts = 0
        self.busy_seconds = 0.0  # real time spent in the scheduler
        self.up = False
        self.paused_until = 0.0
        self._inbox: list[tuple[Peer, Frame]] = []

    def start(self) -> None:
        world = self.world
        self.starts, self.up, self._inbox = self.starts + 1, True, []
        self.scheduler = Scheduler(world.bundle_seconds, world.timeout, self.starts << 32)
        self.scheduler.tick(world.now)
        work = self.scheduler.work
        self.results = {t: r for t, r in self.results.items() if r[0] == "succeeded"}
        kinds = []
        for line, array in enumerate(world.arrays):
            stage, tasks = work.stage(str(line)), world.tasks_of(line)
            stage.limit = array.limit
            gate = Gate() if array.after or array.after_any else None
            kinds.append(Kind(stage, gate, array.priority, array.need, array.retries))
            work.add(
                kinds[-1], [t for t in tasks if t not in self.results] if self.results else tasks
            )
            if gate:
                groups = (
                    [kinds[n].stage for n in lines] for lines in (array.after, array.after_any)
                )
                work.arm(gate, *groups)
        work.advance()
        for task, (name, loan) in list(self.loans.items()):
            if work.is_ready(kind := kinds[task // STRIDE]):
                self.scheduler.restore(name, "", loan, kind, task)
            else:
                del self.loans[task]
        self._tick(self.starts)

    @property
    def finished(self) -> bool:
        return self.up and not self.scheduler.work.pending

    def receive(self, peer: Peer, frame: Frame) -> None:
        if self.up and peer.start == self.starts:
            self._inbox.append((peer, frame))
            if len(self._inbox) == 1:
                self.world.at(max(self.world.now + 0.0005, self.paused_until), self.step)

    def step(self) -> None:
        if not self.up or self.world.now < self.paused_until:
            return
        scheduler, began = self.scheduler, time.process_time()
        scheduler.tick(self.world.now)
        inbox, self._inbox = self._inbox, []
        for peer, frame in inbox:
            if worker := scheduler.admit(peer, frame):
                for message in frame.messages:
                    scheduler.handle(worker, message)
        actions = scheduler.decide()
        for worker, (loan, lots) in actions.lent.items():
            alike = [Lot(terms, RECIPE, tasks, tasks) for terms, tasks in lots]
            scheduler.pool.send(worker, Lend(loan, worker.low, alike))
        self.bundles += len(actions.lent)
        frames = scheduler.frames()
        self.busy_seconds += time.process_time() - began
        self.commit_and_send(actions, frames)

    def commit_and_send(self, actions: Actions, frames: list[tuple[Any, Frame]]) -> None:
        self.commit(actions)
        for peer, frame in frames:
            self.world.carry(peer.worker.receive, peer, frame)

    def commit(self, actions: Actions) -> None:
        if not self._durable:
            return
        ended = [
            (outcome.task, "failed" if outcome.failure else "succeeded", attempts)
            for _, outcome, attempts in actions.ended
        ]
        ended += [(task, state, 0) for tasks, state, _ in actions.closed for task in tasks]
        for task in actions.released:
            self.loans.pop(task, None)
        for task, state, attempts in ended:
            assert task not in self.results, f"task {task} has a second result"
            self.results[task] = state, attempts
            self.loans.pop(task, None)
        for worker, (loan, lots) in actions.lent.items():
            self.loans.update((task, (worker.name, loan)) for _, tasks in lots for task in tasks)
        self.world.observer.committed(actions)

    def _tick(self, start: int) -> None:
        if self.up and start == self.starts:
            self.step()
            self.world.at(self.world.now + self.scheduler.tick_seconds, self._tick, start)
