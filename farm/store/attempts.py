"""What became of tasks: results, earlier attempts, loans, and each stage's counts."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from .database import Database
from .directory import Stream
from .numbers import STRIDE
from .schema import ATTEMPT

_PAGE = 990
_COUNTED_PAGE = 50_000
# Most results have only the first columns. Binding a NULL costs sqlite3 more than all of those.
_PLAIN = ATTEMPT.partition(", max_rss_bytes")[0]
_PLAIN_WIDTH = _PLAIN.count(",") + 1
_JUDGED = """task, loan, fingerprint, content,
    coalesce(lines.staged, (SELECT staged FROM task_files f WHERE f.task = a.task)),
    CASE WHEN lines.staged IS NULL THEN spec END"""
_WITH_LINE = f"a JOIN lines ON line = task / {STRIDE}"


class Attempt(Struct, gc=False):
    """As `schema.ATTEMPT` describes it."""

    task: int
    state: str
    loan: int
    fingerprint: int
    worker: int | None
    attempts: int
    exit_code: int | None
    started: float
    seconds: float
    cpu_seconds: float | None
    staging_seconds: float
    max_rss_bytes: int | None
    reason: str | None = None
    cause: int | None = None
    value: Stream = None
    stdout: Stream = None
    stderr: Stream = None
    files: bytes | None = None


class ClosedSpan(NamedTuple):
    tasks: range
    state: str
    reason: str
    cause: int | None


class Earlier(Struct, gc=False):
    """A success or a loan from an earlier start, with what its task is now."""

    task: int
    loan: int
    fingerprint: int  # then
    content: int
    files: bytes | None  # None if they are yet to be looked up
    spec: bytes | None  # only in that case
    brought: bytes | None  # packed paths

    @property
    def index(self) -> int:
        return self.task % STRIDE


class EarlierLoan(NamedTuple):
    attempt: Earlier
    kind: int
    worker: str
    group: str
    pilot: str


class Progress(NamedTuple):
    ended: int = 0
    spoiled: bool = False  # some did not succeed
    latest_loan: int = 0


class StageCounts(NamedTuple):
    order: int
    name: str
    total: int
    reused: int
    succeeded: int  # the reused too
    failed: int
    skipped: int
    cancelled: int


class AttemptTables:
    def __init__(self, db: Database, calls: Iterable[range]) -> None:
        """Of an earlier start, only the successes of tasks stand, and the loans of pilots."""
        self._db = db
        for span in calls:
            for table in "results", "history":
                db.rows(f"DELETE FROM {table} WHERE task >= ? AND task < ?", span.start, span.stop)
        for statement in (
            "INSERT INTO history SELECT * FROM results WHERE state = 'failed'",
            """INSERT INTO history (task, state, reason) SELECT task, state, reason FROM closed
                WHERE state = 'failed' AND stop = task + 1""",
            "DELETE FROM results WHERE state != 'succeeded'",
            "DELETE FROM closed",
            "DELETE FROM loans WHERE worker IN (SELECT worker FROM workers WHERE local)",
            "DELETE FROM stages",
        ):
            db.rows(statement)
        self.had_loans = bool(db.one("SELECT 1 FROM loans LIMIT 1"))

    def add_results(self, attempts: Iterable[Attempt]) -> None:
        plain, valued, full = list[Any](), list[Any](), list[Any]()
        for a in attempts:
            if a.max_rss_bytes or a.reason is not None or a.stdout or a.stderr or a.files:
                full.append(astuple(a))
            elif a.value:
                valued.append((*astuple(a)[:_PLAIN_WIDTH], a.value))
            else:
                plain.append(astuple(a)[:_PLAIN_WIDTH])
        self._db.insert(f"REPLACE INTO results ({_PLAIN})", plain)
        self._db.insert(f"REPLACE INTO results ({_PLAIN}, value)", valued)
        self._db.insert("REPLACE INTO results", full)

    def add_history(self, attempts: Iterable[Attempt]) -> None:
        self._db.insert("INSERT INTO history", list(map(astuple, attempts)))

    def add_closed(self, spans: Iterable[ClosedSpan]) -> None:
        rows = [(tasks.start, tasks.stop, *rest) for tasks, *rest in spans]
        self._db.insert("REPLACE INTO closed", rows)

    def drop_results(self, tasks: Sequence[int]) -> None:
        self._db.among("DELETE FROM results WHERE task IN", tasks)

    def add_loans(self, loan: int, worker: int, fingerprints: Iterable[tuple[int, int]]) -> None:
        rows = [(task, loan, worker, fingerprint) for task, fingerprint in fingerprints]
        self._db.insert("REPLACE INTO loans", rows)

    def drop_loans(self, attempts: Iterable[tuple[int, int]]) -> None:
        """By task and loan."""
        by_loan: dict[int, list[int]] = {}
        for task, loan in attempts:
            by_loan.setdefault(loan, []).append(task)
        for loan, tasks in by_loan.items():
            self._db.among(f"DELETE FROM loans WHERE loan = {loan:d} AND task IN", tasks)

    def drop_loans_of(self, tasks: Sequence[int]) -> None:
        self._db.among("DELETE FROM loans WHERE task IN", tasks)

    def drop_all_loans(self) -> None:
        self._db.rows("DELETE FROM loans")

    def take_loans(self, first_position: int) -> list[EarlierLoan]:
        """An earlier master's, for tasks that are still in the run. The others are dropped."""
        self._db.rows(
            f"""DELETE FROM loans WHERE EXISTS (SELECT 1 FROM results r WHERE r.task = loans.task)
            OR NOT EXISTS (SELECT 1 FROM lines WHERE line = task / {STRIDE} AND +position >= ?
                AND task % {STRIDE} < coalesce(count, 1))""",
            first_position,
        )
        rows = self._db.rows(
            f"""SELECT {_JUDGED}, NULL, kind, name, pilot_group, pilot
            FROM loans {_WITH_LINE} JOIN workers USING (worker) ORDER BY loan DESC, task"""
        )
        return [EarlierLoan(Earlier(*row[:-4]), *row[-4:]) for row in rows]

    def successes(self, tasks: Sequence[int]) -> Iterator[list[Earlier]]:
        """Of tasks that this start has not run, a page at a time. A range's come in order."""
        query = f"SELECT {_JUDGED}, a.files FROM results {_WITH_LINE} WHERE task"
        if not isinstance(tasks, range):
            yield [Earlier(*row) for row in self._db.among(f"{query} IN", tasks)]
            return
        query += f" >= ? AND task < ? ORDER BY task LIMIT {_PAGE}"
        start = tasks.start
        while page := [Earlier(*row) for row in self._db.rows(query, start, tasks.stop)]:
            start = page[-1].task + 1
            yield page

    def progress(self, tasks: range) -> Progress:
        """Of tasks of one line."""
        ended = unsuccessful = latest = 0
        start = tasks.start
        while start < tasks.stop:
            count, failed, loan, last = self._db.one(
                f"""SELECT count(*), total(state != 'succeeded'), coalesce(max(loan), 0), max(task)
                FROM (SELECT task, state, loan FROM results WHERE task >= ? AND task < ?
                    ORDER BY task LIMIT {_COUNTED_PAGE})""",
                start,
                tasks.stop,
            )
            ended, unsuccessful, latest = ended + count, unsuccessful + failed, max(latest, loan)
            start = last + 1 if count == _COUNTED_PAGE else tasks.stop
        closed = sum(len(span.tasks) for span in closed_within(self._db, tasks))
        return Progress(ended + closed, bool(unsuccessful or closed), latest)

    def set_stages(self, stages: Sequence[StageCounts]) -> None:
        self._db.insert("REPLACE INTO stages", stages)


def closed_within(db: Database, tasks: range) -> Iterator[ClosedSpan]:
    """The parts of this range, which lies in one line, that ended without an attempt; in order."""
    query = f"""SELECT task, stop, state, reason, cause FROM closed WHERE task < :stop AND task >=
        coalesce((SELECT max(task) FROM closed WHERE task <= :start), :start) AND stop > :start
        ORDER BY task LIMIT {_PAGE}"""
    start = tasks.start
    while start < tasks.stop and (rows := db.run(query, {"start": start, "stop": tasks.stop})):
        for first, stop, *rest in rows:
            yield ClosedSpan(range(max(first, start), min(stop, tasks.stop)), *rest)
            start = stop
