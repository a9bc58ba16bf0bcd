"""What only a live master knows of its run, read from the core's records."""

from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from ..core import why
from ..core.records import Kind, Worker
from ..core.scheduler import Scheduler

RATE_SECONDS = 60.0  # over which the rate is measured
RATE_TASKS = 20  # or longer, until it covers this many
MOST_WORKERS_SHOWN = 500


class Totals(Struct):
    """Of this start."""

    bundles: int = 0
    workers: set[str] = set()
    staged_bytes: int = 0
    task_seconds: float = 0.0


class LiveRun:
    """A `requests.Live`."""

    def __init__(
        self,
        scheduler: Scheduler,
        totals: Totals,
        kind_of: Callable[[int], Kind],
        is_loading: Callable[[], bool],
    ) -> None:
        self._scheduler, self._totals = scheduler, totals
        self._kind_of, self._is_loading = kind_of, is_loading
        self._began = scheduler.now
        self._samples: deque[tuple[float, int]] = deque()  # the time, and tasks ended

    def totals(self) -> dict[str, Any]:
        """What stays true once the master has ended."""
        self._sample()
        return {
            "bundles": self._totals.bundles,
            "workers": len(self._totals.workers),
            "staged_bytes": self._totals.staged_bytes,
            "task_seconds": round(self._totals.task_seconds, 3),
            "wall_seconds": round(self._scheduler.now - self._began, 3),
        }

    def progress(self) -> dict[str, Any]:
        work, workers = self._scheduler.work, self._scheduler.pool.workers.values()
        return self._pace() | {
            "done": work.ended + work.reused,
            "total": work.ended + work.reused + work.pending,
            "failed": work.unsuccessful,
            "running": sum(len(worker.running) for worker in workers),
        }

    def figures(self) -> dict[str, Any]:
        pool, groups = self._scheduler.pool, self._scheduler.groups.values()
        states = Counter(pilot.state for group in groups for pilot in group.pilots.values())
        shown = sorted(pool.workers.values(), key=lambda w: w.first_slot)[:MOST_WORKERS_SHOWN]
        return self._pace() | {
            "loading": self._is_loading(),
            "pilots": {state: states[state] for state in ("queued", "running")},
            "pool": [_describe(worker) for worker in shown],
        }

    def running(self) -> dict[int, str | None]:
        return {
            task: loan.kind.stage.name
            for worker in self._scheduler.pool.workers.values()
            for task in worker.running
            if (loan := worker.held.get(task))
        }

    def reasons(self, task: int | None) -> list[dict[str, Any]]:
        if task is None:
            found = why.explain(self._scheduler)
        else:
            found = why.explain_one(self._scheduler, self._kind_of(task), task)
        return [dict(zip(("reason", "count", "text", "remedy"), r, strict=True)) for r in found]

    def is_lent(self, task: int) -> bool:
        return self._scheduler.work.is_out(task)

    def _pace(self) -> dict[str, Any]:
        totals, scheduler = self.totals(), self._scheduler
        (then, before), now = self._samples[0], scheduler.now
        rate = (scheduler.work.ended - before) / (now - then) if now > then else 0.0
        return totals | {
            "rate": rate,
            "slots": scheduler.pool.cpus,
            "seconds_left": scheduler.work.pending / rate if rate else None,
            "connected": sum(w.peer is not None for w in scheduler.pool.workers.values()),
        }

    def _sample(self) -> None:
        work, now, samples = self._scheduler.work, self._scheduler.now, self._samples
        if not work.ended and not work.loans:  # waiting for the first worker is no part of the rate
            samples.clear()
        if not samples or now - samples[-1][0] > 0.2:
            samples.append((now, work.ended))
        while len(samples) > 2:
            then, before = samples[1]
            if now - then <= RATE_SECONDS or work.ended - before <= RATE_TASKS:
                break
            samples.popleft()


def _describe(worker: Worker) -> dict[str, Any]:
    return {
        "name": worker.name,
        "host": worker.host,
        "pid": worker.pid,
        "pilot": worker.pilot,
        "slots": worker.room.cpus,
        "memory": worker.room.memory,
        "gpus": worker.room.gpus,
        "standing": "absent" if worker.peer is None else worker.standing.value,
        "running": len(worker.held.keys() & worker.running),
        "held": len(worker.held),
        "succeeded": worker.successes,
        "failed": worker.failures,
    }
