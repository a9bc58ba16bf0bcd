"""Whether a master goes on answering and lending while it has slow work to do."""

import json
import time
from itertools import pairwise
from typing import Any

from . import taskfiles
from .probes import FARM, INTERRUPTED, RUN, command, summary
from .process import Sample, Trial, require

# Under a limit of 1, so that each start needs the master, and no backlog can hide a stall.
_TICKS = {
    "cmd": "date +%s.%N >> starts; sleep 0.02",
    "count": 10**6,
    "stage": "ticks",
    "priority": 1,
}


def measure(trial: Trial) -> Sample:
    """Hashes a large input, adds the job's lines, and makes a report once they have run."""
    job, directory, sample = trial.job, trial.directory, Sample()
    with (directory / "large").open("wb") as file:
        file.truncate(job.data_bytes)
    ticks = taskfiles.write(directory / "ticks.jsonl", [json.dumps(_TICKS)])
    # Only a task that is lent has its input sent, and no worker has room for this one.
    hashed = {"cmd": ["true"], "inputs": ["large"], "cpus": 1000}
    large = taskfiles.write(directory / "large.jsonl", [json.dumps(hashed)])
    lines = taskfiles.write(directory / "tasks.jsonl", taskfiles.json_lines(job))

    def status() -> tuple[float, dict[str, Any]]:
        process = trial.run([*FARM, "status", RUN, "--json"])
        return process.seconds, summary(process)

    def watch(name: str, *words: str) -> None:
        began, answers = time.time(), list[float]()
        with trial.start([*FARM, *words]) as process:
            while not (answers and process.poll()):
                answers.append(status()[0])
            process.wait()
        ended = time.time()
        starts = map(float, (directory / "starts").read_text().split())
        moments = [began, *(start for start in starts if began < start < ended), ended]
        sample[f"{name}_status"] = max(answers)
        sample[f"{name}_gap"] = max(later - earlier for earlier, later in pairwise(moments))

    with trial.start([*command(trial, [ticks]), "--limit=ticks=1"]) as master:
        master.until((directory / "starts").exists)
        watch("hashing", "add", RUN, large)
        watch("adding", "add", RUN, lines)
        master.until(lambda: _unstaged(status()[1])["succeeded"] == job.tasks)
        watch("reporting", "report", RUN, "-o", "report.html")
        master.interrupt()
        master.wait((INTERRUPTED,))
    require(summary(master)["failed"] == 1, "the large input's task was not refused")
    return sample


def _unstaged(status: dict[str, Any]) -> dict[str, Any]:
    (stage,) = (stage for stage in status["stages"] if stage["stage"] is None)
    return dict(stage)
