"""Runs calls in warm slot processes. `slot.py` is the other end."""

import fcntl
import importlib.util
import marshal
import os
import resource
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from math import inf

from farm.protocol import (
    BLOB,
    DIRECTORY,
    INLINE_BYTES,
    MODULES,
    PROGRAM,
    STDERR,
    STDOUT,
    VALUE,
    Cause,
    Entry,
    Failure,
    Outcome,
)

from . import slot as script
from .attempt import Attempt, Source, Surroundings, describe_exit
from .cache import Cache
from .family import Family, signal_group
from .ledger import Job, Ledger
from .loop import Loop

# Short calls go to a slot in trains of about this length, since a trip there costs more than they
# do. If a train turns out slower, what has not started is taken back.
TRAIN_SECONDS = 0.04
MOST_FOLLOWERS = 500
LATE_SECONDS = 0.08


class _Process:
    def __init__(self, key: object, files: str) -> None:
        self.key, self.files = key, files
        self.pid = 0
        self.socket, self.far_end = socket.socketpair()
        self.permits, self.permit_inlet = os.pipe()
        os.set_blocking(self.permits, False)
        self.outlets: list[int] = []  # of its stdout and stderr
        self.spooled = 0  # bytes of the spool that have been read
        self.attempt: Attempt | None = None
        self.jobs: deque[Job] = deque()  # sent, and not yet ended

    def close(self) -> None:
        self.socket.close()
        for descriptor in self.permits, self.permit_inlet, *self.outlets:
            os.close(descriptor)
        for ending in "spool", *script.STREAMS:
            with suppress(FileNotFoundError):
                os.unlink(f"{self.files}.{ending}")


