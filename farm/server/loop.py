"""The master's loop: reads the socket, lets the core decide, commits, and only then answers.

It runs in a thread of its own and holds `lock` except while it waits or calls users' callbacks.
Other threads take the lock to add or ask, and then `wake` it.
"""

import os
import select
import sqlite3
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from math import ceil, inf
from typing import Any

from .. import host
from ..core.pilots import LOCAL
from ..core.records import STRIDE, tasks_of
from ..core.scheduler import Scheduler
from ..pilots.backend import Backend
from ..placeholders import member
from ..protocol import Frame, pack_frame
from ..store.database import explain
from ..store.directory import RunDirectory
from ..task import InputError, Line, RunError
from ..transport.zeromq import Gateway, decode
from .admin import Admin
from .functions import Functions
from .intake import Batch, Intake
from .opening import Opening
from .reception import Reception
from .recorder import Recorder
from .returns import Returns
from .shipping import Shipping
from .supply import Supply, size_pilots

FRAMES_A_STEP = 500
LEAVING_SECONDS = 25.0  # for workers to end their tasks and report, when the run stops
_SPARE_DESCRIPTORS = 40


@dataclass(frozen=True)
class Settings:
    bundle_seconds: float
    worker_timeout: float
    listen: str
    advertise: str | None
    fresh: bool
    note: Callable[[str], None]


