"""The relay: one MCP server, shared among any number of clients, through all its restarts."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from msgspec import UNSET, Raw

from plugbox.errors import PlugboxError, ServerFailed
from plugbox.gate.credentials.secrets import Secrets
from plugbox.relay import handshake, revisions
from plugbox.relay.audit import Audit
from plugbox.relay.client import Call, Client
from plugbox.relay.fanout import Fanout
from plugbox.relay.input_required import Rounds
from plugbox.relay.intercept import AgentView, Interceptor
from plugbox.relay.link import until
from plugbox.relay.peer import Peer, as_number
from plugbox.relay.redaction import Redactor
from plugbox.relay.snapshot import OTHER_LISTS, Snapshot, first_pages
from plugbox.relay.tools import Tools
from plugbox.relay.upstream import Greeting, Upstream
from plugbox.tasks import Tasks, task_group
from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import Malformed, Message

#: How long a probe waits for a start. Codex and Goose give up at 10 s.
PATIENCE_SECONDS = 5.0
#: How long a handshake waits for a new client's first message, whose capabilities could otherwise cost a restart.
FIRST_MESSAGE_SECONDS = 0.25
MAX_TASKS = 1024

_TOOLS_CHANGED = "notifications/tools/list_changed"
#: These are not forwarded, because the relay makes the handshake and answers for the roots.
_OWN_NOTIFICATIONS = ("notifications/initialized", "notifications/roots/list_changed")


class Relay:
    """Routes clients' calls to one server and its answers back. Calls are held, in order, while there is no server."""

    def __init__(
        self, name: str, message_bytes: int, audit: Audit, on_tools: Callable[[], None], secrets: Secrets | None = None
    ) -> None:
        self.name, self.message_bytes = name, message_bytes
        self.changed = asyncio.Event()
        self._redactor = Redactor(secrets or Secrets())
        self.tools = Tools(name, self._redactor, self._tools_changed)
        #: What the server said of itself, in this run, an earlier one or a snapshot. None while it is unknown.
        self.greeting: Greeting | None = None
        #: When a request last ended, by `time.monotonic`.
        self.last_used = time.monotonic()
        #: Called whenever a call comes while there is no server.
        self.on_held: Callable[[], None] = lambda: None
        #: Called before a request is refused for a failure, which it may end with `refuse(None)`.
        self.on_refusing: Callable[[], None] = lambda: None
        self._rounds = Rounds(self._reply, lambda call: self._cancel(call, {}))
        self.fanout = Fanout(self._rounds.interrupt)
        self._audit, self._on_tools = audit, on_tools
        self._on_listed: Callable[[bytes], None] | None = None
        #: The first pages of the other lists, once they have been read or recalled.
        self._pages: dict[str, Raw] | None = None
        self._interceptions = Tasks()
        #: The server's latest run, and whether it takes calls now.
        self._server: Upstream | None = None
        self._serving = False
        self._failure: str | None = None
        self._stand_in: Greeting | None = None
        self._held: dict[Call, asyncio.TimerHandle | None] = {}
        #: By `Call.number`: the calls that the server has, and answered ones whose task may still report progress.
        self._in_flight: dict[int, Call] = {}
        self._task_calls: dict[int, Call] = {}
        self._numbers = count(1)
        #: The capabilities for the next handshake, and the features that the running server's declared.
        self._wanted: dict[str, Any] = {"roots": {}}
        self._declared: frozenset[str] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._held or self._in_flight)

    @property
    def is_awaited(self) -> bool:
        """Whether the server is still to say what it offers, and has not failed."""
        return not (self.greeting or self._failure)

    @property
    def agent_clients(self) -> int:
        return sum(client.agent for client in self.fanout.clients)

    def connect(self, view: AgentView | None = None) -> Client:
        """Add a client. An agent CLI has a `view`."""
        return self.attach(Client(self, view))

    def attach(self, client: Client) -> Client:
        self.fanout.clients.append(client)
        self.changed.set()
        return client

    def disable(self, names: frozenset[str]) -> bool:
        """Set the disabled tools, and return whether that changed the list."""
        if changed := self.tools.disable(names):
            self.fanout.announce(_TOOLS_CHANGED)
        return changed

    # Remembered lists

    def recall(self, data: bytes | None, on_listed: Callable[[bytes], None] | None = None) -> None:
        """Answer handshakes and lists from a `snapshot` until the server is ready; with None, make them wait.

        `on_listed` gets a new snapshot after each start, and after each change of the server's tools.
        """
        self._on_listed = on_listed
        if self._serving:
            return
        before, snapshot = self.tools.definitions(), jsonrpc.read(data, Snapshot)
        self.greeting, self._pages = (snapshot.greeting, snapshot.pages) if snapshot else (None, None)
        if snapshot:
            for kind in snapshot.greeting.capabilities.keys() & {"prompts", "resources"}:
                snapshot.greeting.capabilities[kind]["listChanged"] = True
            self.tools.recall(snapshot.tools)
            if self.tools.definitions() != before:
                self.fanout.announce(_TOOLS_CHANGED)
            self._release()
        self._on_tools()

    def snapshot(self) -> bytes | None:
        """Return the running server's greeting and lists, disabled tools included; None if its listing failed."""
        if not (self._serving and self.greeting and self.tools.is_whole):
            return None
        return jsonrpc.encode(Snapshot(1, self.greeting, self.tools.definitions(), self._pages or {}))

    async def full_snapshot(self) -> bytes | None:
        """Return a `snapshot` with the server's present prompts and resources. The caller bounds the wait."""
        if self._server and self._serving:
            before, self._pages = self._pages or {}, await first_pages(self._server)
            for kind in {OTHER_LISTS[it][0] for it, page in before.items() if self._pages.get(it) != page}:
                self.fanout.announce(f"notifications/{kind}/list_changed")
        return self.snapshot()

    async def _compare_pages(self) -> None:
        """Announce the remembered prompts and resources that have turned out different."""
        if self._pages is not None or self._on_listed:
            await self.full_snapshot()
            self._report_snapshot()

    def _tools_changed(self) -> None:
        self._on_tools()
        self._report_snapshot()

    def _report_snapshot(self) -> None:
        if self._on_listed and (data := self.snapshot()):
            self._on_listed(data)

    def _remembered_answer(self, call: Call, greeting: Greeting) -> Message | None:
        """Return the answer to a request that needs only what is known of a server that is not ready."""
        if call.params.get("cursor", jsonrpc.NULL) != jsonrpc.NULL or call.id is UNSET:
            return None
        match call.method:
            case "server/discover":
                return handshake.discovered(call, greeting)
            case "initialize":
                return handshake.initialized(call, greeting)
            case "tools/list":
                return jsonrpc.success({"tools": self.tools.kept(call.client)})
            case "logging/setLevel" if jsonrpc.read(call.params.get("level"), str) in revisions.LEVELS:
                self.fanout.set_level(call)
                return jsonrpc.success({})
        if page := (self._pages or {}).get(call.method):
            return Message(result=page)
        # Some clients ask for every list, and use no tool until each has its answer.
        if call.method in OTHER_LISTS and OTHER_LISTS[call.method][0] not in greeting.capabilities:
            return jsonrpc.failure(jsonrpc.METHOD_NOT_FOUND, f"The server does not offer {call.method}.")
        return None

    # The server's side

    async def open(self, peer: Peer) -> Upstream:
        """Make the handshake with a server that has just started, and list its tools."""
        peer.on_message, peer.redactor = partial(self._from_server, peer), self._redactor
        self._declared = None
        with suppress(TimeoutError):
            async with asyncio.timeout(FIRST_MESSAGE_SECONDS):
                await until(self.changed, lambda: all(it.has_sent or it.agent for it in self.fanout.clients))
        self._declared = revisions.features(self._wanted)
        server = await handshake.greet(peer, self._wanted, self.fanout.ask)
        remembered = self.tools.definitions()
        await self.tools.load(server)
        self.greeting = server.greeting
        if self._server:
            for method in revisions.announced_lists(server.greeting.capabilities):
                self.fanout.announce(method)
        elif self.tools.definitions() != remembered:
            self.fanout.announce(_TOOLS_CHANGED)
        return server

    async def serve(self, server: Upstream) -> None:
        """Pass messages on. This returns when a client needs a new handshake, and the server is unused."""
        server.watch(self.fanout.resources())
        server.set_level(self.fanout.level())
        self._server, self._serving = server, True
        async with task_group() as group:
            following = self.tools.follow(server, partial(self.fanout.announce, _TOOLS_CHANGED))
            tasks = [group.create_task(it) for it in (following, server.maintain(), self._compare_pages())]
            try:
                self._release()
                await until(self.changed, lambda: not self._serving)
            finally:
                self._serving = False
                for task in tasks:
                    task.cancel()

    def room(self) -> Awaitable[None] | None:
        """Return something to wait for while every client is behind. One slow client among others holds up nobody."""
        return until(self.changed, lambda: not self._all_behind()) if self._all_behind() else None

    def lose(self, cause: str) -> None:
        """Fail the calls of a server that has ended, since they may have run. Held calls wait for the next."""
        self.fanout.withdraw_questions()
        self._task_calls.clear()
        self._declared = None
        for call in list(self._in_flight.values()):
            self._finish(call, jsonrpc.failure(jsonrpc.UNAVAILABLE, f"The MCP server {self.name!r} stopped: {cause}"))

    def refuse(self, cause: str | None, *, stay_open: bool = False) -> None:
        """Fail every request with this cause from now on; with None, hold them again.

        With `stay_open`, clients can still connect and get empty lists, so they need no restart once the cause is gone.
        """
        self._failure, self._stand_in = cause, handshake.stand_in(cause) if cause and stay_open else None
        if cause:
            self.greeting, self._pages = None, None
            if stay_open:
                self.tools.recall([])
                self._pages = {method: jsonrpc.raw({member: []}) for method, (_, member) in OTHER_LISTS.items()}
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
            else:
                params = jsonrpc.members(message.params)
                token = as_number(jsonrpc.read_small(params.get("progressToken"), object))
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
        if call.tool is not None:
            self._audit.begin(call, self.name)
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
        needs_handshake = self._note_capabilities(call)
        if self._failure and call.id is not UNSET:
            self.on_refusing()
        server = self._server if self._serving else None
        if self._failure:
            answer = self._stand_in and (handshake.at_once(call) or self._remembered_answer(call, self._stand_in))
            reason = f"The MCP server {self.name!r} is not running: {self._failure}"
            self._finish(call, answer or jsonrpc.failure(jsonrpc.UNAVAILABLE, reason))
        elif answer := handshake.at_once(call, forward_ping=bool(server and not server.stateless)):
            self._finish(call, answer)
        elif not server:
            known = None if needs_handshake else self.greeting
            if known and (answer := self._remembered_answer(call, known)):
                self._finish(call, answer)
            else:
                self._hold(call)
            self.on_held()
        elif needs_handshake and not (server.stateless or server.has_run_tools or self._in_flight):
            self._serving = False  # `serve` returns. A server that has run a tool may hold its results in memory.
            self._hold(call)
        else:
            try:
                self._dispatch(call, server)
            except Malformed as error:
                self._reject(call, error)

    def _note_capabilities(self, call: Call) -> bool:
        """Add what a call's client can do to the next handshake, and return whether the present one lacks some."""
        if call.client.agent or (call.revision is None and call.method != "initialize"):
            return False
        is_new = not revisions.features(call.capabilities) <= (self._declared or frozenset())
        if is_new or not self._serving:
            self._wanted = revisions.merged(self._wanted, call.capabilities)
        return is_new and self._declared is not None

    def _hold(self, call: Call) -> None:
        later = asyncio.get_running_loop().call_later
        self._held[call] = (
            later(PATIENCE_SECONDS, self._refuse_probe, call) if call.method == "server/discover" else None
        )
        call.client.held_bytes += call.weight
        self.changed.set()

    def _refuse_probe(self, call: Call) -> None:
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
        self.tools.admit(call)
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
        server.has_run_tools |= call.tool is not None
        if call.progress_token and "task" in call.params:
            self._task_calls[call.number] = call
            if len(self._task_calls) > MAX_TASKS:
                del self._task_calls[next(iter(self._task_calls))]
        view = call.client.view
        if view and view.interceptor and call.tool is not None and view.interceptor.wants(call.tool):
            call.interception = self._interceptions.start(self._intercept(call, server, view.interceptor))
        else:
            server.forward(call, partial(self._finish, call))

    async def _intercept(self, call: Call, server: Upstream, interceptor: Interceptor) -> None:
        params, meta = call.params, call.meta

        async def proceed(arguments: dict[str, Any]) -> dict[str, Any]:
            answers: asyncio.Queue[Message] = asyncio.Queue()
            call.params, call.meta = params | {"arguments": jsonrpc.raw(arguments)}, meta
            server.forward(call, answers.put_nowait)
            answer = await answers.get()
            if (result := jsonrpc.read(answer.result, dict[str, Any])) is None:
                problem = jsonrpc.problem(answer)
                raise ServerFailed(problem.message, server=self.name, rpc_code=problem.code)
            return result

        answer = jsonrpc.failure(jsonrpc.INTERNAL_ERROR, "A hook around this call has failed.")
        try:
            given = params.get("arguments", jsonrpc.NULL)
            if (arguments := {} if given == jsonrpc.NULL else jsonrpc.read(given, dict[str, Any])) is None:
                answer = jsonrpc.failure(
                    jsonrpc.INVALID_PARAMS, "The request was refused: `arguments` must be an object."
                )
            else:
                answer = jsonrpc.success(await interceptor(call.tool or "", arguments, proceed))
        except PlugboxError as error:
            answer = jsonrpc.failure(error.detail.get("rpc_code", jsonrpc.INTERNAL_ERROR), error.message)
        finally:
            call.interception = None
            self._finish(call, answer)

    def _own_answer(self, call: Call, server: Upstream) -> Message | None:
        """Return the answer to a request that the relay can settle itself, or None if the server must."""
        client = call.client
        match call.method:
            case "server/discover":
                return handshake.discovered(call, server.greeting)
            case "initialize":
                return handshake.initialized(call, server.greeting)
            case "tools/list":
                return self.tools.answer(call)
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
        if call in self._held:
            self._unhold(call)
        elif self._server:
            self._server.cancel(call, params)
        self._finish(call, None)

    def _finish(self, call: Call, answer: Message | None) -> None:
        if call.done:
            return
        call.done = True
        if call.interception:
            call.interception.cancel()
        self.last_used = time.monotonic()
        self._in_flight.pop(call.number, None)
        if call.revision and call.id is not UNSET and call.client.listens.pop(call.id, None) and self._server:
            self._server.watch(self.fanout.resources())
        if not (call.revision and self._rounds.keeps(call, answer)):
            self._reply(call, answer)
        if call.tool is not None:
            self._audit.note(call, answer)

    def _reply(self, call: Call, answer: Message | None) -> None:
        try:
            if answer and call.number and call.method == "tools/list":
                answer = self.tools.as_shown(answer, call.client)
            if answer and (greeting := self.greeting or self._stand_in or (self._server and self._server.greeting)):
                answer = handshake.translated(call, answer, greeting)
        except Malformed as error:
            answer = jsonrpc.failure(jsonrpc.INTERNAL_ERROR, f"The server's answer cannot be read: {error}.")
        call.client.reply(call, answer)
