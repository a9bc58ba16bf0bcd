"""One start of a master from the command line: load, run, sum up."""

import json
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .. import host
from ..api import display
from ..api.progress import ProgressDisplay, say
from ..pilots.backend import Backend
from ..requests import Add, Added, ResultsOf, RunEnded, Stop, Subscribe, Subscriber
from ..service.service import Service, Settings, Summary
from ..store.directory import RunDirectory, write_private
from ..store.rows import Row
from ..task import Line, RunError, Task
from ..transport.client import Client

PRINT_SECONDS, PRINT_TASKS = 0.05, 200
_TOPICS = {
    "renamed": "saved as NAME.task-ID, because another task had brought back that path",
    "replaced": "replaced; the old ones are in replaced/ in the run directory",
}


class Plan(NamedTuple):
    lines: Iterable[Line]
    defaults: Task | None
    backends: Sequence[Backend]
    run_dir: str
    source: str
    settings: Settings


class _Printer(Subscriber):
    """For `--print`. It holds only numbers, since whoever reads may be slow."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._tasks: deque[int] = deque()
        self.error: RunError | None = None

    def ended(self, rows: Iterable[Row]) -> None:
        self._tasks.extend([row.task for row in rows if row.stdout])

    def print_ended(self) -> None:
        while self._tasks:
            tasks = [self._tasks.popleft() for _ in range(min(len(self._tasks), PRINT_TASKS))]
            streams = {row.task: row.stdout for row in self._rows(tasks)}
            try:
                for task in tasks:
                    sys.stdout.buffer.writelines(self._service.run.read_stream(streams.get(task)))
                sys.stdout.flush()
            except OSError as error:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
                self._service.tell(Stop())
                if not isinstance(error, BrokenPipeError):
                    self.error = RunError(f"cannot print: {error.strerror}")

    def _rows(self, tasks: Sequence[int]) -> Iterable[Row]:
        try:
            return self._service.ask(ResultsOf(tasks))
        except RunEnded:
            self._service.wait()
            return map(Row._make, Client(self._service.run).ask(ResultsOf(tasks)))


def execute(plan: Plan, printing: bool, as_json: bool, detach: bool) -> int:
    let_go = _detach() if detach else None
    host.raise_descriptor_limit(0 if plan.backends else 1 << 16)
    _on_signals(signal.default_int_handler)
    progress, announced = ProgressDisplay(), threading.Event()

    def note(text: str) -> None:
        announced.wait()  # the first line says what was loaded
        progress.note(text)

    service = Service(RunDirectory(plan.run_dir), plan.backends, plan.settings, note, progress.stop)
    printer = _Printer(service)
    try:
        if printing:
            service.ask(Subscribe(printer))
        added = service.ask(Add(plan.lines, defaults=plan.defaults))
        _on_signals(lambda *_: service.tell(Stop()))
        _announce(plan, added, service.run)
        if let_go:
            let_go(service.run / "log")
    except BaseException as error:
        _on_signals(signal.SIG_IGN)
        announced.set()
        service.tell(Stop())
        service.wait()
        if isinstance(error, RunEnded):
            raise service.error or KeyboardInterrupt from None
        raise
    announced.set()
    progress.start(service)
    service.tell(Stop(when_done=True))
    while not service.wait(PRINT_SECONDS if printing else None):
        printer.print_ended()
    printer.print_ended()
    summary = service.summary
    assert summary
    return _sum_up(service.run, summary, service.error or printer.error, as_json)


def say_idle_limits(stages: Iterable[str]) -> None:
    for name in stages:
        say(f'No task is in stage "{name}" yet, so its limit holds nothing back.')


def _announce(plan: Plan, added: Added, run: RunDirectory) -> None:
    if plan.source:
        write_private(run / "source", plan.source)
    say_idle_limits(added.idle_limits)
    say(
        f"{display.counted(added.total, 'task')} in {plan.run_dir}, {added.reused:,} reused "
        "(watched: their fields, programs, inputs and stdin; --fresh runs everything)."
    )
    if not plan.backends and added.reused < added.total:
        say(f"Waiting for workers: farm worker {os.path.join(plan.run_dir, 'ticket')}")


def _sum_up(run: RunDirectory, summary: Summary, error: BaseException | None, as_json: bool) -> int:
    if error and not isinstance(error, RunError):
        raise error
    if not (status := summary.status):
        raise error or RunError(f"{run.state} cannot be read")
    for line in display.failures(run, summary.failures):
        say(line)
    for topic, words in _TOPICS.items():
        if summary.topics.get(topic, 0) > 1:
            say(f"{summary.topics[topic]:,} files were {words}.")
    took = display.duration(status.get("wall_seconds", 0))
    say(f"{display.tally(status)}, in {took}.")
    if as_json:
        print(json.dumps(status))
    kept = display.counted(status["succeeded"], "finished task") + " kept"
    if error:
        say(f"Stopped: {error}\nMend that, then run the same command again. {kept}.")
        return 3
    if status["waiting"]:
        say(f"Interrupted. {kept}; the same command resumes.")
        return 130
    return int(status["succeeded"] < status["total"])


def _on_signals(handler: Callable[[int, Any], object] | signal.Handlers) -> None:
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
        say(f"It goes on as process {os.getpid()}, writing to {log}. See `farm status`.")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor in 1, 2:
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), descriptor)
        os.write(teller, b".")

    return let_go
