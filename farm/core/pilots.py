"""A group of pilots: how many to have, when to ask after them, and when to give up on them."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from math import ceil, inf

from ..protocol import Room
from .actions import Poll, Remove, Submit
from .events import GroupOpened, Pilot
from .lending import obstacle
from .pool import Pool
from .records import Stage, Worker
from .shapes import Demand
from .standing import Standing
from .work import Work

IDLE_SECONDS = 300.0  # long enough for the next set of tasks to find the pilot warm
OUTGROWN_SECONDS = 5.0
SUBMIT_SECONDS = 1.0  # between submissions
FAILURES_TO_STOP = 3
FAILURES_TO_STOP_AT_ONCE = 20  # without waiting for pilots that are still starting


class PilotGroup:
    """The pilots of one backend and one shape. It has one question out to its backend at a time."""

    def __init__(self, opened: GroupOpened, work: Work, pool: Pool, demand: Demand) -> None:
        self.name, self.sizes, self.is_local = opened.name, opened.sizes, opened.is_local
        self.addresses = opened.addresses
        self._options, self._work, self._pool = opened, work, pool
        self.shape = self.sizes.shape_for(demand)
        self.pilots: dict[str, Pilot] = {}  # queued or running
        self.starting: set[str] = set()  # running, and not connected
        self.failures = 0  # in a row
        self.last_failure = ""
        self.held, self.last_held = 0, ""
        self._connected: set[str] = set()
        self._removed: set[str] = set()  # though a poll may still show them
        self._last_words: dict[str, str] = {}
        self._is_asking = False
        self._knows_all = self.is_local  # an earlier master's pilots have been looked for
        self._next_poll = self._next_submit = self._pause_until = 0.0
        self._poll_failures = 0

    @property
    def due(self) -> float:
        return inf if self._is_asking else self._next_poll

    @property
    def hopeless(self) -> bool:
        return (
            self.failures >= FAILURES_TO_STOP
            and bool(self._work.pending)
            and not self._pool.usable
            and (not self.starting or self.failures >= FAILURES_TO_STOP_AT_ONCE)
        )

    def workers(self) -> list[Worker]:
        return [worker for worker in self._pool.workers.values() if worker.group == self.name]

    def decide(self, now: float) -> None:
        if self._is_asking:
            return
        order: Submit | Poll | None = None
        if self._knows_all and now >= self._next_submit and self._work.pending:
            self._next_submit = now + SUBMIT_SECONDS
            if count := self._shortfall(now):
                order = Submit(self.name, self.shape, count)
        if order is None and now >= self._next_poll:
            order = Poll(self.name, self.shape, list(self.pilots.keys() - self._connected))
        if order:
            self._is_asking = True
            self._work.actions.pilots.append(order)

    def joined(self, pilot: str) -> None:
        self._connected.add(pilot)
        self.starting.discard(pilot)
        self.failures, self._pause_until = 0, 0.0

    def broke(self, pilot: str, words: str) -> None:
        """A worker has said why it cannot work, so its pilot's end will count as a failure."""
        self._last_words[pilot] = words
        self._connected.discard(pilot)

    def remove(self, pilot: str) -> None:
        self._removed.add(pilot)
        self.starting.discard(pilot)
        if self.pilots.pop(pilot, None):
            self._next_submit = 0.0
            self._work.actions.pilots.append(Remove(self.name, self.shape, pilot))

    def submitted(self, ids: Iterable[str]) -> None:
        self._is_asking = False
        self.pilots.update(dict.fromkeys(ids, Pilot("running" if self.is_local else "queued")))
        self._find_starting()

    def submit_failed(self, said: str, now: float) -> None:
        self._is_asking = False
        self._knows_all, self._next_poll = self.is_local, 0.0  # some may have got through
        self._failed(f"The last submission was refused:\n{textwrap.indent(said, '    ')}", now)

    def poll_failed(self, said: str, now: float) -> None:
        self._is_asking, self._next_poll = False, now + self._options.poll_seconds
        self._poll_failures += 1
        if not self._knows_all:
            self._failed(f"The batch system does not answer:\n    {said}", now)
        elif self._poll_failures == 3:
            note = f"The batch system does not answer, and the run goes on: {said}"
            self._work.actions.notes.append(note)

    def polled(self, found: Mapping[str, Pilot], logs: Mapping[str, str], now: float) -> None:
        """Take the batch system's word."""
        self._is_asking, self._next_poll = False, now + self._options.poll_seconds
        self._knows_all, self._poll_failures = True, 0
        before = self.pilots
        self._removed &= found.keys()
        self.pilots = {
            id: pilot
            for id, pilot in found.items()
            if pilot.state in ("queued", "running") and id not in self._removed
        }
        for id in sorted((before.keys() | found.keys()) - self.pilots.keys() - self._removed):
            pilot = found.get(id) or Pilot("ended", host=before[id].host)
            if pilot.state == "held":
                self.held, self.last_held = self.held + 1, pilot.reason
                self._removed.add(id)
                self._work.actions.pilots.append(Remove(self.name, self.shape, id))
            if pilot.state == "held" or (id in before and id not in self._connected):
                said = self._last_words.pop(id, "") or logs.get(id, "")
                self._failed(self._describe(id, pilot, said), now)
        if len(self.pilots) < len(before):
            self._next_submit = 0.0
        self._find_starting()

    def spare_workers(self, now: float) -> Iterator[Worker]:
        """Those that have long been idle, or are too small for all that waits."""
        ready = self._work.ready
        for worker in () if self.is_local else self.workers():
            if worker.room.cpus and worker.is_empty and worker.standing is not Standing.LEAVING:
                idle = now - worker.busy_at
                outgrown = ready.size and idle > OUTGROWN_SECONDS and not self._fits_any(worker)
                if idle > IDLE_SECONDS or outgrown:
                    yield worker

    def _fits_any(self, worker: Worker) -> bool:
        return self._work.ready.best(lambda kind: obstacle(kind, worker) != "size") is not None

    def _shortfall(self, now: float) -> int:
        """How many more pilots to submit."""
        spare = self._options.most - len(self.pilots)
        if now < self._pause_until or spare <= 0:
            return 0
        if self.failures >= FAILURES_TO_STOP and not self._pool.usable:
            return 0
        if self.is_local:
            return spare
        useless = sum(worker.standing is Standing.BENCHED for worker in self.workers())
        queued = sum(pilot.state == "queued" for pilot in self.pilots.values())
        missing = self._pilots_wanted(self.shape.room) + useless - len(self.pilots)
        return max(0, min(missing, spare, self._options.most_queued - queued))

    def _pilots_wanted(self, room: Room) -> int:
        # What waits in a backlog counts too: a new worker would be given half of it.
        wanted = sum(worker.load for worker in self._pool.workers.values()) / room.cpus
        under_limit: dict[Stage, int] = {}  # how many more of each may run
        for kind, count in self._work.ready.counts():
            if not room.holds(kind.need):
                continue
            if (limit := kind.stage.limit) is not None:
                free = under_limit.setdefault(kind.stage, limit - kind.stage.lent)
                count = max(0, min(count, free))
                under_limit[kind.stage] -= count
            each = (have // need for have, need in zip(room, kind.need, strict=True) if need)
            wanted += count / min(each)
        return ceil(wanted - 1e-9)

    def _find_starting(self) -> None:
        running = {id for id, pilot in self.pilots.items() if pilot.state == "running"}
        self.starting = running - self._connected

    def _failed(self, words: str, now: float) -> None:
        if not self.failures:
            self._work.actions.notes.append(f"A pilot failed. {words}")
        self.failures += 1
        self.last_failure = words
        if self._pool.workers:  # the run goes on, so be gentle with the batch system
            self._pause_until = now + min(2.0 ** min(self.failures, 9), 300)

    def _describe(self, id: str, pilot: Pilot, said: str) -> str:
        who = f"The last one ({id}, on {pilot.host})" if pilot.host else f"The last one ({id})"
        words = "\n".join(filter(None, [pilot.reason, said.strip()]))
        if not words:
            return f"{who} ended without a word. Its node must reach {', '.join(self.addresses)}."
        verb = "was held" if pilot.state == "held" else "said"
        return f"{who} {verb}:\n{textwrap.indent(words, '    ')}"
