"""What this process may use of its machine, and its scratch directories there.

Cores, memory and GPUs are those of its batch allocation, or else of the whole host.
"""

import os
import re
import resource
import stat
import sys
from contextlib import suppress
from glob import glob
from math import ceil

_LONGEST_SUBPATH = 256  # bytes below the top of a tree; PATH_MAX may be as little as 1,024


def usable_cores() -> int:
    allotted = _machine_ad("Cpus") or _number("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = re.match(r"(\d+) (\d+)", _read("/sys/fs/cgroup/cpu.max"))
    return allotted or min(cores or 1, ceil(int(quota[1]) / int(quota[2])) if quota else 1 << 30)


def usable_memory() -> int:
    megabytes = (
        _machine_ad("Memory")
        or _number("SLURM_MEM_PER_NODE")
        or _number("SLURM_MEM_PER_CPU") * usable_cores()
    )
    whole = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = _read("/sys/fs/cgroup/memory.max").strip()
    return megabytes << 20 or min(whole, int(limit) if limit.isdigit() else whole)


def usable_gpus() -> list[str]:
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    if "_CONDOR_MACHINE_AD" in os.environ and not _machine_ad("GPUs"):
        return []  # HTCondor then names a device that does not exist
    if named is None and "SLURM_JOB_ID" not in os.environ:
        return [str(index) for index, _ in enumerate(glob("/dev/nvidia[0-9]*"))]
    return [name for name in (named or "").split(",") if name not in ("", "-1", "NoDevFiles")]


def scratch_path(name: str) -> str:
    parent = os.environ.get("TMPDIR", "")
    return os.path.abspath(f"{parent if os.path.isdir(parent) else '/tmp'}/farm-{name}")


def remove_tree(path: str) -> None:
    """Remove all that can be removed of a tree, whatever its depth and modes, and raise nothing.

    A directory whose path grows long is first moved up to the top, so no path is ever too long.
    Links are not followed, and files keep their modes, since they may be hard links to others.
    """
    top = os.fsencode(path)
    with suppress(OSError):
        if not stat.S_ISDIR(os.lstat(top).st_mode):
            os.unlink(top)
            return
    to_empty, emptied = [top], []
    while to_empty:
        folder = to_empty.pop()
        with suppress(OSError):
            os.chmod(folder, 0o700)
        if len(folder) > len(top) + _LONGEST_SUBPATH:
            with suppress(OSError):
                moved = os.path.join(top, os.urandom(8).hex().encode())
                os.rename(folder, moved)
                folder = moved
        to_empty += _unlink_files(folder)
        emptied.append(folder)
    for folder in reversed(emptied):
        with suppress(OSError):
            os.rmdir(folder)


def _unlink_files(folder: bytes) -> list[bytes]:
    """Remove all but the subdirectories of a directory, and return their paths."""
    try:
        entries = list(os.scandir(folder))
    except OSError:
        return []
    folders = []
    for entry in entries:
        with suppress(OSError):
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.path)
            else:
                os.unlink(entry.path)
    return folders


def raise_descriptor_limit(wanted: int) -> int:
    """Raise the soft limit on open files toward `wanted`, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        soft = wanted if hard < 0 else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft if soft >= 0 else wanted


def _machine_ad(name: str) -> int:
    found = re.search(rf"^{name} = (\d+)", _read(os.environ.get("_CONDOR_MACHINE_AD", "")), re.M)
    return int(found[1]) if found else 0


def _number(*names: str) -> int:
    return next((int(value) for n in names if (value := os.environ.get(n, "")).isdigit()), 0)


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def is_pythons_own(path: str) -> bool:
    """Whether an entry of `sys.path` lies in this Python or its virtual environment."""
    return f"{path}/".startswith((f"{sys.prefix}/", f"{sys.base_prefix}/"))
