"""The connections that a relay is given: a link to its server, and a stream to each client."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from plugbox_bridge.lines import Oversized


class Link(Protocol):
    """Whole messages to and from one run of a server."""

    @property
    def backlog(self) -> int:
        """The bytes that wait for the server to read them, and that no cancellation takes back."""

    def send(self, message: bytes) -> None: ...

    async def drain(self) -> None: ...

    async def receive(self) -> bytes | Oversized | None:
        """The next message, or None at the end."""

    async def explain(self) -> str:
        """Why the messages ended, as a clause: "it exited with status 1". Bounded in time."""

    async def aclose(self) -> None: ...


class Stream(Protocol):
    """Bytes to and from a client."""

    async def read(self) -> bytes:
        """The next bytes, or none at the end."""

    def write(self, data: bytes) -> None: ...

    async def drain(self) -> None: ...


async def until(changed: asyncio.Event, holds: Callable[[], object]) -> None:
    """Wait for a condition. Whatever may make it true sets `changed`."""
    while not holds():
        changed.clear()
        await changed.wait()
