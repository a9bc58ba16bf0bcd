"""Sends back what attempts leave: inside the outcome if it is small, else ahead of it in chunks."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from farm.protocol import (
    CHUNK_BYTES,
    INLINE_BYTES,
    OUTPUT,
    WINDOW_BYTES,
    Cause,
    Failure,
    Outcome,
    Piece,
    Put,
)

from .attempt import Source, describe_error
from .ledger import Job, Ledger
from .sandbox import Sandbox

_PIECE_BYTES = 256  # what a piece costs beyond its data


@dataclass(slots=True, eq=False)
class _Upload:
    job: Job
    outcome: Outcome
    sources: list[Source]
    sandbox: Sandbox | None
    pieces: Iterator[Piece]

    def remove_files(self) -> None:
        for source in self.sources:
            if source.part != OUTPUT and isinstance(source.content, str):
                with suppress(OSError):
                    os.unlink(source.content)
        if self.sandbox:
            self.sandbox.remove()


class Uploads:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.waiting: deque[_Upload] = deque()
        self._sent: list[_Upload] = []  # kept until saved, in case the session breaks

    def deliver(
        self, job: Job, outcome: Outcome, sources: list[Source], sandbox: Sandbox | None, now: float
    ) -> None:
        upload = _Upload(job, outcome, sources, sandbox, _pieces_of(sources))
        pieces, done = self._take(upload, 2 * INLINE_BYTES)
        if done:
            self._ledger.finish([(job, upload.outcome._replace(pieces=pieces))], now)
            upload.remove_files()
        else:
            upload.pieces = _pieces_of(sources)
            self.waiting.append(upload)

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self._sent)

    def puts(self, now: float) -> Iterator[Put]:
        """Yield as many messages as the window has room for. Send each at once."""
        ledger = self._ledger
        if self._sent:
            for upload in [u for u in self._sent if not ledger.holds(u.job)]:
                self._sent.remove(upload)
                upload.remove_files()
        while self.waiting and ledger.open and ledger.in_flight < WINDOW_BYTES // CHUNK_BYTES:
            upload, done = self.waiting[0], True
            if ledger.holds(upload.job):
                pieces, done = self._take(upload, CHUNK_BYTES)
                yield Put(upload.job.task, upload.job.loan, pieces)
            if done:
                self._sent.append(self.waiting.popleft())
                ledger.finish([(upload.job, upload.outcome)], now)

    def reconnected(self) -> None:
        for upload in self._sent:
            self._ledger.retract(upload.job)
        self.waiting.extendleft(self._sent)
        self._sent = []
        for upload in self.waiting:
            upload.pieces = _pieces_of(upload.sources)

    def _take(self, upload: _Upload, most_bytes: int) -> tuple[list[Piece], bool]:
        pieces, size = [], 0
        try:
            for piece in upload.pieces:
                pieces.append(piece)
                if (size := size + len(piece.data) + _PIECE_BYTES) >= most_bytes:
                    return pieces, False
        except Exception as error:
            name = os.path.basename(getattr(error, "filename", None) or "its output")
            reason = f"cannot read {name}: {describe_error(error)}"
            upload.outcome = upload.outcome._replace(failure=Failure(Cause.OUTPUT, reason))
        return pieces, True


def _pieces_of(sources: list[Source]) -> Iterator[Piece]:
    for part, name, content in sources:
        if isinstance(content, bytes):
            yield Piece(part, name, False, content)
            continue
        with open(content, "rb", buffering=0) as file:
            found = os.fstat(file.fileno())
            for offset in range(0, found.st_size or 1, CHUNK_BYTES):
                data = file.read(min(CHUNK_BYTES, found.st_size - offset))
                yield Piece(part, name, bool(found.st_mode & 0o100), data)
