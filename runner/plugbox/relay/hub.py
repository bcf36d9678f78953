"""The one endpoint: all of a session's servers as one MCP server, under names that do not collide."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from itertools import count
from time import monotonic
from typing import Any

from msgspec import UNSET, Raw

from plugbox.relay import handshake, revisions
from plugbox.relay.client import BACKLOG_BYTES, Batch, Call, Client
from plugbox.relay.fanout import Fanout
from plugbox.relay.intercept import AgentView
from plugbox.relay.link import until
from plugbox.relay.local import LocalServer
from plugbox.relay.names import hub_names, server_names
from plugbox.relay.peer import OnAnswer
from plugbox.relay.relay import Relay
from plugbox.relay.resources import ResourceRoutes
from plugbox.relay.snapshot import OTHER_LISTS
from plugbox.relay.tools import MAX_LIST_BYTES, MAX_TOOLS
from plugbox.relay.upstream import Greeting
from plugbox.tasks import Tasks, within
from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import Id, Malformed, Members, Message

#: How long lists wait for a slow server, since some clients ask only once. A later answer is announced as a change.
LIST_SECONDS = 3.0
#: The first and the longest pause before a failed server is tried again. No client calls a tool that is not listed.
RETRY_SECONDS = 3.0, 300.0
MAX_INSTRUCTIONS = 4000

_SEPARATOR = "__"
_RESOURCE_NOT_FOUND = -32002
_CAPABILITIES: dict[str, dict[str, Any]] = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
    "logging": {},
    "completions": {},
}


class Hub:
    """Gives each client a connection to every relay, and to `own`, whose tools and prompts have no prefix."""

    def __init__(self, message_bytes: int) -> None:
        self.message_bytes = message_bytes
        self.own = LocalServer()
        #: By the name that starts their tools' names.
        self.relays: dict[str, Relay] = {}
        self.connections: list[_Connection] = []

    def connect(self) -> Client:
        self.connections.append(connection := _Connection(self))
        return connection.client

    def update(self, relays: Mapping[str, Relay]) -> None:
        """Serve these relays, and tell clients what has changed in them or in `own` since the last call."""
        if [*relays.values()] != [*self.relays.values()]:
            shown = server_names(relays)
            self.relays = {shown[name]: relay for name, relay in relays.items()}
        for connection in self.connections:
            connection.refresh()

    def close(self) -> None:
        """Give each client the end of its messages."""
        for connection in list(self.connections):
            connection.client.end_input()


class _PrefixedView(AgentView):
    """Shows a server's tools as `SERVER__TOOL`."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self.rename, self._prefix = partial(hub_names, prefix), prefix + _SEPARATOR

    def original_name(self, shown: str, names: Sequence[str]) -> str:
        name = super().original_name(shown, names)
        return name.removeprefix(self._prefix) if name == shown else name


