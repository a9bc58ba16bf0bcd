"""The worker's main loop: keeps a session with the master, runs what it is lent, and leaves."""

import os
import time
from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

from farm.protocol import Bye, Chunks, Entry, Hello, Room, Site, Welcome

from .connection import Connection
from .context import WorkerContext
from .ledger import Ledger
from .loop import Loop
from .processes import ChildProcesses
from .runner import Runner

ORPHAN_SECONDS = 30 * 60  # how long it waits for a master that it has known
UPLOAD_SECONDS = 15.0  # how long a leaving worker goes on sending the files of finished tasks
FAREWELL_SECONDS = 3.0


class Parent(NamedTuple):
    """The process that a worker ends with."""

    pid: int
    role: str  # as in "its master ended"


class Agent:
    def __init__(
        self,
        ticket: str,
        hello: Hello,
        loop: Loop,
        children: ChildProcesses,
        context: WorkerContext,
        gpus: list[str],
        slot_count: int,
        parent: Parent | None,
    ) -> None:
        self._started_at = time.monotonic()
        self._loop, self._children, self._context = loop, children, context
        self._parent, self._room = parent, hello.room
        self._connection = Connection(self._loop, ticket)
        if self._connection.ticket["setup"]:
            hello = hello._replace(room=Room(0, 0, 0))
        self._ledger = Ledger(hello, self._connection.ticket["timeout"], self._started_at)
        self._runner = Runner(self._loop, children, context, self._ledger, gpus, slot_count)
        self._setting_up = False
        self._bye: Bye | None = None
        self._leave_by = inf
        self._last_connect_at = self._started_at

    def run(self) -> Bye:
        loop, connection, ledger, runner = self._loop, self._connection, self._ledger, self._runner
        connection.connect()
        while True:
            self._children.reap()
            now = time.monotonic()
            while caught := loop.next_signal():
                self._leave(f"it got {caught.name}", now)
            if connection.pending:
                self._receive(now)
            if now >= runner.check_at:
                runner.check_due(now)
            if self._bye is None:
                self._consider_leaving(now)
            self._keep_session(now)
            runner.start_ready(time.monotonic())
            if ledger.open:
                self._send_what_is_due(time.monotonic())
            if self._bye and (now > self._leave_by or self._has_nothing_left()):
                self._say_farewell(self._bye, now)
                return self._bye
            if not connection.pending:
                longest_wait = ledger.timeout / 12 if connection.up and not self._bye else 0.1
                wake = min(ledger.due, runner.check_at, inf if self._bye else ledger.deadline)
                loop.wait(min(wake - time.monotonic(), longest_wait, 1.0))

    def _receive(self, now: float) -> None:
        for frame in self._connection.frames():
            for message in self._ledger.receive(frame, now):
                if isinstance(message, Chunks):
                    try:
                        self._runner.cache.receive(message)
                    except OSError as error:
                        reason = f"it cannot store inputs: {error}. Raise --disk"
                        self._leave(reason, now, broken=True)
                    self._fetch(now)
                elif isinstance(message, Site):
                    self._set_site(message)
                elif isinstance(message, Welcome):
                    self._context.first_slot = message.first_slot

    def _set_site(self, site: Site) -> None:
        context = self._context
        context.clock_offset = site.clock - time.monotonic()
        if not context.site.directory:
            context.site = site._replace(setup_files=[Entry(*e) for e in site.setup_files])
            path, text = site.proof
            try:
                with open(path) as file:
                    context.sees_submit_directory = file.read() == text
            except OSError:
                context.sees_submit_directory = site.is_local

    def _keep_session(self, now: float) -> None:
        connection, ledger = self._connection, self._ledger
        if not connection.up:
            ledger.open = False
        if connection.fresh or (connection.up and ledger.broken):
            connection.fresh = False
            connection.send(ledger.greet(now))
            self._runner.cache.reconnected()
            self._runner.uploads.reconnected()
        elif now - self._last_connect_at > ledger.timeout / 3 and (
            not connection.up or ledger.unanswered(now)
        ):
            self._last_connect_at = now
            connection.connect()
        if ledger.open and not ledger.hello.room.cpus and not self._setting_up:
            self._set_up()

    def _set_up(self) -> None:
        from .setup import set_up

        def done(error: BaseException | None) -> None:
            if isinstance(error, OSError):
                self._leave(str(error), time.monotonic(), broken=True)
            elif error:
                self._leave(f"its setup failed: {error!r}", time.monotonic(), broken=True)
            else:
                self._ledger.hello = self._ledger.hello._replace(room=self._room)
                self._ledger.broken = True  # a new session tells the master of the room

        if self._runner.cache.obtain(0, self._context.site.setup_files):
            self._setting_up = True
            self._loop.defer(lambda: set_up(self._context, self._runner.cache), done)

    def _send_what_is_due(self, now: float) -> None:
        ledger, uploads = self._ledger, self._runner.uploads
        self._fetch(now)
        for put in uploads.puts(now) if uploads.has_work else ():
            self._send([put], now)
        if now >= ledger.due:
            self._connection.send(ledger.report(now))

    def _fetch(self, now: float) -> None:
        while self._ledger.open and (fetch := self._runner.cache.next_fetch()):
            self._send([fetch], now)

    def _send(self, messages: Sequence[Any], now: float) -> None:
        self._connection.send(self._ledger.stamp(messages, now))

    def _consider_leaving(self, now: float) -> None:
        ledger = self._ledger
        if ledger.told_to_leave:
            self._leave("dismissed", now)
        elif now >= ledger.deadline or (ledger.out_of_time and not ledger.held):
            self._leave("its walltime ran out", now)
        elif self._parent and os.getppid() != self._parent.pid:
            self._leave(f"its {self._parent.role} ended", now)
        elif not self._context.site.directory and now - self._started_at > ledger.timeout:
            tried = "".join(f"\n  {a}: {why}" for a, why in self._connection.errors.items())
            self._leave(f"cannot reach the master. Tried:{tried}", now, broken=True)
        elif now - ledger.heard_at > max(ORPHAN_SECONDS, ledger.timeout):
            self._leave("its master never came back", now, broken=True)

    def _leave(self, reason: str, now: float, broken: bool = False) -> None:
        if self._bye is None:
            nearly_whole_walltime = 0.8 * (self._ledger.deadline - self._started_at)
            ages = {a.job.task: now - a.began for a in self._runner.attempts.values()}
            cut = [task for task, age in ages.items() if age > nearly_whole_walltime]
            self._bye, self._leave_by = Bye(reason, list(ages), cut, broken), now + UPLOAD_SECONDS
            self._runner.halt(now)

    def _has_nothing_left(self) -> bool:
        return not self._runner.attempts and not (
            self._ledger.open and self._runner.uploads.waiting
        )

    def _say_farewell(self, bye: Bye, now: float) -> None:
        connection, ledger = self._connection, self._ledger
        if ledger.open and connection.up:
            for frame in ledger.farewell(bye, now):
                connection.send(frame)
            # The master answers Bye with Reset. Closing sooner could lose the last frames.
            while connection.up and not ledger.broken and time.monotonic() < now + FAREWELL_SECONDS:
                self._loop.wait(0 if connection.pending else 0.1)
                self._receive(now)
