"""Seeded faults in a simulated pool. Then they heal, and the run must finish.

python -m benchmarks.simulator.faults SEEDS [FIRST]
"""

import sys
from random import Random

from farm.core.events import Reach
from farm.protocol import INLINE_BYTES, Room
from farm.requests import Cancel, Stop

from .batch_system import BatchSystem
from .master import SimulatedMaster
from .referee import Referee
from .worker import SimulatedWorker
from .world import Array, World

GB = 1 << 30
# The first room holds any task.
ROOMS = Room(4, 8 * GB, 1), Room(1, 2 * GB, 0), Room(2, 4 * GB, 0), Room(4, 4 * GB, 0)
NEEDS = *[Room(1, 0, 0)] * 5, Room(2, 0, 0), Room(1, 3 * GB, 0), Room(1, 0, 1), Room(4, 0, 0)
OF_WORKERS = "evict", "crash", "partition", "pause"
OF_THE_REST = "loss", "batch system", "cancel", "kill master", "stop master", "pause master"
FAULTS = OF_WORKERS + OF_THE_REST


class Scenario:
    def __init__(self, seed: int) -> None:
        self.random = random = Random(seed)
        arrays = [_array(random, line) for line in range(random.randint(1, 5))]
        self.world = world = World(arrays, random, random.choice([2, 20, 600]), timeout=16)
        world.disk_seconds = random.choice([0.001, 0.001, 2])
        self.faults = random.sample(FAULTS, random.randint(0, len(FAULTS)))
        self.walltime = random.choice([None, None, 60, 200])
        self.batch_system: BatchSystem | None = None
        if random.random() < 0.5:
            most = random.randint(1, 5)
            self.batch_system = BatchSystem(world, self._start_pilot, most, 4, self.walltime)
        self._is_restarting = False

    def run(self) -> None:
        world, random, pool = self.world, self.random, self.batch_system
        with SimulatedMaster(world, [pool] if pool else []) as self.master:
            world.observer = self.referee = Referee(self.master)
            self.master.start()
            if not pool:
                self._join(ROOMS[0], bad=False)
            for _ in range(random.randint(0, 1 if pool else 5)):
                when, bad = random.choice([0, 5]) * random.random(), random.random() < 0.2
                world.at(when, self._join, random.choice(ROOMS), bad)
            for _ in range(random.randint(1, 25) if self.faults else 0):
                world.at(random.uniform(0, 120), self._strike, random.choice(self.faults))
            world.run(self._is_over, limit=20_000)
            self.referee.final()
        assert not pool or pool.most_at_once <= pool.workers, "more pilots than were allowed"

    def _is_over(self) -> bool:
        """Meanwhile a user replaces each worker that was started by hand, and resumes the run."""
        world, master = self.world, self.master
        while self.referee.deaths:
            if not (dead := self.referee.deaths.pop()).pilot:
                world.at(world.now + self.random.uniform(0, 10), self._join, dead.room, dead.bad)
        if master.up or self._is_restarting:
            return False
        if not master.finished:
            self._restart_at(world.now + self.random.uniform(0, 10), after_crash=False)
        return master.finished

    def _join(self, room: Room, bad: bool, pilot: str = "") -> SimulatedWorker:
        name, speed = f"w{len(self.referee.workers)}", self.random.uniform(0.6, 1.4)
        worker = SimulatedWorker(self.master, name, room, speed, bad, self.walltime, pilot)
        self.referee.workers[name] = worker
        return worker

    def _start_pilot(self, room: Room, pilot: str) -> SimulatedWorker:
        return self._join(room, self.random.random() < 0.1, pilot)

    def _restart_at(self, when: float, after_crash: bool) -> None:
        def restart() -> None:
            self._is_restarting = False
            self.referee.restart(after_crash)

        self._is_restarting = True
        self.world.at(when, restart)

    def _strike(self, fault: str) -> None:
        world, master, random = self.world, self.master, self.random
        until = world.now + random.choice([0.5, 5, 20, 60]) * random.random()
        if fault in OF_WORKERS:
            if alive := [worker for worker in self.referee.workers.values() if worker.alive]:
                _strike_worker(random.choice(alive), fault, until)
        elif fault == "loss":
            world.loss = 0.15
            world.at(until, setattr, world, "loss", 0.0)
        elif fault == "batch system" and self.batch_system:
            self.batch_system.trouble = 0.5
            world.at(until, setattr, self.batch_system, "trouble", 0.0)
        elif fault == "pause master":
            master.paused_until = max(until, master.paused_until)
        elif fault == "cancel" and master.up:
            self._cancel()
        elif fault == "stop master" and master.up:
            master.ask(Stop())
        elif fault == "kill master" and master.up:
            master.crash()
            self._restart_at(until, after_crash=True)

    def _cancel(self) -> None:
        """An array, or one of its members."""
        line = self.random.randrange(len(self.world.arrays))
        name, tasks = f"a{line}", self.world.tasks[line]
        if self.random.random() < 0.8:
            index = self.random.randrange(len(tasks))
            name, tasks = f"{name}.{index}", tasks[index : index + 1]
        self.referee.cancelled.update(tasks)
        self.master.ask(Cancel(self.random.choice(list(Reach)), ids=[name]), _must_not_fail)


def _strike_worker(worker: SimulatedWorker, fault: str, until: float) -> None:
    if fault == "evict":
        worker.evict()
    elif fault == "crash":
        worker.crash()
    elif fault == "partition":
        worker.cut_until = until
    else:
        worker.paused_until = max(until, worker.paused_until)


def _must_not_fail(value: object, error: BaseException | None) -> None:
    if error:
        raise error


def _array(random: Random, line: int) -> Array:
    count, seconds = random.choice([1, 5, 30, 80]), random.choice([0.05, 1, 6])
    earlier = random.sample(range(line), min(line, random.choice([0, 1, 1, 2])))
    strict = random.random() < 0.7

    def some(chance: float) -> frozenset[int]:
        indexes = random.choices(range(count), k=random.choice([1, 1, 5]))
        return frozenset(indexes if random.random() < chance else ())

    return Array(
        count,
        (seconds / 2, seconds * 2),
        random.choice(NEEDS),
        priority=random.choice([0, 0, 0, 1, -1]),
        retries=random.choice([0, 0, 2]),
        limit=random.choice([None, None, 1, 3]),
        after=tuple(earlier) if strict else (),
        after_any=() if strict else tuple(earlier),
        failing=some(0.25),
        poison=some(0.1),
        has_input=random.random() < 0.3,
        writing=some(0.5),
        output_bytes=random.choice([0, 3 * INLINE_BYTES]),  # inside its outcome, or ahead of it
    )


def main(seeds: int, first: int = 0) -> int:
    failed = 0
    for seed in range(first, first + seeds):
        try:
            Scenario(seed).run()
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {error!r}", flush=True)
    print(f"{seeds - failed} passed, {failed} failed")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
