from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import pytest

from farm.formats import read
from farm.task import InputError


@pytest.fixture
def write(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Callable[[str, str | bytes], str]:
    """Writes a file, byte for byte, in an empty current directory."""
    monkeypatch.chdir(tmp_path)

    def write(name: str, content: str | bytes) -> str:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


@pytest.fixture
def items(write: Callable[..., str]) -> Callable[..., list[Any]]:
    """What a file gives, having checked that it reads back the same from JSON Lines."""

    def items(name: str, content: str | bytes, kind: str | None = None) -> list[Any]:
        found = [line.item for line in read(write(name, content), kind)]
        converted = write("converted.jsonl", b"\n".join(map(msgspec.json.encode, found)))
        assert [line.item for line in read(converted)] == found
        return found

    return items


@pytest.fixture
def refusal(items: Callable[..., list[Any]]) -> Callable[..., str]:
    def refusal(name: str, content: str | bytes, kind: str | None = None) -> str:
        with pytest.raises(InputError) as caught:
            items(name, content, kind)
        return str(caught.value)

    return refusal
