"""Command lists: one bash line a task, with disBatch's directives and the peers' variables.

The variables count positions in the file, and a task's environment is part of its identity. So a
line gets only those that it or its scripts mention, and other lines can move without running again.
"""

import os
import re
from collections.abc import Iterator
from functools import lru_cache

from ..task import MAX_COUNT, InputError, Line, Task
from .text import Text, is_remark

_VARIABLE = re.compile(r"\b(?:(?:LAUNCHER|DISBATCH)_[A-Z_]+|PARALLEL_(?:SEQ|JOBSLOT))\b")
_PREFIX = re.compile("LAUNCHER_|DISBATCH_|PARALLEL_")  # Far quicker to rule out.
_PROGRAM = re.compile(r"[\w.-]*/[\w./-]+")
_SCRIPT = re.compile(r"(?<![\w./-])[\w./-]+\.(?:sh|py)\b")
_SCRIPT_BYTES = 1 << 16
_REPEAT = re.compile(
    r"(?i)\s*(\d{1,9})(?:\s+start\s+(\d{1,18}))?(?:\s+step\s+(\d{1,18}))?(?: (.*))?"
)

# Known only once the task starts, so bash sets them.
_AT_START = {
    "LAUNCHER_TSK_ID": "$FARM_SLOT",
    "PARALLEL_JOBSLOT": "$((FARM_SLOT + 1))",
    "DISBATCH_CORES_PER_TASK": "$FARM_CPUS",
}


def read(text: Text) -> Iterator[Line]:
    total, has_barriers = 0, False
    for _, line in text:
        if not is_remark(line):
            total += 1
        elif line.upper().startswith("#DISBATCH BARRIER"):
            has_barriers = True
    reader = _Reader(os.path.basename(text.path), total, has_barriers)
    for number, line in text:
        try:
            if not is_remark(line):
                yield Line(text.path, number, reader.task(line, number))
            elif line.startswith("#DISBATCH "):
                for task in reader.directive(line.removeprefix("#DISBATCH "), number):
                    yield Line(text.path, number, task)
        except InputError as error:
            raise text.error(number, str(error)) from None


class _Reader:
    """What earlier lines mean for later ones. The tasks between two barriers are a stage."""

    def __init__(self, name: str, total: int, has_barriers: bool) -> None:
        self.name, self.total = name, total
        self.prefix = self.suffix = ""
        self.tasks = self.barriers = self.tasks_before_stage = 0
        self.stage = "part-1" if has_barriers else None
        self.after: list[str | int] | None = None
        self.after_any: list[str | int] | None = None
        self.script_variables = lru_cache(1024)(_script_variables)

    def directive(self, line: str, number: int) -> Iterator[Task]:
        word, _, rest = line.partition(" ")
        match word.upper():
            case "PREFIX":
                self.prefix = rest
            case "SUFFIX":
                self.suffix = rest
            case "BARRIER":
                self.barrier(check=rest.upper().split()[:1] == ["CHECK"])
            case "REPEAT":
                found = _REPEAT.fullmatch(rest)
                if not found or int(found[1]) > MAX_COUNT:
                    raise InputError("write #DISBATCH REPEAT COUNT [start N] [step N] [COMMAND].")
                for index in range(int(found[1])):
                    repeat = int(found[2] or 0) + index * int(found[3] or 1)
                    yield self.task(found[4] or "", number, repeat)
            case "PERENGINE":
                raise InputError(
                    "#DISBATCH PERENGINE is not supported. --setup runs a command once a worker."
                )
            case _:
                raise InputError(
                    f"unknown directive #DISBATCH {word}. Use PREFIX, SUFFIX, BARRIER or REPEAT."
                )

    def barrier(self, check: bool) -> None:
        self.barriers += 1
        if self.stage and self.tasks > self.tasks_before_stage:
            # A failed check ends everything, so `after` stays in force past later barriers.
            if check:
                self.after, self.after_any = [self.stage], None
            else:
                self.after_any = [self.stage]
        self.stage, self.tasks_before_stage = f"part-{self.barriers + 1}", self.tasks

    def task(self, line: str, number: int, repeat: int = -1) -> Task:
        cmd = (self.prefix + line + self.suffix).strip()
        if not cmd:
            raise InputError("there is no command. Give one, or a #DISBATCH PREFIX.")
        if cmd[-1] == "\\" and (len(cmd) - len(cmd.rstrip("\\"))) % 2:
            raise InputError("the line ends in a backslash, but each line is a task. Join them.")
        self.tasks += 1
        task = Task(cmd, stage=self.stage, after=self.after, after_any=self.after_any, literal=True)
        names = _VARIABLE.findall(cmd) if _PREFIX.search(cmd) else []
        if program := _PROGRAM.match(cmd):
            names += self.script_variables(program[0])
        for script in _SCRIPT.findall(cmd) if ".sh" in cmd or ".py" in cmd else ():
            names += self.script_variables(script)
        if repeat >= 0:
            names.append("DISBATCH_REPEAT_INDEX")
        if names:
            self.set_variables(task, cmd, sorted(set(names)), number, repeat)
        return task

    def set_variables(
        self, task: Task, cmd: str, names: list[str], number: int, repeat: int
    ) -> None:
        padded = {
            "DISBATCH_TASKID": self.tasks + self.barriers - 1,
            "DISBATCH_STREAM_INDEX": number,
            "DISBATCH_REPEAT_INDEX": repeat,
        }
        known = padded | {
            "LAUNCHER_JID": self.tasks,
            "LAUNCHER_NJOBS": self.total,
            "PARALLEL_SEQ": self.tasks,
            "DISBATCH_NAMETASKS": self.name,
            "DISBATCH_JOBID": f"{self.name}_farm",
        }
        env = {}
        for name in names:
            if name in known:
                env[name] = str(known[name])
            elif name.removesuffix("_ZP") in padded:
                env[name] = f"{padded[name.removesuffix('_ZP')]:06d}"
            elif name in _AT_START:
                task.cmd = f"export {name}={_AT_START[name]}; {task.cmd}"
            elif name in os.environ:
                env[name] = os.environ[name]
            elif re.search(rf"(\$\{{?|\(\([^)]*\b){name}\b", cmd) and f"{name}=" not in cmd:
                raise InputError(
                    f"farm does not set ${name}. Export it before the run, or use $FARM_TASK_ID "
                    "or $FARM_SLOT."
                )
        task.env = env or None


def _script_variables(path: str) -> list[str]:
    """The variables that a script mentions, if `path` is one that can be read."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return []
    with open(path, encoding="utf-8", errors="replace") as file:
        return _VARIABLE.findall(file.read(_SCRIPT_BYTES))
