"""A master at work: opens the run directory, runs the loop in a thread, and closes everything."""

import errno
import os
import select
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from math import ceil
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from .. import host
from ..core.events import PilotsSubmitted
from ..files.inputs import InputFinder
from ..pilots.backend import Backend
from ..pilots.launcher import Contact, Launcher, others_left_pilots
from ..requests import Add, AddCalls, AddFunction, Request, RunEnded, Stop
from ..store.directory import RunDirectory
from ..store.rows import Causes
from ..store.store import Store
from ..task import RunError
from ..threads import WAKE_SECONDS, start_thread, taking_signals
from ..transport.addresses import bind_somewhere
from ..transport.keys import keys_for, write_keys, write_ticket
from ..transport.zeromq import ZeroMQ
from . import background
from .loop import Loop, Options
from .mailbox import Bell, Mailbox
from .notes import Notes

T = TypeVar("T")
_SPARE_DESCRIPTORS = 40
# With this many workers, reports are gathered for a moment, so that several share a commit.
_CROWD, _GATHER_SECONDS = 1000, 0.01
_FULL = errno.ENOSPC, errno.EDQUOT


class Settings(NamedTuple):
    bundle_seconds: float
    worker_timeout: float
    listen: str | None = None  # by default loopback, unless a backend needs more
    advertise: str | None = None
    fresh: bool = False
    from_file: bool = False  # nothing changes until the first `Add` has proved good
    is_temporary: bool = False  # the run directory is removed at the end


class Summary(NamedTuple):
    """How the run stood when its master ended."""

    error: BaseException | None  # why it could not go on
    status: dict[str, Any]  # empty if the store could not be read
    progress: dict[str, Any]
    failures: Causes
    topics: dict[str, int]  # how often each note that is shown once came up


