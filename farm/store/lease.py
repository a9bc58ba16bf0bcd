"""Who may write a run directory. A file says so, because NFS and Lustre may have no locks."""

import json
import os
import threading
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from ..threads import start_thread

TOUCH_SECONDS = 10
EXPIRY_SECONDS = 60  # for a holder on another host


class Holder(NamedTuple):
    host: str
    pid: int
    born: float  # so that a reused pid is not taken for it
    serving: bool  # a master, and not a command that is recovering the database

    @property
    def is_here(self) -> bool:
        return self.host == os.uname().nodename


class Lease:
    def __init__(self, path: str) -> None:
        self._path = path
        self._released = threading.Event()
        self._toucher: threading.Thread | None = None
        self._text = ""
        self.lost = False  # another host took it over while this process was suspended
        self.error: BaseException | None = None  # why it is no longer kept up

    def holder(self) -> Holder | None:
        """Whoever holds it and lives."""
        try:
            text, age = self._read(), time.time() - os.stat(self._path).st_mtime
            holder = Holder(*json.loads(text))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):  # being written just now
            return Holder("", 0, 0, False) if age < 2 else None
        if not holder.is_here:
            return holder if age < EXPIRY_SECONDS else None
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(holder.pid)
            if process.status() != psutil.STATUS_ZOMBIE and abs(_age(process) - holder.born) < 2:
                return holder
        return None

    def acquire(self, serving: bool) -> Holder | None:
        """Take it, or return its holder."""
        self._text = json.dumps([os.uname().nodename, os.getpid(), _age(psutil.Process()), serving])
        while True:
            try:
                _create(self._path, self._text)
                break
            except FileExistsError:
                if holder := self.holder():
                    return holder
                self._clear_stale()
        self._toucher = start_thread("lease", self._touch, self._failed)
        return None

    def release(self) -> None:
        self._released.set()
        if self._toucher:
            self._toucher.join()
        with suppress(FileNotFoundError):
            if self._read() == self._text:
                os.unlink(self._path)

    def _clear_stale(self) -> None:
        # One at a time, or the slower of two would remove the lease that the faster has just made.
        turn = self._path + ".turn"
        with suppress(FileNotFoundError):
            try:
                _create(turn, "")
            except FileExistsError:
                time.sleep(0.05)
                if time.time() - os.stat(turn).st_mtime > 5:
                    os.unlink(turn)
                return
            try:
                if os.path.exists(self._path) and not self.holder():
                    os.unlink(self._path)
            finally:
                os.unlink(turn)

    def _read(self) -> str:
        with open(self._path, errors="replace") as file:
            return file.read()

    def _failed(self, error: BaseException) -> None:
        self.error = error

    def _touch(self) -> None:
        while not self._released.wait(TOUCH_SECONDS):
            with suppress(OSError):
                self.lost = self._read() != self._text
                os.utime(self._path)


def _age(process: psutil.Process) -> float:
    """When it started, counted from boot, which setting the clock does not change."""
    return process.create_time() - psutil.boot_time()


def _create(path: str, text: str) -> None:
    with open(path, "x") as file:
        file.write(text)
