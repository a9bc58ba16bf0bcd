"""The ways in which farm's command line is run and watched."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import psutil

from farm.pilots import runtime

from . import taskfiles
from .process import MEGABYTE, Process, Sample, Trial, require

FARM = (sys.executable, "-m", "farm")
RUN = "run.farm"
INTERRUPTED = 130
IDLE_SECONDS = 10
SETTLE_SECONDS = 2


def command(trial: Trial, source: list[str] | None = None) -> list[str]:
    job, settings = trial.job, trial.settings
    argv = [*FARM, "run", "--json", "--run-dir", RUN, *job.options]
    argv += [f"--workers={job.workers}", f"--slots={job.slots}"]
    if job.pool:
        argv += [f"--backend={settings.backend}", f"--listen={settings.listen}"]
        argv += [f"--submit-option={option}" for option in settings.submit_options]
    return argv + (source or taskfiles.FORMS[job.form](job, trial.directory))


def summary(process: Process) -> dict[str, Any]:
    return dict(json.loads(process.stdout))


def run(trial: Trial) -> Sample:
    """Runs the job to its end."""
    return ended(trial, trial.run(command(trial)))


def ended(trial: Trial, process: Process) -> Sample:
    said = summary(process)
    trial.require_all(said["succeeded"] - said["reused"])
    return {
        "seconds": process.seconds,
        "master_mb": process.peak_mb,
        "tasks_a_bundle": trial.job.tasks / said["bundles"],
        "workers": said["workers"],
        "staged_mb": said["staged_bytes"] / MEGABYTE,
    }


def program(trial: Trial) -> Sample:
    sample = run(trial)
    return {**sample, "copies": round(sample["staged_mb"] * MEGABYTE / trial.job.data_bytes, 2)}


def pilots(trial: Trial) -> Sample:
    """Counts the jobs that entered the queue, and charges each with the pilots' archive."""
    archive_mb = os.path.getsize(runtime.build()) / MEGABYTE
    submitted = 0
    with trial.start(command(trial)) as master:
        while not master.poll():  # HTCondor's event log is removed when the run ends
            with suppress(OSError):
                events = (trial.directory / RUN / "pilots/htcondor/events").read_text()
                submitted = max(submitted, events.count("Job submitted from host"))
        sample = ended(trial, master.wait())
    require(submitted or trial.settings.backend != "htcondor", "the pilots' event log was not seen")
    jobs = max(submitted, sample["workers"])  # on Slurm, those that joined
    return {
        **sample,
        "jobs_a_worker": jobs / trial.job.workers,
        "moved_mb": sample["staged_mb"] + jobs * archive_mb,
        "unbundled_mb": trial.job.tasks * trial.job.data_bytes / MEGABYTE,
    }


def first_start(trial: Trial) -> Sample:
    """Every task makes a file. The run is interrupted soon after the first has appeared."""
    mark = ("/usr/bin/touch", f"{trial.directory}/started-{{index}}")
    trial = replace(trial, job=trial.job._replace(cmd=mark))
    with trial.start(command(trial)) as master:
        master.until(lambda: any(trial.directory.glob("started-*")))
        seconds = master.age
        while master.age < seconds + SETTLE_SECONDS and not master.poll():
            pass
        master.interrupt()
        master.wait((0, INTERRUPTED))
    total = summary(trial.run([*FARM, "status", RUN, "--json"]))["total"]
    require(total == trial.job.tasks, f"{total} of {trial.job.tasks} tasks were read")
    return {"start_seconds": seconds, "master_mb": master.peak_mb}


def reading(trial: Trial) -> Sample:
    """The first start, at full size and at a tenth of it."""
    tenth = Trial(trial.job.scaled(0.1), trial.directory / "tenth", trial.settings)
    tenth.directory.mkdir()
    small, full = first_start(tenth), first_start(trial)
    return {**full, "growth": full["start_seconds"] / small["start_seconds"]}


@contextmanager
def held_open(trial: Trial) -> Iterator[Process]:
    """Starts the job with one more task, which blocks until the `with` block is left."""
    os.mkfifo(trial.directory / "gate")
    gate = json.dumps({"cmd": ": >started; read <gate", "priority": 1})
    lines = chain([gate], taskfiles.json_lines(trial.job))
    file = taskfiles.write(trial.directory / "tasks.jsonl", lines)
    with (
        (trial.directory / "gate").open("r+b", buffering=0) as pipe,
        trial.start(command(trial, [file])) as master,
    ):
        master.until((trial.directory / "started").exists)
        yield master
        pipe.write(b"\n")
        master.wait()
    trial.require_all(summary(master)["succeeded"] - 1)


def large_run(trial: Trial) -> Sample:
    """Runs the job to its end, and times every command that reads or resumes it."""

    def timed(*argv: str) -> float:
        return trial.run([*FARM, argv[0], RUN, *argv[1:]]).seconds

    with held_open(trial) as master:
        sample = {"start_seconds": master.age}
        sample |= {f"live_{name}": timed(name) for name in ("status", "why")}
    sample |= {"seconds": master.seconds, "master_mb": master.peak_mb}
    sample |= {f"ended_{name}": timed(name) for name in ("status", "why", "results", "output")}
    sample["ended_report"] = timed("report", "-o", "report.html")
    sample["report_mb"] = (trial.directory / "report.html").stat().st_size / MEGABYTE
    resumed = trial.run(command(trial, ["tasks.jsonl"]))
    require(summary(resumed)["reused"] == trial.job.tasks + 1, "the resume ran tasks again")
    return {**sample, "resume_seconds": resumed.seconds, "resume_mb": resumed.peak_mb}


def idle(trial: Trial) -> Sample:
    """Watches the master and its worker while the only task blocks."""

    def cpu_seconds() -> float:
        return sum(sum(member.cpu_times()[:2]) for member in family)

    with held_open(trial) as master:
        time.sleep(SETTLE_SECONDS)
        family = [psutil.Process(master.pid), *psutil.Process(master.pid).children(recursive=True)]
        window = IDLE_SECONDS * min(1, trial.settings.scale)
        before = cpu_seconds()
        time.sleep(window)
        sample = {
            "idle_percent": 100 * (cpu_seconds() - before) / window,
            "worker_mb": max(member.memory_info().rss for member in family[1:]) / MEGABYTE,
            "family_mb": sum(member.memory_full_info().pss for member in family[1:]) / MEGABYTE,
        }
    return sample
