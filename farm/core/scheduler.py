"""The core's one face: events go in, and `decide` says what to do about a batch of them.

A driver repeats: `tick`; `admit` and `handle` what has arrived; `decide`; carry out the actions and
commit them; send `frames`.
"""

from collections.abc import Hashable, Iterable, Sequence
from math import inf
from typing import Any

from ..protocol import (
    Ack,
    Bye,
    Cancel,
    Cause,
    Failure,
    Frame,
    Hello,
    Leave,
    Link,
    Outcome,
    Recall,
    Report,
    Reset,
    Welcome,
)
from .blame import Judge
from .lending import Lender
from .pool import Pool
from .records import Actions, Kind, Loan, Worker
from .work import Work

REPORTS_A_SECOND = 200  # from the whole pool, which sets each worker's pace
ANSWER_SECONDS = 3.0  # for a worker whose pilot the batch system has forgotten


class Scheduler:
    def __init__(self, bundle_seconds: float, worker_timeout: float, first_loan: int = 1) -> None:
        self.work, self.pool = Work(), Pool()
        self.lender = Lender(self.work, self.pool, bundle_seconds, first_loan)
        self.judge = Judge(self.lender)
        self.timeout = worker_timeout
        self.tick_seconds = min(1.0, worker_timeout / 8)  # the longest that a driver may sleep
        self.stopping = False
        self.now = 0.0
        self._clock = 0.0  # runs only while the driver does
        self._peers: dict[Hashable, Worker] = {}
        self._heard: dict[Worker, None] = {}
        self._resets: list[tuple[Hashable, Frame]] = []
        self._probed: dict[Worker, float] = {}
        self._slots = 0

    def tick(self, now: float) -> None:
        self._clock += min(now - self.now, 2 * self.tick_seconds)
        self.now = now

    def admit(self, peer: Hashable, frame: Frame) -> Worker | None:
        """The worker that sent this frame, if its messages are to be handled."""
        first = frame.messages[0] if frame.messages else None
        worker = self._peers.get(peer)
        if isinstance(first, Hello):
            worker = self._open_session(peer, frame.session, first)
        if worker and frame.session <= worker.link.session and worker.link.is_stale(frame):
            return None
        if worker is None or frame.session > worker.link.session or not worker.link.accept(frame):
            self._resets.append((peer, Frame(frame.session, 0, [Reset()])))
            return None
        worker.heard = self._clock
        self.pool.workers.move_to_end(worker.name)
        self._probed.pop(worker, None)
        self._heard[worker] = self.pool.speaking[worker] = None
        return worker

    def handle(self, worker: Worker, message: Any) -> None:
        if self.pool.workers.get(worker.name) is not worker:
            return
        if isinstance(message, Report):
            self._reported(worker, message)
        elif isinstance(message, Hello):
            self._greeted(worker, message)
        elif isinstance(message, Bye):
            self._resets.append((worker.peer, Frame(worker.link.session, 0, [Reset()])))
            worker.running = message.running
            self._remove(worker, message.reason, cut=message.cut)
        self.pool.file(worker)

    def restore(self, name: str, pilot: str, number: int, kind: Kind, task: int) -> None:
        """Put a ready task back in the hands in which an earlier master left it."""
        if name not in self.pool.workers:
            self.pool.workers[name] = Worker(name, pilot=pilot, heard=self._clock)
        self._reclaim(Loan(self.pool.workers[name], number, kind, kind.need.cpus, kind.rank), task)

    def lose(self, worker: Worker, why: str) -> None:
        """Write off a worker that vanished without a word."""
        self._remove(worker, why, vanished=True)

    def probe(self, worker: Worker) -> None:
        """Write off this worker unless it answers soon."""
        self._probed.setdefault(worker, self._clock)
        self.pool.send(worker, Cancel((), False))

    def dismiss(self, worker: Worker) -> None:
        worker.standing = "leaving"
        self.pool.send(worker, Leave())
        self.pool.file(worker)

    def stop(self) -> None:
        self.stopping = True
        for worker in list(self.pool.workers.values()):
            if worker.peer is None:
                self._remove(worker, "the run ended")
            else:
                self.dismiss(worker)

    def cancel(self, tasks: Iterable[tuple[int, Kind]], kill: bool) -> None:
        """Cancel tasks that have not ended. One that is lent ends when its worker gives it up."""
        asked: dict[Worker, list[int]] = {}
        doubted = {task for worker in self.judge.doubted for task in worker.doubts}
        for task, kind in tasks:
            loan = self.work.loans.get(task)
            if loan or task in doubted:
                self.work.cancelling[task] = kill
            else:
                self.lender.orphans.pop(task, None)
                self.work.withdraw(kind, task)
            if loan:
                asked.setdefault(loan.worker, []).append(task)
        for worker, numbers in asked.items():
            self.pool.send(worker, Cancel(numbers, kill))

    def decide(self) -> Actions:
        work = self.work
        self._write_off_the_silent()
        self._lend()
        if self.judge.review():
            self._lend()
        if not self.stopping:
            self.lender.take_back(self.now)
        work.next_wave()
        return work.take_actions()

    def frames(self) -> list[tuple[Hashable, Frame]]:
        """What to send, once the actions are committed."""
        frames, self._resets = self._resets, []
        pace = min(max(0.1, len(self.pool.workers) / REPORTS_A_SECOND), self.timeout / 4)
        for worker in self.pool.speaking:
            if worker.peer is not None:
                if not worker.doubts:
                    worker.saved = worker.link.heard
                messages, worker.outbox = worker.outbox, []
                messages.append(Ack(worker.link.heard, worker.saved, pace))
                frames.append((worker.peer, worker.link.stamp(messages)))
        self.pool.speaking.clear()
        self._heard.clear()
        return frames

    def _lend(self) -> None:
        self.work.advance()
        if not self.stopping:
            self.lender.lend(self._heard, self.now)

    def _open_session(self, peer: Hashable, session: int, hello: Hello) -> Worker:
        worker = self.pool.workers.get(hello.name)
        if worker is None:
            worker = self.pool.workers[hello.name] = Worker(hello.name)
        if session > worker.link.session:
            self._peers.pop(worker.peer, None)
            if (other := self._peers.get(peer)) is not None:
                self.lose(other, "another worker took its connection")
            self._peers[peer] = worker
            worker.peer, worker.link, worker.outbox, worker.saved = peer, Link(session), [], 0
        return worker

    def _greeted(self, worker: Worker, hello: Hello) -> None:
        work = self.work
        worker.host, worker.pid, worker.pilot = hello.host, hello.pid, hello.pilot
        worker.room, worker.low = hello.room, max(worker.low, hello.room.cpus)
        worker.deadline = inf if hello.seconds_left is None else self.now + hello.seconds_left
        if worker.first_slot < 0 and hello.room.cpus:
            worker.first_slot, worker.busy_at = self._slots, self.now
            self._slots += hello.room.cpus
            self.judge.joined(worker)
            work.actions.joined.append(worker)
        holds = dict(hello.holds)
        self._take_back(worker, [t for t, loan in worker.held.items() if holds.get(t) != loan[1]])
        drop = []
        for task, number in holds.items():
            orphan = self.lender.orphans.get(task)
            if orphan and orphan.number == number and not orphan.kind.stage.full:
                del self.lender.orphans[task]
                self._reclaim(orphan._replace(worker=worker), task)
            elif task not in worker.held and task not in worker.doubts:
                drop.append(task)
        self.pool.send(worker, Welcome(drop, self.timeout, worker.first_slot))
        # What was asked in the last session may never have arrived.
        self.pool.recalled.pop(worker, None)
        worker.barren.clear()
        for kill in False, True:
            if tasks := [t for t, k in work.cancelling.items() if k == kill and t in worker.held]:
                self.pool.send(worker, Cancel(tasks, kill))
        if self.stopping or worker.standing == "leaving":
            self.dismiss(worker)
        elif not worker.usable:
            self.pool.send(worker, Recall(None))

    def _reported(self, worker: Worker, report: Report) -> None:
        held, release, judge = worker.held, self.work.release, self.judge
        if held:
            worker.busy_at = self.now
        for outcome in report.outcomes:
            loan = held.get(outcome.task)
            if loan is not None and loan.number == outcome.loan:
                release(outcome.task)
                if outcome.failure is None:
                    judge.succeeded(worker, loan.kind, outcome)
                else:
                    judge.failed(worker, loan.kind, outcome)
        if report.returned:
            named = dict(report.returned)
            self._take_back(worker, [t for t in named if t in held and held[t].number == named[t]])
            worker.barren.clear()
        if report.recalled:
            self.pool.recalled.pop(worker, None)
        worker.running, worker.staging = report.running, report.staging

    def _reclaim(self, loan: Loan, task: int) -> None:
        self.work.ready.remove(task)
        self.work.hold(loan, [task])

    def _take_back(self, worker: Worker, tasks: list[int]) -> None:
        self.work.actions.released += tasks
        self.work.requeue([(task, self.work.release(task).kind) for task in tasks])

    def _write_off_the_silent(self) -> None:
        workers = self.pool.workers
        while (
            workers and self._clock - (first := next(iter(workers.values()))).heard > self.timeout
        ):
            self.lose(first, f"it was silent for {self.timeout:g} s")
        for worker, asked in list(self._probed.items()):
            if self._clock - asked > ANSWER_SECONDS:
                self.lose(worker, "its pilot ended")

    def _remove(
        self, worker: Worker, why: str, vanished: bool = False, cut: Sequence[int] = ()
    ) -> None:
        work, again = self.work, []
        if vanished and worker.held and not self.stopping:
            work.actions.notes.append(
                f"Lost {worker.name}: {why}. Its tasks ({len(worker.held):,}) go to others."
            )
        running = set(worker.running)
        for task in list(worker.held):
            loan = work.release(task)
            if task in running and not self.stopping:
                outcome = Outcome(task, loan.number, Failure(Cause.WORKER, why))
                work.actions.tried.append((worker, outcome, "interrupted"))
            if vanished:
                reason = self.judge.lost(worker, loan.kind, task)
            else:
                reason = self.judge.cut(task) if task in cut else ""
                work.actions.released.append(task)
            if reason:
                work.close(loan.kind, [task], "failed", reason)
                continue
            again.append((task, loan.kind))
            if vanished and task not in work.cancelling:
                self.lender.orphans[task] = loan
        work.requeue(again)
        del self.pool.workers[worker.name]
        self._peers.pop(worker.peer, None)
        self._probed.pop(worker, None)
        self.pool.recalled.pop(worker, None)
        worker.peer, worker.standing, worker.vanished = None, "leaving", vanished
        self.pool.file(worker)
        self.judge.left(worker)
        work.actions.left.append((worker, why))
