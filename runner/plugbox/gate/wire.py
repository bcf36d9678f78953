"""A connection to a host outside, with the methods of a sandbox's `Channel`."""

import asyncio
import socket
import ssl
from collections import deque
from typing import Self, cast

_MOST_UNREAD = 512 << 10
_KEEPALIVE_SECONDS = 60


class Wire(asyncio.Protocol):
    """A TCP or TLS connection. Unlike asyncio's streams it copies no bytes, and shows what an idle peer has sent."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self.sent = self.received = 0
        self._pieces: deque[bytes] = deque()
        self._unread = 0
        self._ended = self._secure = False
        self._error: Exception | None = None
        self._readable, self._writable = asyncio.Event(), asyncio.Event()
        self._writable.set()

    @classmethod
    async def connect(cls, host: str, port: int) -> Self:
        return (await asyncio.get_running_loop().create_connection(cls, host, port))[1]

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        # What came before the handshake must never pass for the server's own words.
        if not self.quiet:
            raise ConnectionError("it does not speak TLS")
        self._secure = True
        secured = await asyncio.get_running_loop().start_tls(self._transport, self, context, server_hostname=host)
        if secured is None:
            raise ConnectionResetError
        self._transport = secured

    @property
    def closed(self) -> bool:
        return self._transport.is_closing()

    @property
    def quiet(self) -> bool:
        """Whether the peer has neither closed nor sent anything that is unread."""
        return not (self._pieces or self._ended or self.closed)

    async def read(self) -> bytes:
        while not self._pieces:
            if self._error:
                raise ConnectionResetError(str(self._error))
            if self._ended:
                return b""
            self._readable.clear()
            await self._readable.wait()
        data = self._pieces.popleft()
        self._unread -= len(data)
        if not self._pieces and not self.closed:
            self._transport.resume_reading()
        return data

    def unread(self, data: bytes) -> None:
        if data:
            self._pieces.appendleft(data)
            self._unread += len(data)

    def write(self, data: bytes) -> None:
        if self.closed:
            raise BrokenPipeError("the connection has closed")
        self.sent += len(data)
        self._transport.write(data)

    async def drain(self) -> None:
        """Wait until the kernel has all that was written."""
        await self._writable.wait()

    def write_eof(self) -> None:
        if self._transport.can_write_eof() and not self.closed:
            self._transport.write_eof()

    def close(self) -> None:
        self._pieces.clear()
        self._error = self._error or ConnectionAbortedError("the gate closed the connection")
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)
        # A NAT forgets a silent connection, such as one that waits for a model, and tells nobody.
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)

    def data_received(self, data: bytes) -> None:
        self.received += len(data)
        self._unread += len(data)
        self._pieces.append(data)
        self._readable.set()
        if self._unread >= _MOST_UNREAD or len(self._pieces) >= 1024:
            self._transport.pause_reading()

    def eof_received(self) -> bool:
        self._ended = True
        self._readable.set()
        return not self._secure  # TCP can stay half open; TLS cannot.

    def connection_lost(self, error: Exception | None) -> None:
        self._ended, self._error = True, self._error or error
        self._readable.set()
        self._writable.set()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()
