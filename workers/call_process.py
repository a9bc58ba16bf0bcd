"""A warm Python process that runs calls, one after another, apart from the worker's loop.

It is run as a script, perhaps by a Python that has nothing installed, so it needs only the
standard library and cloudpickle. Its descriptors are:

3  a socket: a request comes in, and one byte goes out when its calls are done
4  permits: each call of a request but the first must read one, so the worker can take back
   exactly those that have not started by reading the rest
5  the spool: a record is appended as each call ends, so that a crash costs that call alone
6, 7  the read ends of its stdout and stderr. Those are pipes, since `> /dev/stderr` would truncate
   a file. Whoever holds the spool's lock empties them into files: the worker during a call, and
   this process at its end
"""

import ctypes
import fcntl
import importlib
import importlib.util
import marshal
import os
import pickle
import select
import sys
import time
import types
from collections.abc import Callable
from functools import lru_cache
from typing import Any, BinaryIO

SOCKET, PERMITS, SPOOL = 3, 4, 5
READ_ENDS, STREAMS = (6, 7), ("out", "err")
RETURNED, RAISED, REFUSED = range(3)  # what became of a call; REFUSED may be the worker's fault
STATE = "initializer", "path"  # names of the blobs that a process is set up by
_IMMUTABLE = (int, float, str, bytes, bool, type(None), types.FunctionType, type)


def frame(value: Any) -> bytes:
    data = marshal.dumps(value, 4)
    return len(data).to_bytes(8, "little") + data


def drain(read_end: int, file: BinaryIO) -> bool:
    """Move all that a pipe holds to a file. False if nothing can write to it any more."""
    try:
        return bool(file.write(os.read(read_end, 1 << 20)))
    except BlockingIOError:
        return True


