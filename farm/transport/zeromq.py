"""The master's encrypted socket."""

import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import zmq
from zmq.utils import z85

from ..protocol import MAX_FRAME_BYTES, Frame, pack_frame
from ..task import InputError
from .addresses import bind_somewhere, has_ipv6, own_addresses, parse_listen
from .decoding import decode
from .keys import Keys

_NOBLOCK, _STATE, _READABLE = int(zmq.NOBLOCK), int(zmq.EVENTS), int(zmq.POLLIN)
_MORE = int(zmq.SNDMORE) | _NOBLOCK


class ZeroMQ:
    """A `Transport`. It notes its port and addresses in `keys`."""

    def __init__(self, keys: Keys, listen: str, advertise: str | None) -> None:
        self._users = {keys.worker[0]: "worker", keys.admin[0]: "admin"}  # by public key
        self.host, self.ports = parse_listen(listen)
        if advertise and not advertise.rpartition(":")[2].isdigit():
            raise InputError(f'--advertise takes HOST:PORT, not "{advertise}"')
        self.admits: Callable[[], bool] = lambda: True  # whether another worker has a descriptor
        self._context = zmq.Context()
        self._zap = self._context.socket(zmq.REP)
        self._router = router = self._context.socket(zmq.ROUTER)
        try:
            self._zap.bind("inproc://zeromq.zap.01")
            router.curve_server, router.curve_secretkey = True, keys.master[1].encode()
            router.maxmsgsize, router.backlog = MAX_FRAME_BYTES, 4096
            router.sndhwm = 0  # what is sent to a peer is bounded by what it asks for
            router.tcp_keepalive = 1  # frees the descriptors of workers that vanished
            router.ipv6 = self.host.startswith("[") or (self.host == "*" and has_ipv6())
            self.port = keys.port = bind_somewhere(self._bind, keys.port, self.ports)
        except BaseException:
            self.close()
            raise
        hosts = own_addresses(bool(router.ipv6)) if self.host == "*" else [self.host]
        keys.addresses = [f"{host}:{self.port}" for host in hosts]
        self.addresses = [advertise] if advertise else keys.addresses  # for workers
        self.is_loopback = not advertise and self.host.startswith(("127.", "[::1]"))
        self.descriptors = self._router.fileno(), self._zap.fileno()

    @property
    def pending(self) -> bool:
        return bool(self._router.get(_STATE) & _READABLE)  # type: ignore[operator]

    def receive(self, most: int) -> Iterator[tuple[Hashable, Frame | bytes | None]]:
        self._authenticate()
        router = self._router
        for _ in range(most):
            if not self.pending:
                return
            address, body = router.recv(), router.recv(copy=False)
            is_admin = body.get("User-Id") == "admin"
            while body.more:
                body = router.recv(copy=False)
            yield address, body.bytes if is_admin else decode(body.bytes)

    def send(self, address: Any, message: Frame | bytes) -> None:
        data = message if isinstance(message, bytes) else pack_frame(message)
        self._router.send(address, _MORE)
        self._router.send(data, _NOBLOCK)

    def close(self) -> None:
        self._zap.close(linger=0)
        self._router.close(linger=500)
        self._context.term()

    def _authenticate(self) -> None:
        """CURVE alone takes any client key; this is what checks it."""
        while self._zap.get(_STATE) & _READABLE:  # type: ignore[operator]
            version, request, *_, key = self._zap.recv_multipart()
            user = self._users.get(z85.encode(key).decode(), "")
            status = b"400" if not user else b"200" if user == "admin" or self.admits() else b"300"
            self._zap.send_multipart([version, request, status, b"", user.encode(), b""])

    def _bind(self, port: int) -> int:
        try:
            self._router.bind(f"tcp://{self.host}:{port or '*'}")
        except zmq.ZMQError as error:
            raise OSError(error.errno, os.strerror(error.errno or 0)) from None
        return int(self._router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
