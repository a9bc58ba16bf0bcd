"""Files as numbered lines of UTF-8 text, which every reader starts from."""

import os
from collections.abc import Iterator
from functools import partial
from typing import TextIO

from ..task import MAX_LINE_BYTES, InputError


class Text:
    """A file whose `(number, line)`s can be gone through again and again, one pass at a time.

    Lines come without their endings. What can be read only once, such as a pipe, is first copied
    to a nameless temporary file.
    """

    def __init__(self, path: str, named_at: str = "") -> None:
        self.path = path
        try:
            self._file: TextIO = open(
                0 if path == "-" else path,
                encoding="utf-8-sig",
                errors="surrogateescape",
                closefd=path != "-",
            )
            if path == "-" or not os.path.isfile(path):
                self._copy()
        except OSError as error:
            where = f"{named_at}: cannot read {path}" if named_at else path
            raise InputError(f"{where}: {error.strerror}. Check the path.") from None

    def __enter__(self) -> "Text":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[tuple[int, str]]:
        self._file.seek(0)
        return self._lines()

    def error(self, number: int, message: str) -> InputError:
        return InputError(f"{self.path}:{number}: {message}")

    def _copy(self) -> None:
        from tempfile import TemporaryFile

        copy = TemporaryFile("w+", encoding="utf-8")
        with self._file:
            copy.writelines(line + "\n" for _, line in self._lines())
        self._file = copy

    def _lines(self) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(
            iter(partial(self._file.readline, MAX_LINE_BYTES + 1), ""), 1
        ):
            line = line.rstrip("\n")
            try:
                size = len(line) if line.isascii() else len(line.encode())
            except UnicodeEncodeError:
                size = -1
            if size < 0 or "\0" in line:
                raise self.error(number, "this is not UTF-8 text. Save the file as UTF-8.")
            if size > MAX_LINE_BYTES:
                raise self.error(
                    number,
                    f"the line is longer than {MAX_LINE_BYTES >> 20} MB. "
                    "Write one task a line, and keep bulky data in files.",
                )
            yield number, line


def is_remark(line: str) -> bool:
    """Whether a line is blank or a comment."""
    return line.lstrip()[:1] in "#"


def statements(text: Text) -> Iterator[tuple[int, str]]:
    """Lines as HTCondor reads them: trimmed, without remarks, and joined after a backslash."""
    start, parts = 0, []
    for number, line in text:
        if not is_remark(line):
            start, line = start or number, line.strip(" \t")
            parts.append(line.removesuffix("\\"))
            if line.endswith("\\"):
                continue
        elif line.strip():
            continue
        if whole := "".join(parts).strip(" \t"):
            yield start, whole
        start, parts = 0, []
    if whole := "".join(parts).strip(" \t"):
        yield start, whole
