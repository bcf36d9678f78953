"""One MCP client over HTTP: a client of the relay, and the open answers among which its messages are shared."""

import os
import time
from collections import deque

from msgspec import UNSET

from plugbox.api.mcp.messages import Posted, progress_token
from plugbox.api.mcp.streams import Stream
from plugbox.errors import ConnectionNotFound, InvalidInput
from plugbox.relay import revisions
from plugbox.relay.client import Client
from plugbox.sessions.hub import connect_hub
from plugbox.sessions.session import Session
from plugbox.worker.background import Start
from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import Id, Message

#: What is kept for a GET stream that is not open yet.
_EARLY_MESSAGES, _EARLY_BYTES = 16, 16 << 10
#: After this much, a request waits until the server has taken what came before.
_DRAIN_BYTES = 64 << 10
_UNRELATED_TO_CALLS = frozenset({*revisions.LIST_CHANGES, "notifications/resources/updated"})


class Connection:
    """Gives each message from the relay to the open HTTP answer that it belongs to. It outlasts an idle stop."""

    def __init__(self, session: Session, server: str, start: Start) -> None:
        self.id = os.urandom(16).hex()
        self.session, self.server = session, server
        self.last_used = time.monotonic()
        self._start = start
        self._closed = False
        self._undrained = 0
        self._client: Client | None = None
        self._asked: dict[Id, Stream] = {}
        self._progress: dict[Id, Stream] = {}
        self._listener: Stream | None = None
        self._early: deque[bytes] = deque(maxlen=_EARLY_MESSAGES)

    @property
    def in_use(self) -> bool:
        return bool(self._asked or self._listener)

    async def post(self, messages: list[Posted], stream: Stream) -> bool:
        """Hand messages over. Returns whether there are requests among them, whose answers will come on `stream`."""
        self.last_used = time.monotonic()
        requests = [it.request for it in messages if it.request is not None]
        if requests:
            if not self.session.ready or self._undrained > _DRAIN_BYTES:
                await self._wait_for_room()
            client = self._connect()
            in_use = not (self._asked.keys().isdisjoint(requests) and client.calls.keys().isdisjoint(requests))
            if in_use or len({*requests}) < len(requests):
                raise InvalidInput("A request's id is that of another which has not been answered yet.")
        elif self._client:
            client = self._client
            if messages[0].message.method not in (None, "notifications/cancelled"):
                await client.drain()
        else:
            return False
        for posted in messages:
            if posted.request is not None:
                self._expect(posted, posted.request, stream)
            client.send(posted.line, posted.message)
            self._undrained += len(posted.line)
            if posted.message.method == "notifications/cancelled":
                self._settle_cancelled(client)
        return bool(requests)

    def listen(self) -> Stream:
        """The GET stream. It replaces any earlier one, whose client may be gone unnoticed."""
        if self._listener:
            self._listener.end()
        self._listener = stream = Stream(takes_events=True)
        while self._early:
            stream.offer(self._early.popleft())
        return stream

    def release(self, stream: Stream) -> None:
        """The stream's HTTP answer has ended. That cancels nothing (2025-03-26, Streamable HTTP)."""
        self.last_used = time.monotonic()
        if stream is self._listener:
            self._listener = None
        for request in stream.unanswered:
            del self._asked[request]
        stream.unanswered.clear()
        for token in stream.progress_tokens:
            if self._progress.get(token) is stream:
                del self._progress[token]

    def close(self, reason: str = "The MCP session has ended.") -> None:
        """Cancel what is in flight, and end every stream."""
        self._closed = True
        if self._client:
            self._client.close()
        self._fail_unanswered(reason)
        if self._listener:
            self._listener.end()

    async def _wait_for_room(self) -> None:
        async with self.session.using():
            if self._client and self._client.calls:
                await self._client.drain()
            self._undrained = 0

    def _connect(self) -> Client:
        if self._closed:
            raise ConnectionNotFound
        if not self._client:
            client = self.session.servers.connect(self.server) if self.server else connect_hub(self.session)
            self._client = client
            client.on_answer = self._settle
            self._start(lambda: self._read(client))
        return self._client

    def _expect(self, posted: Posted, request: Id, stream: Stream) -> None:
        stream.unanswered.add(request)
        self._asked[request] = stream
        if (token := posted.meta.progress_token) is not None:
            stream.progress_tokens.append(token)
            self._progress[token] = stream
        if posted.message.method == "initialize":
            stream.takes_events = False  # Its answer must be known before the headers, which may hold the session id.

    async def _read(self, client: Client) -> None:
        while line := await client.receive():
            self._route(line)
        self.close("The server was stopped.")

    def _take_waiting(self, client: Client) -> None:
        while line := client.receive_nowait():
            self._route(line)

    def _route(self, line: bytes) -> None:
        head = jsonrpc.decode(line)
        if head.method is None:
            self._settle(None if head.id is UNSET else head.id, line)
            return
        # stdio does not say which call a message belongs to, so the newest is taken.
        streams: list[Stream | None] = [next((it for it in reversed(self._asked.values()) if it.takes_events), None)]
        if head.method == "notifications/progress":
            token = progress_token(head.params)
            streams = [None if token is None else self._progress.get(token)]
        streams.insert(0 if head.method in _UNRELATED_TO_CALLS else 1, self._listener)
        if any(stream and stream.offer(line) for stream in streams):
            return
        if head.id is not UNSET and self._asked and self._client:
            refusal = jsonrpc.failure(jsonrpc.UNAVAILABLE, "The client has no event stream open.")
            self._client.send(answering(head.id, refusal))
        elif len(line) < _EARLY_BYTES and head.method != "notifications/progress":
            self._early.append(line)

    def _settle(self, request: Id | None, answer: bytes) -> None:
        if request is not None and (stream := self._asked.pop(request, None)):
            stream.settle(request, answer)

    def _settle_cancelled(self, client: Client) -> None:
        """The relay gives a cancelled request no answer."""
        self._take_waiting(client)
        for request in [it for it in self._asked if it not in client.calls]:
            self._asked.pop(request).settle(request, None)

    def _fail_unanswered(self, reason: str) -> None:
        while self._asked:
            request, stream = self._asked.popitem()
            stream.settle(request, answering(request, jsonrpc.failure(jsonrpc.UNAVAILABLE, reason)))


def answering(request: Id | None, answer: Message) -> bytes:
    answer.id = request
    return jsonrpc.encode(answer)
