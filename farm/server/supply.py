"""Carries out the fleet's decisions through a backend, in a thread, so that no batch command can
stall dispatch."""

import os
import shutil
import textwrap
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from ..core.pilots import Fleet
from ..core.scheduler import Scheduler
from ..pilots.backend import ANY, Backend, Pilot, PilotRequest
from ..protocol import Room
from ..store.directory import RunDirectory
from ..task import RunError
from ..transport.zeromq import Gateway, bind_somewhere
from .intake import Intake

if TYPE_CHECKING:
    from ..pilots.bootstrap import Bootstrap

WORKER_MEMORY = 128 << 20  # a pilot's own needs, with a margin
WORKER_DISK, DISK_A_SLOT = 512 << 20, 256 << 20


def size_pilots(backend: Backend, intake: Intake, setup_bytes: int) -> dict[str, Any]:
    """What was asked for, or else what the tasks need and stage."""
    need, slots = intake.need, backend.slots or intake.need.cpus
    memory = need.memory and max(need.memory, intake.memory_a_core * slots) + WORKER_MEMORY
    staged = 2 * intake.staged_bytes + 5 * setup_bytes  # an environment unpacks to several times
    return {
        "slots": slots,
        "memory": backend.memory or memory or None,
        "disk": backend.disk or WORKER_DISK + slots * DISK_A_SLOT + staged,
        "gpus": need.gpus if backend.gpus is None else backend.gpus,
        "walltime": backend.walltime,
    }


