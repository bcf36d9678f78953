"""uvicorn's HTTP protocol, with limits on a request's head, and with a short answer sent as one packet."""

import asyncio
from typing import Any, cast

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from plugbox.api.http.bodies import ARRIVED
from plugbox.errors import InvalidInput

#: Anyone can send a head, with no token, and httptools would take one of any size at any pace.
HEAD_BYTES, HEAD_SECONDS = 64 << 10, 30


class Protocol(HttpToolsProtocol):
    """Closes a connection whose head is too large or too slow, and refuses a malformed one with the envelope."""

    _head_bytes = 0
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, _JoiningTransport(transport, self.loop))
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

    def on_message_complete(self) -> None:
        cast(dict[str, Any], self.scope)[ARRIVED] = True
        super().on_message_complete()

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


class _JoiningTransport:
    """Holds an answer's head until its body follows, or else until the loop's next step.

    Sent apart, the two cost a system call each and wake the client twice. The `worker` benchmark shows the gain.
    """

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop, self._head = transport, loop, b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._head:
            head, self._head = self._head, b""
            self._transport.writelines((head, data))
        elif data.startswith(b"HTTP/1.1 200"):
            self._head = data
            self._loop.call_soon(self._flush)
        else:
            self._transport.write(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._head and not self.is_closing():
            self.write(b"")