class Server:
    def __init__(self, run: RunDirectory, backend: Backend | None, settings: Settings) -> None:
        self.run, self.settings, self.backend = run, settings, backend
        self.lock = threading.RLock()
        self.error: BaseException | None = None  # why the run could not go on
        self.closing = False  # the run ends when its tasks have
        self.interrupted = False
        self.closed = False
        self.finished = threading.Event()
        self.on_close: list[Callable[[], object]] = []
        self.topics: Counter[str] = Counter()  # of notes, each shown once
        self.thread = threading.Thread(target=self._serve, name="farm-master", daemon=True)
        self._inbox: deque[Callable[[], object]] = deque()
        self._frames: deque[tuple[bytes, Frame]] = deque()
        self._woken = False
        self._give_up_at = inf
        self.supply: Supply | None = None
        self.resources = ExitStack()
        try:
            self._open()
        except BaseException:
            self.discard()
            raise

    def _open(self) -> None:
        run, settings, backend, later = (
            self.run,
            self.settings,
            self.backend,
            self.resources.callback,
        )
        self.db = db = run.open()
        later(run.lease.release)
        later(db.close)
        self.opening = opening = Opening(db, run)
        self.scheduler = Scheduler(
            settings.bundle_seconds, settings.worker_timeout, opening.first_loan
        )
        self.scheduler.tick(time.monotonic())
        work, staging = self.scheduler.work, opening.staging
        self.intake = intake = Intake(
            db, self.scheduler, staging, opening.first_loan, settings.fresh
        )
        opening.begin(first := intake.lines.first)
        self.functions = Functions(db, intake.lines, work)
        self.shipping = Shipping(db, work, staging, self.functions, first)
        self.returns = Returns(db, run, staging.directory, first, opening.first_loan, self.note)
        self.recorder = Recorder(db, run, self.shipping.lent, self.functions, opening.first_loan)
        self.admin, self._reception = Admin(self), Reception(self)
        self._bell, self._ring = os.pipe()
        later(os.close, self._bell)
        later(os.close, self._ring)
        self.gateway = gateway = Gateway(run, settings.listen, settings.advertise)
        later(gateway.close)
        room = host.raise_descriptor_limit(
            4 * _SPARE_DESCRIPTORS + (backend.workers if backend else 0)
        )
        gateway.admits = lambda: len(self.scheduler.pool.workers) < room - _SPARE_DESCRIPTORS
        prepares = bool(
            backend and (backend.setup or backend.setup_inputs or backend.worker_python)
        )
        ticket = gateway.publish(settings.worker_timeout, prepares)
        if backend:
            work.largest, work.walltime = backend.largest, backend.walltime
            self.shipping.setup_files = staging.entries(
                p for p in backend.setup_inputs if "://" not in p
            )
            size = sum(entry.size for entry in self.shipping.setup_files)
            self.supply = Supply(
                backend, self.scheduler, run, lambda: size_pilots(backend, intake, size), self.post
            )
            self.supply.fleet.most = min(backend.workers, max(1, room - _SPARE_DESCRIPTORS))
            later(self._close_supply, self.supply)
            self.supply.start(gateway, ticket)
            gateway.publish(settings.worker_timeout, prepares)

    # For other threads.

    def wake(self) -> None:
        if not self._woken and not self.closed:
            self._woken = True
            os.write(self._ring, b"\0")

    def post(self, job: Callable[[], object]) -> None:
        self._inbox.append(job)
        self.wake()

    def add(self, lines: Iterable[Line], added: bool = False, awaited: bool = False) -> Batch:
        """With the lock held. The caller may set sinks before the next step."""
        self.recorder.record(self.scheduler.work.take_actions())  # `after` is judged from the store
        try:
            batch = self.intake.add(lines, added, awaited)
        except sqlite3.Error as error:
            self.error = explain(error, self.run.state)
            self.wake()
            raise self.error from None
        self.shipping.forget()
        self.opening.restore_loans(self.scheduler, self.intake, self.shipping)
        self.recorder.must_commit = True
        self.wake()
        return batch

    def kind_of(self, task: int) -> Any:
        if self.functions.owns(task):
            return self.functions.kind_of(task)
        (spec,) = self.db.one("SELECT spec FROM lines WHERE line = ?", task // STRIDE)
        return self.intake.kind_of(member(spec, None))

    def cancel(self, tasks: Iterable[int], kill: bool) -> None:
        """With the lock held, for tasks that have no result in the store."""
        self.functions.queue()
        kinds: dict[int, Any] = {}
        for task in (tasks := list(tasks)):
            if task // STRIDE not in kinds:
                kinds[task // STRIDE] = self.kind_of(task)
        self.scheduler.cancel(((task, kinds[task // STRIDE]) for task in tasks), kill)
        self.recorder.record(self.scheduler.work.take_actions())
        self.wake()

    def has_lent(self, task: int) -> bool:
        return task in self.scheduler.work.loans

    def is_waiting(self, task: int) -> bool:
        """With the lock held: whether it has neither ended nor been lent."""
        self.settle()
        judged = any(task in worker.doubts for worker in self.scheduler.judge.doubted)
        return not (judged or self.has_lent(task) or self._has_ended(task))

    def awaited_tasks(self) -> list[int]:
        """With the lock held: all that callers in Python still wait for."""
        self.settle()
        lines = self.db.among(
            "SELECT line, count FROM lines WHERE line IN", list(self.recorder.sinks)
        )
        spans = (tasks_of(line, count) for line, count in lines)
        return [
            *self.functions.calls,
            *(t for span in spans for t in span if not self._has_ended(t)),
        ]

    def _has_ended(self, task: int) -> bool:
        return bool(self.db.one("SELECT 1 FROM results WHERE task = ?", task))

    def settle(self) -> None:
        """With the lock held: bring the store up to the core, before asking it."""
        self.functions.queue()
        self.scheduler.work.advance()
        self.recorder.record(self.scheduler.work.take_actions())
        self.recorder.write_stages()

    def note(self, topic: str, text: str) -> None:
        self.topics[topic] += 1
        if self.topics[topic] == 1 or not topic:
            self.settings.note(text)

    def discard(self) -> None:
        """Close a server whose loop never ran, keeping nothing."""
        self.closed = True
        if self.supply:
            self.supply.leave_pilots()
        self.resources.close()

    # The loop.

    def _serve(self) -> None:
        poller = select.poll()
        for descriptor in (self._bell, *self.gateway.descriptors):
            poller.register(descriptor, select.POLLIN)
        try:
            while True:
                with self.lock:
                    nap = self._step()
                    deliveries, self.recorder.deliveries = self.recorder.deliveries, []
                for deliver in deliveries:
                    deliver()
                if nap is None:
                    break
                if any(descriptor == self._bell for descriptor, _ in poller.poll(ceil(nap * 1000))):
                    os.read(self._bell, 64)
                    self._woken = False
        except sqlite3.Error as error:
            self.error = explain(error, self.run.state)
        except OSError as error:
            where = error.filename or self.run.path
            self.error = RunError(f"cannot write {where}: {error.strerror}. Free some space there")
        except BaseException as error:
            self.error = error
        finally:
            self._close()

    def _step(self) -> float | None:
        """Returns how long the loop may sleep, or None when it is done."""
        scheduler, gateway, recorder = self.scheduler, self.gateway, self.recorder
        scheduler.tick(now := time.monotonic())
        if self.run.lease.lost:
            raise RunError(
                f"another master took over {self.run.shown} while this one was suspended"
            )
        if self.error and not scheduler.stopping and not self.db.in_transaction:
            raise self.error
        while self._inbox:
            self._inbox.popleft()()
        gateway.authenticate()
        requests = []
        for peer, is_admin, data in gateway.receive(FRAMES_A_STEP):
            if is_admin:
                requests.append((peer, data))
            elif frame := decode(data):
                self._frames.append((peer, frame))
            else:
                self.note("garbage", "Ignored a message that no worker of this version would send.")
        if self.functions.calls:
            self.opening.restore_loans(scheduler, self.intake, self.shipping)
        # An earlier master's pilots wait for the first tasks, which may be the ones that they hold.
        while self._frames and (not self.opening.has_loans or self.closing or self.interrupted):
            self._reception.read(*self._frames.popleft())
        self.functions.queue()
        self._carry_out(now)
        for peer, data in requests:
            gateway.send(peer, self.admin.answer(data))
        if not scheduler.stopping and (self.interrupted or self.error or self._is_finished()):
            self._stop(now)
            return 0
        if scheduler.stopping and (not scheduler.pool.workers or now > self._give_up_at):
            self.db.execute("DELETE FROM loans")
            recorder.commit(now, self.admin.totals, force=True)
            return None
        if gateway.pending:
            return 0
        return max(0, min(scheduler.tick_seconds, self.supply.due - now if self.supply else inf))

    def _is_finished(self) -> bool:
        return self.closing and not self.scheduler.work.pending and not self.functions.calls

    def _stop(self, now: float) -> None:
        self._give_up_at = now + LEAVING_SECONDS
        self.scheduler.stop()
        for worker in self.scheduler.pool.workers.values():
            self.scheduler.probe(worker)

    def _carry_out(self, now: float) -> None:
        scheduler, recorder, supply = self.scheduler, self.recorder, self.supply
        actions = scheduler.decide()
        for worker in actions.joined:
            recorder.joined(
                worker,
                worker.pilot.startswith(LOCAL),
                supply.submitted_at.get(worker.pilot) if supply else None,
            )
            if supply:
                supply.fleet.joined(worker.pilot)
        recorder.record(actions)
        for worker, bundle in actions.lent.items():
            lend, stored = self.shipping.lend(
                worker, bundle, blind=not worker.pilot.startswith(LOCAL)
            )
            recorder.lent(worker, lend.loan, sum(len(lot.tasks) for lot in lend.lots), stored)
            scheduler.pool.send(worker, lend)
        recorder.commit(now, self.admin.totals)
        for peer, frame in scheduler.frames():
            self.gateway.send(peer, pack_frame(frame))
        for worker, _ in actions.left:
            self.returns.forget(worker.name)
            if supply and worker.vanished:
                supply.cancel(worker.pilot)
        if supply and not scheduler.stopping:
            try:
                supply.update(now)
            except RunError as error:
                self.error = self.error or error
        for text in actions.notes:
            self.note("", text)
        while supply and supply.notes:
            self.note("", supply.notes.pop(0))

    def _close_supply(self, supply: Supply) -> None:
        supply.close()
        for text in supply.notes:
            self.note("", text)

    def _close(self) -> None:
        with self.lock:
            with suppress(sqlite3.Error, InputError):
                self.db.rollback()
                self.admin.keep_summary()
            self.closed = True
            self.returns.forget_all()
        try:
            self.resources.close()
        finally:
            try:
                for job in self.on_close:
                    job()
            finally:
                self.finished.set()
