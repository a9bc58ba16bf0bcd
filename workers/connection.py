"""The worker's encrypted connection to the master, whose addresses are all tried together."""

import json
import signal
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import zmq

from farm.protocol import Frame, pack_frame, unpack_from_master

from .loop import Loop

_ERRORS = {
    zmq.EVENT_CONNECT_RETRIED: "connection refused, or no route",
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: "not this run's master",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "not this run's master",
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "the master refused this ticket's key",
}
_EVENTS = sum(map(int, (*_ERRORS, zmq.EVENT_HANDSHAKE_SUCCEEDED, zmq.EVENT_DISCONNECTED)))
_NOBLOCK, _STATE, _READABLE = int(zmq.NOBLOCK), int(zmq.EVENTS), int(zmq.POLLIN)


class _Sockets(NamedTuple):
    socket: "zmq.Socket[bytes]"
    monitor: "zmq.Socket[bytes]"


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """Hold signals back, since pyzmq does not repeat a `monitor` call that one interrupts."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Connection:
    def __init__(self, loop: Loop, ticket_path: str) -> None:
        self.fresh = False  # a connection has just been made
        self.errors: dict[str, str] = {}  # by address
        self.pending = False  # there may be a frame to read
        self._loop, self._path = loop, ticket_path
        self._context = zmq.Context()
        self._by_address: dict[str, _Sockets] = {}
        self._serial = count()
        self._socket: zmq.Socket[bytes] | None = None
        self.ticket = self._read_ticket()

    @property
    def up(self) -> bool:
        return self._socket is not None

    @property
    def has_frame(self) -> bool:
        self.pending = bool(self._socket and self._socket.get(_STATE) & _READABLE)  # type: ignore[operator]
        return self.pending

    def connect(self) -> None:
        self._disconnect()
        try:
            self.ticket = self._read_ticket()  # a new master may have had to take another port
        except (OSError, ValueError):
            pass
        for address in self.ticket["addresses"]:
            socket = self._context.socket(zmq.DEALER)
            socket.curve_serverkey = self.ticket["master"].encode()
            socket.curve_publickey, socket.curve_secretkey = map(str.encode, self.ticket["keys"])
            socket.linger = socket.sndhwm = socket.rcvhwm = 0  # the protocol bounds the queues
            socket.ipv6 = address.startswith("[")
            socket.reconnect_ivl_max = 2000
            endpoint = f"inproc://monitor-{next(self._serial)}"
            with _signals_blocked():
                monitor = socket.get_monitor_socket(_EVENTS, endpoint)
            self._by_address[address] = _Sockets(socket, monitor)
            self.errors.setdefault(address, "no answer")
            self._loop.watch(monitor.fileno(), partial(self._observe, address))
            monitor.get(_STATE)  # arms its descriptor
            socket.connect(f"tcp://{address}")

    def send(self, frame: Frame) -> None:
        if self._socket is not None:
            try:
                self._socket.send(pack_frame(frame), _NOBLOCK)
            except zmq.Again:
                pass  # the connection is going down, and the next session makes up for it
            self.pending = True  # a send can swallow the edge that announces a frame

    def frames(self) -> Iterator[Frame]:
        while self.has_frame and self._socket:
            yield unpack_from_master(self._socket.recv())

    def _read_ticket(self) -> Any:
        with open(self._path) as file:
            return json.load(file)

    def _note_input(self) -> None:
        self.pending = True

    def _observe(self, address: str) -> None:
        sockets = self._by_address[address]
        while self._by_address.get(address) is sockets and sockets.monitor.poll(0):
            (event,) = struct.unpack_from("=H", sockets.monitor.recv_multipart()[0])
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._disconnect(keep=address)
                self._socket, self.fresh = sockets.socket, True
                self.errors.clear()
                self._loop.watch(sockets.socket.fileno(), self._note_input)
            elif event == zmq.EVENT_DISCONNECTED and self._socket is sockets.socket:
                self.connect()
            elif event in _ERRORS and not (
                event == zmq.EVENT_CONNECT_RETRIED and self.errors[address] != "no answer"
            ):
                self.errors[address] = _ERRORS[event]

    def _disconnect(self, keep: str = "") -> None:
        self._socket, self.fresh = None, False
        for address in self._by_address.keys() - {keep}:
            sockets = self._by_address.pop(address)
            sockets.socket.disable_monitor()
            for socket in sockets.socket, sockets.monitor:
                self._loop.unwatch(socket.fileno())
                socket.close(linger=0)
