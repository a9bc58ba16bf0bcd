"""`farm run`: its options, and what they mean."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from ..formats import TYPES, read
from ..task import MAX_COUNT, InputError, Limits, Line, Task, parse_seconds

if TYPE_CHECKING:
    from ..pilots.backend import Backend

_POSITIVE = click.IntRange(min=1)
_OF_BACKENDS = (
    *("workers", "slots", "memory", "disk", "gpus", "walltime", "max_idle"),
    *("submit_options", "setup", "setup_inputs", "worker_python"),
)


def _pairs(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> dict[str, str]:
    pairs = {}
    for value in values:
        key, equals, text = value.partition("=")
        if not equals and option.name == "env" and key in os.environ:
            text = os.environ[key]
        elif not key.strip() or not (equals or option.name == "submit_options"):
            raise click.BadParameter(f'"{value}" is not {option.metavar}')
        pairs[key.strip()] = text
    return pairs


@click.command(no_args_is_help=True, options_metavar="[OPTIONS]")
@click.argument("words", nargs=-1, metavar="FILE | --each TABLE -- CMD...")
@click.option(
    "--each", multiple=True, metavar="TABLE", help="One task a row; several make the product."
)
@click.option(
    "--count",
    type=click.IntRange(0, MAX_COUNT),
    metavar="N",
    help="An array of N; CMD may use {index}.",
)
@click.option("--sep", metavar="CHAR", help="The tables' separator.")
@click.option("--type", "kind", type=click.Choice(TYPES), help="The file's format.")
@click.option(
    "--backend",
    type=click.Choice(["local", "htcondor", "slurm", "none"]),
    default="local",
    help="Who supplies workers; none waits for `farm worker`.",
)
@click.option(
    "--workers", type=_POSITIVE, metavar="N", help="At most N workers. Required on a pool."
)
@click.option("--slots", type=_POSITIVE, metavar="N", help="Cores of each worker.")
@click.option(
    "--bundle-time",
    default="10m",
    metavar="TIME",
    show_default=True,
    help="How much work a slot is handed at a time.",
)
@click.option(
    "--retries", type=click.IntRange(0, 1_000_000), metavar="N", help="Default for every task."
)
@click.option("--timeout", metavar="TIME", help="Default for every task.")
@click.option("--input", "inputs", multiple=True, metavar="PATH", help="Staged for every task.")
@click.option(
    "--env",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_pairs,
    help="Set for every task; NAME alone passes on your own value.",
)
@click.option("--stdout", metavar="PATH", help="Default for every task, as in out/{id}.txt.")
@click.option(
    "--sandbox",
    is_flag=True,
    default=None,
    help="Run every task in a private directory, as on a pool.",
)
@click.option(
    "--limit",
    multiple=True,
    metavar="STAGE=N",
    callback=_pairs,
    help="At most N tasks of that stage at once.",
)
@click.option(
    "--listen",
    metavar="HOST[:PORT|:LOW-HIGH]",
    help="Loopback by default; every interface on a pool.",
)
@click.option("--advertise", metavar="HOST:PORT", help="The address that workers should use.")
@click.option(
    "--worker-timeout",
    default="2m",
    metavar="TIME",
    show_default=True,
    help="Silence after which a worker's tasks go to others.",
)
@click.option("--walltime", metavar="TIME", help="How long a pilot lives.")
@click.option("--memory", metavar="SIZE", help="Of each worker; by default what the tasks need.")
@click.option("--disk", metavar="SIZE", help="Of each pilot; by default what the tasks stage.")
@click.option("--gpus", type=click.IntRange(min=0), metavar="N", help="Of each worker.")
@click.option(
    "--max-idle", type=_POSITIVE, metavar="N", help="At most N pilots queued.  [default: 100]"
)
@click.option(
    "--submit-option",
    "submit_options",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_pairs,
    help="A submit command, or an option of sbatch.",
)
@click.option(
    "--setup", metavar="CMD", help="Sourced by bash once a worker; its exports reach tasks."
)
@click.option(
    "--setup-input",
    "setup_inputs",
    multiple=True,
    metavar="PATH|URL",
    help="Delivered for --setup.",
)
@click.option("--worker-python", metavar="PATH", help="The node's own Python.")
@click.option(
    "--print", "printing", is_flag=True, help="Print each task's stdout, whole, as it ends."
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
@click.option("--dry-run", is_flag=True, help="Only check the tasks, and print them as JSON Lines.")
@click.option("--fresh", is_flag=True, help="Reuse nothing.")
@click.option("--run-dir", metavar="DIR", help="Where to keep the run.  [default: ./FILE.farm]")
@click.option("--detach", is_flag=True, help="Go on in the background, past a logout.")
def run(**options: Any) -> int:
    """Run a task file (- for standard input), or a command for each row of a table.

    The same command again resumes. Exit status: 0 all succeeded, 1 some did not, 2 bad input,
    3 the run could not go on, 130 interrupted.
    """
    from ..service.service import Settings
    from .execute import Plan, execute
    from .find_run import directory_for, source_of

    words, tables = list(options["words"]), list(options["each"])
    is_sweep = bool(tables) or options["count"] is not None
    if not words or (len(words) > 1 and not is_sweep):
        raise InputError(
            "give one task file; or a command, as in: farm run --count 10 -- ./model {index}"
        )
    if options["timeout"]:
        parse_seconds(options["timeout"])
    lines, defaults = _lines(words, tables, is_sweep, options), _defaults(is_sweep, options)
    backends = _backends(options)
    if options["dry_run"]:
        from .dry_run import dry_run

        return dry_run(lines, defaults, backends)
    for backend in backends:
        backend.check()
    settings = Settings(
        parse_seconds(options["bundle_time"]),
        parse_seconds(options["worker_timeout"]),
        options["listen"],
        options["advertise"],
        options["fresh"],
        from_file=True,
    )
    source = source_of(tables if is_sweep else words)
    run_dir = options["run_dir"] or directory_for(source)
    plan = Plan(lines, defaults, backends, run_dir, source, settings)
    return execute(plan, options["printing"], options["as_json"], options["detach"])


def _lines(
    words: list[str], tables: list[str], is_sweep: bool, options: dict[str, Any]
) -> Iterator[Line]:
    limits = {}
    for stage, text in options["limit"].items():
        if not text.isdecimal() or not int(text):
            raise InputError(f"--limit {stage}={text}: N must be a whole number from 1")
        limits[stage] = int(text)
    if is_sweep:
        from ..formats.table import sweep

        inputs = list(options["inputs"]) or None
        template = Task(words, count=options["count"], inputs=inputs, stdout=options["stdout"])
        yield from sweep(tables, template, options["sep"])
    else:
        yield from read(words[0], options["kind"])
    if limits:
        yield Line("--limit", 0, Limits(limits))


def _defaults(is_sweep: bool, options: dict[str, Any]) -> Task | None:
    names = "retries", "timeout", "env", "sandbox", *(() if is_sweep else ("stdout", "inputs"))
    given = {name: options[name] for name in names if options[name] not in (None, (), {}, False)}
    return Task(**given) if given else None


def _backends(options: dict[str, Any]) -> "list[Backend]":
    import farm

    name = options["backend"]
    given = {key: options[key] for key in _OF_BACKENDS if options[key] not in (None, (), {})}
    if name == "none":
        if given.keys() & {"setup", "setup_inputs", "worker_python"}:
            raise InputError(
                "with --backend none, prepare each worker's environment before `farm worker`"
            )
        return []
    if name == "htcondor" and "workers" not in given:
        raise InputError("say how many pilots there may be, with --workers")
    kinds = {"local": "Local", "htcondor": "HTCondor", "slurm": "Slurm"}
    return [getattr(farm, kinds[name])(**given)]
