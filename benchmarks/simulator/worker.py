"""A simulated worker: the real ledger and uploads, with timers for its processes."""

from math import inf

from farm.protocol import (
    OUTPUT,
    VERSION,
    Bye,
    Cause,
    Chunks,
    Failure,
    Fetch,
    Frame,
    Hello,
    Outcome,
    Room,
)
from workers.attempt import Source
from workers.ledger import Job, Ledger
from workers.uploads import Uploads

from .master import Connection, SimulatedMaster


def output_of(task: int, loan: int, size: int) -> bytes:
    """What an attempt writes, which no other does."""
    return f"{task} {loan}".encode().ljust(size)


class SimulatedWorker:
    def __init__(
        self,
        master: SimulatedMaster,
        name: str,
        room: Room,
        speed: float = 1.0,
        bad: bool = False,
        walltime: float | None = None,
        pilot: str = "",
    ) -> None:
        self.master, self.world = master, master.world
        self.name, self.room, self.speed, self.bad, self.pilot = name, room, speed, bad, pilot
        group = master.backends[0].name if pilot else ""
        hello = Hello(VERSION, name, f"host-of-{name}", 0, pilot, room, walltime, (), group)
        self.ledger = Ledger(hello, self.world.timeout, self.world.now)
        self.running: dict[tuple[int, int], tuple[Job, float]] = {}  # by task and loan; since when
        self.alive = True
        self.paused_until = self.cut_until = 0.0
        self.busy_seconds = 0.0
        self.loan_seconds: dict[int, float] = {}
        self._uploads = Uploads(self.ledger)
        self._cached: set[bytes] = set()
        self._asked: set[bytes] = set()  # in this session
        self._connection = Connection(self, 0, 0)
        self._dialled_at, self._alarm = -inf, inf
        self.world.at(self.world.now, self.pump)

    def receive(self, connection: Connection, frame: Frame) -> None:
        if self.world.now < self.paused_until:
            self.world.at(self.paused_until, self.receive, connection, frame)
        elif self.alive and connection == self._connection and self.world.now >= self.cut_until:
            for message in self.ledger.receive(frame, self.world.now):
                for digest, _, data, _ in message.chunks if isinstance(message, Chunks) else ():
                    self._asked.discard(digest)
                    if data is not None:
                        self._cached.add(digest)
            self.pump()

    def pump(self) -> None:
        world, ledger, now = self.world, self.ledger, self.world.now
        if self.alive and now >= self.paused_until:
            self._work(now)
        if self.alive:
            wake = max(min(ledger.due, ledger.deadline, now + world.timeout / 4), self.paused_until)
            if wake < self._alarm or self._alarm <= now:
                self._alarm = wake
                world.at(wake, self._ring, wake)

    def evict(self, reason: str = "evicted") -> None:
        """As on SIGTERM: report what is done, and give back the rest."""
        if self.alive and self.ledger.open and self.world.now >= self.paused_until:
            for frame in self.ledger.farewell(Bye(reason), self.world.now):
                self._send(frame)
        self.crash()

    def crash(self) -> None:
        if self.alive:
            self.alive = False
            for job, _ in list(self.running.values()):
                self._end(job, interrupted=True)
            self.world.observer.died(self)

    def _work(self, now: float) -> None:
        ledger = self.ledger
        if ledger.told_to_leave:
            return self.evict("dismissed")
        if now >= ledger.deadline or (ledger.out_of_time and not ledger.held):
            return self.evict("its walltime ran out")
        self._keep_session(now)
        while ledger.to_kill:
            self._end(job := ledger.to_kill.pop(), interrupted=True)
            ledger.abandon(job, now)
        while next_job := ledger.start(now, self._is_staged):
            self._start(next_job)
        for put in self._uploads.puts(now) if self._uploads.has_work else ():
            self._send(ledger.stamp([put], now))
        if now >= ledger.due:
            self._send(ledger.report(now))

    def _is_staged(self, job: Job) -> bool:
        missing = {entry.digest for entry in job.recipe.files} - self._cached
        for digest in sorted(missing - self._asked) if self.ledger.open else ():
            self._asked.add(digest)
            self._send(self.ledger.stamp([Fetch([(job.task, digest, 0)])], self.world.now))
        return not missing

    def _ring(self, alarm: float) -> None:
        if alarm == self._alarm:
            self.pump()

    def _keep_session(self, now: float) -> None:
        ledger, master, connection = self.ledger, self.master, self._connection
        if connection.start != master.starts or not master.up:
            ledger.open = False  # its connection has closed
        reachable = master.up and now >= self.cut_until
        stuck = ledger.unanswered(now) and now - self._dialled_at > ledger.timeout / 3
        if reachable and (connection.start != master.starts or stuck):
            self._connection = Connection(self, master.starts, connection.serial + 1)
            self._dialled_at = now
        elif not ledger.broken:
            return
        self._send(ledger.greet(now))
        self._uploads.reconnected()
        self._asked.clear()

    def _send(self, frame: Frame) -> None:
        if self.world.now >= self.cut_until:
            self.world.carry(self.master.receive, self._connection, frame)

    def _start(self, job: Job) -> None:
        world = self.world
        _, array, index = world.member(job.task)
        seconds = 0.01 if self.bad else array.duration(index) / self.speed
        self.running[job.task, job.loan] = job, world.now
        world.observer.started(self, job)
        world.at(world.now + seconds, self._exited, job)

    def _exited(self, job: Job) -> None:
        world, attempt = self.world, (job.task, job.loan)
        _, array, index = member = world.member(job.task)
        if attempt not in self.running:
            return
        if index in array.poison and not self.bad:
            return self.crash()
        if world.now < self.paused_until:
            return world.at(self.paused_until, self._exited, job)
        seconds = world.now - self.running[attempt][1]
        self.busy_seconds += seconds
        self.loan_seconds[job.loan] = self.loan_seconds.get(job.loan, 0) + seconds
        self._end(job, interrupted=False)
        fails = self.bad or index in array.failing
        failure = Failure(Cause.EXIT, "exit code 1") if fails else None
        outcome = Outcome(job.task, job.loan, failure, seconds=seconds, sandboxed=True)
        if index in array.writing:
            source = Source(OUTPUT, member.id, output_of(*attempt, array.output_bytes))
            self._uploads.deliver(job, outcome, [source], None, world.now)
        else:
            self.ledger.finish([(job, outcome)], world.now)
        self.pump()

    def _end(self, job: Job, interrupted: bool) -> None:
        if self.running.pop((job.task, job.loan), None):
            self.ledger.vacate(job)
            self.world.observer.stopped(self, job, interrupted)
