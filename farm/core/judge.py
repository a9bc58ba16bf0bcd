"""Tells a bad worker from a bad task.

A failure on a worker that has had no success is provisional, for as long as another worker could
show whose fault it is. At the third, one of them is tried on a worker that has had a success.
"""

from collections.abc import Sequence

from ..protocol import Outcome, Recall
from .actions import Fate
from .lending import Lender
from .pool import Pool
from .ranges import within
from .records import LIMITED, Kind, Worker
from .standing import Change, Standing
from .work import Work

FAILURES_TO_SUSPECT = 3
FIRST_RANK = 1 << 40  # above any priority
# The first loss has a task watched, the second has it run alone, and two more fail it.
LOSSES_TO_FAIL = 4


class Judge:
    def __init__(self, work: Work, pool: Pool, lender: Lender) -> None:
        self._work, self._pool, self._lender = work, pool, lender
        self.doubted: dict[Worker, None] = {}
        self._proven: dict[Worker, None] = {}
        self._untried: dict[Worker, None] = {}
        self._hosts: dict[str, bool] = {}  # True if good, False if benched
        self._trials: dict[int, Worker] = {}  # by task: the worker on trial
        self._cut: set[int] = set()

    def joined(self, worker: Worker) -> None:
        self._untried[worker] = None
        if self._hosts.get(worker.host) is False:
            worker.undergo(Change.JOINED_ON_BENCHED_HOST)

    def left(self, worker: Worker) -> None:
        self._untried.pop(worker, None)
        self._proven.pop(worker, None)
        self._retry_doubts(worker, Fate.WORKER_LEFT)

    def succeeded(self, worker: Worker, tasks: Sequence[int]) -> None:
        if not worker.successes:
            self._untried.pop(worker, None)
            self._proven[worker] = None
            self._hosts[worker.host] = True
        worker.successes += len(tasks)
        for task in within(tasks, self._trials) if self._trials else ():
            self._bench(self._trials.pop(task))

    def failed(self, worker: Worker, kind: Kind, outcome: Outcome) -> None:
        self._untried.pop(worker, None)
        worker.failures += 1
        certain = outcome.failure and outcome.failure.certain
        if suspect := self._trials.pop(outcome.task, None):
            self._uphold_doubts(suspect, Change.TRIAL_FAILED)
        if suspect or certain or worker.successes or worker.standing is Standing.CLEARED:
            self._work.fail(worker, kind, outcome)
        elif worker.standing is Standing.BENCHED:
            self._work.retry(worker, kind, outcome, Fate.WORKER_BENCHED)
        elif worker.standing is Standing.GONE:
            self._work.retry(worker, kind, outcome, Fate.WORKER_LEFT)
        else:
            worker.doubts[outcome.task] = kind, outcome
            self.doubted[worker] = None

    def lost(self, worker: Worker, task: int) -> str:
        """Count a vanished worker against a task that it held. Returns why that fails, if so."""
        losses = self._lender.watched.get(task, 0)
        if not losses or task in worker.running:  # once it is watched, its start is known
            losses += 1
        self._lender.watched[task] = losses
        return "it killed its worker, twice when it ran alone" if losses >= LOSSES_TO_FAIL else ""

    def cut(self, task: int) -> str:
        """Count a walltime that a task outlasted. Returns why that fails, if so."""
        if task in self._cut:
            return "it was twice cut off after nearly a whole walltime. Raise --walltime"
        self._cut.add(task)
        return ""

    def review(self, pilots_starting: bool) -> bool:
        """Decide what can be decided about workers under doubt. False if there are none."""
        for task, suspect in list(self._trials.items()):
            if not self._work.is_out(task):  # given back, lost or cancelled: choose another
                del self._trials[task]
                if suspect.undergo(Change.TRIAL_CALLED_OFF):
                    self.doubted[suspect] = None
        if not self.doubted:
            return False
        witness = self._proven or pilots_starting or any(w.held for w in self._untried)
        for worker in list(self.doubted):
            if worker.standing is Standing.ON_TRIAL and not worker.successes:
                continue
            if worker.successes or not witness or not worker.doubts:
                self._uphold_doubts(worker, Change.DOUBT_LIFTED)
            elif worker.failures >= FAILURES_TO_SUSPECT:
                self._suspect(worker)
            elif not worker.held and not worker.placing:
                self._uphold_doubts(worker, Change.DOUBT_LIFTED)
        return True

    def _suspect(self, worker: Worker) -> None:
        if worker.undergo(Change.KEPT_FAILING):
            self._pool.send(worker, Recall(None))
            self._pool.file(worker)
        if worker.standing is not Standing.SUSPECT or not self._proven:
            return
        task, (kind, outcome) = next(iter(worker.doubts.items()))
        able = [w for w in self._proven if w.usable and w.room.holds(kind.need)]
        if not able or task in self._work.cancelling:
            self._uphold_doubts(worker, Change.DOUBT_LIFTED)
        elif not kind.stage.full:
            del worker.doubts[task]
            worker.undergo(Change.TRIAL_BEGAN)
            self._trials[task] = worker
            self._work.discard(worker, outcome, Fate.TRIED_ELSEWHERE)
            trier = min(able, key=lambda w: w.load / w.room.cpus)
            self._lender.grant(trier, kind, [task], FIRST_RANK + (kind.rank & LIMITED))
            self._pool.file(trier)

    def _bench(self, worker: Worker) -> None:
        if not worker.successes and worker.undergo(Change.TRIAL_SUCCEEDED):
            self._hosts.setdefault(worker.host, False)
            self._retry_doubts(worker, Fate.WORKER_BENCHED)
            self._work.actions.notes.append(
                f"Benched {worker.name}: it fails tasks that other workers complete. "
                "They run again elsewhere, at no cost."
            )

    def _uphold_doubts(self, worker: Worker, change: Change) -> None:
        """Its provisional failures count against their tasks."""
        for kind, outcome in self._take_doubts(worker):
            self._work.fail(worker, kind, outcome)
        if worker.undergo(change):
            self._pool.file(worker)

    def _retry_doubts(self, worker: Worker, fate: Fate) -> None:
        """Its provisional failures run again, at no cost."""
        for kind, outcome in self._take_doubts(worker):
            self._work.retry(worker, kind, outcome, fate)

    def _take_doubts(self, worker: Worker) -> list[tuple[Kind, Outcome]]:
        doubts, worker.doubts = worker.doubts, {}
        self.doubted.pop(worker, None)
        return list(doubts.values())
