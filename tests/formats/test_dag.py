"""What `tests/pools/test_workflows.py` cannot see in the files that come back."""

import pytest

from farm.task import Limits, Task


@pytest.fixture(autouse=True)
def submit_file(write):
    write("n.sub", "executable = a\narguments = $(word)\nqueue $(jobs:1)\n")


@pytest.fixture
def nodes(items):
    return lambda text: {item.id: item for item in items("a.dag", text) if isinstance(item, Task)}


def test_each_node_keeps_its_own_cluster(nodes):
    text = 'JOB A n.sub\nJOB B n.sub\nVARS ALL_NODES word="$(Cluster)"\n'
    before, after = nodes(text), nodes("JOB new n.sub\n" + text)
    assert len({int(task.cmd[1]) for task in after.values()}) == 3
    assert all(after[name] == task for name, task in before.items())


def test_many_parents_of_many_children_cost_their_sum(nodes):
    parents, children = ([f"{letter}{n}" for n in range(100)] for letter in "pc")
    text = "".join(f"JOB {name} n.sub\n" for name in parents + children)
    found = nodes(f"{text}PARENT {' '.join(parents)} CHILD {' '.join(children)}")
    assert sum(len(task.after or ()) for task in found.values()) == 200
    junction = found[found["c7"].after[0]]
    assert (junction.count, junction.after) == (0, parents)


def test_nodes_that_run_nothing_keep_their_place(nodes):
    found = nodes(
        'JOB A n.sub\nJOB noop x NOOP\nJOB none n.sub\nVARS none jobs="0"\nJOB done n.sub\n'
        "DONE done\nPARENT A CHILD noop none done"
    )
    assert [(task.count, task.after) for task in found.values()] == [
        (None, None),
        (0, ["A"]),
        (0, ["A"]),
        (0, None),
    ]


def test_retries_multiply_and_priorities_add(nodes, write):
    write("in.dag", 'JOB A n.sub\nRETRY A 2\nPRIORITY A 1\nVARS A max_retries="1"')
    task = nodes("SUBDAG EXTERNAL S in.dag\nRETRY ALL_NODES 1\nPRIORITY S 10")["S+A"]
    assert (task.retries, task.priority) == (3 * 2 * 2 - 1, 11)


def test_retry_is_the_attempt(nodes):
    found = nodes('JOB A n.sub\nJOB B n.sub\nRETRY A 2\nVARS ALL_NODES word="$(RETRY)"')
    assert (found["A"].cmd[1], found["A"].literal, found["B"].cmd[1]) == ("{attempt}", False, "0")


def test_categories_are_scoped_as_in_dagman(items, write):
    write("in.dag", "JOB A n.sub\nJOB B n.sub\nCATEGORY A own\nCATEGORY B +all\nMAXJOBS +all 1")
    found = items(
        "a.dag",
        "MAXJOBS +all 2\nMAXJOBS S+own 3\nMAXJOBS unused 4\nSPLICE S in.dag\n"
        "SUBDAG EXTERNAL X in.dag",
    )
    limits = {k: v for item in found if isinstance(item, Limits) for k, v in item.limit.items()}
    assert {
        task.id: limits.get(task.stage) for task in found if isinstance(task, Task) and task.stage
    } == {"S+A": 3, "S+B": 2, "X+A": None, "X+B": 1}


def test_a_named_description_and_an_include_in_a_directory(nodes, write):
    write("d/n.sub", "include : more\nqueue word matching *.in")
    write("d/more", "executable = b\narguments = $(word)")
    write("d/x.in", "")
    found = nodes("SUBMIT-DESCRIPTION it {\nexecutable = c\n}\nJOB A it\nJOB B n.sub DIR d\nDOT x")
    assert [task.cmd for task in found.values()] == [["./c"], ["./b", "x.in"]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Script PRE A a.sh", "SCRIPT is not supported"),
        ("FINAL F n.sub", "FINAL is not supported"),
        ("ABORT-DAG-ON A 1", "ABORT-DAG-ON is not supported"),
        ("RETRY A 2 unless-exit 1", "UNLESS-EXIT is not supported"),
        ("SUBDAG EXTERNAL S later.dag", "later.dag does not exist"),
        ("JOB B absent.sub", "absent.sub does not exist"),
        ("SPLICE S a.dag", "nested in itself"),
        ("INCLUDE a.dag", "nested in itself"),
        ("INCLUDE absent", "cannot read absent"),
        ("JOB A n.sub", 'the name "A" is taken'),
        ("PARENT A CHILD a", 'no node "a"'),
        ("PARENT A", "Write PARENT NAME… CHILD"),
        ("VARS A x=1", "Write VARS"),
        ("RETRY A -1", "Write RETRY"),
        ("JOB B n.sub NOW", "Write JOB"),
        ("RETRIES A 1", 'Did you mean "RETRY"?'),
        ("RETRY S 1\nSPLICE S in.dag", "is a splice"),
        ("MAXJOBS c 1\nSUBDAG EXTERNAL S in.dag\nCATEGORY S c", "MAXJOBS over the SUBDAG S"),
    ],
)
def test_refusals(refusal, write, line, message):
    write("in.dag", "JOB A n.sub")
    said = refusal("a.dag", f"JOB A n.sub\n{line}\n")
    assert said.startswith("a.dag:2: ")
    assert message in said


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ('+Group="1"', "different pilots"),
        ('input="$(RETRY).in"', "output and error, but not in input"),
        ('word="$(RETRY)" max_retries="1"', "together with max_retries"),
        ('word="$(RETRY) {attempt}"', "cannot be kept as text"),
        ('word="$(DAGManJobId)"', "$(DAGManJobId) is not supported"),
    ],
)
def test_a_refused_job_names_its_node(refusal, variables, message):
    said = refusal("a.dag", f"JOB A n.sub\nJOB B n.sub\nRETRY B 1\nVARS B {variables}")
    assert said.startswith("n.sub:")
    assert message in said
    assert said.endswith("(Node B, a.dag:2.)")


def test_a_rescue_file_is_not_passed_over(refusal, write):
    write("a.dag.rescue001", "DONE A")
    assert "a.dag.rescue001:1: a rescue DAG" in refusal("a.dag", "JOB A n.sub")


def test_nesting_has_a_limit(refusal, write):
    for depth in range(60):
        write(f"{depth}.dag", f"SPLICE S {depth + 1}.dag")
    assert "more than 50 deep" in refusal("a.dag", "SPLICE S 0.dag")
