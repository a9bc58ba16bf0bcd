"""Content that is staged from memory: pickled functions, shared objects and zipped modules."""

from typing import NamedTuple

from ..protocol import BLOB, Entry
from .digests import digest_of


class Blob(NamedTuple):
    entry: Entry
    data: bytes


def blob_of(name: str, data: bytes, kind: int = BLOB) -> Blob:
    return Blob(Entry(name, digest_of(data), len(data), kind), data)
