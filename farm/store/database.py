"""A connection to `state.db`, opened with no need for file locks or shared memory.

The writer's connection is always in a transaction, which only `save` ends. Threads share it: each
statement takes `lock`, and the master's loop holds that for a whole step.
"""

import json
import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any
from urllib.parse import quote
from weakref import WeakSet

from ..task import RunError
from .schema import FORMAT_VERSION, MIGRATIONS, SCHEMA

CHECKPOINT_PAGES = 4000
_MOST_VARIABLES = 999  # in one statement, for an SQLite older than 3.32


class Database(sqlite3.Connection):
    """Raises `RunError` for all that SQLite objects to, but a broken constraint."""

    def __init__(self, uri: str, path: str) -> None:
        super().__init__(
            uri, uri=True, isolation_level=None, check_same_thread=False, cached_statements=512
        )
        self.path, self.lock = path, threading.RLock()
        self._is_writer = False
        self._saved_changes = 0
        self._last_error = RunError(f"{path} is closed")

    def rows(self, query: str, *values: Any) -> list[Any]:
        return self.run(query, values)

    def one(self, query: str, *values: Any) -> Any:
        """The first row, or None."""
        found = self.run(query, values)
        return found[0] if found else None

    def run(self, query: str, values: Any) -> list[Any]:
        with self.lock:
            try:
                # A full disk can roll back every thread's work, and none may then go on.
                if self._is_writer and not self.in_transaction:
                    raise self._last_error
                return self.execute(query, values).fetchall()
            except sqlite3.IntegrityError:
                raise
            except sqlite3.Error as error:
                self._last_error = explain(error, self.path)
                raise self._last_error from None

    def get(self, key: str, default: Any = None) -> Any:
        row = self.one("SELECT value FROM meta WHERE key = ?", key)
        return json.loads(row[0]) if row else default

    def put(self, key: str, value: Any) -> None:
        self.rows("REPLACE INTO meta VALUES (?, ?)", key, json.dumps(value))

    def insert(
        self, into: str, rows: Sequence[Sequence[Any]], upsert: str = "", form: str = ""
    ) -> None:
        """Many rows a statement. `executemany` would give up the GIL for each row, and a busy
        program around the master would then keep it for 5 ms. `form` is a row's SQL, where that
        is more than question marks."""
        if rows:
            form = form or _marks(len(rows[0]))
            for part in _parts(rows, _MOST_VARIABLES // len(rows[0])):
                self.run(_values(into, form, len(part), upsert), list(chain.from_iterable(part)))

    def among(self, query: str, keys: Sequence[Any]) -> list[Any]:
        """The rows of a statement that ends in "IN", for any number of keys."""
        found = []
        for part in _parts(keys, _MOST_VARIABLES):
            found += self.run(f"{query} {_marks(len(part))}", list(part))
        return found

    def begin(self) -> None:
        """Become the writer."""
        self.execute("BEGIN")
        self._is_writer = True

    @property
    def has_changes(self) -> bool:
        return self.total_changes != self._saved_changes

    def save(self, *between: str) -> None:
        """Commit. The statements `between` are run outside any transaction."""
        with self.lock:
            self.rows("COMMIT")
            try:
                for statement in (*between, "BEGIN"):
                    self.execute(statement).fetchall()
            except sqlite3.Error as error:
                self._last_error = explain(error, self.path)
                raise self._last_error from None
            self._saved_changes = self.total_changes

    def close(self) -> None:
        with self.lock:
            super().close()
            self._is_writer = False

    def drop_changes(self) -> None:
        with self.lock:
            self.rollback()
            self.begin()


def _parts(items: Sequence[Any], most: int) -> Iterator[Sequence[Any]]:
    """In few different sizes, since each size is a statement to compile and to keep."""
    start = 0
    while left := len(items) - start:
        size = most if left >= most else _power_of_two_up_to(left)
        yield items[start : start + size]
        start += size


def _power_of_two_up_to(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def _marks(count: int) -> str:
    return f"({'?,' * (count - 1)}?)"


@lru_cache(512)
def _values(into: str, form: str, rows: int, upsert: str) -> str:
    return f"{into} VALUES {','.join([form] * rows)} {upsert}"


def open_to_write(path: str) -> Database:
    """Only the lease's holder may. This also recovers what a killed master left in the log."""
    try:
        if not os.path.exists(path):
            _create(path)
        db = _connect(path, "vfs=unix-none")
    except sqlite3.Error as error:
        raise explain(error, path) from None
    try:
        db.rows("PRAGMA locking_mode = EXCLUSIVE")
        version = _version(db)
        if (verdict := db.one("PRAGMA quick_check(1)")[0]) != "ok":
            raise explain(sqlite3.DatabaseError(verdict.splitlines()[-1]), path)
        for setting in (
            "journal_mode = WAL",
            "synchronous = NORMAL",
            "cache_size = -12000",
            "journal_size_limit = 16000000",
            f"wal_autocheckpoint = {CHECKPOINT_PAGES}",
        ):
            db.rows(f"PRAGMA {setting}")
        _migrate(db, version)
    except BaseException:
        db.close()
        raise
    db.begin()
    _writers.add(db)
    return db


def open_to_read(path: str) -> Database:
    """For a file that nobody is changing. One of an older format is read from a migrated copy."""
    try:
        db = _connect(path, "immutable=1")
        if (version := _version(db)) < FORMAT_VERSION:
            original, db = db, Database("", path)
            original.backup(db)
            original.close()
            _migrate(db, version)
    except sqlite3.Error as error:
        raise explain(error, path) from None
    return db


def open_scratch() -> Database:
    """An empty run's, which is gone once it is closed."""
    db = Database("", "a temporary database")
    db.executescript(SCHEMA)
    db.begin()
    return db


def explain(error: sqlite3.Error, path: str) -> RunError:
    if type(error) is not sqlite3.DatabaseError:  # subclasses are for a full disk and the like
        return RunError(f"cannot use {path}: {error}")
    return RunError(
        f"{path} is damaged ({error}), and has been left as it is. Put back a copy of the run "
        "directory; or move it aside, or name another with --run-dir, to run everything again"
    )


def _connect(path: str, options: str) -> Database:
    return Database(f"file:{quote(os.fsencode(path))}?{options}", path)


def _create(path: str) -> None:
    with open(draft := path + ".new", "w"):
        pass
    db = _connect(draft, "vfs=unix-none")
    db.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {SCHEMA}")
    db.close()
    os.rename(draft, path)


def _version(db: Database) -> int:
    version: int = db.one("PRAGMA user_version")[0]
    if not version:
        raise explain(sqlite3.DatabaseError("it holds no run"), db.path)
    if version > FORMAT_VERSION:
        raise RunError(f"{db.path} has format {version}, from a newer farm. Upgrade to open it")
    return version


def _migrate(db: Database, version: int) -> None:
    try:
        for old in range(version, FORMAT_VERSION):
            db.executescript(f"BEGIN; {MIGRATIONS[old]} PRAGMA user_version = {old + 1}; COMMIT")
    except sqlite3.Error as error:
        raise explain(error, db.path) from None


def _never_close_writers() -> None:
    """A forked child that closed its copy of a connection would delete its parent's log."""
    for db in _writers:
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(db))


_writers = WeakSet[Database]()
os.register_at_fork(after_in_child=_never_close_writers)
