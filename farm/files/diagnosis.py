"""Recognises common causes of failure, and tells which failures are alike."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from ..protocol import PROGRAM, Cause, Entry, Failure, Outcome
from .digests import fingerprint

_NOT_FOUND = re.compile(
    r"no such file|not found|cannot open|can't open|could not open|No module", re.I
)
_PARTICULAR = re.compile(r"0x[0-9a-f]+|[-+]?\d[\d.,]*(e[-+]?\d+)?|\b[0-9a-f]{8,}\b")


def diagnose(outcome: Outcome, stderr: bytes, files: Sequence[Entry], directory: str) -> str:
    """Something to add to the reason for a failure, or nothing."""
    for entry in files if outcome.exit_code in (126, 127) else ():
        with suppress(OSError), open(os.path.join(directory, entry.name), "rb") as file:
            if entry.kind == PROGRAM and re.match(rb"#![^\n]*\r\n", file.read(512)):
                return (
                    f". The shebang line of {entry.name} ends in a carriage return: the file has "
                    "Windows (CRLF) line endings. Convert it, as with dos2unix"
                )
    staged = {entry.name for entry in files}
    for line in reversed(stderr.decode(errors="replace").splitlines()) if outcome.sandboxed else ():
        words = re.findall(r"[\w.+@/-]+", line)[:50] if _NOT_FOUND.search(line) else []
        modules = [f"{name}.py" for name in re.findall(r"No module named '(\w+)", line)]
        for word in reversed([*words, *modules]):
            name = os.path.normpath(re.sub(r"^/.*/sandbox\d+(/_)*/", "", word))
            known = name in staged or name.startswith(("/", "..")) or name == "."
            if not known and os.path.exists(os.path.join(directory, name)):
                return f'. "{name}" is in the submit directory, not its sandbox: add it to "inputs"'
    return ""


def cause_of(failure: Failure, advice: str, stderr: bytes) -> int:
    """The same for failures that differ only in their numbers, an exit status aside."""
    status = failure.text if failure.cause is Cause.EXIT else ""
    last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return cause_of_text(failure.text + advice + last_line, exact=status)


def cause_of_text(text: str, exact: str = "") -> int:
    return fingerprint((exact + _PARTICULAR.sub("#", text)).encode(errors="replace"))
