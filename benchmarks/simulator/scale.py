"""Whether the scheduler's cost for each task stays the same in a far larger run."""

import gc
from typing import Any

from .figures import figure, simulate
from .world import Array

SLOTS_A_WORKER = 10


def measure() -> list[dict[str, Any]]:
    costs = {}
    gc.disable()  # or the simulated workers' millions of objects would be charged to the master
    try:
        for slots, tasks in (1000, 100_000), (100_000, 10_000_000):
            run = simulate(Array(tasks, (8, 12)), slots // SLOTS_A_WORKER, SLOTS_A_WORKER)
            costs[f"{tasks:,} tasks on {slots:,} slots"] = run.core_seconds / tasks * 1e6
    finally:
        gc.enable()
    small, large = costs.values()
    return [
        *(
            figure(f"scheduler, {name}", cost, "µs a task", None, "lower")
            for name, cost in costs.items()
        ),
        figure("the larger over the smaller", large / small, "×", 2, "lower"),
    ]
