"""A simulated worker: the real ledger, with timers for its processes."""

from math import inf

from farm.core.records import STRIDE
from farm.protocol import VERSION, Bye, Cause, Failure, Frame, Hello, Outcome, Room
from workers.ledger import Job, Ledger

from .master import Peer, SimulatedMaster


class SimulatedWorker:
    def __init__(
        self, master: SimulatedMaster, name: str, room: Room, speed: float = 1.0, bad: bool = False
    ) -> None:
        self.master, self.world = master, master.world
        self.name, self.room, self.speed, self.bad = name, room, speed, bad
        hello = Hello(VERSION, name, f"host-of-{name}", 0, "", room, None, ())
        self.ledger = Ledger(hello, self.world.timeout, self.world.now)
        self.running: dict[tuple[int, int], tuple[Job, float]] = {}  # by task and loan; since when
        self.alive = True
        self.paused_until = self.cut_until = 0.0
        self.busy_seconds = 0.0
        self.loan_seconds: dict[int, float] = {}
        self._peer = Peer(self, 0, 0)
        self._dialled_at, self._alarm = -inf, inf
        self.pump()

    def receive(self, peer: Peer, frame: Frame) -> None:
        if self.world.now < self.paused_until:
            self.world.at(self.paused_until, self.receive, peer, frame)
        elif self.alive and peer == self._peer and self.world.now >= self.cut_until:
            self.ledger.receive(frame, self.world.now)
            self.pump()

    def pump(self) -> None:
        world, ledger, now = self.world, self.ledger, self.world.now
        if not self.alive:
            return
        if now >= self.paused_until:
            self._keep_session(now)
            while ledger.to_kill:
                self._end(job := ledger.to_kill.pop(), interrupted=True)
                ledger.abandon(job, now)
            while next_job := ledger.start(now, bool):
                self._start(next_job)
            if now >= ledger.due:
                self._send(ledger.report(now))
        wake = max(min(ledger.due, now + world.timeout / 4), self.paused_until)
        if wake < self._alarm or self._alarm <= now:
            self._alarm = wake
            world.at(wake, self._ring, wake)

    def evict(self) -> None:
        """As on SIGTERM: report what is done, and give back the rest."""
        if self.alive and self.ledger.open and self.world.now >= self.paused_until:
            for frame in self.ledger.farewell(Bye("evicted"), self.world.now):
                self._send(frame)
        self.crash()

    def crash(self) -> None:
        if self.alive:
            self.alive = False
            for job, _ in list(self.running.values()):
                self._end(job, interrupted=True)
            self.world.observer.died(self)

    def _ring(self, alarm: float) -> None:
        if alarm == self._alarm:
            self.pump()

    def _keep_session(self, now: float) -> None:
        ledger, master = self.ledger, self.master
        if self._peer.start != master.starts or not master.up:
            ledger.open = False  # its connection has closed
        reachable = master.up and now >= self.cut_until
        stuck = ledger.unanswered(now) and now - self._dialled_at > ledger.timeout / 3
        if reachable and (self._peer.start != master.starts or stuck):
            self._peer, self._dialled_at = Peer(self, master.starts, self._peer.serial + 1), now
            self._send(ledger.greet(now))
        elif ledger.broken:
            self._send(ledger.greet(now))

    def _send(self, frame: Frame) -> None:
        if self.world.now >= self.cut_until:
            self.world.carry(self.master.receive, self._peer, frame)

    def _start(self, job: Job) -> None:
        world = self.world
        seconds = 0.01 if self.bad else world.array_of(job.task).duration(job.task) / self.speed
        self.running[job[:2]] = job, world.now
        world.observer.started(self, job)
        world.at(world.now + seconds, self._exited, job)

    def _exited(self, job: Job) -> None:
        world, array = self.world, self.world.array_of(job.task)
        if job[:2] not in self.running:
            return
        if job.task % STRIDE in array.poison and not self.bad:
            return self.crash()
        if world.now < self.paused_until:
            return world.at(self.paused_until, self._exited, job)
        seconds = world.now - self.running[job[:2]][1]
        self.busy_seconds += seconds
        self.loan_seconds[job.loan] = self.loan_seconds.get(job.loan, 0) + seconds
        self._end(job, interrupted=False)
        fails = self.bad or job.task % STRIDE in array.failing
        failure = Failure(Cause.EXIT, "exit code 1") if fails else None
        self.ledger.finish(
            [(job, Outcome(job.task, job.loan, failure, seconds=seconds))], world.now
        )
        self.pump()

    def _end(self, job: Job, interrupted: bool) -> None:
        if self.running.pop(job[:2], None):
            self.ledger.vacate(job)
            self.world.observer.stopped(self, job, interrupted)
