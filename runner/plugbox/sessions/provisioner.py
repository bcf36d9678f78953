"""Launches sessions' sandboxes, and deletes their storage."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from plugbox.errors import DamagedRecord, PlugboxError, SandboxError, SessionNotFound
from plugbox.log import log
from plugbox.sandbox.backend import Backend, Mounts, new_storage, open_backend
from plugbox.sandbox.sandbox import Sandbox
from plugbox.sandbox.watchdog import Watchdog
from plugbox.sessions.lock import SessionLock
from plugbox.sessions.pool import Demand, Pool, Spare
from plugbox.sessions.records import FORMAT, Record, Registry, new_record
from plugbox.tasks import uninterrupted

if TYPE_CHECKING:
    from plugbox.servers.installs.installs import Installs


class Lease(NamedTuple):
    """A sandbox that has been launched for a session, and may not be ready yet."""

    sandbox: Sandbox
    lock: SessionLock
    record: Record
    new: bool
    spare: Spare | None


class Provisioner:
    """Launches and releases the sandboxes of a runner's sessions, and deletes their storage."""

    def __init__(self, backend: Backend, registry: Registry, *, exclusive: bool) -> None:
        self.backend, self.registry, self.exclusive = backend, registry, exclusive
        self.settings = settings = backend.settings
        self._watchdog = Watchdog(settings)
        self.pool = Pool(self.backend, settings.pool_size or 0, self._watchdog, lambda: self.installs)
        #: Whether a sandbox is best launched before its plan is known, since that decides nothing of its start.
        self.starts_without_plan = backend.mounts_late and not self.pool.size

    @cached_property
    def installs(self) -> Installs:
        """Made at first use, so that its imports come after the first sandbox has been launched."""
        from plugbox.servers.installs.installs import Installs

        return Installs(self.backend)

    async def lease(self, session_id: str, mounts: Mounts, demand: Demand | None) -> Lease:
        """Launch the session's sandbox, making the session if it is new. With a `demand`, a new one may get a spare."""
        name, spare = self.settings.sandbox, None
        lock = None
        await self.backend.connect()
        try:
            async with SessionLock.begin(self.registry, session_id, exclusive=self.exclusive) as lock:
                record = found = await self.registry.find(session_id)
                if not record:
                    spare = self.pool.take(demand, or_empty=not mounts.installs) if demand else None
                    record = new_record(session_id, spare.sandbox.storage if spare else new_storage(), name)
                elif name not in record.backends or record.format != FORMAT:
                    record = replace(record, format=FORMAT, backends=tuple(dict.fromkeys((*record.backends, name))))
                await (self.registry.touch(session_id) if record is found else self.registry.save(record))
            sandbox = spare.sandbox if spare else await Sandbox.launch(self.backend, record.storage, mounts)
        except BaseException:
            if spare:
                self._watchdog.forget(spare.sandbox)
                await spare.aclose()
                self.pool.let_go(spare.sandbox.storage, owned=False)
                with suppress(PlugboxError, OSError):
                    await uninterrupted(self.pool.collect(self._is_owned))
            if lock:
                lock.end()
            raise
        if spare:
            self.pool.let_go(spare.sandbox.storage, owned=True)
        if not (spare and spare.live):
            self._watchdog.watch(sandbox)
        return Lease(sandbox, lock, record, not found, spare)

    async def release(self, lease: Lease, *, unused: bool = False) -> None:
        """Stop the sandbox. With `unused`, also delete a session that was made for it, unless others have come."""
        self._watchdog.forget(lease.sandbox)
        try:
            await lease.sandbox.aclose()
            if unused and lease.new:
                await self._unmake(lease)
            else:
                await self.registry.touch(lease.record.id)
        finally:
            lease.lock.end()

    async def _unmake(self, lease: Lease) -> None:
        with suppress(PlugboxError):  # The caller has a better error to report.
            async with lease.lock.briefly_alone() as alone:
                record = await self.registry.find(lease.record.id)
                # Any other command that has been in the session has moved `used`.
                if not (alone and record and abs(record.used - lease.record.used) < 0.001):
                    return
                await self.registry.condemn(record)
            await self._erase(record)

    async def remove(self, session_id: str) -> None:
        """Delete a session that this runner has stopped. Raises `SessionBusy` if another process uses it."""
        try:
            if not await self.registry.find(session_id):
                raise SessionNotFound(f"There is no session `{session_id}`.")
        except DamagedRecord:
            return self.registry.drop_damaged(session_id)
        async with SessionLock.begin(self.registry, session_id, exclusive=True) as lock:
            if record := await self.registry.find(session_id):  # Else another command has just removed it.
                await self.registry.condemn(record)
        try:
            if record:
                await self._erase(record)
        except SandboxError as error:
            done = f"Session `{session_id}` is removed, and a later command deletes the rest of its data."
            raise SandboxError(f"{done} {error.message}") from None
        finally:
            lock.end()
        return None

    async def collect(self) -> None:
        """Clear up after runners that died."""
        try:
            await self.backend.collect()
            await self.pool.collect(self._is_owned)
            await self.registry.collect()
            async for record in self.registry.condemned():
                await self._erase(record)
            await self.installs.collect()
        except SandboxError as error:
            log.debug("leftovers_kept", reason=error.message)

    async def aclose(self) -> None:
        await self._watchdog.aclose()
        await self.pool.aclose()
        await self.installs.aclose()
        await self.backend.aclose()

    async def _is_owned(self, storage: str) -> bool:
        return any(record.storage == storage for record in await self.registry.all())

    async def _erase(self, record: Record) -> None:
        for name in record.backends:
            own = name == self.settings.sandbox
            backend = self.backend if own else open_backend(replace(self.settings, sandbox=name))
            try:
                await backend.remove(record.storage)
            finally:
                if not own:
                    await backend.aclose()
        await self.registry.forget(record)