class Supply:
    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler,
        run: RunDirectory,
        sizes: Callable[[], dict[str, Any]],
        post: Callable[[Callable[[], object]], None],
    ) -> None:
        self.backend, self._scheduler, self._run = backend, scheduler, run
        self._sizes, self._post = sizes, post
        self.fleet = Fleet(scheduler, backend.workers, backend.max_idle, backend.is_local)
        self.submitted_at: dict[str, float] = {}
        self.notes: list[str] = []
        self._directory = run / ("workers" if backend.is_local else "pilots")
        self._name = self._addresses = ""
        if backend.is_local and os.path.exists(run / "pilots"):
            self.notes.append(
                "An earlier master may have left pilots on a pool. Any that are still queued are "
                "removed when this run is next started with that --backend."
            )
        self._bootstrap: Bootstrap | None = None
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="farm-backend", daemon=True)
        self._doing, self._owner = "", True
        self._known = backend.is_local  # an earlier master's pilots have been looked for
        self._next_poll = self._next_submit = 0.0
        self._last_words: dict[str, str] = {}
        self._poll_failures = 0

    def start(self, gateway: Gateway, ticket: str) -> None:
        self._name, keys = f"farm-{gateway.keys['run']}", gateway.keys
        os.makedirs(self._directory, exist_ok=True)
        if not self.backend.is_local:
            from ..pilots.bootstrap import Bootstrap

            self._bootstrap = bootstrap = Bootstrap(
                self.backend, ticket, keys["token"], self._directory
            )
            if not self.backend.sends_runtime:
                ports = gateway.ports
                if ports and len(ports) == 1:
                    ports = range(ports.stop, ports.stop + 1)
                listen = partial(bootstrap.listen, gateway.host)
                port = keys["runtime_port"] = bind_somewhere(
                    listen, keys.get("runtime_port"), ports
                )
                # An advertised port may be forwarded; the second is taken to be forwarded alike.
                pairs = (address.rpartition(":") for address in gateway.addresses)
                bootstrap.servers = [f"{h}:{int(p) + port - gateway.port}" for h, _, p in pairs]
        reached = [*gateway.addresses, *(self._bootstrap.servers if self._bootstrap else ())]
        self._addresses = ", ".join(reached)
        self._thread.start()

    def update(self, now: float) -> None:
        fleet = self.fleet
        if fleet.hopeless:
            raise RunError(
                f"{fleet.failures} pilots in a row failed to start. {fleet.last_failure}"
            )
        if self._doing or self._scheduler.stopping:
            return
        if self._known and now >= self._next_submit and self._scheduler.work.pending:
            request = self._request()
            self._next_submit = now + 1
            if count := fleet.shortfall(Room(request.slots, request.memory or ANY, request.gpus)):
                return self._do(
                    "submit", partial(self.backend.submit, request, count), self._submitted
                )
        if now >= self._next_poll:
            self._do("poll", partial(self.backend.poll, self._request()), self._polled)

    @property
    def due(self) -> float:
        return float("inf") if self._doing or self._scheduler.stopping else self._next_poll

    def broke(self, pilot: str, words: str) -> None:
        """A worker has said why it cannot work."""
        self._last_words[pilot] = words
        self.fleet.connected.discard(pilot)

    def cancel(self, pilot: str) -> None:
        if self.fleet.drop(pilot):
            self._next_submit = 0.0
            self._jobs.put(partial(self.backend.cancel, self._request(), [pilot]))

    def leave_pilots(self) -> None:
        """An earlier master's pilots are not this one's to end, if it never began."""
        self._owner = False

    def close(self) -> None:
        """Leave no pilot behind. Called once the loop has ended."""
        if self._thread.is_alive():
            self._jobs.put(None)
            if self._doing == "poll":
                self.backend.interrupt()
            self._thread.join()
            try:
                if self._owner:
                    self.backend.close(self._request(), list(self.fleet.pilots))
                    shutil.rmtree(self._directory, ignore_errors=True)
            except OSError as error:
                self.notes.append(f"Some pilots may be left: {error}")
        if self._bootstrap:
            self._bootstrap.close()

    def _request(self) -> PilotRequest:
        sizes = self._sizes()

        def script() -> str:
            return self._bootstrap.script(sizes["slots"]) if self._bootstrap else ""

        def runtime() -> str:
            return self._bootstrap.archive if self._bootstrap else ""

        return PilotRequest(
            self._name, self._directory, self._run.ticket, **sizes, script=script, runtime=runtime
        )

    def _do(self, what: str, job: Callable[[], Any], then: Callable[[Any], None]) -> None:
        def run() -> None:
            try:
                answer = job()
            except Exception as error:  # a user's own backend may raise anything
                answer = error
            self._post(partial(then, answer))

        self._doing = what
        self._jobs.put(run)

    def _work(self) -> None:
        while job := self._jobs.get():
            with suppress(Exception):  # a pilot that could not be cancelled leaves by itself
                job()

    def _submitted(self, ids: Sequence[str] | Exception) -> None:
        self._doing = ""
        if isinstance(ids, Exception):
            self._known, self._next_poll = self.backend.is_local, 0.0  # some may have got through
            self._failed(f"The last submission was refused:\n{textwrap.indent(str(ids), '    ')}")
        else:
            self.fleet.submitted(ids)
            self.submitted_at.update(dict.fromkeys(ids, time.time()))

    def _polled(self, found: Mapping[str, Pilot] | Exception) -> None:
        self._doing, self._next_poll = "", self._scheduler.now + self.backend.poll_seconds
        if isinstance(found, Exception):
            self._poll_failures += 1
            if not self._known:
                self._failed(f"The batch system does not answer:\n    {found}")
            elif self._poll_failures == 3:
                self.notes.append(f"The batch system does not answer, and the run goes on: {found}")
            return
        self._known, self._poll_failures, before = True, 0, len(self.fleet.pilots)
        for id, pilot in self.fleet.polled(found):
            if pilot.state == "held":
                self._jobs.put(partial(self.backend.cancel, self._request(), [id]))
            self._failed(self._describe(id, pilot))
        if len(self.fleet.pilots) < before:
            self._next_submit = 0.0
        if not self.backend.is_local:
            self.fleet.dismiss_idle()

    def _failed(self, words: str) -> None:
        if not self.fleet.failures:
            self.notes.append(f"A pilot failed. {words}")
        self.fleet.failed(words)

    def _describe(self, id: str, pilot: Pilot) -> str:
        said = self._last_words.pop(id, "")
        with suppress(OSError), open(f"{self._directory}/{id}.err", errors="replace") as log:
            said = said or log.read()[-2000:]
        who = f"The last one ({id}{pilot.host and ', on '}{pilot.host})"
        words = "\n".join(filter(None, [pilot.reason, said.strip()]))
        if not words:
            return f"{who} ended without a word. Its node must reach {self._addresses}."
        verb = "was held" if pilot.state == "held" else "said"
        return f"{who} {verb}:\n{textwrap.indent(words, '    ')}"
