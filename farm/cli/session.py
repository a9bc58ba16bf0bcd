"""One start of a master from the command line: load, run, sum up."""

import json
import os
import shutil
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain
from typing import Any, NamedTuple

from .. import host
from ..api import display
from ..api.master import Master
from ..pilots.backend import Backend, PilotRequest
from ..server.checks import encode, with_defaults
from ..server.intake import Batch
from ..server.supply import size_pilots
from ..store.database import open_to_read
from ..store.directory import write_private
from ..store.queries import finished_tasks, rows_of
from ..task import Line, RunError, Task

_TOPICS = {
    "renamed": "saved as NAME.task-ID, because another task had brought back that path",
    "replaced": "replaced; the old ones are in replaced/ in the run directory",
}


class Plan(NamedTuple):
    lines: Iterable[Line]
    defaults: Task | None
    backend: Backend | None
    run_dir: str
    source: str
    settings: dict[str, Any]


class FileMaster(Master):
    """A master that changes nothing and starts nothing until its whole file has proved good."""

    def _begin(self) -> None:
        self.server = self._server

    def load(self, lines: Iterable[Line], defaults: Task | None) -> Batch:
        server = self.server
        server.intake.defaults = defaults
        try:
            batch = server.add(chain(lines, server.opening.added_lines(server.intake)))
            self._check_limits(batch)
            if server.backend:
                _pass_pilot_options(server.backend, batch)
                server.backend.check()
        except BaseException:
            self.discard()
            raise
        return batch

    def discard(self) -> None:
        self.server.discard()
        if self._is_new:
            shutil.rmtree(self.server.run.path, ignore_errors=True)

    def start(self) -> None:
        self.server.closing = True
        super()._begin()

    def _check_limits(self, batch: Batch) -> None:
        stages = self.server.scheduler.work.stages
        known = [name for name, stage in stages.items() if name and stage.total]
        for name in batch.limits.keys() - known:
            self._note(f'No task is in stage "{name}" yet, so its limit holds nothing back.')


def dry_run(plan: Plan) -> int:
    master = FileMaster("none")
    with open(master.server.run / "lines", "w+b") as spool:

        def kept(lines: Iterable[Line]) -> Iterator[Line]:
            for line in lines:
                item = line.item
                if plan.defaults and isinstance(item, Task):
                    item = with_defaults(item, plan.defaults)
                yield line._replace(item=item)
                spool.write(encode(item) + b"\n")

        batch = master.load(kept(plan.lines), None)
        master.discard()
        spool.seek(0)
        shutil.copyfileobj(spool, sys.stdout.buffer)
    if backend := plan.backend:
        _pass_pilot_options(backend, batch)
        sizes = size_pilots(backend, master.server.intake, 0)
        request = PilotRequest("farm-RUN", "", "", **sizes, script=str, runtime=str)
        count = max(1, min(backend.workers, backend.max_idle, -(-batch.total // request.slots)))
        for line in backend.describe(request, count).splitlines():
            sys.stdout.buffer.write(os.fsencode(f"# {line}\n"))
    return 0


def execute(plan: Plan, printing: bool, as_json: bool, detach: bool) -> int:
    let_go = _detach() if detach else None
    host.raise_descriptor_limit(1 << 16 if not plan.backend else 0)
    _on_signals(signal.default_int_handler)
    master = FileMaster(plan.backend or "none", plan.run_dir, progress=True, **plan.settings)
    server = master.server
    ended = server.recorder.ended = deque[int]() if printing else None
    batch = master.load(plan.lines, plan.defaults)

    def interrupt(*_: object) -> None:
        server.interrupted = True
        server.wake()

    _on_signals(interrupt)
    if plan.source:
        write_private(server.run / "source", plan.source)
    _say(
        f"{display.counted(batch.total, 'task')} in {plan.run_dir}, {batch.reused:,} reused "
        "(watched: their fields, programs, inputs and stdin; --fresh runs everything)."
    )
    if not plan.backend and batch.reused < batch.total:
        _say(f"Waiting for workers: farm worker {os.path.join(plan.run_dir, 'ticket')}")
    if ended is not None and batch.reused:
        ended += finished_tasks(server.db)
    if let_go:
        let_go(server.run / "log")
    master.start()
    while not server.finished.wait(0.05 if printing else None):
        _print_ended(master)
    _print_ended(master)
    return _sum_up(master, as_json)


def _print_ended(master: FileMaster) -> None:
    server, ended = master.server, master.server.recorder.ended
    while ended:
        tasks = [ended.popleft() for _ in range(min(len(ended), 200))]
        with server.lock:
            if not server.closed:
                rows = rows_of(server.db, tasks)
        if server.closed:
            server.finished.wait()
            with closing(open_to_read(server.run.state)) as db:
                rows = rows_of(db, tasks)
        streams = {row.task: row.stdout for row in rows}
        try:
            for task in tasks:
                sys.stdout.buffer.writelines(server.run.read_stream(streams.get(task)))
            sys.stdout.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            master.stop()
            if not isinstance(error, BrokenPipeError):
                server.error = server.error or RunError(f"cannot print: {error.strerror}")


def _sum_up(master: FileMaster, as_json: bool) -> int:
    server = master.server
    error, summary = server.error, server.admin.summary
    if error and not isinstance(error, RunError):
        raise error
    if not (status := summary.get("status")):
        raise error or RunError(f"{server.run.state} cannot be read")
    for line in display.failures(server.run, summary):
        _say(line)
    for topic, words in _TOPICS.items():
        if server.topics[topic] > 1:
            _say(f"{server.topics[topic]:,} files were {words}.")
    took = display.duration(status.get("wall_seconds", 0))
    _say(f"{display.tally(status)}, in {took}.")
    if as_json:
        print(json.dumps(status))
    kept = display.counted(status["succeeded"], "finished task") + " kept"
    if error:
        _say(f"Stopped: {error}\nMend that, then run the same command again. {kept}.")
        return 3
    if status["waiting"]:
        _say(f"Interrupted. {kept}; the same command resumes.")
        return 130
    return int(status["succeeded"] < status["total"])


def _pass_pilot_options(backend: Backend, batch: Batch) -> None:
    if type(backend).__name__ == "HTCondor":
        backend.submit_options = batch.pilot_options | backend.submit_options
    elif batch.pilot_options:
        _say(f"Not used, since they are for HTCondor pilots: {', '.join(batch.pilot_options)}.")


def _on_signals(handler: Callable[[int, Any], object]) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, handler)


def _detach() -> Callable[[str], None]:
    """Go on in a child. The command ends when the child has checked its file, or has failed."""
    news, teller = os.pipe()
    if child := os.fork():
        os.close(teller)
        _on_signals(lambda *_: os.kill(child, signal.SIGINT))
        os._exit(
            0 if os.read(news, 1) else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) & 255
        )
    os.close(news)
    os.setsid()

    def let_go(log: str) -> None:
        _say(f"It goes on as process {os.getpid()}, writing to {log}. See `farm status`.")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor in 1, 2:
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), descriptor)
        os.write(teller, b".")

    return let_go


def _say(text: str) -> None:
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)
