"""How well bundles are sized and taken back, beside handing out one task at a time for free."""

from heapq import heapreplace
from random import Random
from statistics import median
from typing import Any, NamedTuple

from farm.protocol import Room

from .master import SimulatedMaster
from .worker import SimulatedWorker
from .world import Array, World

TASKS = Array(30_000, (8, 12))
MOST_BUNDLES = {20: 750, 100: 1100, 400: 2200, 1500: 8500}


class Run(NamedTuple):
    of_ideal: float  # its efficiency, over that of one task at a time for free
    bundles: int
    median_bundle_seconds: float
    core_seconds: float


def simulate(array: Array, workers: int, slots: int = 1, seed: int = 0) -> Run:
    world = World([array], Random(seed))
    speeds = [world.random.uniform(0.6, 1.4) for _ in range(workers)]
    with SimulatedMaster(world) as master:
        master.start()
        room = Room(slots, 0, 0)
        pool = [SimulatedWorker(master, f"w{n}", room, speed) for n, speed in enumerate(speeds)]
        world.run(lambda: master.finished, limit=1e7)
    efficiency = sum(worker.busy_seconds for worker in pool) / world.now
    lengths = [seconds / slots for worker in pool for seconds in worker.loan_seconds.values()]
    ideal = _free_efficiency(array, speeds * slots)
    return Run(efficiency / ideal, master.bundles, median(lengths), master.core_seconds)


def _free_efficiency(array: Array, speeds: list[float]) -> float:
    free = [(0.0, slot) for slot in range(len(speeds))]
    for task in range(array.count):
        when, slot = free[0]
        heapreplace(free, (when + array.duration(task) / speeds[slot], slot))
    return sum(when for when, _ in free) / max(free)[0]


def figure(name: str, value: float, unit: str, target: float | None, better: str) -> dict[str, Any]:
    return {"name": name, "value": value, "unit": unit, "target": target, "better": better}


def measure() -> list[dict[str, Any]]:
    figures = []
    for workers, most in MOST_BUNDLES.items():
        run = simulate(TASKS, workers)
        figures += [
            figure(
                f"{workers:,} workers: efficiency", 100 * run.of_ideal, "% of ideal", 98, "higher"
            ),
            figure(f"{workers:,} workers: bundles", run.bundles, "bundles", most, "lower"),
        ]
        if workers == 20:
            minutes = run.median_bundle_seconds / 60
            figures += [
                figure("20 workers: median bundle, at least", minutes, "min", 8, "higher"),
                figure("20 workers: median bundle, at most", minutes, "min", 12, "lower"),
            ]
    return figures
