"""Who is lent what, and who is asked to give some back."""

from collections.abc import Iterable, Sequence
from itertools import islice
from math import ceil, inf

from ..protocol import ALONE, Recall, Room, Terms
from .actions import Bundle
from .pool import Pool
from .records import Kind, Loan, Worker, divide_up
from .work import Work

# The next bundle leaves when this much work is left for each slot: several times what a report
# and its answer take, even between continents.
LEAD_SECONDS = 0.25
# These bound the memory of both sides, and the time for which one bundle holds up the master.
MOST_TASKS = 2000
MOST_TASKS_A_SLOT = 100
MOST_BYTES = 8 << 20
# How many idle workers, and how many backlogs for each, are compared in vain before giving up for
# this round. It matters only where tasks and workers come in different sizes.
MOST_MISSES = 16


def obstacle(kind: Kind, worker: Worker) -> str:
    """Why this worker cannot be lent such a task, however idle it is; or nothing."""
    if not worker.room.holds(kind.need):
        return "size"
    return "limit" if kind.stage.full else ""


def _has_room(kind: Kind) -> bool:
    return not kind.stage.full


class Lender:
    def __init__(self, work: Work, pool: Pool, bundle_seconds: float, first_loan: int) -> None:
        self.work, self.pool = work, pool
        self.bundle_seconds = bundle_seconds
        self.watched: dict[int, int] = {}  # task: losses that count against it
        self.orphans: dict[int, Loan] = {}  # ready again, but their worker may yet come back
        self._next_loan = first_loan
        self._floor = inf  # no task that is lent has a lower rank

    def lend(self, heard: Iterable[Worker], now: float) -> None:
        work, pool = self.work, self.pool
        pushed, work.top_pushed = work.top_pushed, None
        if not work.ready.size:
            return
        if not work.loans:
            self._floor = inf
        # Free cores come first, so that no task waits in a backlog while a core could run it.
        fed = []
        for worker in pool.idle:
            if not self._wanted():
                break
            self._fill(worker, now, free_only=True)
            fed.append(worker)
        for workers in fed, heard, () if pushed is None else pool.hungry:
            for worker in workers:
                if not self._wanted():
                    break
                self._fill(worker, now)
        if pushed is not None and pushed > self._floor:
            for _ in range(len(pool.usable)):
                if not self._wanted(above=self._floor):
                    break
                worker = next(iter(pool.usable))
                pool.usable.move_to_end(worker)
                self._fill(worker, now)
        for worker in (*fed, *work.actions.lent):
            pool.file(worker)

    def take_back(self, now: float) -> None:
        """Ask for half of the longest backlog, once for each worker with a free core."""
        pool, misses = self.pool, 0
        if not pool.has_backlog:
            return
        # One that does not answer soon must not keep an idle worker from asking another.
        waiting = sum(now - asked < 2 for asked in pool.recalled.values())
        for _ in range(len(pool.idle) - waiting):
            if not pool.has_backlog or misses == MOST_MISSES:
                break
            taker = next(iter(pool.idle))
            pool.idle.move_to_end(taker)
            free = taker.room.cpus - taker.load
            room = Room(*(amount * free // taker.room.cpus for amount in taker.room))
            for giver in islice(pool.longest_backlogs(), MOST_MISSES):
                if room not in giver.barren and now + giver.task_seconds < taker.deadline:
                    giver.barren.add(room)  # until it proves otherwise
                    pool.recalled[giver] = now
                    pool.send(giver, Recall(room))
                    pool.file(giver)
                    break
            else:
                misses += 1

    def grant(self, worker: Worker, kind: Kind, tasks: Sequence[int], rank: int) -> None:
        """Add tasks to the bundle that this worker is about to be sent."""
        work = self.work
        bundle = work.actions.lent.get(worker)
        if bundle is None:
            bundle = work.actions.lent[worker] = Bundle(worker, self._next_loan, [])
            self._next_loan += 1
        for watch, lot in self._by_watch(tasks):
            cores = worker.room.cpus if watch == ALONE else worker.cores(kind.need)
            prompt = bool(watch or rank != kind.rank or kind.awaited or kind.stage.limit)
            prompt = prompt or work.gates.holds_up_others(kind.stage, lot)
            terms = Terms(rank, kind.need, kind.stage.high_seconds, kind.timeout, prompt, watch)
            work.hold(Loan(worker, bundle.number, kind, kind.need, cores, rank), lot)
            bundle.lots.append((terms, lot))
        worker.barren.clear()
        self._floor = min(self._floor, rank)

    def _by_watch(self, tasks: Sequence[int]) -> Iterable[tuple[int, Sequence[int]]]:
        """These tasks, by how closely each is watched for having been lost with a worker."""
        if not self.watched:
            return [(0, list(tasks))]
        lots: dict[int, list[int]] = {}
        for task in tasks:
            if orphan := self.orphans.pop(task, None):
                self.work.actions.released.append((task, orphan.number))
            lots.setdefault(min(self.watched.get(task, 0), ALONE), []).append(task)
        return lots.items()

    def _wanted(self, above: float = -inf) -> bool:
        ready = self.work.ready
        choice = ready.best(_has_room) if ready.size else None
        return choice is not None and choice.kind.rank > above

    def _fill(self, worker: Worker, now: float, free_only: bool = False) -> None:
        if not worker.usable or len(worker.placing) > MOST_TASKS:  # the disk is falling behind
            return
        ready, cpus = self.work.ready, worker.room.cpus
        spent = 0.0  # of one bundle
        while spent < 1 and (choice := ready.best(lambda kind: not obstacle(kind, worker))):
            kind = choice.kind
            stage, rank, cores = kind.stage, kind.rank, worker.cores(kind.need)
            ahead = sum(held for level, held in worker.ranks.items() if level >= rank)
            full = self._bundle_size(kind, worker, cores)
            if free_only:
                most = (cpus - worker.load) // cores
            elif spent or ahead < cpus + worker.low:
                most = ceil((1 - spent) * full)
            else:
                break
            if stage.limit is not None:
                # At most one a core, and first in the backlog, so that no place is hoarded.
                most = min(most, stage.limit - stage.lent, divide_up(cpus - worker.limited, cores))
            if worker.deadline < inf and stage.samples:
                rounds = int((worker.deadline - now) / max(stage.high_seconds, 1e-3))
                if not (worker.successes or worker.failures or worker.placing):
                    rounds = max(rounds, 1)  # or no pilot would ever try
                most = min(most, (rounds * cpus - ahead) // cores)
                if most <= 0 and worker.is_empty:
                    self.pool.dismiss(worker)
            if most <= 0:
                break
            tasks = ready.take(choice, most)
            self.grant(worker, kind, tasks, rank)
            spent += 0 if free_only else len(tasks) / full
            self._set_pace(worker, kind)

    def _bundle_size(self, kind: Kind, worker: Worker, cores: int) -> int:
        cpus, stage = worker.room.cpus, kind.stage
        rounds = self.bundle_seconds / max(stage.mean_seconds, 1e-6) if stage.samples else 1
        fair = (self.work.ready.size + len(self.work.loans)) * cpus / max(self.pool.cpus, cpus)
        most = min(max(MOST_TASKS, MOST_TASKS_A_SLOT * cpus), MOST_BYTES / (kind.size or 1))
        return max(1, min(round(max(rounds, 1) * cpus / cores), ceil(fair), int(most)))

    def _set_pace(self, worker: Worker, kind: Kind) -> None:
        cpus, stage = worker.room.cpus, kind.stage
        worker.low = cpus
        if stage.samples:
            worker.task_seconds = max(stage.mean_seconds, 1e-6)
            lead = min(LEAD_SECONDS, self.bundle_seconds) / worker.task_seconds
            most = min(MOST_TASKS, MOST_BYTES // (kind.size or 1))
            worker.low = max(cpus, min(ceil(lead) * cpus, most))
