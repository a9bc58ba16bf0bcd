"""What a path in a task means."""

import os


def is_glob(name: str) -> bool:
    return "*" in name or "?" in name or ("[" in name and "]" in name)


def escapes(name: str) -> bool:
    return name.startswith("/") or ".." in name.split("/")


def sandbox_name(path: str, directory: str | None = None) -> str:
    """Below the submit directory a path keeps its place; any other keeps only its base name."""
    if not escapes(path):
        return os.path.normpath(path)
    directory = directory or os.getcwd()
    whole = os.path.normpath(os.path.join(directory, path))
    name = os.path.relpath(whole, directory)
    return os.path.basename(whole) if escapes(name) else name
