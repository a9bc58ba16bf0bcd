"""Who worked for the run, and the bundles that each was sent."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from .database import Database


class JoinedWorker(NamedTuple):
    name: str
    host: str
    group: str
    pilot: str
    is_local: bool  # it ends with its master, so its loans are void at the next start
    slots: int
    submitted: float | None


class SentBundle(NamedTuple):
    loan: int
    worker: int
    sent: float
    tasks: int


class WorkerTables:
    def __init__(self, db: Database) -> None:
        self._db = db
        # By name, for all that have joined this start or may rejoin it.
        self.numbers: dict[str, int] = dict(
            db.rows("SELECT name, worker FROM workers WHERE why IS NULL")
        )

    def joined(self, worker: JoinedWorker) -> None:
        self._db.rows(
            """INSERT INTO workers (name, host, pilot_group, pilot, local, slots, submitted, joined)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?)
            ON CONFLICT (name) DO UPDATE SET left_at = NULL, why = NULL, planned = NULL""",
            *worker,
            time.time(),
        )
        (number,) = self._db.one("SELECT worker FROM workers WHERE name = ?", worker.name)
        self.numbers[worker.name] = number

    def left(self, name: str, why: str, planned: bool) -> None:
        update = "UPDATE workers SET left_at = ?, why = ?, planned = ? WHERE name = ?"
        self._db.rows(update, time.time(), why, planned, name)

    def add_bundles(self, bundles: Sequence[SentBundle]) -> None:
        self._db.insert("INSERT INTO bundles", bundles)
