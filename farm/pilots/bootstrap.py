"""The pilot's script, and the small server from which it fetches the runtime if it must.

A bare node has no ZeroMQ yet, so this is plain TCP. It carries nothing of the user's: the archive
holds only Python and the worker, and the script checks it against a digest that it brought along.
"""

import hashlib
import hmac
import os
import re
import shlex
import socket
import socketserver
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from ..protocol import VERSION
from ..threads import start_thread
from . import runtime
from .backend import Backend


class Bootstrap:
    def __init__(self, backend: Backend, ticket: str, token: str, logs: str) -> None:
        self._backend, self._ticket = backend, ticket
        self.token, self.logs = token, logs
        self.servers: Sequence[str] = ()
        self._server: _Server | None = None

    @cached_property
    def archive(self) -> str:
        return runtime.build()

    def script(self, slots: int) -> str:
        backend, checksum = self._backend, ""
        if self.servers:
            with open(self.archive, "rb") as file:
                checksum = hashlib.sha256(file.read()).hexdigest()
        settings = {
            "ticket": self._ticket,
            "group": backend.name,
            "python": sys.executable,
            "worker_python": backend.worker_python,
            "setup": backend.setup,
            "version": VERSION,
            "slots": slots,
            "walltime": backend.walltime or "",
            "servers": " ".join(re.sub(r"[][]", "", server) for server in self.servers),
            "token": self.token,
            "checksum": checksum,
            "logs": self.logs,
        }
        head = "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in settings.items())
        with open(os.path.join(os.path.dirname(__file__), "pilot.sh")) as file:
            # In braces, so that a shell which reads it from stdin has read all before it starts.
            return f"#!/bin/sh\n{{\n{head}{file.read()}}}\n"

    def listen(self, host: str, failed: Callable[[BaseException], object], port: int) -> int:
        self._server = server = _Server(host, port, self)
        self._thread = start_thread("runtime", server.serve_forever, failed)
        return int(server.server_address[1])

    def close(self) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._thread.join()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def __init__(self, host: str, port: int, bootstrap: Bootstrap) -> None:
        self.bootstrap = bootstrap
        if host.startswith("[") or (host == "*" and socket.has_dualstack_ipv6()):
            self.address_family = socket.AF_INET6
        super().__init__((host.strip("[]*"), port), _Handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        pass  # a pilot that went away


class _Handler(socketserver.StreamRequestHandler):
    timeout = 60
    server: _Server

    def handle(self) -> None:
        bootstrap = self.server.bootstrap
        token, wish, pilot = self.rfile.readline(300).decode().split()
        if not hmac.compare_digest(token, bootstrap.token) or not re.fullmatch(r"\w[\w.-]*", pilot):
            return
        words = b""
        while len(words) < 8192 and (byte := self.rfile.read(1)).strip(b"\0"):
            words += byte
        if wish == "runtime":
            with open(bootstrap.archive, "rb") as file:
                self.connection.sendfile(file)
        else:
            with suppress(OSError), open(f"{bootstrap.logs}/{pilot}.err", "wb") as log:
                log.write(words)
