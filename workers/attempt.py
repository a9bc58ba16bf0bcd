"""One attempt while it runs, and the surroundings that all attempts on a worker share."""

import os
import signal
import sys
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from farm.protocol import Failure, Recipe, Site

from .family import signal_all, signal_group, tree
from .ledger import Job
from .sandbox import Sandbox

GRACE_SECONDS = 3.0  # from SIGTERM to SIGKILL
THREAD_VARIABLES = (
    b"OMP_NUM_THREADS",
    b"OPENBLAS_NUM_THREADS",
    b"MKL_NUM_THREADS",
    b"NUMEXPR_NUM_THREADS",
    b"VECLIB_MAXIMUM_THREADS",
    b"JULIA_NUM_THREADS",
    b"GOMAXPROCS",
)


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
    alarm: float = inf  # when it needs looking at
    verdict: Failure | None = None  # why the worker ended it
    doomed: list[Any] = field(default_factory=list)

    def end(self, verdict: Failure, now: float) -> None:
        """Ask its processes to end; when the grace has run out, make them."""
        if self.verdict is None:
            self.verdict, self.alarm = verdict, now + GRACE_SECONDS
            if self.pid:
                self.doomed = tree(self.pid)  # some may have left the group
                signal_group(self.pid, signal.SIGTERM)
                signal_all([p for p in self.doomed if _group(p.pid) != self.pid], signal.SIGTERM)
        elif now >= self.alarm:
            self.alarm = inf
            self.kill()

    def kill(self) -> None:
        if self.doomed:
            signal_all(self.doomed, signal.SIGKILL)
        if self.pid:
            signal_group(self.pid, signal.SIGKILL)


class Surroundings:
    def __init__(self, scratch: str, cpus: int) -> None:
        self.scratch = scratch
        self.site = Site("", ("", ""), 0.0, (0, 0), (), "", "", (), (), False)
        self.sees_submit_directory = False
        self.clock_offset = 0.0  # from this worker's monotonic clock to the master's calendar
        self.first_slot = 0
        self.lacks_descriptors = False  # to keep a warm process beside each command
        self.null = os.open(os.devnull, os.O_RDONLY)
        self.python = sys.executable
        self.env = dict(os.environb)
        self.env.setdefault(b"PATH", b"/usr/local/bin:/usr/bin:/bin")
        self.env.setdefault(b"HOME", os.fsencode(scratch))
        if python := self.env.pop(b"FARM_PYTHON", b""):  # the pilot's own, with its own libraries
            self.python = os.fsdecode(python)
            if rest := self.env.pop(b"LD_LIBRARY_PATH", b"").partition(b":")[2]:
                self.env[b"LD_LIBRARY_PATH"] = rest
        if b"_CONDOR_JOB_AD" in self.env:  # HTCondor, not the user, set these to the pilot's cores
            for name, value in list(self.env.items()):
                if value == b"%d" % cpus and name.endswith((b"THREADS", b"THREAD_LIMIT", b"PROCS")):
                    del self.env[name]
        self._serial = 0

    def new_path(self, kind: str) -> str:
        self._serial += 1
        return f"{self.scratch}/{kind}{self._serial}"

    def is_sandboxed(self, recipe: Recipe) -> bool:
        return isinstance(recipe.function, str) and (
            bool(recipe.sandbox) or not self.sees_submit_directory
        )

    def directory(self, attempt: Attempt) -> str:
        if attempt.sandbox:
            return attempt.sandbox.cwd
        if self.sees_submit_directory:
            cwd = attempt.job.recipe.cwd
            return os.path.join(self.site.directory, cwd) if cwd else self.site.directory
        return self.scratch

    def environment(self, attempt: Attempt) -> dict[bytes, bytes]:
        """What does not depend on which task it is."""
        cpus = b"%d" % attempt.job.terms.need.cpus
        env = dict.fromkeys(THREAD_VARIABLES, cpus) | self.env
        for name, value in (attempt.job.recipe.env or {}).items():
            env[os.fsencode(name)] = os.fsencode(value)
        env[b"FARM_CPUS"] = cpus
        if attempt.gpus:
            env[b"CUDA_VISIBLE_DEVICES"] = ",".join(attempt.gpus).encode()
        return env

    def variables(self, attempt: Attempt, data: Any, cwd: str) -> dict[bytes, bytes]:
        """What does."""
        name, index, number, _ = data
        env = {
            b"FARM_TASK_ID": name.encode(errors="surrogateescape"),
            b"FARM_INDEX": b"%d" % index,
            b"FARM_ATTEMPT": b"%d" % number,
            b"FARM_SLOT": b"%d" % (self.first_slot + attempt.slot),
            b"PWD": os.fsencode(cwd.rstrip("/") or "/"),
        }
        if attempt.sandbox and "TMPDIR" not in (attempt.job.recipe.env or ()):
            env[b"TMPDIR"] = os.fsencode(attempt.sandbox.tmp)
        return env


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
