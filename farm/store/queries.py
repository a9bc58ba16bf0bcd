"""Questions about a run, as its database answers them: for a live master, and afterwards."""

import sqlite3
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from typing import Any

from ..task import InputError
from .attempts import StageCounts, closed_within
from .database import Database, explain
from .lines import Found, find
from .numbers import STRIDE, tasks_of
from .rows import OUTCOME, Cause, Causes, History, Page, Row, Wanted

STATES = ("succeeded", "failed", "skipped", "cancelled", "waiting", "running")
PAGE_ROWS, PAGE_BYTES = 2000, 4 << 20
MOST_CAUSES = 10
_FIRST, _LAST = f"line * {STRIDE}", f"(line + 1) * {STRIDE} - 1"  # of a line's tasks
_WORKER = "LEFT JOIN workers USING (worker)"


class Queries:
    """`running` is what only a live master knows."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def require(self, name: str) -> Found:
        if found := find(self._db, name, *self._positions()):
            return found
        raise InputError(f'this run has no task "{name}". `farm results` lists the ids')

    def status(
        self, running: Mapping[str | None, int], figures: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        """`running` is by stage. Without a live master's `figures`, the last one's are given."""
        stages: list[dict[str, Any]] = []
        for row in map(StageCounts._make, self._db.rows("SELECT * FROM stages ORDER BY stage")):
            ended = row.succeeded, row.failed, row.skipped, row.cancelled
            busy = running.get(row.name or None, 0)
            counts = dict(zip(STATES, (*ended, row.total - sum(ended) - busy, busy), strict=True))
            stages.append(
                {"stage": row.name or None, "total": row.total, **counts, "reused": row.reused}
            )
        totals = {key: sum(stage[key] for stage in stages) for key in ("total", *STATES, "reused")}
        known = self._db.get("figures", {}) if figures is None else figures
        return {**totals, **known, "live": figures is not None, "stages": stages}

    def results(
        self, after: Sequence[int], name: str | None, wanted: Wanted, running: Container[int] = ()
    ) -> Page:
        (position, end), indexes = self._positions(), range(STRIDE)
        if name is not None:
            found = self.require(name)
            position, end = found.line.position, found.line.position + 1
            indexes = range(found.tasks.start % STRIDE, found.tasks.stop % STRIDE)
        if after:
            position, indexes = after[0], range(after[1], indexes.stop)
        page: list[Row] = []
        size = 0
        with self._reading():
            for place, row in self._rows(range(position, end), indexes, wanted, running):
                if len(page) == PAGE_ROWS or size > PAGE_BYTES:
                    return Page(page, (place, row.member))
                page.append(row)
                size += len(row.spec) + len(row.stdout or "") + len(row.stderr or "")
                size += len(row.value or "")
        return Page(page, None)

    def results_of(self, tasks: Sequence[int]) -> list[Row]:
        """For those of these tasks whose result is an attempt, in no particular order."""
        source = f"results JOIN lines ON line = task / {STRIDE} {_WORKER}"
        query = f"SELECT id, count, spec, {OUTCOME} FROM {source} WHERE task IN"
        return list(map(Row._make, self._db.among(query, tasks)))

    def attempted(self, positions: range) -> Iterator[list[Row]]:
        """The results of the lines at these positions, in file order, a page at a time."""
        query = f"""SELECT position, id, count, spec, {OUTCOME} FROM lines CROSS JOIN results
            ON task >= {_FIRST} + (position = :position) * :start
            AND task < {_FIRST} + coalesce(count, 1) {_WORKER}
            WHERE position >= :position AND position < :end
            ORDER BY position, line, task LIMIT 200"""
        values = {"position": positions.start, "start": 0, "end": positions.stop}
        while found := self._db.run(query, values):
            rows = [Row._make(fields[1:]) for fields in found]
            values |= {"position": found[-1][0], "start": rows[-1].member + 1}
            yield rows

    def history(self, name: str, running: Container[int] = ()) -> History:
        if len(self.require(name).tasks) != 1:
            raise InputError(f'"{name}" is an array. Name one of its tasks, such as "{name}.0"')
        (now,) = self.results((), name, Wanted.ALL, running).rows
        query = f"SELECT {OUTCOME} FROM history {_WORKER} WHERE task = ? ORDER BY history.rowid"
        earlier = self._db.rows(query, now.task)
        return History(now, [Row(now.line_id, now.members, now.spec, *row) for row in earlier])

    def columns(self) -> list[str]:
        return [name for (name,) in self._db.rows("SELECT name FROM columns ORDER BY rowid")]

    def failures(self) -> Causes:
        counts, samples = Counter[int](), dict[int, int]()
        for table, size in ("results", "count(*)"), ("closed", "sum(stop - task)"):
            query = f"SELECT cause, {size}, min(task) FROM {table} WHERE cause IS NOT NULL"
            for cause, count, task in self._db.rows(f"{query} GROUP BY cause"):
                counts[cause] += count
                samples[cause] = min(task, samples.get(cause, task))
        ranked = sorted(counts, key=lambda cause: (-counts[cause], samples[cause]))
        return Causes(
            [Cause(counts[cause], self._row_of(samples[cause])) for cause in ranked[:MOST_CAUSES]],
            sum(counts[cause] for cause in ranked[MOST_CAUSES:]),
        )

    def timeline(self) -> dict[str, Any]:
        from .timeline import summarize

        with self._reading():
            return summarize(self._db)

    def _positions(self) -> tuple[int, int]:
        """Of the first line of the latest start, and past its last."""
        return self._db.get("first", 1), self._db.get("end", 1)

    def _row_of(self, task: int) -> Row:
        line, index = divmod(task, STRIDE)
        (position,) = self._db.one("SELECT position FROM lines WHERE line = ?", line)
        with self._reading():
            _, row = next(self._rows(range(position, position + 1), range(index, index + 1)))
        return row

    def _rows(
        self,
        positions: range,
        indexes: range,
        wanted: Wanted = Wanted.ALL,
        running: Container[int] = (),
    ) -> Iterator[tuple[int, Row]]:
        """Each task's position and row. `indexes.start` applies to the first line only."""
        failed = wanted is Wanted.FAILED
        has_closed = f"SELECT 1 FROM closed c WHERE c.task BETWEEN {_FIRST} AND {_LAST}"
        cursor = self._db.execute(
            f"""SELECT position, line, EXISTS ({has_closed}) AS has_closed, id, count, spec,
            {OUTCOME} FROM lines INDEXED BY lines_in_order LEFT JOIN results
                ON task >= {_FIRST} + (position = :position) * :start
                AND task < {_FIRST} + min(coalesce(count, 1), :stop)
                {"AND state = 'failed'" if failed else ""}
            {_WORKER} WHERE position >= :position AND position < :end
                {"AND (task NOT NULL OR has_closed)" if failed else ""}
            ORDER BY position, line, task""",
            {
                "position": positions.start,
                "end": positions.stop,
                "start": indexes.start,
                "stop": indexes.stop,
            },
        )
        for (position, line, has_closed), found in groupby(cursor, itemgetter(0, 1, 2)):
            rest = None  # the line's tasks that are still to come
            for fields in found:
                row = Row._make(fields[3:])
                if rest is None:
                    start = indexes.start if position == positions.start else 0
                    rest = tasks_of(line, row.members)[start : indexes.stop]
                if row.task is None:  # none of the line's tasks has a result
                    break
                if row.task > rest.start:
                    gap = range(rest.start, row.task)
                    yield from self._fill(position, row, gap, has_closed, wanted, running)
                yield position, row
                rest = range(row.task + 1, rest.stop)
            if rest:
                yield from self._fill(position, row, rest, has_closed, wanted, running)

    def _fill(
        self,
        position: int,
        line: Row,
        tasks: range,
        has_closed: bool,
        wanted: Wanted,
        running: Container[int],
    ) -> Iterator[tuple[int, Row]]:
        """Rows for tasks of a line that have no attempt as their result."""
        head, failed = (line.line_id, line.members, line.spec), wanted is Wanted.FAILED
        if wanted is Wanted.ATTEMPTED:
            tasks = tasks[:1]

        def unfinished(span: range) -> Iterator[tuple[int, Row]]:
            for task in () if failed else span:
                yield position, Row(*head, task, "running" if task in running else "waiting")

        for span, state, reason, _ in closed_within(self._db, tasks) if has_closed else ():
            yield from unfinished(range(tasks.start, span.start))
            if state == "failed" or not failed:
                yield from ((position, Row(*head, task, state, reason=reason)) for task in span)
            tasks = range(span.stop, tasks.stop)
        yield from unfinished(tasks)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """For queries that read from a cursor as they go."""
        try:
            with self._db.lock:
                yield
        except sqlite3.Error as error:
            raise explain(error, self._db.path) from None
