"""One step of the master: events go to the core, its actions are committed, and then sent.

A step never waits, and it has no thread or clock of its own. So `service.py` runs it for real, and
the simulated pool runs this very code.
"""

import threading
from collections import deque
from collections.abc import Hashable, Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple, cast

from ..core.actions import Actions, Bundle, Greeting
from ..core.events import FrameReceived, StopAsked, TimePassed
from ..core.records import Kind
from ..core.scheduler import Scheduler
from ..files.contents import Contents
from ..files.placing import Placer
from ..files.uploads import Uploads
from ..loading.loader import Loader
from ..protocol import Frame, Lend
from ..requests import pack_answer, unpack_request
from ..store.directory import RunDirectory
from ..store.store import Store
from ..task import RunError
from ..transport.interface import Peer, Transport
from .adding import Adding
from .background import Background
from .calls import Calls
from .descriptions import Descriptions
from .dispatch import Dispatch
from .file_jobs import FileJobs
from .groups import Groups
from .live import LiveRun, Totals
from .mailbox import Mailbox
from .notes import Notes
from .recorder import Recorder
from .subscriptions import Subscriptions

FRAMES_A_STEP = 500
LEAVING_SECONDS = 25.0  # for workers to end their tasks and report, when the run stops


class Options(NamedTuple):
    directory: str  # the submit directory
    run_name: str
    bundle_seconds: float
    worker_timeout: float
    fresh: bool = False
    from_file: bool = False  # nothing changes until the first batch has proved good
    may_be_blind: bool = True  # some worker may not see the submit directory


