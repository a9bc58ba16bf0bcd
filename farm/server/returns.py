"""Receives what attempts bring back, and puts each file in its place without losing another."""

import errno
import os
import re
import shutil
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import NamedTuple
from urllib.parse import quote

from ..core.records import STRIDE
from ..placeholders import destination
from ..protocol import (
    INLINE_BYTES,
    OUTPUT,
    STDERR,
    STDOUT,
    VALUE,
    Cause,
    Failure,
    Outcome,
    Piece,
    pack,
)
from ..store.database import Database
from ..store.directory import RunDirectory
from ..task import Task
from .checks import escapes
from .destinations import Refused, is_clean, match
from .diagnosis import diagnose
from .shipping import Lent

_DISK_TROUBLE = errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.EFBIG, errno.EMFILE


class Kept(NamedTuple):
    """What is stored with an outcome."""

    value: bytes | str | None = None
    stdout: bytes | str | None = None
    stderr: bytes | str | None = None
    files: bytes | None = None


@dataclass(slots=True)
class Parcel:
    """By part and name: the bytes of a small stream, or else a file in `incoming`."""

    items: dict[tuple[int, str], bytes | str] = field(default_factory=dict)

    def read(self, key: tuple[int, str]) -> bytes:
        """Take an item out, as bytes."""
        content = self.items.pop(key, b"")
        if isinstance(content, bytes):
            return content
        with open(content, "rb") as file:
            os.unlink(content)
            return file.read()

    def discard(self) -> None:
        for content in self.items.values():
            if isinstance(content, str):
                with suppress(FileNotFoundError):
                    os.unlink(content)


class Owner(NamedTuple):
    task: int
    loan: int
    id: str
    replaces: bool  # what other tasks brought back


class _Brought(NamedTuple):
    """Who last brought back a path."""

    task: int
    signature: str
    in_run: bool
    stands: bool  # it has run since this master began, or is reused


