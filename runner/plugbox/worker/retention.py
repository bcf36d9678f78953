"""Deletes what a worker no longer needs: packages that nothing uses and, if the operator says so, old sessions."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from plugbox.errors import PlugboxError
from plugbox.log import log
from plugbox.plugins.packages.store import Store
from plugbox.sessions.runner import Runner
from plugbox.worker.configurations import read_stored
from plugbox.worker.harnesses import Harnesses

_PERIOD_SECONDS = 3600


class Retention:
    def __init__(
        self, runner: Runner, store: Store, harnesses: Harnesses, remove: Callable[[str], Awaitable[None]]
    ) -> None:
        self._runner, self._store, self._harnesses, self._remove = runner, store, harnesses, remove
        self._seconds = runner.settings.worker.retention_seconds

    async def run(self) -> None:
        """Sweep now, and then every hour, or more often for a short retention."""
        while True:
            try:
                await self._sweep()
            except (PlugboxError, OSError) as error:
                log.warning("sweep_failed", cause=str(error))
            await asyncio.sleep(min(_PERIOD_SECONDS, (self._seconds or _PERIOD_SECONDS * 4) / 4))

    async def _sweep(self) -> None:
        records = await self._runner.sessions()
        if self._seconds:
            for record in records:
                if record.used < time.time() - self._seconds:
                    await self._expire(record.id, time.time() - self._seconds)

        def collect() -> int:
            in_use = [read_stored(self._runner.registry.folder(record.id)) for record in records]
            in_use += [harness.configuration for harness in self._harnesses.all()]
            return self._store.collect(digest for stored in in_use for digest in stored.digests)

        if removed := await asyncio.to_thread(collect):
            log.info("packages_collected", count=removed)

    async def _expire(self, session_id: str, before: float) -> None:
        session = self._runner.session(session_id)
        record = await self._runner.registry.find(session_id)  # It may have been used since it was listed.
        if record and record.used < before and not (session.running or session.claimed):
            try:
                await self._remove(session_id)
                session.log.info("session_expired")
            except PlugboxError as error:
                session.log.warning("session_not_expired", cause=error.message)
