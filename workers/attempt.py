"""One attempt while it runs: what it was asked to do, how it is stopped, and what it leaves."""

import os
import signal
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from farm.protocol import Failure

from .ledger import Job
from .processes import process_tree, signal_all, signal_group
from .sandbox import Sandbox

if TYPE_CHECKING:
    import psutil

GRACE_SECONDS = 3.0  # from SIGTERM to SIGKILL


class Invocation(NamedTuple):
    """The `data` of a job that is a command or a named call."""

    id: str
    array_index: int
    attempt_number: int
    payload: str | tuple[str, ...]  # a shell line or a command's words; a call's arguments as JSON


class Source(NamedTuple):
    """Something to bring back: its bytes, or the path of a file that holds them."""

    part: int
    name: str
    content: bytes | str


@dataclass(slots=True, eq=False)
class Attempt:
    job: Job
    slot: int
    gpus: list[str]
    staging_seconds: float
    sandbox: Sandbox | None = None
    pid: int = 0
    began: float = 0.0
    check_at: float = inf  # when it needs looking at
    stop_reason: Failure | None = None  # why the worker ended it
    descendants: "list[psutil.Process]" = field(default_factory=list)  # when it was told to stop

    def end(self, stop_reason: Failure, now: float) -> None:
        """Ask its processes to end; when the grace has run out, make them."""
        if self.stop_reason is None:
            self.stop_reason, self.check_at = stop_reason, now + GRACE_SECONDS
            if self.pid:
                self.descendants = process_tree(self.pid)
                signal_group(self.pid, signal.SIGTERM)
                escaped = [p for p in self.descendants if _group(p.pid) != self.pid]
                signal_all(escaped, signal.SIGTERM)
        elif now >= self.check_at:
            self.check_at = inf
            self.kill()

    def kill(self) -> None:
        if self.descendants:
            signal_all(self.descendants, signal.SIGKILL)
        if self.pid:
            signal_group(self.pid, signal.SIGKILL)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    return f"killed by signal {-code} ({signal.strsignal(-code)})"


def describe_error(error: BaseException) -> str:
    """Say what went wrong, in the system's words if it was the system that refused."""
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()


def _group(pid: int) -> int:
    try:
        return os.getpgid(pid)
    except OSError:
        return 0
