import subprocess

import pytest

from farm.task import Task


def test_each_line_is_a_task_as_typed(items):
    assert items("list", "#!/bin/bash\n  echo {attempt} # why \n./a\n./a\n") == [
        Task("echo {attempt} # why", literal=True),
        Task("./a", literal=True),
        Task("./a", literal=True),
    ]


def test_prefix_and_suffix_are_joined_with_nothing_between(items):
    text = "#DISBATCH PREFIX ( run -\n#DISBATCH SUFFIX  ) &> log\nx\n#DISBATCH PREFIX ( \ny\n"
    assert [task.cmd for task in items("list", text)] == ["( run -x ) &> log", "( y ) &> log"]


def test_disbatch_counts_repeats_and_barriers(items):
    first, *repeats, last = items(
        "jobs/list",
        "a $DISBATCH_TASKID $DISBATCH_REPEAT_INDEX\n"
        "#DISBATCH REPEAT 2 start 100 step 50 b $((DISBATCH_TASKID + 1))\n"
        "#DISBATCH BARRIER\n"
        "c ${DISBATCH_NAMETASKS}_${DISBATCH_TASKID_ZP} $DISBATCH_STREAM_INDEX\n",
    )
    assert first.env == {"DISBATCH_TASKID": "0", "DISBATCH_REPEAT_INDEX": "-1"}
    assert [task.env for task in repeats] == [
        {"DISBATCH_TASKID": "1", "DISBATCH_REPEAT_INDEX": "100"},
        {"DISBATCH_TASKID": "2", "DISBATCH_REPEAT_INDEX": "150"},
    ]
    assert last.env == {
        "DISBATCH_NAMETASKS": "list",
        "DISBATCH_TASKID_ZP": "000004",
        "DISBATCH_STREAM_INDEX": "4",
    }


def test_a_barrier_waits_and_a_failed_check_ends_all_that_follows(items):
    wait, check = "#DISBATCH BARRIER\n", "#DISBATCH BARRIER CHECK\n"
    tasks = items("list", f"{wait}a\n{wait}{wait}b\n{check}c\n{wait}d\n{check}")
    assert [(task.stage, task.after, task.after_any) for task in tasks] == [
        ("part-2", None, None),
        ("part-4", None, ["part-2"]),
        ("part-5", ["part-4"], None),
        ("part-6", ["part-4"], ["part-5"]),
    ]


def test_launcher_lines_tell_themselves_apart(items):
    line = "echo $LAUNCHER_JID/$LAUNCHER_NJOBS on $LAUNCHER_TSK_ID\n"
    said = [
        subprocess.check_output(["/bin/bash", "-c", task.cmd], env=task.env | {"FARM_SLOT": "7"})
        for task in items("list", f"{line}\n# why\n{line}")
    ]
    assert said == [b"1/2 on 7\n", b"2/2 on 7\n"]


def test_a_script_gets_the_variables_that_it_mentions(items, write):
    write("run.sh", "./a > out.$LAUNCHER_JID\n")
    tasks = items("list", "./run.sh\nbash run.sh\n./other\n")
    assert [task.env for task in tasks] == [{"LAUNCHER_JID": "1"}, {"LAUNCHER_JID": "2"}, None]


def test_an_exported_variable_is_passed_on(items, monkeypatch):
    monkeypatch.setenv("LAUNCHER_WORKDIR", "/data")
    (task,) = items("list", "cat $LAUNCHER_WORKDIR/LAUNCHER_NOTES")
    assert task.env == {"LAUNCHER_WORKDIR": "/data"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a $LAUNCHER_NPROCS", "does not set $LAUNCHER_NPROCS"),
        ("a $((1 + DISBATCH_ENGINE_RANK))", "does not set $DISBATCH_ENGINE_RANK"),
        ("#DISBATCH PERENGINE START a", "PERENGINE is not supported"),
        ("#DISBATCH PREFX a", "unknown directive #DISBATCH PREFX"),
        ("#DISBATCH REPEAT many a", "REPEAT COUNT"),
        ("#DISBATCH REPEAT 2", "no command"),
        ("a \\\n b", "ends in a backslash"),
    ],
)
def test_refusals(refusal, line, message):
    said = refusal("list", f"fine\n{line}\n")
    assert said.startswith("list:2: ")
    assert message in said
