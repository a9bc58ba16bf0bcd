"""A master's view of its database: one start of the run, and the tables that it uses."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from ..task import RunError
from .attempts import AttemptTables
from .database import CHECKPOINT_PAGES, Database, open_to_read
from .files import FileTables
from .lines import LineTable
from .queries import Queries
from .workers import WorkerTables


class Store:
    """Making one begins a start. Until the first `commit`, the run is as it was."""

    def __init__(self, db: Database) -> None:
        self._db, self.lock = db, db.lock
        start = db.get("start", 0) + 1
        db.put("start", start)
        db.put("began", time.time())
        self.first_loan = start << 32  # so no number is used twice, committed or not
        self.lines = LineTable(db)
        self.attempts = AttemptTables(db, self.lines.function_lines())
        self.workers = WorkerTables(db)
        self.files = FileTables(db, self.first_loan)
        self.queries = Queries(db)

    @property
    def has_changes(self) -> bool:
        return self._db.has_changes

    @property
    def is_held_here(self) -> bool:
        """Whether this thread holds `lock`."""
        return bool(self.lock._is_owned())  # type: ignore[attr-defined]

    def commit(self) -> None:
        self._db.save()

    def roll_back(self) -> None:
        self._db.drop_changes()

    def set_figures(self, figures: dict[str, Any]) -> None:
        """What `farm status` shows once the master has ended."""
        self._db.put("figures", figures)

    @contextmanager
    def snapshot(self) -> Iterator[Queries]:
        """The run as it is now, on a connection of its own, for long queries. One at a time.

        Commits go to the log, and only a checkpoint changes the file. So while checkpoints are put
        off, the file can be read as if no master had it, with no lock.
        """
        self._db.save("PRAGMA wal_checkpoint", "PRAGMA wal_autocheckpoint = 0")
        try:
            with closing(open_to_read(self._db.path)) as db:
                yield Queries(db)
        finally:
            with suppress(RunError):  # the loop meets that error too
                self._db.rows(f"PRAGMA wal_autocheckpoint = {CHECKPOINT_PAGES}")