class Returns:
    def __init__(
        self,
        db: Database,
        run: RunDirectory,
        directory: str,
        first: int,
        first_loan: int,
        note: Callable[[str, str], None],
    ) -> None:
        self._db, self._run, self._directory, self._first = db, run, directory, first
        self._first_loan, self._note = first_loan, note
        self._parcels: dict[str, dict[tuple[int, int], Parcel]] = {}  # by worker, task and loan
        self._real_folder = lru_cache(64)(
            lambda path: os.path.realpath(os.path.join(directory, path))
        )

    def receive(self, worker: str, task: int, loan: int, pieces: Sequence[Piece]) -> None:
        items = self._parcels.setdefault(worker, {}).setdefault((task, loan), Parcel()).items
        for part, name, executable, data in pieces:
            key = (OUTPUT, name) if part not in (STDOUT, STDERR, VALUE) else (part, "")
            content = items.get(key, b"")
            if isinstance(content, bytes):
                items[key] = data = content + data
                if key[0] != OUTPUT and len(data) <= INLINE_BYTES:
                    continue
                items[key] = content = self._run.new_incoming()
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            with open(os.open(content, flags, 0o777 if executable else 0o666), "wb", 8192) as file:
                file.write(data)

    def forget(self, worker: str) -> None:
        for parcel in self._parcels.pop(worker, {}).values():
            parcel.discard()

    def forget_all(self) -> None:
        shutil.rmtree(self._run.incoming, ignore_errors=True)

    def begin_report(self, worker: str) -> bool:
        """Look at folders anew. Returns whether this worker has sent anything ahead."""
        self._real_folder.cache_clear()
        return bool(self._parcels.get(worker))

    def take(self, worker: str, outcome: Outcome, counts: bool) -> Parcel | None:
        if counts and outcome.pieces:
            self.receive(worker, outcome.task, outcome.loan, outcome.pieces)
        parcel = self._parcels.get(worker, {}).pop((outcome.task, outcome.loan), None)
        if parcel and not counts:
            parcel.discard()
        return parcel

    def unpack(self, outcome: Outcome, parcel: Parcel, lent: Lent) -> tuple[Outcome, Kept]:
        """Put everything in place. The outcome becomes a failure if that cannot be done."""
        items, task = parcel.items, lent.task or Task()
        cause, reason, certain = outcome.failure or (Cause.OUTPUT, "", False)
        names = [name for part, name in items if part == OUTPUT]
        placed: list[str] = []
        owner = Owner(outcome.task, outcome.loan, lent.id, task.replace)
        try:
            targets = [] if reason else [(n, *self._target(task, lent.id, n)) for n in names]
            for name, path, named in targets:
                placed.append(self._place(items[OUTPUT, name], path, named, owner))
                del items[OUTPUT, name]
            streams = {task.stderr: STDERR} | {task.stdout: STDOUT}
            for path, part in ((p, part) for p, part in streams.items() if p):
                path = destination(task, path, lent.id)
                content = items.get((part, ""), b"")
                placed.append(self._place(content, path, True, owner, bool(reason)))
                if not reason:
                    items.pop((part, ""), None)
        except Refused as error:
            reason = reason or str(error)
            certain = True
        if reason:
            placed += self._keep_failed(parcel, lent.id)
        stdout, stderr, value = (self._store(items.get((p, ""))) for p in (STDOUT, STDERR, VALUE))
        if reason:
            said = b"".join(self._run.read_stream(stderr, tail=4096)).decode(errors="replace")
            reason += diagnose(outcome, said, lent.files, self._directory)
        files = [path for path in placed if path]
        kept = Kept(value or outcome.value or None, stdout, stderr, pack(files) if files else None)
        failure = Failure(cause, reason, certain) if reason else None
        return outcome._replace(failure=failure, pieces=()), kept

    def _store(self, content: bytes | str | None) -> bytes | str | None:
        return self._run.append_output(content) if isinstance(content, str) else content or None

    def _target(self, task: Task, task_id: str, name: str) -> tuple[str, bool]:
        """Where a file goes, and whether the user named that very path."""
        if not is_clean(name):
            raise Refused(f"its worker sent a file named {name!r}, which is outside the sandbox")
        base, rest = match(task, task_id, name)
        if not rest:
            return base, True
        path = os.path.join(base, rest)
        if self._resolve(path)[0] != os.path.join(self._real_folder(base), rest):
            raise Refused(f'"{name}" would be written through a symlink. Name it in "outputs"')
        return path, False

    def _resolve(self, path: str) -> tuple[str, int]:
        """Its real path, and the mode of what is there, or 0."""
        folder, name = os.path.split(path)
        real = os.path.join(self._real_folder(folder), name)
        try:
            if stat.S_ISLNK(mode := os.lstat(real).st_mode):
                mode = os.stat(real := os.path.realpath(real)).st_mode
        except OSError:
            return real, 0
        return real, mode

    def _place(
        self,
        content: bytes | str,
        path: str,
        named: bool,
        owner: Owner,
        copy: bool = False,
    ) -> str:
        """Returns where it went, or nothing if that is no regular file."""
        path = os.path.normpath(path)
        real, mode = self._resolve(path)
        if f"{real}/".startswith(f"{self._run.path}/") or re.search(
            r"\.farm/", real[len(self._directory) :]
        ):
            raise Refused(f'"{path}" is inside a run directory, where no task may write')
        try:
            if mode and not stat.S_ISREG(mode):
                if real != os.devnull:
                    raise Refused(f'cannot write "{path}": something other than a file is there')
                if isinstance(content, str) and not copy:
                    os.unlink(content)
                return ""
            if (free := self._claim(path, real, named, owner)) != path:
                path, real = free, os.path.join(os.path.dirname(real), os.path.basename(free))
            self._move(content, real, copy)
            row = os.fsencode(path), owner.task, owner.loan, _signature(real)
        except OSError as error:
            if error.errno in _DISK_TROUBLE:
                raise
            raise Refused(f'cannot write "{path}": {error.strerror}') from None
        self._db.execute("REPLACE INTO brought VALUES (?, ?, ?, ?)", row)
        return path

    def _claim(self, path: str, real: str, named: bool, owner: Owner) -> str:
        """The path that this task may write, with whatever was there made safe."""
        before = self._last_brought(path)
        keep_old = not named
        if before and before.task == owner.task:
            keep_old = False
        elif before and not before.in_run:
            self._db.delete("results", [before.task])  # should it return, its file is gone
        elif before and owner.replaces:
            keep_old = True
        elif before:
            stem, ending = os.path.splitext(path)
            other = f"{stem}.task-{quote(owner.id, '')}{ending}"
            # One that is to run again gives way, unless the two have been told apart before.
            if before.stands or self._last_brought(other):
                self._note(
                    "renamed",
                    f'Another task brought back "{path}" first, so this is "{other}". '
                    'A task with "replace": true would take its place.',
                )
                beside = os.path.join(os.path.dirname(real), os.path.basename(other))
                return self._claim(other, beside, False, owner)
        if (keep_old or before) and os.path.exists(real):
            is_edited = before and before.signature != _signature(real)
            if keep_old or is_edited:
                self._set_aside(path, real)
        return path

    def _last_brought(self, path: str) -> _Brought | None:
        row = self._db.one(
            f"""SELECT task, signature, position >= ? AND task % {STRIDE} < coalesce(count, 1),
            loan >= ? OR task IN (SELECT task FROM results WHERE results.task = brought.task)
            FROM brought JOIN lines ON line = task / {STRIDE} WHERE path = ?""",
            self._first,
            self._first_loan,
            os.fsencode(path),
        )
        return _Brought(*row) if row else None

    def _set_aside(self, path: str, real: str) -> None:
        name = self._run / f"replaced/{os.path.basename(path) if escapes(path) else path}"
        spare = next(p for n in count() if not os.path.lexists(p := f"{name}.{n}" if n else name))
        os.makedirs(os.path.dirname(spare), exist_ok=True)
        shutil.move(real, spare)
        self._note("replaced", f'A task replaced "{path}". The old one is {spare}.')

    def _move(self, content: bytes | str, real: str, copy: bool) -> None:
        """So that the file appears whole, also on another file system."""
        folder = os.path.dirname(real)
        if isinstance(content, str) and not copy:
            with suppress(OSError):  # the long way shows what is wrong, if anything is
                return os.replace(content, real)
        os.makedirs(folder, exist_ok=True)
        draft = f"{folder}/.farm-{os.urandom(6).hex()}"
        try:
            if isinstance(content, str):
                shutil.copy(content, draft)
            else:
                with open(draft, "wb") as file:
                    file.write(content)
            os.replace(draft, real)
        except OSError:
            with suppress(OSError):
                os.unlink(draft)
            raise
        if isinstance(content, str) and not copy:
            os.unlink(content)

    def _keep_failed(self, parcel: Parcel, task_id: str) -> list[str]:
        folder, kept = self._run / f"failed/task-{quote(task_id, '')[:200]}", []
        for (part, name), content in list(parcel.items.items()):
            if part == OUTPUT and isinstance(content, str):
                del parcel.items[part, name]
                try:
                    if not is_clean(name):
                        raise OSError(errno.EINVAL, name)
                    self._move(content, f"{folder}/{name}", copy=False)
                    kept.append(f"{folder}/{name}")
                except OSError as error:
                    if error.errno in _DISK_TROUBLE:
                        raise
                    os.unlink(content)
        return kept


def _signature(path: str) -> str:
    found = os.stat(path)
    return f"{found.st_size} {found.st_mtime_ns}"
