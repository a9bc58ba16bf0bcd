"""The worker's encrypted line to the master. All of the master's addresses are tried together."""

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

_TROUBLE = {
    zmq.EVENT_CONNECT_RETRIED: "connection refused, or no route",
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: "not this run's master",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "not this run's master",
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "the master refused this ticket's key",
}
_EVENTS = sum(map(int, (*_TROUBLE, zmq.EVENT_HANDSHAKE_SUCCEEDED, zmq.EVENT_DISCONNECTED)))
_NOBLOCK, _STATE, _READABLE = int(zmq.NOBLOCK), int(zmq.EVENTS), int(zmq.POLLIN)


class _Line(NamedTuple):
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
        self.trouble: dict[str, str] = {}  # by address
        self.pending = False  # there may be a frame to read
        self._loop, self._path = loop, ticket_path
        self._context = zmq.Context()
        self._lines: dict[str, _Line] = {}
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

    def dial(self) -> None:
        self._hang_up()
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
            self._lines[address] = _Line(socket, monitor)
            self.trouble.setdefault(address, "no answer")
            self._loop.watch(monitor.fileno(), partial(self._observe, address))
            monitor.get(_STATE)  # arms its descriptor
            socket.connect(f"tcp://{address}")

    def send(self, frame: Frame) -> None:
        if self._socket is not None:
            try:
                self._socket.send(pack_frame(frame), _NOBLOCK)
            except zmq.Again:
                pass  # the line is going down, and the next session makes up for it
            self.pending = True  # a send can swallow the edge that announces a frame

    def frames(self) -> Iterator[Frame]:
        while self.has_frame and self._socket:
            yield unpack_from_master(self._socket.recv())

    def _read_ticket(self) -> Any:
        with open(self._path) as file:
            return json.load(file)

    def _observe(self, address: str) -> None:
        line = self._lines[address]
        while self._lines.get(address) is line and line.monitor.poll(0):
            (event,) = struct.unpack_from("=H", line.monitor.recv_multipart()[0])
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._hang_up(keep=address)
                self._socket, self.fresh = line.socket, True
                self.trouble.clear()
                self._loop.watch(line.socket.fileno(), partial(setattr, self, "pending", True))
            elif event == zmq.EVENT_DISCONNECTED and self._socket is line.socket:
                self.dial()
            elif event in _TROUBLE and not (
                event == zmq.EVENT_CONNECT_RETRIED and self.trouble[address] != "no answer"
            ):
                self.trouble[address] = _TROUBLE[event]

    def _hang_up(self, keep: str = "") -> None:
        self._socket, self.fresh = None, False
        for address in self._lines.keys() - {keep}:
            line = self._lines.pop(address)
            line.socket.disable_monitor()
            for socket in line:
                self._loop.unwatch(socket.fileno())
                socket.close(linger=0)
