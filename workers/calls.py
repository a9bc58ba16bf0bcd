"""Runs calls in a warm process for each slot. `call_process.py` is the other end."""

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

from . import call_process
from .attempt import Attempt, Invocation, Source, describe_exit
from .cache import Cache
from .context import WorkerContext
from .ledger import Job, Ledger
from .loop import Loop
from .processes import ChildProcesses, signal_group

# Short calls go to a slot in batches of about this length, since a trip there costs more than they
# do. If a batch turns out slower, what has not started is taken back.
BATCH_SECONDS = 0.04
MOST_FOLLOWERS = 500
LATE_SECONDS = 0.08


class _CallProcess:
    def __init__(self, key: object, files: str) -> None:
        self.key = key  # all that another call must share to run in this process
        self.files = files  # how the paths of its spool and streams begin
        self.pid = 0
        self.socket, self.child_socket = socket.socketpair()
        self.permits, self.permits_write_end = os.pipe()
        os.set_blocking(self.permits, False)
        self.read_ends: list[int] = []  # of its stdout and stderr
        self.spooled = 0  # bytes of the spool that have been read
        self.attempt: Attempt | None = None
        self.jobs: deque[Job] = deque()  # sent, and not yet ended

    def close(self) -> None:
        self.socket.close()
        for descriptor in self.permits, self.permits_write_end, *self.read_ends:
            os.close(descriptor)
        for ending in "spool", *call_process.STREAMS:
            with suppress(FileNotFoundError):
                os.unlink(f"{self.files}.{ending}")


