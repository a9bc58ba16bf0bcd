"""DAGMan's language: a file, with those that it includes, splices and nests, as a tree of nodes."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from ..task import InputError, suggest
from .submit import Description
from .text import Text, statements

MAX_DEPTH = 50

_USAGE = {
    "JOB": "NAME FILE [DIR DIRECTORY] [NOOP] [DONE]",
    "NODE": "NAME FILE [DIR DIRECTORY] [NOOP] [DONE]",
    "SUBDAG": "EXTERNAL NAME FILE [DIR DIRECTORY] [NOOP] [DONE]",
    "SPLICE": "NAME FILE [DIR DIRECTORY]",
    "SUBMIT-DESCRIPTION": "NAME {",
    "INCLUDE": "FILE",
    "PARENT": "NAME… CHILD NAME…",
    "VARS": 'NAME [PREPEND|APPEND] MACRO="VALUE"…, with \\" and \\\\ inside a value',
    "RETRY": "NAME COUNT",
    "PRIORITY": "NAME NUMBER",
    "CATEGORY": "NAME CATEGORY",
    "MAXJOBS": "CATEGORY COUNT, from 1",
    "DONE": "NAME",
}
_REPORTS = ("DOT", "NODE_STATUS_FILE", "JOBSTATE_LOG", "SET_JOB_ATTR", "SAVE_POINT_FILE")
_REFUSED = {
    "SCRIPT": "Make the script a node of its own",
    "PRE_SKIP": "Mark the node DONE",
    "FINAL": "Run that job after farm",
    "ABORT-DAG-ON": "Remove it: the descendants of a failed node are skipped anyway",
    "ENV": "Set the variables in the submit files",
} | dict.fromkeys(
    ("CONFIG", "SERVICE", "PROVISIONER", "CONNECT", "PIN_IN", "PIN_OUT", "REJECT"), "Remove it"
)
_VARIABLE = re.compile(r'\s*(\+?[\w.]+)\s*=\s*"((?:[^"\\]|\\["\\])*)"')


@dataclass(slots=True)
class Node:
    """A job, or with `inner` a splice or a sub-DAG. A `job` is a file's path, unless inline."""

    name: str
    file: str
    number: int
    directory: str
    job: str | Description | None = None
    inner: "Dag | None" = None
    is_splice: bool = False
    is_done: bool = False
    retries: int = 0
    priority: int = 0
    category: str = ""
    variables: dict[str, tuple[str, bool]] = field(default_factory=dict)  # Value, and is appended.
    parents: list[tuple[str, ...]] = field(default_factory=list)  # Shared by each PARENT line.


class _Usage(Exception):
    """The statement does not have its form."""


