"""The core's one face: events go in by `handle`, and actions come out of `decide`.

Handling an event only records facts. Lending is decided once, for all the events before it. The
attributes may be read, as `why.py` does; only events change them.
"""

from . import events
from .actions import Actions
from .events import Event, Pilot
from .judge import Judge
from .lending import Lender
from .pilots import PilotGroup
from .pool import Pool
from .sessions import Sessions
from .shapes import Demand
from .work import Work
from .workers import Workers


class Scheduler:
    def __init__(self, bundle_seconds: float, worker_timeout: float, first_loan: int = 1) -> None:
        self.work, self.pool = Work(), Pool()
        self.groups: dict[str, PilotGroup] = {}
        self.timeout = worker_timeout
        self.now = 0.0
        self.lender = Lender(self.work, self.pool, bundle_seconds, first_loan)
        self.judge = Judge(self.work, self.pool, self.lender)
        self._sessions = Sessions(self.pool, worker_timeout)
        self._workers = Workers(
            self.work, self.pool, self.groups, self._sessions, self.lender, self.judge
        )
        self._tick_seconds = min(1.0, worker_timeout / 8)
        self._demand = Demand()

    @property
    def stopping(self) -> bool:
        return self._workers.stopping

    @property
    def placing(self) -> int:
        """How many attempts have been accepted, and not yet had their files placed."""
        return self._workers.placing

    @property
    def due(self) -> float:
        """When to decide again, even if nothing happens."""
        due = self.now + self._tick_seconds
        for group in () if self.stopping else self.groups.values():
            due = min(due, group.due)
        return due

    def handle(self, event: Event) -> None:
        work, workers = self.work, self._workers
        match event:
            case events.TimePassed():  # silence counts only while the driver runs
                self._sessions.clock += min(event.now - self.now, 2 * self._tick_seconds)
                self.now = event.now
            case events.FrameReceived():
                workers.receive(event.peer, event.frame, self.now)
            case events.FilesPlaced():
                workers.placed(event.accepted, event.outcomes)
            case events.StageGrew():
                work.grow(event.stage, event.to_run, event.reused, event.junctions)
            case events.TasksAdded():
                work.add(event.kind, event.tasks)
            case events.GroupNamed(group, tasks, ended, spoiled, junction):
                group.pending, group.spoiled = len(tasks) - ended, spoiled
                work.gates.name(group, tasks)
                if junction:
                    work.gates.relay(junction, group)
            case events.GateMade():
                work.gates.arm(event.gate, event.after, event.after_any)
            case events.InputsFound():
                work.inputs_found(event.kind, event.has_files)
            case events.ChunksRead(worker, link, chunks):
                if worker.link is link:
                    self._sessions.send_alone(worker, chunks)
            case events.UploadWritten(worker, link):
                if worker.link is link:
                    worker.unwritten.popleft()
                    self.pool.speaking[worker] = None
            case events.LoanFound():
                work.advance()
                workers.restore(event)
            case events.LimitSet():
                work.set_limit(event.stage, event.limit)
            case events.CancelAsked():
                workers.cancel(event.spans, event.reach)
            case events.StopAsked():
                workers.stop()
            case _:
                self._handle_pilots(event)

    def decide(self) -> Actions:
        while silent := self._sessions.next_silent():
            self._workers.lose(*silent)
        self._lend()
        if self.judge.review(any(group.starting for group in self.groups.values())):
            self._lend()
        if not self.stopping:
            self.lender.take_back(self.now)
            self._decide_pilots()
        self.work.gates.next_wave()
        self._workers.changed.clear()
        actions = self.work.take_actions()
        for worker, bundle in actions.lent.items():
            self.pool.send(worker, bundle)
        actions.frames = self._sessions.frames()
        return actions

    def _lend(self) -> None:
        self.work.advance()
        if not self.stopping:
            self.lender.lend(self._workers.changed, self.now)

    def _handle_pilots(self, event: Event) -> None:
        match event:
            case events.DemandGrew(demand):
                self._demand = self._demand.plus(demand)
                for group in self.groups.values():
                    group.shape = group.sizes.shape_for(self._demand)
            case events.GroupOpened():
                self.groups[event.name] = PilotGroup(event, self.work, self.pool, self._demand)
                self.work.pilot_sizes.append(event.sizes)
            case events.PilotsSubmitted(name, ids):
                self.groups[name].submitted(ids)
            case events.SubmitFailed(name, said):
                self.groups[name].submit_failed(said, self.now)
            case events.PollFailed(name, said):
                self.groups[name].poll_failed(said, self.now)
            case events.PilotsPolled():
                self._polled(self.groups[event.group], event)
            case _:
                raise TypeError(f"not an event: {event!r}")

    def _polled(self, group: PilotGroup, event: events.PilotsPolled) -> None:
        group.polled(event.found, event.logs, self.now)
        for worker in group.workers():
            if worker.pilot in group.pilots:
                continue
            if group.is_local:
                reason = event.found.get(worker.pilot, Pilot("ended")).reason
                self._workers.lose(worker, f"its process ended ({reason or 'cancelled'})")
            else:  # a batch system can forget a job that still runs
                self._sessions.probe(worker)
        for worker in list(group.spare_workers(self.now)):
            self._workers.dismiss(worker)

    def _decide_pilots(self) -> None:
        groups = list(self.groups.values())
        if groups and all(group.hopeless for group in groups):
            failures, words = sum(group.failures for group in groups), groups[0].last_failure
            self.work.actions.trouble = f"{failures} pilots in a row failed to start. {words}"
            return
        for group in groups:
            group.decide(self.now)
