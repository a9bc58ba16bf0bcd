"""Puts what an accepted attempt brought back in its place, without losing another file."""

import errno
import os
import re
import shutil
import stat
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import NamedTuple
from urllib.parse import quote

from msgspec import Struct

from ..placeholders import destination
from ..protocol import STDERR, STDOUT, VALUE, Cause, Entry, Failure, Outcome, pack
from ..store.directory import RunDirectory, Stream
from ..store.store import Store
from ..task import RunError, Task
from .contents import Contents
from .destinations import Refused, is_clean, match
from .diagnosis import cause_of, diagnose
from .inputs import has_same_programs
from .paths import escapes
from .uploads import Upload

# These stop the run. Any other error fails only the task whose file met it.
_DISK_TROUBLE = errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.EFBIG, errno.EMFILE


class Returned(Struct):
    """An attempt, and what it was lent as."""

    outcome: Outcome
    upload: Upload
    id: str
    task: Task
    inputs: Sequence[Entry] = ()
    stores_value: bool = True


class Placed(Struct):
    """What is to be recorded of it."""

    outcome: Outcome
    stdout: Stream = None
    stderr: Stream = None
    value: Stream = None
    files: bytes | None = None  # packed paths
    cause: int | None = None
    is_reusable: bool = True  # not if its program changed while it may have been running


class _Target(NamedTuple):
    path: str
    is_named: bool  # the user gave this very path, and so expects it to be replaced


