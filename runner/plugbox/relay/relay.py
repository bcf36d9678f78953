"""The relay: one MCP server, shared among any number of clients, through all its restarts."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from msgspec import UNSET

from plugbox.relay import handshake, revisions
from plugbox.relay.audit import Audit
from plugbox.relay.client import Call, Client
from plugbox.relay.fanout import Fanout
from plugbox.relay.input_required import Rounds
from plugbox.relay.link import until
from plugbox.relay.peer import Peer
from plugbox.relay.tools import Tools
from plugbox.relay.upstream import Upstream
from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import Malformed, Message

#: How long a probe waits for a start, and a new handshake for other calls to end. Codex and Goose give up at 10 s.
PATIENCE_SECONDS = 5.0
#: How long a handshake waits for a new client's first message, whose capabilities could otherwise cost a restart.
FIRST_MESSAGE_SECONDS = 0.25
MAX_TASKS = 1024

_TOOLS_CHANGED = "notifications/tools/list_changed"
#: These are not forwarded, because the relay makes the handshake and answers for the roots.
_OWN_NOTIFICATIONS = ("notifications/initialized", "notifications/roots/list_changed")


class Relay:
    """Routes clients' calls to one server and its answers back. Calls are held, in order, while there is no server."""

    def __init__(self, name: str, message_bytes: int, audit: Audit, on_tools: Callable[[], None]) -> None:
        self.name, self.message_bytes = name, message_bytes
        self.changed = asyncio.Event()
        self.tools = Tools(on_tools)
        #: When a request last ended, by `time.monotonic`.
        self.last_used = time.monotonic()
        #: Called whenever a call is held for lack of a server.
        self.on_held: Callable[[], None] = lambda: None
        self._rounds = Rounds(self._reply, lambda call: self._cancel(call, {}))
        self.fanout = Fanout(self._rounds.interrupt)
        self._audit = audit
        #: The server's latest run, and whether it takes calls now.
        self._server: Upstream | None = None
        self._serving = False
        self._failure: str | None = None
        self._held: dict[Call, asyncio.TimerHandle | None] = {}
        #: By `Call.number`: the calls that the server has, and answered ones whose task may still report progress.
        self._in_flight: dict[int, Call] = {}
        self._task_calls: dict[int, Call] = {}
        self._numbers = count(1)
        #: The capabilities for the next handshake, and the features that the last one declared.
        self._wanted: dict[str, Any] = {"roots": {}}
        self._declared: frozenset[str] = frozenset()

    @property
    def busy(self) -> bool:
        return bool(self._held or self._in_flight)

    @property
    def agent_clients(self) -> int:
        return sum(client.agent for client in self.fanout.clients)

    def connect(self, *, agent: bool = False) -> Client:
        client = Client(self, agent=agent)
        self.fanout.clients.append(client)
        self.changed.set()
        return client

    def disable(self, names: frozenset[str]) -> bool:
        """Set the disabled tools, and return whether that changed the list."""
        if changed := self.tools.disable(names):
            self.fanout.announce(_TOOLS_CHANGED)
        return changed

    # The server's side

    async def open(self, peer: Peer) -> Upstream:
        """Make the handshake with a server that has just started, and list its tools."""
        peer.on_message = partial(self._from_server, peer)
        with suppress(TimeoutError):
            async with asyncio.timeout(FIRST_MESSAGE_SECONDS):
                await until(self.changed, lambda: all(it.has_sent or it.agent for it in self.fanout.clients))
        self._declared = revisions.features(self._wanted)
        server = await handshake.greet(peer, self._wanted, self.fanout.ask)
        await self.tools.load(server)
        return server

    async def serve(self, server: Upstream) -> None:
        """Pass messages on. This returns when a client needs a new handshake and no call is in flight."""
        server.watch(self.fanout.resources())
        server.set_level(self.fanout.level())
        for method in revisions.announced_lists(server.greeting.capabilities):
            self.fanout.announce(method)
        self._server, self._serving = server, True
        async with asyncio.TaskGroup() as group:
            following = group.create_task(self.tools.follow(server, partial(self.fanout.announce, _TOOLS_CHANGED)))
            maintaining = group.create_task(server.maintain())
            try:
                self._release()
                await until(self.changed, lambda: self._held and not self._in_flight)
            finally:
                self._serving = False
                following.cancel()
                maintaining.cancel()

    def room(self) -> Awaitable[None] | None:
        """Return something to wait for while every client is behind. One slow client among others holds up nobody."""
        return until(self.changed, lambda: not self._all_behind()) if self._all_behind() else None

    def lose(self, cause: str) -> None:
        """Fail the calls of a server that has ended, since they may have run. Held calls wait for the next."""
        self.fanout.withdraw_questions()
        self._task_calls.clear()
        for call in list(self._in_flight.values()):
            self._finish(call, jsonrpc.failure(jsonrpc.UNAVAILABLE, f"The MCP server {self.name!r} stopped: {cause}"))

    def refuse(self, cause: str | None) -> None:
        """Fail every request with this cause from now on; with None, hold them again."""
        self._failure = cause
        if cause:
            self._release()
            for client in self.fanout.clients:
                self._end_listens(client)

    def close(self) -> None:
        """Give each client the end of its messages."""
        self._rounds.close()
        for client in list(self.fanout.clients):
            client.end_input()

    def _all_behind(self) -> bool:
        clients = self.fanout.clients
        return bool(self._serving and clients and clients[0].behind and all(client.behind for client in clients))

    def _from_server(self, peer: Peer, message: Message) -> None:
        if message.id is not UNSET and message.id is not None:
            # stdio does not say which call caused a request, so the newest is tried first.
            calls, reply = [*reversed(self._in_flight.values())], partial(peer.answer, message.id)
            self.fanout.ask(calls, message.method or "", message.params, reply, message.id)
            return
        if message.method == _TOOLS_CHANGED:
            self.tools.outdate()
        with suppress(Malformed):  # Nobody waits for a notification, so there is nobody to tell that it is unreadable.
            if message.method != "notifications/progress":
                self.fanout.notify(message)
            elif token := jsonrpc.read((params := jsonrpc.members(message.params)).get("progressToken"), int):
                call = self._in_flight.get(token) or self._task_calls.get(token)
                if call and call.progress_token:
                    message.params = jsonrpc.raw(params | {"progressToken": call.progress_token})
                    call.client.tell(message)

    # The clients' side: the `Endpoint` protocol

    def accept(self, call: Call, message: Message) -> None:
        client = call.client
        if not client.has_sent:
            client.has_sent = True
            self.changed.set()
        try:
            call.parse(message)
        except Malformed as error:
            self._reject(call, error)
            return
        if call.id is UNSET and call.method == "notifications/cancelled":
            if cancelled := call.cancels():
                self._cancel(cancelled, call.params)
        elif call.id is not UNSET or call.method not in _OWN_NOTIFICATIONS:
            self._offer(call)

    def answered(self, client: Client, answer: Message) -> bool:
        return self.fanout.answered(client, answer)

    async def drain(self, client: Client) -> None:
        if self._server and self._serving:
            await self._server.peer.link.drain()

    def caught_up(self, client: Client) -> None:
        self.changed.set()

    def input_ended(self, client: Client) -> None:
        client.has_sent = True
        self.fanout.fail_questions_to(client)
        self._end_listens(client)
        self.changed.set()

    def disconnect(self, client: Client) -> None:
        self.fanout.clients.remove(client)
        for call in [*client.calls.values(), *(call for call in self._held if call.client is client)]:
            self._cancel(call, {"reason": jsonrpc.raw("The client has left.")})
        if self._server and self._serving and client.resources:
            self._server.watch(self.fanout.resources())

    # A call's way: offered, perhaps held, dispatched, finished

    def _offer(self, call: Call) -> None:
        client, server = call.client, self._server if self._serving else None
        declares = not client.agent and (call.revision is not None or call.method == "initialize")
        needs_handshake = (
            declares and not client.takes_any_handshake and not revisions.features(call.capabilities) <= self._declared
        )
        if self._failure:
            reason = f"The MCP server {self.name!r} is not running: {self._failure}"
            self._finish(call, jsonrpc.failure(jsonrpc.UNAVAILABLE, reason))
        elif answer := handshake.at_once(call, forward_ping=bool(server and not server.stateless)):
            self._finish(call, answer)
        elif server and not client.held_bytes and (server.stateless or not needs_handshake):
            try:
                self._dispatch(call, server)
            except Malformed as error:
                self._reject(call, error)
        else:
            if declares:
                self._wanted = revisions.merged(self._wanted, call.capabilities)
            timed = call.method == "server/discover" or (server and needs_handshake)
            later = asyncio.get_running_loop().call_later
            self._held[call] = later(PATIENCE_SECONDS, self._stop_waiting, call) if timed else None
            client.held_bytes += call.weight
            self.changed.set()
            if not server:
                self.on_held()

    def _stop_waiting(self, call: Call) -> None:
        if self._serving:
            call.client.takes_any_handshake = True
            self._release()
        elif call.method == "server/discover":
            self._unhold(call)
            self._finish(call, handshake.use_initialize("is still starting"))

    def _release(self) -> None:
        held = list(self._held)
        for call in held:
            self._unhold(call)
        for call in held:
            self._offer(call)

    def _unhold(self, call: Call) -> None:
        if timer := self._held.pop(call):
            timer.cancel()
        call.client.held_bytes -= call.weight
        call.client.changed.set()

    def _dispatch(self, call: Call, server: Upstream) -> None:
        if server.peer.ignores_input(self._in_flight.values()):
            raise Malformed("the server does not read its input", jsonrpc.UNAVAILABLE)
        if call.client.agent:
            self.tools.restore_name(call)
        if self.tools.disabled:
            self.tools.check(call)
        if call.id is UNSET:
            if call.tool is not None:  # Some servers would run it, with an outcome that nobody learns.
                raise Malformed("a tool call needs an id", jsonrpc.INVALID_REQUEST)
            server.forward(call, lambda _: None)
            return
        if call.revision:
            if self._rounds.resume(call):
                return
            if call.method == "subscriptions/listen":
                self.fanout.listen(call, server.greeting.capabilities)
                server.watch(self.fanout.resources())
                if call.client.input_ended:
                    self._end_listens(call.client)
                return
            if call.level:
                server.set_level(self.fanout.level(call.level, server.level))
            call.client.is_stateless |= call.method != "server/discover"
        if call.tool is None and (answer := self._own_answer(call, server)):
            self._finish(call, answer)
            return
        call.number = next(self._numbers)
        self._in_flight[call.number] = call
        if call.progress_token and "task" in call.params:
            self._task_calls[call.number] = call
            if len(self._task_calls) > MAX_TASKS:
                del self._task_calls[next(iter(self._task_calls))]
        server.forward(call, partial(self._finish, call))

    def _own_answer(self, call: Call, server: Upstream) -> Message | None:
        """Return the answer to a request that the relay can settle itself, or None if the server must."""
        client = call.client
        match call.method:
            case "server/discover":
                return handshake.discovered(call, server.greeting)
            case "initialize":
                return handshake.initialized(call, server.greeting)
            case "tools/list" if not client.has_listed:
                # Only the first: a client that asks again may know of a change that the server did not announce.
                client.has_listed = True
                return None if call.params.get("cursor", jsonrpc.NULL) != jsonrpc.NULL else self.tools.remembered()
            case "resources/subscribe" | "resources/unsubscribe":
                uri, subscribes = call.text("uri"), call.method == "resources/subscribe"
                self.fanout.subscribe(client, uri) if subscribes else client.resources.discard(uri)
                wanted = self.fanout.resources()
                if server.stateless or (not subscribes and uri in wanted):
                    server.watch(wanted)
                    return jsonrpc.success({})
                server.watched = wanted
            case "logging/setLevel":
                self.fanout.set_level(call)
                if server.stateless:
                    return jsonrpc.success({})
                server.level = self.fanout.level()
                call.params["level"] = jsonrpc.raw(server.level)
        return None

    def _end_listens(self, client: Client) -> None:
        for request in list(client.listens):
            self._finish(client.calls[request], revisions.end_of_listen(request))

    def _reject(self, call: Call, error: Malformed) -> None:
        call.refused = True
        self._finish(call, jsonrpc.failure(error.code, f"The request was refused: {error}."))

    def _cancel(self, call: Call, params: jsonrpc.Members) -> None:
        if was_held := call in self._held:
            self._unhold(call)
        elif self._server:
            self._server.cancel(call, params)
        self._finish(call, None)
        if was_held and self._serving and not call.client.closed:
            self._release()

    def _finish(self, call: Call, answer: Message | None) -> None:
        if call.done:
            return
        call.done = True
        self.last_used = time.monotonic()
        if self._in_flight.pop(call.number, None) and self._held:
            self.changed.set()
        if call.revision and call.id is not UNSET and call.client.listens.pop(call.id, None) and self._server:
            self._server.watch(self.fanout.resources())
        if not (call.revision and self._rounds.keeps(call, answer)):
            self._reply(call, answer)
        if call.tool is not None:
            self._audit.note(call, answer)

    def _reply(self, call: Call, answer: Message | None) -> None:
        try:
            if answer and call.method == "tools/list":
                answer = self.tools.as_shown(answer, call.client)
            if answer and self._server:
                answer = handshake.translated(call, answer, self._server.greeting)
        except Malformed as error:
            answer = jsonrpc.failure(jsonrpc.INTERNAL_ERROR, f"The server's answer cannot be read: {error}.")
        call.client.reply(call, answer)
