"""Task lines: their lasting numbers and ids, and finding them again.

A batch is written a little at a time while the run goes on, at positions past the run's end. It
joins the run in one step, by `accept`. What lies past the end otherwise is swept away.
"""

import sqlite3
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from ..task import InputError, Task
from .database import Database
from .numbers import STRIDE, tasks_of

PAGE = 5000  # lines that one statement may go through, so that none holds up the loop
_WRITE_ROWS, _WRITE_BYTES = 900, 10_000
# sqlite3 looks for an adapter for each None, bool and bytes, which takes a tenth of a large file's
# reading. So a row holds '' for NULL, and ints and bytearrays.
_ROW = "(?, {0}, ?, ?, ?, {0}, {0}, ?, {0}, {0}, ?, ?)".format("nullif(?, '')")
_UPDATE = """ON CONFLICT (line) DO UPDATE SET
    (position, content, count, stage, spec, staged, origin, added, kind) = (excluded.position,
    excluded.content, excluded.count, excluded.stage, excluded.spec, excluded.staged,
    excluded.origin, excluded.added, excluded.kind)"""
_STORED = f"line * {STRIDE}, id, position, count, content, spec, staged, kind"


class NewLine(Struct, gc=False):
    task: Task
    spec: bytes  # the task, encoded
    key: int  # by which a later start knows it again; 0 for never
    content: int  # changes with the fields that matter to its result
    files: bytes | None  # None if they are looked up later, or member by member
    kind: int
    origin: str = ""
    added: bool = False  # by `farm add`


class StoredLine(Struct, gc=False):
    first: int  # task
    id: str | int
    position: int
    count: int | None
    content: int
    spec: bytes
    files: bytes | None
    kind: int

    @property
    def tasks(self) -> range:
        return range(self.first, self.first + (1 if self.count is None else self.count))


class Found(NamedTuple):
    line: StoredLine
    tasks: range
    whole: bool  # the name is the line's, and not that of one member


class Membership(NamedTuple):
    """Of a stage or an array that something comes after."""

    members: int  # a sum that tells its tasks from others
    changed: int  # the last loan before that changed


def find(db: Database, name: str, first: int, end: int) -> Found | None:
    """The tasks that an id names, among the lines at positions from `first` up to `end`."""
    if name != name.encode(errors="replace").decode():  # not text, as every id is
        return None
    head, _, index = name.rpartition(".")
    query = f"SELECT {_STORED} FROM lines WHERE id IN (?, ?) AND +position BETWEEN ? AND ?"
    if row := db.one(query, name, _number(name), first, end - 1):
        line = StoredLine(*row)
        return Found(line, line.tasks, whole=True)
    row = db.one(query, head, _number(head), first, end - 1)
    if row and (at := _number(index)) is not None and at < ((line := StoredLine(*row)).count or 0):
        return Found(line, line.tasks[at : at + 1], whole=False)
    return None


