"""Lines to a batch: all of them, or none and an error."""

from pathlib import Path

import pytest

from farm import InputError
from farm.core.records import Lookup


def true(**fields):
    return {"cmd": ["true"], **fields}


def test_tasks_keep_their_order_and_get_ids(run):
    assert run.add(true(), true(id="x"), true(count=2), true(id=1)) == ["3", "x", "2.0", "2.1", "1"]


def test_an_array_is_one_range(run):
    (queue,) = run.load(true(count=100_000_000)).to_run.values()
    assert [len(part) for part in queue.parts()] == [100_000_000]


@pytest.mark.parametrize(
    ("tasks", "words"),
    [
        ([true(id="a"), true(id="a")], 'tasks:2: the id "a" is already used at tasks:1'),
        ([true(id="a", count=3), true(id="a.2")], 'the id "a.2" is already used'),
        ([true(), {"cmd": ["./missing"]}], 'tasks:2: program "missing" does not exist'),
        ([true(id="fit"), true(after=["fti"])], 'Did you mean "fit"'),
        ([true(id="a", after=["b"]), true(id="b", after=["a"])], "a cycle"),
        ([true(stdout="out"), true(stdout="out")], "written by tasks:1 too"),
    ],
)
def test_a_refused_batch_leaves_nothing_behind(run, tasks, words):
    run.add(true())
    with pytest.raises(InputError, match=words):
        run.load(*tasks)
    assert run.ids() == ["1"]
    assert run.add(true(), true(id="a", stdout="out"), true(after=["a"])) == ["2", "a", "3"]


def test_a_batch_is_no_part_of_the_run_until_it_is_accepted(run):
    run.add(true(id="first"))
    batch = run.load(*(true(id=f"n{n}") for n in range(2000)))
    assert run.ids() == ["first"] and run.store.lines.find("n0") is None
    run.loader.accept(batch)
    assert run.store.lines.find("n1999")


def test_a_batch_that_a_crash_cut_off_does_not_come_back(run):
    run.add(true(id="kept"), added=True)
    run.load(*(true(id=f"n{n}") for n in range(2000)), added=True)
    run.store.commit()  # as the loop does while a batch is being loaded
    run.start()
    assert run.add(true(id="n5"), with_earlier_added=True) == ["n5", "kept"]


def test_a_refused_batch_gives_back_the_old_lines_that_it_claimed(run):
    run.succeed(*run.add(true(), true(id="x")))
    run.resume(true(id="other"))
    with pytest.raises(InputError):
        run.load(true(), {"cmd": "edited", "id": "x"}, true(after=["nothing"]))
    assert run.add(true(), true(id="x")) == [] and run.ids() == ["other", "1", "x"]


def test_only_tasks_that_may_have_files_wait_for_a_lookup(run):
    batch = run.load(
        true(id="a"),
        true(after=["a"]),
        true(after=["a"], inputs=["made"]),
        true(after=["a"], inputs=["made-{index}"], count=2),
    )
    lookups = [kind.lookup for kind in batch.to_run]
    assert lookups == [Lookup.NONE, Lookup.NONE, Lookup.BY_LINE, Lookup.BY_MEMBER]


def test_a_late_input_that_is_missing_is_a_refusal_of_that_task_alone(run):
    run.add(true(id="a"), true(id="b", after=["a"], inputs=["made-{index}"], count=2))
    Path("made-0").write_text("here")
    tasks = run.store.lines.find("b").tasks
    run.loader.late_inputs().look_up(tasks, Lookup.BY_MEMBER)
    found, missing = run.store.files.of_tasks(tasks).values()
    assert b"made-0" in found.staged and not found.refusal and "made-1" in missing.refusal


def test_pilots_are_sized_by_what_is_to_run(run):
    Path("data").write_bytes(bytes(1000))
    demand = run.load(true(cpus=4, memory="2G"), true(memory="1G", inputs=["data"])).demand
    assert demand == ((4, 2 << 30, 0), 1 << 30, 1000)