class Service:
    """`ask` and `tell` are the one way in, for any thread."""

    def __init__(
        self,
        run: RunDirectory,
        backends: Sequence[Backend],
        settings: Settings,
        note: Callable[[str], object],
        closed: Callable[[], object] = lambda: None,
    ) -> None:
        """`note` shows the user a message. `closed` is called last of all, in the loop's thread."""
        self.run, self._settings, self._closed = run, settings, closed
        self.summary: Summary | None = None  # once it takes no more requests
        self._pid, self._is_new = os.getpid(), False
        self._askers: set[SimpleQueue[tuple[Any, BaseException | None]]] = set()
        self._launchers: list[Launcher] = []
        self._resources = ExitStack()
        self._bell = Bell()
        self._resources.callback(self._bell.close)
        self._mailbox = Mailbox(self._bell.ring)
        self._threads = background.Threads(self._mailbox.abort_with, [b.name for b in backends])
        self._notes = Notes(note, self._threads)
        try:
            self._open(backends)
        except BaseException:
            self._resources.close()
            self._remove_if_unwanted(has_begun=False)
            self._threads.close_all()
            closed()
            raise
        self._thread = start_thread("master", self._serve, self._mailbox.abort_with)
        try:
            self._open_groups(backends)
        except BaseException:
            self.tell(Stop())
            self.wait()
            raise

    @property
    def error(self) -> BaseException | None:
        """Why the run cannot go on."""
        return self._mailbox.error and _explain(self._mailbox.error, self.run)

    @property
    def is_ending(self) -> bool:
        return self.summary is not None or self._loop.scheduler.stopping

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy, which has no loop."""
        return os.getpid() != self._pid

    def require_own_process(self) -> None:
        if self.is_inherited:
            raise RuntimeError(
                f"this Master belongs to process {self._pid}, and cannot be used in a forked "
                "child. Make a new one here, or use it from the parent"
            )

    def ask(self, request: Request[T]) -> T:
        """Waits for the answer. Raises `RunEnded` if the master ends first."""
        self.require_own_process()
        box: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._askers.add(box)
        try:
            self._send(request, lambda value, error: box.put((value, error)))
            value, error = _take(box)
        finally:
            self._askers.discard(box)
        if error:
            raise error
        answer: T = value
        return answer

    def tell(self, request: Request[None] | Request[int]) -> None:
        """Waits for no answer. A signal's handler or a finalizer may tell it to stop or cancel."""
        self.require_own_process()
        if not isinstance(request, AddCalls):
            return self._mailbox.ask(request, None)
        with self._store.lock:  # lets a step finish, which many calls would starve of the GIL
            self._mailbox.ask(request, None)
        if self.summary:
            request.subscriber.abandon(self.summary.error)

    def wait(self, seconds: float | None = None) -> bool:
        """Until all is closed. Returns whether it is."""
        self.require_own_process()
        if self._store.is_held_here:  # a signal's handler is asking, and the loop waits for it
            return False
        while seconds is None and self._thread.is_alive():
            self._thread.join(WAKE_SECONDS)
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _send(self, request: Request[Any], answer: Callable[..., object]) -> None:
        if self.summary:
            raise RunEnded
        if not isinstance(request, Add | AddFunction):
            return self._mailbox.ask(request, answer)
        try:
            self._loop.adding.load(request, answer)
        except RunError:
            if self._loop.stopped.is_set():
                raise RunEnded from None
            raise

    # Opening.

    def _open(self, backends: Sequence[Backend]) -> None:
        run, settings, later = self.run, self._settings, self._resources.callback
        are_local = bool(backends) and all(backend.is_local for backend in backends)
        existed, db = run.exists, run.open()
        self._is_new = not existed
        later(run.lease.release)
        later(db.close)
        self._store = store = Store(db)
        self._keys = keys = keys_for(run)
        listen = settings.listen or ("127.0.0.1" if are_local or not backends else "*")
        self._socket = socket = ZeroMQ(keys, listen, settings.advertise)
        self._transports = [socket]
        later(socket.close)
        options = Options(
            os.getcwd(),
            keys.run,
            settings.bundle_seconds,
            settings.worker_timeout,
            settings.fresh,
            settings.from_file,
            may_be_blind=not (are_local and socket.is_loopback),
        )
        self._directory = options.directory
        self._loop = loop = Loop(
            store,
            run,
            self._transports,
            self._threads,
            self._mailbox,
            self._notes,
            options,
            time.monotonic(),
        )
        later(loop.groups.remove_proof)
        wanted = 4 * _SPARE_DESCRIPTORS + sum(backend.workers for backend in backends)
        self._most_workers = max(1, host.raise_descriptor_limit(wanted) - _SPARE_DESCRIPTORS)
        socket.admits = lambda: len(loop.scheduler.pool.workers) < self._most_workers
        has_setup = any(b.setup or b.setup_inputs or b.worker_python for b in backends)
        ticket = write_ticket(run, keys, socket.addresses, settings.worker_timeout, has_setup)
        self._contact = Contact(keys.run, ticket, keys.token, socket.addresses)
        write_keys(run, keys)

    def _open_groups(self, backends: Sequence[Backend]) -> None:
        """The loop already runs, since the inputs of a setup may take long to read."""
        if others_left_pilots(self.run, backends):
            self._notes.say(
                "An earlier master may have left pilots on a pool. Any that are still queued are "
                "removed when this run is next started with that --backend."
            )
        finder = InputFinder(self._loop.contents, self._directory)
        for backend in backends:
            setup_files = finder.entries(p for p in backend.setup_inputs if "://" not in p)
            self._launchers.append(Launcher(backend, self.run, self._contact, setup_files))
            if not backend.sends_runtime:
                self._serve_runtime(self._launchers[-1])
        self._loop.groups.open(self._launchers, self._most_workers)

    def _serve_runtime(self, launcher: Launcher) -> None:
        socket, keys = self._socket, self._keys
        if (bootstrap := launcher.bootstrap) is None:
            return
        ports = socket.ports
        if ports and len(ports) == 1:
            ports = range(ports.stop, ports.stop + 1)
        listen = partial(bootstrap.listen, socket.host, self._mailbox.abort_with)
        port = keys.runtime_port = bind_somewhere(listen, keys.runtime_port, ports)
        self._resources.callback(bootstrap.close)
        # An advertised port may be forwarded; the second is taken to be forwarded alike.
        pairs = (address.rpartition(":") for address in socket.addresses)
        bootstrap.servers = [f"{name}:{int(p) + port - socket.port}" for name, _, p in pairs]
        write_keys(self.run, keys)

    # The loop's thread.

    def _serve(self) -> None:
        poller = select.poll()
        poller.register(self._bell.descriptor, select.POLLIN)
        for transport in self._transports:
            for descriptor in transport.descriptors:
                poller.register(descriptor, select.POLLIN)
        try:
            while (due := self._step()) is not None:
                if len(self._loop.scheduler.pool.workers) >= _CROWD and due > time.monotonic():
                    time.sleep(_GATHER_SECONDS)
                milliseconds = ceil(max(0, due - time.monotonic()) * 1000)
                readable = dict(poller.poll(milliseconds))
                self._bell.silence(self._bell.descriptor in readable)
        except BaseException as error:
            self._mailbox.abort_with(error)
        self._close()

    def _step(self) -> float | None:
        lease = self.run.lease
        if lease.lost:
            raise RunError(
                f"another master took over {self.run.shown} while this one was suspended"
            )
        if lease.error:
            raise lease.error
        return self._loop.step(time.monotonic())

    def _close(self) -> None:
        """Each part is closed whatever became of those before it. The last listed comes first."""
        threads, has_begun = self._threads, not self._loop.adding.awaits_file
        with ExitStack() as steps:
            steps.callback(self._closed)
            steps.callback(threads.close_all)
            steps.callback(self._remove_if_unwanted, has_begun)
            steps.callback(self._abandon_subscribers)
            steps.callback(self._resources.close)
            for launcher in self._launchers:
                steps.callback(self._close_group, launcher, has_begun)
            steps.callback(shutil.rmtree, self.run.incoming, ignore_errors=True)
            steps.callback(self._sum_up)
            for lane in background.WORK_LANES:
                steps.callback(threads.close, lane, finish=False)
            self._loop.stopped.set()

    def _sum_up(self) -> None:
        status, failures = dict[str, Any](), Causes([], 0)
        try:
            with suppress(RunError):
                self._store.roll_back()
                status = self._store.queries.status({}, None)
                failures = self._store.queries.failures()
        finally:
            progress, topics = self._loop.live.progress(), dict(self._notes.topics)
            self.summary = Summary(self.error, status, progress, failures, topics)
            for box in list(self._askers):
                box.put((None, RunEnded()))

    def _close_group(self, launcher: Launcher, has_begun: bool) -> None:
        """An earlier master's pilots are not this one's to end, if it never began."""
        name = launcher.backend.name
        launcher.interrupt()
        self._threads.close(background.lane_of(name), finish=True)
        if has_begun and (group := self._loop.scheduler.groups.get(name)):
            ids = list(group.pilots)
            for event in self._mailbox.events:  # the loop ended before it heard of these
                if isinstance(event, PilotsSubmitted) and event.group == name:
                    ids += event.ids
            with taking_signals():
                launcher.close(group.shape, ids, self._notes.say)

    def _abandon_subscribers(self) -> None:
        loop = self._loop
        waiting = {*loop.subscriptions.waiting(), *loop.dispatch.unheard_subscribers()}
        loop.subscriptions.abandon(waiting, self.error)
        self._threads.close(background.DELIVERY, finish=True)

    def _remove_if_unwanted(self, has_begun: bool) -> None:
        if self._settings.is_temporary or (self._is_new and not has_begun):
            with suppress(OSError):
                self.run.remove()


def _take(box: "SimpleQueue[T]") -> T:
    while True:
        with suppress(Empty):
            return box.get(timeout=WAKE_SECONDS)


def _explain(error: BaseException, run: RunDirectory) -> BaseException:
    if not isinstance(error, OSError):
        return error
    advice = ". Free some space there" if error.errno in _FULL else ""
    return RunError(f"{error.filename or run.path}: {error.strerror or error}{advice}")
