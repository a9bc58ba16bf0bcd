"""The worker's main loop: keeps a session with the master, runs what it is lent, and leaves."""

import os
import time
from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

from farm.protocol import Bye, Chunks, Entry, Hello, Room, Site, Welcome

from .attempt import Surroundings
from .connection import Connection
from .family import Family
from .ledger import Ledger
from .loop import Loop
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
        family: Family,
        around: Surroundings,
        gpus: list[str],
        most: int,
        parent: Parent | None,
    ) -> None:
        self._born = time.monotonic()
        self._family, self._around, self._parent, self._room = family, around, parent, hello.room
        self._loop = loop
        self._line = Connection(self._loop, ticket)
        if self._line.ticket["setup"]:
            hello = hello._replace(room=Room(0, 0, 0))
        self._ledger = Ledger(hello, self._line.ticket["timeout"], self._born)
        self._runner = Runner(self._loop, family, around, self._ledger, gpus, most)
        self._setting_up = False
        self._bye: Bye | None = None
        self._leave_by = inf
        self._dialled_at = self._born

    def run(self) -> Bye:
        loop, line, ledger, runner = self._loop, self._line, self._ledger, self._runner
        line.dial()
        while True:
            self._family.reap()
            now = time.monotonic()
            while caught := loop.next_signal():
                self._leave(f"it got {caught.name}", now)
            if line.pending:
                self._receive(now)
            if now >= runner.alarm:
                runner.attend(now)
            if self._bye is None:
                self._consider_leaving(now)
            self._keep_session(now)
            runner.start_what_may(time.monotonic())
            if ledger.open:
                self._speak(time.monotonic())
            if self._bye and (now > self._leave_by or self._has_nothing_left()):
                self._say_farewell(self._bye, now)
                return self._bye
            if not line.pending:
                nap = ledger.timeout / 12 if line.up and not self._bye else 0.1
                wake = min(ledger.due, runner.alarm, inf if self._bye else ledger.deadline)
                loop.wait(min(wake - time.monotonic(), nap, 1.0))

    def _receive(self, now: float) -> None:
        for frame in self._line.frames():
            for message in self._ledger.receive(frame, now):
                if isinstance(message, Chunks):
                    try:
                        self._runner.cache.receive(message)
                    except OSError as error:
                        self._leave(f"it cannot store inputs: {error}. Raise --disk", now, True)
                    self._fetch(now)
                elif isinstance(message, Site):
                    self._learn(message)
                elif isinstance(message, Welcome):
                    self._around.first_slot = message.first_slot

    def _learn(self, site: Site) -> None:
        around = self._around
        around.clock_offset = site.clock - time.monotonic()
        if not around.site.directory:
            around.site = site._replace(setup_files=[Entry(*e) for e in site.setup_files])
            try:
                with open(site.proof[0]) as file:
                    around.sees_submit_directory = file.read() == site.proof[1]
            except OSError:
                around.sees_submit_directory = site.is_local

    def _keep_session(self, now: float) -> None:
        line, ledger = self._line, self._ledger
        if not line.up:
            ledger.open = False
        if line.fresh or (line.up and ledger.broken):
            line.fresh = False
            line.send(ledger.greet(now))
            self._runner.cache.reconnected()
            self._runner.uploads.reconnected()
        elif now - self._dialled_at > ledger.timeout / 3 and (
            not line.up or ledger.unanswered(now)
        ):
            self._dialled_at = now
            line.dial()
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

        if self._runner.cache.obtain(0, self._around.site.setup_files):
            self._setting_up = True
            self._loop.defer(lambda: set_up(self._around, self._runner.cache), done)

    def _speak(self, now: float) -> None:
        ledger, uploads = self._ledger, self._runner.uploads
        self._fetch(now)
        for put in uploads.puts(now) if uploads.has_work else ():
            self._send([put], now)
        if now >= ledger.due:
            self._line.send(ledger.report(now))

    def _fetch(self, now: float) -> None:
        while self._ledger.open and (fetch := self._runner.cache.next_fetch()):
            self._send([fetch], now)

    def _send(self, messages: Sequence[Any], now: float) -> None:
        self._line.send(self._ledger.stamp(messages, now))

    def _consider_leaving(self, now: float) -> None:
        ledger = self._ledger
        if ledger.told_to_leave:
            self._leave("dismissed", now)
        elif now >= ledger.deadline or (ledger.out_of_time and not ledger.held):
            self._leave("its walltime ran out", now)
        elif self._parent and os.getppid() != self._parent.pid:
            self._leave(f"its {self._parent.role} ended", now)
        elif not self._around.site.directory and now - self._born > ledger.timeout:
            tried = "".join(f"\n  {a}: {why}" for a, why in self._line.trouble.items())
            self._leave(f"cannot reach the master. Tried:{tried}", now, broken=True)
        elif now - ledger.heard_at > max(ORPHAN_SECONDS, ledger.timeout):
            self._leave("its master never came back", now, broken=True)

    def _leave(self, reason: str, now: float, broken: bool = False) -> None:
        if self._bye is None:
            whole = 0.8 * (self._ledger.deadline - self._born)
            ages = {a.job.task: now - a.began for a in self._runner.attempts.values()}
            cut = [task for task, age in ages.items() if age > whole]
            self._bye, self._leave_by = Bye(reason, list(ages), cut, broken), now + UPLOAD_SECONDS
            self._runner.halt(now)

    def _has_nothing_left(self) -> bool:
        return not self._runner.attempts and not (
            self._ledger.open and self._runner.uploads.waiting
        )

    def _say_farewell(self, bye: Bye, now: float) -> None:
        line, ledger = self._line, self._ledger
        if ledger.open and line.up:
            for frame in ledger.farewell(bye, now):
                line.send(frame)
            # The master answers Bye with Reset. Closing sooner could lose the last frames.
            while line.up and not ledger.broken and time.monotonic() < now + FAREWELL_SECONDS:
                self._loop.wait(0 if line.pending else 0.1)
                self._receive(now)
