"""Whatever one task does to its own files, it fails alone and its worker goes on."""

import os
import sys
import threading

import pytest
from harness import lines, until

from farm import host
from workers.loop import Loop

DIG = "import os\nfor _ in range({}): os.mkdir('a'); os.chdir('a')\nopen('f', 'w').close()"
# Root is stopped by no permission, unless it gives up that right.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.getuid() == 0)


def dig(depth):
    return [sys.executable, "-c", DIG.format(depth)]


def run_between_two_others(farm, task):
    """Returns the task's result, having checked that one worker ran all three and left nothing."""
    other = {"cmd": f"echo $PPID >> {farm.directory}/workers; touch $TMPDIR/x .x", "sandbox": True}
    farm.write(other, {"id": "it", "sandbox": True} | task, other)
    command = [*UNPRIVILEGED, sys.executable, "-m", "farm"]
    master = farm.start("run", "tasks.jsonl", "--slots", 1, command=command)
    assert master.wait(150) in (0, 1) and "Lost" not in master.said, master.said
    before, after = lines("workers")
    assert before == after and not os.listdir(farm.scratch)
    results = farm.by_id()
    result = results.pop("it")
    assert [other["state"] for other in results.values()] == ["succeeded"] * 2
    return result


def test_a_tree_of_any_depth_is_removed(farm):
    result = run_between_two_others(farm, {"cmd": dig(5000), "outputs": []})
    assert result["state"] == "succeeded"


@pytest.mark.parametrize(
    "task",
    [
        pytest.param({"cmd": dig(5000)}, id="path-too-long"),
        pytest.param({"cmd": dig(1200), "outputs": ["**/g", "g"]}, id="deep-glob"),
        pytest.param({"cmd": "true", "outputs": ["a/" * 1200 + "f"]}, id="deep-output"),
        pytest.param({"cmd": 'rm -rf "$PWD" "$TMPDIR"'}, id="deleted"),
        pytest.param({"cmd": 'rmdir "$PWD"; touch "$PWD"'}, id="replaced-by-a-file"),
        pytest.param({"cmd": 'mkdir -p a/b; chmod 0 a/b a . "$TMPDIR"'}, id="locked"),
        pytest.param({"cmd": "touch f; chmod 0 f"}, id="unreadable"),
        pytest.param({"call": "os:chmod", "args": [".", 0]}, id="locked-by-a-call"),
        pytest.param(
            {"call": "builtins:exec", "args": ["raise ValueError(chr(0xD800))"]}, id="surrogate"
        ),
    ],
)
def test_a_task_fails_alone(farm, task):
    result = run_between_two_others(farm, task)
    assert result["state"] == "failed" and "killed its worker" not in result["reason"]


def test_a_sandbox_that_became_a_link_is_not_followed_when_it_is_removed(farm):
    farm.program("precious/file", "")
    cmd = f'rmdir "$PWD"; ln -s {farm.directory}/precious "$PWD"'
    run_between_two_others(farm, {"cmd": cmd, "outputs": []})
    assert os.listdir("precious") == ["file"]


def test_a_command_that_the_node_cannot_encode_fails_alone(farm):
    master = farm.begin(
        {"cmd": ["/bin/echo", "café"]}, {"cmd": "true"}, options=["--backend", "none"]
    )
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    farm.worker("--slots", 1, env=os.environ | ascii_only).ends(0)
    master.ends(1)
    failed, other = farm.results()
    assert "UnicodeEncodeError" in failed["reason"] and other["state"] == "succeeded"


def test_a_setup_that_is_not_utf8_works(farm):
    setup = os.fsdecode(b"export D=caf\xe9")
    farm.run({"cmd": "printf %s $D"}, options=["--setup", setup], timeout=60)
    assert farm("output", text=False).stdout == b"caf\xe9"


def outcome_of(job):
    loop, errors = Loop(), []
    loop.defer(job, errors.append)
    return until(lambda: loop.wait(1) or errors, 30)[0]


@pytest.mark.parametrize("error", [RecursionError(), SystemExit()], ids=repr)
def test_any_exception_in_a_thread_comes_back_to_the_loop(error):
    def job():
        raise error

    assert outcome_of(job) is error


def test_a_thread_that_cannot_start_is_an_error_of_its_job(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert isinstance(outcome_of(print), RuntimeError)


def test_removing_a_tree_leaves_linked_files_as_they_were(tmp_path):
    kept, top = tmp_path / "kept", tmp_path / "top"
    kept.mkdir(0o750)
    (kept / "file").touch(0o444)
    (top / "folder").mkdir(parents=True)
    os.link(kept / "file", top / "folder/hard")
    (top / "folder/soft").symlink_to(kept)
    (top / "folder").chmod(0o500)
    host.remove_tree(str(top))
    host.remove_tree(str(top))
    assert not top.exists()
    assert [path.stat().st_mode & 0o777 for path in (kept, kept / "file")] == [0o750, 0o444]
