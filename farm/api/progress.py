"""Shows how a run is getting on: a bar on a terminal or in a notebook, else a line now and then."""

import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ..requests import Progress, RunEnded, Waiting
from ..service.service import Service
from ..threads import start_thread
from . import display

REFRESH_SECONDS = 0.5
LINE_SECONDS = 10, 300  # between plain lines: at first, and at most
STALL_SECONDS = 20  # with nothing ending, before the reasons are shown; then twice as long


def say(text: str) -> None:
    with suppress(OSError):  # the terminal has gone, and the run need not
        print(text, file=sys.stderr, flush=True)


class ProgressDisplay:
    def __init__(self) -> None:
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._bar: _Terminal | _Notebook | None = None

    def start(self, service: Service) -> None:
        self._thread = start_thread("progress", partial(self._show, service), self._failed)

    def stop(self) -> None:
        self._stopped.set()
        if self._thread:
            self._thread.join()

    def note(self, text: str) -> None:
        if isinstance(bar := self._bar, _Terminal):
            bar.rich.console.print(
                display.plain(text), markup=False, highlight=False, soft_wrap=True
            )
        else:
            say(display.plain(text))

    def _failed(self, error: BaseException) -> None:
        self._bar = None
        say(f"Progress can no longer be shown, and the run goes on: {error!r}")

    def _show(self, service: Service) -> None:
        style = (
            _Notebook if "ipykernel" in sys.modules else _Terminal if sys.stderr.isatty() else None
        )
        with suppress(RunEnded):
            self._follow(service, style)
        if service.summary and (style is _Notebook or self._bar):
            (self._bar or _Notebook()).close(service.summary.progress)
            self._bar = None

    def _follow(self, service: Service, style: "type[_Terminal | _Notebook] | None") -> None:
        began = moved = line_at = time.monotonic()
        done, patience = -1, STALL_SECONDS
        while not self._stopped.wait(REFRESH_SECONDS):
            figures, now = service.ask(Progress()), time.monotonic()
            if style:
                self._bar = self._bar or style()
                self._bar.update(figures)
            elif now - line_at > min(max(LINE_SECONDS[0], (now - began) / 4), LINE_SECONDS[1]):
                line_at = now
                if figures["done"] < figures["total"]:
                    self.note(_line(figures))
            if figures["done"] != done or done == figures["total"]:
                done, moved, patience = figures["done"], now, STALL_SECONDS
            elif now - moved > patience:
                patience *= 2
                self._explain(service.ask(Waiting()), now - moved, figures["running"])

    def _explain(self, found: Sequence[Mapping[str, Any]], seconds: float, running: int) -> None:
        # Long tasks that hold up others are no news.
        if not running or any(r["reason"] not in ("busy", "after", "limit") for r in found):
            head = f"No task has ended for {display.duration(seconds)}:"
            self.note("\n".join([head, *display.reasons(found)]))


def _line(figures: dict[str, Any], whole: bool = True) -> str:
    parts = [f"{figures['done']:,}/{figures['total']:,}" + (" done" if whole else "")]
    if figures["failed"]:
        parts.append(f"{figures['failed']:,} failed")
    if whole:
        workers = display.counted(figures["connected"], "worker")
        parts.append(f"{figures['running']:,} running on {workers}")
    return ", ".join(filter(None, [*parts, display.pace(figures)]))


class _Terminal:
    def __init__(self) -> None:
        from rich import console, progress

        self.rich = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}"),
            console=console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
            expand=True,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self.rich.add_task("")
        self.rich.start()

    def update(self, figures: dict[str, Any]) -> None:
        text = _line(figures, whole=self.rich.console.width >= 110)
        self.rich.update(
            self._task,
            total=figures["total"],
            completed=figures["done"],
            description=text,
            refresh=True,
        )

    def close(self, figures: dict[str, Any]) -> None:
        self.rich.stop()


class _Notebook:
    def __init__(self) -> None:
        self._handle = sys.modules["IPython.display"].display(
            {"text/plain": ""}, raw=True, display_id=True
        )

    def update(self, figures: dict[str, Any]) -> None:
        text = _line(figures)
        bar = f"<progress value={figures['done']} max={figures['total'] or 1}></progress> {text}"
        self._handle.update({"text/html": bar, "text/plain": text}, raw=True)

    close = update
