"""What a worker and the master say to each other.

A worker opens a *session* with `Hello`, which lists all that it holds. Within a session each side
numbers its frames. A repeated frame is dropped; a gap ends the session, and the next `Hello` puts
both sides right again. So no other message needs a retry of its own.

Every loan has a number that is never used twice, and an outcome or a give-back counts only if it
names the loan under which the task is now held.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import msgpack

VERSION = 2
MAX_FRAME_BYTES = 32 << 20  # of what a worker may send
CHUNK_BYTES = 1 << 20
WINDOW_BYTES = 8 << 20  # of file data in flight, each way
INLINE_BYTES = 64 << 10  # smaller output and values travel inside their message

FILE, EXECUTABLE, PROGRAM, DIRECTORY, STDIN, BLOB, MODULES = range(7)  # kinds of Entry
STDOUT, STDERR, VALUE, OUTPUT = range(4)  # parts of what an attempt brings back
ALONE = 2  # of Terms.watch; at 1, a start is reported before it happens


class Entry(NamedTuple):
    """Content to stage. A DIRECTORY's content is a packed list of entries."""

    name: str
    digest: bytes
    size: int
    kind: int
    files: int = 1


class Room(NamedTuple):
    cpus: int
    memory: int
    gpus: int

    def holds(self, need: "Room") -> bool:
        return need.cpus <= self.cpus and need.memory <= self.memory and need.gpus <= self.gpus


class Terms(NamedTuple):
    """What a worker's bookkeeping must know of a task."""

    rank: int
    need: Room
    seconds: float  # a high estimate; 0 while unknown
    timeout: float  # 0 for none
    prompt: bool  # something waits for the result
    watch: int


class Recipe(NamedTuple):
    """How to run a task, apart from what differs between the members of an array."""

    files: Sequence[Entry] = ()
    sandbox: bool | str = False  # False: only where the submit directory is not seen
    outputs: Sequence[tuple[str, bool]] | None = None  # each name, and whether it is a glob
    env: dict[str, str] | None = None
    cwd: str = ""
    stdin: str = ""
    merge: bool = False  # stderr joins stdout
    function: str | bytes = ""  # "module:function", or the digest of a pickled one
    refusal: str = ""  # why the task fails without being started


class Lot(NamedTuple):
    """Tasks of a bundle that are alike. Data is (id, index, attempt, command or arguments), or for
    a pickled function its pickled arguments."""

    terms: Terms
    recipe: Recipe
    tasks: Sequence[int]
    data: Sequence[Any]


class Piece(NamedTuple):
    """Bytes that an attempt brings back. Pieces in a row with one part and name are one file."""

    part: int
    name: str
    executable: bool
    data: bytes


class Cause(IntEnum):
    """What kind of thing made an attempt fail."""

    EXIT = 0  # its process ended with a status other than 0, or by a signal
    EXCEPTION = 1  # its function raised
    TIMEOUT = 2
    MEMORY = 3
    START = 4  # it could not be started
    OUTPUT = 5  # what it should bring back is missing, or cannot be read or placed
    WORKER = 6  # its worker could not do its own part, or left


class Failure(NamedTuple):
    cause: Cause
    text: str  # for people; nothing is decided by it
    certain: bool = False  # it would happen on any worker, so it says nothing against this one


class Outcome(NamedTuple):
    task: int
    loan: int
    failure: Failure | None = None
    exit_code: int | None = None
    started: float = 0.0  # on the master's calendar clock
    seconds: float = 0.0
    cpu_seconds: float | None = None
    max_rss_bytes: int | None = None
    staging_seconds: float = 0.0
    value: bytes | None = None
    sandboxed: bool = False
    pieces: Sequence[Piece] = ()


# From a worker.


class Hello(NamedTuple):
    version: int
    name: str
    host: str
    pid: int
    pilot: str
    room: Room  # no cpus until its setup is done
    seconds_left: float | None
    holds: Sequence[tuple[int, int]]  # task and loan
    group: str = ""  # of its pilot; none if it was started by hand


