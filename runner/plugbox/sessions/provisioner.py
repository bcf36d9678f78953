"""Gives sessions their sandboxes, and removes their data."""

from typing import NamedTuple

from msgspec.structs import replace

from plugbox.errors import DamagedRecord, SandboxError, SessionNotFound
from plugbox.log import log
from plugbox.sandbox.backend import Backend, Workspace, new_storage, open_backend
from plugbox.sandbox.pool import Pool
from plugbox.sandbox.sandbox import Sandbox
from plugbox.sandbox.watchdog import Watchdog
from plugbox.sessions.lock import SessionLock
from plugbox.sessions.records import Record, Registry, new_record


class Lease(NamedTuple):
    """A sandbox that has been launched for a session, and may not be ready yet."""

    sandbox: Sandbox
    session_lock: SessionLock
    record: Record
    new: bool


class Provisioner:
    def __init__(self, backend: Backend, registry: Registry, *, exclusive: bool) -> None:
        self.backend, self._registry, self._exclusive = backend, registry, exclusive
        self.settings = settings = backend.settings
        self.pool = Pool(self.backend, settings.pool_size or 0)
        self._watchdog = Watchdog(settings)

    async def lease(self, session_id: str, workspace: Workspace | None) -> Lease:
        """Launch the session's sandbox, making the session if it is new."""
        name, sandbox = self.settings.sandbox, None
        session_lock = None
        await self.backend.connect()
        try:
            async with SessionLock.begin(self._registry, session_id, exclusive=self._exclusive) as session_lock:
                record = found = await self._registry.find(session_id)
                if not record:
                    sandbox = None if workspace else self.pool.take()
                    record = new_record(session_id, sandbox.storage if sandbox else new_storage(), name)
                elif name not in record.backends:
                    record = replace(record, backends=(*record.backends, name))
                await (self._registry.touch(session_id) if record is found else self._registry.save(record))
            sandbox = sandbox or await Sandbox.launch(self.backend, record.storage, workspace)
        except BaseException:
            if sandbox:
                await sandbox.aclose()
            if session_lock:
                session_lock.end()
            raise
        self._watchdog.watch(sandbox)
        return Lease(sandbox, session_lock, record, new=not found)

    async def release(self, lease: Lease) -> None:
        self._watchdog.forget(lease.sandbox)
        try:
            await lease.sandbox.aclose()
            await self._registry.touch(lease.record.id)
        finally:
            lease.session_lock.end()

    async def remove(self, session_id: str) -> None:
        """Delete a session that this runner has stopped. Raises `SessionBusy` if another process uses it."""
        try:
            if not await self._registry.find(session_id):
                raise SessionNotFound(f"There is no session `{session_id}`.")
        except DamagedRecord:
            return self._registry.drop_damaged(session_id)
        async with SessionLock.begin(self._registry, session_id, exclusive=True) as session_lock:
            if record := await self._registry.find(session_id):  # Else another command has just removed it.
                await self._registry.condemn(record)
        try:
            if record:
                await self._erase(record)
        except SandboxError as error:
            done = f"Session `{session_id}` is removed, and a later command deletes the rest of its data."
            raise SandboxError(f"{done} {error.message}") from None
        finally:
            session_lock.end()
        return None

    async def collect(self) -> None:
        """Clear up after runners that died."""
        try:
            await self.backend.collect()
            await self.pool.collect()
            await self._registry.collect()
            async for record in self._registry.condemned():
                await self._erase(record)
        except SandboxError as error:
            log.debug("leftovers_kept", reason=error.message)

    async def aclose(self) -> None:
        await self._watchdog.aclose()
        await self.pool.aclose()
        await self.backend.aclose()

    async def _erase(self, record: Record) -> None:
        for name in record.backends:
            own = name == self.settings.sandbox
            backend = self.backend if own else open_backend(replace(self.settings, sandbox=name))
            try:
                await backend.remove(record.storage)
            finally:
                if not own:
                    await backend.aclose()
        await self._registry.forget(record)
