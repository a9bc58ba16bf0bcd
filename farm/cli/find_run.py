"""Which run directory a command means."""

import os
import time
from glob import glob
from zlib import crc32

from ..store.directory import RunDirectory
from ..task import InputError


def source_of(files: list[str]) -> str:
    """What a run is named after; nothing for a pipe."""
    named = files and all(os.path.isfile(path) and not path.startswith("/dev/") for path in files)
    return "\n".join(map(os.path.relpath, files)) if named else ""


def directory_for(source: str) -> str:
    if not source:
        return f"run-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.farm"
    name = "+".join(map(os.path.basename, source.split("\n")))
    try:
        with open(f"{name}.farm/source", "rb") as file:
            taken = file.read() != os.fsencode(source)  # by a file of that name elsewhere
    except OSError:
        taken = False
    return f"{name}-{crc32(os.fsencode(source)):08x}.farm" if taken else f"{name}.farm"


def find_run(given: str | None) -> RunDirectory:
    if given is None:
        states = [path for path in glob("*/state.db") if os.path.exists(f"{path[:-8]}keys")]
        if not states:
            raise InputError(
                "there is no run in this directory. Name one, or start one with `farm run`"
            )
        return RunDirectory(
            os.path.dirname(max(states, key=lambda p: os.path.getmtime(f"{p[:-8]}keys")))
        )
    for path in given, directory_for(os.path.relpath(given)), f"{given}.farm":
        if (run := RunDirectory(path)).exists:
            return run
    raise InputError(f"{given} is neither a run directory nor a file that has been run from here")
