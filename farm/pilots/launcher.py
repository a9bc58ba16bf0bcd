"""Carries out the core's orders for one group of pilots, through its backend.

A batch command can take minutes, so `carry_out` and `close` are for a thread of the group's own.
"""

import os
import shutil
import time
from collections.abc import Callable, Sequence
from glob import glob
from typing import TYPE_CHECKING, NamedTuple

from ..core.actions import Poll, Remove, Submit
from ..core.events import (
    Event,
    GroupOpened,
    PilotsPolled,
    PilotsSubmitted,
    PollFailed,
    SubmitFailed,
)
from ..core.shapes import Shape
from ..protocol import Entry
from ..store.directory import RunDirectory
from .backend import Backend, PilotRequest

if TYPE_CHECKING:
    from .bootstrap import Bootstrap

_LOG_CHARACTERS = 2000


class Contact(NamedTuple):
    """How a pilot finds its master."""

    run_name: str
    ticket: str  # its text
    token: str
    addresses: Sequence[str]


class Launcher:
    def __init__(
        self, backend: Backend, run: RunDirectory, contact: Contact, setup_files: Sequence[Entry]
    ) -> None:
        self.backend, self.setup_files = backend, setup_files
        self._run, self._contact = run, contact
        self.submitted_at: dict[str, float] = {}
        self._directory = run / f"{'workers' if backend.is_local else 'pilots'}/{backend.name}"
        self._is_polling = False
        self.bootstrap: Bootstrap | None = None
        os.makedirs(self._directory, exist_ok=True)
        if not backend.is_local:
            from . import bootstrap

            self.bootstrap = bootstrap.Bootstrap(
                backend, contact.ticket, contact.token, self._directory
            )

    def opened(self, most_workers: int) -> GroupOpened:
        backend = self.backend
        return GroupOpened(
            backend.name,
            backend.sizes._replace(setup_bytes=sum(entry.size for entry in self.setup_files)),
            min(backend.workers, most_workers),
            backend.max_idle,
            backend.poll_seconds,
            backend.is_local,
            [*self._contact.addresses, *(self.bootstrap.servers if self.bootstrap else ())],
        )

    def carry_out(self, order: Submit | Poll | Remove) -> Event | None:
        """Returns what came of it. A user's own backend may raise anything."""
        request, name = self._request(order.shape), order.group
        try:
            if isinstance(order, Submit):
                ids = list(self.backend.submit(request, order.pilots))
                self.submitted_at.update(dict.fromkeys(ids, time.time()))
                return PilotsSubmitted(name, ids)
            if isinstance(order, Poll):
                return self._poll(request, order)
            self.backend.cancel(request, [order.pilot])
        except BaseException as error:
            if not isinstance(order, Remove):  # a pilot that is not removed leaves by itself
                failed = SubmitFailed if isinstance(order, Submit) else PollFailed
                return failed(name, str(error))
        return None

    def interrupt(self) -> None:
        """From any thread: the answer to a poll is no longer needed."""
        if self._is_polling:
            self.backend.interrupt()

    def close(self, shape: Shape, ids: Sequence[str], note: Callable[[str], object]) -> None:
        """Leave no pilot behind."""
        try:
            self.backend.close(self._request(shape), ids)
        except Exception as error:
            note(f"Some pilots may be left: {error}")
            return
        shutil.rmtree(self._directory, ignore_errors=True)
        if not _groups_in(parent := os.path.dirname(self._directory)):
            shutil.rmtree(parent, ignore_errors=True)

    def _poll(self, request: PilotRequest, order: Poll) -> PilotsPolled:
        self._is_polling = True
        try:
            found = dict(self.backend.poll(request))
        finally:
            self._is_polling = False
        alive = {id for id, pilot in found.items() if pilot.state in ("queued", "running")}
        held = [id for id, pilot in found.items() if pilot.state == "held"]
        logs = {id: self._log(id) for id in {*order.unconnected, *held} - alive}
        return PilotsPolled(order.group, found, logs)

    def _log(self, id: str) -> str:
        try:
            with open(f"{self._directory}/{id}.err", errors="replace") as log:
                return log.read()[-_LOG_CHARACTERS:]
        except OSError:
            return ""

    def _request(self, shape: Shape) -> PilotRequest:
        def script() -> str:
            return self.bootstrap.script(shape.slots) if self.bootstrap else ""

        def runtime() -> str:
            return self.bootstrap.archive if self.bootstrap else ""

        name = f"farm-{self._contact.run_name}"
        return PilotRequest(name, self._directory, self._run.ticket, *shape, script, runtime)


def others_left_pilots(run: RunDirectory, backends: Sequence[Backend]) -> bool:
    """Whether an earlier master used a pool that none of these backends will clear."""
    return bool(_groups_in(run / "pilots") - {backend.name for backend in backends})


def _groups_in(directory: str) -> set[str]:
    return {name.removesuffix("/") for name in glob("*/", root_dir=directory)}
