"""Staged files, kept by content: each is fetched once, in chunks, beside other traffic."""

import os
import shutil
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from farm.host import remove_tree
from farm.protocol import (
    CHUNK_BYTES,
    DIRECTORY,
    WINDOW_BYTES,
    Chunks,
    Entry,
    Fetch,
    unpack_entries,
)

SPARE_BYTES = 1 << 30  # left free for what tasks write, as far as eviction can see to it
MOST_FILES = 200_000  # kept without being needed
WANTS_A_FETCH = 256


@dataclass(slots=True)
class _Download:
    task: int
    size: int | None  # unknown for a directory's listing
    asked: int  # bytes
    got: int


class Cache:
    def __init__(self, directory: str, needed: Callable[[], Iterable[Entry]]) -> None:
        os.mkdir(directory)
        self.directory, self._needed = directory, needed
        self._have: OrderedDict[bytes, None] = OrderedDict()  # the least recently used first
        self._whole: set[bytes] = set()  # directories with all their members here
        self._missing: dict[bytes, deque[bytes]] = {}  # members of the others
        self._downloads: dict[bytes, _Download] = {}
        self._to_ask: deque[bytes] = deque()
        self._in_flight = 0
        self._unchecked_bytes = SPARE_BYTES

    def path(self, digest: bytes) -> str:
        return f"{self.directory}/{digest.hex()}"

    def members(self, directory: Entry) -> list[Entry]:
        return [entry for entry in self.listing(directory) if entry.kind != DIRECTORY]

    def listing(self, directory: Entry) -> list[Entry]:
        """The files below it at any depth, and its empty directories."""
        with open(self.path(directory.digest), "rb") as file:
            return unpack_entries(file.read())

    def obtain(self, task: int, entries: Iterable[Entry]) -> bool:
        """Whether all these are here. Those that are not are asked for, on behalf of `task`."""
        whole = True
        for entry in entries:
            if not self._obtain(task, entry):
                whole = False
            elif entry.kind == DIRECTORY and entry.digest not in self._whole:
                whole &= self._obtain_members(task, entry)
        return whole

    def next_fetch(self) -> Fetch | None:
        if not self._to_ask or self._in_flight >= WINDOW_BYTES // CHUNK_BYTES:
            return None
        wants: list[tuple[int, bytes, int]] = []
        size = 0
        while self._to_ask and size < CHUNK_BYTES and len(wants) < WANTS_A_FETCH:
            digest = self._to_ask[0]
            if download := self._downloads.get(digest):
                wants.append((download.task, digest, download.asked))
                left = CHUNK_BYTES if download.size is None else download.size - download.asked
                size += min(CHUNK_BYTES, left)
                download.asked += CHUNK_BYTES
            if not download or download.asked >= (download.size or 0):
                self._to_ask.popleft()
        self._in_flight += 1
        return Fetch(wants)

    def receive(self, message: Chunks) -> None:
        self._in_flight -= 1
        for digest, offset, data, last in message.chunks:
            download = self._downloads.get(digest)
            if download is None or offset != download.got:
                continue
            if data is None:  # its task has gone to another worker; others will ask again
                self._start_over()
                continue
            self._make_room(len(data))
            download.got += len(data)
            self._write(digest, offset, data, last)
            if last:
                del self._downloads[digest]
                self._have[digest] = None
            elif download.size is None:
                self._to_ask.appendleft(digest)

    def reconnected(self) -> None:
        self._in_flight = 0
        self._start_over()

    def discard(self, digest: bytes) -> None:
        if digest in self._have:
            del self._have[digest]
            with suppress(FileNotFoundError):
                os.unlink(self.path(digest))
            self._whole.clear()
            self._missing.clear()
            if os.path.isdir(laid_out := self.path(digest) + ".d"):
                remove_tree(laid_out)

    def _write(self, digest: bytes, offset: int, data: bytes, last: bool) -> None:
        path = self.path(digest)
        with open(path, "ab" if offset else "wb") as file:
            file.write(data)
        if last:
            os.chmod(path, 0o555)
            backdate(path)

    def _obtain(self, task: int, entry: Entry) -> bool:
        digest = entry.digest
        if digest in self._have:
            self._have.move_to_end(digest)
            return True
        if digest not in self._downloads:
            size = None if entry.kind == DIRECTORY else max(entry.size, 1)
            # A large file goes on from where an earlier session left it.
            resumed = entry.size > CHUNK_BYTES and os.path.exists(self.path(digest))
            got = os.path.getsize(self.path(digest)) if resumed else 0
            self._downloads[digest] = _Download(task, size, asked=got, got=got)
            self._to_ask.append(digest)
        return False

    def _obtain_members(self, task: int, directory: Entry) -> bool:
        missing = self._missing.get(directory.digest)
        if missing is None:
            absent = (m.digest for m in self.members(directory) if not self._obtain(task, m))
            missing = self._missing[directory.digest] = deque(absent)
        while missing and missing[0] in self._have:
            missing.popleft()
        if not missing:
            del self._missing[directory.digest]
            self._whole.add(directory.digest)
        return not missing

    def _start_over(self) -> None:
        self._downloads.clear()
        self._to_ask.clear()
        self._missing.clear()

    def _make_room(self, size: int) -> None:
        self._unchecked_bytes += size + 4096
        if self._unchecked_bytes < SPARE_BYTES // 32:
            return
        self._unchecked_bytes = 0
        if not self._is_short():
            return
        pinned = set()
        for entry in set(self._needed()):
            pinned.add(entry.digest)
            if entry.kind == DIRECTORY and entry.digest in self._have:
                pinned.update(member.digest for member in self.members(entry))
        for digest in [digest for digest in self._have if digest not in pinned]:
            self.discard(digest)
            if not self._is_short():
                break

    def _is_short(self) -> bool:
        return len(self._have) > MOST_FILES or shutil.disk_usage(self.directory).free < SPARE_BYTES


def backdate(path: str) -> None:
    """Set a file's time into the past, so that a change shows however coarse the clock is."""
    past = time.time() - 2
    os.utime(path, (past, past))
