"""Readers: each turns one kind of file into the same `Line`s, and checks only its syntax."""

import os
import re
from collections.abc import Iterator
from importlib import import_module

from ..task import InputError, Line
from .text import Text, is_remark

TYPES = ("jsonl", "lines", "submit", "dag")

_ENDINGS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".sub": "submit",
    ".submit": "submit",
    ".dag": "dag",
}

# A line of bash can start with a bracket too: `{ a; b; }`, `[ -f x ] && a`.
_JSON = r"""\s*(\[\s*)?\{(["'}]|\s*$|\s*["']?\w+["']?\s*:)|\s*\[(["\]]|\s*$)"""

# Statements that make no sense as commands. `node`, `script` and `env` do, and are left out.
_STATEMENT = r"""(?ix) \s* (?:
    (?P<dag> (job | splice | (?-i:NODE|FINAL)) \s+ \S+ \s+ \S+
            (\s+ (dir \s+ \S+ | noop | done))* \s* $
        | subdag \s+ external \s | parent \s .* \s child \s | submit-description \s
        | include \s+ [^\s:]+ \s* $ | vars \s+ \S+ \s+ \w+ \s* = \s* " )
  | (?P<submit> executable \s* = \s* \S* \s* $ | (executable | universe | arguments) \s+ =
        | queue (\s+ (\d+ | \$\(\w+\)))? (\s* $ | [\w\s,]* \s (in | from | matching) \b) ) )
"""


def read(path: str, kind: str | None = None) -> Iterator[Line]:
    """The items of a task file. `-` is standard input; `kind` is one of `TYPES`."""
    with Text(path) as text:
        yield from import_module(f".{kind or _kind(text)}", __name__).read(text)


def _kind(text: Text) -> str:
    ending = os.path.splitext(text.path)[1].lower()
    if ending in _ENDINGS:
        return _ENDINGS[ending]
    if ending in (".csv", ".tsv"):
        raise InputError(
            f"{text.path}: a table needs a command: farm run --each {text.path} -- ./program "
            "{COLUMN}. If its lines are commands, add --type lines."
        )
    if re.match(_JSON, next((line for _, line in text if not is_remark(line)), "")):
        return "jsonl"
    statement = re.compile(_STATEMENT).match
    for _, line in text:
        if found := statement(line):
            return "dag" if found["dag"] else "submit"
    return "lines"
