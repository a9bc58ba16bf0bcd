"""HTCondor's macro language, through its own library, which is an optional extra.

The library never returns from a macro that refers to itself, crashes on a `$CHOICE` that is out of
range, and gives nothing for a bad `$INT`. So each value is checked before it is expanded.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

from ..task import MAX_LINE_BYTES, InputError

MAX_DEPTH = 50

_NOT_SET = {name.lower(): name for name in ("DAGManJobId", "DAG_PARENT_NAMES")}
_REFERENCE = re.compile(r"(?<!\$)\$(?!ENV\(|RANDOM_)\w*\(([\w.]+)")
_CALL = re.compile(r"\$(INT|REAL|CHOICE)\(((?:[^()]|\([^()]*\))*)\)")
_AT_MATCH = re.compile(r"\$\$\((?:\[(.*?)\]|[^)]*)\)")


class Refusal(Exception):
    """What is wrong with a submit command. Whoever catches it knows the line."""

    def __init__(self, key: str, message: str) -> None:
        self.key, self.message = key, message


@cache
def library(name: str = "htcondor2") -> Any:
    was_set = "CONDOR_CONFIG" in os.environ
    try:
        return import_module(name)
    except ImportError:
        raise InputError(
            "submit and DAG files need HTCondor's library: pip install 'bundlefarm[htcondor]'"
        ) from None
    finally:
        # With no configuration in sight it sets this to /dev/null, which tasks would inherit.
        if not was_set:
            os.environ.pop("CONDOR_CONFIG", None)


@contextmanager
def inside(directory: str) -> Iterator[None]:
    """For the library, which looks for files in the current directory."""
    here = os.getcwd()
    try:
        os.chdir(directory or here)
    except OSError as error:
        raise Refusal("", f"cannot enter {directory}: {error.strerror}. Check the DIR.") from None
    try:
        yield
    finally:
        os.chdir(here)


def definitions(macros: dict[str, str]) -> str:
    """As text that `Macros` takes."""
    return "".join(
        f"{key} @=farm\n{value}\n@farm\n"
        if "\n" in value or value.endswith("\\")
        else f"{key} = {value}\n"
        for key, value in macros.items()
    )


def evaluate(expression: str) -> Any:
    """The value of a ClassAd expression, or None if it is not a constant."""
    try:
        value = library("classad2").ExprTree(expression).eval()
    except (ValueError, RuntimeError, library("classad2").ClassAdException):
        return None
    return value if type(value) in (int, float, str, bool) else None


class Macros:
    """The definitions in force at a `queue` statement. Names are given in lower case."""

    def __init__(self, text: str) -> None:
        submit = library().Submit
        try:
            self._submit = submit(text)
        except ValueError:
            raise Refusal(
                "",
                "HTCondor cannot read what comes before this line. Check each if, include and "
                "error there; a queue statement inside an if or an include is not supported.",
            ) from None
        self.written: dict[str, str] = dict(self._submit)
        self.raw = {key.lower(): value for key, value in self.written.items()}

    def set(self, key: str, value: str) -> None:
        self._submit[key] = self.raw[key] = value

    def spelling(self, key: str) -> str:
        return next((written for written in self.written if written.lower() == key), key)

    def expand(self, key: str) -> str:
        raw = self.raw.get(key, "")
        if "$" not in raw:
            return raw
        self._check(key, raw, (key,))
        return self._expand(raw)

    def resolve(self, key: str) -> str:
        """Also replaces `$$([1 + 2])`, as HTCondor does when a job is matched."""

        def constant(found: re.Match[str]) -> str:
            value = found[1] and evaluate(found[1])
            if type(value) not in (int, str):
                raise Refusal(
                    key, f"{found[0]} is not supported: only a constant $$([…]) is. Use a macro."
                )
            return str(value)

        value = self.expand(key)
        return _AT_MATCH.sub(constant, value) if "$$(" in value else value

    def _expand(self, text: str) -> str:
        self._submit["farm_value"] = text
        try:
            return str(self._submit.expand("farm_value")).strip(" \t")
        except KeyError:
            return ""

    def _check(self, key: str, raw: str, path: tuple[str, ...]) -> int:
        """Returns about how long `raw` will become."""
        size = len(raw)
        names, calls = _parts(raw)
        for name in names:
            if name in path or len(path) > MAX_DEPTH:
                raise Refusal(
                    key,
                    f"$({name}) is defined in terms of itself, or more than {MAX_DEPTH} deep. "
                    "Give it a plain value.",
                )
            if name in _NOT_SET and name not in self.raw:
                raise Refusal(key, f"$({_NOT_SET[name]}) is not supported. Pass it with VARS.")
            inner = self.raw.get(name, "")
            size += self._check(key, inner, (*path, name)) if "$" in inner else len(inner)
            if size > MAX_LINE_BYTES:
                raise Refusal(key, f"{key} grows past {MAX_LINE_BYTES >> 20} MB. Use a file.")
        for function, inner in calls:
            first, *choices = self._expand(inner).split(",")
            number = self._expand(f"${'REAL' if function == 'REAL' else 'INT'}({first})")
            if function == "CHOICE" and len(choices) == 1:
                choices = self.expand(choices[0].strip().lower()).split(",")
            if not number or (function == "CHOICE" and not 0 <= int(number) < len(choices)):
                raise Refusal(key, f"${function}({inner}) has no value. Check {first}.")
        return size


@lru_cache(1024)
def _parts(raw: str) -> tuple[list[str], list[tuple[str, str]]]:
    return [name.lower() for name in _REFERENCE.findall(raw)], _CALL.findall(raw)
