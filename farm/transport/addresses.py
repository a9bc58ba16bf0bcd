"""Where a master listens, and by which addresses it can be reached."""

import socket
from collections.abc import Callable, Sequence

import psutil

from ..task import InputError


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


def has_ipv6() -> bool:
    return any(
        a.family == socket.AF_INET6 for found in psutil.net_if_addrs().values() for a in found
    )


def own_addresses(ipv6: bool) -> list[str]:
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
