"""Short names for content."""

from hashlib import blake2b, sha256

DIGEST_BYTES = 20


def digest_of(data: bytes) -> bytes:
    """By which a file is staged and cached."""
    return sha256(data).digest()[:DIGEST_BYTES]


def fingerprint(data: bytes) -> int:
    """By which the store tells that something is the same."""
    return int.from_bytes(blake2b(data, digest_size=8).digest(), "little", signed=True)


def task_fingerprint(content: int, files: bytes) -> int:
    """What must be the same for a result to be reused: the task's fields and its files."""
    return fingerprint(b"%d" % content + files) if files else content
