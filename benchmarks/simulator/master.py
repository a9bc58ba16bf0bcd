"""The real loop, store, loader and files of a master, on a simulated clock and network.

Only its threads and its socket are stand-ins. A crash drops what was not committed.
"""

import os
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

from farm.core.actions import Actions
from farm.core.events import Event
from farm.core.scheduler import Scheduler
from farm.pilots.backend import Backend
from farm.pilots.launcher import Contact, Launcher
from farm.protocol import Frame
from farm.requests import Add, Added, Request, Stop
from farm.service.loop import Loop, Options
from farm.service.mailbox import Answer, Mailbox
from farm.service.notes import Notes
from farm.store.database import open_scratch
from farm.store.directory import RunDirectory
from farm.store.store import Store
from farm.threads import Job

from .world import INPUT, World

_WAKING_SECONDS = 0.0005


class Connection(NamedTuple):
    worker: Any
    start: int  # of the master that it leads to
    serial: int


class _Process:
    """One start of the master: its `Transport` and its `Background`, which end with it."""

    descriptors = ()

    def __init__(self, master: "SimulatedMaster") -> None:
        self._master, self._world = master, master.world
        self.is_alive = True
        self.inbox: deque[tuple[Connection, Frame]] = deque()
        self._lanes: dict[str, float] = {}  # when each is free

    @property
    def pending(self) -> bool:
        return bool(self.inbox)

    def receive(self, most: int) -> Iterator[tuple[Hashable, Frame]]:
        for _ in range(min(most, len(self.inbox))):
            yield self.inbox.popleft()

    def send(self, address: Any, message: Frame | bytes) -> None:
        self._world.carry(address.worker.receive, address, message)

    def close(self) -> None:
        self.is_alive = False

    def run(self, lane: str, job: Job) -> None:
        world = self._world
        seconds = world.disk_seconds * world.random.random() ** 4  # mostly far less
        self._lanes[lane] = when = max(self._lanes.get(lane, 0), world.now) + seconds
        world.at(when, self._do, job)

    def _do(self, job: Job) -> None:
        if self.is_alive:
            job()


class _Observed:
    """Stands before a scheduler's two methods, to time them and to show the actions."""

    def __init__(self, scheduler: Scheduler, master: "SimulatedMaster") -> None:
        self._handle, self._decide, self._master = scheduler.handle, scheduler.decide, master
        scheduler.handle, scheduler.decide = self.handle, self.decide  # type: ignore[method-assign]

    def handle(self, event: Event) -> None:
        began = time.perf_counter()
        self._handle(event)
        self._master.core_seconds += time.perf_counter() - began

    def decide(self) -> Actions:
        began = time.perf_counter()
        actions = self._decide()
        self._master.core_seconds += time.perf_counter() - began
        self._master.bundles += len(actions.lent)
        self._master.world.observer.decided(actions)
        return actions


class SimulatedMaster:
    """Use it in a `with` block, which removes its directories."""

    loop: Loop
    store: Store
    added: Added  # by the latest start

    def __init__(self, world: World, backends: Sequence[Backend] = ()) -> None:
        self.world, self.backends = world, list(backends)
        self.directory = tempfile.mkdtemp(prefix="farm-simulated-")
        self.run = RunDirectory(f"{self.directory}/run.farm")
        os.mkdir(self.run.path)
        with open(f"{self.directory}/{INPUT}", "w") as file:
            file.write(INPUT)
        self._db = open_scratch()
        self.bundles = self.starts = 0
        self.core_seconds = 0.0  # real time spent in the scheduler
        self.paused_until = 0.0
        self._process = _Process(self)
        self._process.close()
        self._step_at = inf

    def __enter__(self) -> "SimulatedMaster":
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()
        shutil.rmtree(self.directory)

    @property
    def up(self) -> bool:
        return self._process.is_alive

    @property
    def finished(self) -> bool:
        """Whether every task has ended."""
        return not self.loop.scheduler.work.pending

    def start(self) -> None:
        """As `farm run` does. The task file has joined the run when this returns."""
        world, mailbox = self.world, Mailbox(self._wake)
        self.starts += 1
        self._process = process = _Process(self)
        self._db.drop_changes()
        self.store = Store(self._db)
        options = Options(
            self.directory, "simulated", world.bundle_seconds, world.timeout, from_file=True
        )
        notes = Notes(lambda text: None, process)
        self.loop = Loop(
            self.store, self.run, [process], process, mailbox, notes, options, world.now
        )
        _Observed(self.loop.scheduler, self)
        contact = Contact("simulated", "", "", ["the master"])
        self.loop.groups.open([Launcher(b, self.run, contact, ()) for b in self.backends], 1 << 20)
        self.loop.adding.load(Add(world.lines()), self._was_added)
        self.ask(Stop(when_done=True))
        self._step_at = inf
        self.step()

    def crash(self) -> None:
        self._process.close()

    def ask(self, request: Request[Any], answer: Answer | None = None) -> None:
        self.loop.mailbox.ask(request, answer)

    def receive(self, connection: Connection, frame: Frame) -> None:
        if self.up and connection.start == self.starts:
            self._process.inbox.append((connection, frame))
            self._wake()

    def step(self) -> None:
        due = self.loop.step(self.world.now)
        if due is None:
            self._end()
        else:
            self._step_by(max(due, self.world.now + _WAKING_SECONDS))

    def _end(self) -> None:
        self._process.close()
        for name, group in self.loop.scheduler.groups.items():
            self.loop.groups.launchers[name].close(group.shape, list(group.pilots), print)

    def _was_added(self, added: Added, error: BaseException | None) -> None:
        if error:
            raise error
        self.added = added

    def _wake(self) -> None:
        self._step_by(self.world.now + _WAKING_SECONDS)

    def _step_by(self, when: float) -> None:
        if when < self._step_at:
            self._step_at = when
            self.world.at(when, self._ring, when)

    def _ring(self, alarm: float) -> None:
        if self.up and alarm == self._step_at:
            self._step_at = inf
            if self.world.now < self.paused_until:
                self._step_by(self.paused_until)
            else:
                self.step()
