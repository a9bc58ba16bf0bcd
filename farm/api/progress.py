"""Shows how a run is getting on: a bar on a terminal or in a notebook, else a line now and then."""

import sys
import threading
import time
from contextlib import suppress
from typing import Any

from ..server.loop import Server
from . import display

REFRESH_SECONDS = 0.5
LINE_SECONDS = 10, 300  # between plain lines: at first, and at most
STALL_SECONDS = 20  # with nothing ending, before the reasons are shown; then twice as long


class Progress:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._show, name="farm-progress", daemon=True)
        self._bar: _Terminal | _Notebook | None = None

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def note(self, text: str) -> None:
        if isinstance(bar := self._bar, _Terminal):
            bar.rich.console.print(
                display.plain(text), markup=False, highlight=False, soft_wrap=True
            )
        else:
            with suppress(OSError):  # the terminal has gone, and the run need not
                print(display.plain(text), file=sys.stderr, flush=True)

    def _show(self) -> None:
        style = (
            _Notebook if "ipykernel" in sys.modules else _Terminal if sys.stderr.isatty() else None
        )
        began = moved = line_at = time.monotonic()
        done, patience = -1, STALL_SECONDS
        while not self._stopped.wait(REFRESH_SECONDS):
            with self._server.lock:
                figures, now = self._server.admin.progress(), time.monotonic()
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
                self._explain(now - moved, figures["running"])
        if style is _Notebook or self._bar:
            (self._bar or _Notebook()).close(self._server.admin.progress())
            self._bar = None

    def _explain(self, seconds: float, running: int) -> None:
        with self._server.lock:
            found = self._server.admin.reasons(None)
        # Long tasks that hold up others are no news.
        if not running or any(r["reason"] not in ("busy", "after", "limit") for r in found):
            head = f"No task has ended for {display.duration(seconds)}:"
            self.note("\n".join([head, *display.reasons(found)]))


def _line(figures: dict[str, Any], whole: bool = True) -> str:
    parts = (
        f"{figures['done']:,}/{figures['total']:,}" + " done" * whole,
        figures["failed"] and f"{figures['failed']:,} failed",
        whole
        and f"{figures['running']:,} running on {display.counted(figures['connected'], 'worker')}",
        display.pace(figures),
    )
    return ", ".join(part for part in parts if part)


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
