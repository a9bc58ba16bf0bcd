"""Starts a worker: `python -m farm.workers TICKET [NAME=VALUE]...`.

Users get here through `farm worker`, local backends and pilots. The names are slots, memory (in
bytes), gpus (ids, with commas), walltime (seconds), pilot (its id) and group (the pilot's), and:

master   the process that started it, and that it ends with
scratch  the directory to make for its files; by default, a new one in $TMPDIR
home     a pilot's directory, to use for its files instead. The worker ends with the pilot

Either directory is the worker's to remove.
"""

import ctypes
import os
import re
import signal
import sys
import threading
from contextlib import suppress

from farm import host
from farm.protocol import VERSION, Hello, Room

from .context import WorkerContext
from .loop import Loop
from .processes import ChildProcesses

_OWN_DESCRIPTORS = 28
_DESCRIPTORS_A_SLOT = 5  # with a warm process; a command takes 2
_M_ARENA_MAX = -8  # for glibc's mallopt


def main(ticket: str, options: dict[str, str]) -> int:
    ticket, started_by = os.path.abspath(ticket), os.getppid()
    cpus = int(options.get("slots") or host.usable_cores())
    gpus = _gpus(options)
    room = Room(cpus, int(options.get("memory") or host.usable_memory()), len(gpus))
    wanted = _OWN_DESCRIPTORS + (_DESCRIPTORS_A_SLOT + 2) * cpus
    limit = host.raise_descriptor_limit(1024 + wanted)
    slot_count = max(1, min(cpus, (limit - _OWN_DESCRIPTORS) // _DESCRIPTORS_A_SLOT))
    node, token = os.uname().nodename, os.urandom(3).hex()
    name = f"{node.partition('.')[0]}-{os.getpid()}-{token}"
    scratch = os.path.realpath(
        options.get("home") or options.get("scratch") or host.scratch_path(name)
    )
    seconds = _seconds_left(options)
    pilot, group = options.get("pilot", ""), options.get("group", "")
    hello = Hello(VERSION, name, node, os.getpid(), pilot, room, seconds, (), group)
    _keep_threads_small()
    loop = Loop()
    loop.catch([signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
    children = ChildProcesses(3 * slot_count + 8, scratch)
    try:
        if "home" not in options:
            os.mkdir(scratch, 0o700)  # only now that there is a keeper to remove it
        from .agent import Agent, Parent  # after the keeper's fork, which they would make larger

        parent = None
        if "master" in options:
            parent = Parent(int(options["master"]), "master")
        elif "home" in options:  # not by the shell's id, since --worker-python may be a wrapper
            parent = Parent(started_by, "pilot")
        context = WorkerContext(scratch, cpus)
        context.lacks_descriptors = limit < wanted
        bye = Agent(ticket, hello, loop, children, context, gpus, slot_count, parent).run()
    finally:
        children.close()
    if bye.broken:
        print(f"farm worker on {node}: {bye.reason}", file=sys.stderr, flush=True)
    return 3 if bye.broken else 0


def _gpus(options: dict[str, str]) -> list[str]:
    if "gpus" not in options:
        return host.usable_gpus()
    return [device for device in options["gpus"].split(",") if device]


def _keep_threads_small() -> None:
    """Give threads small stacks and no malloc arenas, so that many fit within `ulimit -v`."""
    threading.stack_size(1 << 20)
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_ARENA_MAX, 1)


def _seconds_left(options: dict[str, str]) -> float | None:
    """Return what is left of the walltime, less a margin in which to report."""
    limits = [float(options["walltime"])] if options.get("walltime") else []
    if job := os.environ.get("SLURM_JOB_ID"):
        import subprocess

        with suppress(OSError, subprocess.SubprocessError):
            left = subprocess.check_output(["squeue", "-hj", job, "-o%L"], text=True, timeout=20)
            if found := re.match(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)$", left, re.M):
                days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
                limits.append(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    return min(limits) - min(30, min(limits) / 20) if limits else None


if __name__ == "__main__":
    # No tidying of the interpreter: the process is ending, and a run waits for that.
    os._exit(main(sys.argv[1], dict(word.split("=", 1) for word in sys.argv[2:])))
