"""A task farm that bundles short tasks. Names load on first use, so that workers stay light."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.master import Master
    from .pilots.backend import Backend, Pilot, PilotRequest
    from .pilots.backends.htcondor import HTCondor
    from .pilots.backends.local import Local
    from .pilots.backends.slurm import Slurm
    from .task import InputError, Result, RunError, Task

__version__ = "0.1.0"
__all__ = [
    "Backend",
    "HTCondor",
    "InputError",
    "Local",
    "Master",
    "Pilot",
    "PilotRequest",
    "Result",
    "RunError",
    "Slurm",
    "Task",
]

_HOMES = {
    ".pilots.backend": ("Backend", "Pilot", "PilotRequest"),
    ".pilots.backends.htcondor": ("HTCondor",),
    ".pilots.backends.local": ("Local",),
    ".pilots.backends.slurm": ("Slurm",),
    ".api.master": ("Master",),
    ".task": ("InputError", "Result", "RunError", "Task"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module, __name__), name)
    raise AttributeError(f"module 'farm' has no attribute {name!r}")
