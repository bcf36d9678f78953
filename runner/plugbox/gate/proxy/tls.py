"""The server's end of TLS, on a sandbox's channel."""

import asyncio
import ssl
from contextlib import suppress

from plugbox.sandbox.channel import Channel

_READ_BYTES = _GATHERED_BYTES = 16 << 10  # One TLS record.


class TlsChannel:
    """Reads and writes plain text like a `Channel`. `hello` is what the client has sent so far."""

    def __init__(self, channel: Channel, context: ssl.SSLContext, hello: bytes) -> None:
        self._channel, self._incoming, self._outgoing = channel, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._incoming.write(hello)

    async def read(self) -> bytes:
        """Return the next bytes, or none at the end. The first call makes the handshake."""
        while True:
            try:
                return self._tls.read(_READ_BYTES)
            except ssl.SSLWantReadError:
                pass
            finally:
                self.flush()
            if not (data := await self._channel.read()):
                return b""
            self._incoming.write(data)

    def write(self, data: bytes) -> None:
        """What is written in one step of the event loop, such as a head and its body, leaves together."""
        if data:
            if not self._outgoing.pending:
                asyncio.get_running_loop().call_soon(self.flush)
            self._tls.write(data)
            if self._outgoing.pending > _GATHERED_BYTES:
                self.flush()

    async def drain(self) -> None:
        await self._channel.drain()

    def finish(self) -> None:
        """Tell the client that nothing was cut off."""
        with suppress(ssl.SSLError):  # The client's answer is not waited for.
            self._tls.unwrap()
        self.flush()

    def flush(self) -> None:
        self._channel.write(self._outgoing.read())
