"""What makes a line the same line, and its fields the same fields."""

import msgspec

from ..files.digests import fingerprint
from ..task import Task

_encode_sorted = msgspec.json.Encoder(order="deterministic").encode


def content_of(task: Task, spec: bytes) -> int:
    """Changes with every field that could change its result. `spec` is the task, encoded."""
    ignored = task.priority or task.timeout or task.memory or task.gpus or task.cpus != 1
    has_map = b'":{' in spec  # whose order is of no account
    if ignored or task.retries is not None or task.count is not None or has_map:
        count = None if task.count is None else 1
        spec = _encode_sorted(
            msgspec.structs.replace(
                task,
                priority=0,
                retries=None,
                timeout=None,
                cpus=1,
                memory=None,
                gpus=0,
                count=count,
            )
        )
    return fingerprint(spec)


def key_of(task: Task, content: int) -> int:
    """A later start knows a line again by its id, or else by its content."""
    return content if task.id is None else fingerprint(str(task.id).encode())