class Calls:
    def __init__(
        self,
        loop: Loop,
        family: Family,
        around: Surroundings,
        cache: Cache,
        ledger: Ledger,
        ended: Callable[[Attempt, Outcome | None, list[Source]], None],
        deliver: Callable[[Job, Outcome, list[Source]], None],
    ) -> None:
        self._loop, self._family, self._around, self._cache = loop, family, around, cache
        self._ledger, self._ended, self._deliver = ledger, ended, deliver
        self._processes: dict[int, _Process] = {}  # by slot
        self._is_python = lru_cache(256)(self._holds_python)

    def start(self, attempt: Attempt) -> None:
        job, around = attempt.job, self._around
        recipe, terms, process = job.recipe, job.terms, self._process_for(attempt)
        jobs, cwd = [job], around.directory(attempt)
        if attempt.sandbox:  # always at one path, since the process remembers where modules are
            cwd = attempt.sandbox.move(f"{process.files}.sandbox")
        if terms.seconds and not (terms.timeout or terms.need.memory or attempt.sandbox):
            jobs += self._ledger.follow(
                job, min(int(TRAIN_SECONDS / terms.seconds), MOST_FOLLOWERS)
            )
        calls = [job.data for job in jobs]
        if isinstance(recipe.function, str):
            calls = [(around.variables(attempt, data, cwd), data[3]) for data in calls]
        if len(jobs) > 1:
            os.write(process.permit_inlet, bytes(len(jobs) - 1))
            attempt.alarm = attempt.began + LATE_SECONDS
        process.attempt, attempt.pid = attempt, process.pid
        process.jobs.extend(jobs)
        with suppress(ConnectionError):  # it has died, which is about to be noticed
            process.socket.sendall(script.frame((recipe.function, cwd, calls)))

    def break_up(self, attempt: Attempt) -> None:
        """Take back what has not started of a train, and pass on what has ended."""
        process = self._processes.get(attempt.slot)
        if process and process.attempt is attempt:
            with suppress(BlockingIOError):
                unstarted = [process.jobs.pop() for _ in os.read(process.permits, MOST_FOLLOWERS)]
                self._ledger.put_back(unstarted[::-1], time.monotonic())
            if len(process.jobs) > 1:
                self._collect(process, attempt, keep=1)

    def dismiss(self, slot: int) -> None:
        """End the idle process of a slot, if it has one."""
        if process := self._processes.get(slot):
            signal_group(process.pid, signal.SIGKILL)
            self._retire(slot)

    def _process_for(self, attempt: Attempt) -> _Process:
        job, around = attempt.job, self._around
        recipe = job.recipe
        code = [
            entry
            for entry in recipe.files
            if entry.kind in (PROGRAM, MODULES)
            or (entry.kind == BLOB and entry.name in script.STATE)
            or self._is_python(entry)
        ]
        # A process keeps its modules and its environment, so any change of those takes a new one.
        key = code, recipe.env, recipe.cwd, job.terms.need.cpus, attempt.gpus, not attempt.sandbox
        process = self._processes.get(attempt.slot)
        if process and process.key == key:
            return process
        self.dismiss(attempt.slot)
        path = list(around.site.path) if around.sees_submit_directory else []
        if not around.sees_submit_directory:
            path += [self._cache.path(entry.digest) for entry in code if entry.kind == MODULES]
        process = _Process(key, around.new_path("slot"))
        self._launch(process, attempt)
        self._processes[attempt.slot] = process
        self._loop.watch(process.socket.fileno(), partial(self._answered, process))
        for outlet in process.outlets:
            self._loop.watch(outlet, partial(self._printed, process))
        settings = {
            "path": path if not attempt.sandbox else [],
            "python": around.site.python,
            "cache": self._cache.directory,
            "files": process.files,
            "inline": INLINE_BYTES,
            "state": {entry.name: entry.digest.hex() for entry in code if entry.kind == BLOB},
            "sees": around.sees_submit_directory,
        }
        with suppress(ConnectionError):
            process.socket.sendall(script.frame(settings))
        return process

    def _holds_python(self, entry: Entry) -> bool:
        members = self._cache.members(entry) if entry.kind == DIRECTORY else [entry]
        return any(member.name.endswith(".py") for member in members)

    def _launch(self, process: _Process, attempt: Attempt) -> None:
        around, flags = self._around, os.O_RDWR | os.O_CREAT | os.O_APPEND
        python = around.site.worker_python or around.python
        cloudpickle = importlib.util.find_spec("cloudpickle")
        argv = [python, script.__file__, (cloudpickle and cloudpickle.origin) or ""]
        spool = os.open(f"{process.files}.spool", flags)
        process.outlets, (out, err) = map(list, zip(os.pipe(), os.pipe(), strict=True))
        for outlet in process.outlets:
            os.set_blocking(outlet, False)
        streams = around.null, out, out if attempt.job.recipe.merge else err
        descriptors = *streams, process.far_end.fileno(), process.permits, spool, *process.outlets
        died = partial(self._died, attempt.slot, process)
        try:
            env = around.environment(attempt)
            process.pid = self._family.spawn(python, argv, env, around.scratch, descriptors, died)
        except Exception:
            process.close()
            raise
        finally:
            process.far_end.close()
            for descriptor in out, err, spool:
                os.close(descriptor)

    def _printed(self, process: _Process) -> None:
        with suppress(BlockingIOError), open(f"{process.files}.spool") as spool:
            fcntl.flock(spool, fcntl.LOCK_EX | fcntl.LOCK_NB)  # if not, the process is doing it
            for outlet, ending in zip(process.outlets, script.STREAMS, strict=True):
                try:
                    with open(f"{process.files}.{ending}", "ab") as file:
                        if not script.drain(outlet, file):
                            self._loop.unwatch(outlet)
                except OSError as error:
                    if attempt := process.attempt:
                        reason = f"the worker could not keep its output: {error.strerror}"
                        attempt.end(Failure(Cause.WORKER, reason), time.monotonic())
                        attempt.kill()

    def _answered(self, process: _Process) -> None:
        try:
            alive = process.socket.recv(1, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except ConnectionError:
            alive = b""
        if not alive:
            self._loop.unwatch(process.socket.fileno())
        elif (attempt := process.attempt) and attempt.verdict is None:
            last = self._collect(process, attempt, keep=0)
            process.attempt, attempt.pid = None, 0
            if process.spooled > 1 << 20:
                os.truncate(f"{process.files}.spool", 0)
                process.spooled = 0
            self._ended(attempt, *(last or (None, [])))

    def _collect(
        self, process: _Process, attempt: Attempt, keep: int
    ) -> tuple[Outcome, list[Source]] | None:
        """Pass on what is in the spool, short of `keep` jobs. Returns the very last outcome."""
        descriptor = os.open(f"{process.files}.spool", os.O_RDONLY)
        size = os.lseek(descriptor, 0, os.SEEK_END) - process.spooled
        spool, at = memoryview(os.pread(descriptor, size, process.spooled)), 0
        os.close(descriptor)
        jobs, offset, plain, last = process.jobs, self._around.clock_offset, [], None
        pickled = isinstance(attempt.job.recipe.function, bytes)
        while len(jobs) > keep:
            start = at + 8
            if (stop := start + int.from_bytes(spool[at:start], "little")) > len(spool):
                break
            state, reason, value, began, seconds, cpu, out, err = marshal.loads(spool[start:stop])
            job, at, sources = jobs.popleft(), stop, []
            if out or err or type(value) is str:
                parts = (STDOUT, out), (STDERR, err), (VALUE, type(value) is str and value)
                sources = [Source(part, "", content) for part, content in parts if content]
            failure = None
            if reason is not None:
                failure = Failure(Cause.EXCEPTION, reason, pickled and state == script.RAISED)
            outcome = Outcome(
                job.task,
                job.loan,
                failure,
                1 if state else 0,
                began + offset,
                seconds,
                cpu,
                None,
                0.0,
                value if type(value) is bytes else None,
            )
            if not jobs:
                last = outcome, sources
            elif sources:
                self._deliver(job, outcome, sources)
            else:
                plain.append((job, outcome))
        process.spooled += at
        if plain:
            self._ledger.finish(plain, time.monotonic())
        current = jobs[0] if jobs else job if last else attempt.job
        if current is not attempt.job:
            self._ledger.pass_on(attempt.job, current)
            attempt.job = current
        return last

    def _died(self, slot: int, process: _Process, code: int, _: resource.struct_rusage) -> None:
        if attempt := process.attempt:
            self.break_up(attempt)
            attempt.alarm = inf
            last = self._collect(process, attempt, keep=0)
            if last is None:
                job, seconds = attempt.job, time.monotonic() - attempt.began
                started = attempt.began + self._around.clock_offset
                reason = f"its process died: {describe_exit(code)}"
                failure = Failure(Cause.EXIT, reason, isinstance(job.recipe.function, bytes))
                outcome = Outcome(job.task, job.loan, failure, code, started, seconds)
                last = outcome, self._last_words(process)
            self._ended(attempt, *last)
        if self._processes.get(slot) is process:
            self._retire(slot)

    def _last_words(self, process: _Process) -> list[Source]:
        self._printed(process)
        sources = []
        for part, ending in zip((STDOUT, STDERR), script.STREAMS, strict=True):
            with suppress(OSError):
                os.rename(f"{process.files}.{ending}", path := self._around.new_path("stream"))
                sources.append(Source(part, "", path))
        return sources

    def _retire(self, slot: int) -> None:
        process = self._processes.pop(slot)
        for descriptor in process.socket.fileno(), *process.outlets:
            self._loop.unwatch(descriptor)
        process.close()
