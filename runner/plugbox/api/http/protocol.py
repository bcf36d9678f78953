"""uvicorn's HTTP protocol, with limits on the size of a request's head and on the time that it may take."""

import asyncio

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from plugbox.errors import InvalidInput

#: Anyone can send a head, with no token, and httptools would take one of any size at any pace.
HEAD_BYTES, HEAD_SECONDS = 64 << 10, 30


class Protocol(HttpToolsProtocol):
    """Closes a connection whose head is too large or too slow, and refuses a malformed one with the envelope."""

    _head_bytes = 0
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_timer = self.loop.call_later(HEAD_SECONDS, transport.close)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle and self.cycle.scope is self.scope:
            self._head_ended()
            return
        self._head_timer = self._head_timer or self.loop.call_later(HEAD_SECONDS, self.transport.close)
        self._head_bytes += len(data)
        if self._head_bytes > HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's line and headers are over the limit of {HEAD_BYTES} bytes.")

    def connection_lost(self, exc: Exception | None) -> None:
        self._head_ended()
        super().connection_lost(exc)

    def send_400_response(self, msg: str) -> None:
        body = msgspec.json.encode(InvalidInput(msg).envelope())
        head = b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
        self.transport.write(b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body))
        self.transport.close()

    def _head_ended(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer, self._head_bytes = None, 0
