"""The run's stages and kinds, each made once. A line's row holds its kind's number."""

from collections.abc import Hashable

from msgspec.structs import astuple

from ..core.records import Kind, Stage

_SMALL_BYTES = 2048  # a description that no bundle is too small for


def size_class(size: int) -> int:
    """The next power of two, so that tasks of about one size are of one kind; 0 if it is small."""
    return 0 if size < _SMALL_BYTES else 1 << size.bit_length()


class Kinds:
    def __init__(self) -> None:
        self.by_number: list[Kind] = []
        self._numbers: dict[Hashable, int] = {}
        self._stages: dict[str | None, Stage] = {}

    def stage(self, name: str | None) -> Stage:
        if name not in self._stages:
            self._stages[name] = Stage(name, order=len(self._stages))
        return self._stages[name]

    def number(self, kind: Kind) -> int:
        """Of the kind that has these very fields."""
        if (fields := astuple(kind)) not in self._numbers:
            self._numbers[fields] = self.add(kind)
        return self._numbers[fields]

    def add(self, kind: Kind) -> int:
        """A kind that no other line shares."""
        self.by_number.append(kind)
        return len(self.by_number) - 1
