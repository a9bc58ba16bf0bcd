"""The master's socket: keys, ports, addresses, and checking what comes from outside."""

import json
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import psutil
import zmq
from zmq.utils import z85

from ..protocol import FROM_WORKER, MAX_FRAME_BYTES, VERSION, Frame, Hello, Report, unpack
from ..store.directory import RunDirectory, read_json, write_private
from ..task import InputError

_NOBLOCK, _STATE, _READABLE = int(zmq.NOBLOCK), int(zmq.EVENTS), int(zmq.POLLIN)
_MORE = int(zmq.SNDMORE) | _NOBLOCK
_SANE = 1 << 50


class Gateway:
    def __init__(self, run: RunDirectory, listen: str, advertise: str | None) -> None:
        self._run = run
        self.host, self.ports = parse_listen(listen)
        if advertise and not advertise.rpartition(":")[2].isdigit():
            raise InputError(f'--advertise takes HOST:PORT, not "{advertise}"')
        self.keys: dict[str, Any] = read_json(run.keys) if os.path.exists(run.keys) else _new_keys()
        self.admits: Callable[[], bool] = lambda: True  # whether another worker has a descriptor
        self._context = zmq.Context()
        self._zap = self._context.socket(zmq.REP)
        self._router = router = self._context.socket(zmq.ROUTER)
        try:
            self._zap.bind("inproc://zeromq.zap.01")
            router.curve_server, router.curve_secretkey = True, self.keys["master"][1].encode()
            router.maxmsgsize, router.backlog = MAX_FRAME_BYTES, 4096
            router.sndhwm = 0  # what is sent to a peer is bounded by what it asks for
            router.tcp_keepalive = 1  # frees the descriptors of workers that vanished
            router.ipv6 = self.host.startswith("[") or (self.host == "*" and _has_ipv6())
            self.port = self.keys["port"] = bind_somewhere(
                self._bind, self.keys.get("port"), self.ports
            )
        except BaseException:
            self.close()
            raise
        self.hosts = _own_addresses(bool(router.ipv6)) if self.host == "*" else [self.host]
        self.keys["addresses"] = [f"{host}:{self.port}" for host in self.hosts]
        self.addresses = [advertise] if advertise else self.keys["addresses"]
        self.descriptors = self._router.fileno(), self._zap.fileno()

    def publish(self, timeout: float, setup: bool) -> str:
        """Write the keys and the ticket, and return the ticket."""
        keys: dict[str, Any] = self.keys | {"pid": os.getpid()}
        write_private(self._run.keys, json.dumps(keys))
        ticket = {"addresses": self.addresses, "master": keys["master"][0], "keys": keys["worker"]}
        write_private(
            self._run.ticket, text := json.dumps(ticket | {"timeout": timeout, "setup": setup})
        )
        return text

    @property
    def pending(self) -> bool:
        return bool(self._router.get(_STATE) & _READABLE)  # type: ignore[operator]

    def authenticate(self) -> None:
        """CURVE alone takes any client key; this is what checks it."""
        while self._zap.get(_STATE) & _READABLE:  # type: ignore[operator]
            version, request, *_, key = self._zap.recv_multipart()
            public = z85.encode(key).decode()
            user = next((user for user in ("worker", "admin") if self.keys[user][0] == public), "")
            status = b"400" if not user else b"200" if user == "admin" or self.admits() else b"300"
            self._zap.send_multipart([version, request, status, b"", user.encode(), b""])

    def receive(self, most: int) -> Iterator[tuple[bytes, bool, bytes]]:
        """The peer, whether it holds the admin key, and what it sent."""
        router = self._router
        for _ in range(most):
            if not self.pending:
                return
            peer, body = router.recv(), router.recv(copy=False)
            admin = body.get("User-Id") == "admin"
            while body.more:
                body = router.recv(copy=False)
            yield peer, admin, body.bytes

    def send(self, peer: Any, data: bytes) -> None:
        """What cannot be delivered is dropped, and the session's numbering shows it."""
        self._router.send(peer, _MORE)
        self._router.send(data, _NOBLOCK, copy=len(data) < 65536)

    def close(self) -> None:
        self._zap.close(linger=0)
        self._router.close(linger=500)
        self._context.term()

    def _bind(self, port: int) -> int:
        try:
            self._router.bind(f"tcp://{self.host}:{port or '*'}")
        except zmq.ZMQError as error:
            raise OSError(error.errno, os.strerror(error.errno or 0)) from None
        return int(self._router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


def decode(data: bytes) -> Frame | None:
    """A worker's frame, or None for anything else."""
    try:
        session, number, messages = unpack(data)
        checked = [msgspec.convert(fields, FROM_WORKER[code]) for code, fields in messages]
        if (
            type(session) is type(number) is int
            and 0 < session < _SANE
            and all(map(_is_sane, checked))
        ):
            return Frame(session, number, checked)
    except Exception:  # msgpack alone has half a dozen ways to object
        pass
    return None


def _is_sane(message: Any) -> bool:
    if isinstance(message, Hello):
        words = message.name + message.host + message.pilot
        return (
            message.version == VERSION
            and words.isprintable()
            and len(words) < 1000
            and all(0 <= n < _SANE for n in (*message.room, abs(message.seconds_left or 0)))
            and message.room.cpus <= 1 << 20
        )
    return not isinstance(message, Report) or all(
        0 <= o.seconds + abs(o.exit_code or 0) + abs(o.max_rss_bytes or 0) < _SANE
        and o.seconds >= 0
        for o in message.outcomes
    )


def parse_listen(text: str) -> tuple[str, range | None]:
    host, colon, ports = text.rpartition(":")
    if not colon or text.endswith("]"):
        host, ports = text, ""
    low, _, high = ports.partition("-")
    if ports and not (
        low.isdigit() and (high or low).isdigit() and int(low) <= int(high or low) < 65536
    ):
        raise InputError(f'--listen takes HOST, HOST:PORT or HOST:LOW-HIGH, not "{text}"')
    if host in ("", "*", "0.0.0.0", "[::]"):
        host = "*"
    elif not host.startswith("[") and not host.replace(".", "").isdigit():
        try:
            host = socket.gethostbyname(host)
        except OSError as error:
            raise InputError(f'--listen: "{host}" is no address here: {error.strerror}') from None
    return host, range(int(low), int(high or low) + 1) if ports and int(low) else None


def bind_somewhere(
    bind: Callable[[int], int], earlier: int | None, ports: Sequence[int] | None
) -> int:
    """The earlier port comes first, because pilots that outlived a master are trying it."""
    choices = [earlier] if earlier and (ports is None or earlier in ports) else []
    trouble = ""
    for port in (*choices, *(ports or [0])):
        try:
            return bind(port)
        except OSError as error:
            trouble = error.strerror or ""
    where = f" on port {ports[0]}" + (f"-{ports[-1]}" if len(ports) > 1 else "") if ports else ""
    raise InputError(f"cannot listen{where}: {trouble}. Choose another --listen")


def _new_keys() -> dict[str, Any]:
    pairs = {
        user: [key.decode() for key in zmq.curve_keypair()]
        for user in ("master", "worker", "admin")
    }
    return {"run": os.urandom(6).hex(), "token": os.urandom(16).hex(), **pairs}


def _has_ipv6() -> bool:
    return any(
        a.family == socket.AF_INET6 for found in psutil.net_if_addrs().values() for a in found
    )


def _own_addresses(ipv6: bool) -> list[str]:
    """From the interfaces alone, so no outside host is asked. Loopback comes last."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = [
        a for name, addresses in psutil.net_if_addrs().items() if name in up for a in addresses
    ]
    hosts = [a.address for a in found if a.family == socket.AF_INET and a.address[:4] != "127."]
    for address in (a.address for a in found if ipv6 and a.family == socket.AF_INET6):
        if address != "::1" and not address.startswith("fe80"):
            hosts.append(f"[{address}]")
    return [*dict.fromkeys(hosts), "127.0.0.1"]
