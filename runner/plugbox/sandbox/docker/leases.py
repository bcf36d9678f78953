"""Tells live runners from dead ones. Each locks a file in the state folder, and labels its containers after it."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from hashlib import sha256
from pathlib import Path

from plugbox.locks import FileLock
from plugbox.state import private_folder, using_state


class RunnerLock:
    """A locked file that shows that a runner is alive."""

    def __init__(self, path: Path, lock: FileLock) -> None:
        self._path, self._lock = path, lock
        #: It has the inode, so that a copy of the state folder does not take the original's containers for its own.
        self.label = f"{path.name}-{path.stat().st_ino}"

    def release(self, *, settled: bool) -> None:
        """Unless `settled`, the file stays, and a later runner looks for containers with this label."""
        if settled:
            self._path.unlink(missing_ok=True)
        self._lock.release()


def _folder(home: Path, host: str) -> Path:
    return home / "docker" / sha256(host.encode()).hexdigest()[:12]


def acquire(home: Path, host: str) -> RunnerLock:
    folder = private_folder(_folder(home, host))
    while True:
        (path := folder / os.urandom(8).hex()).touch(0o600, exist_ok=False)
        # Another runner may take a new file for abandoned, in the moment before it is locked.
        if lock := FileLock.take(path, create=False):
            return RunnerLock(path, lock)


@asynccontextmanager
async def starting(home: Path, storage: str) -> AsyncIterator[None]:
    """Only one runner at a time starts a container on a storage."""
    with using_state():
        path = private_folder(home / "docker" / "starting") / storage
        while not (lock := FileLock.take(path)):
            await asyncio.sleep(0.01)
    with lock:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def abandoned(home: Path, host: str) -> Iterator[RunnerLock]:
    for path in list(_folder(home, host).glob("*")):
        if lock := FileLock.take(path, create=False):
            yield RunnerLock(path, lock)
