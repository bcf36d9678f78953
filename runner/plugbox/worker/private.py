"""Small JSON files of the worker's own: versioned, replaced at one stroke, and readable by their owner alone."""

from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from plugbox.errors import StateError
from plugbox.state import replacing, using_state

T = TypeVar("T")


class _Versioned(Struct):
    format: int
    value: Raw


def write_private(path: Path, version: int, value: object) -> None:
    with using_state(), replacing(path, synced=False) as file:
        file.write(msgspec.json.encode({"format": version, "value": value}))


def read_private(path: Path, version: int, shape: type[T]) -> T | None:
    """None if there is no such file."""
    with using_state():
        try:
            stored = msgspec.json.decode(path.read_bytes(), type=_Versioned)
            if stored.format != version:
                raise StateError(f"The session's `{path.name}` was stored by a later Plugbox; upgrade to read it.")
            return msgspec.json.decode(stored.value, type=shape)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise StateError(f"The session's `{path.name}` is damaged: {error}.") from None
