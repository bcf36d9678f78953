"""Writing to the state folder."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, BinaryIO

from plugbox.errors import StateError


def unusable(error: OSError) -> StateError:
    return StateError(f"The state folder (PLUGBOX_HOME) cannot be used: {error.strerror}.")


@contextmanager
def using_state() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unusable(error) from error


def private_folder(path: Path) -> Path:
    """Make it, and all that is missing above it, for this user alone. `mkdir` gives its mode only to the last."""
    try:
        path.mkdir(0o700, exist_ok=True)
    except FileNotFoundError:
        private_folder(path.parent)
        path.mkdir(0o700, exist_ok=True)
    return path


@contextmanager
def replacing(path: Path, *, synced: bool = True) -> Iterator[BinaryIO]:
    """A private file that takes the place of `path` once it is whole. If `synced`, that outlasts a power cut."""
    draft = path.with_name(f"{os.urandom(8).hex()}.partial")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
            yield file
            if synced:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    if synced:
        with opened_folder(path.parent) as folder:
            os.fsync(folder)


@asynccontextmanager
async def nameless_file(folder: Path) -> AsyncIterator[IO[bytes]]:
    """Scratch space that is never left behind. Freeing gigabytes takes the disk a while, so it closes on a thread."""
    import tempfile

    from plugbox.tasks import in_spare_thread, uninterrupted

    with using_state():
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # What could not be written is of no more use.
            await uninterrupted(in_spare_thread(file.close))


@contextmanager
def opened_folder(path: Path) -> Iterator[int]:
    """Its descriptor, to lock or to sync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
