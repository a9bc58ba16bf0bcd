"""Asks a run: its master while one lives, and its database afterwards."""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from typing import Any

from ..protocol import pack, unpack
from ..store.database import explain, open_to_read, open_to_write
from ..store.directory import RunDirectory, read_json
from ..store.lease import Holder, Lease
from ..store.queries import QUERIES
from ..store.rows import Row
from ..task import InputError, RunError

CONNECT_SECONDS = 20.0


class Client:
    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self._socket: Any = None

    @property
    def is_live(self) -> bool:
        return self.run.lease.holder() is not None

    def ask(self, name: str, *arguments: Any) -> Any:
        while True:
            holder = self.run.lease.holder()
            if holder and holder.serving and (answer := self._ask_master(holder, name, arguments)):
                if answer[0] is not None:
                    raise InputError(answer[0])
                return answer[1]
            if holder:
                time.sleep(0.02)
            elif name not in QUERIES:
                raise InputError(f"{self.run.shown} is not running. Start it with `farm run`")
            elif self._recover():
                return self._ask_database(name, arguments)

    def rows(self, names: Sequence[str] = (), failed: bool = False) -> Iterator[Row]:
        for name in list[str | None](names) or [None]:
            after: Any = ()
            while after is not None:
                page, after = self.ask("results", after, name, failed)
                yield from map(Row._make, page)

    def _ask_master(self, holder: Holder, name: str, arguments: Any) -> Any:
        """None if that master ends, or moves to its port, without having answered."""
        try:
            keys = read_json(self.run.keys)
        except FileNotFoundError:
            return None
        if keys.get("pid") != holder.pid:
            return None
        socket = self._socket = self._socket or _connect(keys, holder)
        began, sent = time.monotonic(), False
        while not (sent and socket.poll(100)):
            if not sent and socket.poll(100, 2):  # writable once a handshake has succeeded
                socket.send(pack((name, arguments)))
                sent = True
            elif self.run.lease.holder() != holder and not socket.poll(0):
                socket.close()
                self._socket = None
                return None
            elif not sent and not holder.is_here and time.monotonic() - began > CONNECT_SECONDS:
                raise RunError(f"the master runs on {holder.host}, and cannot be reached from here")
        return unpack(socket.recv())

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

    def _ask_database(self, name: str, arguments: Any) -> Any:
        if not self.run.exists:
            raise InputError(f"{self.run.shown} holds no run")
        db = open_to_read(self.run.state)
        try:
            return QUERIES[name](db, None, *arguments)
        except sqlite3.DatabaseError as error:
            if self.is_live:  # a master has begun to write
                return self.ask(name, *arguments)
            raise explain(error, self.run.state) from None
        finally:
            db.close()


def _connect(keys: dict[str, Any], holder: Holder) -> Any:
    import zmq

    socket: Any = zmq.Context.instance().socket(zmq.DEALER)
    socket.curve_serverkey = keys["master"][0].encode()
    socket.curve_publickey, socket.curve_secretkey = map(str.encode, keys["admin"])
    socket.linger, socket.immediate = 0, True
    for address in keys["addresses"][-1:] if holder.is_here else keys["addresses"]:
        socket.ipv6 = address.startswith("[")
        socket.connect(f"tcp://{address}")
    return socket
