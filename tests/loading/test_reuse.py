"""Which results of an earlier start stand."""

from pathlib import Path

import pytest


def say(word, **fields):
    return {"cmd": f"echo {word}", **fields}


def test_a_line_is_known_by_its_id_or_else_by_its_content(run):
    run.succeed(*run.add(say("a"), say("b"), say("b"), say("c", id="c")))
    assert run.resume(say("b"), say("C", id="c"), say("a"), say("b"), say("b")) == ["c", "4"]


@pytest.mark.parametrize(
    ("change", "runs"),
    [
        ({"retries": 3, "priority": 1, "timeout": 9, "cpus": 2, "memory": "1G"}, False),
        ({"env": {"B": "2", "A": "1"}}, False),
        ({"env": {"A": "1", "B": "3"}}, True),
        ({"stage": "other"}, True),
    ],
)
def test_only_fields_that_could_change_the_result_count(run, change, runs):
    task = say("a", id="a", env={"A": "1", "B": "2"})
    run.succeed(*run.add(task))
    assert bool(run.resume(task | change)) == runs


def test_inputs_count_by_content_and_member_by_member(run):
    for index in range(3):
        Path(f"in-{index}").write_text("same")
    task = say("a", id="a", count=3, inputs=["in-{index}"])
    run.succeed(*run.add(task))
    Path("in-0").write_text("same")
    Path("in-1").write_text("edit")
    assert run.resume(task) == ["a.1"]


def test_a_result_whose_file_is_gone_does_not_stand(run):
    Path("out").touch()
    run.succeed(*run.add(say("a")), files=["out"])
    assert run.resume(say("a")) == []
    Path("out").unlink()
    assert run.resume(say("a")) == ["1"]


def test_what_comes_after_a_task_that_runs_again_runs_again(run):
    later = say("b", id="b", after=["a"]), say("c", id="c", after_any=["b"]), say("d", id="d")
    run.add(say("a", id="a"), *later)
    run.succeed("a", "b", "c", "d")
    assert run.resume(say("a", id="a"), *later) == []
    assert run.resume(say("A", id="a"), *later) == ["a", "b", "c"]


def test_a_result_that_is_older_than_what_it_comes_after_does_not_stand(run):
    tasks = say("a", id="a"), say("b", id="b", after=["a"])
    run.add(*tasks)
    run.succeed("b", "a")
    assert run.resume(*tasks) == ["b"]


def test_a_stage_that_lost_a_member_has_its_dependents_run_again(run):
    summary = say("sum", id="sum", after=["A"])
    run.succeed(*run.add(say("x", stage="A", count=3), summary))
    assert run.resume(say("x", stage="A", count=2), summary) == ["sum"]


def test_fresh_reuses_nothing(run):
    run.succeed(*run.add(say("a")))
    assert run.resume(say("a"), fresh=True) == ["1"]


def test_what_is_left_of_a_huge_array_is_a_few_ranges(run):
    task = say("a", id="a", count=100_000_000)
    run.loader.accept(run.load(task))
    run.succeed("a.0", "a.1", "a.5000")
    run.start()
    batch = run.load(task)
    (queue,) = batch.to_run.values()
    assert batch.reused == 3 and [len(span) for span in queue.spans()] == [4998, 99_994_999]