class _Branch(Client):
    """The hub's client of one relay, on behalf of one outer client. It hands messages on without queueing them."""

    def __init__(self, prefix: str, relay: Relay, outer: Client, on_note: Callable[["_Branch", Message], None]) -> None:
        super().__init__(relay, _PrefixedView(prefix))
        self.agent = False
        self.prefix, self.relay = prefix, relay
        #: The bytes of the requests that are unanswered.
        self.load = 0
        self._outer, self._on_note = outer, on_note
        self._pending: dict[object, tuple[OnAnswer, int]] = {}
        self._ids = count(1)
        relay.attach(self)

    def offers(self, capability: str) -> bool:
        return bool(self.relay.greeting and capability in self.relay.greeting.capabilities)

    def request(self, method: str, params: Raw, on_answer: OnAnswer) -> int:
        number = next(self._ids)
        self._pending[number] = on_answer, len(params)
        self.load += len(params)
        self.submit(Message("2.0", number, method, params), len(params), None)
        return number

    def cancel(self, number: int, params: Members) -> None:
        if number in self.calls:
            self.submit(jsonrpc.notification("notifications/cancelled", params | {"requestId": number}), 0, None)

    def abandon(self, error: Message) -> None:
        """Leave the relay, and give each unanswered request this error."""
        waiting = list(self._pending.values())
        self.close()
        for on_answer, _ in waiting:
            on_answer(error)

    async def read_list(self, method: str) -> list[Members]:
        """Return the entries of every page that the server gives."""
        entries: list[Raw] = []
        cursors: list[str] = []
        answers: asyncio.Queue[Message] = asyncio.Queue()
        while len(entries) + len(cursors) < MAX_TOOLS and sum(map(len, entries)) < MAX_LIST_BYTES:
            number = self.request(method, jsonrpc.raw({"cursor": cursors[-1]} if cursors else {}), answers.put_nowait)
            try:
                page = jsonrpc.read_small((await answers.get()).result, Members) or {}
            finally:
                self.cancel(number, {})
            entries += jsonrpc.items(page.get(OTHER_LISTS[method][1])) or ()
            if not (cursor := jsonrpc.read(page.get("nextCursor"), str)) or cursor in cursors:
                break
            cursors.append(cursor)
        return [entry for it in dict.fromkeys(map(bytes, entries)) if (entry := jsonrpc.read(it, Members))]

    @property
    def behind(self) -> bool:
        return self._outer.behind

    def ask(self, request: Message) -> bool:
        request.id = f"{self.prefix}/{request.id}"
        return self._outer.ask(request)

    def tell(self, notification: Message, *, is_change: bool = False) -> None:
        self._on_note(self, notification)

    def _answer(self, request: Id | None, answer: Message | None, batch: Batch | None) -> None:
        on_answer, size = self._pending.pop(request)
        self.load -= size
        if answer:
            on_answer(answer)


