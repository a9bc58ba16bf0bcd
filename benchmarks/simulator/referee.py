"""Checks the run's promises at every step of a simulated pool, against what really happens."""

from collections import Counter

from farm.core.records import STRIDE, Actions
from farm.protocol import Room
from workers.ledger import Job

from .master import SimulatedMaster
from .worker import SimulatedWorker
from .world import Observer


class Referee(Observer):
    def __init__(self, master: SimulatedMaster) -> None:
        self.master, self.world = master, master.world
        self.workers: dict[str, SimulatedWorker] = {}
        self.runs: Counter[int] = Counter()
        self.deaths: list[SimulatedWorker] = []
        # Tasks that have started and may not start again, with where and under which loan.
        self._once: dict[int, tuple[SimulatedWorker, int]] = {}
        self.succeeded: set[int] = set()
        self._void: set[tuple[int, int]] = set()  # loans that a new master did not take over
        self._written_off: set[tuple[str, int]] = set()  # worker and session
        self._misjudged: set[int] = set()  # failed on a bad host, or ran when a worker vanished

    def started(self, worker: SimulatedWorker, job: Job) -> None:
        task, array, results = job.task, self.world.array_of(job.task), self.master.results
        if job[:2] in self._void:
            return  # its worker could not know, and its outcome will not count
        assert task not in self._once, f"task {task} runs again, and no fault calls for it"
        assert (worker.name, worker.ledger.link.session) not in self._written_off, (
            f"{worker.name} starts a task after it was written off"
        )
        for line in array.after:
            assert self.succeeded.issuperset(self.world.tasks_of(line)), f"{task} starts too soon"
        for line in array.after_any if self.master.starts == 1 else ():
            assert all(t in results for t in self.world.tasks_of(line)), f"{task} starts too soon"
        needs = (other.terms.need for other, _ in worker.running.values())
        assert worker.room.holds(Room(*map(sum, zip(*needs, strict=True)))), "overcommitted"
        if array.limit:
            rivals = [t for t, (w, loan) in self._once.items() if (t, loan) in w.running]
            assert sum(t // STRIDE == task // STRIDE for t in rivals) < array.limit, "over a limit"
        self._once[task] = worker, job.loan
        self.runs[task] += 1
        if worker.bad:
            self._misjudged.add(task)

    def stopped(self, worker: SimulatedWorker, job: Job, interrupted: bool) -> None:
        if interrupted:
            self._excuse(job.task, worker)

    def died(self, worker: SimulatedWorker) -> None:
        self.deaths.append(worker)
        for task in worker.ledger.held:
            self._excuse(task, worker)

    def restart(self) -> None:
        """As in any resume, what had failed runs again, and so does what comes after it."""
        master = self.master
        results, loans = master.results, dict(master.loans)
        master.start()
        self._void |= {
            (t, loan) for t, (_, loan) in loans.items() if master.loans.get(t) != loans[t]
        }
        for task in (results.keys() - master.results.keys()) | (loans.keys() - master.loans.keys()):
            self._once.pop(task, None)

    def committed(self, actions: Actions) -> None:
        for worker, outcome, why in actions.tried:
            self._excuse(outcome.task, self.workers[worker.name])
            if why == "interrupted":
                self._misjudged.add(outcome.task)
        for worker, outcome, attempts in actions.ended:
            assert self.runs[outcome.task] >= attempts, "more attempts are charged than were made"
            assert attempts == self.world.array_of(outcome.task).retries + 1 or not outcome.failure
            if not outcome.failure:
                self.succeeded.add(outcome.task)
                self._once[outcome.task] = self.workers[worker.name], -1
        for worker, _ in actions.left:
            real = self.workers[worker.name]
            self._written_off.add((worker.name, worker.link.session))
            for task in real.ledger.held:
                self._excuse(task, real)
        self._check_books()

    def final(self) -> None:
        results = self.master.results
        for line, array in enumerate(self.world.arrays):
            before = [results[t][0] for n in array.after for t in self.world.tasks_of(n)]
            for task in self.world.tasks_of(line):
                state, _ = results[task]
                if any(other != "succeeded" for other in before):
                    assert state == "skipped", f"task {task} is {state}, not skipped"
                elif task % STRIDE in array.failing | array.poison:
                    assert state == "failed", f"task {task} is {state}, and cannot succeed"
                elif state != "succeeded":
                    assert state == "failed" and task in self._misjudged, f"{task} is {state}"

    def _excuse(self, task: int, worker: SimulatedWorker) -> None:
        if task in self._once and self._once[task][0] is worker and task not in self.succeeded:
            del self._once[task]

    def _check_books(self) -> None:
        scheduler = self.master.scheduler
        work, workers = scheduler.work, scheduler.pool.workers.values()
        assert len(work.loans) == sum(len(worker.held) for worker in workers)
        assert work.ready.size == sum(count for _, count in work.ready.blocks())
        doubted = sum(len(worker.doubts) for worker in workers)
        gated = sum(map(work.count_behind, work.gates))
        assert work.pending == work.ready.size + len(work.loans) + doubted + gated, "a task is lost"
        for worker in workers:
            assert worker.load == sum(loan.cores for loan in worker.held.values())