class Loop:
    """Other threads use `mailbox`, `adding.load` and `groups.open`, and nothing else of it."""

    def __init__(
        self,
        store: Store,
        run: RunDirectory,
        transports: Sequence[Transport],
        background: Background,
        mailbox: Mailbox,
        notes: Notes,
        options: Options,
        now: float,
    ) -> None:
        self._store, self._transports, self._notes = store, transports, notes
        self.mailbox = mailbox
        self.stopped = threading.Event()  # tells work outside the loop to give up
        self.scheduler = scheduler = Scheduler(
            options.bundle_seconds, options.worker_timeout, store.first_loan
        )
        scheduler.handle(TimePassed(now))
        totals, directory = Totals(), options.directory
        self.contents = contents = Contents(store.files, run.path, self.stopped)
        loader = Loader(
            store,
            contents,
            directory,
            self.stopped,
            fresh=options.fresh,
            may_be_blind=options.may_be_blind,
        )
        self._kinds, calls = loader.kinds, Calls(store.lines, loader.kinds)
        self.groups = Groups(run, options.run_name, directory, background, mailbox, notes.say)
        self.subscriptions = subscriptions = Subscriptions(store.lines, background)
        self._descriptions = Descriptions(store, calls, loader.inherited, scheduler.work.failures)
        self._recorder = Recorder(store, self._descriptions, calls, subscriptions, totals)
        self._file_jobs = FileJobs(
            background,
            mailbox,
            self._descriptions,
            contents=contents,
            uploads=Uploads(run),
            placer=Placer(store, run, contents, directory, notes.say_once),
            late_inputs=loader.late_inputs,
            setup_files=self.groups.setup_files,
            placed=self._recorder.placed,
            totals=totals,
        )
        self.adding = Adding(
            store,
            loader,
            scheduler,
            mailbox,
            subscriptions=subscriptions,
            descriptions=self._descriptions,
            incoming=run.incoming,
            stopped=self.stopped,
            check=self.groups.take_options,
            from_file=options.from_file,
        )
        self.live = LiveRun(scheduler, totals, self._kind_of, lambda: self.adding.is_busy)
        self.dispatch = Dispatch(
            store,
            scheduler,
            mailbox,
            background,
            adding=self.adding,
            calls=calls,
            kinds=loader.kinds,
            subscriptions=subscriptions,
            live=self.live,
        )
        self._frames: deque[FrameReceived] = deque()
        self._give_up_at = inf

    def step(self, now: float) -> float | None:
        """Returns when the next is due, unless something happens first; or None after the last."""
        scheduler, mailbox = self.scheduler, self.mailbox
        if mailbox.is_fatal and mailbox.error:
            raise mailbox.error
        with self._store.lock:
            scheduler.handle(TimePassed(now))
            self._take_events()
            actions = scheduler.decide()
            self._record(actions)
            frames = [(peer, self._complete(frame)) for peer, frame in actions.frames]
            self._commit(now)
            self._send(frames)
            self._start_slow_work(actions)
            self.dispatch.answer()
            due = self._next_step(now)
        self.subscriptions.committed()  # last, as their threads then need not wait for the GIL
        return due

    # In.

    def _take_events(self) -> None:
        handle, events = self.scheduler.handle, self.mailbox.events
        are_open = self.groups.are_open  # they come before any worker, and any task
        while self.groups.opened:
            handle(self.groups.opened.popleft())
        if are_open and self.adding.is_joining:
            self._join_batch()
        for _ in range(len(events)):
            handle(events.popleft())
        for transport in self._transports:
            for address, message in transport.receive(FRAMES_A_STEP):
                self._received(Peer(transport, address), message)
        self.dispatch.take_requests()
        while self._frames and are_open and not self._awaits_tasks():
            handle(self._frames.popleft())

    def _join_batch(self) -> None:
        self._file_jobs.forget_inputs()
        if answer := self.adding.join_some():
            self._recorder.must_commit = True
            self.dispatch.answer_later(answer)

    def _received(self, peer: Peer, message: Frame | bytes | None) -> None:
        if isinstance(message, Frame):
            self._frames.append(FrameReceived(peer, message))
        elif message is None:
            text = "Ignored a message that no worker of this version would send."
            self._notes.say_once("garbage", text)
        else:
            answer = partial(_answer_remotely, peer)
            try:
                self.mailbox.requests.append((unpack_request(message), answer))
            except Exception as error:
                answer(None, error)

    def _awaits_tasks(self) -> bool:
        """An earlier master's pilots wait for the first tasks, which they may be holding."""
        expected = self.adding.awaits_file or self._store.attempts.had_loans
        return expected and not self.adding.has_tasks and not self.scheduler.stopping

    # Out.

    def _record(self, actions: Actions) -> None:
        for worker in actions.joined:
            groups = self.groups
            self._recorder.joined(worker, groups.is_local(worker), groups.submitted_at(worker))
        self._recorder.record(actions)

    def _complete(self, frame: Frame) -> Frame:
        """Fill in what the core does not know."""
        messages: list[Any] = []
        for message in frame.messages:
            if isinstance(message, Bundle):
                message = self._lend(message)
            elif isinstance(message, Greeting):
                message = self.groups.site(message.worker)
            messages.append(message)
        return Frame(frame.session, frame.number, messages)

    def _lend(self, bundle: Bundle) -> Lend:
        worker, lots = bundle.worker, []
        blind = not self.groups.is_local(worker)
        for terms, tasks in bundle.lots:
            kind = worker.held[tasks[0]].kind
            lots += self._descriptions.lots(bundle.number, kind, terms, tasks, blind)
        self._recorder.lent(bundle)
        return Lend(bundle.number, worker.low, lots)

    def _commit(self, now: float) -> None:
        if self.adding.awaits_file:  # so that a bad file leaves the run as it was
            return
        queries = self.dispatch.queries
        self._recorder.commit(now, self.live.totals, force=any(q.is_long for q, _ in queries))
        if queries:
            self._recorder.flush()

    def _send(self, frames: Sequence[tuple[Hashable, Frame]]) -> None:
        for peer, frame in frames:
            transport, address = cast(Peer, peer)
            transport.send(address, frame)

    def _start_slow_work(self, actions: Actions) -> None:
        self._file_jobs.start(actions)
        self.groups.carry_out(actions.pilots)
        for text in actions.notes:
            self._notes.say(text)
        if actions.trouble:
            self.mailbox.stop_with(RunError(actions.trouble))

    # Ending.

    def _next_step(self, now: float) -> float | None:
        scheduler = self.scheduler
        if not scheduler.stopping and self._should_stop():
            self._give_up_at = now + LEAVING_SECONDS
            scheduler.handle(StopAsked())
            return now
        has_left = not scheduler.pool.workers or now > self._give_up_at
        if scheduler.stopping and has_left and not scheduler.placing:
            if not self.adding.awaits_file:
                self._store.attempts.drop_all_loans()
                self._recorder.commit(now, self.live.totals, force=True)
            return None
        if self.adding.is_joining or any(transport.pending for transport in self._transports):
            return now
        return scheduler.due

    def _should_stop(self) -> bool:
        stop = self.dispatch.stop
        if self.mailbox.error or (stop and not stop.when_done):
            return True
        is_adding = self.adding.is_busy or self.dispatch.files_to_add
        return bool(stop) and not self.scheduler.work.pending and not is_adding

    def _kind_of(self, task: int) -> Kind:
        (line,) = self._store.lines.of([task])
        return self._kinds.by_number[line.kind]


def _answer_remotely(peer: Peer, value: Any, error: BaseException | None) -> None:
    try:
        data = pack_answer(value, error)
    except Exception as unpackable:
        data = pack_answer(None, unpackable)
    peer.transport.send(peer.address, data)
