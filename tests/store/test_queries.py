"""Reading a run, in which tasks that ended without an attempt are kept as ranges."""

import pytest

from farm import InputError
from farm.store import queries
from farm.store.attempts import ClosedSpan
from farm.store.database import open_to_write
from farm.store.rows import Wanted
from farm.store.store import Store


def close(run, name, indexes, state):
    tasks = run.store.lines.find(name).tasks[indexes]
    cause = None if state == "cancelled" else hash(state)
    run.store.attempts.add_closed([ClosedSpan(tasks, state, state, cause)])


def states(run, name=None, wanted=Wanted.ALL):
    found, after = [], ()
    while after is not None:
        rows, after = run.store.queries.results(after, name, wanted)
        found += [f"{row.id} {row.state}" for row in rows]
    return found


@pytest.mark.parametrize("page", [1, 2, 2000])
def test_results_ranges_and_waiting_tasks_come_in_order(run, monkeypatch, page):
    monkeypatch.setattr(queries, "PAGE_ROWS", page)
    run.add({"cmd": "true", "id": "a", "count": 7}, {"cmd": "true", "id": "b"})
    run.succeed("a.1", "a.5")
    close(run, "a", slice(2, 4), "cancelled")
    close(run, "a", slice(6, 7), "failed")
    close(run, "b", slice(1), "skipped")
    expected = ["waiting", "succeeded", "cancelled", "cancelled", "waiting", "succeeded", "failed"]
    assert states(run) == [*(f"a.{n} {state}" for n, state in enumerate(expected)), "b skipped"]
    assert states(run, "a.3") == ["a.3 cancelled"] and states(run, wanted=Wanted.FAILED) == [
        "a.6 failed"
    ]


def test_a_huge_range_is_counted_and_asked_about_as_one(run):
    run.loader.accept(run.load({"cmd": "true", "id": "a", "count": 100_000_000}))
    close(run, "a", slice(1, None), "skipped")
    ((count, sample),), _ = run.store.queries.failures()
    assert (count, sample.id) == (99_999_999, "a.1")
    assert run.store.queries.history("a.77777777").now.state == "skipped"
    assert run.store.attempts.progress(run.store.lines.find("a").tasks) == (99_999_999, True, 0)
    assert states(run, wanted=Wanted.FAILED) == []
    assert states(run, wanted=Wanted.ATTEMPTED) == ["a.0 waiting"]


def test_an_id_that_is_not_text_names_no_task(run):
    with pytest.raises(InputError, match="no task"):
        run.store.queries.history("caf\udce9")


def test_a_snapshot_stays_as_it_was_while_the_master_writes(tmp_path):
    db = open_to_write(str(tmp_path / "state.db"))
    store = Store(db)
    store.set_figures({"bundles": 1})
    with store.snapshot() as snapshot:
        for n in range(40):  # more than would fill the log
            store.set_figures({"bundles": 2})
            store.files.add_listing(b"%d" % n, bytes(1 << 20))
            store.commit()
        assert snapshot.status({}, None)["bundles"] == 1
    with store.snapshot() as snapshot:
        assert snapshot.status({}, None)["bundles"] == 2
    db.close()
