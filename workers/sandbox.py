"""A task's private directory: laid out from the cache, and searched for what to bring back."""

import errno
import glob
import os
import shutil
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from farm.host import remove_tree
from farm.protocol import DIRECTORY, EXECUTABLE, FILE, PROGRAM, Entry, Recipe

from .cache import Cache, backdate

# Inputs up to both of these are a task's own copies. Larger ones are links into the cache.
MOST_COPIED_BYTES = 16 << 20
MOST_COPIED_FILES = 1000
# A linked directory with more files than this is laid out once, and shared.
MOST_LINKED_FILES = 100
MOST_SPARE = 64  # empty directories that are kept
_PLACED_KINDS = FILE, EXECUTABLE, PROGRAM, DIRECTORY
_laying_out = threading.Lock()


class _Signature(NamedTuple):
    inode: int
    size: int
    mtime_ns: int


class DirectoryPool:
    """Hands out directories for sandboxes, and empties them to be used again.

    Making and removing them would cost a short task a fifth more. None is used again while an
    orphan of an earlier task might still write there.
    """

    def __init__(self, scratch: str, may_have_orphans: Callable[[], bool]) -> None:
        self._names = (f"{scratch}/sandbox{number}" for number in count())
        self._may_have_orphans = may_have_orphans
        self._empty: list[str] = []

    def take(self) -> str:
        return self._empty.pop() if self._empty else next(self._names)

    def give_back(self, base: str, reusable: bool) -> None:
        folders = base, base + ".tmp"
        with suppress(OSError):
            if reusable and len(self._empty) < MOST_SPARE and not self._may_have_orphans():
                for folder in folders:
                    _empty_out(folder)
                self._empty.append(base)
                return
        for folder in folders:
            remove_tree(folder)


class Sandbox:
    def __init__(self, directories: DirectoryPool, cache: Cache, recipe: Recipe) -> None:
        self._directories, self._cache, self._recipe = directories, cache, recipe
        self._base = base = directories.take()
        self._entries = [entry for entry in recipe.files if entry.kind in _PLACED_KINDS]
        inputs = [entry for entry in self._entries if entry.kind != PROGRAM]
        size, files = sum(e.size for e in inputs), sum(e.files for e in inputs)
        self.is_large = size > MOST_COPIED_BYTES or files > MOST_COPIED_FILES
        self._copy = not self.is_large or recipe.sandbox == "copy"
        # Deep enough that a program such as ../bin/model lands inside it too.
        names = recipe.cwd, *(entry.name for entry in self._entries)
        depth = max(name.split("/").count("..") for name in names)
        self.root, self.tmp = base + "/_" * depth, base + ".tmp"
        self.cwd = os.path.join(self.root, recipe.cwd)
        self._staged: dict[str, _Signature | None] = {}
        self._linked: dict[str, bytes] = {}
        self._moved_to = ""

    def build(self) -> None:
        for folder in self.tmp, self.root:
            if not os.access(folder, os.F_OK):
                os.makedirs(folder, 0o755)
        if self._recipe.cwd and not os.path.isabs(self._recipe.cwd):
            os.makedirs(self.cwd, exist_ok=True)
        written = [self._recipe.cwd, *(name for name, _ in self._recipe.outputs or ())]
        for entry in self._entries:
            path = os.path.normpath(f"{self.root}/{entry.name}")
            if entry.kind != DIRECTORY:
                self._place(entry, path)
                continue
            others = [*written, *(other.name for other in self._entries if other is not entry)]
            alone = entry.name != "." and not any(
                f"{o}/".startswith(f"{entry.name}/") for o in others
            )
            if alone and not self._copy and entry.files > MOST_LINKED_FILES:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.symlink(self._lay_out(entry), path)
            else:
                os.makedirs(path, exist_ok=True)
                for member in self._cache.listing(entry):
                    self._place(member, os.path.normpath(f"{path}/{member.name}"))
        for name, is_glob in self._recipe.outputs or ():
            if (folder := os.path.dirname(name)) and not (is_glob and glob.has_magic(folder)):
                os.makedirs(f"{self.root}/{folder}", exist_ok=True)

    def move(self, base: str) -> str:
        """Put it in another place until `move_back`, and return its `cwd` there."""
        os.rename(self._base, base)
        self._moved_to = base
        return self.cwd.replace(self._base, base, 1)

    def move_back(self) -> None:
        if self._moved_to:
            with suppress(OSError):
                os.rename(self._moved_to, self._base)

    def collect(self) -> tuple[dict[str, str], list[str]]:
        """The paths of the files to bring back, by name; and the named outputs that are missing."""
        root, outputs = self.root, self._recipe.outputs
        paths: list[str] = []
        missing = []
        if outputs is None:
            paths += filter(self._is_new, _files_under(root, hidden=False))
        for name, is_glob in outputs or ():
            if is_glob:
                found = (f"{root}/{m}" for m in glob.glob(name, root_dir=root, recursive=True))
                paths += sorted(filter(self._is_new, map(os.path.normpath, found)))
            elif os.path.isdir(path := f"{root}/{name}"):
                paths += _files_under(path, hidden=True)
            elif os.path.isfile(path):
                paths.append(path)
            else:
                missing.append(name)
        return {os.path.normpath(path[len(root) + 1 :]): path for path in paths}, missing

    def modified_cache_files(self) -> list[bytes]:
        """Cached files that the task wrote to through their links, as root can."""
        modified = []
        for path, digest in self._linked.items():
            now, was = _signature(path), self._staged[path]
            if now and was and now != was and now.inode == was.inode:
                modified.append(digest)
        return modified

    def remove(self) -> None:
        # What a call started is no orphan yet, as its warm process lives on.
        self._directories.give_back(self._base, reusable=not self._recipe.function)

    def _place(self, entry: Entry, path: str) -> None:
        if path in self._staged:
            return
        if entry.kind == DIRECTORY:
            os.makedirs(path, exist_ok=True)
            return
        if (folder := os.path.dirname(path)) != self.root:
            os.makedirs(folder, exist_ok=True)
        if self._recipe.sandbox == "copy" or (self._copy and entry.kind != PROGRAM):
            shutil.copyfile(self._cache.path(entry.digest), path)
            if entry.kind != FILE:
                os.chmod(path, 0o755)
            backdate(path)
        else:
            _link(self._cache.path(entry.digest), path)
            self._linked[path] = entry.digest
        self._staged[path] = _signature(path)

    def _lay_out(self, directory: Entry) -> str:
        top = self._cache.path(directory.digest) + ".d"
        with _laying_out:
            if not os.path.exists(top):
                remove_tree(draft := top + ".draft")
                _link_all(self._cache, self._cache.listing(directory), draft)
                os.rename(draft, top)
                for folder, _, _ in os.walk(top):
                    os.chmod(folder, 0o555)
        return top

    def _is_new(self, path: str) -> bool:
        now, was = _signature(path), self._staged.get(path)
        if now and was and path in self._linked:  # others may have changed it through their links
            return now.inode != was.inode
        return now is not None and now != was


