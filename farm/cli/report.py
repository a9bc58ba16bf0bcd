"""`farm report`: one HTML page that needs no network and runs no script."""

import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files
from string import Template
from typing import Any

from ..api import display
from ..requests import Status, Timeline, Waiting
from ..store.queries import STATES
from ..store.timeline import EDGES
from ..task import InputError
from ..transport.client import Client
from . import report_charts as charts
from .report_charts import size_label, text, time_label

MOST_STAGE_ROWS = MOST_REASONS = 20
# What a slot can be doing. Every slot-second from a pilot's submission to its end is in one.
USES = {
    "work": ("Work", "Attempts that succeeded."),
    "failed": ("Failures", "The last attempts of tasks that failed."),
    "rerun": ("Reruns", "Attempts that were thrown away: retried, or blamed on their worker."),
    "queue": ("Queue", "From submitting a pilot until its worker joined, start-up included."),
    "staging": ("Staging", "Waiting for an attempt's files, and making its sandbox."),
    "tail": ("Idle tail", "Empty slots, from the start of a worker's last attempt until it left."),
    "idle": (
        "Other idle",
        "The rest: setup, gaps, waits for a stage or a resource, "
        "and attempts with no recorded end.",
    ),
    "unrecorded": (
        "Not recorded",
        "The tail of a worker that is still running or was cut off: it may have been busy.",
    ),
}
_ROUND_SECONDS = *(f * 10.0**k for k in range(-6, 1) for f in (1, 3)), 10, 30, 60, 180, 600, 1800
_ROUND_SECONDS += 3600, 3 * 3600, 8 * 3600, 86400, 3 * 86400
_SPREADS = {
    "seconds": ("Durations", time_label, _ROUND_SECONDS),
    "max_rss_bytes": ("Peak memory", size_label, tuple(2.0**k for k in range(20, 41))),
}


def write_report(client: Client, path: str | None) -> None:
    name = os.path.basename(client.run.path).removesuffix(".farm")
    path = f"{name}.html" if path is None else path
    template = Template(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    page = template.substitute(name=text(name), body="\n".join(_body(client)))
    try:
        with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(page)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Name another with -o") from None
    print(f"Wrote {path}", file=sys.stderr)


def _body(client: Client) -> Iterator[str]:
    timeline, status = client.ask(Timeline()), client.ask(Status())
    waiting, causes = client.ask(Waiting()), client.failures()
    names = {f"stage{n}": name[:80] or "no stage" for n, name in enumerate(timeline["stages"])}
    if timeline["stages"] and not any(timeline["stages"]):
        names = {"stage0": "succeeded"}
    names |= {"other": "other stages", "failed": "failed", "rerun": "rerun"}
    spent = _account(timeline["spent"], names)
    yield from _summary(status, timeline, spent)
    if waiting:
        reasons = map(text, display.reasons(waiting[:MOST_REASONS]))
        yield _section("Why tasks wait", "<pre>" + "\n".join(reasons) + "</pre>")
    if timeline["lanes"]:
        yield from _over_time(timeline, names)
        yield _lost_time(spent, timeline["attempts"])
    spreads = (_spread(column, timeline["spreads"][column], names) for column in EDGES)
    yield f'<div class="pair">{"".join(spreads)}</div>'
    if causes.commonest:
        # A line is a cause, or the indented stderr of its sample.
        lines = display.failures(client.run, causes)
        parts = (f"<pre>{text(s)}</pre>" if s[0].isspace() else f"<p>{text(s)}</p>" for s in lines)
        yield _section("Failures by cause", "".join(parts))
    if any(stage["stage"] for stage in status["stages"]):
        yield _stages(status["stages"])


def _account(spent: Mapping[str, float], busy: Iterable[str]) -> dict[str, float]:
    """Slot-seconds by use."""
    uses = {use: spent.get(use, 0.0) for use in USES}
    uses["work"] = sum(spent.get(state, 0.0) for state in busy if state not in USES)
    uses["idle"] = max(spent.get("present", 0.0) + uses["queue"] - sum(uses.values()), 0.0)
    return uses


def _summary(status: Any, timeline: Any, spent: Mapping[str, float]) -> Iterator[str]:
    state = "Running" if status["live"] else "Stopped" if status["waiting"] else "Ended"
    head = ", ".join(filter(None, [state, display.pace(status)]))
    yield f'<p class="tally">{head}: {display.tally(status)}.</p>'
    began = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(timeline["began"]))
    notes = [f"Began {text(began)}."] if timeline["start"] else []
    if not timeline["is_latest"]:
        notes.append("The latest start has run nothing, so times are those of an earlier one.")
    elif timeline["start"] > 1:
        notes.append("This run was resumed: times are those of its latest start.")
    if status["live"]:
        notes.append("Charts end at the last record, and show an attempt once it has ended.")
    elif status["waiting"]:
        notes.append("The same <code>farm run</code> command resumes it.")
    yield f'<p class="note">{" ".join(notes)}</p>'
    lanes, own = timeline["lanes"], timeline["is_latest"]
    wall = status["wall_seconds"] if status["live"] and own else timeline["seconds"]
    counts = {
        "attempt": sum(timeline["attempts"].values()),
        "worker": sum(lane["workers"] for lane in lanes),
        "bundle": sum(sum(lane["bundles"]) for lane in lanes),
    }
    tiles = {"wall time": display.duration(wall)}
    for noun, count in counts.items():
        number, name = display.counted(count, noun).split()
        tiles[name] = number
    if own and status.get("staged_bytes"):
        tiles["staged"] = size_label(status["staged_bytes"])
    if total := sum(spent.values()):
        tiles["of slot time was work"] = f"{spent['work'] / total:.0%}"
    cells = (f"<div><b>{value}</b>{name}</div>" for name, value in tiles.items())
    yield f'<div class="tiles">{"".join(cells)}</div>'


