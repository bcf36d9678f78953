"""Starts a session's sandbox when it is needed, and stops it when it is not."""

from __future__ import annotations

import asyncio
import signal
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from plugbox.errors import SessionNotFound
from plugbox.log import Log
from plugbox.sandbox.backend import Workspace
from plugbox.sessions.capacity import Capacity
from plugbox.sessions.provisioner import Lease, Provisioner
from plugbox.tasks import in_spare_thread, uninterrupted, within

if TYPE_CHECKING:
    from plugbox.plugins.configuration.composition import Composition
    from plugbox.sessions.live import Live


class Lifecycle:
    """Every change of state happens under one lock."""

    def __init__(
        self,
        session_id: str,
        workspace: Workspace | None,
        folder: Path,
        provisioner: Provisioner,
        capacity: Capacity,
        log: Log,
    ) -> None:
        self._id, self._workspace, self._folder = session_id, workspace, folder
        self._provisioner, self._capacity, self._log = provisioner, capacity, log
        #: The capacity holds this object while it runs, and this keeps its session from being forgotten.
        self.owner: object = None
        self.live: Live | None = None
        self.composition: Composition | None = None
        #: Why the last sandbox ended, if it was not asked to.
        self.failure: str | None = None
        #: Why the session can no longer be used, once that is so.
        self.retired: str | None = None
        self._start: Collection[str] | None = None
        self._lease: Lease | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()
        self._users = 0
        self._last_used = time.monotonic()

    @property
    def idle_since(self) -> float | None:
        if self._users or not self.live or self.live.servers.busy:
            return None
        return max(self._last_used, self.live.servers.last_used)

    @property
    def leaving(self) -> bool:
        """Whether the sandbox is being stopped, with nobody waiting to start it again."""
        return not self._users and not self.live

    @property
    def ready(self) -> Live | None:
        """The sandbox, if it can be used without waiting."""
        live = self.live
        return live if live and not self._lock.locked() and live.sandbox.cause is None else None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self._last_used = time.monotonic()

    async def running(self) -> Live:
        """Call this while `in_use`."""
        if live := self.ready:
            return live
        async with self._lock:
            return await self._bring_up(None, self._start)

    async def configure(
        self, wanted: Composition | Callable[[], Composition], start: Collection[str] | None = None
    ) -> None:
        with self.in_use():
            async with self._lock:
                await self._bring_up(wanted, start)

    @asynccontextmanager
    async def halted(self) -> AsyncIterator[Live]:
        """Nothing runs in the sandbox during the block, and nobody else is in the session."""
        with self.in_use():
            async with self._lock:
                live = await self._bring_up(None, self._start)
                async with live.session_lock.alone():
                    await live.halt()
                    live.sandbox.signal_all(signal.SIGKILL)
                    try:
                        yield live
                    except BaseException:
                        await self._stop()  # The next use starts afresh.
                        raise
                assert self.composition
                await live.apply(self.composition, self._start)

    async def stop(self) -> None:
        async with self._lock:
            await self._stop()

    async def stop_if_idle(self) -> None:
        async with self._lock:
            if self.idle_since is not None:
                await self._stop()

    async def retire(self, reason: str) -> None:
        """Stop for good, also where a start or a long write holds the lock."""
        self.retired = reason
        if self._lock.locked() and self._lease:
            self._lease.sandbox.abort("it was stopped")  # So it ends even if this call is cancelled.
        await self.stop()

    async def _bring_up(
        self, wanted: Composition | Callable[[], Composition] | None, start: Collection[str] | None
    ) -> Live:
        self._check_not_retired()
        if self.live and self.live.sandbox.cause is not None:
            await self._stop()
        if not self.live:
            return await self._boot(wanted, start)
        if wanted is not None:
            await self._apply(self.live, await _resolved(wanted), start)
        return self.live

    def _check_not_retired(self) -> None:
        if self.retired:
            raise SessionNotFound(f"Session `{self._id}` {self.retired}; open it again.")

    async def _apply(self, live: Live, composition: Composition, start: Collection[str] | None) -> None:
        await live.apply(composition, start)
        self.composition, self._start = composition, start

    async def _boot(
        self, wanted: Composition | Callable[[], Composition] | None, start: Collection[str] | None
    ) -> Live:
        await self._capacity.admit(self)
        try:
            self._check_not_retired()
            self._lease = lease = await self._provisioner.lease(self._id, self._workspace)
            self._check_not_retired()  # `retire` had no sandbox to end until now.
            # These imports take as long as the guest's own start, so they come after its launch.
            from plugbox.plugins.configuration.composition import Composition
            from plugbox.sessions.live import Live

            self.live = live = Live(lease, self._provisioner.settings, self._folder, self._log)
            composition = await _resolved(wanted or self.composition or Composition())
            await live.begin()
            await self._apply(live, composition, start)
        except BaseException:
            await self._stop()
            raise
        self.failure = None
        self._keeper = asyncio.create_task(self._keep(live))
        self._log.info("session_started", new=lease.new)
        return live

    async def _keep(self, live: Live) -> None:
        """Sleep until the sandbox ends, or could have been idle for long enough."""
        limit = live.sandbox.limits.idle_seconds
        while self.live is live:
            since = self.idle_since
            wait = limit if since is None else since + limit - time.monotonic()
            await within(wait, live.sandbox.ended())
            async with self._lock:
                since = self.idle_since
                if live.sandbox.cause is not None or (since is not None and time.monotonic() - since >= limit):
                    await self._stop()

    async def _stop(self) -> None:
        live, lease, keeper = self.live, self._lease, self._keeper
        self.live = self._lease = self._keeper = None
        if keeper is asyncio.current_task():
            keeper = None
        try:
            await uninterrupted(self._release(live, lease, keeper))
        finally:
            self._capacity.members.discard(self)

    async def _release(self, live: Live | None, lease: Lease | None, keeper: asyncio.Task[None] | None) -> None:
        if keeper:
            keeper.cancel()
            await asyncio.wait([keeper])
        if not lease:
            return
        if not self.retired and self.composition and (cause := lease.sandbox.cause):
            self.failure = cause
            self._log.warning("sandbox_ended", cause=cause)
        try:
            if live:
                await live.aclose()
        finally:
            await self._provisioner.release(lease)
        self._log.info("session_stopped")


async def _resolved(wanted: Composition | Callable[[], Composition]) -> Composition:
    return await in_spare_thread(wanted) if callable(wanted) else wanted
