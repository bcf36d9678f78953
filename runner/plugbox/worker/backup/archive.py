"""What a backup holds. It is a zip file, so that damage and a missing end are found before anything is restored."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from plugbox.errors import StateError
from plugbox.locks import FileLock
from plugbox.state import private_folder, using_state
from plugbox.tasks import task_group

T = TypeVar("T")
FORMAT = 1
MANIFEST, STORE, STATE = "plugbox-backup.json", "store.sqlite", "state/"
_AT_ONCE = 4

#: Patterns of the state folder's paths that a backup leaves out.
_LEFT_OUT = (
    # They may name another machine's database, and hold its key.
    "settings.toml",
    # The store and the sessions are saved in forms that any deployment can read.
    *("worker.sqlite*", "storage", "sessions/*/session.json", "sessions/*/storage.*", "sessions/*/checkpoint.*"),
    # They are made again.
    *("installs-v*", "install-archives-v*", "trust"),
    # They belong to running processes.
    *("backup", "docker", "identity", "pool", "runners", "trash", "unpacking", "workers"),
)


class SavedSession(Struct, frozen=True):
    """A session whose checkpoint is in the backup. Times are Unix seconds."""

    id: str
    created: float
    used: float


class Manifest(Struct, frozen=True, kw_only=True):
    """The backup's last member."""

    format: int = FORMAT
    #: Whether the store's secrets are encrypted, with `worker.database_key`.
    sealed: bool
    sessions: list[SavedSession]


def member_of(session_id: str) -> str:
    return f"sessions/{session_id}.tar.gz"


def state_files(home: Path, folder: Path | None = None) -> Iterator[Path]:
    """The files of the state folder that a backup holds."""
    try:
        paths = sorted((folder or home).iterdir())
    except FileNotFoundError:  # Its session has just been deleted.
        return
    for path in paths:
        name = path.relative_to(home).as_posix()
        if not any(name.count("/") == it.count("/") and fnmatchcase(name, it) for it in _LEFT_OUT):
            if path.is_dir():
                yield from state_files(home, path)
            elif path.is_file() and path.suffix not in (".lock", ".partial"):
                yield path


@asynccontextmanager
async def scratch_folder(home: Path) -> AsyncIterator[Path]:
    """An empty folder. One command has it at a time, so the next one clears what a killed one left."""
    with using_state():
        lock = FileLock.take(private_folder(home) / "backup.lock")
    if not lock:
        raise StateError("Another `plugbox backup` is running on this state folder; wait for it to end.")
    with lock:
        await asyncio.to_thread(shutil.rmtree, folder := home / "backup", ignore_errors=True)
        try:
            yield private_folder(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
    """A few at a time, since each starts a sandbox. The first failure stops all, and is raised."""
    waiting = iter(items)

    async def take() -> None:
        for item in waiting:
            await work(item)

    async with task_group() as group:
        for _ in range(_AT_ONCE):
            group.create_task(take())
