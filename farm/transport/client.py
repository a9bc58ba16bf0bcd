"""Asks a run from another process: its master while one lives, and its database afterwards."""

import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from ..protocol import VERSION
from ..requests import Attempts, Failures, Query, Request, Results, pack_request, unpack_answer
from ..store.database import Database, open_to_read, open_to_write
from ..store.directory import RunDirectory
from ..store.lease import Holder, Lease
from ..store.queries import Queries
from ..store.rows import Cause, Causes, History, Row, Wanted
from ..task import InputError, RunError
from .keys import Keys, read_keys

T = TypeVar("T")
CONNECT_SECONDS = 20.0


class Client:
    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self._socket: Any = None
        self._db: Database | None = None
        self._db_written = 0  # when its file last was, as it was opened

    @property
    def is_live(self) -> bool:
        return self.run.lease.holder() is not None

    def ask(self, request: Request[T]) -> T:
        """Records within an answer may come as plain tuples; the methods below restore them."""
        while True:
            holder = self.run.lease.holder()
            if holder and holder.serving and (data := self._ask_master(holder, request)):
                answer: T = unpack_answer(data)
                return answer
            if holder:
                time.sleep(0.02)
            elif not isinstance(request, Query):
                raise InputError(f"{self.run.shown} is not running. Start it with `farm run`")
            elif self._recover():
                answer = self._ask_database(request)
                return answer

    def rows(self, names: Sequence[str] = (), wanted: Wanted = Wanted.ALL) -> Iterator[Row]:
        for name in list[str | None](names) or [None]:
            after: Sequence[int] | None = ()
            while after is not None:
                rows, after = self.ask(Results(after, name, wanted))
                yield from map(Row._make, rows)

    def history(self, name: str) -> History:
        now, earlier = self.ask(Attempts(name))
        return History(Row._make(now), list(map(Row._make, earlier)))

    def failures(self) -> Causes:
        commonest, others = self.ask(Failures())
        return Causes([Cause(tasks, Row._make(sample)) for tasks, sample in commonest], others)

    def _ask_master(self, holder: Holder, request: Request[Any]) -> bytes | None:
        """None if that master ends, or moves to its port, without having answered."""
        try:
            keys = read_keys(self.run)
        except FileNotFoundError:
            return None
        if keys.pid != holder.pid:
            return None
        if keys.protocol != VERSION:
            raise InputError(
                f"{self.run.shown} is being run by another version of farm, as process "
                f"{holder.pid} on {holder.host}. Use that version, or end that process"
            )
        socket = self._socket = self._socket or _connect(keys, holder)
        began, sent = time.monotonic(), False
        while not (sent and socket.poll(100)):
            if not sent and socket.poll(100, 2):  # writable once a handshake has succeeded
                socket.send(pack_request(request))
                sent = True
            elif self.run.lease.holder() != holder and not socket.poll(0):
                socket.close()
                self._socket = None
                return None
            elif not sent and not holder.is_here and time.monotonic() - began > CONNECT_SECONDS:
                raise RunError(f"the master runs on {holder.host}, and cannot be reached from here")
        return bytes(socket.recv())

    def _recover(self) -> bool:
        """Bring in what a killed master left in the log. False if another has the lease."""
        if os.path.exists(self.run.state + "-wal"):
            lease = Lease(self.run / "lease")
            if lease.acquire(serving=False):
                return False
            try:
                open_to_write(self.run.state).close()
            finally:
                lease.release()
        return True

    def _ask_database(self, query: Query[T]) -> T:
        if not self.run.exists:
            raise InputError(f"{self.run.shown} holds no run")
        try:
            written = os.stat(self.run.state).st_mtime_ns
            if self._db is None or written != self._db_written:
                self._db, self._db_written = open_to_read(self.run.state), written
            return query.answer(Queries(self._db), None)
        except RunError:
            if self.is_live:  # a master has begun to write
                return self.ask(query)
            raise


def _connect(keys: Keys, holder: Holder) -> Any:
    import zmq

    socket: Any = zmq.Context.instance().socket(zmq.DEALER)
    socket.curve_serverkey = keys.master[0].encode()
    socket.curve_publickey, socket.curve_secretkey = map(str.encode, keys.admin)
    socket.linger, socket.immediate = 0, True
    for address in keys.addresses[-1:] if holder.is_here else keys.addresses:
        socket.ipv6 = address.startswith("[")
        socket.connect(f"tcp://{address}")
    return socket