class CallServer:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.overlay: dict[str, Any] | None = None  # the globals that the initializer left
        self.spills = 0
        # Only the last, since unpickling another may change the classes that they share.
        self.function = lru_cache(1)(self._load_function)
        self.files = [open(f"{settings['files']}.{ending}", "a+b") for ending in STREAMS]
        self.flush_c_streams = ctypes.CDLL(None).fflush
        self.printed = select.poll()
        for read_end in READ_ENDS:
            self.printed.register(read_end, select.POLLIN)
        shared = sys.modules["_farm_shared"] = types.ModuleType("_farm_shared")
        shared.__getattr__ = lru_cache(32)(self._load_shared)  # type: ignore[method-assign]
        sys.path[:0] = ["", *settings["path"]]

    def serve(self, function: str | bytes, cwd: str, calls: list[Any]) -> None:
        clock, cpu_clock, end = time.monotonic, time.process_time, os.SEEK_END
        out_file, err_file = (file.fileno() for file in self.files)
        run = self._run_named if isinstance(function, str) else self._run_pickled
        for number, call in enumerate(calls):
            try:
                if number and not os.read(PERMITS, 1):
                    return
            except BlockingIOError:
                return
            state, reason, value = REFUSED, None, b""
            began, cpu = clock(), cpu_clock()
            try:
                os.chdir(cwd)
                target = self.function(function)
                began, cpu, state = clock(), cpu_clock(), RAISED
                value, state = run(target, call), RETURNED
            except BaseException as error:
                reason, value = self._describe(error, isinstance(function, bytes))
            seconds, cpu = clock() - began, cpu_clock() - cpu
            if os.getpid() != self.settings["pid"]:
                os._exit(0)  # the call forked, and this is its child
            for stream in sys.stdout, sys.stderr:
                try:
                    stream.flush()
                except (AttributeError, ValueError, OSError):
                    pass
            self.flush_c_streams(None)
            fcntl.flock(SPOOL, fcntl.LOCK_EX)
            if self.printed.poll(0):
                for read_end, file in zip(READ_ENDS, self.files, strict=True):
                    drain(read_end, file)
                    file.flush()
            out = self._take(out_file) if os.lseek(out_file, 0, end) else b""
            err = self._take(err_file) if os.lseek(err_file, 0, end) else b""
            fcntl.flock(SPOOL, fcntl.LOCK_UN)
            kept = value if len(value) <= self.settings["inline"] else self._spill(value)
            os.write(SPOOL, frame((state, reason, kept, began, seconds, cpu, out, err)))

    def _run_pickled(self, function: Callable[..., Any], call: bytes | str) -> bytes:
        args, kwargs = pickle.loads(call) if isinstance(call, bytes) else self._load(call)
        value = function(*args, **kwargs) if kwargs else function(*args)
        try:
            return _dumps(value)
        except Exception as error:
            raise pickle.PicklingError(f"the result cannot be pickled: {error}") from error

    def _run_named(self, function: Callable[..., Any], call: Any) -> bytes:
        variables, arguments = call
        for name, value in variables.items():
            if os.environb.get(name) != value:
                os.environb[name] = value
        if b"TMPDIR" in variables and "tempfile" in sys.modules:
            sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]
        decode, encode = _json()
        args, kwargs = decode(arguments)[0]
        return encode(function(*args, **kwargs)).encode()

    def _load_function(self, name: str | bytes) -> Any:
        if isinstance(name, str):
            module, _, attributes = name.partition(":")
            found: Any = importlib.import_module(module)
            for attribute in attributes.split("."):
                found = getattr(found, attribute)
            return found
        if (wanted := tuple(self.settings["python"])) != sys.version_info[:2]:
            raise RuntimeError(
                "this worker has Python {}.{}, and the function was pickled by Python {}.{}. "
                "Use the same version on both sides".format(*sys.version_info[:2], *wanted)
            )
        _import_cloudpickle()
        if self.overlay is None:
            self.overlay = self._initialize()
        function, probe = self._load(name.hex())
        if probe:
            probe.__globals__.update(self.overlay)
        return function

    def _initialize(self) -> dict[str, Any]:
        """Functions that travel by value get globals of their own, so pass on the initializer's."""
        state = self.settings["state"]
        if "path" in state and self.settings["sees_submit_directory"]:
            sys.path[1:1] = self._load(state["path"])[0]
        if "initializer" not in state:
            return {}
        initializer, probe = self._load(state["initializer"])
        namespace = probe.__globals__ if probe else {}
        before = {name: (value, _contents(value)) for name, value in namespace.items()}
        initializer()
        return {
            name: value
            for name, value in namespace.items()
            if name not in before
            or before[name][0] is not value
            or before[name][1] != _contents(value)
        }

    def _load_shared(self, name: str) -> Any:
        if not name.startswith("blob"):
            raise AttributeError(name)
        return self._load(name.removeprefix("blob"))

    def _load(self, digest: str) -> Any:
        with open(f"{self.settings['cache']}/{digest}", "rb") as file:
            return pickle.load(file)

    def _describe(self, error: BaseException, pickled: bool) -> tuple[str, bytes]:
        import traceback

        if isinstance(error, ModuleNotFoundError):
            error.msg += (
                f" on worker {os.uname().nodename}. Supply it with setup= (--setup), and name "
                "the Python that has it with worker_python= (--worker-python)"
            )
            error.args = (error.msg,)
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        reason = traceback.format_exception_only(type(error), error)[-1].strip()[:1000]
        reason = reason.encode(errors="backslashreplace").decode()  # a frame takes no surrogate
        if not pickled:
            with open(2, "wb", closefd=False) as stderr:
                stderr.write(text.encode(errors="backslashreplace"))
            return reason, b""
        forms = []
        for form in error, (type(error), error.args, vars(error)):  # if its __init__ differs
            try:
                forms.append(_dumps(form))
            except Exception as refusal:
                text += f"\nThe exception cannot be pickled: {refusal}"
                break
        return reason, pickle.dumps((text, forms), 4)

    def _take(self, descriptor: int) -> bytes | str:
        size = os.lseek(descriptor, 0, os.SEEK_END)
        content: bytes | str
        if size <= self.settings["inline"]:
            content = os.pread(descriptor, size, 0)
        else:
            with open(content := self._spill(b""), "ab") as file:
                while data := os.pread(descriptor, 1 << 20, file.tell()):
                    file.write(data)
        os.ftruncate(descriptor, 0)
        return content

    def _spill(self, data: bytes) -> str:
        self.spills += 1
        with open(path := f"{self.settings['files']}.{self.spills}", "wb") as file:
            file.write(data)
        return path


def _dumps(value: Any) -> bytes:
    try:
        return pickle.dumps(value, 5)
    except Exception:
        return sys.modules["cloudpickle"].dumps(value)  # type: ignore[no-any-return]


def _contents(value: Any) -> object:
    """Return a fingerprint that differs after a change in place."""
    try:
        return isinstance(value, _IMMUTABLE) or hash(_dumps(value))
    except Exception:
        return object()


@lru_cache
def _json() -> tuple[Callable[[str], Any], Callable[[Any], str]]:
    import json

    return json.JSONDecoder().raw_decode, json.JSONEncoder(default=_plain).encode


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        return value.tolist()
    raise TypeError(f"a call's value must fit JSON, and {type(value).__name__} does not")


def _import_cloudpickle() -> None:
    """The worker's own, since pickles name its private functions."""
    if "cloudpickle" not in sys.modules:
        spec = importlib.util.spec_from_file_location("cloudpickle", sys.argv[1])
        assert spec and spec.loader
        module = sys.modules["cloudpickle"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def main() -> None:
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    for descriptor in SOCKET, PERMITS, SPOOL, *READ_ENDS:
        os.set_inheritable(descriptor, False)
    with open(SOCKET, "rb") as socket:
        server = None
        while size := int.from_bytes(socket.read(8), "little"):
            request = marshal.loads(socket.read(size))
            if server is None:
                server = CallServer(request | {"pid": os.getpid()})
            else:
                server.serve(*request)
                os.write(SOCKET, b".")


if __name__ == "__main__":
    main()
