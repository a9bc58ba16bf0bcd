"""HTCondor submit files: a task for each job, or one array where the jobs differ only by number."""

import math
import os
import re
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import nullcontext

import msgspec

from ..task import InputError, Line, PilotOptions, Task
from .job import ATTEMPT, INDEX, Job
from .macros import Macros, Refusal, definitions, inside
from .queue import Queue
from .text import Text, statements

WORKER_DISK_KILOBYTES = 1 << 20  # What a pilot needs beside its jobs.

_QUEUE = re.compile(r"(?i)queue(?:\s+(?![\s=])|$)")
_OPEN_LIST = re.compile(r"(?i)\s(in|from|matching)\b[^($]*\([^)]*$")
_DEFINITION = re.compile(r"([+-]?[\w.]+)\s*(?:=|@=\s*(\w+))")
_CONTROL = re.compile(r"(?i)(if|elif|else|endif|include|use|error|warning)\b")
# Functions and nested names need the number itself.
_COMPUTED = re.compile(r"\$(?!ENV\()[\w$]+\(|\$\([^)]*\$")
_MISREAD = re.compile(rf"(?<!\$)\{{(index|attempt|id)\}}|\$({INDEX}|{ATTEMPT})")

# A file may define these names itself, so they stand for others that it will not.
_BUILT_IN = definitions(
    dict.fromkeys(("Cluster", "ClusterId"), "$(farm_cluster)")
    | dict.fromkeys(("Process", "ProcId"), "$(farm_process)")
    | dict.fromkeys(("Row", "ItemIndex"), "$(farm_row)")
    | {"Step": "$(farm_step)", "JobId": "$(farm_cluster).$(farm_process)"}
    | {"YEAR": time.strftime("%Y"), "MONTH": time.strftime("%m"), "DAY": time.strftime("%d")}
    | {"SUBMIT_TIME": str(int(time.time()))}
)


def read(text: Text) -> Iterator[Line]:
    submission = Submission()
    yield from submission.lines(Description(text.path, statements(text)), text.path)
    yield from submission.pilot_options()


class Description:
    """A submit description, cut at its `queue` statements, past which the library cannot read."""

    def __init__(self, path: str, lines: Iterable[tuple[int, str]]) -> None:
        self.path = path
        self.parts: list[tuple[str, int, str]] = []  # What comes before, the line, the statement.
        self.includes = False
        self._defined: list[tuple[int, str]] = []
        before: list[str] = []
        number, lines = 1, iter(lines)
        for number, line in lines:
            if queue := _QUEUE.match(line):
                if _OPEN_LIST.search(line):
                    line += self._until(")", lines, number)
                self.parts.append(("".join(before), number, line[queue.end() :]))
                before = []
                continue
            if definition := _DEFINITION.match(line):
                self._defined.append((number, definition[1].lower().replace("+", "my.")))
                if definition[2]:
                    line += self._until(f"@{definition[2]}", lines, number)
            elif control := _CONTROL.match(line):
                self.includes |= control[1].lower() == "include"
            else:
                raise InputError(
                    f"{path}:{number}: this is no submit statement. Write NAME = VALUE, or queue."
                )
            before.append(line + "\n")
        if not self.parts:
            raise InputError(f"{path}:{number}: there is no queue statement. End with one.")

    def _until(self, end: str, lines: Iterator[tuple[int, str]], start: int) -> str:
        block = [""]
        for _, line in lines:
            if line.startswith(end):
                return "\n".join([*block, end])
            block.append(line)
        raise InputError(f"{self.path}:{start}: this never ends. Close it with a line of {end}")

    def origin(self, key: str, queue_line: int) -> str:
        """Where `key` was last defined before a queue statement, or else that statement."""
        name = key.replace("_", "")
        found = (n for n, k in self._defined if n < queue_line and k.replace("_", "") == name)
        return f"{self.path}:{max(found, default=queue_line)}"


