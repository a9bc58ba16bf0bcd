"""Checks the run's promises at every step of a simulated pool, against what really happens.

It keeps its own books of what the master decided. The store must agree with them after any crash.
"""

from collections import Counter
from collections.abc import Iterable

from farm.core.actions import Actions, Fate
from farm.protocol import Room
from farm.store.rows import Row, Wanted
from workers.ledger import Job

from .master import SimulatedMaster
from .worker import SimulatedWorker, output_of
from .world import Observer


class Referee(Observer):
    def __init__(self, master: SimulatedMaster) -> None:
        self.master, self.world = master, master.world
        self.workers: dict[str, SimulatedWorker] = {}
        self.runs: Counter[int] = Counter()
        self.deaths: list[SimulatedWorker] = []
        self.results: dict[int, str] = {}  # each task's state
        self.cancelled: set[int] = set()  # asked for, in this start
        self._winners: dict[int, int] = {}  # the loan of each success
        self._loans: set[tuple[int, int]] = set()  # tasks and loans that the store must have
        # Tasks that have started and may not start again, with where and under which loan.
        self._once: dict[int, tuple[SimulatedWorker, int]] = {}
        self._void: set[tuple[int, int]] = set()  # loans that a stop or a resume gives up
        self._written_off: set[tuple[str, int]] = set()  # worker and session
        self._misjudged: set[int] = set()  # failed on a bad host, or ran when a worker vanished

    def started(self, worker: SimulatedWorker, job: Job) -> None:
        task, (line, array, _) = job.task, self.world.member(job.task)
        self.runs[task] += 1
        if worker.bad:
            self._misjudged.add(task)
        if (task, job.loan) in self._void:
            return  # its worker could not know that the master gave it up
        assert task not in self._once, f"task {task} runs again, and no fault calls for it"
        assert (worker.name, worker.ledger.link.session) not in self._written_off, (
            f"{worker.name} starts a task after it was written off"
        )
        assert task not in self.results, f"task {task} starts after it has ended"
        assert self._states(array.after) <= {"succeeded"}, f"{task} starts too soon"
        assert None not in self._states(array.after_any), f"{task} starts too soon"
        needs = (other.terms.need for other, _ in worker.running.values())
        assert worker.room.holds(Room(*map(sum, zip(*needs, strict=True)))), "overcommitted"
        if array.limit:
            rivals = [t for t, (w, loan) in self._once.items() if (t, loan) in w.running]
            assert sum(t in self.world.tasks[line] for t in rivals) < array.limit, "over a limit"
        self._once[task] = worker, job.loan

    def stopped(self, worker: SimulatedWorker, job: Job, interrupted: bool) -> None:
        if interrupted:
            self._excuse(job.task, worker)

    def died(self, worker: SimulatedWorker) -> None:
        self.deaths.append(worker)
        for task in worker.ledger.held:
            self._excuse(task, worker)

    def restart(self, after_crash: bool) -> None:
        """As in any resume, what had not succeeded runs again, and so does what comes after it."""
        again: set[int] = set()  # lines behind a gate that is shut again
        for line, array in enumerate(self.world.arrays):
            before = array.after + array.after_any
            if again.intersection(before) or self._states(before) - {"succeeded"}:
                again.add(line)
        behind = {task for line in again for task in self.world.tasks[line]}
        void = {loan for loan in self._loans if loan[0] in behind or not after_crash}
        self._void |= void
        self._loans -= void
        dropped = {t for t, state in self.results.items() if state != "succeeded" or t in behind}
        for task in dropped | {task for task, _ in void}:
            self._once.pop(task, None)
            self.results.pop(task, None)
        self.cancelled.clear()
        standing = len(self.results)
        self.master.start()
        reused = self.master.added.reused
        assert reused == standing, f"{reused} results are reused, where {standing} stand"

    def decided(self, actions: Actions) -> None:
        for worker, outcome, fate in actions.discarded:
            self._excuse(outcome.task, self.workers[worker.name])
            if fate is Fate.INTERRUPTED:
                self._misjudged.add(outcome.task)
        self._loans.difference_update(actions.released)
        if self.master.loop.scheduler.stopping:  # which waits only briefly for a silent worker
            self._void.update(actions.released)
            self._void.update(self._loans)
        for ended in actions.ended:
            task, loan, failure = ended.outcome[:3]
            assert self.runs[task] >= ended.attempts, "more attempts are charged than were made"
            assert ended.attempts == self.world.member(task).array.retries + 1 or not failure
            self._end(task, "failed" if failure else "succeeded")
            self._loans.discard((task, loan))
            if not failure:
                self._once[task], self._winners[task] = (self.workers[ended.worker.name], -1), loan
        for tasks, state, _ in actions.closed:
            for task in tasks:
                self._end(task, state)
        for bundle in actions.lent.values():
            self._loans.update((t, bundle.number) for _, tasks in bundle.lots for t in tasks)
        for worker, _, _ in actions.left:
            real = self.workers[worker.name]
            self._written_off.add((worker.name, worker.link.session))
            for task in real.ledger.held:
                self._excuse(task, real)
        self._check_books()

    def final(self) -> None:
        """Once the master has ended, with no task left."""
        stored = {
            row.task: row for row in self.master.store.queries.results((), None, Wanted.ALL).rows
        }
        assert {task: row.state for task, row in stored.items()} == self.results, (
            "the store differs"
        )
        for task, row in stored.items():
            self._check_result(task, row)

    def _check_result(self, task: int, row: Row) -> None:
        _, array, index = member = self.world.member(task)
        state = row.state
        if state == "cancelled":
            assert task in self.cancelled, f"task {task} is cancelled, unasked"
        elif self._states(array.after) - {"succeeded"}:
            assert state == "skipped", f"task {task} is {state}, not skipped"
        elif index in array.failing | array.poison:
            assert state == "failed", f"task {task} is {state}, and cannot succeed"
        elif state != "succeeded":
            assert state == "failed" and task in self._misjudged, f"{task} is {state}"
        elif index in array.writing:
            assert row.result(self.master.run).files == [member.id], f"{task} lost its file"
            with open(f"{self.master.directory}/{member.id}", "rb") as file:
                wanted = output_of(task, self._winners[task], array.output_bytes)
                assert file.read() == wanted, f"{member.id} is not its result's file"

    def _states(self, lines: Iterable[int]) -> set[str | None]:
        return {self.results.get(task) for line in lines for task in self.world.tasks[line]}

    def _end(self, task: int, state: str) -> None:
        assert task not in self.results, f"task {task} has a second result"
        self.results[task] = state

    def _excuse(self, task: int, worker: SimulatedWorker) -> None:
        ran_there = task in self._once and self._once[task][0] is worker
        if ran_there and self.results.get(task) != "succeeded":
            del self._once[task]

    def _check_books(self) -> None:
        scheduler = self.master.loop.scheduler
        work, workers = scheduler.work, scheduler.pool.workers.values()
        assert len(work.loans) == sum(len(worker.held) for worker in workers)
        assert work.ready.size == sum(count for _, count in work.ready.counts())
        assert len(work.judging) == scheduler.placing + sum(len(w.doubts) for w in workers)
        gated = sum(len(tasks) for gate in work.gates.shut for tasks in gate.behind.values())
        looked_up = sum(count for _, count in work.lookups.counts())
        places = gated, looked_up, work.ready.size, len(work.loans), len(work.judging)
        assert work.pending == sum(places), "a task is lost"
        for worker in workers:
            assert worker.load == sum(loan.cores for loan in worker.held.values())
