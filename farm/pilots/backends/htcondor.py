"""Pilots as HTCondor jobs, which need no file system in common with the submit machine."""

import json
import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import ceil

from ...store.directory import write_private
from ...task import InputError
from ..backend import Backend, Pilot, PilotRequest

MEMORY_A_SLOT = 1 << 30  # where no task states any; HTCondor's own default is 128 MB
ASK_SECONDS = 120  # the schedd is asked when the event log has grown, and otherwise this often
_STATES = {1: "queued", 2: "running", 5: "held", 6: "running", 7: "running"}
_OWN = {"executable", "arguments", "queue", "log", "error", "initialdir", "transfer_input_files"}


class HTCondor(Backend):
    name = "htcondor"
    poll_seconds = 2.0
    sends_runtime = True
    _seen: tuple[str, int] = ("", 0)
    _asked = 0.0
    _pilots: dict[str, Pilot]

    def check(self) -> None:
        if not shutil.which("condor_submit"):
            raise InputError("condor_submit is not on PATH. Run this on an HTCondor submit machine")
        for key, value in self.submit_options.items():
            if not re.fullmatch(r"\+?[\w.]+", key) or re.search(r"[\r\n]|\\\s*$", value):
                raise InputError(f"--submit-option takes one line, KEY=VALUE, not {key}={value!r}")
            if key.lower() in _OWN:
                raise InputError(f'--submit-option cannot set "{key}", which pilots need')
        for url in self._plugin_urls():
            if re.search(r"[\s,$\\]", url):
                raise InputError(
                    f"--setup-input {url}: write spaces, commas and $ as %20, %2C, %24"
                )

    def take_pilot_options(self, options: Mapping[str, str]) -> bool:
        self.submit_options = {**options, **self.submit_options}
        self.check()
        return True

    def describe(self, request: PilotRequest, count: int) -> str:
        # Every path here is relative, so that none of the user's can be read as a macro.
        commands = {
            "executable": "pilot.sh",
            "arguments": "$(Cluster).$(Process)",
            "error": "$(Cluster).$(Process).err",
            "log": "events",
            "should_transfer_files": "YES",
            "when_to_transfer_output": "ON_EXIT",
            "transfer_input_files": ", ".join(["runtime.tar.gz", *self._plugin_urls()]),
            "transfer_output_files": '""',
            "request_cpus": request.slots,
            "request_memory": f"{_megabytes(request.memory or request.slots * MEMORY_A_SLOT)}MB",
            "request_disk": f"{_megabytes(request.disk)}MB",
            **({"request_gpus": request.gpus} if request.gpus else {}),
            "batch_name": request.name,
            "job_max_vacate_time": 30,
            # For the pilots of a master that never came back. One that starts leaves by itself.
            "periodic_remove": "JobStatus != 2 && time() - EnteredCurrentStatus > "
            "(JobStatus == 5 ? 3600 : 604800)",
            **self.submit_options,
            "My.FarmRun": f'"{request.name}"',
        }
        return "".join(f"{key} = {value}\n" for key, value in commands.items()) + f"queue {count}\n"

    def submit(self, request: PilotRequest, count: int) -> list[str]:
        write_private(f"{request.directory}/pilot.sh", request.script(), 0o700)
        link = f"{request.directory}/runtime.tar.gz"
        if os.path.realpath(link) != (archive := os.path.realpath(request.runtime())):
            with suppress(FileNotFoundError):
                os.unlink(link)
            os.symlink(archive, link)
        said = self.run(
            ["condor_submit", "-terse", "-"], self.describe(request, count), request.directory
        )
        self._asked = 0.0
        return [
            f"{cluster}.{process}"
            for cluster, first, last in re.findall(r"^(\d+)\.(\d+) - \d+\.(\d+)", said, re.M)
            for process in range(int(first), int(last) + 1)
        ]

    def poll(self, request: PilotRequest) -> dict[str, Pilot]:
        events = f"{request.directory}/events"
        if not os.path.exists(events):
            return {}
        seen = events, os.path.getsize(events)
        if seen != self._seen or time.monotonic() - self._asked > ASK_SECONDS:
            # The log is written just before the queue changes, so ask once more when it is quiet.
            pilots, asked = self._ask(request), time.monotonic() if seen == self._seen else 0.0
            self._seen, self._asked, self._pilots = seen, asked, pilots
        return self._pilots

    def cancel(self, request: PilotRequest, ids: Sequence[str]) -> None:
        with suppress(OSError):  # it also fails for a pilot that has just ended
            self.run(["condor_rm", *ids])

    def close(self, request: PilotRequest, ids: Sequence[str]) -> None:
        deadline = time.monotonic() + 45
        if os.path.exists(f"{request.directory}/events"):
            self.cancel(request, _whose(request))
            while self._ask(request):
                if time.monotonic() > deadline:
                    raise OSError(
                        f"condor_rm -constraint '{_whose(request)[1]}' has not cleared them"
                    )
                time.sleep(0.2)

    def _ask(self, request: PilotRequest) -> dict[str, Pilot]:
        wanted = "ClusterId,ProcId,JobStatus,HoldReason,RemoteHost"
        said = self.run(["condor_q", "-json", "-attributes", wanted, *_whose(request)])
        return {
            f"{ad['ClusterId']}.{ad['ProcId']}": Pilot(
                _STATES.get(ad["JobStatus"], "ended"),
                ad.get("HoldReason", ""),
                ad.get("RemoteHost", "").rpartition("@")[2],
            )
            for ad in json.loads(said.strip() or "[]")
        }

    def _plugin_urls(self) -> list[str]:
        """Those that only HTCondor can deliver, such as osdf://. The worker fetches the others."""
        urls = [source for source in self.setup_inputs if "://" in source]
        return [url for url in urls if not url.startswith(("http:", "https:", "ftp:", "file:"))]


def _whose(request: PilotRequest) -> list[str]:
    return ["-constraint", f'FarmRun == "{request.name}"']


def _megabytes(size: int) -> int:
    return ceil(size / 2**20)