def _over_time(timeline: Any, names: Mapping[str, str]) -> Iterator[str]:
    lanes, spent, busy = timeline["lanes"], timeline["spent"], list(names)
    slots = {"present": "idle", "queue": "queued", "unrecorded": "not recorded"}
    keys = {state: name for state, name in {**names, **slots}.items() if spent.get(state)}
    chart = charts.busy_slots(lanes, busy, timeline["seconds"])
    yield _section("Busy slots", charts.legend(keys) + chart)
    marks = {"bundle": "bundle sent"}
    if any(any(lane["losses"]) for lane in lanes):
        marks["loss"] = "worker lost or evicted"
    chart = charts.workers(lanes, busy, timeline["seconds"])
    yield _section("Workers and bundles", charts.legend(marks) + chart)


def _lost_time(spent: Mapping[str, float], attempts: Mapping[str, int]) -> str:
    total = sum(spent.values()) or 1
    counts = {"failed": "failed", "rerun": "rerun", "unrecorded": "interrupted"}
    rows = []
    for use, (name, meaning) in USES.items():
        if count := attempts.get(counts.get(use, "")):
            meaning += f" <b>{count:,} {counts[use]}.</b>"
        if spent[use] or use != "unrecorded":
            rows.append(
                f'<tr id="{use}"><th><i class="{use}"></i>{name}<td>{time_label(spent[use])}'
                f'<td>{spent[use] / total:.1%}<td class="note">{meaning}'
            )
    about = (
        "In slot time: a task of 4 <code>cpus</code> takes 4 slots. Pilots count if they joined."
    )
    return _section(
        "Where the time went",
        f'<p class="legend">{about}</p>{charts.shares(spent)}<table>{"".join(rows)}</table>',
    )


def _spread(column: str, spread: Any, names: Mapping[str, str]) -> str:
    title, label, marks = _SPREADS[column]
    unknown = (
        ""
        if column == "seconds"
        else " It is known only where a command took more than its worker did."
    )
    if not spread:
        return _section(title, f'<p class="note">None has been recorded.{unknown}</p>')
    *_, counts, sums, largest = zip(*spread, strict=True)
    about = (
        f"Of {display.counted(sum(counts), 'result')}: "
        f"mean {label(sum(sums) / sum(counts))}, at most {label(max(largest))}.{unknown}"
    )
    chart = charts.histogram(spread, EDGES[column], list(names), label, marks)
    return _section(title, f'{chart}<p class="note">{about}</p>')


def _stages(stages: Any) -> str:
    columns = ["total", *(key for key in (*STATES, "reused") if any(s[key] for s in stages))]
    rows = ["<tr><th>" + "".join(f"<td>{key}" for key in columns)]
    # Those with something to see come first, if there is not room for all.
    if more := max(len(stages) - MOST_STAGE_ROWS, 0):
        stages = sorted(stages, key=lambda s: (-s["failed"], -s["total"]))[:MOST_STAGE_ROWS]
    for stage in stages:
        cells = "".join(f"<td>{stage[key]:,}" for key in columns)
        rows.append(f"<tr><th>{text((stage['stage'] or 'no stage')[:80])}{cells}")
    rest = f'<p class="note">And {more:,} more: see <code>farm status --json</code>.</p>'
    return _section(
        "Stages", f'<table class="stages">{"".join(rows)}</table>{rest if more else ""}'
    )


def _section(title: str, content: str) -> str:
    return f"<section><h2>{title}</h2>{content}</section>"
