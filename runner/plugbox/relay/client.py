"""One MCP client of a relay, and its calls."""

from __future__ import annotations

import asyncio
import time
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from msgspec import UNSET, UnsetType

from plugbox.relay import revisions
from plugbox.relay.intercept import AgentView
from plugbox.relay.link import until
from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import Id, Malformed, Message
from plugbox_bridge.lines import Oversized

#: A client with this much unread is behind, and one with this much waiting for the server must pause.
BACKLOG_BYTES = 4 << 20
MAX_CALLS = 4096


class Endpoint(Protocol):
    """What a client is connected to."""

    message_bytes: int

    def accept(self, call: Call, message: Message) -> None: ...

    def answered(self, client: Client, answer: Message) -> bool:
        """Take the answer to a server's request, and return whether this client had been asked."""

    async def drain(self, client: Client) -> None: ...

    def caught_up(self, client: Client) -> None: ...

    def input_ended(self, client: Client) -> None: ...

    def disconnect(self, client: Client) -> None: ...


class Batch:
    """The answers to a 2025-03-26 batch, which go back as one array."""

    def __init__(self) -> None:
        self.open = 1
        self.answers: list[bytes] = []


class Call:
    """A request, or a notification if it has no id. Its parameters are taken apart by one level."""

    #: The relay's number for it, which the server sees as its progress token.
    number = 0
    #: Its id at the server, while the server has it.
    sent_as: int | None = None
    tool: str | None = None
    progress_token = jsonrpc.ABSENT
    #: The revision that a 2026-07-28 request names for itself, and the least level of the log lines it wants.
    revision: str | None = None
    level: str | None = None
    #: The run of an interceptor around it.
    interception: asyncio.Task[None] | None = None
    #: Ends its trace span, if it has one.
    end_span: Callable[[str | None], None] | None = None
    done = refused = False

    def __init__(self, client: Client, message: Message, size: int, batch: Batch | None) -> None:
        self.client = client
        self.id: Id | UnsetType = UNSET if message.id is None else message.id
        self.method = message.method or ""
        #: What it costs to hold, in bytes.
        self.weight = size + 1024
        self.batch = batch
        self.started = time.monotonic()
        self.capabilities: dict[str, Any] = client.capabilities
        self.has_params = bool(message.params)
        self.params: jsonrpc.Members = {}
        self.meta: jsonrpc.Members = {}

    def parse(self, message: Message) -> None:
        self.params = jsonrpc.members(message.params)
        if self.method == "tools/call":
            self.tool = _text(self.params, "name")
        elif self.method == "initialize":
            offered = jsonrpc.read_small(self.params.get("capabilities"), dict[str, Any])
            self.capabilities = self.client.capabilities = offered or {}
            return
        if (meta := self.params.get("_meta")) is None or meta == jsonrpc.NULL:
            return
        self.meta = jsonrpc.members(meta)
        if self.id is not UNSET and (token := self.meta.get("progressToken", jsonrpc.NULL)) != jsonrpc.NULL:
            self.progress_token = token.copy()
        if revisions.META_REVISION in self.meta:
            self.revision = _text(self.meta, revisions.META_REVISION)
            self.capabilities = jsonrpc.read_small(self.meta.get(revisions.META_CAPABILITIES), dict[str, Any]) or {}
            self.level = jsonrpc.read(self.meta.get(revisions.META_LEVEL), str)

    def cancels(self) -> Call | None:
        """Return the call that this `notifications/cancelled` names, if its client has it in flight."""
        request = jsonrpc.read_small(self.params.get("requestId"), object)
        return self.client.calls.get(request) if isinstance(request, int | float | str) else None

    def text(self, name: str) -> str:
        """A parameter that must be a string."""
        return _text(self.params, name)


def _text(members: jsonrpc.Members, name: str) -> str:
    if (text := jsonrpc.read_small(members.get(name), str)) is None:
        raise Malformed(f"`{name}` must be a string")
    return text


