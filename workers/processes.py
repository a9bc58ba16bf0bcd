"""Starts the worker's child processes, and sees that none outlives its task or the worker.

Each child leads a process group. A *keeper* process shares the table of those groups, and ends
them if the worker is killed. On Linux the worker also adopts what escapes from a group.
"""

import ctypes
import mmap
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from farm.host import remove_tree

if TYPE_CHECKING:
    import psutil

PR_SET_CHILD_SUBREAPER = 36
OnExit = Callable[[int, resource.struct_rusage], None]  # exit code, or minus the signal
# A child starts with the default action for each, whichever Python or the pilot ignores.
_SIGNALS = tuple(map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}))


class _Child(NamedTuple):
    cell: int  # its place in the table that the keeper shares
    ended: OnExit


class ChildProcesses:
    def __init__(self, capacity: int, scratch: str) -> None:
        """Fork the keeper, so call this before any thread exists."""
        self._scratch = scratch
        self._groups = memoryview(mmap.mmap(-1, 4 * capacity)).cast("i")
        self._free_cells = list(range(capacity))
        self._children: dict[int, _Child] = {}
        self._to_keeper, to_worker = socket.socketpair()
        self._keeper = os.fork()
        if not self._keeper:
            self._keep(to_worker)
        to_worker.close()
        self._to_keeper.recv(1)  # from here on, a signal to the worker's group spares the keeper
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def spawn(
        self,
        program: str,
        argv: Sequence[str],
        env: Mapping[bytes, bytes],
        cwd: str,
        descriptors: Sequence[int],
        ended: OnExit,
    ) -> int:
        """Start a child with `descriptors` as its 0, 1, 2 and so on."""
        os.chdir(cwd)  # posix_spawn has no way to; the worker itself uses absolute paths only
        moves = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(descriptors)]
        pid = os.posix_spawn(
            program, list(argv), env, file_actions=moves, setpgroup=0, setsigdef=_SIGNALS
        )
        cell = self._free_cells.pop()
        self._groups[cell], self._children[pid] = pid, _Child(cell, ended)
        return pid

    def may_have_orphans(self) -> bool:
        """Whether anything that an ended child started might still be alive."""
        try:  # orphans are adopted by the first thread
            with open(f"/proc/self/task/{os.getpid()}/children", "rb", 0) as file:
                return bool({*map(int, file.read().split())} - {self._keeper, *self._children})
        except OSError:
            return True

    def reap(self) -> None:
        """Collect every child that has ended, kill what is left of its group, and report it."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if pid == self._keeper:
                self._keeper = 0
            elif pid in self._children:
                signal_group(pid, signal.SIGKILL)
                cell, ended = self._children.pop(pid)
                self._groups[cell] = 0
                self._free_cells.append(cell)
                ended(os.waitstatus_to_exitcode(status), usage)

    def close(self) -> None:
        """End every descendant, and remove the scratch directory."""
        for pid in self._children:
            signal_group(pid, signal.SIGKILL)
        remove_tree(self._scratch)  # while the keeper could still finish the job
        if self._keeper:
            os.kill(self._keeper, signal.SIGKILL)
        for pid in filter(None, (*self._children, self._keeper)):
            os.waitpid(pid, 0)
        with suppress(ChildProcessError):
            while True:
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    _, *orphans = process_tree(os.getpid())
                    signal_all(orphans, signal.SIGKILL)
                    os.wait()
        remove_tree(self._scratch)

    def _keep(self, to_worker: socket.socket) -> None:
        """Be the keeper: say so, wait until the worker is gone, and clear up after it."""
        try:
            os.setsid()
            self._to_keeper.close()
            for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
                signal.signal(number, signal.SIG_IGN)
            with suppress(ConnectionError):
                to_worker.send(b".")
                to_worker.recv(1)
            for pid in filter(None, self._groups):
                processes = process_tree(pid)
                signal_group(pid, signal.SIGKILL)
                signal_all(processes, signal.SIGKILL)
            remove_tree(self._scratch)
        finally:
            os._exit(0)


def process_tree(pid: int) -> "list[psutil.Process]":
    """List a process and its descendants."""
    import psutil

    try:
        top = psutil.Process(pid)
        return [top, *top.children(recursive=True)]
    except psutil.Error:
        return []


def resident_bytes(processes: "list[psutil.Process]", limit: int) -> int:
    """Add up their memory. Past `limit` it is measured the slow way, counting shared pages once."""
    import psutil

    resident = proportional = 0
    for process in processes:
        with suppress(psutil.Error):
            resident += process.memory_info().rss
    if resident <= limit:
        return resident
    for process in processes:
        with suppress(psutil.Error):
            memory = process.memory_full_info()
            proportional += getattr(memory, "pss", memory.uss)
    return proportional


def signal_all(processes: "list[psutil.Process]", number: int) -> None:
    import psutil

    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def signal_group(pid: int, number: int) -> None:
    try:
        os.killpg(pid, number)
    except (ProcessLookupError, PermissionError):
        pass
