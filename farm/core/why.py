"""Why tasks are not running, read from the very records and rules that decide it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..protocol import Room
from .lending import obstacle
from .pilots import PilotGroup
from .records import Gate, Kind, Stage
from .scheduler import Scheduler
from .standing import Standing

MOST_OF_A_KIND = 5


class Reason(NamedTuple):
    reason: str  # a word for programs
    many: int  # of tasks; of pilots or workers where the reason is about those
    text: str
    remedy: str


def explain(scheduler: Scheduler) -> list[Reason]:
    work, workers = scheduler.work, scheduler.pool.workers.values()
    ready: dict[tuple[Stage, Room], tuple[Kind, int]] = {}
    for kind, count in work.ready.counts():
        _, before = ready.get((kind.stage, kind.need), (kind, 0))
        ready[kind.stage, kind.need] = kind, before + count
    gated = ((gate, sum(map(len, gate.behind.values()))) for gate in work.gates.shut)
    staging = sum(worker.staging for worker in workers)
    absent = sum(len(worker.held) for worker in workers if worker.peer is None)
    backlog = sum(len(w.held.keys() - set(w.running)) for w in workers if w.peer is not None)
    doubted = sum(len(worker.doubts) for worker in scheduler.judge.doubted)
    reasons = [
        *_after(gated),
        _looking_up(sum(count for _, count in work.lookups.counts())),
        *(_ready(scheduler, kind, count) for kind, count in ready.values()),
        _staging(staging),
        _busy(max(0, backlog - staging)),
        _absent(absent, scheduler.timeout),
        _placing(len(work.judging) - doubted),
        _judging(doubted),
        *_supply(scheduler),
    ]
    return _merged(reasons)


def explain_one(scheduler: Scheduler, kind: Kind, task: int) -> list[Reason]:
    work = scheduler.work
    if kind.gate and kind.gate.waits:
        return _merged(_after([(kind.gate, 1)]))
    if task in work.judging:
        doubted = any(task in worker.doubts for worker in scheduler.judge.doubted)
        return [_judging(1) if doubted else _placing(1)]
    if work.lookups.has(kind, task):
        return [_looking_up(1)]
    if task not in work.loans:
        return _merged([_ready(scheduler, kind, 1), *_supply(scheduler)])
    worker = work.loans[task][0].worker
    if worker.peer is None:
        return [_absent(1, scheduler.timeout)]
    return [_staging(1) if worker.staging else _busy(1)]


def _after(gated: Iterable[tuple[Gate, int]]) -> Iterator[Reason]:
    ranked = sorted(gated, key=lambda pair: -pair[1])
    remedy = "They start when those end; `farm why --id` follows one."
    for gate, count in ranked[:MOST_OF_A_KIND]:
        groups = list({group.name: group for group in gate.groups if group.pending}.values())
        names = ", ".join(f'"{g.name}" ({g.pending:,} to go)' for g in groups[:3])
        more = f" and {len(groups) - 3:,} more" if len(groups) > 3 else ""
        yield Reason("after", count, f"waiting on {names}{more}", remedy)
    rest = sum(count for _, count in ranked[MOST_OF_A_KIND:])
    yield Reason("after", rest, "waiting on other tasks", remedy)


def _ready(scheduler: Scheduler, kind: Kind, count: int) -> Reason:
    obstacles = {obstacle(kind, worker) for worker in scheduler.pool.usable}
    if not obstacles:
        remedy = "See the pilots below." if scheduler.groups else "Start one with `farm worker`."
        return Reason("no_workers", count, "ready, but there is no worker", remedy)
    if "" in obstacles:
        return _busy(count)
    if "limit" in obstacles:
        name, limit = kind.stage.name, kind.stage.limit
        text = f'at the limit of {limit} for stage "{name}"'
        return Reason(
            "limit", count, text, f"Raise it: --limit {name}=N, or a line with `farm add`."
        )
    text = f"larger than any worker: they need {_room(kind.need)}"
    return Reason("too_large", count, text, "Ask for less, or add a worker that has that much.")


def _busy(count: int) -> Reason:
    return Reason(
        "busy", count, "ready, but all slots are busy", "More workers or slots would help."
    )


def _staging(count: int) -> Reason:
    remedy = "Each worker fetches a file once; smaller inputs would start sooner."
    return Reason("staging", count, "waiting for inputs in transit", remedy)


def _looking_up(count: int) -> Reason:
    remedy = "The master reads each new input once; smaller ones would start sooner."
    return Reason("hashing", count, "waiting for their inputs to be read", remedy)


def _placing(count: int) -> Reason:
    remedy = "They count as done once that is over."
    return Reason("placing", count, "ended, and their files are being put in place", remedy)


def _absent(count: int, timeout: float) -> Reason:
    text = "held by workers that have not rejoined since the master started"
    return Reason("absent", count, text, f"They go to others after {timeout:g} s of silence.")


def _judging(count: int) -> Reason:
    text = "failed on a worker that has had no success yet"
    return Reason("judging", count, text, "Other workers will show whose fault that is.")


def _supply(scheduler: Scheduler) -> Iterator[Reason]:
    workers = scheduler.pool.workers.values()
    benched = [worker.name for worker in workers if worker.standing is Standing.BENCHED]
    text = f"workers benched for failing what others complete: {', '.join(benched[:3])}"
    remedy = "`farm why --id` shows what failed there. Mend the host, or keep pilots off it."
    yield Reason("benched", len(benched), text, remedy)
    preparing = sum(worker.peer is not None and not worker.room.cpus for worker in workers)
    yield Reason("setup", preparing, "workers running --setup", "They take tasks once it ends.")
    for group in scheduler.groups.values():
        yield from _pilots(group)


def _pilots(group: PilotGroup) -> Iterator[Reason]:
    queued = Counter(pilot.reason for pilot in group.pilots.values() if pilot.state == "queued")
    for words, count in queued.most_common(MOST_OF_A_KIND):
        text = "pilots queued" + (f" ({words})" if words else "")
        remedy = "The batch system decides when; smaller or shorter pilots start sooner."
        yield Reason("pilots_queued", count, text, remedy)
    speaking = {worker.pilot for worker in group.workers()}
    text = f"pilots started and not connected; they try {', '.join(group.addresses)}"
    remedy = "If that lasts, the nodes cannot reach this machine: see --listen and --advertise."
    yield Reason("pilots_not_connected", len(group.starting - speaking), text, remedy)
    remedy = "Mend that, or change --submit-option, --setup or the pilots' size."
    yield Reason("pilots_held", group.held, f"pilots held, and removed: {group.last_held}", remedy)
    yield Reason(
        "pilots_failed", group.failures, f"pilots in a row failed. {group.last_failure}", remedy
    )


def _merged(reasons: Iterable[Reason]) -> list[Reason]:
    merged: dict[str, Reason] = {}
    for reason in reasons:
        before = merged[reason.text].many if reason.text in merged else 0
        merged[reason.text] = reason._replace(many=before + reason.many)
    return [reason for reason in merged.values() if reason.many][:50]


def _room(need: Room) -> str:
    amounts = (need.cpus, " cpus"), (need.memory >> 20, "M of memory"), (need.gpus, " gpus")
    return ", ".join(f"{amount:,}{unit}" for amount, unit in amounts if amount)
