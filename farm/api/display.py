"""The words in which a run's state is shown, the same in every command."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..store.directory import RunDirectory
from ..store.rows import Causes, Row

TAIL_LINES = 8
_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 10 else 0}f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 100 else f"{minutes // 60} h {minutes % 60:02} min"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def pace(figures: Mapping[str, Any]) -> str:
    """The rate and the time left, as far as they are known."""
    rate, left = figures.get("rate"), figures.get("seconds_left")
    if not rate:
        return ""
    speed = f"{rate:,.{0 if rate >= 10 else 1}f}/s" if rate >= 1 else f"{rate * 60:.2g}/min"
    return speed + (f", {duration(left)} left" if left else "")


def tally(status: Mapping[str, Any]) -> str:
    others = "failed", "skipped", "cancelled", "running", "waiting"
    reused = f" ({status['reused']:,} reused)" if status["reused"] else ""
    parts = [f"{status[state]:,} {state}" for state in others if status[state]]
    return ", ".join([f"{status['succeeded']:,} of {status['total']:,} succeeded{reused}", *parts])


def reasons(found: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    for reason in found:
        yield f"{reason['count']:>9,} {plain(reason['text'])}"
        yield f"{'':>9} {reason['remedy']}"


def failures(run: RunDirectory, causes: Causes) -> Iterator[str]:
    for count, row in causes.commonest:
        name = plain(row.id)
        who = f"Task {name}" if count == 1 else f"{count:,} tasks, such as {name},"
        if row.state == "skipped":
            yield f"{who} {'was' if count == 1 else 'were'} skipped: {plain(row.reason)}"
        else:
            yield f"{who} failed: {plain(row.reason)}"
        yield from stderr_tail(run, row)
    if causes.other_tasks:
        yield f"{causes.other_tasks:,} more failed in other ways: see `farm results --failed`."


def stderr_tail(run: RunDirectory, row: Row) -> Iterator[str]:
    said = b"".join(run.read_stream(row.stderr, tail=2000)).decode(errors="replace")
    if lines := said.rstrip().splitlines()[-TAIL_LINES:]:
        yield textwrap.indent(plain("\n".join(lines)), "    ")


def plain(text: str | None) -> str:
    """Tasks' words, with nothing in them that a terminal would obey."""
    return _CONTROL.sub("", text or "")
