"""The sessions whose sandboxes run, and the limit on their number."""

import asyncio
import os
from collections.abc import Callable
from math import inf
from typing import Protocol

from plugbox.errors import AtCapacity

#: A start that takes longer is waiting for something else than the CPU, and no longer holds others back.
_START_SECONDS = 0.5


class RunningSession(Protocol):
    """A session, as far as its place among the running ones goes."""

    @property
    def idle_since(self) -> float | None: ...

    @property
    def stopping(self) -> bool: ...

    async def stop_if_idle(self) -> None: ...


class Capacity:
    """Counts the running sandboxes, and makes room for a new one."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._starting = asyncio.Semaphore(max(2, os.cpu_count() or 1))
        self.members: set[RunningSession] = set()
        #: Those whose place a newcomer waits for.
        self._awaited: set[RunningSession] = set()

    async def turn_to_start(self) -> Callable[[], None]:
        """Wait until few sandboxes are starting, so that a burst leaves the running ones their share of the CPU.

        Call what this returns when the start is over.
        """
        await self._starting.acquire()

        def end() -> None:
            if not timer.cancelled():
                timer.cancel()
                self._starting.release()

        timer = asyncio.get_running_loop().call_later(_START_SECONDS, end)
        return end

    async def admit(self, newcomer: RunningSession) -> None:
        """Make room by waiting for a session that is stopping, or else by stopping the one idle for longest."""
        while len(self.members) >= self._limit:
            idle = {
                each: since
                for each in self.members - self._awaited
                if (since := -inf if each.stopping else each.idle_since) is not None
            }
            if not idle:
                raise AtCapacity(f"All {self._limit} sandboxes are busy; try again shortly.", retry_after_ms=1000)
            oldest = min(idle, key=idle.__getitem__)
            self._awaited.add(oldest)
            try:
                await oldest.stop_if_idle()
            finally:
                self._awaited.discard(oldest)
        self.members.add(newcomer)
