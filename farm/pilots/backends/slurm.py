"""Pilots as Slurm jobs; or, inside an allocation, as one step on each of its nodes."""

import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from math import ceil
from typing import Any

from ...task import InputError
from ..backend import Backend, Pilot, PilotRequest

MOST_IN_AN_ARRAY = 1000  # Slurm's default
# Slurm accepts such a job, and leaves it pending for ever.
_NEVER = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|Invalid"
    r"|JobHeld|PerJob|held state|NotAllowed"
)
_OWN = {"array", "job-name", "output", "error", "wrap"}


class Slurm(Backend):
    name = "slurm"
    poll_seconds = 5.0

    def __init__(
        self, workers: int | None = None, slots: int | None = None, **options: Any
    ) -> None:
        self._job = os.environ.get("SLURM_JOB_ID", "")
        self._cores: list[int] = []  # of each node of the allocation
        counts = os.environ.get("SLURM_JOB_CPUS_PER_NODE", "1") if self._job else ""
        for cores, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):
            self._cores += [int(cores)] * int(times or 1)
        if self._job:
            workers = min(workers or len(self._cores), len(self._cores))
            slots = min(slots or max(self._cores), max(self._cores))
        elif workers is None:
            raise InputError("say how many pilots there may be, with --workers")
        super().__init__(workers, slots, **options)
        self._steps: dict[str, subprocess.Popen[bytes]] = {}

    def check(self) -> None:
        if not shutil.which(command := "srun" if self._job else "sbatch"):
            raise InputError(f"{command} is not on PATH. Run this on a Slurm login node")
        for key in self.submit_options:
            if not re.fullmatch(r"[a-z][a-z-]+", name := key.lstrip("-")) or name in _OWN:
                raise InputError(
                    f'--submit-option cannot pass "{key}". Use a long name, as in partition=NAME'
                )

    def describe(self, request: PilotRequest, count: int) -> str:
        return (
            shlex.join(self._srun(request, 0) if self._job else self._sbatch(request, count)) + "\n"
        )

    def submit(self, request: PilotRequest, count: int) -> list[str]:
        if self._job:
            busy = self.poll(request)
            free = [n for n in range(self.workers) if all(not i.startswith(f"n{n}-") for i in busy)]
            return [self._start_step(request, place) for place in free[:count]]
        count = min(count, MOST_IN_AN_ARRAY)
        script = (
            '#!/bin/sh\nset -- "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"\n' + request.script()
        )
        said = self.run(self._sbatch(request, count), script)
        if not (job := re.search(r"^(\d+)(;.*)?$", said, re.M)):
            raise OSError(f"sbatch: {said.strip()}")
        return [f"{job[1]}_{index}" for index in range(count)]

    def poll(self, request: PilotRequest) -> dict[str, Pilot]:
        if self._job:
            self._steps = {id: step for id, step in self._steps.items() if step.poll() is None}
            return dict.fromkeys([*self._steps, *self._listed_steps(request)], Pilot("running"))
        pilots = {}
        for line in self.run(
            ["squeue", "-hr", f"--name={request.name}", "-o%i|%t|%N|%r"]
        ).splitlines():
            id, state, host, reason = line.split("|", 3)
            reason = "" if reason == "None" else reason
            if state in ("PD", "CF", "RH"):
                pilots[id] = Pilot("held" if _NEVER.search(reason) else "queued", reason)
            else:
                pilots[id] = Pilot("ended" if state == "CG" else "running", reason, host)
        return pilots

    def cancel(self, request: PilotRequest, ids: Sequence[str]) -> None:
        if self._job:
            listed = self._listed_steps(request)
            for id in self._steps.keys() & ids - listed.keys():
                self._steps[id].terminate()
            ids = [listed[id] for id in ids if id in listed]
        if ids:
            with suppress(OSError):  # it also fails for a pilot that has just ended
                self.run(["scancel", "--signal=TERM", *ids] if self._job else ["scancel", *ids])

    def close(self, request: PilotRequest, ids: Sequence[str]) -> None:
        deadline = time.monotonic() + 45
        if self._job:
            self.cancel(request, list(self.poll(request)))
        else:
            self.run(["scancel", f"--name={request.name}"])
        self.timeout = 10
        with suppress(TimeoutError):
            while self.poll(request):
                if time.monotonic() > deadline:
                    raise OSError(f"`scancel --name={request.name}` has not cleared them")
                time.sleep(0.3)

    def _sbatch(self, request: PilotRequest, count: int) -> list[str]:
        # The node may not see this directory, so the script sends its own stderr back.
        options: dict[str, Any] = {
            "job-name": request.name,
            "array": f"0-{min(count, MOST_IN_AN_ARRAY) - 1}",
            "cpus-per-task": request.slots,
            "mem": request.memory and f"{ceil(request.memory / 2**20)}M",
            "tmp": self.disk and f"{ceil(self.disk / 2**20)}M",
            "gres": request.gpus and f"gpu:{request.gpus}",
            "time": request.walltime and ceil(request.walltime / 60),
            "output": os.devnull,
            "chdir": "/tmp",
        }
        return ["sbatch", "--parsable", "--no-requeue", *self._arguments(options)]

    def _srun(self, request: PilotRequest, place: int, id: str = "ID") -> list[str]:
        options = {
            "job-name": f"{request.name}.{id}",
            "relative": str(place),
            "cpus-per-task": min(request.slots, self._cores[place]),
            "chdir": "/tmp",
        }
        return ["srun", "--overlap", *self._arguments(options), "/bin/sh", "-s", id]

    def _arguments(self, options: dict[str, Any]) -> list[str]:
        own = {"nodes": 1, "ntasks": 1} | {key: value for key, value in options.items() if value}
        given = {key.lstrip("-"): value for key, value in self.submit_options.items()}
        if "mem-per-cpu" in given:
            own.pop("mem", None)
        return [f"--{key}={value}" if value else f"--{key}" for key, value in (own | given).items()]

    def _start_step(self, request: PilotRequest, place: int) -> str:
        id, script = f"n{place}-{os.urandom(3).hex()}", request.script()
        with open(f"{request.directory}/{id}.err", "ab") as log:
            step = self._steps[id] = subprocess.Popen(
                self._srun(request, place, id),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        assert step.stdin
        with step.stdin as inlet:
            inlet.write(os.fsencode(script))
        return id

    def _listed_steps(self, request: PilotRequest) -> dict[str, str]:
        """Slurm's id for each pilot's step."""
        said = self.run(["squeue", "-hs", f"--jobs={self._job}", "-o%j %i"])
        return dict(re.findall(rf"^{request.name}\.(\S+) (\S+)$", said, re.M))
