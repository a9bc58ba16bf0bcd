"""Answers a worker's request for the files of its tasks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..protocol import CHUNK_BYTES, DIRECTORY, Chunks, Entry, Fetch
from .contents import Chunk, Contents, chunk_of


class Allowed(NamedTuple):
    """All that may be fetched on behalf of one task."""

    entries: Sequence[Entry]
    blobs: Mapping[bytes, bytes] = {}  # those that are in memory, by digest


def serve(contents: Contents, fetch: Fetch, allowed: Mapping[int, Allowed]) -> Chunks:
    """What is not allowed, or is more than a worker would ask for at once, is answered None."""
    chunks: list[tuple[bytes, int, bytes | None, bool]] = []
    size = 0
    for task, digest, offset in fetch.wants:
        chunk = None
        if size < 2 * CHUNK_BYTES and offset >= 0 and task in allowed:
            chunk = _read(contents, allowed[task], digest, offset)
        chunks.append((digest, offset, *chunk) if chunk else (digest, offset, None, False))
        size += len(chunk.data) if chunk else 0
    return Chunks(chunks)


def _read(contents: Contents, allowed: Allowed, digest: bytes, offset: int) -> Chunk | None:
    if digest in allowed.blobs:
        return chunk_of(allowed.blobs[digest], offset)
    for entry in allowed.entries:
        if entry.digest == digest and entry.kind == DIRECTORY:
            return chunk_of(contents.listing(digest), offset)
        if entry.digest == digest:
            return contents.read(digest, offset)
    for entry in allowed.entries if digest else ():
        if entry.kind == DIRECTORY and digest in contents.members(entry.digest):
            return contents.read(digest, offset)
    return None
