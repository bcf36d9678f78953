"""Who may use a session at once. Commands share it; a worker, a restore and a removal each need it alone."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Self

from plugbox.errors import SessionBusy
from plugbox.locks import FileLock
from plugbox.sessions.records import USE_LOCK, Registry

_WAIT_SECONDS = 120


@asynccontextmanager
async def _records_lock(registry: Registry, session_id: str) -> AsyncIterator[None]:
    """Take the lock that guards changes to a session's records and to its `SessionLock`. It is held only briefly."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while not (lock := FileLock.take(registry.make_folder(session_id) / "door.lock")):
        if time.monotonic() > deadline:
            raise _busy(session_id)
        await asyncio.sleep(0.01)  # A wait for a file lock cannot be cancelled, so this polls.
    with lock:
        yield


def _busy(session_id: str) -> SessionBusy:
    return SessionBusy(f"Session `{session_id}` is in use by another command or worker; try again when that ends.")


class SessionLock:
    """One process's lock on a session: shared with other commands, or exclusive."""

    def __init__(self, registry: Registry, session_id: str, lock: FileLock, exclusive: bool) -> None:
        self._registry, self._id, self._lock, self._exclusive = registry, session_id, lock, exclusive

    @classmethod
    @asynccontextmanager
    async def begin(cls, registry: Registry, session_id: str, *, exclusive: bool) -> AsyncIterator[Self]:
        """Nobody else enters during the block. The hold lasts beyond it, until `end`, unless the block fails."""
        async with _records_lock(registry, session_id):
            if not (lock := FileLock.take(registry.folder(session_id) / USE_LOCK, shared=not exclusive)):
                raise _busy(session_id)
            try:
                yield cls(registry, session_id, lock, exclusive)
            except BaseException:
                lock.release()
                raise

    def changing_records(self) -> AbstractAsyncContextManager[None]:
        """Make other commands wait, while this one reads and rewrites a record of the session."""
        return _records_lock(self._registry, self._id)

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Keep all others out, or raise `SessionBusy` if one is in."""
        if self._exclusive:
            yield
            return
        async with _records_lock(self._registry, self._id):
            if not self._lock.change(shared=False):
                self._lock.change(shared=True)
                raise _busy(self._id)
        self._exclusive = True
        try:
            yield
        finally:
            self._exclusive = False
            self._lock.change(shared=True)

    @asynccontextmanager
    async def briefly_alone(self) -> AsyncIterator[bool]:
        """Yield whether no other command is in. One that comes meanwhile waits."""
        async with _records_lock(self._registry, self._id):
            try:
                yield self._lock.change(shared=False)
            finally:
                self._lock.change(shared=not self._exclusive)

    def end(self) -> None:
        self._lock.release()
