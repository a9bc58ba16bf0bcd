"""Sweeps: a command with `{NAME}`s in it, once for each row of a table or a product of tables."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from unicodedata import normalize

from msgspec.structs import replace

from ..task import InputError, Line, Task, column_variable, suggest
from .rows import Table
from .spreadsheet import results_csv
from .text import Text

__all__ = ["results_csv", "sweep"]

# `{{word}}` is the way to write `{word}`. Braces that hold no column and no plain name stay.
_BRACES = re.compile(r"\{(\{[\w-]+\})\}|(?<!\$)\{([^{}]+)\}")
_NAME = re.compile(r"\w[\w-]*")
_LATER = re.compile(r"(?<!\$)\{(?:index|attempt|id)\}")  # What the run itself replaces.
_SHELLS = {"sh", "bash", "dash", "ash", "ksh", "zsh", "csh", "tcsh", "fish"}


def sweep(tables: list[str], template: Task, sep: str | None) -> Iterator[Line]:
    """A task for each combination of rows, the last table's changing fastest."""
    if not tables:
        yield Line("--count", 0, template)
        return
    sep = {"\\t": "\t", "tab": "\t", "space": " "}.get(sep or "", sep)
    if sep is not None and (len(sep) != 1 or sep in '"\r\n'):
        raise InputError(f"--sep cannot be {sep!r}. Give one character, tab or space.")
    command = _Command(template)
    with ExitStack() as stack:
        is_used = None if command.width else command.uses
        width = command.width if len(tables) == 1 else 1
        first, *others = opened = [
            Table(stack.enter_context(Text(path)), sep, is_used, width) for path in tables
        ]
        command.bind(opened)
        tails: list[list[list[str]]] = [[cells for _, cells in table] for table in others]
        for number, cells in first:
            for row in _product(cells, tails) if tails else (cells,):
                try:
                    yield Line(tables[0], number, command.task(row))
                except InputError as error:
                    raise first.text.error(number, str(error)) from None


def _product(start: list[str], tables: list[list[list[str]]]) -> Iterator[list[str]]:
    for cells in tables[0]:
        yield from _product(start + cells, tables[1:]) if tables[1:] else (start + cells,)


