"""Where a run's time went, in a size that does not grow with the run.

Time is cut into `STEPS`, workers are gathered into at most `MOST_LANES`, and only the
`MOST_STAGES` largest stages are told apart. SQL does the adding up, since that leaves the GIL to a
live master. An attempt takes as many slots as its task has `cpus`.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from sqlite3 import Cursor
from typing import Any, NamedTuple

from .database import Database
from .numbers import STRIDE

STEPS, MOST_LANES, MOST_STAGES = 300, 40, 5
# Where the bars of each histogram begin: from a microsecond to 11 days, and from 1 MB to 1 TB.
EDGES = {
    "seconds": [10 ** (k / 8) for k in range(-48, 49)],
    "max_rss_bytes": [2 ** (k / 4) for k in range(80, 161)],
}

_KINDS = "failed", "rerun", "other", *(f"stage{n}" for n in range(MOST_STAGES))
_ONCE = "LIMIT -1"  # keeps a subquery whole, so that its columns are worked out once a row
_LINES = f"LEFT JOIN lines ON line = task / {STRIDE}"
_CPUS = """CASE WHEN instr(spec, CAST('"cpus":' AS BLOB))
    THEN coalesce(json_extract(CAST(spec AS TEXT), '$.cpus'), 1) ELSE 1 END"""
# The calls of a function, whose line has no key, are a stage with the function's name.
_STAGE = "coalesce(stage, CASE key WHEN 0 THEN json_extract(CAST(spec AS TEXT), '$.call') END, '')"
_TIMES = "task, worker, state, started, started + seconds AS ended, staging_seconds"
# A pilot that outlived an earlier master reports to this one under its old loans.
_OF_START = "started AND (loan >= :loan OR started + seconds > :latest)"
_ATTEMPTS = f"""(SELECT {_TIMES} FROM results WHERE {_OF_START}
    UNION ALL SELECT {_TIMES} FROM history WHERE {_OF_START})"""


class _Worker(NamedTuple):
    number: int
    name: str
    host: str
    slots: int
    submitted: float
    joined: float
    left_at: float | None
    why: str | None
    planned: bool | None  # any other end may have cut attempts short
    interrupted: int  # attempts that it was running when it left
    last_start: float
    last_end: float
    overhang: float  # slot-seconds of its attempts, after the last of them had started


class _Lane:
    """Some workers, and how many of their slots were in each state, step by step."""

    def __init__(self) -> None:
        self.workers: list[_Worker] = []
        self.bundles, self.losses = [0] * STEPS, [0] * STEPS
        self._changes: dict[str, list[float]] = defaultdict(lambda: [0.0] * (STEPS + 2))

    def add(self, state: str, slots: float, start: float, end: float) -> None:
        """From `start` to `end`, in steps. A step that is covered in part counts in part."""
        changes = self._changes[state]
        for at, change in (start, slots), (end, -slots):
            step, part = divmod(min(max(at, 0), STEPS), 1)
            changes[int(step)] += change * (1 - part)
            changes[int(step) + 1] += change * part

    def packed(self) -> dict[str, Any]:
        return {
            "workers": len(self.workers),
            "first": {key: getattr(self.workers[0], key) for key in ("name", "slots", "why")},
            "levels": {state: list(accumulate(c[:STEPS])) for state, c in self._changes.items()},
            "bundles": self.bundles,
            "losses": self.losses,
        }


class _Start:
    """The master's latest start; or, if that has run nothing, the last one that left results."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self.number: int = db.get("start", 0)
        self.began: float = db.get("began", 0.0)
        self._values: dict[str, Any] = {"loan": self.number << 32, "latest": self.began}
        active = f"SELECT 1 FROM bundles WHERE loan >= :loan UNION ALL SELECT 1 FROM {_ATTEMPTS}"
        idle = not self._ask(f"{active} LIMIT 1").fetchone()
        earlier = idle and db.one("SELECT max(loan) >> 32 FROM results")[0]
        if earlier:
            self.number, self._values["loan"] = earlier, earlier << 32
        self.is_latest = not earlier
        self.workers = self._find_workers()
        moments = [max(w.left_at or 0, w.joined, w.last_end) for w in self.workers]
        moments += self._ask("SELECT coalesce(max(sent), 0) FROM bundles").fetchone()
        if earlier:
            self.began = min((w.submitted for w in self.workers), default=self.began)
        else:
            moments.append(self.began + db.get("figures", {}).get("wall_seconds", 0))
        self.seconds: float = max(max(moments) - self.began, 0.001)
        self.spent: dict[str, float] = defaultdict(float)  # slot-seconds, by state
        self.attempts: Counter[str] = Counter()  # by state
        self.lanes: dict[int, _Lane] = defaultdict(_Lane)
        numbers = [worker.number for worker in self.workers] or [0]
        self._values |= {
            "began": self.began,
            "rate": STEPS / self.seconds,
            "lowest": numbers[0],
            "sharing": (numbers[-1] - numbers[0]) // MOST_LANES + 1,
        }

    def add_workers(self, unfinished: bool) -> None:
        """What a worker did after its last known attempt is idleness only if nothing was cut."""
        for worker in self.workers:
            lane = self.lanes[(worker.number - self._values["lowest"]) // self._values["sharing"]]
            lane.workers.append(worker)
            left = max(worker.left_at or self.began + self.seconds, worker.last_end)
            joined = max(min(worker.joined, worker.last_start), self.began)
            self._span(lane, "queue", worker.slots, min(worker.submitted, joined), joined)
            self._span(lane, "present", worker.slots, joined, left)
            last = max(worker.last_start, joined)
            empty = max(worker.slots * (left - last) - worker.overhang, 0)
            lost = worker.interrupted or (worker.why and not worker.planned)
            if unfinished or lost or worker.left_at is None:
                self.spent["unrecorded"] += empty
                lane.add("unrecorded", worker.slots, self._step(last), self._step(left))
            else:
                self.spent["tail"] += empty
            self.attempts["interrupted"] += worker.interrupted
            if lost:
                lane.losses[min(int(self._step(left)), STEPS - 1)] += 1
        query = """SELECT (worker - :lowest) / :sharing, CAST((sent - :began) * :rate AS INT),
            count(*) FROM bundles WHERE loan >= :loan GROUP BY 1, 2"""
        for number, step, count in self._ask(query):
            self.lanes[number].bundles[min(max(step, 0), STEPS - 1)] += count

    def add_attempts(self, stages: Sequence[str]) -> None:
        """Those that begin in one step and end in one step add up to one, of their mean times."""
        self._values |= {f"stage{n}": name for n, name in enumerate(stages)}
        start, end = (f"max({at} - :began, 0) * :rate" for at in ("started", "ended"))
        query = f"""SELECT lane, kind, count(*), total(cpus), total(cpus * a), total(cpus * b),
            total(cpus * staging_seconds) FROM (
                SELECT (worker - :lowest) / :sharing AS lane, {_kind(stages)} AS kind,
                    {_CPUS} AS cpus, staging_seconds, {start} AS a, {end} AS b
                FROM {_ATTEMPTS} {_LINES} WHERE worker {_ONCE})
            GROUP BY lane << 30 | CAST(a AS INT) << 20 | CAST(b AS INT) << 10 | kind"""
        for lane, kind, count, slots, starts, ends, staging in self._ask(query):
            state = _KINDS[kind]
            self.lanes[lane].add(state, slots, starts / slots, ends / slots)
            self.spent[state] += (ends - starts) / self._values["rate"]
            self.spent["staging"] += staging
            self.attempts[state] += count

    def _find_workers(self) -> list[_Worker]:
        present = "OR joined >= :latest OR left_at >= :latest" if self.is_latest else ""
        query = f"""WITH lasts AS (
                SELECT worker, max(started) AS last FROM {_ATTEMPTS} GROUP BY worker),
            tails AS (
                SELECT worker, last, max(ended) AS ended, total({_CPUS} * (ended - last)) AS hang
                FROM {_ATTEMPTS} CROSS JOIN lasts USING (worker) {_LINES}
                WHERE ended >= last GROUP BY worker),
            cut AS (
                SELECT worker, count(*) AS attempts FROM history
                WHERE state = 'interrupted' AND loan >= :loan GROUP BY worker)
            SELECT worker, name, host, slots, coalesce(submitted, joined), joined, left_at, why,
                planned, coalesce(attempts, 0), coalesce(last, joined), coalesce(ended, 0),
                coalesce(hang, 0)
            FROM workers LEFT JOIN tails USING (worker) LEFT JOIN cut USING (worker)
            WHERE last OR worker IN (SELECT worker FROM bundles WHERE loan >= :loan) {present}
            ORDER BY worker"""
        return [_Worker(*row) for row in self._ask(query)]

    def _span(self, lane: _Lane, state: str, slots: int, start: float, end: float) -> None:
        lane.add(state, slots, self._step(start), self._step(end))
        self.spent[state] += slots * max(end - max(start, self.began), 0)

    def _step(self, moment: float) -> float:
        return max(moment - self.began, 0) * STEPS / self.seconds

    def _ask(self, query: str) -> Cursor:
        return self._db.execute(query, self._values)


def summarize(db: Database) -> dict[str, Any]:
    """The states are "stage0" and so on for the successes of `stages`, and "other" for the rest;
    "failed" and "rerun"; and "queue", "present" and "unrecorded" for the slots themselves."""
    largest = "SELECT stage, name FROM stages WHERE total ORDER BY total DESC, stage LIMIT ?"
    stages = [name for _, name in sorted(db.execute(largest, (MOST_STAGES,)))]
    (waiting,) = db.one(
        "SELECT total(total - succeeded - failed - skipped - cancelled) FROM stages"
    )
    start = _Start(db)
    start.add_workers(unfinished=start.is_latest and waiting > 0)
    start.add_attempts(stages)
    return {
        "start": start.number,
        "is_latest": start.is_latest,
        "began": start.began,
        "seconds": start.seconds,
        "stages": stages,
        "lanes": [lane.packed() for lane in start.lanes.values() if lane.workers],
        "spent": dict(start.spent),
        "attempts": dict(start.attempts),
        "spreads": _spreads(db, stages),
    }


def _spreads(db: Database, stages: Sequence[str]) -> dict[str, Any]:
    """Histograms of the results that stand, reused ones too: state, bar, count, sum and most."""
    bars = (f"{_bar(column, 0, len(EDGES[column]))} AS {column}_bar" for column in EDGES)
    margins = (
        f"""SELECT '{column}', kind, {column}_bar, sum(tasks), total({column}_sum),
        max({column}_most) FROM cells WHERE {column}_most NOT NULL GROUP BY 2, 3"""
        for column in EDGES
    )
    query = f"""WITH cells AS (
            SELECT kind, seconds_bar, max_rss_bytes_bar, count(*) AS tasks,
                total(seconds) AS seconds_sum, max(seconds) AS seconds_most,
                total(max_rss_bytes) AS max_rss_bytes_sum, max(max_rss_bytes) AS max_rss_bytes_most
            FROM (
                SELECT {_kind(stages)} AS kind, seconds, max_rss_bytes, {", ".join(bars)}
                FROM results CROSS JOIN lines ON line = task / {STRIDE}
                WHERE started AND position >= :first {_ONCE})
            GROUP BY seconds_bar << 20 | coalesce(max_rss_bytes_bar, 1023) << 10 | kind)
        {" UNION ALL ".join(margins)}"""
    names = {f"stage{n}": name for n, name in enumerate(stages)}
    spreads: dict[str, Any] = {column: [] for column in EDGES}
    for column, kind, *rest in db.execute(query, {"first": db.get("first", 0), **names}):
        spreads[column].append((_KINDS[kind], *rest))
    return spreads


def _kind(stages: Sequence[str]) -> str:
    """An attempt's place in `_KINDS`, since SQLite sorts by one integer much the fastest."""
    cases = "".join(f"WHEN :stage{n} THEN {n + 3} " for n in range(len(stages)))
    stage = f"CASE {_STAGE} {cases} ELSE 2 END" if stages else "2"
    return f"CASE state WHEN 'succeeded' THEN {stage} WHEN 'failed' THEN 0 ELSE 1 END"


def _bar(column: str, low: int, high: int) -> str:
    """A binary search among the edges, as not every SQLite has logarithms."""
    if (middle := (low + high) // 2) == low:
        return str(low)
    below, above = _bar(column, low, middle), _bar(column, middle, high)
    edge = EDGES[column][middle]
    return f"CASE {column} < {edge} WHEN 1 THEN {below} WHEN 0 THEN {above} END"