class Calls:
    def __init__(
        self,
        loop: Loop,
        children: ChildProcesses,
        context: WorkerContext,
        cache: Cache,
        ledger: Ledger,
        ended: Callable[[Attempt, Outcome | None, list[Source]], None],
        deliver: Callable[[Job, Outcome, list[Source]], None],
    ) -> None:
        self._loop, self._children, self._context, self._cache = loop, children, context, cache
        self._ledger, self._ended, self._deliver = ledger, ended, deliver
        self._processes: dict[int, _CallProcess] = {}  # by slot
        self._is_python = lru_cache(256)(self._holds_python)

    def start(self, attempt: Attempt) -> None:
        job, context = attempt.job, self._context
        recipe, terms, process = job.recipe, job.terms, self._process_for(attempt)
        jobs, cwd = [job], context.working_directory(attempt)
        if attempt.sandbox:  # always at one path, since the process remembers where modules are
            cwd = attempt.sandbox.move(f"{process.files}.sandbox")
        if terms.seconds and not (terms.timeout or terms.need.memory or attempt.sandbox):
            jobs += self._ledger.follow(
                job, min(int(BATCH_SECONDS / terms.seconds), MOST_FOLLOWERS)
            )
        calls = [job.data for job in jobs]
        if isinstance(recipe.function, str):
            tasks = map(Invocation._make, calls)
            calls = [(context.task_variables(attempt, task, cwd), task.payload) for task in tasks]
        if len(jobs) > 1:
            os.write(process.permits_write_end, bytes(len(jobs) - 1))
            attempt.check_at = attempt.began + LATE_SECONDS
        process.attempt, attempt.pid = attempt, process.pid
        process.jobs.extend(jobs)
        with suppress(ConnectionError):  # it has died, which is about to be noticed
            process.socket.sendall(call_process.frame((recipe.function, cwd, calls)))

    def split_batch(self, attempt: Attempt) -> None:
        """Take back what has not started of a batch, and pass on what has ended."""
        process = self._processes.get(attempt.slot)
        if process and process.attempt is attempt:
            with suppress(BlockingIOError):
                unused_permits = len(os.read(process.permits, MOST_FOLLOWERS))
                unstarted = [process.jobs.pop() for _ in range(unused_permits)]
                self._ledger.put_back(unstarted[::-1], time.monotonic())
            if len(process.jobs) > 1:
                self._collect(process, attempt, keep=1)

    def dismiss(self, slot: int) -> None:
        """End the idle process of a slot, if it has one."""
        if process := self._processes.get(slot):
            signal_group(process.pid, signal.SIGKILL)
            self._retire(slot)

    def _process_for(self, attempt: Attempt) -> _CallProcess:
        job, context = attempt.job, self._context
        recipe = job.recipe
        code = [
            entry
            for entry in recipe.files
            if entry.kind in (PROGRAM, MODULES)
            or (entry.kind == BLOB and entry.name in call_process.STATE)
            or self._is_python(entry)
        ]
        # A process keeps its modules and its environment, so any change of those takes a new one.
        key = code, recipe.env, recipe.cwd, job.terms.need.cpus, attempt.gpus, not attempt.sandbox
        process = self._processes.get(attempt.slot)
        if process and process.key == key:
            return process
        self.dismiss(attempt.slot)
        if attempt.sandbox:
            path = []
        elif context.sees_submit_directory:
            path = list(context.site.path)
        else:
            path = [self._cache.path(entry.digest) for entry in code if entry.kind == MODULES]
        process = _CallProcess(key, context.new_path("slot"))
        self._launch(process, attempt)
        self._processes[attempt.slot] = process
        self._loop.watch(process.socket.fileno(), partial(self._answered, process))
        for read_end in process.read_ends:
            self._loop.watch(read_end, partial(self._save_output, process))
        settings = {
            "path": path,
            "python": context.site.python,
            "cache": self._cache.directory,
            "files": process.files,
            "inline": INLINE_BYTES,
            "state": {entry.name: entry.digest.hex() for entry in code if entry.kind == BLOB},
            "sees_submit_directory": context.sees_submit_directory,
        }
        with suppress(ConnectionError):
            process.socket.sendall(call_process.frame(settings))
        return process

    def _holds_python(self, entry: Entry) -> bool:
        members = self._cache.members(entry) if entry.kind == DIRECTORY else [entry]
        return any(member.name.endswith(".py") for member in members)

    def _launch(self, process: _CallProcess, attempt: Attempt) -> None:
        context, flags = self._context, os.O_RDWR | os.O_CREAT | os.O_APPEND
        python = context.site.worker_python or context.python
        cloudpickle = importlib.util.find_spec("cloudpickle")
        argv = [python, call_process.__file__, (cloudpickle and cloudpickle.origin) or ""]
        spool = os.open(f"{process.files}.spool", flags)
        (out_read_end, out), (err_read_end, err) = os.pipe(), os.pipe()
        process.read_ends = [out_read_end, err_read_end]
        for read_end in process.read_ends:
            os.set_blocking(read_end, False)
        streams = context.devnull, out, out if attempt.job.recipe.merge else err
        descriptors = (
            *streams,
            process.child_socket.fileno(),
            process.permits,
            spool,
            *process.read_ends,
        )
        exited = partial(self._exited, attempt.slot, process)
        try:
            env = context.shared_variables(attempt)
            process.pid = self._children.spawn(
                python, argv, env, context.scratch, descriptors, exited
            )
        except Exception:
            process.close()
            raise
        finally:
            process.child_socket.close()
            for descriptor in out, err, spool:
                os.close(descriptor)

    def _save_output(self, process: _CallProcess) -> None:
        with suppress(BlockingIOError), open(f"{process.files}.spool") as spool:
            fcntl.flock(spool, fcntl.LOCK_EX | fcntl.LOCK_NB)  # if not, the process is doing it
            for read_end, ending in zip(process.read_ends, call_process.STREAMS, strict=True):
                try:
                    with open(f"{process.files}.{ending}", "ab") as file:
                        if not call_process.drain(read_end, file):
                            self._loop.unwatch(read_end)
                except OSError as error:
                    if attempt := process.attempt:
                        reason = f"the worker could not keep its output: {error.strerror}"
                        attempt.end(Failure(Cause.WORKER, reason), time.monotonic())
                        attempt.kill()

    def _answered(self, process: _CallProcess) -> None:
        try:
            alive = process.socket.recv(1, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except ConnectionError:
            alive = b""
        if not alive:
            self._loop.unwatch(process.socket.fileno())
        elif (attempt := process.attempt) and attempt.stop_reason is None:
            last = self._collect(process, attempt, keep=0)
            process.attempt, attempt.pid = None, 0
            if process.spooled > 1 << 20:
                os.truncate(f"{process.files}.spool", 0)
                process.spooled = 0
            outcome, sources = last or (None, [])
            self._ended(attempt, outcome, sources)

    def _collect(
        self, process: _CallProcess, attempt: Attempt, keep: int
    ) -> tuple[Outcome, list[Source]] | None:
        """Pass on what is in the spool, short of `keep` jobs. Returns the very last outcome."""
        descriptor = os.open(f"{process.files}.spool", os.O_RDONLY)
        size = os.lseek(descriptor, 0, os.SEEK_END) - process.spooled
        spool, at = memoryview(os.pread(descriptor, size, process.spooled)), 0
        os.close(descriptor)
        jobs, offset = process.jobs, self._context.clock_offset
        without_files, last = [], None
        pickled = isinstance(attempt.job.recipe.function, bytes)
        while len(jobs) > keep:
            start = at + 8
            if (stop := start + int.from_bytes(spool[at:start], "little")) > len(spool):
                break
            state, reason, value, began, seconds, cpu, out, err = marshal.loads(spool[start:stop])
            job, at, sources = jobs.popleft(), stop, []
            if out:
                sources.append(Source(STDOUT, "", out))
            if err:
                sources.append(Source(STDERR, "", err))
            if isinstance(value, str):  # the path of a large one
                sources.append(Source(VALUE, "", value))
                value = None
            failure = None
            if reason is not None:
                failure = Failure(
                    Cause.EXCEPTION, reason, certain=pickled and state == call_process.RAISED
                )
            outcome = Outcome(
                job.task,
                job.loan,
                failure,
                0 if state == call_process.RETURNED else 1,
                began + offset,
                seconds,
                cpu,
                None,
                0.0,
                value,
            )
            if not jobs:
                last = outcome, sources
            elif sources:
                self._deliver(job, outcome, sources)
            else:
                without_files.append((job, outcome))
        process.spooled += at
        if without_files:
            self._ledger.finish(without_files, time.monotonic())
        current = attempt.job
        if jobs:
            current = jobs[0]
        elif last:
            current = job
        if current is not attempt.job:
            self._ledger.pass_on(attempt.job, current)
            attempt.job = current
        return last

    def _exited(
        self, slot: int, process: _CallProcess, code: int, _: resource.struct_rusage
    ) -> None:
        if attempt := process.attempt:
            self.split_batch(attempt)
            attempt.check_at = inf
            last = self._collect(process, attempt, keep=0)
            if last is None:
                job, seconds = attempt.job, time.monotonic() - attempt.began
                started = attempt.began + self._context.clock_offset
                reason = f"its process died: {describe_exit(code)}"
                failure = Failure(
                    Cause.EXIT, reason, certain=isinstance(job.recipe.function, bytes)
                )
                outcome = Outcome(job.task, job.loan, failure, code, started, seconds)
                last = outcome, self._remaining_output(process)
            self._ended(attempt, *last)
        if self._processes.get(slot) is process:
            self._retire(slot)

    def _remaining_output(self, process: _CallProcess) -> list[Source]:
        self._save_output(process)
        sources = []
        for part, ending in zip((STDOUT, STDERR), call_process.STREAMS, strict=True):
            with suppress(OSError):
                os.rename(f"{process.files}.{ending}", path := self._context.new_path("stream"))
                sources.append(Source(part, "", path))
        return sources

    def _retire(self, slot: int) -> None:
        process = self._processes.pop(slot)
        for descriptor in process.socket.fileno(), *process.read_ends:
            self._loop.unwatch(descriptor)
        process.close()
