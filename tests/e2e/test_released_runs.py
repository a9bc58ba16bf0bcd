"""Run directories that releases wrote. Add an archive for each new format, and change none.

Each holds a submit directory with its run, and what `farm results` printed at the time.
"""

import json
import shutil
from pathlib import Path

import pytest
from harness import lines

ARCHIVES = sorted(Path(__file__).with_name("released").glob("format-*.tar.gz"))


def test_the_current_format_has_an_archive():
    from farm.store.schema import FORMAT_VERSION

    assert f"format-{FORMAT_VERSION}.tar.gz" in [archive.name for archive in ARCHIVES]


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_opens_whole_and_resumes(farm, archive):
    shutil.unpack_archive(archive)
    then = [json.loads(line) for line in lines("results.jsonl")]
    for old, new in zip(then, farm.results(), strict=True):
        assert new.items() >= old.items()
    assert farm("output", "--id", "long").stdout.split() == [str(n + 1) for n in range(20_000)]
    assert [a["exit_code"] for a in farm.why("--id", "bad")["attempts"]] == [1, 1]
    farm("report", "-o", "report.html")
    assert "not mended" in Path("report.html").read_text()

    Path("mended").touch()
    summary = farm.run()
    assert summary["succeeded"] == len(then) and summary["reused"] == len(then) - 2
