"""The two spellings of `arguments` and of `environment`, and the lists in a submit file."""

import re

from .macros import Refusal

_WORD = re.compile(r"(?:'[^']*'|[^ \t\n'])+")
_QUOTED = re.compile(r"'((?:[^']|'')*)'")


def arguments(value: str) -> list[str]:
    if value.startswith('"'):
        return _quoted_words("arguments", value)
    if re.search(r'(?<!\\)"', value):
        raise Refusal(
            "arguments",
            'arguments has a bare double quote. Write \\" for one, or the whole value as '
            "\"one 'two words'\".",
        )
    return re.findall(r"[^ \t\n]+", value.replace('\\"', '"'))


def environment(value: str) -> dict[str, str]:
    if value.startswith('"'):
        entries = _quoted_words("environment", value)
    else:
        entries = [entry.lstrip() for entry in value.split(";") if entry.strip()]
    return dict(_pair("environment", entry, entry.split("=", 1)) for entry in entries)


def remaps(value: str) -> dict[str, str]:
    """Of `"name = destination; …"`, in which a backslash escapes `=` and `;`."""
    key = "transfer_output_remaps"
    if value and not (len(value) > 1 and value[0] == value[-1] == '"'):
        raise Refusal(key, f'{key} must be in double quotes: "name = destination; …".')
    pairs = {}
    for entry in filter(str.strip, re.split(r"(?<!\\);", value[1:-1])):
        sides = re.split(r"(?<!\\)=", entry, maxsplit=1)
        name, to = _pair(key, entry, [re.sub(r"\\([=;])", r"\1", side).strip() for side in sides])
        pairs[name] = to
    return pairs


def files(value: str) -> list[str]:
    return [] if value == '""' else [name for name in map(str.strip, value.split(",")) if name]


def _pair(key: str, entry: str, sides: list[str]) -> tuple[str, str]:
    if len(sides) < 2 or not sides[0]:
        raise Refusal(key, f'{key} has "{entry.strip()}". Write NAME=VALUE.')
    return sides[0], sides[1]


def _quoted_words(key: str, value: str) -> list[str]:
    inner = value[1:-1]
    if len(value) < 2 or value[-1] != '"' or '"' in inner.replace('""', ""):
        raise Refusal(
            key, f'{key} starts with a double quote, so must end with one. Write "" for one inside.'
        )
    if inner.count("'") % 2:
        raise Refusal(key, f"{key} has an unclosed single quote. Write '' for one inside quotes.")
    return [
        _QUOTED.sub(lambda quoted: quoted[1].replace("''", "'"), word)
        for word in _WORD.findall(inner.replace('""', '"'))
    ]