class Placer:
    """Several threads may place at once."""

    def __init__(
        self,
        store: Store,
        run: RunDirectory,
        contents: Contents,
        directory: str,
        note: Callable[[str, str], None],
    ) -> None:
        self._store, self._run, self._contents = store, run, contents
        self._directory, self._note = directory, note
        self._claiming = threading.Lock()

    def place_all(self, attempts: Iterable[Returned]) -> list[Placed]:
        """Raises only what should stop the run: `OSError` for a disk, and `RunError`."""
        all_placed, unchanged = [], None
        for returned in attempts:
            placed = self._place_attempt(returned)
            ran_in_place = returned.inputs and not returned.outcome.sandboxed
            if ran_in_place and returned.inputs is not unchanged:
                if has_same_programs(self._contents, self._directory, returned.inputs):
                    unchanged = returned.inputs
                else:
                    placed.is_reusable = False
            all_placed.append(placed)
        return all_placed

    def _place_attempt(self, returned: Returned) -> Placed:
        outcome, streams = returned.outcome, returned.upload.streams
        failure, paths, task = outcome.failure, list[str](), returned.task
        if not (failure or streams or returned.upload.files or task.stdout or task.stderr):
            return Placed(outcome)
        try:
            if not failure:
                self._place_outputs(returned, paths)
            self._place_streams(returned, paths)
        except Refused as error:
            failure = (failure or Failure(Cause.OUTPUT, str(error)))._replace(certain=True)
        if failure:
            paths += self._keep_failed(returned)
        placed = Placed(outcome, self._keep(streams.get(STDOUT)), self._keep(streams.get(STDERR)))
        if isinstance(value := streams.get(VALUE), str) and not returned.stores_value:
            with open(value, "rb") as file:
                os.unlink(value)
                value = file.read()
        placed.value = self._keep(value)
        placed.files = pack(paths) if paths else None
        if failure:
            said = b"".join(self._run.read_stream(placed.stderr, tail=4096))
            advice = diagnose(outcome, said, returned.inputs, self._directory)
            placed.cause = cause_of(failure, advice, said)
            failure = failure._replace(text=failure.text + advice)
        placed.outcome = outcome._replace(failure=failure, pieces=())
        return placed

    def _place_outputs(self, returned: Returned, paths: list[str]) -> None:
        files = returned.upload.files
        targets = {name: self._target(returned, name) for name in files}  # all, before any is moved
        for name, target in targets.items():
            paths += self._place(files[name], target, returned)
            del files[name]

    def _place_streams(self, returned: Returned, paths: list[str]) -> None:
        """A failure's streams are also kept in the run directory, so they are copied."""
        task, streams = returned.task, returned.upload.streams
        for path, part in {task.stderr: STDERR, task.stdout: STDOUT}.items():
            if path:
                target = _Target(destination(task, path, returned.id), is_named=True)
                content = streams.get(part, b"")
                if returned.outcome.failure and isinstance(content, str):
                    content = shutil.copy(content, self._run.new_incoming())
                paths += self._place(content, target, returned)
                if not returned.outcome.failure:
                    streams.pop(part, None)

    def _keep(self, content: bytes | str | None) -> Stream:
        return self._run.append_output(content) if isinstance(content, str) else content or None

    def _keep_failed(self, returned: Returned) -> list[str]:
        folder, kept = self._run / f"failed/task-{quote(returned.id, '')[:200]}", []
        for name, content in returned.upload.files.items():
            with suppress(Refused), _refusing(name):
                if is_clean(name):
                    path = f"{folder}/{name}"
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    os.replace(content, path)
                    kept.append(path)
            with suppress(FileNotFoundError):
                os.unlink(content)
        return kept

    def _target(self, returned: Returned, name: str) -> _Target:
        if not is_clean(name):
            raise Refused(f"its worker sent a file named {name!r}, which is outside the sandbox")
        with _refusing(name):
            base, rest = match(returned.task, returned.id, name)
            if not rest:
                return _Target(base, is_named=True)
            path = os.path.join(base, rest)
            if self._resolve(path)[0] != os.path.join(self._real_folder(base), rest):
                raise Refused(f'"{name}" would be written through a symlink. Name it in "outputs"')
        return _Target(path, is_named=False)

    def _real_folder(self, path: str) -> str:
        return os.path.realpath(os.path.join(self._directory, path))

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

    def _place(self, content: bytes | str, target: _Target, owner: Returned) -> list[str]:
        """Moves a file, or writes bytes. Returns where it went, unless that is /dev/null."""
        path = os.path.normpath(target.path)
        with _refusing(path):
            real, mode = self._resolve(path)
            below = real[len(self._directory) :]
            if f"{real}/".startswith(f"{self._run.path}/") or re.search(r"\.farm/", below):
                raise Refused(f'"{path}" is inside a run directory, where no task may write')
            if real == os.devnull:
                if isinstance(content, str):
                    os.unlink(content)
                return []
            if mode and not stat.S_ISREG(mode):
                raise Refused(f'cannot write "{path}": something other than a file is there')
            if isinstance(content, bytes):
                data, content = content, self._run.new_incoming()
                with open(content, "wb") as file:
                    file.write(data)
            if not os.path.isdir(folder := os.path.dirname(real)):
                os.makedirs(folder, exist_ok=True)
            try:
                return [self._rename(content, path, real, target.is_named, owner)]
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
            with _copy_into(folder, content) as draft:  # which may take long, and claims nothing
                return [self._rename(draft, path, real, target.is_named, owner)]

    def _rename(self, source: str, path: str, real: str, is_named: bool, owner: Returned) -> str:
        """Makes the file appear whole, at `path` or else beside it. Returns where."""
        with self._claiming:
            free = self._claim(path, real, is_named, owner)
            if free != path:
                real = os.path.join(os.path.dirname(real), os.path.basename(free))
            os.replace(source, real)
            outcome = owner.outcome
            self._store.files.set_brought(free, outcome.task, outcome.loan, _signature(real))
        if free != path:
            self._note(
                "renamed",
                f'Another task brought back "{path}" first, so this is "{free}". '
                'A task with "replace": true would take its place.',
            )
        return free

    def _claim(self, path: str, real: str, is_named: bool, owner: Returned) -> str:
        """The path that this task may write, with whatever was there made safe."""
        files = self._store.files
        before = files.last_brought(path)
        keep_old = not is_named
        if before and before.task == owner.outcome.task:
            keep_old = False
        elif before and not before.in_run:
            self._store.attempts.drop_results([before.task])  # should it return, its file is gone
        elif before and owner.task.replace:
            keep_old = True
        elif before:
            stem, ending = os.path.splitext(path)
            other = f"{stem}.task-{quote(owner.id, '')}{ending}"
            # One that is to run again gives way, unless the two have been told apart before.
            if before.stands or files.last_brought(other):
                beside = os.path.join(os.path.dirname(real), os.path.basename(other))
                return self._claim(other, beside, is_named=False, owner=owner)
        if (keep_old or before) and os.path.exists(real):
            is_edited = before and before.signature != _signature(real)
            if keep_old or is_edited:
                self._set_aside(path, real)
        return path

    def _set_aside(self, path: str, real: str) -> None:
        name = self._run / f"replaced/{os.path.basename(path) if escapes(path) else path}"
        spare = next(p for n in count() if not os.path.lexists(p := f"{name}.{n}" if n else name))
        os.makedirs(os.path.dirname(spare), exist_ok=True)
        shutil.move(real, spare)
        self._note("replaced", f'A task replaced "{path}". The old one is {spare}.')


@contextmanager
def _copy_into(folder: str, source: str) -> Iterator[str]:
    """Gives a hidden copy on another file system. Once that has been used, `source` is removed."""
    draft = f"{folder}/.farm-{os.urandom(6).hex()}"
    try:
        yield shutil.copy(source, draft)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise
    os.unlink(source)


@contextmanager
def _refusing(path: str) -> Iterator[None]:
    """Turns whatever goes wrong with one file into a failure of its task."""
    try:
        yield
    except (Refused, RunError):
        raise
    except Exception as error:
        if getattr(error, "errno", None) in _DISK_TROUBLE:
            raise
        said = getattr(error, "strerror", None) or repr(error)
        raise Refused(f'cannot write "{path}": {said}') from None


def _signature(path: str) -> str:
    found = os.stat(path)
    return f"{found.st_size} {found.st_mtime_ns}"
