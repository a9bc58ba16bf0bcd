"""The master goes on, whatever a request, a callback or a large file does."""

import errno
import json
import os
import signal
import sys
import threading
from concurrent import futures
from pathlib import Path

import pytest
from harness import lines, until

from farm import Backend, Local, Master, RunError, Task
from farm.files.contents import Contents
from farm.files.placing import Placer
from farm.requests import AddCalls, AddFile, Results, Timeline
from farm.service.mailbox import Mailbox
from farm.store.directory import RunDirectory
from farm.store.queries import Queries
from farm.store.rows import Wanted
from farm.transport.client import Client


@pytest.fixture
def hold(monkeypatch):
    """Makes a method wait, where `when` says so, as if it had gigabytes to go through."""
    entered, go = threading.Event(), threading.Event()

    def patch(owner, name, when=lambda *_: True):
        real = getattr(owner, name)

        def slow(self, *arguments):
            if when(*arguments):
                entered.set()
                assert go.wait(120)
            return real(self, *arguments)

        monkeypatch.setattr(owner, name, slow)
        return entered, go

    yield patch
    go.set()


def assert_at_work(master, farm):
    assert master.submit(abs, -1).result(60) == 1
    assert farm.status()["live"]


def test_an_id_that_is_not_text_is_refused_and_the_run_goes_on(farm):
    master = farm.begin({"cmd": farm.hold})
    for command in "why", "results", "output", "cancel":
        assert "has no task" in farm(command, "--id", "caf\udce9", code=2).stderr
    farm.go()
    master.ends(0)


@pytest.mark.parametrize("error", [OSError(errno.EIO, "broken"), MemoryError(), SystemExit(1)])
def test_a_request_that_raises_fails_only_its_asker(farm, monkeypatch, error):
    def fail(*_):
        raise error

    with Master(run_dir="run.farm") as master:
        client = Client(RunDirectory("run.farm"))
        monkeypatch.setattr(Queries, "results", fail)
        for request in (
            Results(),
            Results(wanted=Wanted.FAILED),
            AddFile("no such file"),
            Results([1 << 63]),
        ):
            with pytest.raises(RunError, match="could not answer"):
                client.ask(request)
        assert_at_work(master, farm)


@pytest.mark.parametrize(("number", "is_full"), [(errno.ENOSPC, True), (errno.EIO, False)])
def test_an_error_outside_the_loop_ends_the_run_and_is_named(farm, monkeypatch, number, is_full):
    def fail(*_):
        raise OSError(number, os.strerror(number), "out")

    monkeypatch.setattr(Placer, "place_all", fail)
    with Master() as master:
        error = master.submit_task(Task("echo hi")).exception(60)
    assert isinstance(error, RunError) and os.strerror(number) in str(error)
    assert ("Free some space" in str(error)) == is_full


def test_a_master_of_another_version_is_not_asked(farm):
    master = farm.begin({"cmd": farm.hold})
    keys = Path("tasks.jsonl.farm/keys")
    keys.write_text(json.dumps(json.loads(keys.read_text()) | {"protocol": 1}))
    assert f"another version of farm, as process {master.pid}" in farm("status", code=2).stderr


