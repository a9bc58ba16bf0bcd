"""Runs command tasks: one process each, with its output captured."""

import errno
import os
import re
import resource
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial

from farm.protocol import INLINE_BYTES, STDERR, STDIN, STDOUT, Cause, Failure, Outcome

from .attempt import Attempt, Invocation, Source, describe_exit
from .cache import Cache
from .context import WorkerContext
from .loop import Loop
from .processes import ChildProcesses

# Plain words whose first has a slash mean the same without bash, which costs as much as the task.
_PLAIN = re.compile(r"[ \t]*[\w.+-]*/[\w./+-]*(?:[ \t]+[\w./+=:,@%-]+)*[ \t]*\Z", re.ASCII)
_LONGEST_ARGUMENT = 30_000  # characters; Linux takes 128 KB
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class _Capture:
    """Keeps one stream of a command, in memory or, once it is long, in a file.

    The command writes to a pipe, since `> /dev/stderr` would truncate a file.
    """

    __slots__ = ("_context", "_loop", "content", "error", "read_end", "write_end")

    def __init__(self, loop: Loop, context: WorkerContext) -> None:
        self._loop, self._context = loop, context
        self.read_end, self.write_end = os.pipe()
        self.content: bytes | str = b""  # or the path of the file that holds it
        self.error: OSError | None = None
        os.set_blocking(self.read_end, False)
        loop.watch(self.read_end, self.read)

    def read(self) -> bool:
        """Keep what the pipe holds, and say whether there was anything."""
        try:
            data = os.read(self.read_end, INLINE_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self._loop.unwatch(self.read_end)
            os.close(self.read_end)
            self.read_end = -1
            return False
        if isinstance(self.content, bytes):
            self.content = data = self.content + data
            if len(data) <= INLINE_BYTES:
                return True
            self.content = self._context.new_path("stream")
        try:
            with open(self.content, "ab") as file:
                file.write(data)
        except OSError as error:
            self.error = error
        return True

    def close(self) -> None:
        for _ in range(32):  # all that a pipe can hold; a daemon that escaped may write for ever
            if self.read_end < 0 or not self.read():
                break
        if self.read_end >= 0:
            self._loop.unwatch(self.read_end)
            os.close(self.read_end)


class Commands:
    def __init__(
        self,
        loop: Loop,
        children: ChildProcesses,
        context: WorkerContext,
        cache: Cache,
        ended: Callable[[Attempt, Outcome, list[Source]], None],
    ) -> None:
        self._loop, self._context = loop, context
        self._children, self._cache, self._ended = children, cache, ended
        self._own_peak = 0

    def start(self, attempt: Attempt) -> None:
        """Start its process. If that raises, nothing is left open."""
        context, job = self._context, attempt.job
        recipe, cwd = job.recipe, context.working_directory(attempt)
        task = Invocation(*job.data)
        env = context.shared_variables(attempt) | context.task_variables(attempt, task, cwd)
        argv = self._argv(task.payload)
        program = argv[0] if "/" in argv[0] else _which(argv[0], env, cwd)
        captures: list[_Capture] = []
        stdin = self._open_stdin(attempt)
        try:
            for _ in range(1 if recipe.merge else 2):
                captures.append(_Capture(self._loop, context))
            streams = stdin, captures[0].write_end, captures[-1].write_end
            ended = partial(self._exited, attempt, captures)
            try:
                attempt.pid = self._children.spawn(program, argv, env, cwd, streams, ended)
            except OSError as error:
                if error.errno != errno.ENOEXEC or b"\0" in _first_line(program):
                    raise _explain(error, program) from None
                argv = ["bash", program, *argv[1:]]  # a script with no #! line, as a shell has it
                shell = _which("bash", env, cwd)
                attempt.pid = self._children.spawn(shell, argv, env, cwd, streams, ended)
        except Exception:
            for capture in captures:
                capture.close()
            raise
        finally:
            for capture in captures:
                os.close(capture.write_end)
            if stdin != context.devnull:
                os.close(stdin)

    def _argv(self, command: str | tuple[str, ...]) -> list[str]:
        if not isinstance(command, str):
            return list(command)
        if _PLAIN.match(command):
            return command.split()
        if len(command) < _LONGEST_ARGUMENT:
            return ["bash", "-c", "--", command]
        with open(script := self._context.new_path("script"), "wb") as file:
            file.write(b'rm -f -- "$0"\n' + os.fsencode(command))
        return ["bash", script]

    def _open_stdin(self, attempt: Attempt) -> int:
        recipe = attempt.job.recipe
        if not recipe.stdin:
            return self._context.devnull
        path = os.path.join(self._context.site.directory, recipe.stdin)
        for entry in recipe.files if attempt.sandbox else ():
            if entry.kind == STDIN:
                path = self._cache.path(entry.digest)
        return os.open(path, os.O_RDONLY)

    def _exited(
        self, attempt: Attempt, captures: list[_Capture], code: int, usage: resource.struct_rusage
    ) -> None:
        job, seconds = attempt.job, time.monotonic() - attempt.began
        failure = Failure(Cause.EXIT, describe_exit(code)) if code else None
        sources = []
        for part, capture in zip((STDOUT, STDERR), captures, strict=False):
            capture.close()
            if capture.error:
                reason = f"the worker could not keep its output: {capture.error.strerror}"
                failure = Failure(Cause.WORKER, reason)
            if capture.content:
                sources.append(Source(part, "", capture.content))
        # A child inherits its parent's peak, so a figure up to ours says nothing about it.
        if usage.ru_maxrss > self._own_peak:
            self._own_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        outcome = Outcome(
            job.task,
            job.loan,
            failure,
            exit_code=code,
            started=attempt.began + self._context.clock_offset,
            seconds=seconds,
            cpu_seconds=usage.ru_utime + usage.ru_stime,
            max_rss_bytes=usage.ru_maxrss * _RSS_UNIT if usage.ru_maxrss > self._own_peak else None,
            staging_seconds=attempt.staging_seconds,
        )
        self._ended(attempt, outcome, sources)


def _which(name: str, env: dict[bytes, bytes], cwd: str) -> str:
    """Find a program on a task's PATH, whose relative entries start from `cwd`."""
    folders = os.fsdecode(env[b"PATH"]).split(":")
    if name == "bash":  # a task's own PATH need not lead to the shell that runs its line
        folders += "/usr/bin", "/bin"
    if found := shutil.which(name, path=":".join(os.path.join(cwd, f) for f in folders)):
        return found
    if " " in name:
        hint = "A list is not split into words: give one item a word, or use a shell."
    else:
        hint = f'To run a file of your own, write "./{name}".'
    raise FileNotFoundError(errno.ENOENT, f"not found on the worker's PATH. {hint}", name)


def _first_line(program: str) -> bytes:
    try:
        with open(program, "rb") as file:
            return file.readline(256)
    except OSError:
        return b""


def _explain(error: OSError, program: str) -> OSError:
    """Reword an error of exec, which says "no such file" when it means a script's interpreter."""
    line = _first_line(program) if error.errno == errno.ENOENT else b""
    if line.startswith(b"#!"):
        error.strerror = f"the interpreter in its shebang line is not here: {os.fsdecode(line)!r}"
    elif line:
        error.strerror = "its loader is not on this node; link it statically"
    elif error.errno == errno.EACCES:
        error.strerror = "permission denied; try chmod +x"
    return error
