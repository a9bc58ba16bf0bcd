"""Backends supply workers. Each is three methods: submit, poll and cancel."""

import os
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..core.events import Pilot
from ..core.shapes import Sizes
from ..task import InputError, parse_bytes, parse_seconds

__all__ = ["Backend", "Pilot", "PilotRequest"]


@dataclass(frozen=True)
class PilotRequest:
    """What the pilots of a run should be."""

    name: str  # the run's, the same for each of its masters; letters, digits and a dash
    directory: str  # private to the backend. A pilot's stderr is looked for in ID.err there
    ticket: str  # the path of the run's ticket
    slots: int
    memory: int | None  # bytes; None if no task states any
    disk: int
    gpus: int
    walltime: float | None  # seconds
    # The text of a POSIX shell script that runs a worker, given the pilot's id as its argument.
    # It holds the workers' key, so keep it from other users.
    script: Callable[[], str]
    runtime: Callable[[], str]  # the path of the archive that the script needs on a bare node


class Backend(ABC):
    """All methods are called from one thread of their own, so they may be slow. They raise
    `OSError` with the batch system's own words."""

    poll_seconds = 5.0
    timeout = 120.0  # for each batch command
    sends_runtime = False  # as runtime.tar.gz beside the script; otherwise the script fetches it
    is_local = False
    name = "custom"  # of the group that its pilots form

    def __init__(
        self,
        workers: int,
        slots: int | None = None,
        *,
        memory: int | str | None = None,
        disk: int | str | None = None,
        gpus: int | None = None,
        walltime: float | str | None = None,
        max_idle: int = 100,
        submit_options: Mapping[str, str] | None = None,
        setup: str = "",
        setup_inputs: Sequence[str | os.PathLike[str]] = (),
        worker_python: str = "",
    ) -> None:
        for name, value in ("workers", workers), ("slots", slots), ("max_idle", max_idle):
            if value is not None and value < 1:
                raise InputError(f"{name} must be at least 1, not {value}")
        self.workers, self.slots, self.gpus, self.max_idle = workers, slots, gpus, max_idle
        self.memory = None if memory is None else parse_bytes(memory)
        self.disk = None if disk is None else parse_bytes(disk)
        self.walltime = None if walltime is None else parse_seconds(walltime)
        self.submit_options = {key: str(value) for key, value in (submit_options or {}).items()}
        self.setup, self.worker_python = setup, worker_python
        self.setup_inputs = [os.fspath(path) for path in setup_inputs]
        self._command: subprocess.Popen[str] | None = None

    @abstractmethod
    def submit(self, request: PilotRequest, count: int) -> Sequence[str]:
        """Start up to `count` pilots, and return their ids."""

    @abstractmethod
    def poll(self, request: PilotRequest) -> Mapping[str, Pilot]:
        """The run's pilots by id, also those of an earlier master. One left out has ended."""

    @abstractmethod
    def cancel(self, request: PilotRequest, ids: Sequence[str]) -> None:
        """End these pilots, some of which may have ended already."""

    def check(self) -> None:
        """Raise `InputError` if this backend cannot work here."""
        return None

    def take_pilot_options(self, options: Mapping[str, str]) -> bool:
        """A task file's submit commands for HTCondor pilots. Returns whether they are used."""
        return False

    def describe(self, request: PilotRequest, count: int) -> str:
        """What `submit` would hand the batch system, for `--dry-run`."""
        return ""

    def close(self, request: PilotRequest, ids: Sequence[str]) -> None:
        """The run is ending, and these are the pilots that it knows of."""
        if ids:
            self.cancel(request, ids)

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.slots, self.memory, self.disk, self.gpus, self.walltime)

    def run(self, argv: Sequence[str], text: str = "", cwd: str | None = None) -> str:
        """Run a batch command with `text` as its input, and return its output."""
        pipe = subprocess.PIPE
        self._command = process = subprocess.Popen(
            argv,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            cwd=cwd,
            errors="surrogateescape",
            start_new_session=True,
        )
        try:
            out, err = process.communicate(text, self.timeout)
        except subprocess.TimeoutExpired:
            self.interrupt()
            process.communicate()
            raise TimeoutError(f"{argv[0]} did not answer in {self.timeout:g} s") from None
        if process.returncode:
            raise OSError(f"{argv[0]}: {(err or out).strip()[-2000:] or process.returncode}")
        return out

    def interrupt(self) -> None:
        """End the batch command that is running, from any thread."""
        if (process := self._command) and process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
