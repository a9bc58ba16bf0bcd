"""What is known of users' files: their digests, which tasks need them, and which brought them."""

import os
import sqlite3
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .database import Database
from .lines import PAGE
from .numbers import STRIDE


class KnownFile(NamedTuple):
    path: str
    signature: str  # empty if the file may have changed since without showing it
    digest: bytes


class TaskFiles(NamedTuple):
    """As `task_files` in the schema describes it."""

    task: int
    staged: bytes
    watched: bytes | None = None
    refusal: str | None = None


class Brought(NamedTuple):
    """Who last brought back a path."""

    task: int
    signature: str
    in_run: bool
    stands: bool  # it has run since this master began, or is reused


class FileTables:
    def __init__(self, db: Database, first_loan: int) -> None:
        self._db, self._first_loan, self._first = db, first_loan, db.get("first")
        self._brought_earlier = self.any_brought()
        self._has_destinations = False
        db.rows("DELETE FROM task_files")

    # Contents.

    def known(self, path: str) -> KnownFile | None:
        row = self._db.one("SELECT signature, digest FROM hashes WHERE path = ?", os.fsencode(path))
        return KnownFile(path, *row) if row else None

    def with_digest(self, digest: bytes) -> list[KnownFile]:
        query = "SELECT path, signature FROM hashes WHERE digest = ?"
        return [KnownFile(os.fsdecode(p), s, digest) for p, s in self._db.rows(query, digest)]

    def remember(self, file: KnownFile) -> None:
        row = os.fsencode(file.path), file.signature, file.digest
        self._db.rows("REPLACE INTO hashes VALUES (?, ?, ?)", *row)

    def listing(self, digest: bytes) -> bytes:
        return bytes(self._db.one("SELECT entries FROM listings WHERE digest = ?", digest)[0])

    def add_listing(self, digest: bytes, entries: bytes) -> None:
        self._db.rows("INSERT OR IGNORE INTO listings VALUES (?, ?)", digest, entries)

    # Tasks' inputs.

    def of_tasks(self, tasks: Sequence[int]) -> dict[int, TaskFiles]:
        rows = self._db.among("SELECT * FROM task_files WHERE task IN", tasks)
        return {row[0]: TaskFiles(*row) for row in rows}

    def set_for_tasks(self, files: Sequence[TaskFiles]) -> None:
        plain = [(f.task, f.staged) for f in files if f.watched is None and f.refusal is None]
        self._db.insert("REPLACE INTO task_files (task, staged)", plain)  # a NULL is slow to bind
        if len(plain) < len(files):
            self._db.insert("REPLACE INTO task_files", files)

    # Tasks' outputs.

    def reserve_destination(self, path: str, origin: str) -> str | None:
        """Returns the origin of the line that reserved it first, if any has."""
        if not self._has_destinations:
            self._db.rows("CREATE TEMP TABLE IF NOT EXISTS destinations (path PRIMARY KEY, origin)")
            self._has_destinations = True
        try:
            self._db.rows("INSERT INTO destinations VALUES (?, ?)", path, origin)
        except sqlite3.IntegrityError:
            return str(self._db.one("SELECT origin FROM destinations WHERE path = ?", path)[0])
        return None

    def free_destinations(self) -> None:
        if self._has_destinations:
            self._db.rows("DELETE FROM destinations")
            self._has_destinations = False

    def any_brought(self) -> bool:
        return bool(self._db.one("SELECT 1 FROM brought LIMIT 1"))

    def last_brought(self, path: str) -> Brought | None:
        row = self._db.one(
            f"""SELECT task, signature, position >= ? AND task % {STRIDE} < coalesce(count, 1),
            loan >= ? OR task IN (SELECT task FROM results WHERE results.task = brought.task)
            FROM brought JOIN lines ON line = task / {STRIDE} WHERE path = ?""",
            self._first,
            self._first_loan,
            os.fsencode(path),
        )
        return Brought(*row) if row else None

    def set_brought(self, path: str, task: int, loan: int, signature: str) -> None:
        row = os.fsencode(path), task, loan, signature
        self._db.rows("REPLACE INTO brought VALUES (?, ?, ?, ?)", *row)

    def disown(self, successes: Iterable[tuple[int, int]]) -> None:
        """Tasks that ran again give up the paths that they brought back then, and not now.

        Each comes with its loan, which may be an earlier master's.
        """
        by_bound: dict[int, list[int]] = {}
        for task, loan in successes if self._brought_earlier else ():
            by_bound.setdefault(min(loan, self._first_loan), []).append(task)
        for bound, tasks in by_bound.items():
            self._db.among(f"DELETE FROM brought WHERE loan < {bound:d} AND task IN", tasks)

    def brought_by(self, tasks: range) -> list[str]:
        query = "SELECT path FROM brought WHERE task >= ? AND task < ?"
        return [os.fsdecode(path) for (path,) in self._db.rows(query, tasks.start, tasks.stop)]

    def brought_by_stage(self, stage: str) -> list[str]:
        paths, line = list[str](), 0
        while rows := self._db.rows(
            f"""SELECT line, path FROM (
                SELECT line, count, position FROM lines WHERE stage = ? AND line > ?
                ORDER BY line LIMIT {PAGE})
            LEFT JOIN brought ON position >= ? AND task >= line * {STRIDE}
                AND task < line * {STRIDE} + coalesce(count, 1)""",
            stage,
            line,
            self._first,
        ):
            line = max(number for number, _ in rows)
            paths += [os.fsdecode(path) for _, path in rows if path is not None]
        return paths
