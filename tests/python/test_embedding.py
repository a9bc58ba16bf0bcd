"""`Master` inside whole programs, and beside other libraries."""

import os
import shutil
import signal
import subprocess
import sys
from glob import glob
from pathlib import Path

import pytest
from harness import is_alive, lines, until

from farm import Local, Master, Task


def test_a_script_needs_no_guard_and_its_initializer_sets_its_globals(farm):
    Path("beside.py").write_text("def double(x): return 2 * x")
    done = farm.python("""
import dataclasses, beside, farm
MODEL, CACHE, SHIFT = None, {}, 0
@dataclasses.dataclass
class Point:
    x: int
def load(size):
    global MODEL
    MODEL, CACHE["ready"] = size, True
def score(point):
    return Point(beside.double(point.x) * MODEL + CACHE["ready"] + SHIFT)
with farm.Master(initializer=load, initargs=(10,)) as master:
    assert master.submit(score, Point(2)).result() == Point(41)
    SHIFT = 100
    print(master.submit(score, Point(2)).result())
""")
    assert (done.stdout, done.stderr) == ("Point(x=141)\n", "")


def test_nothing_global_changes_and_no_thread_is_left(farm):
    farm.python("""
import logging, signal, sys, threading
def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return handlers, logging.root.handlers[:], logging.root.level, sys.excepthook, sys.path[:]
before = state()
import farm
assert not {"zmq", "click", "msgspec", "farm.service"} & set(sys.modules)
with farm.Master(progress=True) as master:
    master.submit(abs, 1).result()
    assert state() == before
assert threading.enumerate() == [threading.main_thread()]
""")


def test_a_worker_loads_neither_the_service_nor_click():
    script = "import sys, farm.workers.agent; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"click", "msgspec", "sqlite3", "farm.service", "farm.core"} & set(loaded)


HOLDER = """
import os, time, farm
def hold():
    with open("pids", "w") as file:
        print(os.getpid(), os.getppid(), file=file)
    while not os.path.exists("go"):
        time.sleep(0.01)
    open("finished", "w").close()
def started():
    while not os.path.exists("pids") or not os.path.getsize("pids"):
        time.sleep(0.01)
"""


@pytest.mark.parametrize(
    ("ending", "finishes"),
    [
        ("with farm.Master() as m: m.submit(hold); started(); 1 / 0", False),
        ("with farm.Master() as m: m.submit(hold).result()", False),
        ("farm.Master().submit(hold); started(); 1 / 0", False),
        ("farm.Master().submit(hold)", True),
    ],
)
def test_no_way_of_ending_leaves_a_process_behind(farm, ending, finishes):
    Path("script.py").write_text(HOLDER + ending)
    program = farm.start("script.py", command=[sys.executable])
    pids = until(lambda: lines("pids"))[0].split()
    if "result()" in ending:
        program.send_signal(signal.SIGINT)
    if finishes:
        farm.go()
    assert (program.wait(90) == 0) == finishes == os.path.exists("finished")
    assert not any(map(is_alive, pids)) and not os.listdir(farm.scratch)


def other_python():
    names = [f"python3.{minor}" for minor in range(10, 16) if minor != sys.version_info[1]]
    places = [os.path.dirname(sys.base_prefix) + "/*/bin/" + name for name in names]
    for path in [
        *(p for place in places for p in glob(place)),
        *filter(None, map(shutil.which, names)),
    ]:
        if not subprocess.run([path, "-c", ""], capture_output=True).returncode:
            return path
    pytest.skip("needs a second version of Python")


def test_another_python_runs_commands_and_refuses_functions(farm):
    python = other_python()
    with Master(Local(worker_python=python)) as master:
        assert master.submit_task(Task("true")).result().ok
        theirs = master.submit_task(Task(call="platform:python_version")).result().value
        said = str(master.submit(abs, 1).exception())
    assert f"Python {theirs.rpartition('.')[0]}" in said
    assert "Python {}.{}".format(*sys.version_info) in said


def test_scikit_learn_searches_through_joblib(farm):
    import joblib
    from sklearn import datasets, model_selection, svm

    data = datasets.load_iris(return_X_y=True)
    search = model_selection.GridSearchCV(svm.SVC(), {"C": [0.001, 1, 10]}, cv=3)
    alone = search.fit(*data).cv_results_["mean_test_score"]
    with Master(Local(slots=2)) as master, master.joblib():
        assert list(search.fit(*data).cv_results_["mean_test_score"]) == list(alone)
        assert master.status()["succeeded"] > 0
        assert os.getpid() not in joblib.Parallel()(joblib.delayed(os.getpid)() for _ in range(9))
        with pytest.raises(ZeroDivisionError):
            joblib.Parallel()(joblib.delayed(divmod)(1, n) for n in range(3))


def test_scipy_takes_map_as_its_workers(farm):
    from scipy.optimize import differential_evolution

    with Master() as master:
        fit = differential_evolution(
            lambda p: (p[0] - 1) ** 2 + 1,
            [(-5, 5)],
            workers=master.map,
            updating="deferred",
            seed=1,
        )
        assert master.status()["succeeded"] > 20
    assert fit.x[0] == pytest.approx(1, abs=1e-3)


def test_a_notebook_shows_the_bar_and_runs_its_own_functions(farm):
    from jupyter_client.manager import KernelManager

    cell = """
import farm, time
def slow(x): time.sleep(0.01); return x
with farm.Master(progress=True) as master: print(sum(master.map(slow, range(100))))
"""
    shown = []
    manager = KernelManager(transport="ipc", ip="kernel", connection_file="kernel.json")
    manager.start_kernel(env=os.environ | {"IPYTHONDIR": str(farm.directory)})
    kernel = manager.client()
    try:
        kernel.start_channels()
        kernel.wait_for_ready(90)
        reply = kernel.execute_interactive(cell, output_hook=shown.append, timeout=90)
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel()
    assert reply["content"]["status"] == "ok"
    contents = [message["content"] for message in shown]
    assert any(content.get("text", "").startswith("4950") for content in contents)
    bars = [c["data"]["text/html"] for c in contents if "text/html" in c.get("data", {})]
    assert "<progress value=100 max=100>" in bars[-1]


def test_calls_and_commands_share_few_descriptors(farm):
    script = """
import farm, resource, time
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
with farm.Master(farm.Local(slots=16)) as master:
    for _ in range(2):
        print(len(list(master.map(time.sleep, [0.05] * 32))))
        print(sum(r.ok for r in master.run([farm.Task("sleep 0.05", count=32, sandbox=True)])))
"""
    assert farm.python(script).stdout.split() == ["32"] * 4
