"""A worker's bookkeeping: its backlog, what may start, what to give back and when to report.

There is no I/O here, and the time is an argument, so the simulated pool runs this very code.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat
from math import inf
from typing import Any, NamedTuple

from farm.protocol import (
    ALONE,
    CHUNK_BYTES,
    Ack,
    Bye,
    Cancel,
    Entry,
    Frame,
    Hello,
    Leave,
    Lend,
    Link,
    Outcome,
    Recall,
    Recipe,
    Report,
    Room,
    Terms,
    Welcome,
)

# Awaited results of a worker that has plenty to do are gathered for this long.
PROMPT_SECONDS = 0.01
OUTCOMES_A_REPORT = 5000


class Job(NamedTuple):
    """A task, as lent to this worker."""

    task: int
    loan: int
    terms: Terms
    recipe: Recipe
    data: Any


class _SentFrame(NamedTuple):
    number: int
    sent_at: float


class _SentOutcomes(NamedTuple):
    frame: int
    outcomes: list[Outcome]


class Ledger:
    def __init__(self, hello: Hello, timeout: float, now: float) -> None:
        self.hello, self.timeout = hello, timeout
        self.deadline = inf if hello.seconds_left is None else now + hello.seconds_left
        self.link = Link()
        self.open = False  # the master has welcomed this session
        self.broken = False  # a new session is needed
        self.told_to_leave = False
        self.out_of_time = False
        self.first_slot = 0
        self.heard_at = now
        self.held: dict[int, Job] = {}  # until it is given back, or its outcome is saved
        self.running: dict[int, Job] = {}
        self.waiting = 0  # jobs in the backlog
        self.staging = 0  # jobs that could start but for their files
        self.to_kill: list[Job] = []  # for the driver, which then calls `abandon`
        self._backlog: dict[int, deque[Job]] = {}  # by rank
        self._used = Room(0, 0, 0)
        self._has_finished_any = False
        self._longest_seconds = 0.0
        self._announced: dict[int, int] = {}  # watched task: the frame that says it will start
        self._unwanted: dict[int, bool] = {}  # cancelled tasks; True to kill
        self._unsaved: deque[_SentOutcomes] = deque()
        self._unheard: deque[_SentFrame] = deque()
        self._acked_at = -inf  # when the last frame that the master heard was sent
        self._outcomes: list[Outcome] = []
        self._returned: list[tuple[int, int]] = []
        self._bytes = 0  # about how much the waiting outcomes carry
        self._recalled = False
        self._low, self._pace = 0, 0.1
        self._reported_at = self._due = now

    # The session.

    def greet(self, now: float) -> Frame:
        """Start a new session. Outcomes that were never saved will be reported again."""
        self.link = Link(self.link.session + 1)
        self.open = self.broken = self._recalled = False
        self._outcomes[:0] = [outcome for sent in self._unsaved for outcome in sent.outcomes]
        self._unsaved.clear()
        self._unheard.clear()
        self._returned.clear()
        self._announced = dict.fromkeys(self._announced, 0)
        left = None if self.deadline == inf else self.deadline - now
        holds = [(task, job.loan) for task, job in self.held.items()]
        return self.stamp([self.hello._replace(seconds_left=left, holds=holds)], now)

    def stamp(self, messages: Sequence[Any], now: float) -> Frame:
        frame = self.link.stamp(messages)
        self._unheard.append(_SentFrame(frame.number, now))
        return frame

    def receive(self, frame: Frame, now: float) -> Sequence[Any]:
        """Act on a frame. Returns its messages if they count, for the driver to look at too."""
        if self.link.is_stale(frame) or self.broken:
            return ()
        if not self.link.accept(frame):
            self.broken, self.open = True, False
            return ()
        self.heard_at = now
        for message in frame.messages:
            if isinstance(message, Ack):
                self._acknowledged(message)
            elif isinstance(message, Lend):
                self._borrow(message, now)
            elif isinstance(message, Recall):
                self._give_back(self._spare(message.room and Room(*message.room)))
                self._recalled, self._due = True, now
            elif isinstance(message, Cancel):
                self._cancel(message)
                self._due = now
            elif isinstance(message, Welcome):
                self._welcomed(message, now)
            elif isinstance(message, Leave):
                self.told_to_leave = True
        return frame.messages

    def unanswered(self, now: float) -> bool:
        """Whether the connection should be given up for a new one."""
        return bool(self._unheard) and (
            now - max(self._unheard[0].sent_at, self.heard_at) > self.timeout / 3
        )

    @property
    def in_flight(self) -> int:
        """Frames that the master has not yet acknowledged."""
        return len(self._unheard)

    @property
    def due(self) -> float:
        """When to call `report` next."""
        return min(self._due, self._reported_at + self.timeout / 4) if self.open else inf

    def report(self, now: float) -> Frame:
        count = self._outcomes_that_fit()
        outcomes, self._outcomes = self._outcomes[:count], self._outcomes[count:]
        report = Report(outcomes, self._returned, list(self.running), self.staging, self._recalled)
        frame = self.stamp([report], now)
        self._unsaved.append(_SentOutcomes(frame.number, outcomes))
        self._announced = {task: sent or frame.number for task, sent in self._announced.items()}
        self._returned, self._recalled = [], False
        self._reported_at, self._due = now, now if self._outcomes else inf
        if not self._outcomes:
            self._bytes = 0
        return frame

    def farewell(self, bye: Bye, now: float) -> list[Frame]:
        """The last frames. The master takes back all that they hold no outcome for."""
        frames = [self.report(now)]
        while self._outcomes:
            frames.append(self.report(now))
        self.open = False
        return [*frames, self.stamp([bye], now)]

    # The work.

    def holds(self, job: Job) -> bool:
        return self.held.get(job.task) is job

    def upcoming(self) -> Iterator[Job]:
        return chain.from_iterable(self._backlog[r] for r in sorted(self._backlog, reverse=True))

    def start(self, now: float, is_staged: Callable[[Job], bool]) -> Job | None:
        """The next job to start, if any may."""
        if now - self._acked_at > self.timeout or self.told_to_leave:
            return None  # the master may have lent all this to others by now
        for task, sent in self._announced.items():
            if sent and self.open and (not self._unheard or sent < self._unheard[0].number):
                del self._announced[task]
                return self.running[task]
        while self._backlog:
            queue = self._backlog[max(self._backlog)]
            job = queue[0]
            need, used = self._need(job), self._used
            used = Room(used.cpus + need.cpus, used.memory + need.memory, used.gpus + need.gpus)
            if not self.hello.room.holds(used):
                return None
            if (
                self._has_finished_any
                and now + (job.terms.seconds or self._longest_seconds) > self.deadline
            ):
                self._give_back([job])
                self.out_of_time, self._due = True, now
                continue
            if not is_staged(job):
                return None
            queue.popleft()
            self._shorten(job.terms.rank, 1)
            self.running[job.task], self._used = job, used
            if not job.terms.watch:
                self._due = min(self._due, self._reported_at + self._pace)
                return job
            self._announced[job.task], self._due = 0, now
        return None

    def follow(self, job: Job, most: int) -> list[Job]:
        """Take jobs just like a starting one, to run in its place one after another.

        The driver owes each a `finish` or a `put_back` within moments.
        """
        queue, followers = self._backlog.get(job.terms.rank), list[Job]()
        if queue and job.terms.rank == max(self._backlog) and not job.terms.watch:
            for _ in range(min(most, len(queue) // self.hello.room.cpus)):
                if queue[0].recipe is not job.recipe:
                    break
                followers.append(queue.popleft())
            self._shorten(job.terms.rank, len(followers))
        return followers

    def pass_on(self, job: Job, follower: Job) -> None:
        """Let a follower have the place of the job that has run before it."""
        if self.running.get(job.task) is job:
            del self.running[job.task]
        self.running.setdefault(follower.task, follower)
        if self._unwanted.get(follower.task):
            self.to_kill.append(follower)

    def put_back(self, jobs: Sequence[Job], now: float) -> None:
        for job in reversed(jobs):
            if job.task in self._unwanted:
                self.abandon(job, now)
            elif self.holds(job):
                self._backlog.setdefault(job.terms.rank, deque()).appendleft(job)
                self.waiting += 1

    def vacate(self, job: Job) -> None:
        """Free the room of a job whose process has ended."""
        if self.running.get(job.task) is job:
            del self.running[job.task]
            self._announced.pop(job.task, None)
        need, used = self._need(job), self._used
        self._used = Room(used.cpus - need.cpus, used.memory - need.memory, used.gpus - need.gpus)

    def finish(self, ended: Iterable[tuple[Job, Outcome]], now: float) -> None:
        prompt = False
        for job, outcome in ended:
            if self.held.get(job.task) is job:
                self._outcomes.append(outcome)
                prompt |= job.terms.prompt or outcome.failure is not None
                if outcome.seconds > self._longest_seconds:
                    self._longest_seconds = outcome.seconds
                if outcome.pieces or outcome.value or outcome.failure:
                    self._bytes += _payload_bytes(outcome)
        self._has_finished_any = True
        dry = not self._backlog or len(self._backlog[max(self._backlog)]) <= self._low
        wait = PROMPT_SECONDS if prompt or dry else self._pace
        if self.waiting <= self.hello.room.cpus or self._bytes > CHUNK_BYTES:
            wait = 0
        self._due = min(self._due, self._reported_at + wait)

    def retract(self, job: Job) -> None:
        """Hold back an outcome until its files have been sent again."""
        self._outcomes = [
            outcome
            for outcome in self._outcomes
            if outcome.task != job.task or outcome.loan != job.loan
        ]

    def abandon(self, job: Job, now: float) -> None:
        """Give back a job that was cancelled, and is in no backlog."""
        if self.holds(job):
            self._forget(job.task)
            self._returned.append((job.task, job.loan))
            self._due = now

    def _outcomes_that_fit(self) -> int:
        """How many of the waiting outcomes go into one report."""
        if self._bytes > 2 * CHUNK_BYTES or len(self._outcomes) > OUTCOMES_A_REPORT:
            size = 0
            for count, outcome in enumerate(self._outcomes[:OUTCOMES_A_REPORT], 1):
                size += _payload_bytes(outcome)
                if size > CHUNK_BYTES:
                    return count
        return OUTCOMES_A_REPORT

    def _need(self, job: Job) -> Room:
        return self.hello.room if job.terms.watch == ALONE else job.terms.need

    def _shorten(self, rank: int, taken: int) -> None:
        self.waiting -= taken
        if not self._backlog[rank]:
            del self._backlog[rank]

    def _forget(self, task: int) -> None:
        del self.held[task]
        self._unwanted.pop(task, None)

    def _borrow(self, lend: Lend, now: float) -> None:
        self._low = lend.low
        lots: Sequence[Any] = lend.lots  # plain tuples, if they came over the wire
        for (rank, need, *terms), (files, *recipe), tasks, data in lots:
            alike = (
                repeat(lend.loan),
                repeat(Terms(rank, Room(*need), *terms)),
                repeat(Recipe([Entry(*entry) for entry in files], *recipe)),
            )
            jobs = list(map(Job, tasks, *alike, data))
            self.held.update(zip(tasks, jobs, strict=True))
            self._backlog.setdefault(rank, deque()).extend(jobs)
            self.waiting += len(jobs)

    def _acknowledged(self, ack: Ack) -> None:
        self._pace = ack.pace
        while self._unheard and self._unheard[0].number <= ack.heard:
            self._acked_at = self._unheard.popleft().sent_at
        while self._unsaved and self._unsaved[0].frame <= ack.saved:
            for outcome in self._unsaved.popleft().outcomes:
                job = self.held.get(outcome.task)
                if job and job.loan == outcome.loan:
                    self._forget(outcome.task)

    def _welcomed(self, welcome: Welcome, now: float) -> None:
        self.open, self.timeout, self.first_slot = True, welcome.timeout, welcome.first_slot
        self._cancel(Cancel(welcome.drop, kill=True))
        for task in self.held.keys() & welcome.drop:
            self._forget(task)
        self._outcomes = [outcome for outcome in self._outcomes if outcome.task in self.held]
        self._bytes = sum(map(_payload_bytes, self._outcomes))
        if self.held or self._returned:
            self._due = now

    def _spare(self, room: Room | None) -> list[Job]:
        if room is None:
            return list(self.upcoming())
        # What could start here at once is no backlog: it waits only for its files or its turn.
        free = self.hello.room.cpus - self._used.cpus
        fitting = [job for job in self.upcoming() if room.holds(job.terms.need)]
        if fitting and self.staging:
            fitting = fitting[free:]
        return fitting[len(fitting) // 2 :]

    def _give_back(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._forget(job.task)
            self._returned.append((job.task, job.loan))
        for rank in {job.terms.rank for job in jobs}:
            before = self._backlog[rank]
            self._backlog[rank] = deque(job for job in before if job.task in self.held)
            self._shorten(rank, len(before) - len(self._backlog[rank]))

    def _cancel(self, cancel: Cancel) -> None:
        tasks = self.held.keys() & cancel.tasks
        if not tasks:
            return
        self._unwanted |= dict.fromkeys(tasks, cancel.kill)
        self._give_back([job for job in self.upcoming() if job.task in tasks])
        for task in tasks & self.running.keys():
            job = self.running[task]
            if task in self._announced:
                self.vacate(job)
                self.abandon(job, self._reported_at)
            elif cancel.kill:
                self.to_kill.append(job)


def _payload_bytes(outcome: Outcome) -> int:
    size = len(outcome.value or b"") + len(outcome.failure.text if outcome.failure else "")
    return size + sum(len(piece.data) + len(piece.name) for piece in outcome.pieces)
