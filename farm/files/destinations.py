"""Which names a task may bring back, and where each goes."""

import os
import re
from fnmatch import fnmatchcase

from ..placeholders import destination
from ..task import Task
from .paths import escapes, is_glob


class Refused(Exception):
    """A file cannot go where it should, which fails its task."""


def is_clean(name: str) -> bool:
    return name == os.path.normpath(name) and name != "." and not escapes(name) and "\0" not in name


def match(task: Task, task_id: str, name: str) -> tuple[str, str]:
    """The part of a file's destination that the user chose, and the part that the task did."""
    if task.outputs is None and "/." not in f"/{name}":
        return "", name
    mapped = task.outputs if isinstance(task.outputs, dict) else {}
    for written in sorted(task.outputs or (), key=lambda n: (is_glob(n), -len(n))):
        pattern = os.path.normpath(written)
        path = destination(task, mapped[written], task_id) if mapped else pattern
        if not is_glob(pattern) and f"{name}/".startswith(f"{pattern}/"):
            base = path + os.path.basename(pattern) if path.endswith("/") else path
            return base, name[len(pattern) + 1 :]
        if is_glob(pattern) and _fits(name.split("/"), pattern.split("/")):
            if mapped:
                return path, os.path.basename(name)
            fixed = os.path.dirname(re.split(r"[*?\[]", pattern)[0])
            return fixed, name[len(fixed) :].lstrip("/")
    raise Refused(f"its worker sent {name!r}, which is not among its outputs")


def _fits(parts: list[str], patterns: list[str]) -> bool:
    if not parts or not patterns:
        return not parts and not patterns
    shown = not parts[0].startswith(".") or patterns[0].startswith(".")
    if patterns[0] == "**":
        deeper = shown and (len(parts) == len(patterns) == 1 or _fits(parts[1:], patterns))
        return deeper or _fits(parts, patterns[1:])
    return shown and fnmatchcase(parts[0], patterns[0]) and _fits(parts[1:], patterns[1:])
