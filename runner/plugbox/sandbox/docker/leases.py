"""Tells live runners from dead ones. Each locks a file in the state folder, and labels its containers after it."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path


class Lease:
    def __init__(self, path: Path, fd: int) -> None:
        self._path, self._fd = path, fd
        #: It has the inode, so that a copy of the state folder does not take the original's containers for its own.
        self.label = f"{path.name}-{os.fstat(fd).st_ino}"

    def release(self, *, settled: bool) -> None:
        """Unless `settled`, the file stays, and a later runner looks for containers with this label."""
        if settled:
            self._path.unlink(missing_ok=True)
        os.close(self._fd)


def _folder(home: Path, host: str) -> Path:
    return home / "docker" / sha256(host.encode()).hexdigest()[:12]


def _lock(path: Path, flags: int) -> Lease | None:
    fd = os.open(path, os.O_RDWR | flags, 0o600)
    with suppress(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(fd).st_nlink:
            return Lease(path, fd)
    os.close(fd)
    return None


def acquire(home: Path, host: str) -> Lease:
    home.mkdir(0o700, parents=True, exist_ok=True)
    (folder := _folder(home, host)).mkdir(parents=True, exist_ok=True)
    # Another runner may take a new file for abandoned, in the moment before it is locked.
    while not (lease := _lock(folder / os.urandom(8).hex(), os.O_CREAT | os.O_EXCL)):
        pass
    return lease


def abandoned(home: Path, host: str) -> Iterator[Lease]:
    for path in list(_folder(home, host).glob("*")):
        with suppress(FileNotFoundError):
            if lease := _lock(path, 0):
                yield lease
