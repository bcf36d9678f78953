"""File locks between Plugbox's processes. The kernel releases them when a process dies."""

import fcntl
import os
from pathlib import Path
from typing import Self


class FileLock:
    """Holds one `flock`. No method waits for it."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    @classmethod
    def take(cls, path: Path, *, shared: bool = False, create: bool = True) -> Self | None:
        """Lock `path`. None if another holds it, or if it is absent and not to be made."""
        while True:
            try:
                lock = cls(os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600))
            except FileNotFoundError:
                if create:
                    raise
                return None
            if not lock.change(shared=shared):
                lock.release()
                return None
            try:
                if os.path.samestat(os.fstat(lock._fd), path.stat()):
                    return lock
            except FileNotFoundError:
                pass
            lock.release()  # Its last holder removed the file.

    def change(self, *, shared: bool) -> bool:
        """If this fails, the lock is no longer held in either way."""
        if self._fd < 0:
            return False
        try:
            fcntl.flock(self._fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def release(self) -> None:
        if self._fd >= 0:
            # Unlocked first, since a child that is being started holds a copy of the descriptor for a moment.
            fcntl.flock(self._fd, fcntl.LOCK_UN)
            os.close(self._fd)
            self._fd = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
