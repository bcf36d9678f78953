"""Sandboxes started ahead of need, each on new storage. One that is taken never comes back."""

import asyncio
from collections import deque
from contextlib import suppress

from plugbox.errors import SandboxError
from plugbox.locks import FileLock
from plugbox.log import log
from plugbox.sandbox.backend import Backend, new_storage
from plugbox.sandbox.sandbox import Sandbox
from plugbox.state import private_folder
from plugbox.tasks import Tasks

#: A refill waits this long, so that it does not take the CPU from the session that is starting.
_REFILL_DELAY = 0.1


class Pool:
    def __init__(self, backend: Backend, size: int) -> None:
        self._backend, self._size = backend, size
        # A locked file stands for each storage that no session owns, so that a dead runner's can be found.
        self._marks = backend.settings.home / "pool" / backend.settings.sandbox
        self._locks: dict[str, FileLock] = {}
        self._warm: deque[Sandbox] = deque()
        self._filling: asyncio.Task[None] | None = None
        self._tasks = Tasks()

    def take(self) -> Sandbox | None:
        """A running sandbox that nothing has used, if there is one."""
        taken = None
        while self._warm and not taken:
            sandbox = self._warm.popleft()
            if sandbox.cause is None:
                self._unmark(sandbox.storage)
                taken = sandbox
            else:
                self._tasks.start(self._discard(sandbox.storage, sandbox))
        if self._size:
            self.refill(_REFILL_DELAY)
        return taken

    def refill(self, delay: float = 0) -> asyncio.Task[None]:
        if not self._filling or self._filling.done():
            self._filling = self._tasks.start(self._fill(delay))
        return self._filling

    async def collect(self) -> None:
        """Remove the storage of sandboxes that a dead runner kept warm."""
        for mark in list(self._marks.glob("*")):
            # Never made anew: a mark that has just gone stands for storage that a session now owns.
            if lock := FileLock.take(mark, create=False):
                self._locks[mark.name] = lock
                await self._discard(mark.name)

    async def aclose(self) -> None:
        await self._tasks.aclose()
        warm = {sandbox.storage: sandbox for sandbox in self._warm}
        self._warm.clear()
        await asyncio.gather(*(self._discard(storage, warm.get(storage)) for storage in list(self._locks)))

    async def _fill(self, delay: float) -> None:
        await asyncio.sleep(delay)
        while len(self._warm) < self._size:
            private_folder(self._marks)
            storage = new_storage()
            if not (lock := FileLock.take(self._marks / storage)):
                continue
            self._locks[storage] = lock
            try:
                self._warm.append(await Sandbox.start(self._backend, storage))
            except SandboxError as error:
                log.warning("pool_not_filled", reason=error.message)
                await self._discard(storage)
                return  # The next `take` tries again.

    async def _discard(self, storage: str, sandbox: Sandbox | None = None) -> None:
        if sandbox:
            await sandbox.aclose()
        try:
            await self._backend.remove(storage)
        except SandboxError:
            self._locks.pop(storage).release()  # Its mark stays, for a later `collect`.
        else:
            self._unmark(storage)

    def _unmark(self, storage: str) -> None:
        with suppress(FileNotFoundError):
            (self._marks / storage).unlink()
        self._locks.pop(storage).release()
