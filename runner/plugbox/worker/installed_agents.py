"""Finds out which agents' programs a sandbox has."""

import asyncio
import os
import time
from contextlib import suppress

from plugbox.agents import catalogue
from plugbox.errors import SessionNotFound
from plugbox.sessions.runner import Runner
from plugbox.tasks import uninterrupted

_FRESH_SECONDS = 300
_SCRIPT = 'for name; do command -v "$name" >/dev/null && echo "$name"; done'


class InstalledAgents:
    """Asks a sandbox, since only that shows what an image has, and remembers the answer for five minutes."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._lock = runner, asyncio.Lock()
        self._names: set[str] = set()
        self._until = 0.0

    async def names(self) -> set[str]:
        async with self._lock:
            if time.monotonic() > self._until:
                self._names, self._until = await self._ask(), time.monotonic() + _FRESH_SECONDS
        return self._names

    async def _ask(self) -> set[str]:
        commands = await asyncio.to_thread(lambda: {name: catalogue.find(name).commands for name in catalogue.names()})
        session = self._runner.session(f"agents-{os.urandom(4).hex()}@0")  # No principal's name starts with a digit.
        try:
            done = await session.exec(
                ["sh", "-c", _SCRIPT, "sh", *(it for own in commands.values() for it in own)], seconds=30
            )
        finally:
            with suppress(SessionNotFound):
                await uninterrupted(self._runner.remove(session.id))
        found = set(done.stdout.decode(errors="replace").split())
        return {name for name, own in commands.items() if not found.isdisjoint(own)}
