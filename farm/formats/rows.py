"""Parameter tables: where the header is, what separates the cells, and the rows below."""

import csv
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any
from unicodedata import normalize

from ..task import MAX_LINE_BYTES, InputError
from .text import Text, is_remark

MAX_TITLE_LINES = 100

_SEPARATORS = ("\t", ";", ",")
_UNSPLIT = "\x1f"  # For a table of one column, whose cells may hold any of the above.


class Table:
    """The column `names` of a file, and its rows as `(line number, cells)`.

    `is_used` tells the names that the command asks for, and so finds the header. Without it there
    is none: `names` are empty, and the command needs at least `width` columns. The header
    `is_doubtful` if it was taken to be below a title with no name to go by.
    """

    def __init__(
        self, text: Text, sep: str | None, is_used: Callable[[str], bool] | None, width: int = 1
    ) -> None:
        csv.field_size_limit(MAX_TITLE_LINES * (MAX_LINE_BYTES + 1))
        self.text = text
        self.header_line = 0
        self.is_doubtful = self._padded = False
        filled = ((number, line) for number, line in text if line.strip(' \t,;"'))
        head = list(islice(filled, MAX_TITLE_LINES))
        if not head:
            raise InputError(f"{text.path}: the table is empty. Write one row a task.")
        if is_used:
            self._header = self._find_header(head, sep, is_used)
            self._kept = [index for index, name in enumerate(self._header) if name]
        else:
            plain = [line for _, line in head if not is_remark(line)] or [head[0][1]]
            self._sep = sep or _separator(plain, " " if width > 1 else _UNSPLIT)
            seconds = [row[1] for row in _reader(plain, self._sep) if len(row) > 1]
            self._padded = bool(seconds) and all(cell.startswith(" ") for cell in seconds)
            self._header = [""] * len(next(_reader(plain, self._sep, self._padded)))
            self._kept = list(range(len(self._header)))
            if len(self._kept) > 2 and any(seconds) and self._sep not in plain[0].rstrip(self._sep):
                raise text.error(
                    next(number for number, line in head if line == plain[0]),
                    "this looks like a title, which a table without a header cannot have. Delete "
                    'it, or write its empty cells as "".',
                )
        self.names = [self._header[index] for index in self._kept]

    def _find_header(
        self, head: list[tuple[int, str]], sep: str | None, is_used: Callable[[str], bool]
    ) -> list[str]:
        def merit(candidate: tuple[int, str, str]) -> tuple[int, ...]:
            number, line, separator = candidate
            names = _names(line, separator)
            # A title or a comment may name columns too, but in prose.
            used = len(set(filter(is_used, names)))
            return used, separator != " ", not is_remark(line), -number, len(names) > 1

        separators = [sep] if sep else [_UNSPLIT, *_SEPARATORS, " "]
        best = max(((*row, each) for row in head for each in separators), key=merit)
        self.header_line, line, self._sep = best
        if not merit(best)[0]:
            # No name to go by. A lone cell above wider rows is a title, or the only column.
            below = [row for row in head if row[0] > self.header_line and not is_remark(row[1])]
            wider = [row for row in below if len(_split(row[1], sep or _separator([row[1]]))) > 1]
            if wider and sum(map(bool, _names(line, self._sep))) == 1:
                self.header_line, line = wider[0]
                self._sep, self.is_doubtful = sep or _separator([line]), True
        self._padded = any(cell != cell.strip() for cell in _split(line, self._sep))
        return _names(line, self._sep)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        width, kept = self._kept[-1] + 1, self._kept
        line = ""
        lines = (line := row[1] for row in islice(self.text, self.header_line, None))
        reader = _reader(lines, self._sep, self._padded, strict=True)
        end = self.header_line
        try:
            for cells in reader:
                number, end = end + 1, self.header_line + reader.line_num
                if self._padded:
                    cells = [cell.strip() for cell in cells]
                if not "".join(cells).strip():
                    continue
                fits = len(cells) == width or (len(cells) > width and not any(cells[width:]))
                if is_remark(line) and number == end and self._is_comment(number, cells, fits):
                    continue
                if not fits:
                    raise self.text.error(
                        number,
                        f"expected {width} cells in the row, but found {len(cells)}. Put a cell "
                        f"that holds {self._sep!r} in double quotes, or name another --sep.",
                    )
                if width > 1 and cells == self._header:
                    raise self.text.error(number, "the header is repeated. Delete this row.")
                yield number, cells if len(cells) == len(kept) else [cells[i] for i in kept]
        except csv.Error as error:
            raise self.text.error(
                end + 1,
                f"a quoted cell does not end properly ({error}). Close it, and write a double "
                'quote inside it as "".',
            ) from None

    def _is_comment(self, number: int, cells: list[str], fits: bool) -> bool:
        """For a row that starts with a bare `#`, which `#ff0000` does too."""
        if fits and cells[0].lstrip()[1:2].strip():
            return False
        if fits and (len(cells) == 1 or any(cells[1:])):
            raise self.text.error(
                number,
                "this could be a comment or a row. Delete it, or put its first cell in double "
                "quotes.",
            )
        return True


def _reader(lines: Iterable[str], sep: str, padded: bool = False, strict: bool = False) -> Any:
    spaces = sep == " "
    ended = ((line.replace("\t", " ").strip() if spaces else line) + "\n" for line in lines)
    return csv.reader(ended, delimiter=sep, skipinitialspace=padded or spaces, strict=strict)


def _split(line: str, sep: str, padded: bool = False) -> list[str]:
    return list(next(_reader([line], sep, padded)))


def _names(line: str, sep: str) -> list[str]:
    return [normalize("NFC", cell.strip()) for cell in _split(line.removeprefix("#"), sep, True)]


def _separator(lines: list[str], otherwise: str = _UNSPLIT) -> str:
    """The separator of the first line. Of several, one that splits all the lines alike."""
    widths = {sep: [len(row) for row in _reader(lines, sep)] for sep in _SEPARATORS}
    present = [sep for sep in _SEPARATORS if widths[sep][0] > 1]
    even = [sep for sep in present if len(set(widths[sep])) == 1]
    return [*even, *present, otherwise][0]
