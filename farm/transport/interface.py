"""What the master needs of any way of reaching it."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol

from ..protocol import Frame


class Transport(Protocol):
    @property
    def descriptors(self) -> Sequence[int]:
        """That become readable when there may be something to receive."""

    @property
    def pending(self) -> bool:
        """Whether there is something to receive now."""

    def receive(self, most: int) -> Iterator[tuple[Hashable, Frame | bytes | None]]:
        """Each sender's address, with a worker's frame; or a packed request, from one who holds the
        admin key; or None for anything else."""

    def send(self, address: Hashable, message: Frame | bytes) -> None:
        """A frame, or a packed answer. It never waits: what cannot be delivered is dropped."""

    def close(self) -> None: ...

    def __hash__(self) -> int: ...


class Peer(NamedTuple):
    transport: Transport
    address: Hashable
