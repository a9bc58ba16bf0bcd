"""JSON Lines task files, and one JSON array of the same objects."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from ..task import InputError, Limits, Line, PilotOptions, Task, suggest
from .text import Text, is_remark

MAX_DEPTH = 100

_TOO_DEEP = f"lists and objects nest more than {MAX_DEPTH} deep. Pass such data in a file."

# The right form of each field, for when it has another.
_FORMS = {
    "cmd": '["./model", "7"], with every word in quotes, or one bash line, "./model 7"',
    "call": '"module:function"',
    "args": "[0.3, 7]",
    "kwargs": '{"seed": 7}',
    "id": '"fit-7"',
    "count": "100, a whole number from 0 to 100,000,000",
    "inputs": '["data.csv"] or {"name in the sandbox": "source"}',
    "outputs": '["out.txt"] or {"name in the sandbox": "destination"}',
    "stdin": '"in.txt"',
    "stdout": '"out.txt"',
    "stderr": '"err.txt"',
    "env": '{"SEED": "7"}, with every value in quotes',
    "cwd": '"directory"',
    "sandbox": 'true or "copy"',
    "stage": '"fit"',
    "after": '["fit"], a list of ids and stages',
    "after_any": '["fit"], a list of ids and stages',
    "priority": "10, a whole number",
    "retries": "2, a whole number from 0",
    "timeout": '90, in seconds, or "10m"',
    "cpus": "4, a whole number from 1",
    "memory": '"512M" or "2G"',
    "gpus": "1, a whole number from 0",
    "columns": '{"alpha": "0.5"}, with every value in quotes',
    "literal": "true",
    "replace": "true",
    "limit": '{"fit": 500}, with whole numbers from 1',
    "pilot": '{"accounting_group": "physics"}, with every value in quotes',
}


def read(text: Text) -> Iterator[Line]:
    decode, encode = msgspec.json.Decoder(Task).decode, msgspec.json.Encoder().encode
    first = True
    for number, line in text:
        item: Task | Limits | PilotOptions | None
        try:
            item = decode(line)
            # A repeated key loses a colon on the way back, and deep nesting needs brackets.
            if encode(item).count(b":") != line.count(":") or (
                (item.args or item.kwargs) and line.count("[") + line.count("{") > MAX_DEPTH
            ):
                item = None
        except (msgspec.DecodeError, RecursionError):
            if is_remark(line) or line.lstrip().startswith("//"):
                continue
            if first and re.match(r"\s*\[\s*(\{|\]|$)", line):
                yield from _array(text, number)
                return
            item = None
        first = False
        yield Line(text.path, number, item or _examine(text, number, line))


def _array(text: Text, start: int) -> Iterator[Line]:
    """The elements of a file that is one array. Unlike lines, it is held in memory."""
    whole = "\n".join(line for number, line in text if number >= start).encode()
    try:
        elements = msgspec.json.decode(whole, type=list[msgspec.Raw])
    except RecursionError:
        raise text.error(start, _TOO_DEEP) from None
    except msgspec.DecodeError as error:
        byte = re.search(r"byte (\d+)", str(error))
        number = start + whole.count(b"\n", 0, int(byte[1]) if byte else None)
        raise text.error(number, f"{error}. Write one object a line, with no array.") from None
    number, position = start, 0
    for element in map(bytes, elements):
        found = whole.index(element, position)
        number += whole.count(b"\n", position, found)
        yield Line(text.path, number, _examine(text, number, element.decode()))
        number, position = number + element.count(b"\n"), found + len(element)


def _examine(text: Text, number: int, line: str) -> Task | Limits | PilotOptions:
    """The slow way, for whatever is not plainly a task: it finds what is wrong, if anything."""
    try:
        return _convert(_parse(line))
    except InputError as error:
        raise text.error(number, str(error)) from None


def _parse(line: str) -> Any:
    import json

    try:
        value = json.loads(line, object_pairs_hook=_unique)
        msgspec.json.decode(line)  # Stricter: no NaN, and no half of a surrogate pair.
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise InputError(f"not valid JSON ({cause}). {_advice(line, error.pos)}") from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{error}. Write NaN, Infinity and huge numbers as strings.") from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [
            inner
            for outer in level
            if isinstance(outer, list | dict)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
        if not level:
            return value
    raise InputError(_TOO_DEEP)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise InputError(f'"{key}" is given twice. Keep one.')
        fields[key] = value
    return fields


def _advice(line: str, position: int) -> str:
    before, after = line[:position].strip(), line[position:].strip()
    if not line.lstrip().startswith(("{", "[")):
        return 'Write {"cmd": "…"}, or add --type lines if the lines are commands.'
    if not after:
        return "Close the object on this line; `jq -c . FILE` joins those that span several."
    if after[0] in "}]" and before.endswith(","):
        return "Remove the last comma."
    if after[0] in "{," and before.endswith("}"):
        return "Write one object a line, with no comma after it."
    if after[0] == "\\" or before.endswith("\\"):
        return "Write a backslash as \\\\."
    if after.startswith(("True", "False", "None")):
        return "Write true, false and null."
    return 'Put names and strings in plain double quotes, and write \\" for one inside them.'


def _convert(value: Any) -> Task | Limits | PilotOptions:
    if not isinstance(value, dict):
        raise InputError('a task is a JSON object, such as {"cmd": ["./model", "7"]}.')
    for key in value:
        if key not in _FORMS:
            advice = suggest(key.lower(), list(_FORMS)) or f" The fields are {', '.join(_FORMS)}."
            raise InputError(f'unknown field "{key}".{advice}')
        if key in ("limit", "pilot") and len(value) > 1:
            raise InputError(f'"{key}" is no field of a task. Give it a line of its own.')
    kind: Any = Limits if "limit" in value else PilotOptions if "pilot" in value else Task
    try:
        item: Task | Limits | PilotOptions = msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        key = re.findall(r"`\$\.(\w+)", str(error))[-1]
        given = msgspec.json.encode(value[key]).decode()
        given = given if len(given) <= 60 else given[:59] + "…"
        raise InputError(f'"{key}" cannot be {given}. Write it as {_FORMS[key]}.') from None
    return item
