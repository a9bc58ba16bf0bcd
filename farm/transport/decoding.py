"""Checks what a worker sends, which is not trusted."""

from typing import Any

import msgspec

from ..protocol import FROM_WORKER, VERSION, Frame, Hello, Report, unpack

_SANE = 1 << 50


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