class _Connection:
    """One client of the hub: the `Endpoint` that routes its calls to its branches."""

    def __init__(self, hub: Hub) -> None:
        self.message_bytes = hub.message_bytes
        self.client = Client(self)
        self._hub = hub
        self._fanout = Fanout(lambda *_: False)
        self._fanout.clients.append(self.client)
        self._branches: dict[str, _Branch] = {}
        self._resources = ResourceRoutes()
        #: The `initialize` that each branch sends, once the client has said what it can do.
        self._hello: Raw | None = None
        self._cancellers: dict[Call, Callable[[Members], object]] = {}
        self._tasks = Tasks()
        self._running: set[asyncio.Task[Any]] = set()
        #: For each kind of list that the client has asked for, what it was made from.
        self._sources: dict[str, object] = {}
        #: For each list that is read from the servers, the reads that took too long for the request that began them.
        self._late: dict[tuple[str, _Branch], asyncio.Task[list[Members]]] = {}
        self._changed = asyncio.Event()
        self._waits_until: float | None = None
        self._retrying: asyncio.Task[None] | None = None
        self.refresh()

    def refresh(self) -> None:
        for prefix, branch in list(self._branches.items()):
            if self._hub.relays.get(prefix) is not branch.relay:
                self._drop(branch)
        for prefix, relay in self._hub.relays.items():
            if prefix not in self._branches:
                self._branches[prefix] = _Branch(prefix, relay, self.client, self._from_server)
                self._greet(self._branches[prefix])
        self._changed.set()
        if not self._retrying and not all(it.greeting or it.is_awaited for it in self._hub.relays.values()):
            self._retrying = self._start(self._retry())
        for kind in [kind for kind, source in self._sources.items() if source != self._source(kind)]:
            self._announce(kind)

    async def _retry(self) -> None:
        pause, longest = RETRY_SECONDS
        while not all(it.greeting for it in self._hub.relays.values()):
            await asyncio.sleep(pause)
            pause = min(2 * pause, longest)
            for relay in list(self._hub.relays.values()):
                relay.on_refusing()
        self._retrying = None

    # The `Endpoint` protocol

    def accept(self, call: Call, message: Message) -> None:
        try:
            call.parse(message)
            if call.id is UNSET:
                if call.method == "notifications/cancelled" and (cancelled := call.cancels()):
                    self._cancel(cancelled, call.params)
            elif answer := handshake.at_once(call) or self._route(call, message.params):
                self._finish(call, answer)
        except Malformed as error:
            self._finish(call, jsonrpc.failure(error.code, f"The request was refused: {error}."))

    def answered(self, client: Client, answer: Message) -> bool:
        prefix, _, number = str(answer.id).partition("/")
        if not (branch := self._branches.get(prefix)) or not number.isdecimal() or len(number) > 20:
            return False
        answer.id = int(number)
        return branch.relay.answered(branch, answer)

    async def drain(self, client: Client) -> None:
        """Wait for no server, since it would hold up the others. `_forward` bounds what waits for each."""

    def caught_up(self, client: Client) -> None:
        for branch in self._branches.values():
            branch.relay.caught_up(branch)

    def input_ended(self, client: Client) -> None:
        for branch in self._branches.values():
            branch.relay.input_ended(branch)
        for request in list(client.listens):
            self._finish(client.calls[request], revisions.end_of_listen(request))

    def disconnect(self, client: Client) -> None:
        self._hub.connections.remove(self)
        for task in self._running:
            task.cancel()
        for branch in list(self._branches.values()):
            self._drop(branch)
        client.listens.clear()

    # Routing

    def _route(self, call: Call, params: Raw) -> Message | None:
        """Return the answer to a request, or None if it will come later."""
        if self._hello is None or call.method == "initialize":
            hello = {"protocolVersion": revisions.HANDSHAKE_REVISIONS[-1], "capabilities": call.capabilities}
            self._hello = params if call.method == "initialize" else jsonrpc.raw(hello)
            self._waits_until = monotonic() + LIST_SECONDS
            for each in self._branches.values():
                self._greet(each)
        self.client.is_stateless |= bool(call.revision) and call.method != "server/discover"
        match call.method:
            case "tools/call" | "prompts/get":
                prefix, separator, name = (call.tool or call.text("name")).partition(_SEPARATOR)
                if not (separator and (branch := self._branches.get(prefix))):
                    self._later(call, self._hub.own.answer(call.method, params))
                else:
                    self._forward(call, branch, params if call.tool else jsonrpc.raw(call.params | {"name": name}))
            case "initialize":
                return handshake.initialized(call, self._greeting())
            case "server/discover":
                return handshake.discovered(call, self._greeting())
            case "tools/list" | "prompts/list" | "resources/list" | "resources/templates/list":
                self._later(call, self._list(call.method))
            case "resources/read" | "resources/subscribe" | "resources/unsubscribe" | "completion/complete":
                self._later(call, self._by_reference(call))
            case "logging/setLevel":
                self._fanout.set_level(call)
                for each in self._branches.values():
                    each.request(call.method, params, _ignore)
                return jsonrpc.success({})
            case "subscriptions/listen" if call.revision:
                self._fanout.listen(call, _CAPABILITIES)
                self._start(self._watch(self._fanout.resources()))
            case _:
                return jsonrpc.failure(jsonrpc.METHOD_NOT_FOUND, f"No one server is named by {call.method!r:.200}.")
        return None

    def _greet(self, branch: _Branch) -> None:
        if self._hello is not None:
            # A server that has failed refuses `initialize`, and the branch must hear from it once it is back.
            branch.revision = self.client.revision or revisions.HANDSHAKE_REVISIONS[-1]
            branch.request("initialize", self._hello, _ignore)
            branch.level = self.client.level

    def _greeting(self) -> Greeting:
        """The hub's greeting, with the instructions of each server that is known by now."""
        known = {prefix: relay.greeting for prefix, relay in self._hub.relays.items() if relay.greeting}
        texts = {prefix: jsonrpc.read(it.rest.get("instructions"), str) for prefix, it in known.items()}
        parts = [f"For the tools {prefix}__*:\n{text[:MAX_INSTRUCTIONS]}" for prefix, text in texts.items() if text]
        rest = {"instructions": jsonrpc.raw("\n\n".join(parts))} if parts else {}
        return Greeting(revisions.HANDSHAKE_REVISIONS[-1], _CAPABILITIES, jsonrpc.raw(revisions.IDENTITY), rest)

    def _forward(self, call: Call, branch: _Branch, params: Raw) -> None:
        if branch.load > self.message_bytes + BACKLOG_BYTES:
            raise Malformed(f"too much waits for the server {branch.relay.name!r} already", jsonrpc.UNAVAILABLE)
        call.params = call.meta = {}
        number = branch.request(call.method, params, partial(self._relayed, call, branch))
        if not call.done:
            self._cancellers[call] = partial(branch.cancel, number)

    def _relayed(self, call: Call, branch: _Branch, answer: Message) -> None:
        call.done = True
        self._cancellers.pop(call, None)
        if branch.offers("resources"):
            self._resources.note_links(branch.prefix, answer.result)
        self.client.reply(call, answer)

    def _later(self, call: Call, work: Coroutine[Any, Any, Message | None]) -> None:
        task = self._start(work)
        self._cancellers[call] = lambda _: task.cancel()

        def finish(_: object) -> None:
            if not task.cancelled() and task.exception():
                self._finish(call, jsonrpc.failure(jsonrpc.INTERNAL_ERROR, "Plugbox has failed; its log says why."))
            elif not task.cancelled() and task.result():
                self._finish(call, task.result())

        task.add_done_callback(finish)

    def _start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._running.add(task := self._tasks.start(work))
        task.add_done_callback(self._running.discard)
        return task

    def _cancel(self, call: Call, params: Members) -> None:
        if cancel := self._cancellers.get(call):
            cancel(params)
        self._finish(call, None)

    def _finish(self, call: Call, answer: Message | None) -> None:
        """End a call with an answer of the hub's own."""
        call.done = True
        self._cancellers.pop(call, None)
        if call.id is not UNSET:
            self.client.listens.pop(call.id, None)
        if answer and call.revision:
            answer = revisions.for_stateless_client(call.method, answer, jsonrpc.raw(revisions.IDENTITY))
        self.client.reply(call, answer)

    def _drop(self, branch: _Branch) -> None:
        del self._branches[branch.prefix]
        branch.abandon(jsonrpc.failure(jsonrpc.UNAVAILABLE, f"The MCP server {branch.relay.name!r} has gone."))
        self._late = {key: task for key, task in self._late.items() if key[1] is not branch}

    def _from_server(self, branch: _Branch, note: Message) -> None:
        params = jsonrpc.read_small(note.params, Members) or {}
        match note.method:
            case "notifications/progress":
                self.client.tell(note)
            case "notifications/tools/list_changed":
                pass  # `refresh` announces it once the relay has the new list.
            case "notifications/cancelled":
                request = f"{branch.prefix}/{jsonrpc.read(params.get('requestId'), int)}"
                self.client.tell(jsonrpc.notification(note.method, {"requestId": request}), is_change=True)
            case "notifications/resources/updated":
                uri = self._resources.shown(branch.prefix, jsonrpc.read(params.get("uri"), str) or "")
                self._fanout.notify(jsonrpc.notification(note.method, params | {"uri": uri}))
            case _:
                self._fanout.notify(note)

    # Lists

    def _source(self, kind: str) -> object:
        """A value that changes when the list of this kind does, but for changes that a server announces itself."""
        listed = [it for it in self._branches.values() if it.offers(kind)]
        own = self._hub.own.lists().get(kind)
        if kind == "tools":
            return own, [(it.prefix, it.relay.tools.names, it.relay.tools.definitions()) for it in listed]
        return own, listed

    def _announce(self, kind: str) -> None:
        self._sources.pop(kind, None)  # One notification is enough until the client has asked again.
        self._fanout.announce(f"notifications/{kind}/list_changed")

    async def _list(self, method: str) -> Message:
        kind, member = OTHER_LISTS.get(method, ("tools", "tools"))
        if (seconds := (self._waits_until or 0) - monotonic()) > 0:
            await within(
                seconds, until(self._changed, lambda: not any(it.is_awaited for it in self._hub.relays.values()))
            )
        self._sources[kind] = self._source(kind)
        entries: list[object] = [*self._hub.own.lists().get(member, ())]
        branches = [it for it in self._branches.values() if it.offers(kind)]
        if kind == "tools":
            return jsonrpc.success({member: entries + [tool for it in branches for tool in it.relay.tools.kept(it)]})
        lists = await self._read_lists(method, branches)
        if kind == "resources":
            lists = self._resources.listed(member, lists)
        for prefix, listed in lists.items():
            named = ((jsonrpc.read(entry.get("name"), str), entry) for entry in listed)
            entries += [entry | {"name": f"{prefix}{_SEPARATOR}{name}"} for name, entry in named if name is not None]
        return jsonrpc.success({member: entries})

    async def _read_lists(self, method: str, branches: list[_Branch]) -> dict[str, list[Members]]:
        reads = {it: self._late.get((method, it)) or self._start(it.read_list(method)) for it in branches}
        if new := [task for branch, task in reads.items() if (method, branch) not in self._late]:
            await asyncio.wait(new, timeout=LIST_SECONDS)
        for branch, task in reads.items():
            if task.done():
                self._late.pop((method, branch), None)
            elif (method, branch) not in self._late:
                self._late[method, branch] = task
                task.add_done_callback(lambda _: self._announce(OTHER_LISTS[method][0]))
        return {branch.prefix: task.result() for branch, task in reads.items() if task.done()}

    # Resources and completions

    async def _owner(self, uri: str) -> tuple[_Branch, str] | None:
        """Return the branch that has a resource, and the server's own URI for it."""
        if not self._resources.owner(uri):
            await asyncio.gather(self._list("resources/list"), self._list("resources/templates/list"))
        candidates = [it.prefix for it in self._branches.values() if it.offers("resources")]
        prefix, real = self._resources.owner(uri) or (candidates[0] if len(candidates) == 1 else "", uri)
        return (branch, real) if (branch := self._branches.get(prefix)) else None

    async def _by_reference(self, call: Call) -> Message | None:
        """Forward a request about a resource or a prompt to the server that has it."""
        is_completion = call.method == "completion/complete"
        holder = (jsonrpc.read_small(call.params.get("ref"), Members) or {}) if is_completion else call.params
        key = "uri" if "uri" in holder or not is_completion else "name"
        if (shown := jsonrpc.read_small(holder.get(key), str)) is None:
            return jsonrpc.failure(jsonrpc.INVALID_PARAMS, f"The request was refused: `{key}` must be a string.")
        prefix, _, name = shown.partition(_SEPARATOR)
        by_name = (self._branches[prefix], name) if prefix in self._branches else None
        owner = await self._owner(shown) if key == "uri" else by_name
        if is_completion and not (owner and owner[0].offers("completions")):
            return jsonrpc.success({"completion": {"values": []}})
        if not owner:
            return jsonrpc.failure(_RESOURCE_NOT_FOUND, f"No server has the resource {shown!r:.200}.")
        branch, real = owner
        changed = {"ref": holder | {key: real}} if is_completion else {key: real}
        try:
            if call.method == "resources/subscribe":
                self._fanout.subscribe(self.client, shown)
            elif call.method == "resources/unsubscribe":
                self.client.resources.discard(shown)
            self._forward(call, branch, jsonrpc.raw(call.params | changed))
        except Malformed as error:
            return jsonrpc.failure(error.code, f"The request was refused: {error}.")
        return None

    async def _watch(self, uris: set[str]) -> None:
        for uri in uris:
            if (owner := await self._owner(uri)) and owner[1] not in owner[0].resources:
                owner[0].request("resources/subscribe", jsonrpc.raw({"uri": owner[1]}), _ignore)


def _ignore(_: Message) -> None:
    """Take an answer that nobody waits for."""