class Client:
    """One client's connection. Messages go in with `send` and come out of `receive`, each without a line ending."""

    def __init__(self, endpoint: Endpoint, view: AgentView | None = None) -> None:
        #: An agent CLI takes the server as it finds it, and never causes a new handshake.
        self.agent, self.view = view is not None, view
        self.limit = endpoint.message_bytes
        self.calls: dict[Id, Call] = {}
        self.held_bytes = 0
        #: What its `initialize` asked for and was given. A 2026-07-28 client has no `revision`.
        self.capabilities: dict[str, Any] = {}
        self.revision: str | None = None
        self.has_sent = self.has_listed = self.is_stateless = False
        self.level: str | None = None
        self.resources: set[str] = set()
        #: The filter of each open `subscriptions/listen`.
        self.listens: dict[Id, dict[str, Any]] = {}
        self.input_ended = self.closed = False
        self.changed = asyncio.Event()
        #: Takes an answer at once, in place of `receive`, unless other messages wait. It must not call back.
        self.on_answer: Callable[[Id | None, bytes], None] | None = None
        self._endpoint = endpoint
        #: Each message, and whether it is a notification.
        self._outbox: deque[tuple[bytes, bool]] = deque()
        self._unread = self._unread_notes = self._batched = 0
        self._changes: set[bytes] = set()
        self._end_requested = self._has_requested = False

    def send(self, message: bytes | Oversized, decoded: Message | None = None) -> None:
        """Hand over a message, which the caller may have decoded. What is wrong with it comes back as an error."""
        if self.input_ended:
            return
        if isinstance(message, Oversized) or len(message) > self.limit:
            ends = jsonrpc.ends_of(message)
            reason = f"{ends.size} bytes long, over the limit of {self.limit} (message_bytes)"
            self._refuse(ends, Malformed(reason, jsonrpc.INVALID_REQUEST), None)
        elif not decoded and message[:64].lstrip().startswith(b"["):
            self._take_batch(message)
        else:
            self._take(message, None, decoded)

    async def drain(self) -> None:
        """Wait until the server has taken what was sent, and the client is not far behind in reading."""
        await until(self.changed, lambda: self.closed or (self.held_bytes < BACKLOG_BYTES and not self._overfull))
        if not self.closed:
            await self._endpoint.drain(self)

    async def receive(self) -> bytes | None:
        """The next message. None once closed, or once the input has ended and every request has its answer."""
        await until(self.changed, lambda: self._outbox or (self._ending and not self.calls))
        return self.receive_nowait()

    def receive_nowait(self) -> bytes | None:
        if not self._outbox:
            return None
        was_behind = self.behind
        message, is_note = self._outbox.popleft()
        self._unread -= len(message)
        if is_note:
            self._unread_notes -= len(message)
            if self._changes:
                self._changes.discard(message)
        if was_behind:
            self.changed.set()
            self._endpoint.caught_up(self)
        return message

    def end_input(self) -> None:
        """The client will send no more. Its requests in flight are still answered."""
        if not self.input_ended:
            self.input_ended = True
            self._endpoint.input_ended(self)
            self.changed.set()

    def end_after_answering(self) -> None:
        """Make `receive` end, but only after a first request has had its answer, which carries the cause."""
        self._end_requested = True
        self.changed.set()

    @property
    def _ending(self) -> bool:
        return self.input_ended or (self._end_requested and self._has_requested)

    def close(self) -> None:
        """Leave, cancelling what is in flight."""
        if not self.closed:
            self.closed, self.on_answer = True, None
            self._endpoint.disconnect(self)
            self.end_input()
            self._outbox.clear()
            self._unread = 0
            self.changed.set()

    @property
    def behind(self) -> bool:
        return self._unread > BACKLOG_BYTES

    @property
    def _overfull(self) -> bool:
        return self._unread + self._batched > self.limit + BACKLOG_BYTES

    def ask(self, request: Message) -> bool:
        """Queue a request of the server, if the client can still answer."""
        if self.input_ended or self._overfull:
            return False
        self._queue(jsonrpc.encode(request))
        return True

    def tell(self, notification: Message, *, is_change: bool = False) -> None:
        """Queue a notification. A client that has stopped reading misses them, but learns of each change once."""
        line = jsonrpc.encode(notification)
        if self._unread_notes > BACKLOG_BYTES:
            if not is_change or line in self._changes or self._unread_notes > 2 * BACKLOG_BYTES:
                return
            self._changes.add(line)
        self._queue(line, is_note=True)

    def reply(self, call: Call, answer: Message | None) -> None:
        """End a request for this client. A cancelled one gets no answer."""
        if call.id is not UNSET and self.calls.get(call.id) is call:
            del self.calls[call.id]
            self._answer(call.id, answer, call.batch)
            if call.batch:
                self._settle(call.batch)
            if self._ending:
                self.changed.set()

    def _take_batch(self, line: bytes) -> None:
        try:
            parts = jsonrpc.batch(line)
        except Malformed as error:
            self._answer(None, jsonrpc.failure(error.code, f"The message was refused: {error}."), None)
            return
        batch = Batch()
        for part in parts:
            self._take(part, batch)
        self._settle(batch)

    def _take(self, line: bytes, batch: Batch | None, decoded: Message | None = None) -> None:
        try:
            message = decoded or jsonrpc.decode(line.removeprefix(BOM_UTF8))
            if message.method is None:
                self._endpoint.answered(self, message)
                return
            self._admit(message.id)
        except Malformed as error:
            self._refuse(jsonrpc.ends_of(line), error, batch)
            return
        self.submit(message, len(line), batch)

    def submit(self, message: Message, size: int, batch: Batch | None) -> None:
        """Hand over a decoded request or notification, whose id is not in use."""
        call = Call(self, message, size, batch)
        if call.id is not UNSET:
            self._has_requested |= call.method != "server/discover"
            self.calls[call.id] = call
            if batch:
                batch.open += 1
        self._endpoint.accept(call, message)

    def _admit(self, request: Id | UnsetType | None) -> None:
        if request is None or request in self.calls:
            raise Malformed("a request's id must be neither null nor in use", jsonrpc.INVALID_REQUEST)
        if request is not UNSET and len(self.calls) >= MAX_CALLS:
            raise Malformed(f"past the limit of {MAX_CALLS} requests in flight", jsonrpc.UNAVAILABLE)

    def _refuse(self, ends: Oversized, error: Malformed, batch: Batch | None) -> None:
        refusal = jsonrpc.failure(error.code, f"The message was refused: {error}.")
        refusal.id = request = jsonrpc.id_of(ends)
        # An unreadable answer fails the server's request, which would otherwise wait for ever.
        if ends.method is not None or not self._endpoint.answered(self, refusal):
            self._answer(request, refusal, batch)

    def _answer(self, request: Id | None, answer: Message | None, batch: Batch | None) -> None:
        if answer is None:
            return
        if self._overfull and len(answer.result) + len(answer.error) > 1024:
            answer = jsonrpc.failure(
                jsonrpc.UNAVAILABLE, "The answer was dropped: this client has left too much unread."
            )
        answer.id = request
        line = jsonrpc.encode(answer)
        if batch:
            batch.answers.append(line)
            self._batched += len(line)
        elif self.on_answer and not self._outbox:
            self.on_answer(request, line)
        else:
            self._queue(line)

    def _settle(self, batch: Batch) -> None:
        batch.open -= 1
        if not batch.open and batch.answers:
            self._batched -= sum(map(len, batch.answers))
            self._queue(b"[%b]" % b",".join(batch.answers))

    def _queue(self, line: bytes, *, is_note: bool = False) -> None:
        if not self.closed:
            self._outbox.append((line, is_note))
            self._unread += len(line)
            self._unread_notes += len(line) * is_note
            self.changed.set()
