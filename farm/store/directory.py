"""The files of a run directory."""

import json
import os
import shutil
import threading
import time
from collections.abc import Iterator
from typing import Any

from ..task import InputError
from .database import Database, open_to_write
from .lease import Lease

Stream = bytes | str | None  # its bytes, or the text "OFFSET SIZE" of its place in `output`


class RunDirectory:
    def __init__(self, path: str) -> None:
        self.shown = path
        self.path = os.path.realpath(path)
        self.state = self / "state.db"
        self.ticket = self / "ticket"  # all that a worker needs
        self.keys = self / "keys"  # all that a master, or a command that steers it, needs
        self.output = self / "output"  # streams too large for the database, end to end
        self.incoming = self / "incoming"  # files on their way in
        self.lease = Lease(self / "lease")
        self._appending = threading.Lock()

    def __truediv__(self, name: str) -> str:
        return os.path.join(self.path, name)

    @property
    def exists(self) -> bool:
        return os.path.exists(self.state)

    def open(self) -> Database:
        """Become its master, making it if need be."""
        try:
            os.makedirs(self.path, 0o700, exist_ok=True)
            if not self.exists and {*os.listdir(self.path)} - {"lease", "state.db.new", "log"}:
                raise InputError(
                    f"{self.shown} holds other files, and no run. Name a new or empty directory"
                )
            os.chmod(self.path, 0o700)
        except OSError as error:
            raise InputError(f"cannot keep a run in {self.shown}: {error.strerror}") from None
        while holder := self.lease.acquire(serving=True):
            if holder.serving:
                raise InputError(
                    f"{self.shown} is already being run, by process {holder.pid} on {holder.host}. "
                    "Watch it with `farm status`, or end it with `farm stop`"
                )
            time.sleep(0.05)
        try:
            shutil.rmtree(self.incoming, ignore_errors=True)
            return open_to_write(self.state)
        except BaseException:
            self.lease.release()
            raise

    def remove(self) -> None:
        """All but the user's own files that tasks have replaced."""
        for name in {*os.listdir(self.path)} - {"replaced"}:
            (shutil.rmtree if os.path.isdir(self / name) else os.unlink)(self / name)
        if not os.listdir(self.path):
            os.rmdir(self.path)

    def new_incoming(self) -> str:
        if not os.access(self.incoming, os.F_OK):
            os.makedirs(self.incoming, exist_ok=True)
        return f"{self.incoming}/{os.urandom(8).hex()}"

    def append_output(self, path: str) -> str:
        """Move a file's bytes to the end of `output`, and say where they are."""
        size = os.path.getsize(path)
        with self._appending:  # only to reserve the room, so that a long copy holds up no other
            if not os.path.exists(self.output):
                os.rename(path, self.output)
                return f"0 {size}"
            offset = os.path.getsize(self.output)
            os.truncate(self.output, offset + size)
        with open(path, "rb") as source, open(self.output, "r+b") as target:
            target.seek(offset)
            shutil.copyfileobj(source, target, 1 << 20)
        os.unlink(path)
        return f"{offset} {size}"

    def read_stream(self, stream: Stream, tail: int = 0) -> Iterator[bytes]:
        """A stream as the database holds it, in chunks; or only its last `tail` bytes."""
        if not isinstance(stream, str):
            yield (stream or b"")[-tail:]
            return
        offset, size = map(int, stream.split())
        with open(self.output, "rb") as file:
            file.seek(offset + size - (size := min(size, tail or size)))
            while size and (data := file.read(min(size, 1 << 20))):
                size -= len(data)
                yield data


def read_json(path: str) -> Any:
    with open(path) as file:
        return json.load(file)


def write_private(path: str, text: str, mode: int = 0o600) -> None:
    """Replace a file whole, for the owner's eyes only."""
    with open(os.open(path + ".new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(os.fsencode(text))
    os.replace(path + ".new", path)
