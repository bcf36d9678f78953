"""The messages that wait for one HTTP answer."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from plugbox.api.http.responses import KEEP_ALIVE, KEEP_ALIVE_SECONDS
from plugbox.relay.client import BACKLOG_BYTES
from plugbox_bridge.jsonrpc import Id


class Stream:
    """Queues the messages of one answer. For a POST it ends once each request is answered or cancelled."""

    def __init__(self, *, takes_events: bool) -> None:
        #: Whether the client can be sent more than answers.
        self.takes_events = takes_events
        #: Whether it has been.
        self.has_events = False
        self.unanswered: set[Id] = set()
        self.progress_tokens: list[Id] = []
        self.messages: deque[bytes] = deque()
        self.ended = False
        self._bytes = 0
        self._waiter: asyncio.Future[None] | None = None

    def offer(self, message: bytes) -> bool:
        """Queue a request or notification of the server, unless the client is too far behind."""
        if taken := self.takes_events and not self.ended and self._bytes < BACKLOG_BYTES:
            self.has_events = True
            self._queue(message)
        return taken

    def settle(self, request: Id, answer: bytes | None) -> None:
        self.unanswered.discard(request)
        if answer:
            self._queue(answer)
        if not self.unanswered:
            self.end()

    def end(self) -> None:
        self.ended = True
        self._wake()

    async def wait(self, seconds: float | None) -> bool:
        """Wait until there is something to send, or an end. False if the time ran out first."""
        if not self._ready:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            timer = None if seconds is None else loop.call_later(seconds, self._wake)
            try:
                await self._waiter
            finally:
                self._waiter = None
                if timer:
                    timer.cancel()
        return self._ready

    async def events(self) -> AsyncIterator[bytes]:
        """No event has an id, since a stream cannot be resumed."""
        while self.messages or not self.ended:
            if not await self.wait(KEEP_ALIVE_SECONDS):
                yield KEEP_ALIVE
            elif self.messages:
                waiting, self.messages, self._bytes = self.messages, deque(), 0
                yield b"".join(b"event: message\ndata: %b\n\n" % message for message in waiting)

    @property
    def _ready(self) -> bool:
        return self.ended or (self.has_events and bool(self.messages))

    def _queue(self, message: bytes) -> None:
        self.messages.append(message)
        self._bytes += len(message)
        if self._ready:
            self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
