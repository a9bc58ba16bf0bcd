"""A run's keys, which all of its masters share, and the ticket that lets a worker join."""

import json
import os
from collections.abc import Sequence

import msgspec

from ..protocol import VERSION
from ..store.directory import RunDirectory, write_private


class Keys(msgspec.Struct):
    """The file `keys`. Each pair is a public key and a secret one."""

    run: str  # a name for it
    token: str  # for fetching the runtime
    master: tuple[str, str]
    worker: tuple[str, str]
    admin: tuple[str, str]
    # Of the latest master.
    pid: int = 0
    protocol: int = 1  # its version
    port: int | None = None
    runtime_port: int | None = None
    addresses: Sequence[str] = ()  # loopback last


def read_keys(run: RunDirectory) -> Keys:
    with open(run.keys, "rb") as file:
        return msgspec.json.decode(file.read(), type=Keys)


def keys_for(run: RunDirectory) -> Keys:
    """Its keys, which are new if it has none."""
    if os.path.exists(run.keys):
        return read_keys(run)
    import zmq

    master, worker, admin = (
        (public.decode(), secret.decode())
        for public, secret in (zmq.curve_keypair() for _ in range(3))
    )
    return Keys(os.urandom(6).hex(), os.urandom(16).hex(), master, worker, admin)


def write_keys(run: RunDirectory, keys: Keys) -> None:
    """From now on, commands ask this process."""
    keys.pid, keys.protocol = os.getpid(), VERSION
    write_private(run.keys, msgspec.json.encode(keys).decode())


def write_ticket(
    run: RunDirectory, keys: Keys, addresses: Sequence[str], timeout: float, has_setup: bool
) -> str:
    ticket = {"addresses": addresses, "master": keys.master[0], "keys": keys.worker}
    write_private(run.ticket, text := json.dumps(ticket | {"timeout": timeout, "setup": has_setup}))
    return text
