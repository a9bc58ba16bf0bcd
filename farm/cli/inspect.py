"""The commands that read a run, live or ended."""

import json
import sys
from collections.abc import Iterator
from typing import Any

import click
import msgspec

from ..api import display
from ..requests import Columns, Status, Waiting
from ..store.rows import Row, Wanted
from ..task import Result
from ..transport.client import Client
from .find_run import find_run

run_argument = click.argument("run", required=False)
ids_option = click.option(
    "--id", "names", metavar="ID", multiple=True, help="A task or an array; may be repeated."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.command()
@run_argument
@json_option
@click.option("--watch", is_flag=True, help="Keep the view up to date until the run ends.")
def status(run: str | None, as_json: bool, watch: bool) -> None:
    """Counts by stage and state, workers, pilots, rate and time left."""
    client = Client(find_run(run))
    if as_json and not watch:
        print(json.dumps(client.ask(Status())))
    else:
        from .status import show

        show(client, watch, as_json)


@click.command()
@run_argument
@click.option("--format", "style", type=click.Choice(["jsonl", "csv"]), default="jsonl")
@click.option("--failed", is_flag=True, help="Only the tasks that failed.")
@ids_option
def results(run: str | None, style: str, failed: bool, names: tuple[str, ...]) -> None:
    """One record a task, in file order."""
    client = Client(find_run(run))
    rows = client.rows(names, Wanted.FAILED if failed else Wanted.ALL)
    found = (row.result(client.run) for row in rows)
    if style == "csv":
        from ..formats.spreadsheet import results_csv

        with open(
            sys.stdout.fileno(),
            "w",
            encoding="utf-8",
            errors="surrogateescape",
            newline="",
            closefd=False,
        ) as out:
            results_csv(map(msgspec.structs.asdict, found), list(client.ask(Columns())), out)
    else:
        _write(map(_json_line, found))


@click.command()
@run_argument
@ids_option
@click.option("--stderr", is_flag=True, help="Standard error in place of standard output.")
def output(run: str | None, names: tuple[str, ...], stderr: bool) -> None:
    """The captured bytes, all of them, in file order."""
    client = Client(find_run(run))
    rows = client.rows(names, Wanted.ATTEMPTED)
    streams = (row.stderr if stderr else row.stdout for row in rows)
    _write(data for stream in streams if stream for data in client.run.read_stream(stream))


@click.command()
@run_argument
@click.option("--id", "name", metavar="ID", help="One task, attempt by attempt.")
@json_option
def why(run: str | None, name: str | None, as_json: bool) -> None:
    """Why tasks are waiting or have failed, and what to do about it."""
    client = Client(find_run(run))
    answer, lines = _why_run(client) if name is None else _why_task(client, name)
    print(json.dumps(answer) if as_json else "\n".join(lines))


@click.command()
@run_argument
@click.option(
    "-o", "--output", "path", metavar="FILE", help="Where to write it.  [default: RUN.html]"
)
def report(run: str | None, path: str | None) -> None:
    """One self-contained HTML page: timeline, durations, failures and lost time."""
    from .report import write_report

    write_report(Client(find_run(run)), path)


def _why_run(client: Client) -> tuple[dict[str, Any], list[str]]:
    found, waiting = client.failures(), list(client.ask(Waiting()))
    state = client.ask(Status())
    if state["waiting"] and not state["live"]:
        waiting = [_stopped(state["waiting"])]
    causes = [
        {
            "count": count,
            **_record(client, row, "id", "state", "reason", "exit_code", "stderr"),
        }
        for count, row in found.commonest
    ]
    lines = [
        f"{display.tally(state)}.",
        *display.reasons(waiting),
        *display.failures(client.run, found),
    ]
    if causes:
        lines.append(
            "Mend the cause and run the same command: only what did not succeed runs again."
        )
    return {
        "waiting": waiting,
        "failures": causes,
        "other_failures": found.other_tasks,
    }, lines


def _why_task(client: Client, name: str) -> tuple[dict[str, Any], list[str]]:
    now, earlier = client.history(name)
    attempts = [*earlier, now] if now.attempts else earlier
    waiting = (client.ask(Waiting(now.task)) or [_stopped(1)]) if now.state == "waiting" else []
    lines = [
        f"Task {name}: {now.state}" + (f": {display.plain(now.reason)}" if now.reason else ".")
    ]
    for number, row in enumerate(attempts, 1):
        took = f", {display.duration(row.seconds)}" if row.seconds else ""
        ending = f"{display.plain(row.reason)} ({row.state})" if row.reason else row.state
        lines += [
            f"Attempt {number}, on {row.worker}{took}: {ending}",
            *display.stderr_tail(client.run, row),
        ]
    fields = "state", "reason", "exit_code", "worker", "host", "seconds", "stderr"
    answer = _record(client, now, "id", "state", "reason")
    answer |= {"attempts": [_record(client, row, *fields) for row in attempts], "waiting": waiting}
    return answer, [*lines, *display.reasons(waiting)]


def _stopped(count: int) -> dict[str, Any]:
    text, remedy = "waiting, and the run has no master", "The same `farm run` command resumes it."
    return {"reason": "stopped", "count": count, "text": text, "remedy": remedy}


def _record(client: Client, row: Row, *fields: str) -> dict[str, Any]:
    tail = b"".join(client.run.read_stream(row.stderr, tail=2000))
    result = row._replace(stderr=tail, stdout=None, value=None).result(client.run)
    return {field: getattr(result, field) for field in fields}


def _json_line(result: Result) -> bytes:
    try:
        line = msgspec.json.encode(result)
        if line.isascii() and (
            result.value is None or b"null" not in msgspec.json.encode(result.value)
        ):
            return line + b"\n"
    except UnicodeEncodeError:
        pass
    # Slower, but it writes NaN and names that are not UTF-8, and escapes Unicode's line breaks.
    return json.dumps(msgspec.structs.asdict(result), separators=(",", ":")).encode() + b"\n"


def _write(chunks: Iterator[bytes]) -> None:
    with open(sys.stdout.fileno(), "wb", 1 << 16, closefd=False) as out:
        out.writelines(chunks)


COMMANDS = status, results, output, why, report
