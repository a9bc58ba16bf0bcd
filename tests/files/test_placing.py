"""Where the files that an attempt brings back are put."""

import errno
import os
from pathlib import Path

import pytest

from farm.files.uploads import Uploads
from farm.protocol import OUTPUT, STDERR, STDOUT, Cause, Failure, Outcome, Piece, unpack

FAILED = Failure(Cause.EXIT, "exit code 1")


def add(run, *names, **fields):
    run.add(*({"cmd": "true", "id": name, **fields} for name in names))


def left_over():
    return [*Path().rglob(".farm-*"), *Path().glob("run.farm/incoming/*")]


def test_a_file_goes_to_its_own_name_or_to_its_destination(run):
    add(run, "plain")
    add(run, "mapped", outputs={"out": "results/{id}.txt"})
    assert unpack(run.place("plain", {"deep/a": b"1"}).files) == ("deep/a",)
    assert unpack(run.place("mapped", {"out": b"2"}).files) == ("results/mapped.txt",)
    assert (Path("deep/a").read_text(), Path("results/mapped.txt").read_text()) == ("1", "2")
    assert not left_over()


def test_a_path_that_another_task_brought_back_is_not_taken_from_it(run):
    add(run, "a", "b")
    run.place("a", {"out.txt": b"a"})
    run.place("b", {"out.txt": b"b"})
    assert (Path("out.txt").read_text(), Path("out.task-b.txt").read_text()) == ("a", "b")
    assert run.notes == ["renamed"]


def test_a_file_of_the_user_is_set_aside_and_the_tasks_own_is_not(run):
    Path("notes").write_text("mine")
    add(run, "a")
    for data in b"first", b"second":
        run.place("a", {"notes": data})
    assert Path("notes").read_text() == "second"
    assert [path.read_text() for path in Path("run.farm/replaced").iterdir()] == ["mine"]


def test_a_failure_keeps_its_files_apart_and_its_streams_twice(run):
    add(run, "a", stdout="log")
    said = b"x" * 100_000
    pieces = [Piece(STDOUT, "", False, said), Piece(STDERR, "", False, b"why")]
    placed = run.place("a", {"out": b"half"}, pieces, failure=FAILED)
    assert Path("run.farm/failed/task-a/out").read_text() == "half" and not Path("out").exists()
    assert Path("log").read_bytes() == said == b"".join(run.files.read_stream(placed.stdout))
    assert placed.stderr == b"why" and not left_over()


@pytest.mark.parametrize(
    "name",
    ["../out", "run.farm/out", "link/out", "taken", "taken/file/out", "x" * 300, "d/" * 1500 + "f"],
    ids=lambda name: name[:20],
)
def test_a_file_that_cannot_be_placed_fails_its_task_and_nothing_else(run, name):
    os.symlink("taken", "link")
    os.mkdir("taken")
    Path("taken/file").touch()
    add(run, "bad", "good")
    failure = run.place("bad", {name: b"1"}).outcome.failure
    assert (failure.cause, failure.certain) == (Cause.OUTPUT, True)
    assert run.place("good", {"out": b"2"}).outcome.failure is None and not left_over()


def test_a_file_appears_whole_on_another_file_system_too(run, monkeypatch):
    def replace(source, target, real=os.replace):
        if os.path.dirname(source) != os.path.dirname(target):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        real(source, target)

    add(run, "a", "b")
    monkeypatch.setattr(os, "replace", replace)
    for name in "ab":
        run.place(name, {"out": name.encode()})
    assert (Path("out").read_text(), Path("out.task-b").read_text()) == ("a", "b")
    assert run.notes == ["renamed"] and not left_over()


def test_an_attempt_under_an_earlier_masters_loan_keeps_what_it_brought_back(run):
    add(run, "a")
    old = run.place("a", {"old": b"1"}).outcome
    run.store.commit()
    run.start()
    add(run, "a")
    run.place("a", {"new": b"2"}, loan=old.loan + 1)
    run.store.files.disown([(old.task, old.loan + 1)])
    assert run.store.files.brought_by(range(old.task, old.task + 1)) == ["new"]


def test_a_full_disk_is_not_blamed_on_the_task(run, monkeypatch):
    def replace(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    add(run, "a")
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(OSError, match="No space"):
        run.place("a", {"out": b"1"})


def test_no_upload_counts_as_whole_after_a_piece_was_lost(run):
    uploads = Uploads(run.files)
    Path(run.files.incoming).touch()  # so that nothing can be written there
    with pytest.raises(OSError):
        uploads.write("session", 1, 1, [Piece(OUTPUT, "out", False, b"start")])
    os.unlink(run.files.incoming)
    with pytest.raises(OSError):
        uploads.take("session", Outcome(1, 1, pieces=[Piece(OUTPUT, "out", False, b"end")]))


def test_failures_that_differ_only_in_numbers_have_one_cause(run):
    add(run, "a")

    def cause(said, failure=FAILED):
        return run.place("a", pieces=[Piece(STDERR, "", False, said)], failure=failure).cause

    assert cause(b"seed 1") == cause(b"seed 22") != cause(b"no seed")
    assert cause(b"seed 1") != cause(b"seed 1", Failure(Cause.EXIT, "exit code 2"))
