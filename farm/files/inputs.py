"""Finds the files that a task needs, as entries by content."""

import glob
import os
from collections.abc import Iterable, Iterator
from functools import lru_cache

from msgspec.structs import replace

from ..protocol import DIRECTORY, EXECUTABLE, PROGRAM, STDIN, Entry, pack
from ..software.programs import programs
from ..task import InputError, Task, suggest
from .contents import Contents
from .paths import is_glob, sandbox_name

MOST_ENTRIES = 64  # in a message; more become a listing, which travels as a file does
_NO_ENTRIES = pack([])
_Inputs = tuple[tuple[str | None, str], ...]  # name, if one is given, and source


def has_entries(files: bytes | None) -> bool:
    """Of what `InputFinder.files` gave, which is an empty list if it only looked in vain."""
    return bool(files) and files != _NO_ENTRIES


def may_need_files(task: Task) -> bool:
    """Whether `InputFinder.files` would have anything to look at."""
    return bool(task.inputs or task.stdin or task.cwd or task.call or programs(task.cmd or "", ""))


def files_vary(task: Task) -> bool:
    """Whether the members of an array may have different programs, inputs or stdin."""
    found = programs(task.cmd, task.cwd or "") if task.cmd else task.call
    return not task.literal and "{index}" in repr((found, task.inputs, task.stdin, task.cwd))


def has_same_programs(contents: Contents, directory: str, entries: Iterable[Entry]) -> bool:
    try:
        return all(
            contents.entry(os.path.join(directory, entry.name), "").digest == entry.digest
            for entry in entries
            if entry.kind == PROGRAM
        )
    except OSError:
        return False