def _empty_out(folder: str) -> None:
    """Make a directory as good as new. Raises OSError if it is no longer one, or stays full."""
    mode = os.lstat(folder).st_mode
    if not stat.S_ISDIR(mode):
        raise NotADirectoryError(folder)
    if stat.S_IMODE(mode) != 0o755:
        os.chmod(folder, 0o755)
    for name in os.listdir(folder):
        path = f"{folder}/{name}"
        try:
            os.unlink(path)
        except OSError:
            remove_tree(path)
            if os.path.lexists(path):
                raise


def _link_all(cache: Cache, members: Sequence[Entry], top: str) -> None:
    for folder in {m.name if m.kind == DIRECTORY else os.path.dirname(m.name) for m in members}:
        os.makedirs(f"{top}/{folder}", exist_ok=True)
    for member in members:
        if member.kind != DIRECTORY:
            _link(cache.path(member.digest), f"{top}/{member.name}")


def _link(source: str, path: str) -> None:
    # A hard link, because Python would look for a script's modules beside a symlink's target.
    try:
        os.link(source, path)
    except OSError as error:
        if error.errno not in (errno.EMLINK, errno.EPERM, errno.EOPNOTSUPP):
            raise
        shutil.copy2(source, path)


def _signature(path: str) -> _Signature | None:
    """Return what changes when a regular file does, or None if there is no such file."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    if not stat.S_ISREG(found.st_mode):
        return None
    return _Signature(found.st_ino, found.st_size, found.st_mtime_ns)


def _files_under(top: str, hidden: bool) -> Iterator[str]:
    """List the files at any depth, by name. With `hidden`, also hidden ones and symlinks."""
    to_visit = _entries_backwards(top)
    while to_visit:
        entry = to_visit.pop()
        if hidden or not (entry.name.startswith(".") or entry.name == "__pycache__"):
            if entry.is_dir(follow_symlinks=False):
                to_visit += _entries_backwards(entry.path)
            elif entry.is_file(follow_symlinks=hidden):
                yield entry.path


def _entries_backwards(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        return sorted(listing, key=lambda entry: entry.name, reverse=True)
