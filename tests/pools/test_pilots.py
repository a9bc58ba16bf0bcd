"""Pilots on real HTCondor and Slurm pools."""

import json
import os
import signal
import subprocess
import sys
import tarfile
from collections import Counter
from pathlib import Path

import pytest
from harness import COMMAND, lines, until

import farm as package

BOTH = pytest.mark.parametrize(
    "pool",
    [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("htcondor", "slurm")],
    indirect=True,
)
HTCONDOR = pytest.mark.parametrize(
    "pool", [pytest.param("htcondor", marks=pytest.mark.htcondor)], indirect=True
)
SLURM = pytest.mark.parametrize(
    "pool", [pytest.param("slurm", marks=pytest.mark.slurm)], indirect=True
)


def said(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class Pool:
    def __init__(self, name, farm, monkeypatch):
        self.name, self.farm, self.monkeypatch = name, farm, monkeypatch

    def options(self, workers, *more):
        if self.name == "htcondor":
            # Or a pilot may get a larger slot that another test has just freed, and fill it.
            more = (
                "--submit-option",
                "requirements=PartitionableSlot =?= true || TARGET.Cpus == RequestCpus",
                *more,
            )
        return ["--backend", self.name, "--listen", "127.0.0.1", "--workers", workers, *more]

    @property
    def tag(self):
        return "farm-" + json.loads(Path("tasks.jsonl.farm/keys").read_text())["run"]

    def queue(self):
        if self.name == "slurm":
            return said("squeue", "-hr", "-o%i", "--name", self.tag).split()
        ids = said("condor_q", "-constraint", f'FarmRun == "{self.tag}"', "-af:j", "Owner")
        return ids.split()[::2]

    def evict(self, pilot):
        said("scancel" if self.name == "slurm" else "condor_vacate_job", pilot)

    def stand_in(self, command, script):
        """Puts a script ahead of a batch command, which it may call as $real."""
        real = said("sh", "-c", f"command -v {command}").strip()
        self.farm.program(f"../bin/{command}", f"#!/bin/bash\nreal={real}\n{script}\n")
        self.monkeypatch.setenv("PATH", f"{self.farm.directory.parent}/bin:{os.environ['PATH']}")

    def bare(self):
        """Submit options under which pilots see neither this Python, the project nor the user."""
        places = Path(package.__file__).parent.parent, sys.prefix, sys.base_prefix, os.getcwd()
        hidden = [
            str(p)
            for p in dict.fromkeys(map(Path, places))
            if not set(p.parents) & set(map(Path, places))
        ]
        if self.name == "htcondor":
            return {"environment": f"POOL_HIDE={':'.join(hidden)}"}
        mounts = "".join(f"mount -t tmpfs hidden {path}; " for path in hidden)
        again = (
            f"""[ "$HIDDEN" ] || HIDDEN=1 exec unshare -rm sh -c '{mounts} exec sh "$0"' "$0" """
        )
        Path("../hide").write_text(f"#!/bin/sh\n{again}\n")
        self.stand_in("sbatch", f'cat {self.farm.directory.parent}/hide - | exec "$real" "$@"')
        return {}

    def bare_options(self):
        return [f"--submit-option={key}={value}" for key, value in self.bare().items()]


@pytest.fixture
def pool(request, farm, monkeypatch):
    pool = Pool(request.param, farm, monkeypatch)
    yield pool
    if os.path.exists("tasks.jsonl.farm/keys"):
        farm("stop")
        assert not pool.queue()


@BOTH
def test_bare_pilots_run_programs_with_their_files_and_setup(farm, pool):
    farm.program("odd $(name)/model", '#!/bin/sh\n{ cat data; greet; echo "$2"; } > "out-$1"\n')
    farm.program("env/bin/greet", "#!/bin/sh\necho hello\n")
    with tarfile.open("env.tar.gz", "w:gz") as archive:
        archive.add("env")
    Path("data").write_text("data\n")
    setup = "tar xzf env.tar.gz && export PATH=$PWD/env/bin:$PATH # $$(x) '"
    look = f"ls -A {farm.directory} {sys.prefix}/bin 2>/dev/null | grep -v :; "
    look += "echo $OMP_NUM_THREADS ${LD_LIBRARY_PATH:-}; test -d $HOME"
    summary = farm.run(
        {"cmd": ["./odd $(name)/model", "{index}", "$(x) $$(y)"], "inputs": ["data"], "count": 30},
        {"cmd": look, "id": "look"},
        {"call": "hashlib:algorithms_guaranteed.__len__"},
        options=pool.options(
            2, "--slots", 2, "--setup", setup, "--setup-input", "env.tar.gz", *pool.bare_options()
        ),
    )
    assert [lines(f"out-{n}") for n in range(30)] == [["data", "hello", "$(x) $$(y)"]] * 30
    assert (
        farm.by_id()["look"]["stdout"].split()[0] == "1" and "runtime" not in farm("output").stdout
    )
    assert summary["workers"] <= 2


@HTCONDOR
def test_functions_and_their_neighbours_run_on_a_bare_pilot(farm, pool):
    Path("beside.py").write_text(
        "def triple(x):\n    import lazy.part\n    return x * lazy.part.THREE"
    )
    farm.program("lazy/__init__.py", "")
    farm.program("lazy/part.py", "THREE = 3")
    done = farm.python(f"""
import os, beside, farm
backend = farm.HTCondor(workers=1, submit_options={pool.bare()!r})
with farm.Master(backend, "tasks.jsonl.farm", listen="127.0.0.1") as master:
    assert not master.submit(os.path.exists, __file__).result()
    print(sum(master.map(lambda x: beside.triple(x), range(100))))
    print(master.submit(lambda: __import__("scipy")).exception())
""")
    total, missing = done.stdout.splitlines()
    assert total == "14850" and "scipy" in missing and "--setup" in missing


@BOTH
def test_a_worker_offers_its_allocation_and_no_key_is_on_show(farm, pool):
    farm.begin({"cmd": farm.hold}, options=pool.options(1, "--slots", 3, "--memory", "1G"))
    (worker,) = until(lambda: farm.status()["pool"])
    assert (worker["slots"], worker["memory"], worker["gpus"]) == (3, 1 << 30, 0)
    secret = json.loads(Path("tasks.jsonl.farm/ticket").read_text())["keys"][1]
    job = ["scontrol", "show", "job"] if pool.name == "slurm" else ["condor_q", "-long"]
    shown = said(*job, worker["pilot"]) + said("ps", "-ww", "-o", "args", "-p", str(worker["pid"]))
    assert pool.tag in shown and secret not in shown


@BOTH
def test_an_evicted_pilot_costs_no_retry_and_only_its_running_task_runs_again(farm, pool):
    cmd = f"echo {{index}} >> ran; [ {{index}} -lt 5 ] || {{ {farm.hold}; }}"
    master = farm.begin({"cmd": cmd, "count": 12}, options=pool.options(1))
    until(lambda: len(lines("ran")) == 6)
    pool.evict(pool.queue()[0])
    until(lambda: len(lines("ran")) == 7)
    farm.go()
    assert "Lost" not in master.ends(0)
    assert sorted(map(int, lines("ran"))) == sorted([*range(12), 5])


@BOTH
def test_the_same_pilots_rejoin_a_new_master(farm, pool):
    options = pool.options(2)
    master = farm.begin(
        {"cmd": f"{farm.hold}; echo {{index}} $PPID >> ran", "count": 30}, options=options
    )
    until(lambda: farm.status()["running"] == 2)
    pilots, pids = pool.queue(), {str(worker["pid"]) for worker in farm.status()["pool"]}
    master.kill()
    master.wait()
    farm.go()
    until(lambda: len(lines("ran")) >= 2)
    farm.write(
        {"cmd": f"{farm.hold}; echo {{index}} $PPID >> ran", "count": 30},
        {"cmd": "until [ -e end ]; do sleep 0.05; done", "priority": -1},
    )
    master = farm.begin(options=options)
    until(lambda: farm.status()["succeeded"] == 30 and farm.status()["pilots"]["running"] == 2)
    assert pool.queue() == pilots
    Path("end").touch()
    master.ends(0)
    runs = [line.split() for line in lines("ran")]
    assert (
        sorted(int(index) for index, _ in runs) == list(range(30)) and {p for _, p in runs} == pids
    )


@BOTH
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_empties_the_queue_and_the_run_resumes(farm, pool, number):
    options = pool.options(4, "--slots", 5, "--max-idle", 2)
    master = farm.begin({"cmd": farm.hold, "count": 100}, options=options)
    until(lambda: {"busy", "pilots_queued"} <= farm.waiting().keys())
    assert len(pool.queue()) <= 3
    master.send_signal(number)
    master.ends(130)
    assert not pool.queue()
    farm.go()
    assert farm.run()["succeeded"] == 100


@SLURM
def test_short_lived_pilots_start_nothing_too_late_and_are_replaced(farm, pool):
    cmd = "echo +{index} >> log; sleep 1.5; echo -{index} >> log"
    summary = farm.run({"cmd": cmd, "count": 18}, options=pool.options(2, "--walltime", "7s"))
    assert set(Counter(lines("log")).values()) == {1} and summary["workers"] > 2


@SLURM
def test_a_worker_learns_its_walltime_from_slurm(farm, pool):
    script = "from farm.workers.__main__ import _seconds_left as left; print(left({}))"
    farm.run(
        {"cmd": [sys.executable, "-c", script]},
        options=pool.options(1, "--submit-option", "time=10"),
    )
    assert 400 < float(farm("output").stdout) < 600


@BOTH
def test_crashing_pilots_end_the_run_with_their_own_stderr(farm, pool):
    farm.run({"cmd": "true"}, options=pool.options(3, "--setup", "no_such_command"), code=3)
    assert "pilots in a row" in farm.said and "no_such_command: command not found" in farm.said


@BOTH
def test_a_node_that_cannot_run_the_worker_is_described(farm, pool):
    farm.program("../broken/tar", "#!/bin/sh\necho tar is missing >&2\nexit 127\n")
    options, path = pool.bare(), f"{farm.directory.parent}/broken:/usr/bin:/bin"
    if pool.name == "htcondor":
        options["environment"] += f";PATH={path}"
    else:
        options["export"] = f"PATH={path}"
    more = [f"--submit-option={key}={value}" for key, value in options.items()]
    farm.run({"cmd": "true", "count": 3}, options=pool.options(3, *more), code=3)
    assert all(words in farm.said for words in ("tar is missing", os.uname().machine, "glibc"))


@BOTH
def test_pilots_that_cannot_reach_the_master_say_what_they_tried(farm, pool):
    options = pool.options(3, "--advertise", "127.0.0.1:1", "--worker-timeout", "3s")
    farm.run({"cmd": "true", "count": 3}, options=options, code=3)
    assert "127.0.0.1:1: connection refused" in farm.said


@pytest.mark.parametrize(
    ("pool", "option", "words"),
    [
        pytest.param("htcondor", "hold=true", "submitted on hold", marks=pytest.mark.htcondor),
        pytest.param("htcondor", "requirements=((", "Parse error", marks=pytest.mark.htcondor),
        pytest.param("slurm", "partition=nowhere", "nvalid partition", marks=pytest.mark.slurm),
        pytest.param("slurm", "cpus-per-task=999", "PartitionConfig", marks=pytest.mark.slurm),
    ],
    indirect=["pool"],
)
def test_held_and_rejected_pilots_are_reported_in_the_batch_systems_words(
    farm, pool, option, words
):
    farm.run(
        {"cmd": "true", "count": 3}, options=pool.options(3, "--submit-option", option), code=3
    )
    assert words in farm.said


@SLURM
def test_dispatch_goes_on_while_squeue_hangs_and_a_forgotten_pilot_is_replaced(farm, pool):
    here = farm.directory
    pool.stand_in(
        "squeue",
        f'while [ -e {here}/hang -a "$1" = -hr ]\n'
        f'do touch {here}/hung; sleep 0.05; done; exec $real "$@"',
    )
    last = {"cmd": "echo $PPID >> pids; until [ -e end ]; do sleep 0.05; done", "priority": -1}
    master = farm.begin({"cmd": farm.hold, "count": 200}, last, options=pool.options(1))
    until(lambda: farm.status()["running"])
    Path("hang").touch()
    until(lambda: os.path.exists("hung"))
    farm.go()
    os.kill(int(until(lambda: lines("pids"))[0]), signal.SIGKILL)
    os.unlink("hang")
    until(lambda: len(lines("pids")) == 2)
    Path("end").touch()
    master.ends(0)


@SLURM
def test_inside_an_allocation_workers_start_on_its_nodes(farm, pool):
    farm.write({"cmd": "echo $SLURM_JOB_ID.$SLURM_STEP_ID", "count": 6})
    words = [*COMMAND, "run", "tasks.jsonl", "--backend", "slurm", "--listen", "127.0.0.1"]
    job = said("salloc", "-n2", "sh", "-c", 'echo $SLURM_JOB_ID; "$@"', "sh", *words).strip()
    assert set(farm("output").stdout.split()) == {f"{job}.0"}


@HTCONDOR
def test_a_submit_files_wishes_reach_the_pilots(farm, pool):
    farm.program("show", "#!/bin/sh\ngrep '^Project ' $_CONDOR_JOB_AD\n")
    Path("job.sub").write_text(
        'executable = show\n+Project = "x"\nrequest_disk = 1GB\noutput = o\nqueue'
    )
    farm("run", "job.sub", "--run-dir", "tasks.jsonl.farm", *pool.options(1))
    assert lines("o") == ['Project = "x"']


@SLURM
def test_a_pilot_that_rejoins_a_local_master_keeps_its_tasks(farm, pool):
    task = {"cmd": f"{farm.hold}; echo {{index}} >> ran; sleep 0.1", "count": 40}
    master = farm.begin(task, options=pool.options(1))
    until(lambda: farm.status()["running"])
    master.kill()
    master.wait()
    master = farm.begin(options=["--slots", 1])
    until(lambda: farm.status()["running"] == 2)
    farm.go()
    assert "Lost" not in master.ends(0)
    assert sorted(map(int, lines("ran"))) == list(range(40))
    until(lambda: not pool.queue())


@BOTH
def test_no_pilot_is_submitted_for_a_task_that_none_could_run(farm, pool):
    pool.stand_in("sbatch" if pool.name == "slurm" else "condor_submit", "touch $MARK")
    pool.monkeypatch.setenv("MARK", str(farm.directory / "submitted"))
    farm.run({"cmd": "true", "cpus": 9}, options=pool.options(1, "--slots", 2), code=1)
    assert "--slots" in farm.said and not os.path.exists("submitted")
