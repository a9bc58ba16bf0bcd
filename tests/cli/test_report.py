import html
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from harness import until

from farm.protocol import pack, unpack
from farm.store.database import open_to_write
from farm.store.numbers import STRIDE
from farm.store.timeline import MOST_LANES, STEPS, summarize

BEGAN = 1_800_000_000.0
MARKUP = '</pre></svg><script>document.title="taken"</script><img src=x>&amp;$name'
# The report allows no script, so a page around it does the looking.
INSPECTOR = """<iframe src="tasks.jsonl.html" width="800" height="600" onload="
const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
document.body.textContent = JSON.stringify({
    title: page.title, text: page.body.innerText,
    foreign: all('script, img, link, [src], [href]').length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    lanes: all('.lane').length,
    drawn: all('path, rect').filter(shape => shape.getBoundingClientRect().height > 0)
        .map(shape => [shape.classList[0], getComputedStyle(shape).fill]),
})"></iframe>"""


def report(farm):
    """The words on the page."""
    assert farm("report").stderr == "Wrote tasks.jsonl.html\n"
    body = Path("tasks.jsonl.html").read_text().partition("<body>")[2]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


def in_chromium(tmp_path):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("there is no chromium on PATH")
    Path("inspector.html").write_text(INSPECTOR)
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--allow-file-access-from-files",
        "--dump-dom",
    ] + ["--no-sandbox"] * (os.geteuid() == 0)
    page = Path("inspector.html").resolve().as_uri()
    dom = subprocess.check_output(
        [program, *flags, f"--user-data-dir={tmp_path}/chromium", page],
        env={name: value for name, value in os.environ.items() if name != "TMPDIR"},
        text=True,
        timeout=120,
    )
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))


@pytest.fixture
def db(farm):
    """The database of a run in which nothing has happened, for a test to fill."""
    os.mkdir("tasks.jsonl.farm")
    Path("tasks.jsonl.farm/keys").touch()
    db = open_to_write("tasks.jsonl.farm/state.db")
    for key, value in ("start", 1), ("first", 1), ("began", BEGAN):
        db.put(key, value)
    yield db
    db.close()


def add_line(db, line, count, stage, **fields):
    spec = json.dumps({"cmd": "true", "count": count, **fields}, separators=(",", ":")).encode()
    db.execute(
        "INSERT INTO lines (line, id, position, count, stage, spec) VALUES (?, ?, ?, ?, ?, ?)",
        (line, line, line, count, stage, spec),
    )
    db.execute("INSERT INTO stages VALUES (?, ?, ?, 0, ?, 0, 0, 0)", (line, stage, count, count))


def add_worker(db, number, slots, submitted, joined, left, why="dismissed"):
    times = BEGAN + submitted, BEGAN + joined, BEGAN + left
    db.insert(
        "INSERT INTO workers",
        [(number, f"w{number}", "", "", 0, slots, *times, why, "", why == "dismissed")],
    )
    db.insert("INSERT INTO bundles", [((1 << 32) + number, number, BEGAN + joined, 1)])


def add_attempt(db, table, task, state, started, seconds, staging=0):
    db.insert(
        f"INSERT INTO {table} (task, state, loan, worker, started, seconds, staging_seconds)",
        [(task, state, (1 << 32) + 1, 1, BEGAN + started, seconds, staging)],
    )


