"""A task's row as the database holds it, and the `Result` that users see of it."""

import json
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from ..placeholders import for_attempt, member
from ..protocol import unpack
from ..task import Result
from .directory import RunDirectory, Stream
from .numbers import STRIDE

MOST_TEXT_BYTES = 1_000_000
_decode = json.JSONDecoder().raw_decode
OUTCOME = (
    "task, state, exit_code, reason, attempts, stdout, stderr, files, value, started, seconds, "
    "cpu_seconds, max_rss_bytes, workers.name, host"
)


class Row(NamedTuple):
    line_id: str | int
    members: int | None
    spec: bytes
    task: int
    state: str
    exit_code: int | None = None
    reason: str | None = None
    attempts: int | None = None
    stdout: Stream = None
    stderr: Stream = None
    files: bytes | None = None
    value: Stream = None
    started: float | None = None
    seconds: float | None = None
    cpu_seconds: float | None = None
    max_rss_bytes: int | None = None
    worker: str | None = None
    host: str | None = None

    @property
    def member(self) -> int:
        return self.task % STRIDE

    @property
    def id(self) -> str:
        return task_id(self.line_id, self.members, self.task)

    def result(self, run: RunDirectory) -> Result:
        task = member(self.spec, self.member)
        if b"{attempt}" in self.spec:
            task = for_attempt(task, (self.attempts or 1) - 1)
        stdout, cut_out = text_of(run, self.stdout)
        stderr, cut_err = text_of(run, self.stderr)
        return Result(
            self.id,
            task.stage,
            task.call or task.cmd,
            self.state,
            self.exit_code,
            self.reason,
            self.attempts or 0,
            stdout,
            stderr,
            cut_out or cut_err,
            list(unpack(self.files)) if self.files else [],
            _value(b"".join(run.read_stream(self.value))) if self.value else None,
            self.seconds,
            self.cpu_seconds,
            self.max_rss_bytes,
            self.worker,
            self.host,
            task.columns,
        )


class Wanted(IntEnum):
    ALL = 0
    FAILED = 1
    ATTEMPTED = 2  # and the first of each run of other tasks, so that a page takes bounded time


class Page(NamedTuple):
    rows: Sequence[Row]
    after: Sequence[int] | None  # with which to ask for the next page; None after the last


class History(NamedTuple):
    now: Row
    earlier: Sequence[Row]  # attempts


class Cause(NamedTuple):
    """Failures that are alike."""

    tasks: int
    sample: Row


class Causes(NamedTuple):
    commonest: Sequence[Cause]
    other_tasks: int


def task_id(line_id: str | int, count: int | None, task: int) -> str:
    return str(line_id) if count is None else f"{line_id}.{task % STRIDE}"


def _value(data: bytes) -> Any:
    return _decode(data.decode())[0]


def text_of(run: RunDirectory, stream: Stream) -> tuple[str, bool]:
    """The start of a stream as text, and whether that differs from its bytes."""
    if not stream:
        return "", False
    data = next(run.read_stream(stream))
    text = data[:MOST_TEXT_BYTES].decode(errors="replace")
    return text, text.encode() != data
