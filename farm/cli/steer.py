"""The commands that act on a live run."""

import os
import sys
import time
from contextlib import suppress

import click

from ..api import display
from ..core.events import Reach
from ..formats import TYPES, read
from ..requests import AddFile, Cancel, Stop
from ..store.directory import read_json
from ..task import InputError, parse_bytes, parse_seconds
from ..transport.client import Client
from ..transport.spool import write_spool
from .find_run import find_run


@click.command()
@click.argument("run")
@click.argument("file")
@click.option("--type", "kind", type=click.Choice(TYPES), help="The file's format.")
def add(run: str, file: str, kind: str | None) -> None:
    """Add a file's tasks to a live run. They are kept when it resumes."""
    client = Client(find_run(run))
    path = client.run.new_incoming()
    try:
        write_spool(path, read(file, kind))
        total, reused, *_ = client.ask(AddFile(os.path.basename(path)))
    finally:
        with suppress(FileNotFoundError):
            os.unlink(path)
    print(
        f"Added {display.counted(total, 'task')}, {reused:,} reused.",
        file=sys.stderr,
    )


@click.command()
@click.argument("run", required=False)
@click.option(
    "--id",
    "names",
    metavar="ID",
    multiple=True,
    required=True,
    help="A task or an array; may be repeated.",
)
def cancel(run: str | None, names: tuple[str, ...]) -> None:
    """Cancel tasks of a live run, also if they are running."""
    count = Client(find_run(run)).ask(Cancel(Reach.RUNNING, ids=names))
    print(f"Cancelled {display.counted(count, 'task')}.", file=sys.stderr)


@click.command()
@click.argument("run", required=False)
def stop(run: str | None) -> None:
    """Stop a live run, as Ctrl-C would, and wait until it has ended."""
    client = Client(find_run(run))
    holder = client.run.lease.holder()
    with suppress(InputError):  # it has ended by itself
        client.ask(Stop())
    while holder and client.run.lease.holder() == holder:
        time.sleep(0.05)
    print(f"{client.run.shown} {'has stopped' if holder else 'is not running'}.", file=sys.stderr)


@click.command()
@click.argument("ticket", metavar="RUN_OR_TICKET")
@click.option(
    "--slots", type=click.IntRange(min=1), metavar="N", help="Cores to offer.  [default: all]"
)
@click.option("--memory", metavar="SIZE", help="Memory to offer.  [default: all]")
@click.option(
    "--gpus", type=click.IntRange(min=0), metavar="N", help="GPUs to offer.  [default: all]"
)
@click.option("--walltime", metavar="TIME", help="Leave after this long.")
def worker(
    ticket: str, slots: int | None, memory: str | None, gpus: int | None, walltime: str | None
) -> None:
    """Join a run by hand. RUN/ticket is the one file that a worker needs."""
    from ..host import usable_gpus

    if not _is_ticket(ticket):
        ticket = (run := find_run(ticket)).ticket
        if not run.lease.holder():
            print(
                f"{run.shown} is not running. Waiting for its master.", file=sys.stderr, flush=True
            )
        if not _is_ticket(ticket):
            raise InputError(f"{ticket} is not a ticket. Copy it again from the run directory")
    options = {
        "slots": slots,
        "memory": memory and parse_bytes(memory),
        "walltime": walltime and parse_seconds(walltime),
    }
    words = [f"{name}={value}" for name, value in options.items() if value]
    if gpus is not None:
        devices = usable_gpus()
        words.append(
            "gpus=" + ",".join(devices[:gpus] if len(devices) >= gpus else map(str, range(gpus)))
        )
    # Not with -m, which would let modules in this directory hide the worker's own.
    boot = "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    boot += "runpy.run_module('farm.workers', run_name='__main__')"
    os.execv(sys.executable, [sys.executable, "-c", boot, ticket, *words])


def _is_ticket(path: str) -> bool:
    try:
        return os.path.getsize(path) < 1 << 16 and read_json(path).keys() >= {"master", "keys"}
    except (OSError, ValueError, AttributeError):
        return False


COMMANDS = add, cancel, stop, worker
