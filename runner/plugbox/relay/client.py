"""One MCP client of a relay."""

from __future__ import annotations

import asyncio
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec import UNSET, UnsetType

from plugbox.relay import wire
from plugbox.relay.call import Call
from plugbox.relay.link import until
from plugbox.relay.wire import Id, Malformed, Message
from plugbox_bridge.lines import Oversized

if TYPE_CHECKING:
    from plugbox.relay.relay import Relay

#: A client with this much unread is behind, and one with this much waiting for the server must pause.
BACKLOG_BYTES = 4 << 20
MAX_CALLS = 4096


class Batch:
    """The answers to a 2025-03-26 batch, which go back as one array."""

    def __init__(self) -> None:
        self.open = 1
        self.answers: list[bytes] = []


class Client:
    """Messages go in with `send` and come out of `receive`, each without a line ending."""

    def __init__(self, relay: Relay, *, agent: bool) -> None:
        #: An agent CLI takes the server as it finds it, and never causes a new handshake.
        self.agent = agent
        self.limit = relay.message_bytes
        self.calls: dict[Id, Call] = {}
        self.held_bytes = 0
        #: What its `initialize` asked for and was given. A 2026-07-28 client has no `revision`.
        self.capabilities: dict[str, Any] = {}
        self.revision: str | None = None
        self.has_spoken = self.has_listed = self.is_stateless = False
        #: It has waited long enough for a handshake that suits it.
        self.makes_do = False
        self.level: str | None = None
        self.resources: set[str] = set()
        #: The filter of each open `subscriptions/listen`.
        self.listens: dict[Id, dict[str, Any]] = {}
        self.input_ended = self.closed = False
        self.changed = asyncio.Event()
        #: Takes an answer at once, in place of `receive`, unless other messages wait. It must not call back.
        self.on_answer: Callable[[Id | None, bytes], None] | None = None
        self._relay = relay
        #: Each message, and whether it is a notification.
        self._outbox: deque[tuple[bytes, bool]] = deque()
        self._unread = self._unread_notes = self._batched = 0
        self._changes: set[bytes] = set()
        self._dismissed = self._introduced = False

    def send(self, message: bytes | Oversized) -> None:
        """Hand over a message. Whatever is wrong with it comes back as a JSON-RPC error."""
        if self.input_ended:
            return
        if isinstance(message, Oversized) or len(message) > self.limit:
            ends = wire.ends_of(message)
            reason = f"{ends.size} bytes long, over the limit of {self.limit} (message_bytes)"
            self._refuse(ends, Malformed(reason, wire.INVALID_REQUEST), None)
        elif message[:64].lstrip().startswith(b"["):
            self._take_batch(message)
        else:
            self._take(message, None)

    async def drain(self) -> None:
        """Wait until the server has taken what was sent, and the client is not far behind in reading."""
        await until(self.changed, lambda: self.closed or (self.held_bytes < BACKLOG_BYTES and not self._overfull))
        if not self.closed:
            await self._relay.drain()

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
            self._relay.changed.set()
        return message

    def end_input(self) -> None:
        """The client will send no more. Its requests in flight are still answered."""
        if not self.input_ended:
            self.input_ended = True
            self._relay.input_ended(self)
            self.changed.set()

    def end_after_answering(self) -> None:
        """Have `receive` end, though not before an `initialize` has been told why."""
        self._dismissed = True
        self.changed.set()

    @property
    def _ending(self) -> bool:
        return self.input_ended or (self._dismissed and self._introduced)

    def close(self) -> None:
        """Leave, cancelling what is in flight."""
        if not self.closed:
            self.closed, self.on_answer = True, None
            self._relay.disconnect(self)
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
        self._queue(wire.encode(request))
        return True

    def tell(self, notification: Message, *, is_change: bool = False) -> None:
        """A client that has stopped reading misses notifications, but still learns of each change once."""
        line = wire.encode(notification)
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
            parts = wire.batch(line)
        except Malformed as error:
            self._answer(None, wire.failure(error.code, f"The message was refused: {error}."), None)
            return
        batch = Batch()
        for part in parts:
            self._take(part, batch)
        self._settle(batch)

    def _take(self, line: bytes, batch: Batch | None) -> None:
        try:
            message = wire.decode(line.removeprefix(BOM_UTF8))
            if message.method is None:
                self._relay.fanout.answered(self, message)
                return
            self._admit(message.id)
        except Malformed as error:
            self._refuse(wire.ends_of(line), error, batch)
            return
        call = Call(self, message, len(line), batch)
        if call.id is not UNSET:
            self._introduced |= call.method != "server/discover"
            self.calls[call.id] = call
            if batch:
                batch.open += 1
        self._relay.accept(call, message)

    def _admit(self, request: Id | UnsetType | None) -> None:
        if request is None or request in self.calls:
            raise Malformed("a request's id must be neither null nor in use", wire.INVALID_REQUEST)
        if request is not UNSET and len(self.calls) >= MAX_CALLS:
            raise Malformed(f"past the limit of {MAX_CALLS} requests in flight", wire.UNAVAILABLE)

    def _refuse(self, ends: Oversized, error: Malformed, batch: Batch | None) -> None:
        refusal = wire.failure(error.code, f"The message was refused: {error}.")
        refusal.id = request = wire.id_of(ends)
        # An unreadable answer fails the server's request, which would otherwise wait for ever.
        if ends.method is not None or not self._relay.fanout.answered(self, refusal):
            self._answer(request, refusal, batch)

    def _answer(self, request: Id | None, answer: Message | None, batch: Batch | None) -> None:
        if answer is None:
            return
        if self._overfull and len(answer.result) + len(answer.error) > 1024:
            answer = wire.failure(wire.UNAVAILABLE, "The answer was dropped: this client has left too much unread.")
        answer.id = request
        line = wire.encode(answer)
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
