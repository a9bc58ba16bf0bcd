"""Every workload, with its peers, its figures and its targets."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from . import busy, data, probes
from .contenders import Run, adapter
from .job import Job
from .records import Figure, Target


class Workload(NamedTuple):
    name: str
    title: str
    job: Job
    figures: Sequence[Figure]  # besides those of the targets; the first is the headline
    targets: Sequence[Target] = ()
    peers: Mapping[str, float] = {}  # with the share of the tasks that each is given
    farm: Run = probes.run
    prepare: Callable[[Job, Path], data.Expected] = data.nothing
    on_request: bool = False


class Simulation(NamedTuple):
    """A module whose `measure()` returns its own figures and targets."""

    name: str
    title: str
    module: str
    on_request: bool = False


RATE = Figure("rate", "tasks/s", "higher")
SECONDS = Figure("seconds", "seconds")
EFFICIENCY = Figure("efficiency", "% efficient", "higher")
SLOWDOWN = Figure("slowdown", "× ideal time")
EACH = Figure("ms_a_task", "ms a task")
WARM_EACH = Figure("warm_ms_a_task", "ms a call, workers up")
SMALLEST = Figure("smallest_ms", "ms a task at 90% efficiency")
BUNDLE = Figure("tasks_a_bundle", "tasks a bundle", "higher")
MEMORY = Figure("master_mb", "MB, master's peak")
START = Figure("start_seconds", "seconds to the first start")
GROWTH = Figure("growth", "× the time for a tenth of the tasks")
COPIES = Figure("copies", "copies sent")
WORKERS = Figure("workers", "workers that joined", "higher")
BYTE_RATE = Figure("mb_rate", "MB/s", "higher")
FILE_RATE = Figure("file_rate", "files/s", "higher")
JOBS = Figure("jobs_a_worker", "jobs queued a worker")
MOVED = Figure("moved_mb", "MB moved, pilots' archive included")
UNBUNDLED = Figure("unbundled_mb", "MB that one job a task would move (computed)")
IDLE_CPU = Figure("idle_percent", "% of a core, master and worker")
WORKER_MEMORY = Figure("worker_mb", "MB, worker's resident set")
FAMILY_MEMORY = Figure("family_mb", "MB, worker with its children (PSS)")
ANSWERS = [
    Figure(f"{when}_{command}", f"seconds for `farm {command}`, {when}")
    for when in ("live", "ended")
    for command in ("status", "why")
]
AFTERWARDS = [
    *(Figure(f"ended_{c}", f"seconds for `farm {c}`") for c in ("results", "output", "report")),
    Figure("resume_seconds", "seconds to resume"),
    Figure("resume_mb", "MB, master's peak on resume"),
]
SLOW_WORK = ("hashing", "adding", "reporting")
BUSY_ANSWERS = [
    Figure(f"{w}_status", f"seconds, slowest `farm status` while {w}") for w in SLOW_WORK
]
BUSY_GAPS = [Figure(f"{w}_gap", f"seconds, longest without a start while {w}") for w in SLOW_WORK]
REPORT = Figure("report_mb", "MB of report")

DISTRIBUTED = ("dask", "parsl", "hyperqueue", "taskvine")
ONE_MACHINE = ("c", "xargs", "parallel", "pool", "executor")
ONE_JOB_A_TASK = ("htcondor", "slurm")

TRUE = ("/bin/true", "{index}")
SLEEP = ("/bin/sleep", "{sleep}")
MODEL = ("./model", "{sleep}")
SHORT_BUNDLES = ("--bundle-time", "6s")
MILLION = 1_000_000
MASTER = adapter("master")


def each(*peers: str, share: float = 1) -> dict[str, float]:
    return dict.fromkeys(peers, share)


def reading(form: str, title: str, tasks: int, *targets: Target) -> Workload:
    job = Job(tasks, form=form)
    return Workload(
        f"read-{form}", title, job, [START, GROWTH, MEMORY], targets, farm=probes.reading
    )


def staging(name: str, title: str, files: int, size: int, *targets: Target) -> Workload:
    job = Job(1, data.CENSUS, inputs=["data"], outputs=["seen"], files=files, data_bytes=size)
    figures = [*(target.figure for target in targets), SECONDS, BYTE_RATE, MEMORY]
    return Workload(name, title, job, figures, targets, each("taskvine"), prepare=data.tree)


def smallest(name: str, title: str, cmd: Sequence[str], peers: Sequence[str]) -> Workload:
    job = Job(1, cmd, sleep=0.016, shape="ladder", warm=True)
    targets = [Target(SMALLEST, "≤", 0.5, tuple(peer for peer in peers if peer in DISTRIBUTED))]
    return Workload(name, title, job, [SMALLEST], targets, each(*peers), MASTER)


# fmt: off
_ALL: list[Workload | Simulation] = [
    Workload(
        "commands", "10,000 × `/bin/true` on 2 slots", Job(10_000, TRUE), [RATE],
        [Target(RATE, "≥", 1, ("xargs",)), Target(RATE, "≥", 2.5, DISTRIBUTED),
         Target(RATE, "≥", 0.8, ("c",))],
        each(*ONE_MACHINE) | each("parallel", *DISTRIBUTED, share=0.2)),
    Workload(
        "list", "A list of 10,000 plain lines, as `/bin/true 17`", Job(10_000, TRUE, form="list"),
        [RATE], [Target(RATE, "≥", 4, ("parallel",))], {"parallel": 0.2}),
    Workload(
        "one-task", "One task, from start to exit", Job(1, TRUE),
        [SECONDS], [Target(SECONDS, "≤", 0.4)], each(*ONE_MACHINE, *DISTRIBUTED)),
    Workload(
        "sandboxes", "2,000 × `cp` in sandboxes, with an input and an output file each",
        Job(2000, ("/bin/cp", "in-{index}", "out-{index}"), inputs=["in-{index}"],
            outputs=["out-{index}"]),
        [RATE], [Target(RATE, "≥", 2, ("taskvine",))], each("taskvine"), prepare=data.file_a_task),
    Workload(
        "wide", "6,400 × `sleep 0.1` on 64 slots", Job(6400, SLEEP, 0.1, slots=64),
        [SLOWDOWN], [Target(SLOWDOWN, "≤", 1.08)],
        each("xargs", "pool", *DISTRIBUTED) | {"parallel": 0.25}),
    Workload(
        "bundles", "4,800 × `sleep 0.1` on 4 workers of 4 slots, in bundles of 6 s",
        Job(4800, SLEEP, 0.1, slots=4, workers=4, options=SHORT_BUNDLES),
        [EFFICIENCY], [Target(EFFICIENCY, "≥", 94), Target(BUNDLE, "≥", 50)]),
    smallest("smallest-command", "The shortest `sleep` that keeps 2 slots 90% busy",
             SLEEP, DISTRIBUTED),
    smallest("smallest-call", "The shortest `time.sleep` that keeps 2 slots 90% busy",
             (), ("executor", "dask", "parsl", "taskvine")),

    Workload(
        "submit", "100,000 no-op calls by `submit` on 2 slots", Job(100_000),
        [RATE], [Target(RATE, "≥", 2, ("executor",))],
        {"pool": 1, "executor": 0.5, "dask": 0.03, "parsl": 0.03, "hyperqueue": 0.0005,
         "taskvine": 0.01}, MASTER),
    Workload(
        "map", "1,000,000 no-op calls by `map` on 2 slots", Job(MILLION, shape="map"),
        [RATE], [Target(RATE, "≥", 5, ("executor",))],
        {"pool": 1, "executor": 0.05, "dask": 0.005}, MASTER),
    Workload(
        "round-trip", "2,000 × `submit(...).result()`, one at a time",
        Job(2000, shape="sets", warm=True), [WARM_EACH], [Target(WARM_EACH, "≤", 1)],
        each("pool", "executor") | each("dask", "parsl", "taskvine", share=0.1), MASTER),
    Workload(
        "sets", "200 sets of 64 × `time.sleep(0.01)` on 8 slots, each waiting for the last",
        Job(12_800, sleep=0.01, slots=8, shape="sets", set_size=64),
        [EFFICIENCY], [Target(EFFICIENCY, "≥", 90)],
        {"executor": 0.1, "dask": 0.1, "parsl": 1}, MASTER),

    Workload(
        "chain", "A chain of 1,000 × `/bin/true`", Job(1000, TRUE, shape="chain"),
        [EACH], [Target(EACH, "<", 1, DISTRIBUTED), Target(EACH, "≤", 0.5, DISTRIBUTED)],
        {"dask": 0.5, "parsl": 1, "hyperqueue": 0.05, "taskvine": 1}),
    Workload(
        "barrier", "100,000 no-op `call` tasks after 100,000, by stage",
        Job(200_000, shape="stages"), [SECONDS],
        [Target(SECONDS, "≤", 1.1, ("unstaged",)), Target(MEMORY, "≤", 1.1, ("unstaged",))],
        each("unstaged")),
    Workload(
        "two-stages", "10 × `/bin/true` after 10", Job(20, TRUE, shape="stages"),
        [SECONDS], [Target(SECONDS, "<", 1)], each("dagman")),
    Workload(
        "dag", "A DAG file of 200 independent nodes", Job(200, TRUE, form="dag"),
        [RATE, SECONDS], [Target(RATE, "≥", 20, ("dagman",))], each("dagman")),

    reading("jsonl", "1,000,000 distinct JSON lines", MILLION,
            Target(START, "≤", 15), Target(MEMORY, "<", 100)),
    reading("list", "A list of 1,000,000 plain lines", MILLION, Target(START, "≤", 20)),
    reading("table", "A table of 1,000,000 rows", MILLION, Target(START, "≤", 20)),
    reading("submit", "A submit file that queues 100,000 jobs", 100_000),
    reading("dag", "A DAG file of 100,000 nodes", 100_000, Target(START, "≤", 20)),
    Workload(
        "million", "1,000,000 no-op `call` lines: run to the end, read and resumed", Job(MILLION),
        [RATE, START, *AFTERWARDS],
        [Target(MEMORY, "<", 100), *(Target(answer, "≤", 0.5) for answer in ANSWERS),
         Target(REPORT, "<", 2)], farm=probes.large_run),
    Workload(
        "busy", "A live run that hashes 8 GB, is added 1,000,000 lines, and is reported on",
        Job(MILLION, data_bytes=8000 * MILLION), [*BUSY_ANSWERS, *BUSY_GAPS],
        [Target(answer, "≤", 0.5) for answer in BUSY_ANSWERS], farm=busy.measure),
    Workload(
        "ten-million", "10,000,000 no-op `call` lines, run to the end", Job(10 * MILLION),
        [RATE], [Target(MEMORY, "<", 256)], on_request=True),
    Workload(
        "generator", "10,000,000 no-op tasks from a generator, by `Master.run`",
        Job(10 * MILLION, shape="stream"), [RATE], [Target(MEMORY, "<", 256)],
        farm=MASTER, on_request=True),
    Workload(
        "idle", "A run whose only task blocks", Job(0), [IDLE_CPU, FAMILY_MEMORY],
        [Target(IDLE_CPU, "<", 1), Target(WORKER_MEMORY, "<", 40)], farm=probes.idle),

    Workload(
        "program", "A 50 MB program, used by 200 tasks on 2 workers",
        Job(200, MODEL, 0.01, slots=1, workers=2, data_bytes=50 * MILLION, options=["--sandbox"]),
        [COPIES, WORKERS], [Target(COPIES, "≤", 2)], farm=probes.program,
        prepare=data.program),
    staging("large-file", "Staging one file of 1 GB", 1, 1000 * MILLION,
            Target(BYTE_RATE, "≥", 200)),
    staging("small-files", "Staging 20,000 files of 1 kB", 20_000, 20 * MILLION,
            Target(FILE_RATE, "≥", 5000)),
    staging("directory", "Staging a directory of 38,892 files and 3 GB", 38_892, 3000 * MILLION),

    Workload(
        "pool", "20,000 × `/bin/true` on a pool, pilots' start-up included",
        Job(20_000, TRUE, slots=1, workers=0, pool=True),
        [RATE], [Target(RATE, "≥", 20, ONE_JOB_A_TASK)], each(*ONE_JOB_A_TASK, share=0.01)),
    Workload(
        "pool-program", "A 50 MB program, used by 1,000 tasks on 2 pilots",
        Job(1000, MODEL, 0.01, slots=1, workers=2, data_bytes=50 * MILLION, pool=True,
            options=["--sandbox"]),
        [MOVED, UNBUNDLED, WORKERS], [Target(MOVED, "≤", 150)], farm=probes.pilots,
        prepare=data.program),
    Workload(
        "pool-set", "30,000 × `sleep 0.1` on a pool, in bundles of 6 s",
        Job(30_000, SLEEP, 0.1, slots=1, workers=0, pool=True, options=SHORT_BUNDLES),
        [EFFICIENCY], [Target(EFFICIENCY, "≥", 95), Target(JOBS, "≤", 1)],
        each(*ONE_JOB_A_TASK, share=0.01), probes.pilots, on_request=True),

    Simulation("simulated", "The simulated pool", "benchmarks.simulator.figures"),
    Simulation("crowd", "The real master with 5,000 emulated workers",
               "benchmarks.simulator.crowd"),
    Simulation("scale", "The simulated pool, with 100,000 slots and 10,000,000 tasks",
               "benchmarks.simulator.scale", on_request=True),
]
# fmt: on
WORKLOADS = {workload.name: workload for workload in _ALL}
