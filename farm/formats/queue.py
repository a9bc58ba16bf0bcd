"""The `queue` statement of a submit file: how many jobs, and each one's items."""

import os
import re
from collections.abc import Iterable, Iterator

from ..task import MAX_COUNT
from .macros import Macros, Refusal, evaluate, inside, library
from .text import Text

_MODE = re.compile(
    r"(?i)(?:^|\s)(in|from|matching(?:\s+(?:files|dirs|any)\b)?)(?=[\s(\[]|$)"
    r"\s*(?:\[(-?\d*:-?\d*(?::\d*)?)\])?\s*"
)
_NAMES = re.compile(r"(?:\b[A-Za-z_][\w.]*\b[\s,]*)*$")
_BETWEEN_ITEMS = re.compile(r"[, \t][ \t]*")


class Queue:
    """`count` jobs for each row of `items`. With no `names` there is one row, and it is empty."""

    def __init__(self, macros: Macros, statement: str, directory: str, origin: str) -> None:
        first, newline, listed = statement.partition("\n")
        macros.set("queue_statement", first)
        head = macros.expand("queue_statement")
        self._directory, self._origin = directory, origin
        self.names: list[str] = []
        if mode := _MODE.search(head):
            self._mode, self._slice = mode[1].lower(), mode[2]
            self._source = head[mode.end() :] + newline + listed
            head = head[: mode.start()]
            names = _NAMES.findall(head)[0]
            self.names = names.lower().replace(",", " ").split() or ["item"]
            head = head.removesuffix(names)
        count = int(head) if head.isdecimal() else evaluate(head) if head.strip() else 1
        if type(count) is not int or not 0 <= count <= MAX_COUNT:
            raise Refusal(
                "",
                f'"{head.strip()}" is not a count from 0 to {MAX_COUNT:,}. Write queue [COUNT] '
                "[NAMES in|from|matching ITEMS].",
            )
        self.count = count

    def items(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's number, and a value for each name. The last name takes the rest of the row."""
        if not self.names:
            yield 0, []
            return
        rows: Iterable[tuple[int, str]] = enumerate(filter(None, map(str.strip, self._rows())))
        if self._slice:
            start, stop, step = (int(n) if n else None for n in f"{self._slice}:".split(":")[:3])
            rows = list(rows)[start : stop : step or 1]
        more = len(self.names) - 1
        for number, row in rows:
            values = _BETWEEN_ITEMS.split(row, more) if more else [row]
            yield number, values + [""] * (len(self.names) - len(values))

    def _rows(self) -> Iterator[str]:
        # The library holds all the rows of a `from` in memory, and fails on a blank one.
        if self._mode == "from" and self._source.startswith("("):
            yield from self._source[1:].removesuffix(")").split("\n")
        elif self._mode == "from" and not self._source.endswith("|"):
            with Text(os.path.join(self._directory, self._source), self._origin) as text:
                yield from (line for _, line in text)
        else:
            try:
                with inside(self._directory):
                    items = library().Submit(f"queue x {self._mode} {self._source}").itemdata()
            except ValueError as error:
                raise Refusal("", f"HTCondor cannot list the items: {error}.") from None
            yield from (item["x"] for item in items or ())
