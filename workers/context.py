"""What all attempts on a worker share: its directories, its environment and its master's site."""

import os
import sys

from farm.protocol import Recipe, Site

from .attempt import Attempt, Invocation

THREAD_VARIABLES = (
    b"OMP_NUM_THREADS",
    b"OPENBLAS_NUM_THREADS",
    b"MKL_NUM_THREADS",
    b"NUMEXPR_NUM_THREADS",
    b"VECLIB_MAXIMUM_THREADS",
    b"JULIA_NUM_THREADS",
    b"GOMAXPROCS",
)
_UNKNOWN_SITE = Site(
    directory="",
    proof=("", ""),
    clock=0.0,
    python=(0, 0),
    path=(),
    worker_python="",
    setup="",
    setup_files=(),
    setup_urls=(),
    is_local=False,
)


class WorkerContext:
    def __init__(self, scratch: str, cpus: int) -> None:
        self.scratch = scratch
        self.site = _UNKNOWN_SITE
        self.sees_submit_directory = False
        self.clock_offset = 0.0  # from this worker's monotonic clock to the master's calendar
        self.first_slot = 0
        self.lacks_descriptors = False  # to keep a warm process beside each command
        self.devnull = os.open(os.devnull, os.O_RDONLY)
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

    def working_directory(self, attempt: Attempt) -> str:
        if attempt.sandbox:
            return attempt.sandbox.cwd
        if self.sees_submit_directory:
            cwd = attempt.job.recipe.cwd
            return os.path.join(self.site.directory, cwd) if cwd else self.site.directory
        return self.scratch

    def shared_variables(self, attempt: Attempt) -> dict[bytes, bytes]:
        """The part of an attempt's environment that is the same for all tasks of its recipe."""
        cpus = b"%d" % attempt.job.terms.need.cpus
        env = dict.fromkeys(THREAD_VARIABLES, cpus) | self.env
        for name, value in (attempt.job.recipe.env or {}).items():
            env[os.fsencode(name)] = os.fsencode(value)
        env[b"FARM_CPUS"] = cpus
        if attempt.gpus:
            env[b"CUDA_VISIBLE_DEVICES"] = ",".join(attempt.gpus).encode()
        return env

    def task_variables(self, attempt: Attempt, task: Invocation, cwd: str) -> dict[bytes, bytes]:
        """The part of the environment that differs from one task to the next."""
        env = {
            b"FARM_TASK_ID": task.id.encode(errors="surrogateescape"),
            b"FARM_INDEX": b"%d" % task.array_index,
            b"FARM_ATTEMPT": b"%d" % task.attempt_number,
            b"FARM_SLOT": b"%d" % (self.first_slot + attempt.slot),
            b"PWD": os.fsencode(cwd.rstrip("/") or "/"),
        }
        if attempt.sandbox and "TMPDIR" not in (attempt.job.recipe.env or ()):
            env[b"TMPDIR"] = os.fsencode(attempt.sandbox.tmp)
        return env
