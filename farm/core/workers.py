"""What follows from all that a worker says or suffers: joining, reporting and leaving."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from math import inf

from ..protocol import (
    Bye,
    Cancel,
    Cause,
    Failure,
    Fetch,
    Frame,
    Hello,
    Outcome,
    Put,
    Recall,
    Report,
    Welcome,
)
from .actions import Departure, Discarded, Fate, Greeting, Serve, Write
from .events import LoanFound, Reach
from .judge import Judge
from .lending import Lender
from .pilots import PilotGroup
from .pool import Pool
from .ranges import within
from .records import Accepted, Kind, Loan, Worker
from .sessions import Sessions
from .standing import Change, Standing
from .work import Work


class Workers:
    def __init__(
        self,
        work: Work,
        pool: Pool,
        groups: Mapping[str, PilotGroup],
        sessions: Sessions,
        lender: Lender,
        judge: Judge,
    ) -> None:
        self._work, self._pool, self._sessions = work, pool, sessions
        self._groups, self._lender, self._judge = groups, lender, judge
        self.stopping = False
        self.changed: dict[Worker, None] = {}  # since the last decision; they may have room
        self.placing = 0  # attempts
        self._slots = 0

    def receive(self, peer: Hashable, frame: Frame, now: float) -> None:
        first = frame.messages[0] if frame.messages else None
        if isinstance(first, Hello):
            worker: Worker | None = self._open_session(peer, frame.session, first.name)
        else:
            worker = self._sessions.worker_at(peer)
        if not self._sessions.accept(worker, peer, frame):
            return
        assert worker
        self.changed[worker] = None
        for message in frame.messages:
            if isinstance(message, Report):
                self._reported(worker, message, now)
            elif isinstance(message, Fetch):
                self._work.actions.serve.append(Serve(worker, worker.link, message))
            elif isinstance(message, Put):
                self._uploaded(worker, message)
            elif isinstance(message, Hello):
                self._greeted(worker, message, now)
            elif isinstance(message, Bye):
                return self._said_bye(worker, message)
        self._pool.file(worker)

    def placed(self, accepted: Accepted, outcomes: Sequence[Outcome]) -> None:
        worker, kind = accepted.loan.worker, accepted.loan.kind
        self.placing -= len(outcomes)
        for outcome in outcomes:
            del worker.placing[outcome.task]
            if outcome.failure:
                self._judge.failed(worker, kind, outcome)
        if successes := [outcome for outcome in outcomes if not outcome.failure]:
            self._work.succeed(worker, kind, successes)
        self.changed[worker] = self._pool.speaking[worker] = None

    def restore(self, found: LoanFound) -> None:
        """Put tasks back in the hands in which an earlier master left them, if they are ready."""
        workers, kind = self._pool.workers, found.kind
        for task in found.tasks:
            if not self._work.withdraw_ready(kind, range(task, task + 1)):
                self._work.actions.released.append((task, found.number))
                continue
            if found.worker not in workers:
                workers[found.worker] = Worker(
                    found.worker, group=found.group, pilot=found.pilot, heard=self._sessions.clock
                )
            worker = workers[found.worker]
            loan = Loan(worker, found.number, kind, kind.need, kind.need.cpus, kind.rank)
            self._work.hold(loan, [task])

    def cancel(self, spans: Iterable[tuple[Kind, range]], reach: Reach) -> None:
        """Cancel tasks that have not ended. One that is lent ends when its worker gives it up."""
        work, kill = self._work, reach is Reach.RUNNING
        asked: dict[Worker, list[int]] = {}
        for kind, span in spans:
            work.cancel_waiting(kind, span)
            if reach is Reach.WAITING:
                continue
            for task in within(span, work.judging):
                if work.judging[task] is kind:
                    work.cancelling[task] = kill
            for task in within(span, work.loans):
                for loan in work.loans[task]:
                    if loan.kind is kind:
                        work.cancelling[task] = kill or work.cancelling.get(task, False)
                        asked.setdefault(loan.worker, []).append(task)
        for worker, tasks in asked.items():
            self._pool.send(worker, Cancel(tasks, kill))

    def dismiss(self, worker: Worker) -> None:
        self._pool.dismiss(worker)
        self._pool.file(worker)

    def stop(self) -> None:
        self.stopping = True
        for worker in list(self._pool.workers.values()):
            if worker.peer is None:
                self._remove(Departure(worker, "the run ended", planned=True))
            else:
                self.dismiss(worker)
                self._sessions.probe(worker)

    def lose(self, worker: Worker, why: str) -> None:
        """Write off a worker that vanished without a word."""
        if worker.held and not self.stopping:
            self._work.actions.notes.append(
                f"Lost {worker.name}: {why}. Its tasks ({len(worker.held):,}) go to others."
            )
        if group := self._groups.get(worker.group):
            group.remove(worker.pilot)
        self._remove(Departure(worker, why, planned=False), vanished=True)

    def _open_session(self, peer: Hashable, session: int, name: str) -> Worker:
        worker = self._pool.workers.get(name)
        if worker is None:
            worker = self._pool.workers[name] = Worker(name)
        if session > worker.link.session:
            other = self._sessions.worker_at(peer)
            if other and other is not worker:
                self.lose(other, "another worker took its connection")
            if worker.link.session:
                self._work.actions.ended_sessions.append(worker.link)
            self._sessions.open(worker, peer, session)
        return worker

    def _greeted(self, worker: Worker, hello: Hello, now: float) -> None:
        work, pool = self._work, self._pool
        worker.host, worker.pid = hello.host, hello.pid
        worker.group, worker.pilot = hello.group, hello.pilot
        worker.room, worker.low = hello.room, max(worker.low, hello.room.cpus)
        worker.deadline = inf if hello.seconds_left is None else now + hello.seconds_left
        if worker.first_slot < 0 and hello.room.cpus:
            worker.first_slot, worker.busy_at = self._slots, now
            self._slots += hello.room.cpus
            self._judge.joined(worker)
            work.actions.joined.append(worker)
            if group := self._groups.get(worker.group):
                group.joined(worker.pilot)
        drop = self._reconcile(worker, dict(hello.holds))
        pool.send(worker, Greeting(worker))
        pool.send(worker, Welcome(drop, self._sessions.timeout, worker.first_slot))
        # What was asked in the last session may never have arrived.
        pool.recalled.pop(worker, None)
        worker.barren.clear()
        for kill in False, True:
            if tasks := [t for t, k in work.cancelling.items() if k == kill and t in worker.held]:
                pool.send(worker, Cancel(tasks, kill))
        if self.stopping or worker.standing is Standing.LEAVING:
            pool.dismiss(worker)
        elif not worker.usable:
            pool.send(worker, Recall(None))

    def _reconcile(self, worker: Worker, holds: dict[int, int]) -> list[int]:
        """Agree with what a worker says that it holds. Returns the tasks that it must drop."""
        work, drop = self._work, []
        missing = [task for task, loan in worker.held.items() if holds.get(task) != loan.number]
        self._take_back(worker, missing)
        for task, number in holds.items():
            orphan = self._lender.orphans.get(task)
            if (
                orphan
                and orphan.number == number
                and not orphan.kind.stage.full
                and work.withdraw_ready(orphan.kind, range(task, task + 1))
            ):
                del self._lender.orphans[task]
                work.hold(orphan._replace(worker=worker), [task])
            elif not (task in worker.held or task in worker.placing or task in worker.doubts):
                drop.append(task)
        return drop

    def _uploaded(self, worker: Worker, put: Put) -> None:
        if (loan := worker.held.get(put.task)) and loan.number == put.loan:
            worker.uploading.add(put.task)
            worker.unwritten.append(worker.link.heard)
            self._work.actions.write.append(Write(worker, worker.link, put))

    def _reported(self, worker: Worker, report: Report, now: float) -> None:
        held = worker.held
        if held:
            worker.busy_at = now
        by_loan: dict[Loan, dict[int, Outcome]] = {}
        last = None
        for outcome in report.outcomes:
            loan = held.get(outcome.task)
            if loan is not None and loan.number == outcome.loan:
                if loan is not last:
                    last, outcomes = loan, by_loan.setdefault(loan, {})
                outcomes.setdefault(outcome.task, outcome)
        for loan, outcomes in by_loan.items():
            self._accept(loan, outcomes)
        if report.returned:
            named = dict(report.returned)
            self._take_back(worker, [t for t in named if t in held and held[t].number == named[t]])
            worker.barren.clear()
        if report.recalled:
            self._pool.recalled.pop(worker, None)
        worker.running, worker.staging = report.running, report.staging

    def _accept(self, loan: Loan, by_task: dict[int, Outcome]) -> None:
        """The first outcome of a task is the one that counts. Its files are placed after that."""
        work, worker, kind, tasks = self._work, loan.worker, loan.kind, list(by_task)
        work.release(loan, tasks)
        for task in work.loans.keys() & tasks:
            self._call_off(task)
        if successes := [outcome for outcome in by_task.values() if not outcome.failure]:
            kind.stage.measure([outcome.seconds for outcome in successes])
            self._judge.succeeded(worker, [outcome.task for outcome in successes])
        done, to_place = list[Outcome](), list[Outcome]()
        for task, outcome in by_task.items():
            if kind.has_files or outcome.failure or outcome.pieces or task in worker.uploading:
                to_place.append(outcome)
            else:
                done.append(outcome)
        if done:
            work.succeed(worker, kind, done)
        if to_place:
            self._place(Accepted(loan, to_place, worker.link, worker.link.heard))

    def _call_off(self, task: int) -> None:
        """End the attempts of a task that are still out."""
        for loan in self._work.loans[task]:
            self._work.take_back(loan.worker, task)
            self._pool.send(loan.worker, Cancel([task], kill=True))
            self._pool.file(loan.worker)

    def _place(self, accepted: Accepted) -> None:
        worker, tasks = accepted.loan.worker, [outcome.task for outcome in accepted.outcomes]
        worker.uploading.difference_update(tasks)
        worker.placing.update(dict.fromkeys(tasks, accepted))
        self._work.judging.update(dict.fromkeys(tasks, accepted.loan.kind))
        self.placing += len(tasks)
        self._work.actions.place.append(accepted)

    def _take_back(self, worker: Worker, tasks: list[int]) -> None:
        self._work.requeue([(task, self._work.take_back(worker, task).kind) for task in tasks])

    def _said_bye(self, worker: Worker, bye: Bye) -> None:
        if bye.broken and (group := self._groups.get(worker.group)):
            group.broke(worker.pilot, bye.reason)
        self._sessions.reset(worker.peer, worker.link.session)
        worker.running = bye.running
        planned = worker.standing is Standing.LEAVING
        self._remove(Departure(worker, bye.reason, planned), cut=bye.cut)

    def _remove(
        self, departure: Departure, vanished: bool = False, cut: Sequence[int] = ()
    ) -> None:
        work, worker, again = self._work, departure.worker, []
        running = set(worker.running)
        for task in list(worker.held):
            work.release(loan := worker.held[task], [task])
            if task in running and not self.stopping:
                outcome = Outcome(task, loan.number, Failure(Cause.WORKER, departure.reason))
                work.actions.discarded.append(Discarded(worker, outcome, Fate.INTERRUPTED))
            reason = ""
            if vanished:
                reason = self._judge.lost(worker, task)
            elif task in cut:
                reason = self._judge.cut(task)
            if vanished and not (reason or task in work.cancelling or work.is_out(task)):
                self._lender.orphans[task] = loan  # which stays on record: it may yet come back
            else:
                work.actions.released.append((task, loan.number))
            if reason and not work.is_out(task):
                work.close(loan.kind, range(task, task + 1), "failed", reason)
            else:
                again.append((task, loan.kind))
        work.requeue(again)
        del self._pool.workers[worker.name]
        self._pool.recalled.pop(worker, None)
        self._sessions.close(worker)
        worker.undergo(Change.LEFT)
        self._pool.file(worker)
        self._judge.left(worker)
        work.actions.left.append(departure)
        work.actions.ended_sessions.append(worker.link)
