"""Writing to the state folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from plugbox.errors import PlugboxError

PARTIAL = ".partial"


class StateError(PlugboxError):
    """The state folder cannot be written, or holds a file that this version cannot read."""

    code = "plugbox_state_failed"


def unusable(error: OSError) -> StateError:
    return StateError(f"The state folder (PLUGBOX_HOME) cannot be used: {error.strerror}.")


@contextmanager
def using_state() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unusable(error) from error


def state_folder(home: Path, name: str) -> Path:
    """A folder in the state folder. Both are made if missing, for this user alone."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    (home / name).mkdir(mode=0o700, exist_ok=True)
    return home / name


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    partial = path.with_name(os.urandom(8).hex() + PARTIAL)
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