class Dag:
    """The `nodes` of one file by name, and its `limits` by category, with the line of each."""

    def __init__(self, text: Text, directory: str = "", within: tuple[str, ...] = ()) -> None:
        self.nodes: dict[str, Node] = {}
        self.limits: dict[str, tuple[int, str, int]] = {}
        self._directory = directory
        self._descriptions: dict[str, Description] = {}
        self._later: list[tuple[str, int, str]] = []  # A node may be named above its JOB line.
        self._read(text, within)
        for path, number, line in self._later:
            keyword, *words = line.split()
            try:
                self._apply(keyword.upper(), words, line, path, number)
            except _Usage:
                raise _usage(f"{path}:{number}", keyword) from None
        self._later.clear()

    def _read(self, text: Text, within: tuple[str, ...]) -> None:
        within = (*within, os.path.realpath(text.path))
        lines = statements(text)
        for number, line in lines:
            first, *words = line.split()
            keyword, where = first.upper(), f"{text.path}:{number}"
            if keyword in _REFUSED:
                raise InputError(f"{where}: {keyword} is not supported. {_REFUSED[keyword]}.")
            if keyword not in _USAGE and keyword not in _REPORTS:
                near = suggest(keyword, list(_USAGE)) or f" Use {', '.join(_USAGE)}."
                raise InputError(f'{where}: unknown statement "{first}".{near}')
            try:
                match keyword, words:
                    case "JOB" | "NODE" | "SUBDAG" | "SPLICE", _:
                        self._add(keyword, words, text.path, number, lines, within)
                    case "SUBMIT-DESCRIPTION", [name, "{"]:
                        self._descriptions[name] = _inline(text.path, lines)[0]
                    case "INCLUDE", [path]:
                        with _nested(os.path.join(self._directory, path), where, within) as inner:
                            self._read(inner, within)
                    case _ if keyword not in _REPORTS:
                        self._later.append((text.path, number, line))
            except _Usage:
                raise _usage(where, keyword) from None

    def _add(
        self,
        keyword: str,
        words: list[str],
        file: str,
        number: int,
        lines: Iterator[tuple[int, str]],
        within: tuple[str, ...],
    ) -> None:
        if (keyword == "SUBDAG" and not (words and words.pop(0).upper() == "EXTERNAL")) or (
            len(words) < 2
        ):
            raise _Usage
        name, path, *options = words
        where = f"{file}:{number}"
        if name in self.nodes or name.upper() in ("PARENT", "CHILD", "ALL_NODES"):
            raise InputError(f'{where}: the name "{name}" is taken. Give the node another.')
        node = Node(name, file, number, self._directory, is_splice=keyword == "SPLICE")
        self.nodes[name] = node
        description = self._descriptions.get(path)
        if path == "{":
            description, more = _inline(file, lines)
            options += more
        is_noop = False
        while options:
            option = options.pop(0).upper()
            if option == "DIR" and options:
                node.directory = os.path.join(self._directory, options.pop(0))
            elif option in ("NOOP", "DONE") and not node.is_splice:
                is_noop, node.is_done = True, node.is_done or option == "DONE"
            else:
                raise _Usage
        path = os.path.join(node.directory, path)
        if is_noop:
            return
        if not (description or os.path.exists(path)):
            raise InputError(
                f"{where}: {path} does not exist, and a {keyword} file that is written during the "
                "run is not supported. Check the path, or run the DAG in two parts."
            )
        if keyword in ("JOB", "NODE"):
            node.job = description or path
            return
        with _nested(path, where, within) as text:
            if keyword == "SUBDAG":
                refuse_rescue(path)
            node.inner = Dag(text, node.directory, within)

    def _apply(self, keyword: str, words: list[str], line: str, path: str, number: int) -> None:
        where = f"{path}:{number}"
        match keyword, words:
            case "PARENT", _:
                parents = tuple(takewhile(lambda word: word.upper() != "CHILD", words))
                children = words[len(parents) + 1 :]
                if not (parents and children):
                    raise _Usage
                for name in parents:
                    self._node(name, where)
                for name in children:
                    self._node(name, where).parents.append(parents)
            case "VARS", [name, _, *_]:
                variables = _variables(line.split(maxsplit=2)[2])
                for node in self._jobs(name, where):
                    for key, (value, is_appended) in variables.items():
                        # As in DAGMan, a second definition changes only the value.
                        node.variables[key] = value, node.variables.get(key, ("", is_appended))[1]
            case "RETRY", [name, count]:
                for node in self._jobs(name, where):
                    node.retries = _number(count, 0)
            case "RETRY", [_, _, option, _] if option.upper() == "UNLESS-EXIT":
                raise InputError(f"{where}: UNLESS-EXIT is not supported. Remove it.")
            case "PRIORITY", [name, priority]:
                for node in self._jobs(name, where):
                    node.priority = _number(priority, -(2**31))
            case "CATEGORY", [name, category]:
                for node in self._jobs(name, where):
                    node.category = category
            case "MAXJOBS", [category, count]:
                self.limits[category] = _number(count, 1), path, number
            case "DONE", [name]:
                for node in self._jobs(name, where):
                    node.job, node.inner, node.is_done = None, None, True
            case _:
                raise _Usage

    def _node(self, name: str, where: str) -> Node:
        if name not in self.nodes:
            near = suggest(name, list(self.nodes)[:10_000]) or " Add a JOB line for it."
            raise InputError(f'{where}: there is no node "{name}".{near}')
        return self.nodes[name]

    def _jobs(self, name: str, where: str) -> list[Node]:
        if name.upper() == "ALL_NODES":
            return [node for node in self.nodes.values() if not node.is_splice]
        if self._node(name, where).is_splice:
            raise InputError(f'{where}: "{name}" is a splice. Put this statement in its file.')
        return [self.nodes[name]]


def refuse_rescue(path: str) -> None:
    for rescue in sorted(glob.glob(glob.escape(path) + ".rescue[0-9][0-9][0-9]"))[-1:]:
        raise InputError(
            f"{rescue}:1: a rescue DAG is not supported, and DAGMan would skip what it lists. Copy "
            f"its DONE lines to {path} if you want that, and move the rescue files away."
        )


def _nested(path: str, where: str, within: tuple[str, ...]) -> Text:
    if os.path.realpath(path) in within or len(within) > MAX_DEPTH:
        raise InputError(
            f"{where}: {path} is nested in itself, or more than {MAX_DEPTH} deep. Check the path."
        )
    return Text(path, where)


def _inline(path: str, lines: Iterator[tuple[int, str]]) -> tuple[Description, list[str]]:
    """A description up to its `}`, and the words after that. It need not end with `queue`."""
    block: list[tuple[int, str]] = []
    number = 1
    for number, line in lines:
        if line.startswith("}"):
            if not any(each.lower().split()[0] == "queue" for _, each in block):
                block.append((number, "queue"))
            return Description(path, block), line[1:].split()
        block.append((number, line))
    raise InputError(f"{path}:{number}: a submit description never ends. Close it with }}")


def _variables(text: str) -> dict[str, tuple[str, bool]]:
    mode = re.match(r"(?i)(prepend|append)\s+(?![\s=])", text)
    is_appended = bool(mode and mode[1].lower() == "append")
    position, variables = mode.end() if mode else 0, {}
    while position < len(text):
        if not (found := _VARIABLE.match(text, position)) or found[1].lower().startswith("queue"):
            raise _Usage
        value = re.sub(r"\\(.)", r"\1", found[2]) if "\\" in found[2] else found[2]
        name = found[1] if found[1].lower().startswith(("+", "my.")) else found[1].lower()
        position, variables[name] = found.end(), (value, is_appended)
    return variables


def _number(word: str, least: int) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,10}", word) or not least <= int(word) < 2**31:
        raise _Usage
    return int(word)


def _usage(where: str, keyword: str) -> InputError:
    keyword = keyword.upper()
    return InputError(f"{where}: cannot read this line. Write {keyword} {_USAGE[keyword]}.")
