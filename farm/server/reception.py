"""Handles the part of workers' messages that needs I/O, and passes the rest to the core."""

import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from .. import host
from ..core.pilots import LOCAL
from ..core.records import Worker
from ..protocol import VALUE, Bye, Fetch, Frame, Hello, Outcome, Put, Report, Site, pack_frame
from ..task import RunError
from .returns import Parcel
from .shipping import Lent

if TYPE_CHECKING:
    from .loop import Server

_CALL = Lent(0, "", (), None)


class Reception:
    def __init__(self, server: "Server") -> None:
        self._server = server
        self._proof = "", ""

    def read(self, peer: bytes, frame: Frame) -> None:
        server, scheduler = self._server, self._server.scheduler
        worker = scheduler.admit(peer, frame)
        for message in frame.messages if worker else ():
            assert worker
            if worker.peer is None:
                return
            if isinstance(message, Report):
                if message.outcomes:
                    message = message._replace(outcomes=self._vet(worker, message.outcomes))
            elif isinstance(message, Put):
                if (loan := worker.held.get(message.task)) and loan.number == message.loan:
                    server.returns.receive(worker.name, *message)
                continue
            elif isinstance(message, Fetch):
                try:  # at once, so that reading, sending and storing overlap
                    answer = worker.link.stamp([server.shipping.serve(worker, message)])
                    server.gateway.send(peer, pack_frame(answer))
                except RunError as error:
                    server.error = server.error or error
                continue
            elif isinstance(message, Hello):
                server.returns.forget(worker.name)
                scheduler.pool.send(worker, self._site(message))
            elif isinstance(message, Bye) and message.broken and server.supply and worker.pilot:
                server.supply.broke(worker.pilot, message.reason)
            scheduler.handle(worker, message)

    def _vet(self, worker: Worker, outcomes: Iterable[Outcome]) -> list[Outcome]:
        """Those that count, with their files put in place."""
        server = self._server
        vetted, held, all_lent = [], worker.held, server.shipping.lent
        uploads, unchanged = server.returns.begin_report(worker.name), None
        for outcome in outcomes:
            loan = held.get(outcome.task)
            valid = loan is not None and loan.number == outcome.loan
            parcel = (
                server.returns.take(worker.name, outcome, valid)
                if uploads or outcome.pieces
                else None
            )
            if not valid:
                continue
            lent = all_lent.get(outcome.task, _CALL)
            if lent.files and not outcome.sandboxed and lent.files is not unchanged:
                if server.opening.staging.has_same_programs(lent.files):
                    unchanged = lent.files
                else:  # nobody knows which version ran, so the result must not be reused
                    lent = all_lent[outcome.task] = lent._replace(print=0)
            if parcel or lent.task or (lent is not _CALL and outcome.failure):
                parcel, value = parcel or Parcel(), outcome.value
                if lent is _CALL:
                    value = parcel.read((VALUE, "")) or value
                    outcome = outcome._replace(value=None)
                outcome, server.recorder.kept[outcome[:2]] = server.returns.unpack(
                    outcome, parcel, lent
                )
                outcome = outcome._replace(value=value)
            vetted.append(outcome)
        return vetted

    def _site(self, hello: Hello) -> Site:
        server = self._server
        directory, backend = server.opening.staging.directory, server.backend
        if not self._proof[0] and not hello.pilot.startswith(LOCAL):
            self._proof = self._leave_proof(directory)
        path = [os.path.join(directory, p) for p in sys.path if not host.is_pythons_own(p)]
        return Site(
            directory,
            self._proof,
            time.time(),
            sys.version_info[:2],
            path,
            backend.worker_python if backend else "",
            backend.setup if backend else "",
            server.shipping.setup_files,
            [source for source in backend.setup_inputs if "://" in source] if backend else (),
            hello.group == "local",
        )

    def _leave_proof(self, directory: str) -> tuple[str, str]:
        """A file by which a worker can tell the submit directory from another of that name."""
        server = self._server
        name = server.gateway.keys["run"]
        inside = server.run.path.startswith(os.path.join(directory, ""))
        path = server.run / "proof" if inside else os.path.join(directory, f".farm-{name}")
        with suppress(OSError), open(path, "w") as file:
            file.write(name)
            server.resources.callback(_remove, path)
        return path, name


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