def test_every_slot_second_is_counted_once(farm, db):
    add_line(db, 1, 2, "small", args=[{"cpus": 9}])
    add_line(db, 2, 1, "wide", cpus=2)
    add_worker(db, 1, slots=4, submitted=0, joined=5, left=25)
    add_attempt(db, "history", STRIDE, "retried", 6, 3, staging=1)
    add_attempt(db, "results", STRIDE + 1, "failed", 5, 2)
    add_attempt(db, "results", 2 * STRIDE, "succeeded", 7, 13, staging=2)
    add_attempt(db, "results", STRIDE, "succeeded", 15, 4)
    (lane,) = unpack(pack(summarize(db)))["lanes"]
    at_eight = {state: level[STEPS * 8 // 25] for state, level in lane["levels"].items()}
    busy = {"stage0": 0, "stage1": 2, "failed": 0, "rerun": 1}
    assert at_eight == pytest.approx({"queue": 0, "present": 4, **busy}, abs=1e-6)
    db.commit()
    db.close()
    page = report(farm)
    uses = {"Work": 30, "Failures": 2, "Reruns": 3, "Queue": 20, "Staging": 5, "Idle tail": 26}
    for use, seconds in (uses | {"Other idle": 14}).items():
        assert f"{use} {seconds} s {seconds}.0%" in page
    assert "Of 3 results: mean 6.33 s, at most 13 s." in page


def test_the_end_of_a_lost_worker_is_not_called_idle(db):
    add_line(db, 1, 1, "fit")
    add_worker(db, 1, slots=1, submitted=0, joined=0, left=10, why="it got SIGTERM")
    add_attempt(db, "results", STRIDE, "succeeded", 0, 4)
    found = summarize(db)
    assert (found["spent"]["unrecorded"], found["spent"].get("tail")) == (6, None)
    assert found["lanes"][0]["losses"][-1] == 1


def test_a_large_run_makes_a_small_page(farm, db):
    stages, each, workers = 50, 20_000, 4000
    for line in range(1, stages + 1):
        add_line(db, line, each, f"{line}{'<' * 90}")
    for number in range(1, workers + 1):
        add_worker(db, number, 1, 0, number / 100, 1000)
    db.execute(
        f"""WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n LIMIT {stages * each})
        INSERT INTO results (task, state, loan, worker, started, seconds, max_rss_bytes)
        SELECT (i / {each} + 1) * {STRIDE} + i % {each}, 'succeeded', (1 << 32) + 1,
            i % {workers} + 1, {BEGAN} + 40 + i * 7919 % 950, i % 997 / 200.0, (i % 991) << 22
        FROM n"""
    )
    db.commit()
    db.close()
    page = report(farm)
    assert "1,000,000 attempts 4,000 workers 4,000 bundles" in page
    assert "workers 3,901–4,000" in page and "And 30 more" in page
    written = Path("tasks.jsonl.html").read_bytes()
    assert written.count(b'class="lane"') == MOST_LANES
    assert len(written) < 2_000_000


def test_a_browser_draws_it_and_obeys_nothing_that_tasks_say(farm, tmp_path):
    loud = 'printf "%s\\n\\377\\033[31m%01500d" "$SAY" 0 >&2; sleep 0.1; exit 3'
    farm.run(
        {"cmd": "sleep 0.1", "count": 4, "stage": MARKUP},
        {"cmd": loud, "env": {"SAY": MARKUP}, "id": "<img src=y>", "count": 2, "retries": 1},
        options=("--workers", 1, "--slots", 2),
        code=1,
    )
    report(farm)
    seen = in_chromium(tmp_path)
    assert seen["title"] == "tasks.jsonl · farm report"
    assert (seen["foreign"], seen["overflow"], seen["lanes"]) == (0, 0, 1)
    assert "2 tasks, such as <img src=y>.0, failed: exit code 3" in seen["text"]
    assert seen["text"].count(MARKUP) == 3  # in the legend, the stages and the sample of stderr
    colours = dict(seen["drawn"])
    assert len({colours[state] for state in ("stage0", "failed", "rerun", "idle", "bundle")}) == 5


def test_names_that_workers_choose_stay_text(farm, db):
    add_worker(db, 1, slots=1, submitted=0, joined=0, left=1, why=MARKUP)
    db.execute("UPDATE workers SET name = ?, host = ?", (MARKUP, MARKUP))
    db.commit()
    db.close()
    assert MARKUP in report(farm)
    assert "<script" not in Path("tasks.jsonl.html").read_text()


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_an_unfinished_run(farm, ending):
    tasks = {"cmd": "true", "id": "first"}, {"cmd": farm.hold, "count": 3, "after": ["first"]}
    master = farm.begin(*tasks, options=("--slots", 1))
    until(lambda: (now := farm.status())["succeeded"] and now["running"])
    if ending:
        master.send_signal(ending)
        master.wait()
    page = report(farm)
    assert ("Stopped" if ending else "Running") in page and "1 of 4 succeeded" in page
    assert ("Why tasks wait" in page) == (not ending)
    assert "Idle tail 0 0.0%" in page and "Of 1 result:" in page


def test_a_run_with_no_worker_yet_says_what_it_waits_for(farm):
    farm.begin({"cmd": "true"}, options=("--backend", "none"))
    page = report(farm)
    assert "0 workers" in page and "farm worker" in page and "Busy slots" not in page


def test_a_run_with_no_tasks(farm):
    farm.run({"cmd": "true", "count": 0})
    assert "Ended: 0 of 0 succeeded." in report(farm)


def test_a_run_in_which_everything_failed(farm):
    farm.run({"cmd": "echo no licence for seat {index} >&2; exit 1", "count": 9}, code=1)
    page = report(farm)
    assert "9 tasks, such as 1.0, failed: exit code 1 no licence for seat 0" in page
    assert "0% of slot time was work" in page


def test_a_resumed_run_shows_the_last_start_that_ran_something(farm):
    tasks = {"cmd": "true", "count": 5}, {"cmd": "test -e mended"}
    farm.run(*tasks, code=1)
    Path("mended").touch()
    farm.run()
    page = report(farm)
    assert "its latest start" in page and "1 attempt 1 worker 1 bundle" in page
    farm.run()
    page = report(farm)
    assert "(6 reused)" in page and "has run nothing" in page
    assert "1 attempt 1 worker 1 bundle" in page and "Of 6 results" in page


def test_where_it_is_written(farm):
    farm.run({"cmd": "true"})
    assert farm("report", "-o", "page.html").stderr == "Wrote page.html\n"
    assert Path("page.html").read_text().startswith("<!doctype html>")
    said = farm("report", "-o", "absent/page.html", code=2).stderr
    assert said.startswith("cannot write absent/page.html: No such file or directory.")


def test_the_calls_of_a_function_are_a_stage(farm):
    farm.python(
        "from farm import Master\n"
        "with Master(run_dir='tasks.jsonl.farm') as master:\n"
        "    list(master.map(abs, range(50)))"
    )
    assert "Busy slots builtins.abs() idle" in report(farm)
