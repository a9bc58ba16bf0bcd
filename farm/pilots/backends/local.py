"""Workers as processes on this machine. They end with their master."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from ... import host
from ..backend import Backend, Pilot, PilotRequest


class _Child(NamedTuple):
    process: "subprocess.Popen[bytes]"
    place: int  # which share of the GPUs is its own
    scratch: str


class Local(Backend):
    """`workers` processes, which share this machine's memory and GPUs, and by default its cores."""

    poll_seconds = 0.5
    is_local = True
    name = "local"

    def __init__(self, workers: int = 1, slots: int | None = None, **options: Any) -> None:
        super().__init__(workers, slots, **options)
        self.slots = slots or max(1, host.usable_cores() // workers)
        self.memory = self.memory or host.usable_memory() // workers
        devices = host.usable_gpus()
        self.gpus = len(devices) // workers if self.gpus is None else self.gpus
        wanted = self.gpus * workers
        self._devices = devices if len(devices) >= wanted else [str(n) for n in range(wanted)]
        self._children: dict[str, _Child] = {}

    def submit(self, request: PilotRequest, count: int) -> list[str]:
        taken = {child.place for child in self._children.values()}
        free = [place for place in range(self.workers) if place not in taken]
        return [self._start(request, place) for place in free[:count]]

    def poll(self, request: PilotRequest) -> dict[str, Pilot]:
        pilots = {}
        for id, child in list(self._children.items()):
            code = child.process.poll()
            pilots[id] = Pilot("running") if code is None else Pilot("ended", _ending(code))
            if code is not None:
                self._bury(id)
        return pilots

    def cancel(self, request: PilotRequest, ids: Sequence[str]) -> None:
        processes = {id: self._children[id].process for id in ids if id in self._children}
        for process in processes.values():
            process.terminate()
        deadline = time.monotonic() + 5
        for id, process in processes.items():
            while process.poll() is None:  # `wait` with a timeout would look ever more seldom
                time.sleep(0.002)
                if time.monotonic() > deadline:
                    process.kill()
            self._bury(id)

    def close(self, request: PilotRequest, ids: Sequence[str]) -> None:
        self.cancel(request, list(self._children))

    def _start(self, request: PilotRequest, place: int) -> str:
        id, (slots, memory, gpus) = f"local-{os.urandom(4).hex()}", self.sizes.largest
        scratch = host.scratch_path(id)  # the worker makes it, once it has a keeper to remove it
        options = {
            "pilot": id,
            "group": self.name,
            "master": os.getpid(),
            "scratch": scratch,
            "slots": slots,
            "memory": memory,
            "gpus": ",".join(self._devices[place * gpus : (place + 1) * gpus]),
            "walltime": request.walltime or "",
        }
        argv = [sys.executable, "-m", "farm.workers", request.ticket]
        with open(f"{request.directory}/{id}.err", "wb") as log:
            # In a session of its own, so that Ctrl-C reaches the master alone; and away from the
            # user's directory, whose modules could hide the worker's.
            process = subprocess.Popen(
                [*argv, *(f"{name}={value}" for name, value in options.items())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=request.directory,
                env=_with_absolute_python_path(),
                start_new_session=True,
            )
        self._children[id] = _Child(process, place, scratch)
        return id

    def _bury(self, id: str) -> None:
        host.remove_tree(self._children.pop(id).scratch)


def _with_absolute_python_path() -> dict[str, str] | None:
    if not (path := os.environ.get("PYTHONPATH")):
        return None
    return os.environ | {"PYTHONPATH": ":".join(map(os.path.abspath, path.split(":")))}


def _ending(code: int) -> str:
    return f"exit code {code}" if code >= 0 else f"signal {-code}"