def test_a_master_goes_on_after_ctrl_c_in_the_middle_of_a_submit(farm, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    with Master() as master:
        assert master.submit(abs, -1).result(60) == 1
        for name, submit in (
            ("farm.service.mailbox.Mailbox.ask", lambda: master.submit(abs, -2)),
            ("farm.service.adding._Loaded", lambda: master.submit_task(Task("true", id="a"))),
            ("farm.store.lines.LineTable.finish", lambda: master.submit_task(Task("true", id="a"))),
        ):
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(name, interrupted)
                submit()
        assert master.submit(abs, -3).result(60) == 3
        assert master.submit_task(Task("true", id="a")).result(60).ok


def test_a_backend_that_exits_counts_as_a_failed_pilot(farm):
    class Quitting(Backend):
        poll_seconds, sends_runtime = 0.01, True

        def submit(self, request, count):
            sys.exit("no pilots today")

        def poll(self, request):
            return {}

        cancel = None

    with Master(Quitting(workers=1), listen="127.0.0.1") as master:
        assert "no pilots today" in str(master.submit(abs, 1).exception(60))


def test_tasks_start_while_a_later_tasks_input_is_hashed(farm, hold):
    entered, go = hold(Contents, "entry", lambda path, _: path.endswith("large"))
    with Master(Local(slots=1), run_dir="run.farm") as master:
        master.submit_task(Task("touch large small", id="make"))
        late = master.submit_task(Task("true", inputs=["large"], after=["make"]))
        assert entered.wait(60)
        assert_at_work(master, farm)
        small = Task("true", inputs=["small"], after=["make"], stage="other")
        assert master.submit_task(small).result(60).ok
        assert farm.waiting()["hashing"]["count"] == 1
        go.set()
        assert late.result(60).ok


def test_tasks_start_while_a_file_is_added(farm, hold):
    entered, go = hold(Contents, "entry")
    Path("large").touch()
    more = farm.write(*[{"cmd": "true"}] * 2000, {"cmd": "true", "inputs": ["large"]})
    with Master(Local(slots=1), run_dir="run.farm") as master:
        master.submit(abs, 1).result(60)
        adding = farm.start("add", "run.farm", more)
        assert entered.wait(60)
        assert_at_work(master, farm)
        assert farm.status()["loading"] and len(farm.results()) == 2
        master.shutdown(wait=False)  # which must wait for the file, and then for its tasks
        go.set()
        assert "Added 2,001 tasks" in adding.ends(0)
    assert farm.status()["succeeded"] == 2003


def test_tasks_start_while_a_report_is_made(farm, hold):
    entered, go = hold(Queries, "timeline")
    with Master(run_dir="run.farm") as master, futures.ThreadPoolExecutor() as threads:
        master.submit_task(Task("true")).result(60)
        timeline = threads.submit(Client(RunDirectory("run.farm")).ask, Timeline())
        assert entered.wait(60)
        assert_at_work(master, farm)
        go.set()
        assert timeline.result(60)["attempts"]["stage0"] == 1


def test_tasks_start_and_end_while_a_large_output_is_placed(farm, hold):
    entered, go = hold(Placer, "place_all", lambda attempts: any(a.id == "large" for a in attempts))
    with Master(Local(slots=1), run_dir="run.farm") as master:
        large = master.submit_task(Task("head -c 20M /dev/zero > out", sandbox=True, id="large"))
        assert entered.wait(60)
        assert master.submit_task(Task("echo small > small", sandbox=True)).result(60).ok
        assert not large.done()
        go.set()
        assert large.result(60).ok and os.path.getsize("out") == 20 << 20


@pytest.mark.parametrize("how", ["stop", "interrupt"])
def test_a_master_that_is_still_reading_its_file_answers_and_can_be_stopped(farm, how):
    farm.run({"cmd": "true"})
    before = farm.results()
    with open("huge", "wb") as file:
        file.truncate(1 << 40)  # which nobody hashes in the time of a test
    master = farm.start("run", farm.write({"cmd": "true", "inputs": ["huge"]}))
    until(lambda: farm.status().get("loading"))
    if how == "stop":
        farm("stop")
    else:
        master.send_signal(signal.SIGINT)
    master.ends(130)
    assert farm.results() == before


def test_a_huge_array_is_cancelled_and_asked_about_as_ranges(farm):
    master = farm.begin(
        {"id": "a", "cmd": farm.hold, "count": 100_000_000},
        {"id": "b", "cmd": "true", "count": 100_000_000, "after": ["a"]},
    )
    until(lambda: farm.status()["running"])
    farm("cancel", "--id", "a.50000000", "--id", "b.7")
    assert sum(reason["count"] for reason in farm.why()["waiting"]) > 199_999_900
    assert "99,999,999" in farm("cancel", "--id", "a").stderr
    master.ends(1)
    status = farm.status()
    assert (status["cancelled"], status["skipped"]) == (100_000_001, 99_999_999)
    assert [farm.why("--id", name)["state"] for name in ("b.7", "b.8")] == ["cancelled", "skipped"]
    assert farm("output", timeout=60).stdout == ""
    assert os.path.getsize("tasks.jsonl.farm/state.db") < 1 << 20


def test_a_callback_that_blocks_or_exits_harms_no_other_future(farm, caplog):
    go, called = threading.Event(), []
    with Master(Local(slots=1)) as master:
        held = master.submit_task(Task(farm.hold))
        calls = [master.submit(abs, n) for n in range(50)]
        held.add_done_callback(lambda _: go.wait())
        calls[10].add_done_callback(lambda _: sys.exit())
        calls[20].add_done_callback(lambda _: master.submit(abs, 1).result())
        for call in calls:
            call.add_done_callback(called.append)
        farm.go()
        assert [call.result(60) for call in calls] == list(range(50))
        until(lambda: len(called) == 50)
        go.set()
    assert "SystemExit" in caplog.text


def test_a_callback_may_submit_a_follow_up_just_before_the_end(farm):
    follow_ups = []
    with Master() as master:
        held = master.submit_task(Task(farm.hold))
        held.add_done_callback(lambda _: follow_ups.append(master.submit(abs, -1)))
        farm.go()
        held.result()
    assert [future.result() for future in follow_ups] == [1]


@pytest.mark.parametrize("ending", ["master.shutdown(wait=False)", "master.stop()"])
def test_the_end_of_a_script_waits_for_a_callback(farm, ending):
    done = farm.python(f"""
import atexit, farm, threading
master, began, exiting = farm.Master(), threading.Event(), threading.Event()
held = master.submit_task(farm.Task("until [ -e go ]; do sleep 0.02; done"))
held.add_done_callback(lambda _: (began.set(), exiting.wait(), sum(range(10**7)), print("whole")))
open("go", "w").close()
began.wait()
{ending}
master._service.wait()
atexit.register(exiting.set)
""")
    assert done.stdout == "whole\n"


def test_a_signals_handler_may_stop_a_master_in_the_middle_of_a_submit(farm, monkeypatch):
    def ask(mailbox, request, answer, real=Mailbox.ask):
        real(mailbox, request, answer)
        if isinstance(request, AddCalls):
            master.stop()

    monkeypatch.setattr(Mailbox, "ask", ask)
    with Master() as master:
        call = master.submit(abs, 1)
    assert call.cancelled()


def test_a_task_may_share_the_stage_of_a_function(farm):
    with Master() as master:
        master.submit(abs, 1).result(60)
        (stage,) = master.status()["stages"]
        assert master.submit_task(Task(["true"], stage=stage["stage"])).result(60).ok
        assert master.submit_task(Task(["true"], after=[stage["stage"]])).result(60).ok
        assert master.submit(abs, 2).result(60) == 2


def test_a_process_that_a_callback_starts_can_be_signalled(farm):
    status = futures.Future()
    with Master() as master:
        held = master.submit_task(Task(farm.hold))
        held.add_done_callback(lambda _: status.set_result(os.system("kill $$; exit 0")))
        farm.go()
    assert status.result(0) == signal.SIGTERM


def test_a_signal_that_comes_while_it_is_suspended_is_not_lost(farm):
    master = farm.begin({"cmd": f"echo >> ran; {farm.hold}", "count": 10})
    until(lambda: lines("ran"))
    for number in signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT:
        master.send_signal(number)
    master.ends(130)


def test_in_a_forked_child_a_master_raises_and_leaves_its_parent_alone(farm):
    done = farm.python("""
import os, sys, farm
with farm.Master(farm.Local(slots=1), run_dir="run.farm") as master:
    held = master.submit_task(farm.Task("until [ -e go ]; do sleep 0.02; done"))
    results = master.map(abs, [1])
    if not (child := os.fork()):
        for use in (
            lambda: master.submit(abs, 1), lambda: master.submit_task(farm.Task("true")),
            master.status, master.shutdown, master.stop, held.result, held.cancel, results.__next__,
        ):
            try:
                use()
            except RuntimeError as error:
                print("forked" in str(error))
        with farm.Master() as own:
            print(own.submit(abs, -1).result() == 1)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0 and os.path.exists("run.farm/state.db-wal")
    open("go", "w").close()
    assert held.result().ok and list(results) == [1]
""")
    assert done.stdout.split() == ["True"] * 9
    assert farm.status()["succeeded"] == 2
