"""Tells a bad worker from a bad task.

A failure on a worker that has had no success is provisional, for as long as another worker could
show whose fault it is. At the third, one of them is tried on a worker that has had a success.
"""

from ..protocol import Outcome, Recall
from .lending import Lender
from .records import Kind, Worker

FAILURES_TO_SUSPECT = 3
FIRST_RANK = 1 << 40  # above any priority
# The first loss has a task watched, the second has it run alone, and two more fail it.
LOSSES_TO_FAIL = 4


class Judge:
    def __init__(self, lender: Lender) -> None:
        self.lender, self.work, self.pool = lender, lender.work, lender.pool
        self.expecting = False  # pilots have started, and are about to connect
        self.doubted: dict[Worker, None] = {}
        self._proven: dict[Worker, None] = {}
        self._untried: dict[Worker, None] = {}
        self._hosts: dict[str, bool] = {}  # True if good, False if benched
        self._trials: dict[int, Worker] = {}
        self._cut: set[int] = set()

    def joined(self, worker: Worker) -> None:
        self._untried[worker] = None
        if self._hosts.get(worker.host) is False:
            worker.standing = "benched"

    def left(self, worker: Worker) -> None:
        self._untried.pop(worker, None)
        self._proven.pop(worker, None)
        self._free(worker, "its worker left before it could be judged")

    def succeeded(self, worker: Worker, kind: Kind, outcome: Outcome) -> None:
        if not worker.successes:
            self._untried.pop(worker, None)
            self._proven[worker] = None
            self._hosts[worker.host] = True
        worker.successes += 1
        kind.stage.measure(outcome.seconds)
        if self._trials and (suspect := self._trials.pop(outcome.task, None)):
            self._bench(suspect)
        self.work.settle(worker, kind, outcome)

    def failed(self, worker: Worker, kind: Kind, outcome: Outcome) -> None:
        self._untried.pop(worker, None)
        worker.failures += 1
        certain = outcome.failure and outcome.failure.certain
        if suspect := self._trials.pop(outcome.task, None):
            self._stand(suspect, "cleared")
        if suspect or certain or worker.successes or worker.standing == "cleared":
            self.work.settle(worker, kind, outcome)
        elif worker.standing == "benched":
            self.work.retry(worker, kind, outcome, "its worker was benched")
        else:
            worker.doubts[outcome.task] = kind, outcome
            self.doubted[worker] = None

    def lost(self, worker: Worker, kind: Kind, task: int) -> str:
        """Count a vanished worker against a task that it held. Returns why that fails, if so."""
        losses = self.lender.watched.get(task, 0)
        self.lender.watched[task] = losses = losses + (not losses or task in worker.running)
        return "it killed its worker, twice when it ran alone" if losses >= LOSSES_TO_FAIL else ""

    def cut(self, task: int) -> str:
        if task in self._cut:
            return "it was twice cut off after nearly a whole walltime. Raise --walltime"
        self._cut.add(task)
        return ""

    def review(self) -> bool:
        """Decide what can be decided about workers under doubt. False if there are none."""
        for task, suspect in list(self._trials.items()):
            if task not in self.work.loans:  # given back, lost or cancelled: choose another
                del self._trials[task]
                if suspect.standing == "on trial":
                    suspect.standing = "suspect"
                    self.doubted[suspect] = None
        if not self.doubted:
            return False
        witness = self._proven or self.expecting or any(w.held for w in self._untried)
        for worker in list(self.doubted):
            if worker.standing == "on trial" and not worker.successes:
                continue
            if worker.successes or not witness or not worker.doubts:
                self._stand(worker, "working")
            elif worker.failures < FAILURES_TO_SUSPECT:
                if not worker.held:
                    self._stand(worker, "working")
            else:
                self._suspect(worker)
        return True

    def _suspect(self, worker: Worker) -> None:
        if worker.standing == "working":
            worker.standing = "suspect"
            self.pool.send(worker, Recall(None))
            self.pool.file(worker)
        if worker.standing != "suspect" or not self._proven:
            return
        task, (kind, outcome) = next(iter(worker.doubts.items()))
        able = [w for w in self._proven if w.usable and w.room.holds(kind.need)]
        if not able or task in self.work.cancelling:
            self._stand(worker, "working")
        elif not kind.stage.full:
            del worker.doubts[task]
            worker.standing = "on trial"
            self._trials[task] = worker
            self.work.actions.tried.append((worker, outcome, "tried elsewhere to judge its worker"))
            trier = min(able, key=lambda w: w.load / w.room.cpus)
            self.lender.grant(trier, kind, [task], FIRST_RANK + (kind.rank & 2))
            self.pool.file(trier)

    def _stand(self, worker: Worker, standing: str) -> None:
        for kind, outcome in self._take_doubts(worker):
            self.work.settle(worker, kind, outcome)
        if worker.standing in ("suspect", "on trial"):
            worker.standing = standing
            self.pool.file(worker)

    def _bench(self, worker: Worker) -> None:
        if worker.standing == "on trial" and not worker.successes:
            worker.standing = "benched"
            self._hosts.setdefault(worker.host, False)
            self._free(worker, "its worker was benched")
            self.work.actions.notes.append(
                f"Benched {worker.name}: it fails tasks that other workers complete. "
                "They run again elsewhere, at no cost."
            )

    def _free(self, worker: Worker, why: str) -> None:
        for kind, outcome in self._take_doubts(worker):
            self.work.retry(worker, kind, outcome, why)

    def _take_doubts(self, worker: Worker) -> list[tuple[Kind, Outcome]]:
        doubts, worker.doubts = worker.doubts, {}
        self.doubted.pop(worker, None)
        return list(doubts.values())
