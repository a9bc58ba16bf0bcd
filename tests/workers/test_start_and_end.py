"""Pilots and workers that get a signal: at their start, while stopped, or with it blocked."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from harness import is_alive, lines, until

NONE = ["--backend", "none"]
MOMENTS = 25
ENDING = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP]
TARGETS = pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["process", "group"])

# A master with work that never ends, whose backend leaves it to the test to start the pilots.
MASTER = """
import os, sys, time
from farm import Backend, Master, Pilot

class ByHand(Backend):
    def submit(self, request, count):
        with open("draft", "w") as file:
            file.write(request.script())
        os.rename("draft", "pilot.sh")
        return ["one"]

    def poll(self, request):
        return {"one": Pilot("queued")} if os.path.exists("pilot.sh") else {}

    def cancel(self, request, ids):
        pass

def hold():
    with open("pids", "a") as file:
        print(os.getpid(), os.getppid(), file=file)
    time.sleep(600)

backend = ByHand(workers=1, worker_python=sys.argv[1])
with Master(backend, "tasks.jsonl.farm", listen="127.0.0.1") as master:
    for future in [master.submit(hold) for _ in range(100)]:
        future.exception()
"""


@pytest.fixture
def pilots(farm):
    """Starts a master, and returns a function that starts one of its pilots."""

    def begin(worker_python=sys.executable, shell="sh"):
        Path("master.py").write_text(MASTER)
        farm.start("master.py", worker_python, command=[sys.executable])
        until(lambda: os.path.exists("pilot.sh"))
        return lambda **more: farm.start(
            "pilot.sh", "one", command=[shell], start_new_session=True, **more
        )

    return begin


def moments(seconds, seed):
    """Spread over that long, and densest at the start, where the steps are shortest."""
    chance = random.Random(seed)
    return [seconds * chance.random() ** 3 for _ in range(MOMENTS)]


def scratch(farm):
    return os.listdir(farm.scratch)


@TARGETS
@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_pilot_that_is_ended_at_any_moment_leaves_nothing(farm, pilots, shell, send):
    start = pilots(shell=shell)
    began, first = time.monotonic(), start()
    until(lambda: lines("pids"))
    seconds = time.monotonic() - began
    first.terminate()
    first.ends(0)
    for moment in moments(seconds, seed=shell + send.__name__):
        pilot = start()
        time.sleep(moment)
        send(pilot.pid, signal.SIGTERM)
        pilot.wait(60)
        assert not scratch(farm), f"ended after {moment:.4f} s: {pilot.said}"


def test_a_pilot_that_is_ended_as_its_directory_appears_leaves_nothing(farm, pilots):
    start = pilots()
    for name in "mktemp", "mkdir":
        signal_if_made = f'[ -z "$(ls {farm.scratch})" ] || kill -TERM 0'
        farm.program(f"bin/{name}", f'#!/bin/sh\n/bin/{name} "$@"\n{signal_if_made}\n')
    start(env=os.environ | {"PATH": f"{farm.directory}/bin:{os.environ['PATH']}"}).wait(60)
    assert not scratch(farm)


def wrap_python(farm, before_the_worker="", run="exec"):
    script = f'case "$*" in *pilot=one*) {before_the_worker};; esac\n{run} {sys.executable} "$@"'
    farm.program("python", f"#!/bin/sh\n{script}\n")
    return str(farm.directory / "python")


def test_a_pilot_that_is_ended_as_python_starts_leaves_nothing(farm, pilots):
    pilots(wrap_python(farm, "kill -TERM 0"))().wait(60)
    assert not scratch(farm)


def test_a_pilot_ends_although_its_worker_missed_the_first_signal(farm, pilots):
    pilots(wrap_python(farm, "trap '' TERM; kill -TERM 0"))().wait(60)
    assert not scratch(farm)


@pytest.mark.parametrize("run", ["exec", ""], ids=["exec", "wrapper-stays"])
def test_a_worker_works_until_its_parent_is_killed(farm, pilots, run):
    pilots(wrap_python(farm, run=run))()
    call, worker = until(lambda: lines("pids"))[0].split()
    parent = psutil.Process(int(worker)).parent()
    assert parent.pid != os.getpid()
    parent.kill()
    until(lambda: not (is_alive(call) or is_alive(worker) or scratch(farm)))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_worker_whose_group_is_ended_as_its_directory_appears_leaves_nothing(farm, number):
    # The keeper is held back until the directory exists, unless the worker waits for the keeper.
    hook = f"""
import os, time
mkdir, setsid = os.mkdir, os.setsid
def late_setsid():
    time.sleep(0.5)
    setsid()
def mkdir_and_signal(path, *mode):
    mkdir(path, *mode)
    if os.path.dirname(path) == {str(farm.scratch)!r}:
        os.killpg(0, {number:d})
os.mkdir, os.setsid = mkdir_and_signal, late_setsid
"""
    farm.program("hook/sitecustomize.py", hook)
    farm.begin({"cmd": farm.hold}, options=NONE)
    env = os.environ | {"PYTHONPATH": str(farm.directory / "hook")}
    farm.worker(env=env, start_new_session=True).wait(60)
    until(lambda: not scratch(farm), 30)


def test_a_local_master_that_is_killed_as_it_starts_a_worker_leaves_nothing(farm):
    farm.python(
        """
import os, subprocess
from farm import Master
subprocess.Popen = lambda *args, **options: os.kill(os.getpid(), 9)
Master(run_dir="run").submit(abs, 1).result()
""",
        code=-signal.SIGKILL,
    )
    assert not scratch(farm)


@pytest.mark.parametrize("number", ENDING)
def test_a_signal_to_a_stopped_worker_ends_it_once_it_continues(farm, number):
    farm.begin({"cmd": f"echo $$ >> pids; {farm.hold}", "count": 8}, options=NONE)
    worker = farm.worker("--slots", 4)
    until(lambda: len(lines("pids")) == 4)
    worker.send_signal(signal.SIGSTOP)
    until(lambda: psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED)
    worker.send_signal(number)
    worker.send_signal(signal.SIGCONT)
    worker.ends(0)
    assert len(lines("pids")) == 4 and not any(map(is_alive, lines("pids")))


def test_signals_that_its_parent_blocked_reach_a_worker_and_its_tasks(farm):
    def block():
        signal.pthread_sigmask(signal.SIG_BLOCK, [*ENDING, signal.SIGCHLD, signal.SIGUSR1])

    look = ["grep", "SigBlk", "/proc/self/status"]
    farm.begin({"cmd": look}, {"cmd": f"touch up; {farm.hold}"}, options=NONE)
    worker = farm.worker("--slots", 1, preexec_fn=block)
    until(lambda: os.path.exists("up"))
    worker.terminate()
    try:
        assert worker.wait(30) == 0
    except subprocess.TimeoutExpired:
        worker.kill()
        raise
    assert int(farm.results()[0]["stdout"].split()[1], 16) == 0