class LineTable:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._earlier_first: int = db.get("first", 1)
        self.end: int = db.get("end", 1)  # past the last position that is in the run
        self.first = self._position = self.end
        db.put("first", self.first)
        db.rows("DELETE FROM columns")
        self._line = self._end_line = db.get("next_line", 1)
        self._sweep()
        self._number = self._next_number()
        # The lines of earlier starts, 12 bytes each. One that is claimed is negated.
        self._keys, self._old = array("q"), array("i")
        for key, line in db.execute("SELECT key, line FROM lines WHERE key ORDER BY key, line"):
            self._keys.append(key)
            self._old.append(line)
        self.resumed = bool(self._keys)
        self._numeric = bool(db.one("SELECT 1 FROM lines WHERE id >= '0' AND id < ':' LIMIT 1"))
        self._dotted = False  # some id looks like a member of an array
        self._rows: list[tuple[Any, ...]] = []
        self._claimed = array("i")  # by the batch

    # A batch.

    def begin(self) -> None:
        """Start a batch, and undo the last one if that was not accepted."""
        if self._position != self.end:
            self._sweep()
            for at in self._claimed:
                self._old[at] = abs(self._old[at])
            self._position, self._line = self.end, self._end_line
            self._number = self._next_number()
        self._claimed, self._rows = array("i"), []

    def add(self, new: NewLine) -> range:
        """Returns its tasks. The k-th line with a key is the k-th that an earlier start had."""
        task, position = new.task, self._position
        self._position += 1
        name: str | int = ""
        if task.id is not None:
            name = str(task.id)
            self._numeric |= name.isdigit()
            self._dotted |= "." in name
        line = self._claim(new.key) if self.resumed else 0
        if not line:
            line, self._line = self._line, self._line + 1
            if not name:
                name, self._number = self._number, self._number + 1
        self._rows.append(
            (
                line,
                name,
                position,
                new.key,
                new.content,
                "" if task.count is None else task.count,
                task.stage or "",
                bytearray(new.spec),
                "" if new.files is None else bytearray(new.files),
                "" if task.id is None else new.origin,
                1 if new.added else 0,
                new.kind,
            )
        )
        if len(self._rows) >= _WRITE_ROWS or len(new.spec) > _WRITE_BYTES:
            self._write()
        return tasks_of(line, task.count)

    def finish(self) -> None:
        """Raises `InputError` if two of the run's tasks would have one id."""
        self._write()
        pages = [(at, at + PAGE - 1) for at in range(self.end, self._position, PAGE)]
        for low, high in pages if self._numeric else ():
            self._renumber(low, high)
        for low, high in pages if self._dotted else ():
            self._check_members(low, high)

    def accept(self, columns: Sequence[str], memberships: Mapping[str, Membership]) -> None:
        db = self._db
        self.end, self._end_line = self._position, self._line
        db.insert("REPLACE INTO meta", [("end", str(self.end)), ("next_line", str(self._line))])
        db.insert("INSERT OR IGNORE INTO columns", [(name,) for name in columns])
        db.insert("REPLACE INTO memberships", [(name, *m) for name, m in memberships.items()])

    @property
    def batch_positions(self) -> range:
        return range(self.end, self._position)

    def find_with_batch(self, name: str) -> Found | None:
        return find(self._db, name, self.first, self._position)

    def some_ids(self) -> list[str]:
        query = f"SELECT id FROM lines WHERE id >= '' AND +position >= ? LIMIT {PAGE}"
        return [id for (id,) in self._db.rows(query, self.first)]

    def membership(self, name: str) -> Membership | None:
        row = self._db.one("SELECT members, changed FROM memberships WHERE name = ?", name)
        return Membership(*row) if row else None

    def added_earlier(self) -> Iterator[bytes]:
        """What `farm add` gave the last master, but for lines that the batch so far has too."""
        self._write()
        query = "SELECT spec FROM lines WHERE added AND position >= ? AND position < ?"
        for low in range(self._earlier_first, self.first, PAGE):
            rows = self._db.rows(f"{query} ORDER BY position", low, min(low + PAGE, self.first))
            yield from (spec for (spec,) in rows)

    def added_limits(self) -> dict[str, int]:
        return dict(self._db.get("added_limits", {}))

    def keep_added_limits(self, limits: Mapping[str, int]) -> None:
        self._db.put("added_limits", {**self.added_limits(), **limits})

    # The run's lines.

    def find(self, name: str) -> Found | None:
        return find(self._db, name, self.first, self.end)

    def of(self, tasks: Sequence[int]) -> list[StoredLine]:
        """Each task's line. Tasks of one line get the same object."""
        numbers = [task // STRIDE for task in tasks]
        rows = self._db.among(f"SELECT {_STORED} FROM lines WHERE line IN", list(set(numbers)))
        lines = {row[0] // STRIDE: StoredLine(*row) for row in rows}
        return [lines[number] for number in numbers]

    def set_counts(self, counts: Mapping[int, int]) -> None:
        """Of functions' lines, which grow; by their first tasks."""
        for first, count in counts.items():
            self._db.rows("UPDATE lines SET count = ? WHERE line = ?", count, first // STRIDE)

    def function_lines(self) -> list[range]:
        rows = self._db.rows("SELECT line FROM lines WHERE key = 0")
        return [tasks_of(line, STRIDE) for (line,) in rows]

    def _sweep(self) -> None:
        """Lines that the batch made are deleted, and those that it claimed leave the run again."""
        (last,) = self._db.one("SELECT coalesce(max(position), 0) FROM lines")
        for low in range(self.end, last + 1, PAGE):
            page = f"position >= {low} AND position < {low + PAGE}"
            for (line,) in self._db.rows(f"SELECT line FROM lines WHERE {page} AND staged IS NULL"):
                tasks = tasks_of(line, STRIDE)
                query = "DELETE FROM task_files WHERE task >= ? AND task < ?"
                self._db.rows(query, tasks.start, tasks.stop)
            self._db.rows(f"DELETE FROM lines WHERE {page} AND +line >= ?", self._end_line)
            self._db.rows(f"UPDATE lines SET position = 0 WHERE {page}")

    def _claim(self, key: int) -> int:
        keys, old = self._keys, self._old
        at = bisect_left(keys, key)
        if at < len(keys) and old[at] < 0:  # among identical lines, the claimed come first
            at = bisect_right(old, 0, at, bisect_right(keys, key))
        if at == len(keys) or keys[at] != key:
            return 0
        self._claimed.append(at)
        line = old[at]
        old[at] = -line
        return line

    def _write(self) -> None:
        rows, self._rows = self._rows, []
        try:
            self._db.insert("INSERT INTO lines", rows, _UPDATE, _ROW)
        except sqlite3.IntegrityError:
            for row in rows:
                line, name, *_, origin, _added, _kind = row
                first = self._db.one("SELECT line, origin FROM lines WHERE id = ?", name)
                if first and first[0] != line:
                    raise _repeated(name, origin, first[1]) from None
                self._db.insert("INSERT INTO lines", [row], _UPDATE, _ROW)
            raise

    def _next_number(self) -> int:
        """Numbers are stored as such, and sort before all the ids that users gave."""
        return int(self._db.one("SELECT coalesce(max(id), 0) + 1 FROM lines WHERE id < ''")[0])

    def _renumber(self, low: int, high: int) -> None:
        """A line that was given the number which another has as its id takes the next free one."""
        twin = "CASE typeof(a.id) WHEN 'text' THEN +CAST(a.id AS INTEGER) ELSE '' || a.id END"
        clashes = self._db.rows(
            f"""SELECT a.line, a.id, a.origin, b.line, b.position FROM lines a CROSS JOIN lines b
            ON b.id = {twin} WHERE a.position BETWEEN ? AND ? AND '' || a.id = '' || b.id
            ORDER BY +a.line""",
            low,
            high,
        )
        numbered: dict[int, None] = {}
        for line, name, origin, other, position in clashes:
            if isinstance(name, str) and self.first <= position < self.end:
                raise _repeated(name, origin, None)
            numbered[other if isinstance(name, str) else line] = None
        for line in numbered:
            while self._db.one("SELECT 1 FROM lines WHERE id = ?", str(self._number)):
                self._number += 1
            self._db.rows("UPDATE lines SET id = ? WHERE line = ?", self._number, line)
            self._number += 1

    def _check_members(self, low: int, high: int) -> None:
        """An id such as "fit.3" must not be that of a member of the array "fit"."""
        head = "rtrim(a.id, '0123456789')"
        name, index = f"substr({head}, 1, length({head}) - 1)", f"substr(a.id, length({head}) + 1)"
        clash = self._db.one(
            f"""SELECT a.id, a.origin, b.origin FROM lines a CROSS JOIN lines b
            ON b.id IN ({name}, +CAST({name} AS INTEGER)) AND '' || b.id = {name}
            WHERE a.position BETWEEN ? AND ? AND +b.position >= ? AND {head} LIKE '%.'
            AND '' || CAST({index} AS INTEGER) = {index} AND CAST({index} AS INTEGER) < b.count
            LIMIT 1""",
            low,
            high,
            self.first,
        )
        if clash:
            raise _repeated(*clash)


def _number(text: str) -> int | None:
    plain = text.isascii() and text.isdigit() and len(text) < 18 and str(int(text)) == text
    return int(text) if plain else None


def _repeated(name: str, origin: str, other: str | None) -> InputError:
    where = f"at {other}" if other and other != origin else "by another task"
    return InputError(f'{origin}: the id "{name}" is already used {where}. Give each task its own')
