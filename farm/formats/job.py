"""One HTCondor job as a task: what each submit command means, and HTCondor's rules of transfer.

A name that is in none of the tables here is the user's own macro, or a command that cannot change
what a job computes (`log`, `notification`, `stream_output`, `periodic_release`).
"""

import math
import os
import re
from functools import cache, lru_cache

from ..task import Task
from . import quoting
from .macros import Macros, Refusal, evaluate

# Stand-ins for what differs between the members of an array, and between attempts.
INDEX, ATTEMPT = "@farm-index@", "@farm-attempt@"

# HTCondor takes most commands with and without underscores, so they are compared without.
_SYNONYMS = {
    "executable": "cmd",
    "arguments": "args",
    "environment": "env",
    "input": "stdin",
    "output": "stdout",
    "error": "stderr",
    "initialdir": "iwd",
    "priority": "prio",
    "max_retries": "jobmaxretries",
}
_FOR_PILOTS = re.compile(
    r"my\..*|requirements|rank|accountinggroup(user)?|concurrencylimits(expr)?|niceuser"
    r"|request_(?!(cpus|memory|gpus|disk)$).*|requiregpus|gpus(min|max)imum.*|cudaversion"
    r"|(container|docker)image|docker(networktype|pullpolicy)|containertargetdir|transfercontainer"
    r"|(use)?x509userproxy|usescitokens|scitokensfile|useoauthservices|.*oauth(permissions|resource)"
    r"|coresize|stacksize|encryptexecutedirectory"
)
_PILOT_FILES = {"container_image", "x509userproxy", "scitokens_file"}
_LABELS = ("my.jobbatchname", "my.jobdescription")
_REFUSED = re.compile(
    r"shell|arguments2|environment2|retryuntil|successexitcode|retryrequest.*|checkpoint(exitcode"
    r"|destination)|transfercheckpointfiles|output(destination|directory)|publicinputfiles"
    r"|transferplugins|remoteinitialdir|deferraltime|cron(minute|hour|dayof(month|week)|month)"
    r"|maxmaterialize|nextjobstartdelay|gridresource|machinecount|jarfiles|containerservicenames"
    r"|my\.((pre|post)(cmd|args|arguments|env|environment)|cmd|args|arguments|env|environment|iwd"
    r"|in|out|err|transfer(input|output|outputremaps)|onexit(hold|remove)|periodic(hold|remove)"
    r"|successcheckpointexitcode|commoninputfiles)|transfercommoninputfiles"
)
# Refused unless they say what is so anyway.
_DEFAULTS = dict.fromkeys(("hold", "noopjob", "skipifdataflow", "manifest"), False)
_DEFAULTS |= dict.fromkeys(("onexithold", "periodichold", "periodicremove"), False)
_DEFAULTS |= dict.fromkeys(
    ("onexitremove", "transferinput", "transferoutput", "transfererror"), True
)
_TRUTHS = dict.fromkeys(("true", "t", "yes", "1"), True)
_TRUTHS |= dict.fromkeys(("false", "f", "no", "0"), False)
_BY_ATTEMPT = "arguments", "output", "error"
_SIZE = re.compile(r"(?i)(\d+\.?\d*|\.\d+) *(?:([kmgt])i?b?)?")
_URL = re.compile(r"[\w+.-]+://")


@cache
def _spellings(command: str) -> list[str]:
    return [command.replace("_", ""), *_SYNONYMS.get(command, "").split()]


@lru_cache(64)
def _sort(keys: tuple[str, ...]) -> tuple[dict[str, str], list[str], list[str]]:
    """Each key by its plain spelling; the keys to check; and those for the pilots."""
    plain = {key.replace("_", ""): key for key in keys}
    checked = [key for name, key in plain.items() if name in _DEFAULTS or _REFUSED.fullmatch(name)]
    for_pilots = [
        key
        for name, key in plain.items()
        if (_FOR_PILOTS.fullmatch(name) or _FOR_PILOTS.fullmatch(key)) and key not in _LABELS
    ]
    return plain, checked, for_pilots


