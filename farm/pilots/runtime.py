"""The archive that makes a bare node a worker: this Python, the worker, and its libraries."""

import hashlib
import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from glob import escape, glob

_LIBRARIES = "zmq", "msgpack", "psutil", "cloudpickle"
_LEFT_OUT = re.compile(
    r"__pycache__|(site|dist)-packages|tests?|idlelib|turtledemo|ensurepip|lib2to3|pydoc_data"
    r"|tkinter|config-\d.*|_(test|tkinter|ctypes_test|xx).*|.*\.(a|pyi|pyx|pxd)"
)
_GLIBC = re.compile(r"(lib(c|m|dl|rt|util|pthread|resolv|stdc\+\+|gcc_s)\.so|ld-)")
_LAUNCHER = """#!/bin/sh
top=${0%/*}
export LD_LIBRARY_PATH="$top/shared${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
exec "$top/bin/python" -s "$@"
"""


def build() -> str:
    """The archive's path. It is made once for each installation, and kept in the user's cache."""
    files = dict(_files())
    marks = [
        (name, (found := os.stat(path)).st_size, found.st_mtime) for name, path in files.items()
    ]
    key = hashlib.sha256(repr((sys.base_prefix, _LAUNCHER, marks)).encode()).hexdigest()[:16]
    cache = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "farm")
    if not os.path.exists(archive := f"{cache}/runtime-{key}.tar.gz"):
        os.makedirs(cache, 0o700, exist_ok=True)
        _write(draft := f"{archive}.{os.urandom(4).hex()}", files | dict(_shared_libraries(files)))
        os.replace(draft, archive)
    return archive


def _write(path: str, files: dict[str, str]) -> None:
    import io
    import tarfile

    with tarfile.open(path, "w:gz", compresslevel=4, dereference=True) as tar:
        for name, source in files.items():
            tar.add(source, f"runtime/{name}")
        launcher = tarfile.TarInfo("runtime/python")
        launcher.size, launcher.mode = len(_LAUNCHER), 0o755
        tar.addfile(launcher, io.BytesIO(_LAUNCHER.encode()))


def _files() -> Iterator[tuple[str, str]]:
    yield "bin/python", os.path.realpath(sys.executable)
    standard = sysconfig.get_path("stdlib")
    place = f"{sys.platlibdir}/{os.path.basename(standard)}"
    yield from _tree(standard, place)
    for name in "__init__.py", "protocol.py", "host.py":
        yield f"worker/farm/{name}", os.path.join(_home("farm"), name)
    yield from _tree(_home("farm.workers"), "worker/farm/workers")
    for name in _LIBRARIES:
        yield from _tree(_home(name), f"libraries/{name}")
    for folder in glob(escape(os.path.dirname(_home("zmq"))) + "/pyzmq.libs"):
        yield from _tree(folder, "libraries/pyzmq.libs")


def _home(package: str) -> str:
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    return os.path.dirname(spec.origin)


def _tree(top: str, place: str) -> Iterator[tuple[str, str]]:
    for name in sorted(os.listdir(top)):
        if not _LEFT_OUT.fullmatch(name):
            if os.path.isdir(path := os.path.join(top, name)):
                yield from _tree(path, f"{place}/{name}")
            elif os.path.exists(path):
                yield f"{place}/{name}", path


def _shared_libraries(files: dict[str, str]) -> Iterator[tuple[str, str]]:
    """What they link to, short of the C library, which must be the node's own."""
    linked = [path for name, path in files.items() if name == "bin/python" or name.endswith(".so")]
    said = subprocess.run(["ldd", *linked], capture_output=True, text=True).stdout
    have = set(map(os.path.realpath, files.values()))
    for name, path in re.findall(r"^\s+(\S+) => (/.*) \(0x", said, re.M):
        if not _GLIBC.match(os.path.basename(name)) and os.path.realpath(path) not in have:
            yield f"shared/{os.path.basename(name)}", path
