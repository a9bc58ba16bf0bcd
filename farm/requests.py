"""All that can be asked of a master: add, cancel, set, query, subscribe and stop.

`Master`, the command line and `transport/client.py` send these, and nothing else touches a run's
state. A request that fails, fails only whoever sent it. The type in brackets is its answer's.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Struct

from .core.events import Reach
from .protocol import Recipe, pack, unpack
from .store.queries import Queries
from .store.rows import Causes, History, Page, Row, Wanted
from .task import InputError, Line, RunError, Task

T = TypeVar("T")


class Request(Struct, Generic[T], array_like=True):
    pass


class RunEnded(RuntimeError):
    """There is no master any more to take a request."""


class Subscriber:
    """Waits for tasks. It is told outside the loop, once what it is told is committed."""

    def ended(self, rows: Iterable[Row]) -> None:
        """`rows` may be lazy, if none of them had an attempt."""

    def abandon(self, error: BaseException | None) -> None:
        """The run has ended, with this error if any, and nothing more will come."""

    def is_quick(self, rows: Iterable[Row]) -> bool:
        """Whether `ended` would neither read a file nor run users' code, so that the loop itself
        may call it. That spares a round trip the waking of one more thread."""
        return False


class Added(NamedTuple):
    total: int
    reused: int
    tasks: Sequence[range] = ()  # line by line, if there is a subscriber
    idle_limits: Sequence[str] = ()  # stages that it limits, and that have no task


class Add(Request[Added]):
    """All of these lines, or none and an `InputError`. They are read in the asker's thread."""

    lines: Iterable[Line]
    subscriber: Subscriber | None = None
    defaults: Task | None = None


class AddFile(Request[Added]):
    """The lines of a spool in `incoming`. They are kept when the run resumes."""

    name: str


class AddFunction(Request[Added]):
    """A line for the calls of a function. It is empty, and its tasks follow from its start."""

    name: str


class Code(NamedTuple):
    """A pickled function, and all else that its calls need staged."""

    name: str
    recipe: Recipe
    blobs: Mapping[bytes, bytes]  # by digest


class Call(Struct, gc=False):
    code: Code
    arguments: bytes | str  # pickled; or the digest of a blob of that


class AddCalls(Request[None], gc=False):
    """The next tasks of a function's line. Their arguments and values are never stored."""

    line: int  # the start of its tasks
    first: int  # past all before it; a Ctrl-C may have left a gap
    calls: Sequence[Call]
    subscriber: Subscriber


class Cancel(Request[int]):
    """Answers how many of these tasks have ended by it, or have been asked back."""

    reach: Reach
    ids: Sequence[str] = ()  # of tasks or arrays
    tasks: Sequence[Any] = ()  # ranges, each within one line
    awaited: bool = False  # all that were added with a subscriber


class Set(Request[None]):
    limits: Mapping[str, int]


class Subscribe(Request[None]):
    """To every result that an attempt gives, or that is reused, from now on."""

    subscriber: Subscriber


class Stop(Request[None]):
    when_done: bool = False


class Live(Protocol):
    """What only a live master knows."""

    def figures(self) -> dict[str, Any]: ...

    def progress(self) -> dict[str, Any]: ...

    def running(self) -> dict[int, str | None]:
        """The stage of each task that runs."""

    def reasons(self, task: int | None) -> list[dict[str, Any]]: ...

    def is_lent(self, task: int) -> bool: ...


class Query(Request[T]):
    """Changes nothing, so it can also be answered once the master has ended."""

    @property
    def is_long(self) -> bool:
        """Whether it may go through the whole run. Such a query is given no `live`."""
        return False

    def answer(self, store: Queries, live: Live | None) -> T:
        raise NotImplementedError


class Status(Query[dict[str, Any]]):
    """What `farm status --json` prints."""

    def answer(self, store: Queries, live: Live | None) -> dict[str, Any]:
        if live is None:
            return store.status({}, None)
        return store.status(Counter(live.running().values()), live.figures())


class Progress(Query[dict[str, Any]]):
    """The few figures that a progress bar needs."""

    def answer(self, store: Queries, live: Live | None) -> dict[str, Any]:
        return live.progress() if live else {}


class Waiting(Query[Sequence[Mapping[str, Any]]]):
    """Why tasks are not running; or why one is not."""

    task: int | None = None

    def answer(self, store: Queries, live: Live | None) -> Sequence[Mapping[str, Any]]:
        return live.reasons(self.task) if live else []


class IsLent(Query[bool]):
    task: int

    def answer(self, store: Queries, live: Live | None) -> bool:
        return bool(live and live.is_lent(self.task))


class Results(Query[Page]):
    """A page of rows, in file order."""

    after: Sequence[int] = ()  # as the last page gave it
    id: str | None = None
    wanted: Wanted = Wanted.ALL

    @property
    def is_long(self) -> bool:
        return self.wanted is Wanted.FAILED

    def answer(self, store: Queries, live: Live | None) -> Page:
        return store.results(self.after, self.id, self.wanted, _running(live))


class ResultsOf(Query[Sequence[Row]]):
    """For those of these tasks whose result is an attempt."""

    tasks: Sequence[int]

    def answer(self, store: Queries, live: Live | None) -> Sequence[Row]:
        return store.results_of(self.tasks)


class Attempts(Query[History]):
    id: str

    def answer(self, store: Queries, live: Live | None) -> History:
        return store.history(self.id, _running(live))


class Columns(Query[Sequence[str]]):
    def answer(self, store: Queries, live: Live | None) -> Sequence[str]:
        return store.columns()


class Failures(Query[Causes]):
    @property
    def is_long(self) -> bool:
        return True

    def answer(self, store: Queries, live: Live | None) -> Causes:
        return store.failures()


class Timeline(Query[dict[str, Any]]):
    @property
    def is_long(self) -> bool:
        return True

    def answer(self, store: Queries, live: Live | None) -> dict[str, Any]:
        return store.timeline()


def _running(live: Live | None) -> Container[int]:
    return live.running() if live else ()


_REMOTE: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(AddFile, Cancel, Set, Stop),
        *(Status, Waiting, Results, ResultsOf, Attempts, Columns, Failures, Timeline),
    )
}


def pack_request(request: Request[Any]) -> bytes:
    return pack((type(request).__name__, msgspec.structs.astuple(request)))


def unpack_request(data: bytes) -> Request[Any]:
    name, fields = unpack(data)
    request: Request[Any] = msgspec.convert(fields, _REMOTE[name])
    return request


def pack_answer(value: Any, error: BaseException | None) -> bytes:
    if error is None:
        return pack((value, None, False))
    known = isinstance(error, InputError | RunError)
    text = str(error) if known else f"the master could not answer: {error!r}"
    return pack((None, text, isinstance(error, InputError)))


def unpack_answer(data: bytes) -> Any:
    """Records come back as plain tuples."""
    value, text, is_input_error = unpack(data)
    if text is not None:
        raise InputError(text) if is_input_error else RunError(text)
    return value
