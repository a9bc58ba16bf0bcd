"""What `tests/pools/test_workflows.py` cannot see in the files that come back."""

import os
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.formats import quoting
from farm.placeholders import member
from farm.task import PilotOptions

seeded = settings(derandomize=True, database=None, deadline=None)
words = st.text(" \t'\"\\=;$aé", max_size=6)


@pytest.fixture
def jobs(items):
    return lambda text: items("a.sub", "executable = bin/model\n" + text)


def quoted(words):
    inner = " ".join("'" + word.replace("'", "''") + "'" for word in words)
    return '"' + inner.replace('"', '""') + '"'


@seeded
@given(st.lists(words))
def test_any_arguments_can_be_quoted(words):
    assert quoting.arguments(quoted(words)) == words
    plain = [word for word in words if word and not set(word) & set(" \t")]
    assert quoting.arguments(" ".join(plain).replace('"', '\\"')) == plain


@seeded
@given(st.dictionaries(st.sampled_from("ABC"), words))
def test_any_environment_can_be_quoted(env):
    assert quoting.environment(quoted(map("=".join, env.items()))) == env
    plain = {name: value.replace(";", "") for name, value in env.items()}
    assert quoting.environment(";".join(map("=".join, plain.items()))) == plain


def test_a_large_queue_is_one_array(jobs):
    (task,) = jobs("n = 1000\narguments = -s $(ProcId)\noutput = o$(Process)\nqueue $(n) * 1000")
    assert (task.count, task.cmd, task.stdout) == (10**6, ["./model", "-s", "{index}"], "o{index}")


@pytest.mark.parametrize(
    "line",
    [
        "arguments = $(Process) $(Step) ${index}",
        "arguments = $(Process) {index}",
        "arguments = $(DOLLAR)$(Process)",
        "arguments = $INT(Process,%02d)",
        "a0 = x\na1 = y\narguments = $(a$(Process))",
        "output = {id}.$(Process)",
        "priority = $(Process)",
        "environment = A$(Process)=1",
    ],
)
def test_an_array_never_changes_what_its_jobs_are(jobs, line):
    def seen(task):
        return msgspec.structs.replace(task, count=None, literal=True)

    together = [
        seen(member(msgspec.json.encode(task), index))
        for task in jobs(f"{line}\nqueue 2")
        for index in range(task.count or 1)
    ]
    assert together == jobs(f"{line}\nqueue 2 unused in one")


def test_resources_retries_and_priority(jobs):
    (task,) = jobs(
        "request_cpus = 2 * 2\nRequestMemory = 1.5 GB\nrequest_GPUs = 1\nmax_retries = 3\n"
        "priority = -2\nallowed_execute_duration = 60\nhold = False\nperiodic_release = x\nqueue"
    )
    assert (task.cpus, task.memory, task.gpus) == (4, "1536M", 1)
    assert (task.retries, task.priority, task.timeout) == (3, -2, 60)
    assert jobs("request_memory = 512\nqueue")[0].memory == "512M"


def test_what_concerns_the_slot_goes_to_the_pilots(jobs):
    *_, options = jobs(
        'requirements = Memory > $(n)\nn = 5\n+ProjectName = "x"\naccounting_group = g\n'
        '+JobBatchName = "$(Process)"\nrequest_disk = $(disk)\ngetenv = True\n'
        "container_image = docker://debian\nqueue disk in 2G, 1024"
    )
    assert options == PilotOptions(
        {
            "requirements": "Memory > 5",
            "MY.ProjectName": '"x"',
            "accounting_group": "g",
            "container_image": "docker://debian",
            "request_disk": "2097152 * RequestCpus + 1048576",
            "getenv": "true",
        }
    )


def test_an_item_file_as_people_save_it(jobs, write):
    write("rows", "\ufeffa, é b\r\n\r\nc")
    tasks = jobs("arguments = \"'$(x)' '$(y)'\"\nqueue x, y from rows")
    assert [task.cmd[1:] for task in tasks] == [["a", "é b"], ["c", ""]]


def test_items_from_a_command(jobs):
    assert [task.cmd[1] for task in jobs("arguments = $(x)\nqueue x from seq 2 |")] == ["1", "2"]


def test_another_executable_starts_another_cluster(jobs):
    tasks = jobs("arguments = $(Cluster) $(Process)\nqueue\nqueue\nexecutable = b\nqueue")
    clusters, processes = zip(*(task.cmd[1:] for task in tasks), strict=True)
    assert clusters[0] == clusters[1] != clusters[2]
    assert processes == ("0", "1", "0")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("universe = parallel", "universe = parallel is not supported"),
        ("Retry_Until = 3", "Retry_Until is not supported"),
        ("on_exit_remove = ExitCode == 0", "on_exit_remove is not supported"),
        ("hold = true", "hold is not supported"),
        ('+PreCmd = "a"', "PreCmd is not supported"),
        ("transfer_input_files = a, osdf:///b", "URL osdf:///b is not supported"),
        ("arguments = $$(OpSys)", "$$(OpSys) is not supported"),
        ('arguments = a "b"', "bare double quote"),
        ('arguments = "a" b', "must end with one"),
        ('arguments = "it\'s"', "unclosed single quote"),
        ("environment = A", "Write NAME=VALUE"),
        ("transfer_output_remaps = a=b", "must be in double quotes"),
        ("request_memory = lots", 'request_memory cannot be "lots"'),
        ("request_cpus = 1.5 x", 'request_cpus cannot be "1.5 x"'),
        ("arguments = $(a)\na = $(b)\nb = $(a)", "defined in terms of itself"),
        ("arguments = $INT(word)", "$INT(word) has no value"),
        ("arguments = $CHOICE(Process, a)\nqueue 2", "has no value"),
        ("+Number = $(Process)\nqueue 2", "different pilots"),
        ("./model 7", "no submit statement"),
        ("queue some", '"some" is not a count'),
        ("queue x from absent", "cannot read absent"),
        ("queue x in (", "never ends"),
    ],
)
def test_refusals(refusal, line, message):
    said = refusal("a.sub", f"executable = a\n{line}\nqueue\n")
    assert said.startswith("a.sub:2: ")
    assert message in said


def test_what_is_missing_is_named(refusal):
    assert "a.sub:1: there is no queue" in refusal("a.sub", "executable = a")
    assert "a.sub:1: there is no executable" in refusal("a.sub", "queue")
    assert "a.sub:2: HTCondor cannot read" in refusal("a.sub", "include : absent\nqueue")


def test_the_library_is_optional_and_leaves_the_environment_alone(write):
    write("a.sub", "executable = a\nqueue")
    env = {name: value for name, value in os.environ.items() if name != "CONDOR_CONFIG"}
    script = "list(farm.formats.read('a.sub')); assert 'CONDOR_CONFIG' not in os.environ"

    def stderr(before):
        command = [sys.executable, "-c", f"import os, sys, farm.formats; {before}; {script}"]
        return subprocess.run(command, env=env, capture_output=True, text=True).stderr

    assert stderr("pass") == ""
    assert "pip install 'bundlefarm[htcondor]'" in stderr("sys.modules['htcondor2'] = None")


def test_jobs_may_bring_back_one_directory(farm):
    farm.program("job", '#!/bin/sh\nmkdir res; touch "res/$1"\n')
    farm.program(
        "jobs.sub", "executable = job\narguments = $(Process)\ntransfer_output_files = res\nqueue 2"
    )
    farm("run", "jobs.sub")
    assert sorted(path.name for path in (farm.directory / "res").iterdir()) == ["0", "1"]
