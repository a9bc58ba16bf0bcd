"""Users' files by content: digests, remembered by size, times and inode; and the way back."""

import hashlib
import os
import stat
import threading
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakValueDictionary

from ..protocol import CHUNK_BYTES, DIRECTORY, EXECUTABLE, FILE, Entry, pack, unpack_entries
from ..store.files import FileTables, KnownFile
from ..task import RunError
from .digests import DIGEST_BYTES, digest_of


class Chunk(NamedTuple):
    data: bytes
    is_last: bool


def chunk_of(whole: bytes, offset: int) -> Chunk:
    return Chunk(whole[offset : offset + CHUNK_BYTES], offset + CHUNK_BYTES >= len(whole))


class Contents:
    """Several threads may use it at once."""

    def __init__(self, tables: FileTables, run_directory: str, stopped: threading.Event) -> None:
        self._tables, self._run, self._stopped = tables, run_directory, stopped
        self.listing = lru_cache(4)(tables.listing)
        self.members = lru_cache(128)(self._load_members)  # more than one task can name
        self._hashing: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def entry(self, path: str, name: str) -> Entry:
        """Raises OSError if the file or directory cannot be staged."""
        found = os.stat(path)
        if stat.S_ISDIR(found.st_mode):
            return self.directory(name, list(self._walk(path, "", {(found.st_dev, found.st_ino)})))
        if not stat.S_ISREG(found.st_mode):
            raise OSError(0, "it is neither a file nor a directory", path)
        kind = EXECUTABLE if found.st_mode & stat.S_IXUSR else FILE
        return Entry(name, self._digest(path, found), found.st_size, kind)

    def directory(self, name: str, members: list[Entry]) -> Entry:
        digest = digest_of(listing := pack(members))
        self._tables.add_listing(digest, listing)
        return Entry(name, digest, sum(member.size for member in members), DIRECTORY, len(members))

    def flatten(self, directory: Entry) -> list[Entry]:
        """Its members, named as in the directory above it."""
        members = unpack_entries(self.listing(directory.digest))
        named = [member._replace(name=f"{directory.name}/{member.name}") for member in members]
        return named or [Entry(directory.name, b"", 0, DIRECTORY)]

    def read(self, digest: bytes, offset: int) -> Chunk:
        """From any file that still has this content. Raises `RunError` if none has."""
        path = "an input"
        for path, signature, _ in self._tables.with_digest(digest):
            try:
                with open(path, "rb", buffering=0) as file:
                    data = os.pread(file.fileno(), CHUNK_BYTES, offset)
                    found = os.fstat(file.fileno())
                is_whole = not offset and len(data) == found.st_size
                if signature == _signature(found) or digest == (
                    digest_of(data) if is_whole else self._digest(path, found)
                ):
                    return Chunk(data, offset + CHUNK_BYTES >= found.st_size)
            except OSError:
                continue
        raise RunError(f"{path} changed or went away after its task was read, before it was staged")

    def _digest(self, path: str, found: os.stat_result) -> bytes:
        if found.st_size <= CHUNK_BYTES:
            return self._recall_or_hash(path, found)
        with self._hashing.setdefault(path, threading.Lock()):  # so that only one thread reads it
            return self._recall_or_hash(path, found)

    def _recall_or_hash(self, path: str, found: os.stat_result) -> bytes:
        signature, known = _signature(found), self._tables.known(path)
        if known and known.signature == signature:
            return known.digest
        hasher = hashlib.sha256()
        with open(path, "rb", buffering=0) as file:
            while data := file.read(min(found.st_size + 1, CHUNK_BYTES)):
                if self._stopped.is_set():
                    raise RunError("the run was stopped")
                hasher.update(data)
        digest = hasher.digest()[:DIGEST_BYTES]
        # A small file could be written again within one tick of the file system's clock.
        settled = found.st_size > CHUNK_BYTES or time.time() - found.st_ctime > 2
        self._tables.remember(KnownFile(path, signature if settled else "", digest))
        return digest

    def _walk(self, top: str, prefix: str, above: set[tuple[int, int]]) -> Iterator[Entry]:
        with os.scandir(top) as listing:
            children = sorted(listing, key=lambda child: child.name)
        if prefix and not children:
            yield Entry(prefix[:-1], b"", 0, DIRECTORY)
        for child in children:
            if child.is_dir():
                found = child.stat()
                place = found.st_dev, found.st_ino
                if place not in above and not self.is_a_run(child.path):
                    yield from self._walk(child.path, f"{prefix}{child.name}/", above | {place})
            elif child.is_file() and not child.name.startswith(".farm-"):
                yield self.entry(child.path, prefix + child.name)

    def is_brought(self, path: str) -> bool:
        return self._tables.last_brought(os.path.normpath(path)) is not None

    def is_a_run(self, path: str) -> bool:
        """A run directory holds keys, so it is never staged with what surrounds it."""
        return os.path.exists(f"{path}/state.db") and (
            os.path.exists(f"{path}/keys") or os.path.realpath(path) == self._run
        )

    def _load_members(self, digest: bytes) -> frozenset[bytes]:
        return frozenset(entry.digest for entry in unpack_entries(self.listing(digest)))


def _signature(found: os.stat_result) -> str:
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns} {found.st_ino}"