class InputFinder:
    """Looks at each path once, so make a new one to see changes."""

    def __init__(self, contents: Contents, directory: str) -> None:
        self.contents, self.directory = contents, directory
        self._resolve = lru_cache(256)(self._resolve_anew)
        self._entry = lru_cache(256)(self._entry_anew)
        self._modules = lru_cache(64)(self._local_modules)

    def files(self, task: Task) -> bytes:
        """Its programs, inputs and stdin as packed entries; empty if it has none."""
        cwd = task.cwd or ""
        found = programs(task.cmd, cwd) if task.cmd else self._modules(task.call or "", cwd)
        if cwd and not task.is_sandboxed and not os.path.isabs(cwd):
            self._require_directory(cwd)
        if not (found or task.inputs or task.stdin):
            return b""
        if isinstance(task.inputs, dict):
            inputs: _Inputs = tuple(task.inputs.items())
        else:
            inputs = tuple((None, source) for source in task.inputs or ())
        return self._resolve(tuple(found), inputs, task.stdin)

    def watched(self, task: Task) -> bytes:
        """As `files`, for a task with `after`. One that may replace the files of earlier tasks is
        not judged by those, since they need not be what it read any more."""
        if task.replace and task.inputs:
            pairs = task.inputs if isinstance(task.inputs, dict) else {p: p for p in task.inputs}
            kept = {
                name: path for name, path in pairs.items() if not self.contents.is_brought(path)
            }
            task = replace(task, inputs=kept if isinstance(task.inputs, dict) else list(kept))
        return self.files(task)

    def entries(self, sources: Iterable[str], strict: bool = True) -> list[Entry]:
        """As for a list of inputs. Unless `strict`, of two with one name the later is taken."""
        if not strict:
            sources = {sandbox_name(path, self.directory): path for path in sources}.values()
        return self._compact(list(self._inputs(tuple((None, s) for s in sources)).values()))

    def _resolve_anew(
        self, found: tuple[tuple[str, bool], ...], inputs: _Inputs, stdin: str | None
    ) -> bytes:
        entries, own = self._inputs(inputs), []
        folders = tuple(f"{e.name}/" for e in entries.values() if e.kind == DIRECTORY)
        for path, sure in dict(found).items():
            if path in entries and entries[path].kind != DIRECTORY:
                entries[path] = entries[path]._replace(kind=EXECUTABLE)
            elif path.startswith(folders) or "./" in folders:
                if source := self._within(path, inputs):
                    own.append(self._entry(source, "program")._replace(name=path, kind=PROGRAM))
            elif sure or os.path.isfile(os.path.join(self.directory, path)):
                entry = self._entry(path, "program")
                if entry.kind != DIRECTORY:
                    own.append(entry._replace(name=path, kind=PROGRAM))
        if stdin and stdin != os.devnull:
            if (entry := self._entry(stdin, "stdin")).kind == DIRECTORY:
                raise InputError(f'stdin "{stdin}" is a directory')
            own.append(entry._replace(kind=STDIN))
        return pack([*own, *self._compact(list(entries.values()))])

    def _within(self, path: str, inputs: _Inputs) -> str | None:
        """The source of a program that lies in a staged directory."""
        for name, source in inputs:
            rest = os.path.relpath(path, name or sandbox_name(source, self.directory))
            if os.path.isfile(os.path.join(self.directory, source, rest)) and rest[:3] != "../":
                return os.path.join(source, rest)
        return path if os.path.isfile(os.path.join(self.directory, path)) else None

    def _inputs(self, inputs: _Inputs) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for name, source in inputs:
            for path in (source,) if name else self._matches(source):
                place = os.path.normpath(name) if name else sandbox_name(path, self.directory)
                entry = self._entry(path, "input")._replace(name=place)
                key = f"./{entry.digest.hex()}" if place == "." else place  # their contents merge
                if entries.setdefault(key, entry) != entry:
                    raise InputError(
                        f'two inputs would both be "{place}" in the sandbox. Name them, as in '
                        f'"inputs": {{"NAME": "{path}"}}'
                    )
        return entries

    def _matches(self, source: str) -> list[str]:
        if not is_glob(source) or os.path.lexists(os.path.join(self.directory, source)):
            return [source]
        paths = sorted(glob.glob(source, root_dir=self.directory, recursive=True))
        runs = tuple(
            f"{p}/" for p in paths if self.contents.is_a_run(os.path.join(self.directory, p))
        )
        if paths := [path for path in paths if not f"{path}/".startswith(runs)]:
            return paths
        raise InputError(f'input "{source}" matches nothing in {self.directory}')

    def _compact(self, entries: list[Entry]) -> list[Entry]:
        files = [entry for entry in entries if entry.kind != DIRECTORY]
        folders = [entry for entry in entries if entry.kind == DIRECTORY]
        if len(entries) <= MOST_ENTRIES:
            return entries
        if len(folders) > MOST_ENTRIES:
            files += [member for folder in folders for member in self.contents.flatten(folder)]
            folders = []
        return [*folders, self.contents.directory(".", files)]

    def _entry_anew(self, path: str, role: str) -> Entry:
        whole = os.path.join(self.directory, path)
        try:
            return self.contents.entry(whole, "")
        except FileNotFoundError:
            raise InputError(f'{role} "{path}" does not exist.{self._advice(path)}') from None
        except RecursionError:
            raise InputError(f'{role} "{path}" has directories nested too deeply') from None
        except OSError as error:
            raise InputError(
                f'{role} "{path}": cannot read {error.filename}: {error.strerror}'
            ) from None

    def _require_directory(self, cwd: str) -> None:
        if not os.path.isdir(os.path.join(self.directory, cwd)):
            raise InputError(f'cwd "{cwd}" is not a directory.{self._advice(cwd)}')

    def _advice(self, path: str) -> str:
        folder, name = os.path.split(path)
        if " " in path and os.path.exists(os.path.join(self.directory, path.split()[0])):
            return " A list is not split into words: give one item a word, or use a shell."
        if "{index}" in path:
            return ' {index} is replaced only in a task with a "count".'
        near = glob.glob("*", root_dir=os.path.join(self.directory, folder))[:5000]
        return suggest(name, near) or (
            f' Paths start at {self.directory}; if a task makes it, name that task in "after".'
        )

    def _local_modules(self, call: str, cwd: str) -> list[tuple[str, bool]]:
        top = os.path.normpath(os.path.join(cwd, call.partition(":")[0].partition(".")[0]))
        return [] if os.path.isabs(top) else [(path, False) for path in self._python_files(top)]

    def _python_files(self, top: str) -> Iterator[str]:
        yield f"{top}.py"
        yield from sorted(
            glob.glob(f"{glob.escape(top)}/**/*.py", root_dir=self.directory, recursive=True)
        )