class Job:
    """`task` and the `pilot` commands that it needs. `directory` is where it is submitted from."""

    def __init__(self, macros: Macros, directory: str) -> None:
        self._macros, self._directory = macros, directory
        self._keys, checked, for_pilots = _sort(tuple(macros.raw))
        for key in checked:
            value, default = macros.expand(key), _DEFAULTS.get(key.replace("_", ""))
            if value and (default is None or _TRUTHS.get(value.lower()) != default):
                raise Refusal(key, f"{macros.spelling(key)} is not supported. Remove it.")
        self.pilot = self._pilot(for_pilots)
        self._home = self._path("initialdir", directory) or directory
        megabytes = self._size("request_memory", "m")
        limits = map(self._integer, ("allowed_execute_duration", "allowed_job_duration"))
        self.task = Task(
            stdin=self._stream("input"),
            stdout=self._stream("output"),
            stderr=self._stream("error"),
            env=quoting.environment(self._get("environment")) or None,
            priority=self._integer("priority", least=-(2**31), most=2**31),
            retries=self._integer("max_retries") or None,
            timeout=min(filter(None, limits), default=None),
            cpus=self._integer("request_cpus") or 1,
            memory=f"{megabytes}M" if megabytes else None,
            gpus=self._integer("request_gpus"),
            literal=True,
        )
        if not (executable := self._get("executable")):
            raise Refusal("", "there is no executable. Add executable = PROGRAM above this line.")
        in_place = self._get("should_transfer_files").lower() in ("no", "false")
        program = self._share_files(executable) if in_place else self._transfer_files(executable)
        self.task.cmd = [program, *quoting.arguments(self._get("arguments"))]

    def _pilot(self, keys: list[str]) -> dict[str, str]:
        pilot = {}
        for key in keys:
            if value := self._steady(key, self._macros.expand(key)):
                pilot[self._macros.spelling(key) if key.startswith("my.") else key] = value
        for key in pilot.keys() & _PILOT_FILES:
            if os.path.exists(path := os.path.join(self._directory, pilot[key])):
                pilot[key] = os.path.abspath(path)
        universe = self._get("universe").lower()
        if universe in ("docker", "container"):
            pilot["universe"] = universe
        elif universe not in ("", "vanilla"):
            raise Refusal(
                "universe", f"universe = {universe} is not supported. Use vanilla or container."
            )
        if kilobytes := self._size("request_disk", "k"):
            pilot["request_disk"] = str(kilobytes)
        if _TRUTHS.get((names := self._get("getenv")).lower(), names):
            pilot["getenv"] = "true" if names.lower() in _TRUTHS else names
        return pilot

    def _share_files(self, executable: str) -> str:
        for key in ("transfer_input_files", "transfer_output_files", "transfer_output_remaps"):
            if quoting.files(self._get(key)):
                raise Refusal(key, f"{key} needs should_transfer_files = YES.")
        self.task.cwd = self._home or None
        path = os.path.join(self._directory, executable)
        return os.path.abspath(path) if self._home else os.path.join(".", path)

    def _transfer_files(self, executable: str) -> str:
        task = self.task
        keep_paths = self._flag("preserve_relative_paths", False)
        inputs = task.inputs = {}
        here = "."
        for path in self._files("transfer_input_files"):
            name = _arrival(path, keep_paths)
            if not name:  # The contents of a directory: each needs its own spelling of ".".
                name, here = here, here + "/."
            inputs[name] = os.path.join(self._home, path)
        if task.stdin:
            inputs.setdefault(os.path.basename(task.stdin), task.stdin)
        self._bring_back(keep_paths)
        in_image = executable.startswith("/") and any("_image" in key for key in self.pilot)
        if self._flag("transfer_executable", not in_image):
            source = self._path("executable", self._directory)
            executable = os.path.basename(executable)
            inputs[executable] = source
        return f"./{executable}" if executable in inputs else executable

    def _bring_back(self, keep_paths: bool) -> None:
        task, key = self.task, "transfer_output_remaps"
        remaps = quoting.remaps(self._get(key))
        for name, to in remaps.items():
            if _URL.match(to) or not os.path.basename(to):
                raise Refusal(key, f'"{to}" is not supported in {key}. Give the path of a file.')
            remaps[name] = os.path.join(self._home, to)
        task.stdout = remaps.get(out := self._get("output"), task.stdout)
        task.stderr = remaps.get(err := self._get("error"), task.stderr)
        remaps = {name: to for name, to in remaps.items() if name not in (out, err)}
        if not self._get("transfer_output_files"):
            home = os.path.join(self._home or ".", "")
            task.outputs = {"*": home, ".*": home}
            task.outputs |= {name: to for name, to in remaps.items() if "/" not in name}
            return
        outputs = task.outputs = {}
        names = {path: _arrival(path, keep_paths) for path in self._files("transfer_output_files")}
        listed = set(names.values())
        for path, name in names.items():
            if any(not name or other.startswith(f"{name}/") for other in remaps.keys() - listed):
                raise Refusal(key, f"remapping part of {path} is not supported. List its files.")
            if name:
                outputs[os.path.normpath(path)] = remaps.get(name) or os.path.join(self._home, name)
            else:
                outputs[path] = self._home.rstrip("/") or "."
        if outputs and all(name == to for name, to in outputs.items()):
            task.outputs = list(outputs)  # which jobs may share, as they do a directory

    def _get(self, command: str) -> str:
        for name in _spellings(command):
            if name in self._keys and (value := self._macros.resolve(self._keys[name])):
                return value if command in _BY_ATTEMPT else self._steady(command, value)
        return ""

    def _steady(self, key: str, value: str) -> str:
        if ATTEMPT in value:
            raise Refusal(
                key,
                f"$(RETRY) is supported in arguments, output and error, but not in {key}. The job "
                "can also read $FARM_ATTEMPT.",
            )
        return value

    def _path(self, key: str, directory: str) -> str:
        path = self._get(key)
        return path and os.path.join(directory, _local(key, path))

    def _stream(self, key: str) -> str | None:
        path = self._path(key, self._home)
        return None if path in ("", os.devnull) else path

    def _files(self, key: str) -> list[str]:
        return [_local(key, path) for path in quoting.files(self._get(key))]

    def _flag(self, key: str, default: bool) -> bool:
        value = self._get(key)
        if value and value.lower() not in _TRUTHS:
            raise Refusal(key, f'{key} cannot be "{value}". Write true or false.')
        return _TRUTHS.get(value.lower(), default)

    def _integer(self, key: str, least: int = 0, most: int = 1_000_000) -> int:
        value = self._get(key)
        number = int(value) if value.isdecimal() else evaluate(value) if value else 0
        if type(number) is not int or not least <= number <= most:
            raise Refusal(key, f'{key} cannot be "{value}". Write a whole number up to {most:,}.')
        return number

    def _size(self, key: str, unit: str) -> int:
        """In `unit`s, which a bare number counts too."""
        if not (value := self._get(key)):
            return 0
        if not (found := _SIZE.fullmatch(value) or _SIZE.fullmatch(str(evaluate(value)))):
            raise Refusal(key, f'{key} cannot be "{value}". Write a size, such as 2 GB.')
        power = "kmgt".index((found[2] or unit).lower()) - "kmgt".index(unit)
        return math.ceil(float(found[1]) * 1024.0**power)


def _local(key: str, path: str) -> str:
    if _URL.match(path):
        raise Refusal(
            key, f"the URL {path} is not supported in {key}. Use a file, or give --setup-input."
        )
    return path


def _arrival(path: str, keep_paths: bool) -> str:
    """The name that a transferred path has on arrival; none for the contents of a directory."""
    if keep_paths and not path.startswith(("/", "../")):
        return os.path.normpath(path)
    return os.path.basename(path)