class Report(NamedTuple):
    outcomes: Sequence[Outcome] = ()
    returned: Sequence[tuple[int, int]] = ()
    running: Sequence[int] = ()
    staging: int = 0  # tasks that wait for their files
    recalled: bool = False  # this answers a Recall


class Fetch(NamedTuple):
    wants: Sequence[tuple[int, bytes, int]]  # a task that needs it, the digest, the offset


class Put(NamedTuple):
    task: int
    loan: int
    pieces: Sequence[Piece]


class Bye(NamedTuple):
    reason: str
    running: Sequence[int] = ()  # tasks that it had to end
    cut: Sequence[int] = ()  # of those, the ones that had nearly a whole walltime
    broken: bool = False


# From the master.


class Site(NamedTuple):
    directory: str  # the submit directory
    proof: tuple[str, str]  # a file in it, and its text
    clock: float
    python: tuple[int, int]
    path: Sequence[str]  # where the submitter's own modules are
    worker_python: str
    setup: str
    setup_files: Sequence[Entry]
    setup_urls: Sequence[str]
    is_local: bool  # the worker is on the master's machine, so it needs no proof


class Welcome(NamedTuple):
    drop: Sequence[int]
    timeout: float
    first_slot: int


class Lend(NamedTuple):
    loan: int
    low: int  # with a backlog of fewer tasks than this, report at once
    lots: Sequence[Lot]


class Recall(NamedTuple):
    """Give back the later half of the backlog that fits `room`; with no room, all of it."""

    room: Room | None


class Cancel(NamedTuple):
    tasks: Sequence[int]
    kill: bool  # also those that have started


class Ack(NamedTuple):
    heard: int  # the last frame received
    saved: int  # outcomes up to this frame are committed
    pace: float


class Chunks(NamedTuple):
    chunks: Sequence[tuple[bytes, int, bytes | None, bool]]  # digest, offset, data, is the last


class Leave(NamedTuple):
    pass


class Reset(NamedTuple):
    """The master does not know this session. Sent outside the numbering."""


class Frame(NamedTuple):
    session: int
    number: int
    messages: Sequence[Any]


FROM_WORKER: tuple[Any, ...] = (Hello, Report, Fetch, Put, Bye)
FROM_MASTER: tuple[Any, ...] = (Site, Welcome, Lend, Recall, Cancel, Ack, Chunks, Leave, Reset)
_CODES = {kind: code for side in (FROM_WORKER, FROM_MASTER) for code, kind in enumerate(side)}


class Link:
    """One side's count of the frames of a session."""

    __slots__ = ("heard", "sent", "session")

    def __init__(self, session: int = 0) -> None:
        self.session, self.sent, self.heard = session, 0, 0

    def stamp(self, messages: Sequence[Any]) -> Frame:
        self.sent += 1
        return Frame(self.session, self.sent, messages)

    def is_stale(self, frame: Frame) -> bool:
        return frame.session != self.session or 0 < frame.number <= self.heard

    def accept(self, frame: Frame) -> bool:
        """Count a frame that is not stale. False means that the session is broken."""
        if frame.number != self.heard + 1:
            return False
        self.heard += 1
        return True


def pack(value: Any) -> bytes:
    return msgpack.packb(value, unicode_errors="surrogateescape")  # type: ignore[no-any-return]


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, use_list=False, unicode_errors="surrogateescape")


def pack_frame(frame: Frame) -> bytes:
    return pack((frame.session, frame.number, [(_CODES[type(m)], m) for m in frame.messages]))


def unpack_from_master(data: bytes) -> Frame:
    """Nested records stay plain tuples; whoever reads one names its fields."""
    session, number, messages = unpack(data)
    return Frame(session, number, [FROM_MASTER[code](*fields) for code, fields in messages])


def unpack_entries(data: bytes) -> list[Entry]:
    return [Entry(*fields) for fields in unpack(data)]