class _Command:
    """The template's words (command, inputs, stdout), and the columns that they ask for."""

    def __init__(self, template: Task) -> None:
        assert isinstance(template.cmd, list)
        self.template, self.cmd = template, template.cmd
        self.inputs_end = len(self.cmd) + len(template.inputs or ())
        self.words = [*self.cmd, *(template.inputs or ()), *filter(None, [template.stdout])]
        self.braced = {name.casefold() for word in self.words for name in _braced(word)}
        self.variables = re.findall(r"\bFARM_COL_\w+", " ".join(self.cmd))
        names = [name for name in self.braced if _NAME.fullmatch(name)]
        names = [name for name in names if not _LATER.fullmatch(f"{{{name}}}")]
        names += [variable.removeprefix("FARM_COL_") for variable in self.variables]
        # How many numbered columns it needs, or 0 if it goes by a header.
        is_numbered = names and all(re.fullmatch("[0-9]{1,3}", name) for name in names)
        self.width = max(map(int, names)) if is_numbered else 0

    def uses(self, name: str) -> bool:
        return name.casefold() in self.braced or column_variable(name) in self.variables

    def column(self, name: str) -> int | None:
        """Letter case matters only where it must: `{id}` is not the column ID."""
        if name in self.names:
            return self.names.index(name)
        alike = [n for n, other in enumerate(self.names) if other.casefold() == name.casefold()]
        return alike[0] if len(alike) == 1 and not _LATER.fullmatch(f"{{{name}}}") else None

    def bind(self, tables: list[Table]) -> None:
        """Check the words against the tables' columns, and make them `str.format` strings."""
        self.names: list[str] = []
        for table in tables:
            for name in table.names:
                if name in self.names and self.uses(name):
                    raise table.text.error(
                        table.header_line, f'there are two columns "{name}". Rename one.'
                    )
                while name in self.names:
                    name += "_"
                self.names.append(name or str(len(self.names) + 1))
        self.check_names(f"{tables[0].text.path}:{tables[0].header_line or 1}")
        for table in tables:
            if table.is_doubtful:
                raise table.text.error(
                    table.header_line,
                    "is this the header, below a title? Use one of its columns in the command, as "
                    "{NAME} or $FARM_COL_NAME, or delete the lines above it.",
                )
        self.formats = [self.format(word) for word in self.words]
        bare = "\0".join(_BRACES.sub(self.left_for_later, word) for word in self.words)
        self.later = _LATER.findall(bare)

    def check_names(self, where: str) -> None:
        listing = f" The columns are {', '.join(self.names)}."
        for position, word in enumerate(self.words):
            later = {"index"} if self.template.count is not None else set()
            if position < len(self.cmd):
                later.add("attempt")
            elif position >= self.inputs_end:
                later.add("id")
            for name in _braced(word):
                if self.column(name) is not None or name in later:
                    continue
                near = suggest(name, self.names)
                if _NAME.fullmatch(name) or (near and re.fullmatch(r"[\w ]+", name)):
                    plain = "" if near else f" Write {{{{{name}}}}} for the braces themselves."
                    raise InputError(f'{where}: no column "{name}".{near or listing}{plain}')
        if "{}" in self.cmd and not (self.braced or self.variables):
            raise InputError(f"{where}: {{}} names no column. Write {{1}}, or a header's {{NAME}}.")
        exported = [column_variable(name) for name in self.names]
        for variable in self.variables:
            if variable not in exported:
                near = suggest(variable.upper(), exported)
                raise InputError(f"{where}: no column gives ${variable}.{near or listing}")
            if exported.count(variable) > 1:
                raise InputError(f"{where}: several columns give ${variable}. Rename them.")
        for name in _braced(_script(self.cmd)):
            if self.column(name) is not None:
                raise InputError(
                    f"{where}: {{{name}}} inside a shell script would let a cell run as code. "
                    f'Write "${column_variable(name)}" there.'
                )

    def format(self, word: str) -> str:
        parts, end = [], 0
        for found in _BRACES.finditer(word):
            column = self.column(normalize("NFC", found[2] or ""))
            parts.append(_escape(word[end : found.start()]))
            parts.append(_escape(found[1] or found[0]) if column is None else f"{{{column}}}")
            end = found.end()
        return "".join(parts) + _escape(word[end:])

    def left_for_later(self, found: re.Match[str]) -> str:
        return "" if found[1] or found[2] in self.names else found[0]

    def task(self, cells: list[str]) -> Task:
        words = [each.format(*cells) for each in self.formats]
        if self.later and _LATER.findall("\0".join(words)) != self.later:
            raise InputError(
                f"a cell would be mixed up with the command's own {self.later[0]}. Read it from "
                "its $FARM_COL_ variable, or use $FARM_INDEX and $FARM_ATTEMPT."
            )
        if not words[0] or "" in words[len(self.cmd) :]:
            raise InputError("an empty cell leaves a program or a file without a name. Fill it in.")
        return replace(
            self.template,
            cmd=words[: len(self.cmd)],
            inputs=self.template.inputs and words[len(self.cmd) : self.inputs_end],
            stdout=self.template.stdout and words[-1],
            columns=dict(zip(self.names, cells, strict=True)),
            literal=not self.later,
        )


def _braced(word: str) -> list[str]:
    return [normalize("NFC", name) for _, name in _BRACES.findall(word) if name]


def _escape(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _script(cmd: list[str]) -> str:
    """The script of a `sh -c` anywhere in the command, as in `env A=1 bash -o pipefail -ec …`."""
    in_options = takes_script = False
    for previous, word in zip(["", *cmd], cmd, strict=False):
        if in_options and word.startswith(("-", "+")):
            takes_script |= bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", word))
        elif not (in_options and re.fullmatch(r"[-+][a-zA-Z]*[oO]", previous)):
            if takes_script:
                return word
            in_options = os.path.basename(word) in _SHELLS
    return ""
