"""The words that everything shares: a task, its result, and the two errors that users meet."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

MAX_COUNT = 100_000_000
MAX_LINE_BYTES = 4 << 20

Name = Annotated[str, Meta(min_length=1)]
Natural = Annotated[int, Meta(ge=0, le=1_000_000)]


class InputError(ValueError):
    """A task or an option is wrong. Nothing of what came with it has run."""


class RunError(RuntimeError):
    """The run cannot go on. What has finished is kept, and the run can be resumed."""


class Task(Struct, forbid_unknown_fields=True, omit_defaults=True, repr_omit_defaults=True):
    """One line of a task file. `docs/tasks.md` describes each field."""

    cmd: list[str] | str | None = None
    call: str | None = None
    args: list[Any] | None = None
    kwargs: dict[str, Any] | None = None
    id: Name | int | None = None
    count: Annotated[int, Meta(ge=0, le=MAX_COUNT)] | None = None
    inputs: list[Name] | dict[Name, Name] | None = None
    outputs: list[Name] | dict[Name, Name] | None = None
    stdin: Name | None = None
    stdout: Name | None = None
    stderr: Name | None = None
    env: dict[Name, str] | None = None
    cwd: Name | None = None
    sandbox: bool | Literal["copy"] | None = None
    stage: Name | None = None
    after: list[Name | int] | None = None
    after_any: list[Name | int] | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31)] = 0
    retries: Natural | None = None
    timeout: float | str | None = None
    cpus: Annotated[int, Meta(ge=1, le=1_000_000)] = 1
    memory: int | str | None = None
    gpus: Natural = 0
    columns: dict[str, str] | None = None
    literal: bool = False
    replace: bool = False

    @property
    def is_sandboxed(self) -> bool:
        """Even on a worker that sees the submit directory."""
        return bool(self.sandbox) or self.inputs is not None or self.outputs is not None


class Limits(Struct, forbid_unknown_fields=True):
    """A line that caps how many tasks of each named stage run at once."""

    limit: dict[Name, Annotated[int, Meta(ge=1)]]


class PilotOptions(Struct, forbid_unknown_fields=True):
    """A line of submit commands for HTCondor pilots, as `--submit-option` gives them."""

    pilot: dict[Name, str]


class Line(NamedTuple):
    """What a reader yields: one item, and where it stands in the user's files."""

    file: str
    number: int
    item: Task | Limits | PilotOptions

    @property
    def origin(self) -> str:
        return f"{self.file}:{self.number}" if self.number else self.file


class Result(Struct):
    """How a task ended, or where it stands."""

    id: str
    stage: str | None
    cmd: list[str] | str | None
    state: str
    exit_code: int | None = None
    reason: str | None = None
    attempts: int = 0
    stdout: str = ""
    stderr: str = ""
    altered: bool = False
    files: list[str] = []
    value: Any = None
    seconds: float | None = None
    cpu_seconds: float | None = None
    max_rss_bytes: int | None = None
    worker: str | None = None
    host: str | None = None
    columns: dict[str, str] | None = None

    @property
    def ok(self) -> bool:
        return self.state == "succeeded"


def column_variable(name: str) -> str:
    """The environment variable that holds a column's cell."""
    return "FARM_COL_" + re.sub(r"[^A-Z0-9]", "_", name.upper())


def parse_seconds(value: float | str) -> float:
    units = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
    return _quantity(value, units, 'a time. Write seconds, or "90s", "10m" or "2h"')


def parse_bytes(value: int | str) -> int:
    units = {
        prefix + ending: 1024**power
        for power, prefix in enumerate(("", "k", "m", "g", "t"))
        for ending in ("", "b", "ib")
    }
    size = int(_quantity(value, units, 'a size. Write "512M" or "2G"'))
    if size < 1 << 20:
        raise InputError(f'{value!r} is under a megabyte. Give a unit, as in "512M" or "2G"')
    return size


def _quantity(value: float | str, units: dict[str, Any], wanted: str) -> float:
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e-?\d+)?) *([a-z]*)", str(value).strip().lower())
    if not match or match[2] not in units or not 0 < float(match[1]) * units[match[2]] < 2**60:
        raise InputError(f"{value!r} is not {wanted}")
    return float(float(match[1]) * units[match[2]])


def suggest(word: str, known: list[str] | tuple[str, ...]) -> str:
    """A sentence that names the nearest known word, with a leading space, or nothing."""
    from difflib import get_close_matches

    return "".join(f' Did you mean "{near}"?' for near in get_close_matches(word, known, 1))
