"""`farm status` for people: stages, workers and pilots, in 80 columns."""

import json
import time
from collections.abc import Iterator
from typing import Any

from ..api import display
from ..requests import Status
from ..store.queries import STATES
from ..transport.client import Client

REFRESH_SECONDS = 1.0
MOST_STAGES, MOST_WORKERS = 20, 8


def show(client: Client, watch: bool, as_json: bool) -> None:
    if not watch:
        print("\n".join(_view(client, client.ask(Status()))))
    elif as_json:
        for status in _follow(client):
            print(json.dumps(status), flush=True)
    else:
        from rich.live import Live
        from rich.text import Text

        with Live(auto_refresh=False) as live:
            for status in _follow(client):
                text = Text("\n".join(_view(client, status)), no_wrap=True, overflow="ellipsis")
                live.update(text, refresh=True)


def _follow(client: Client) -> Iterator[dict[str, Any]]:
    while (status := client.ask(Status()))["live"]:
        yield status
        time.sleep(REFRESH_SECONDS)
    yield status


def _view(client: Client, status: dict[str, Any]) -> Iterator[str]:
    state = (
        "running for" if status["live"] else "stopped after" if status["waiting"] else "ended after"
    )
    head = f"{client.run.shown}: {state} {display.duration(status.get('wall_seconds', 0))}"
    yield ", ".join(filter(None, [head, display.pace(status)]))
    yield display.tally(status) + ("; reading tasks" if status.get("loading") else "")
    stages = status["stages"]
    if len(stages) > MOST_STAGES:  # those with something to see come first
        stages = sorted(stages, key=lambda s: (not s["running"], not s["failed"], not s["waiting"]))
    rows = [
        (s["stage"] or "-", *(s[key] for key in ("total", *STATES))) for s in stages[:MOST_STAGES]
    ]
    yield from _table(("stage", "total", *STATES), rows, len(stages))
    if not status["live"]:
        return
    columns = "slots", "running", "held", "succeeded", "failed", "standing"
    pool = sorted(status["pool"], key=lambda w: w["standing"] in ("working", "cleared"))
    rows = [(w["name"], *(w[key] for key in columns)) for w in pool[:MOST_WORKERS]]
    yield from _table(("worker", *columns), rows, max(len(pool), status["connected"]))
    pilots = status["pilots"]
    yield ""
    yield (
        f"{display.counted(status['connected'], 'worker')} with "
        f"{display.counted(status['slots'], 'slot')}; "
        f"pilots: {pilots['running']:,} running, {pilots['queued']:,} queued; "
        f"{display.counted(status['bundles'], 'bundle')} sent"
    )


def _table(header: tuple[str, ...], rows: list[tuple[Any, ...]], total: int) -> Iterator[str]:
    if not rows:
        return
    cells = [
        header,
        *([f"{c:,}" if isinstance(c, int) else display.plain(c) for c in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    first = min(widths[0], max(8, 79 - sum(width + 2 for width in widths[1:])))
    yield ""
    for name, *rest in cells:
        name = name if len(name) <= first else "…" + name[1 - first :]
        yield "  ".join([name.ljust(first), *map(str.rjust, rest, widths[1:])])
    if total > len(rows):
        yield f"and {total - len(rows):,} more"
