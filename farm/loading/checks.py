"""What makes one task wrong, whatever the others are."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec

from ..files.paths import escapes, is_glob, sandbox_name
from ..task import MAX_LINE_BYTES, InputError, Task, parse_bytes, parse_seconds

_CALL = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
_DESCRIPTOR = re.compile(r"/dev/(std|fd/|tty)|/proc/")
seconds_of, bytes_of = lru_cache(256)(parse_seconds), lru_cache(256)(parse_bytes)
encode = msgspec.json.Encoder().encode


def typed(task: Any) -> Task:
    """A task made in Python, held to the types of one that was read from a file."""
    if not isinstance(task, Task):
        raise InputError(f"expected a Task, not {type(task).__name__}. Write Task(...) around it")
    try:
        return msgspec.convert(msgspec.to_builtins(task, enc_hook=_plain), Task)
    except (msgspec.ValidationError, TypeError) as error:
        hint = ". Write str(...) around a number" if "Expected `str`" in str(error) else ""
        raise InputError(f"{task!r:.200}: {error}{hint}") from None


def with_defaults(task: Task, defaults: Task) -> Task:
    """The task with the command line's `--retries` and its kin filled in."""
    changes: dict[str, Any] = {
        name: value
        for name in ("retries", "timeout", "stdout", "sandbox")
        if getattr(task, name) is None and (value := getattr(defaults, name)) is not None
    }
    if defaults.env:
        changes["env"] = defaults.env | (task.env or {})
    if defaults.inputs and isinstance(task.inputs, dict):
        changes["inputs"] = {sandbox_name(path): path for path in defaults.inputs} | task.inputs
    elif defaults.inputs:
        changes["inputs"] = list(dict.fromkeys([*defaults.inputs, *(task.inputs or ())]))
    return msgspec.structs.replace(task, **changes)


def check(task: Task) -> bytes:
    """Returns the task as it is stored."""
    try:
        spec = encode(task)
    except UnicodeEncodeError as error:
        raise InputError(f"{error.object!r} is not valid text") from None
    if len(spec) > MAX_LINE_BYTES:
        raise InputError(f"a task may have {MAX_LINE_BYTES >> 20} MB. Pass large data as an input")
    if task.call is None:
        if not task.cmd or not (task.cmd.strip() if isinstance(task.cmd, str) else task.cmd[0]):
            raise InputError('there is nothing to run. Give a "cmd" or a "call"')
        if task.args is not None or task.kwargs is not None:
            raise InputError('"args" and "kwargs" go with "call". Put arguments in the "cmd" list')
    elif task.cmd is not None:
        raise InputError('it has both "cmd" and "call". Keep one')
    elif not _CALL.fullmatch(task.call) or task.call.partition(":")[0].endswith(".py"):
        raise InputError(
            f'"call" must be "module:function", such as "model:score", not "{task.call}"'
        )
    elif task.stdin:
        raise InputError('a "call" has no "stdin". Pass the file in "args" and "inputs"')
    if b"\\u0000" in spec:
        fields = msgspec.to_builtins(msgspec.structs.replace(task, args=None, kwargs=None))
        if "\0" in "".join(_strings(fields)):
            raise InputError("a command, its paths and its variables cannot hold a NUL character")
    for name in task.env or ():
        if "=" in name:
            raise InputError(
                f'"{name}" is not a variable\'s name. Write "env": {{"NAME": "value"}}'
            )
    if b'"/dev/' in spec or b'"/proc/' in spec:
        mapped = task.outputs.values() if isinstance(task.outputs, dict) else ()
        for path in filter(_DESCRIPTOR.match, (task.stdout or "", task.stderr or "", *mapped)):
            raise InputError(
                f'"{path}" is not a file. Leave it out, and use --print or `farm output`'
            )
    if task.is_sandboxed:
        _check_sandbox(task)
    return spec


def _check_sandbox(task: Task) -> None:
    if task.cwd and escapes(task.cwd):
        raise InputError(f'"cwd" is inside the sandbox, so "{task.cwd}" cannot be it')
    for name in task.inputs if isinstance(task.inputs, dict) else ():
        if escapes(name):
            raise InputError(
                f'"{name}" is outside the sandbox. Write "inputs": {{"NAME": "SOURCE"}}'
            )
    for name in task.outputs or ():
        if escapes(name) or os.path.normpath(name) == ".":
            example = f'{{"{os.path.basename(name).strip(".") or "out"}": "{name}"}}'
            raise InputError(f'output "{name}" is not inside the sandbox. Map it, as in {example}')
        if isinstance(task.outputs, dict) and is_glob(name) and task.outputs[name][-1] != "/":
            raise InputError(
                f'the glob "{name}" may match many files, so its destination must be a directory. '
                f'Write "{task.outputs[name]}/"'
            )


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        return value.tolist()
    raise TypeError(f"a task cannot hold a {type(value).__name__}")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)
