"""Brings each request to the worker that owns its session, and takes over the sessions of one that has died."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

from starlette.types import ASGIApp, Receive, Scope, Send

from plugbox.api.cluster.forwarding import Forwarder, Interrupted, NotDelivered, hops_of
from plugbox.api.cluster.locating import locate
from plugbox.api.cluster.peers import Peers
from plugbox.api.service import Service
from plugbox.errors import OwnerLost, SandboxError, SessionBusy, ShuttingDown
from plugbox.log import log
from plugbox.sandbox.kubernetes.heartbeat import Peer
from plugbox.sessions.cluster.registry import ClusterRegistry
from plugbox.worker.background import Start, background
from plugbox_bridge.urls import authority

#: The first worker may go by an owner that it remembers. The second asks the cluster.
_MOST_HOPS = 2
_RETRY_SECONDS = 0.5


@asynccontextmanager
async def open_routing(service: Service, port: int) -> AsyncIterator[Callable[[ASGIApp], ASGIApp]]:
    """Join the cluster. Gives the middleware that routes this worker's requests."""
    async with aclosing(Forwarder(service.tls)) as forwarder, background() as start:
        routing = _Routing(service, port, forwarder, start)
        await routing.heartbeat.announce()
        start(routing.collect)
        if service.worker.database.shared:
            service.worker.turns.on_drain.append(lambda: start(routing.hand_over))
        yield lambda app: partial(routing.route, app)


class _Routing:
    """Serves a request here or forwards it, by who owns its session."""

    def __init__(self, service: Service, port: int, forwarder: Forwarder, start: Start) -> None:
        registry = (worker := service.worker).runner.registry
        assert isinstance(registry, ClusterRegistry)
        self._worker, self._registry, self.heartbeat = worker, registry, registry.backend.heartbeat
        if address := worker.settings.kubernetes.address:
            self.heartbeat.url = f"{service.scheme}://{authority(address, port)}"
        self._forwarder, self._peers = forwarder, Peers(self.heartbeat, start)
        self._serving: Counter[str] = Counter()
        #: The sessions that this worker has given up while it drains.
        self._handed_over: set[str] = set()
        self._start = start
        if worker.database.shared:
            worker.turns.owns = registry.ownership.holds

    async def route(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        session_id, receive = await locate(scope, receive)
        if session_id is None:
            return await app(scope, receive, send)
        self._serving[session_id] += 1
        try:
            if not await self._forwarded(session_id, scope, receive, send):
                await app(scope, receive, send)
        finally:
            self._serving[session_id] -= 1
            if not self._serving[session_id]:
                del self._serving[session_id]
                if self._looks_unused(session_id):
                    self._start(partial(self._release_if_absent, session_id))

    async def _forwarded(self, session_id: str, scope: Scope, receive: Receive, send: Send) -> bool:
        """False if the session is this worker's. An owner that takes no connection is waited out."""
        deadline, hops = time.monotonic() + 2 * self.heartbeat.seconds, hops_of(scope)
        ownership = self._registry.ownership
        if session_id in self._handed_over and ownership.holds(session_id):  # It is being stopped.
            raise ShuttingDown
        owner = None if hops or ownership.holds(session_id) else self._peers.recall(session_id)
        while owner := owner or await ownership.take(session_id, self._arrive):
            if not owner.url:
                raise SessionBusy(
                    f"Session `{session_id}` is in use by a command, or by a worker with no kubernetes.address. "
                    f"If that has died, the session is free within {self.heartbeat.seconds} s."
                )
            if hops >= _MOST_HOPS:
                raise OwnerLost(session_id, "is changing")
            try:
                await self._forward(session_id, owner, scope, receive, send)
                return True
            except NotDelivered:
                if time.monotonic() > deadline:
                    raise OwnerLost(session_id, "is alive, but takes no connection from this one") from None
            owner = None
            await asyncio.sleep(_RETRY_SECONDS)
        return False

    async def _forward(self, session_id: str, owner: Peer, scope: Scope, receive: Receive, send: Send) -> None:
        assert owner.url
        if owner.url == self.heartbeat.url:  # An earlier process at this address, whose Lease has yet to expire.
            raise NotDelivered
        try:
            async with self._peers.relying_on(owner, session_id):
                await self._forwarder.forward(owner.url, scope, receive, send)
        except (Interrupted, TimeoutError):
            raise OwnerLost(session_id, "was lost during the request, which may have had its effect") from None

    async def _arrive(self, session_id: str) -> None:
        """This worker may have owned the session before another did."""
        worker = self._worker
        if (
            worker.turns.draining and worker.database.shared
        ):  # The caller tries again, and a worker that stays takes it.
            raise ShuttingDown
        session = worker.runner.session(session_id)
        await worker.leave(session_id)
        await session.stop()
        await self._registry.clear_folder(session_id)
        await worker.take_over(session_id)
        if await self._registry.find(session_id):
            self._registry.make_folder(session_id)
            session.log.info("session_taken_over")

    def _looks_unused(self, session_id: str) -> bool:
        if session_id in self._serving or not self._registry.ownership.holds(session_id):
            return False
        # A session that exists has a folder here, and so has a turn that was refused.
        return not self._registry.folder(session_id).exists()

    async def _release_if_absent(self, session_id: str) -> None:
        """A request for a session that does not exist must leave no Lease."""
        with suppress(SandboxError):
            if not await self._registry.find(session_id) and self._looks_unused(session_id):
                await self._registry.ownership.release(session_id)

    async def hand_over(self) -> None:
        """Give up each session as soon as it is idle, so that it need not wait for other sessions' turns to end."""

        async def give_up(session_id: str) -> None:
            if session_id not in self._serving and not self._worker.turns.running_in(session_id):
                self._handed_over.add(session_id)
                with suppress(SandboxError):  # Then it is free once this worker has stopped.
                    await self._worker.leave(session_id)
                    await self._worker.runner.session(session_id).stop()
                    await self._registry.ownership.release(session_id)

        while True:
            await asyncio.gather(*map(give_up, self._registry.ownership.held))
            await asyncio.sleep(_RETRY_SECONDS)

    async def collect(self) -> None:
        while True:
            await asyncio.sleep(self.heartbeat.seconds)
            try:
                await self._registry.backend.collect()
                await self._registry.collect()
            except SandboxError as error:
                log.warning("orphans_kept", reason=error.message)
