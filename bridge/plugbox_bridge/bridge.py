"""The bridge as a library, on the caller's asyncio loop."""

import asyncio
from collections import deque
from typing import Self

from plugbox_bridge.background import Tasks
from plugbox_bridge.link import Link
from plugbox_bridge.remote import Remote
from plugbox_bridge.transports import transport_for

_MAX_UNREAD_BYTES = 1 << 20


class Bridge:
    """Messages to and from one remote MCP server. Nothing connects before the first `send`.

    Every request gets one answer, from the server or else an error from the bridge, unless the client cancels it.
    """

    def __init__(self, remote: Remote) -> None:
        self._unread: deque[bytes] = deque()
        self._unread_bytes = 0
        self._readable, self._writable, self._released = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._closed = False
        self._tasks = Tasks()
        loop = asyncio.get_running_loop()
        self._link = Link(loop, remote, transport_for, self._deliver, self._writable.set, self._tasks.spawn)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def send(self, message: bytes) -> None:
        """Queue one JSON-RPC message. After `aclose` it is dropped."""
        if not self._closed:
            self._link.send(message)

    async def drain(self) -> None:
        """Wait until there is room for more messages."""
        while self._link.congested and not self._closed:
            self._writable.clear()
            await self._writable.wait()

    async def receive(self) -> bytes | None:
        """The next message, on one line. None once the bridge is closed and all has been read."""
        while not self._unread:
            if self._closed:
                return None
            self._readable.clear()
            await self._readable.wait()
        message = self._unread.popleft()
        self._unread_bytes -= len(message)
        if self._unread_bytes <= _MAX_UNREAD_BYTES // 2:
            self._link.resume()
        return message

    async def aclose(self) -> None:
        """Fail the calls in flight and end the session. It completes even if cancelled.

        It takes a second at most, but for a token's refresh that is under way, which must not be lost.
        """
        if not self._closed:
            self._closed = True
            self._link.close(self._on_released)
            self._readable.set()
            self._writable.set()
        await self._released.wait()
        await self._tasks.wait()

    def _on_released(self) -> None:
        self._tasks.cancel()
        self._released.set()

    def _deliver(self, message: bytes) -> None:
        self._unread.append(message)
        self._unread_bytes += len(message)
        self._readable.set()
        if self._unread_bytes > _MAX_UNREAD_BYTES:
            self._link.pause()
