"""One server, shared among any number of clients, through all its restarts."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import UNSET

from plugbox.relay import handshake, revisions, wire
from plugbox.relay.audit import Audit
from plugbox.relay.call import Call
from plugbox.relay.client import Client
from plugbox.relay.dispatch import Dispatcher
from plugbox.relay.link import until
from plugbox.relay.peer import Peer
from plugbox.relay.upstream import Upstream
from plugbox.relay.wire import Malformed, Message

#: How long a probe waits for a start, and a new handshake for other calls to end. Codex and Goose give up at 10 s.
PATIENCE_SECONDS = 5.0
#: How long a handshake waits for a client that has just connected, whose needs would otherwise cost a second start.
FIRST_WORD_SECONDS = 0.25

_TOOLS_CHANGED = "notifications/tools/list_changed"
#: The relay has made the handshake and keeps the roots.
_OWN_NOTIFICATIONS = ("notifications/initialized", "notifications/roots/list_changed")


class Relay:
    """Holds each client's messages, in order, until there is a server that suits them."""

    def __init__(self, name: str, message_bytes: int, audit: Audit, on_tools: Callable[[], None]) -> None:
        self.name = name
        self.message_bytes = message_bytes
        self.changed = asyncio.Event()
        self.dispatcher = Dispatcher(audit, on_tools, self._landed)
        self.fanout, self.tools = self.dispatcher.fanout, self.dispatcher.tools
        self._server: Upstream | None = None
        self._failure: str | None = None
        self._held: dict[Call, asyncio.TimerHandle | None] = {}
        self._wanted: dict[str, Any] = {"roots": {}}
        self._declared: frozenset[str] = frozenset()

    @property
    def busy(self) -> bool:
        return bool(self._held or self.dispatcher.flight)

    @property
    def last_used(self) -> float:
        """When a request last ended, by `time.monotonic`."""
        return self.dispatcher.last_used

    @property
    def agent_clients(self) -> int:
        return sum(client.agent for client in self.fanout.clients)

    def connect(self, *, agent: bool = False) -> Client:
        client = Client(self, agent=agent)
        self.fanout.clients.append(client)
        self.changed.set()
        return client

    def disable(self, names: frozenset[str]) -> bool:
        """Whether that changes the list of tools."""
        if changed := self.tools.disable(names):
            self._announce(_TOOLS_CHANGED)
        return changed

    async def open(self, peer: Peer) -> Upstream:
        """Make the handshake with a server that has just started."""
        peer.heard = partial(self._heard, peer)
        with suppress(TimeoutError):
            async with asyncio.timeout(FIRST_WORD_SECONDS):
                await until(self.changed, lambda: all(it.has_spoken or it.agent for it in self.fanout.clients))
        self._declared = revisions.features(self._wanted)
        server = await handshake.greet(peer, self._wanted, self.fanout.ask_for)
        await self.tools.load(server)
        return server

    async def serve(self, server: Upstream) -> None:
        """Pass messages on. This returns when a client needs a new handshake and no call is in flight."""
        server.watch(self.fanout.resources())
        server.set_level(self.fanout.level())
        for method in revisions.LIST_CHANGES:
            if server.greeting.capabilities.get(method.split("/")[1], {}).get("listChanged"):
                self._announce(method)
        self._server = self.dispatcher.server = server
        async with asyncio.TaskGroup() as group:
            following = group.create_task(self.tools.follow(server, partial(self._announce, _TOOLS_CHANGED)))
            maintaining = group.create_task(server.maintain())
            try:
                self._release()
                await until(self.changed, lambda: self._held and not self.dispatcher.flight)
            finally:
                self._server = None
                following.cancel()
                maintaining.cancel()

    def room(self) -> Awaitable[None] | None:
        """Something to wait for while every client is behind. One slow client among others holds up nobody."""
        return until(self.changed, lambda: not self._all_behind()) if self._all_behind() else None

    def lose(self, cause: str) -> None:
        """The server has ended. Its calls fail, since they may have run; those that were held wait for the next."""
        self.dispatcher.fail_all(wire.failure(wire.UNAVAILABLE, f"The MCP server {self.name!r} stopped: {cause}"))

    def refuse(self, cause: str | None) -> None:
        """Fail every request with this cause from now on; with None, hold them again."""
        self._failure = cause
        if cause:
            self._release()
            for client in self.fanout.clients:
                self.dispatcher.end_listens(client)

    def close(self) -> None:
        """Give each client the end of its messages."""
        self.dispatcher.rounds.close()
        for client in list(self.fanout.clients):
            client.end_input()

    def accept(self, call: Call, message: Message) -> None:
        client = call.client
        if not client.has_spoken:
            client.has_spoken = True
            self.changed.set()
        try:
            call.parse(message)
        except Malformed as error:
            self.dispatcher.refuse(call, error)
            return
        if call.id is UNSET and call.method == "notifications/cancelled":
            request = wire.read_small(call.params.get("requestId"), object)
            if isinstance(request, int | float | str) and request in client.calls:
                self._cancel(client.calls[request], call.params)
        elif call.id is not UNSET or call.method not in _OWN_NOTIFICATIONS:
            if call.method == "initialize":
                client.capabilities = call.capabilities
            self._offer(call)

    async def drain(self) -> None:
        if self._server:
            await self._server.peer.link.drain()

    def input_ended(self, client: Client) -> None:
        client.has_spoken = True
        self.fanout.give_up_on(client)
        self.dispatcher.end_listens(client)
        self.changed.set()

    def disconnect(self, client: Client) -> None:
        self.fanout.clients.remove(client)
        for call in [*client.calls.values(), *(call for call in self._held if call.client is client)]:
            self._cancel(call, {"reason": wire.raw("The client has left.")})
        if self._server and client.resources:
            self._server.watch(self.fanout.resources())

    def _offer(self, call: Call) -> None:
        client, server = call.client, self._server
        introduces = not client.agent and (call.revision is not None or call.method == "initialize")
        outgrows = introduces and not client.makes_do and not revisions.features(call.capabilities) <= self._declared
        if self._failure:
            reason = f"The MCP server {self.name!r} is not running: {self._failure}"
            self.dispatcher.finish(call, wire.failure(wire.UNAVAILABLE, reason))
        elif answer := handshake.at_once(call, server):
            self.dispatcher.finish(call, answer)
        elif server and not client.held_bytes and (server.stateless or not outgrows):
            self.dispatcher.dispatch(call, server)
        else:
            if introduces:
                self._wanted = revisions.merged(self._wanted, call.capabilities)
            timed = call.method == "server/discover" or (server and outgrows)
            later = asyncio.get_running_loop().call_later
            self._held[call] = later(PATIENCE_SECONDS, self._lose_patience, call) if timed else None
            client.held_bytes += call.weight
            self.changed.set()

    def _lose_patience(self, call: Call) -> None:
        if self._server:
            call.client.makes_do = True
            self._release()
        elif call.method == "server/discover":
            self._unhold(call)
            self.dispatcher.finish(call, handshake.use_initialize("is still starting"))

    def _release(self) -> None:
        held = list(self._held)
        for call in held:
            self._unhold(call)
        for call in held:
            self._offer(call)

    def _unhold(self, call: Call) -> None:
        if call in self._held:
            if timer := self._held.pop(call):
                timer.cancel()
            call.client.held_bytes -= call.weight
            call.client.changed.set()

    def _cancel(self, call: Call, params: wire.Members) -> None:
        was_held = call in self._held
        self._unhold(call)
        self.dispatcher.cancel(call, params)
        if was_held and self._server and not call.client.closed:
            self._release()

    def _landed(self) -> None:
        if self._held:
            self.changed.set()

    def _all_behind(self) -> bool:
        clients = self.fanout.clients
        return bool(self._server and clients and clients[0].behind and all(client.behind for client in clients))

    def _announce(self, method: str) -> None:
        self.fanout.notify(wire.notification(method))

    def _heard(self, peer: Peer, message: Message) -> None:
        if message.id is not UNSET and message.id is not None:
            self.fanout.ask(message.method or "", message.params, partial(peer.answer, message.id), message.id)
            return
        if message.method == _TOOLS_CHANGED:
            self.tools.outdate()
        # Nobody waits for a notification, so one with unreadable parameters has nobody to be reported to.
        with suppress(Malformed):
            self.fanout.notify(message)
