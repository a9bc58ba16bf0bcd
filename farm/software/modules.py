"""The user's own modules: what workers need of them, and noticing when they change."""

import io
import os
import pickle
import sys
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from glob import escape, glob
from operator import is_
from types import ModuleType
from typing import Any

from ..host import is_pythons_own

MOST_MODULE_BYTES = 64 << 20


class OwnModules:
    """`path_change` and `archive` go with every function, if they are not empty. A slot starts a
    new process when they differ."""

    def __init__(self, local: bool, path: list[str]) -> None:
        self._local, self._path = local, path  # as the master began, and so as workers know it
        self._own = _own_path(path)
        self._imported = 0
        self._namespaces: list[dict[str, Any]] = []
        self._specs: list[Any] = []  # `importlib.reload` replaces these
        self.path_change = self.archive = b""

    def refresh(self) -> bool:
        """Whether either has changed."""
        specs = [namespace.get("__spec__") for namespace in self._namespaces]
        own, before = self._own, (self.path_change, self.archive)
        if sys.path != self._path:
            self._path, self._own = list(sys.path), _own_path(sys.path)
        if own != self._own or not all(map(is_, specs, self._specs)):
            self.path_change = pickle.dumps((self._own, os.urandom(8)))
        elif len(sys.modules) == self._imported:
            return False
        self._imported = len(sys.modules)
        self._namespaces = list(_own_namespaces())
        self._specs = [namespace.get("__spec__") for namespace in self._namespaces]
        self.archive = b"" if self._local else _zip_modules()
        return (self.path_change, self.archive) != before


def _is_own(path: str) -> bool:
    return "-packages" not in path and not is_pythons_own(path)


def _own_path(path: list[str]) -> list[str]:
    return list(filter(_is_own, map(os.path.abspath, path)))


def _own_namespaces() -> Iterator[dict[str, Any]]:
    own = tuple(os.path.join(path, "") for path in _own_path(sys.path))
    for name, module in sys.modules.copy().items():
        # Not `getattr`, which would load a lazy module.
        namespace = (
            object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
        )
        file = str(namespace.get("__file__"))
        if file.startswith(own) and _is_own(file) and name.partition(".")[0] != "farm":
            yield namespace


def _zip_modules() -> bytes:
    buffer, size = io.BytesIO(), 0
    with zipfile.ZipFile(buffer, "w") as archive:
        files = dict(_module_files())
        folders = {name[: at + 1] for name in files for at, c in enumerate(name) if c == "/"}
        for folder in sorted(folders):  # a package without __init__.py is found only by these
            archive.writestr(zipfile.ZipInfo(folder), b"")
        for name, path in sorted(files.items()):
            with suppress(OSError), open(path, "rb") as file:
                if (size := size + os.path.getsize(path)) < MOST_MODULE_BYTES:
                    archive.writestr(zipfile.ZipInfo(name), file.read())
    return buffer.getvalue()


def _module_files() -> Iterator[tuple[str, str]]:
    """The modules and packages beside the script, and those imported from the user's own paths."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    beside = os.path.dirname(os.path.abspath(script)) if script else os.getcwd()
    for top in reversed(_own_path(sys.path)):
        for path in glob(f"{escape(top)}/*"):
            name = os.path.basename(path).removesuffix(".py")
            used = name in sys.modules and name != "farm"
            near = top in (beside, os.getcwd()) and name.isidentifier() and name != "farm"
            if path.endswith(".py") and (used or near):
                yield f"{name}.py", path
            elif used or (near and os.path.exists(f"{path}/__init__.py")):
                inside = glob(f"{escape(path)}/**/*.py", recursive=True)
                yield from ((os.path.relpath(file, top), file) for file in inside)
