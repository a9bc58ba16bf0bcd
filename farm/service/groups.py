"""The run's groups of pilots: their launchers, and what their workers are told."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from .. import host
from ..core.actions import Poll, Remove, Submit
from ..core.events import GroupOpened
from ..core.records import Worker
from ..loading.batch import Batch
from ..pilots.backend import Backend
from ..pilots.launcher import Launcher
from ..protocol import Entry, Site
from ..store.directory import RunDirectory
from ..threads import taking_signals
from .background import Background, lane_of
from .mailbox import Mailbox


class Groups:
    def __init__(
        self,
        run: RunDirectory,
        run_name: str,
        directory: str,
        background: Background,
        mailbox: Mailbox,
        note: Callable[[str], object],
    ) -> None:
        self._run, self._run_name, self._directory = run, run_name, directory
        self._background, self._mailbox, self._note = background, mailbox, note
        self.launchers: dict[str, Launcher] = {}
        self.opened: deque[GroupOpened] = deque()  # for the core
        self.are_open = False
        self._proof = ""

    def open(self, launchers: Iterable[Launcher], most_workers: int) -> None:
        """From any thread, once."""
        self.launchers = {launcher.backend.name: launcher for launcher in launchers}
        self.opened.extend(launcher.opened(most_workers) for launcher in self.launchers.values())
        self.are_open = True
        self._mailbox.wake()

    def take_options(self, batch: Batch) -> None:
        backends = [launcher.backend for launcher in self.launchers.values()]
        pass_on_options(batch, backends, self._note)

    def carry_out(self, orders: Sequence[Submit | Poll | Remove]) -> None:
        for order in orders:
            self._background.run(lane_of(order.group), partial(self._carry_out, order))

    def is_local(self, worker: Worker) -> bool:
        launcher = self.launchers.get(worker.group)
        return launcher is not None and launcher.backend.is_local

    def submitted_at(self, worker: Worker) -> float | None:
        launcher = self.launchers.get(worker.group)
        return launcher.submitted_at.get(worker.pilot) if launcher else None

    def setup_files(self, worker: Worker) -> Sequence[Entry]:
        launcher = self._set_up_as(worker)
        return launcher.setup_files if launcher else ()

    def site(self, worker: Worker) -> Site:
        launcher, is_local = self._set_up_as(worker), self.is_local(worker)
        backend = launcher.backend if launcher else None
        return Site(
            self._directory,
            ("", "") if is_local else (self._leave_proof(), self._run_name),
            time.time(),
            sys.version_info[:2],
            [os.path.join(self._directory, p) for p in sys.path if not host.is_pythons_own(p)],
            backend.worker_python if backend else "",
            backend.setup if backend else "",
            self.setup_files(worker),
            [source for source in backend.setup_inputs if "://" in source] if backend else (),
            is_local,
        )

    def remove_proof(self) -> None:
        with suppress(OSError):
            os.unlink(self._proof)

    def _carry_out(self, order: Submit | Poll | Remove) -> None:
        with taking_signals():
            event = self.launchers[order.group].carry_out(order)
        if event:
            self._mailbox.post([event])

    def _set_up_as(self, worker: Worker) -> Launcher | None:
        """A worker that was started by hand is set up like the first group."""
        return self.launchers.get(worker.group) or next(iter(self.launchers.values()), None)

    def _leave_proof(self) -> str:
        """A file by which a worker can tell the submit directory from another of that name."""
        if not self._proof:
            self._proof = os.path.join(self._directory, f".farm-{self._run_name}")
            if self._run.path.startswith(os.path.join(self._directory, "")):
                self._proof = self._run / "proof"
            with suppress(OSError), open(self._proof, "w") as file:
                file.write(self._run_name)
        return self._proof


def pass_on_options(
    batch: Batch, backends: Sequence[Backend], note: Callable[[str], object]
) -> None:
    """What a task file asks of pilots. Raises `InputError` if a backend objects."""
    if batch.pilot_options and backends:
        taken = [backend.take_pilot_options(batch.pilot_options) for backend in backends]
        if not any(taken):
            note(f"Not used, since they are for HTCondor pilots: {', '.join(batch.pilot_options)}.")
