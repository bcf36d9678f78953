"""Spare sandboxes, started ahead of need. Each is on new storage, and serves one session."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from plugbox.errors import PlugboxError, SandboxError
from plugbox.locks import FileLock
from plugbox.log import Log, log
from plugbox.sandbox.backend import Backend, Mounts, new_storage
from plugbox.sandbox.sandbox import Sandbox
from plugbox.sandbox.watchdog import Watchdog
from plugbox.sessions.plan import Plan
from plugbox.state import private_folder
from plugbox.tasks import Tasks, uninterrupted, within

if TYPE_CHECKING:
    from plugbox.servers.installs.installs import Installs
    from plugbox.sessions.live import Live

#: A refill takes the CPU from the session that is starting, so it waits for that one's servers, and a moment more.
_SETTLE_SECONDS, _REFILL_DELAY = 5, 0.1


class Demand:
    """The part of a new session's plan that a spare can have ready: its packages and its stdio servers.

    Remote servers are left out, since they are dialled with one session's credentials.
    """

    def __init__(self, plan: Plan, principal: str) -> None:
        whole, self.principal, self.time = plan.composition, principal, time.monotonic()
        servers = [it for it in whole.servers if it.spec.transport == "stdio"]
        servers = [it for it in servers if plan.start is None or it.spec.name in plan.start]
        self.composition = replace(whole, servers=tuple(servers))
        #: A spare serves only a session with the same key, so it holds nothing that the session would not have got.
        self.key = (
            principal,
            whole.network,
            [(it.name, it.package.digest, it.source, it.option_values) for it in whole.plugins],
            [(it.name, it.package.digest) for it in whole.skills],
            [it.spec for it in servers],
        )


class Spare:
    """A running sandbox that no session has used. One that was made for a demand also has its servers running."""

    def __init__(self, sandbox: Sandbox, log: Log) -> None:
        self.sandbox, self.log = sandbox, log
        self.key: object = None
        self.live: Live | None = None

    async def aclose(self) -> None:
        self.sandbox.abort("it was stopped")  # Its servers have nothing to save.
        if self.live:
            await self.live.servers.aclose()
            self.live.gate.detach()
        await self.sandbox.aclose()


class Pool:
    """Keeps `size` spares. They mirror the plans of the latest new sessions, and the rest are empty."""

    def __init__(self, backend: Backend, size: int, watchdog: Watchdog, installs: Callable[[], Installs]) -> None:
        self._backend, self.size, self._watchdog, self._installs = backend, size, watchdog, installs
        # A locked file stands for each storage that no session owns, so that a dead runner's can be found.
        self._marks = backend.settings.home / "pool" / backend.settings.sandbox
        self._locks: dict[str, FileLock] = {}
        self._taken: dict[str, FileLock] = {}
        self._spares: list[Spare] = []
        # One spare stays empty, for a plan that has not been seen before.
        self._demands: deque[Demand] = deque(maxlen=max(1, size - 1))
        self._filling: asyncio.Task[None] | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._tasks = Tasks()

    @property
    def spares(self) -> tuple[int, int]:
        """How many spares are empty, and how many have a plan's servers running."""
        empty = sum(not spare.key for spare in self._spares)
        return empty, len(self._spares) - empty

    def take(self, demand: Demand, *, or_empty: bool) -> Spare | None:
        """Hand over a spare that was made for this demand, or else an empty one. Call `let_go` with its storage."""
        running = [spare for spare in self._spares if spare.sandbox.cause is None]
        keys = (demand.key, None) if or_empty else (demand.key,)
        found = next((spare for key in keys for spare in running if spare.key == key), None)
        if found:
            self._spares.remove(found)
            self._taken[found.sandbox.storage] = self._locks.pop(found.sandbox.storage)
        return found

    def let_go(self, storage: str, *, owned: bool) -> None:
        """Unless a session's record now names a taken storage, its mark stays for the next `collect`."""
        with self._taken.pop(storage), suppress(FileNotFoundError):
            if owned:
                (self._marks / storage).unlink()

    def expect(self, demand: Demand, settled: Callable[[], Awaitable[None]]) -> None:
        """Have a spare ready for the next session like the one that has just started."""

        async def pause() -> None:
            await within(_SETTLE_SECONDS, settled())
            await asyncio.sleep(_REFILL_DELAY)

        if demand.composition.plugins or demand.composition.skills:
            self._demands.append(demand)
        self.refill(pause)

    def refill(self, pause: Callable[[], Awaitable[None]] | None = None) -> asyncio.Task[None]:
        if not self._filling or self._filling.done():
            self._filling = self._tasks.start(self._fill(pause))
        return self._filling

    async def warmed(self) -> None:
        """Wait until the pool is full and its servers have started, or until that has failed."""
        await asyncio.shield(self.refill())
        for spare in list(self._spares):
            if spare.live:
                await spare.live.servers.settled()

    async def collect(self, is_owned: Callable[[str], Awaitable[bool]]) -> None:
        """Remove the storage of a dead runner's spares. It may have died just after a session took one."""
        for mark in list(self._marks.glob("*")):
            # Never made anew: a mark that has just gone stands for storage that a session now owns.
            if lock := FileLock.take(mark, create=False):
                with lock, suppress(SandboxError):
                    if not await is_owned(mark.name):
                        await self._backend.remove(mark.name)
                    mark.unlink(missing_ok=True)

    async def aclose(self) -> None:
        await self._tasks.aclose()
        if self._expiry:
            self._expiry.cancel()
        spares, self._spares = {spare.sandbox.storage: spare for spare in self._spares}, []
        await asyncio.gather(*(self._discard(storage, spares.get(storage)) for storage in list(self._locks)))

    async def _fill(self, pause: Callable[[], Awaitable[None]] | None) -> None:
        if pause:
            await pause()
        try:
            while self.size and await self._step():
                pass
        except PlugboxError as error:  # The next new session tries again.
            log.warning("pool_not_filled", reason=error.message)
        if self._expiry:
            self._expiry.cancel()
        if self._demands:
            left = self._demands[0].time + self._backend.settings.limits.idle_seconds - time.monotonic()
            self._expiry = asyncio.get_running_loop().call_later(max(left, 1), self.refill)

    async def _step(self) -> bool:
        """Bring the spares one step nearer to the demands. Returns False once they match."""
        while self._demands and time.monotonic() - self._demands[0].time >= self._backend.settings.limits.idle_seconds:
            self._demands.popleft()
        unmet, surplus = list(self._demands), None
        for spare in self._spares:
            if met := next((demand for demand in unmet if demand.key == spare.key), None):
                unmet.remove(met)
            if spare.sandbox.cause is not None or (spare.key and not met):
                surplus = spare
                if met:  # Its servers may be what ended it, and would again.
                    self._demands.remove(met)
        if not surplus and unmet and len(self._spares) >= self.size:
            surplus = next(spare for spare in self._spares if not spare.key)
        if surplus:
            self._spares.remove(surplus)
            await uninterrupted(self._discard(surplus.sandbox.storage, surplus))
        elif len(self._spares) < self.size:
            await self._add(unmet[-1] if unmet else None)
        else:
            return False
        return True

    async def _add(self, demand: Demand | None) -> None:
        from plugbox.servers.set import ServerSet
        from plugbox.sessions.live import Live

        storage, spare, own_log, backend = new_storage(), None, log.bind(), self._backend
        if not (lock := FileLock.take(private_folder(self._marks) / storage)):
            return
        self._locks[storage] = lock
        try:
            if not demand:
                self._spares.append(Spare(await Sandbox.start(backend, storage), own_log))
                return
            servers = ServerSet(backend.settings, None, own_log, lambda: None, demand.principal, self._installs())
            await servers.commit(change := await servers.prepare(demand.composition))
            installs = [] if backend.mounts_late else await servers.installs_of(change)
            spare = Spare(await Sandbox.start(backend, storage, Mounts(installs=installs)), own_log)
            spare.key, spare.live = demand.key, Live(spare.sandbox, servers, new_storage=True)
            self._watchdog.watch(spare.sandbox)
            await servers.gate.attach(spare.sandbox)
            await spare.live.write_packages(demand.composition)
            servers.attach(spare.sandbox)
        except BaseException:
            if demand and demand in self._demands:
                self._demands.remove(demand)
            await uninterrupted(self._discard(storage, spare))
            raise
        self._spares.append(spare)

    async def _discard(self, storage: str, spare: Spare | None = None) -> None:
        if spare:
            self._watchdog.forget(spare.sandbox)
            await spare.aclose()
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
