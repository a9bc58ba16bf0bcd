"""The file in which `farm add` hands its lines to a master."""

from collections.abc import Iterable, Iterator

import msgspec

from ..task import InputError, Limits, Line, Task


def write_spool(path: str, lines: Iterable[Line]) -> None:
    with open(path, "wb") as file:
        for line in lines:
            if not isinstance(item := line.item, Task | Limits):
                raise InputError(f"{line.origin}: a live run's pilots cannot be changed")
            items = (item, None) if isinstance(item, Task) else (None, item)
            file.write(msgspec.json.encode((line.file, line.number, *items)) + b"\n")


def read_spool(path: str) -> Iterator[Line]:
    decode = msgspec.json.Decoder(tuple[str, int, Task | None, Limits | None]).decode
    with open(path, "rb") as file:
        for name, number, task, limits in map(decode, file):
            yield Line(name, number, task or limits or Limits({}))