class Submission:
    """All that one file submits. Its clusters have numbers of their own, and share the pilots."""

    def __init__(self) -> None:
        self._clusters: set[int] = set()
        self._first: Line | None = None
        self._pilot: dict[str, str] = {}
        self._disk = 0  # The most that a job asks for each of its cores, in kilobytes.
        self._getenv: set[str] = set()

    def lines(
        self,
        description: Description,
        name: str,
        directory: str = "",
        prepend: str = "",
        append: str = "",
    ) -> Iterator[Line]:
        """`name` makes the cluster's number. Definitions are put around the description's own."""
        earlier = f"{_BUILT_IN}SUBMIT_FILE = {description.path}\n{prepend}"
        executable: str | None = None
        cluster = process = 0
        for before, number, statement in description.parts:
            try:
                with inside(directory) if description.includes else nullcontext():
                    macros = Macros(earlier + before + append)
                if len(description.parts) > 1:
                    earlier = definitions(macros.written)
                if not cluster or executable != macros.raw.get("executable"):
                    executable = macros.raw.get("executable")
                    cluster, process = self._new_cluster(name), 0
                macros.set("farm_cluster", str(cluster))
                queue = Queue(macros, statement, directory, f"{description.path}:{number}")
                for job in _jobs(macros, queue, directory, process):
                    process += job.task.count or 1
                    line = Line(description.path, number, job.task)
                    self._share_pilots(job, line)
                    yield line
            except Refusal as refusal:
                where = description.origin(refusal.key, number)
                raise InputError(f"{where}: {refusal.message}") from None

    def pilot_options(self) -> Iterator[Line]:
        options = dict(self._pilot)
        if self._disk:
            options["request_disk"] = f"{self._disk} * RequestCpus + {WORKER_DISK_KILOBYTES}"
        if self._getenv:
            options["getenv"] = "true" if "true" in self._getenv else ",".join(sorted(self._getenv))
        if self._first and options:
            yield self._first._replace(item=PilotOptions(options))

    def _new_cluster(self, name: str) -> int:
        """From the name alone, so that it outlasts a resume and edits elsewhere."""
        number = zlib.crc32(os.fsencode(os.path.normpath(name))) % 900_000_000 + 100_000_000
        while number in self._clusters:
            number += 1
        self._clusters.add(number)
        return number

    def _share_pilots(self, job: Job, line: Line) -> None:
        pilot = job.pilot
        # More disk or more variables do no job any harm.
        self._disk = max(self._disk, math.ceil(int(pilot.pop("request_disk", 0)) / job.task.cpus))
        if "getenv" in pilot:
            self._getenv.add(pilot.pop("getenv"))
        if not self._first:
            self._first, self._pilot = line, pilot
        elif pilot != self._pilot:
            key = min(key for key, _ in pilot.items() ^ self._pilot.items())
            raise Refusal(
                key.lower(),
                f"{key} is {pilot.get(key, 'not set')} here, but {self._pilot.get(key, 'not set')} "
                f"for the first job of {self._first.origin}. Jobs that need different pilots are "
                "not supported: make them agree, or run them apart.",
            )


def _jobs(macros: Macros, queue: Queue, directory: str, process: int) -> Iterator[Job]:
    macros.set("farm_row", "0")
    is_plain = not (process or queue.names) and queue.count > 1
    if is_plain and (array := _array(macros, directory, queue.count)):
        yield array
        return
    for row, values in queue.items():
        macros.set("farm_row", str(row))
        for name, value in zip(queue.names, values, strict=True):
            macros.set(name, value)
        for step in range(queue.count):
            macros.set("farm_process", str(process))
            macros.set("farm_step", str(step))
            job = Job(macros, directory)
            if ATTEMPT in f"{job.task.cmd}{job.task.stdout}{job.task.stderr}":
                _use_placeholders(job)
            yield job
            process += 1


def _array(macros: Macros, directory: str, count: int) -> Job | None:
    """All the jobs as one, if their number only ever stands in text."""
    if any(map(_COMPUTED.search, macros.raw.values())):
        return None
    macros.set("farm_process", INDEX)
    macros.set("farm_step", INDEX)
    try:
        job = Job(macros, directory)
        _use_placeholders(job)
    except Refusal:
        return None
    job.task.count = count
    return None if INDEX in str((job.pilot, list(job.task.env or ()))) else job


def _use_placeholders(job: Job) -> None:
    text = msgspec.json.encode(job.task).decode()
    if found := _MISREAD.search(text):
        raise Refusal(
            "arguments", f"{found[0]} cannot be kept as text beside $(RETRY). Use $FARM_ATTEMPT."
        )
    text = text.replace(INDEX, "{index}").replace(ATTEMPT, "{attempt}")
    job.task = msgspec.json.decode(text, type=Task)
    job.task.literal = False
