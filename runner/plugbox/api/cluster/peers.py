"""What a worker remembers of the others, so that forwarding a request seldom asks the cluster."""

import asyncio
import time
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from plugbox.errors import SandboxError
from plugbox.sandbox.kubernetes.heartbeat import Heartbeat, Peer
from plugbox.worker.background import Start


class Peers:
    """Remembers each session's owner, and ends the requests to an owner that has died."""

    def __init__(self, heartbeat: Heartbeat, start: Start) -> None:
        self._heartbeat = heartbeat
        #: Each session's owner, and until when that is believed. The oldest comes first.
        self._owners: OrderedDict[str, tuple[Peer, float]] = OrderedDict()
        self._relying: defaultdict[Peer, set[asyncio.Timeout]] = defaultdict(set)
        self._start = start

    def recall(self, session_id: str) -> Peer | None:
        while self._owners and next(iter(self._owners.values()))[1] < time.monotonic():
            self._owners.popitem(last=False)
        return self._owners[session_id][0] if session_id in self._owners else None

    @asynccontextmanager
    async def relying_on(self, owner: Peer, session_id: str) -> AsyncIterator[None]:
        """Raises `TimeoutError` once the owner is dead. One that is paused or cut off closes no connection."""
        if self.recall(session_id) != owner:
            self._owners.pop(session_id, None)
            self._owners[session_id] = owner, time.monotonic() + self._heartbeat.seconds / 2
        if owner not in self._relying:
            self._start(lambda: self._watch(owner))
        waiting = self._relying[owner]
        try:
            async with asyncio.timeout(None) as deadline:
                waiting.add(deadline)
                try:
                    yield
                finally:
                    waiting.discard(deadline)
        except Exception:
            self._owners.pop(session_id, None)
            raise

    async def _watch(self, owner: Peer) -> None:
        while self._relying[owner]:
            await asyncio.sleep(self._heartbeat.seconds / 8)
            with suppress(SandboxError):
                if self._relying[owner] and not await self._heartbeat.find(owner.id):
                    break
        for deadline in self._relying.pop(owner):
            deadline.reschedule(0)
