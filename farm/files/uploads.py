"""Gathers the pieces that attempts send back, until their outcomes come."""

import os
from collections.abc import Hashable, Sequence
from contextlib import suppress

from msgspec import Struct

from ..protocol import INLINE_BYTES, OUTPUT, STDERR, STDOUT, VALUE, Outcome, Piece
from ..store.directory import RunDirectory


class Upload(Struct):
    """All that one attempt sent. Text is the path of a file in `incoming`."""

    streams: dict[int, bytes | str] = {}  # by part; small ones stay in memory
    files: dict[str, str] = {}  # by their names in the sandbox
    size: int = 0

    def discard(self) -> None:
        for content in (*self.streams.values(), *self.files.values()):
            if isinstance(content, str):
                with suppress(FileNotFoundError):
                    os.unlink(content)


class Uploads:
    """For one thread. Raises OSError if the disk refuses, and from then on."""

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._sessions: dict[Hashable, dict[tuple[int, int], Upload]] = {}  # by task and loan
        self._error: OSError | None = None

    def write(self, session: Hashable, task: int, loan: int, pieces: Sequence[Piece]) -> None:
        uploads = self._sessions.setdefault(session, {})
        self._add(uploads.setdefault((task, loan), Upload()), pieces)

    def take(self, session: Hashable, outcome: Outcome) -> Upload:
        upload = self._sessions.get(session, {}).pop((outcome.task, outcome.loan), None) or Upload()
        self._add(upload, outcome.pieces)
        return upload

    def discard(self, session: Hashable) -> None:
        for upload in self._sessions.pop(session, {}).values():
            upload.discard()

    def _add(self, upload: Upload, pieces: Sequence[Piece]) -> None:
        if self._error:  # a piece is missing somewhere, so no file may count as whole
            raise self._error
        try:
            for piece in pieces:
                upload.size += len(piece.data)
                if piece.part in (STDOUT, STDERR, VALUE):
                    self._add_to_stream(upload, piece)
                elif piece.part == OUTPUT:
                    if piece.name not in upload.files:
                        upload.files[piece.name] = self._run.new_incoming()
                    _append(upload.files[piece.name], piece.data, piece.executable)
        except OSError as error:
            self._error = error
            raise

    def _add_to_stream(self, upload: Upload, piece: Piece) -> None:
        content, data = upload.streams.get(piece.part, b""), piece.data
        if isinstance(content, bytes):
            upload.streams[piece.part] = data = content + data
            if len(data) <= INLINE_BYTES:
                return
            upload.streams[piece.part] = content = self._run.new_incoming()
        _append(content, data, executable=False)


def _append(path: str, data: bytes, executable: bool) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    descriptor = os.open(path, flags, 0o777 if executable else 0o666)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)
