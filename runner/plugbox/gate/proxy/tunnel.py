"""Carries bytes between a program in the sandbox and a host outside."""

import asyncio
from contextlib import suppress

from plugbox.gate.credentials.trust import Trust
from plugbox.gate.policy.router import Router
from plugbox.gate.proxy.dial import dial
from plugbox.gate.wire import Wire
from plugbox.sandbox.channel import Channel
from plugbox.tasks import task_group

#: How long a connection may stay silent once one side has finished. A peer that never closes would hold it for good.
_HALF_OPEN_SECONDS = 60


async def tunnel(
    channel: Channel,
    router: Router,
    trust: Trust | None,
    host: str,
    port: int,
    via: str,
    greeting: bytes = b"",
    early: bytes = b"",
) -> None:
    """`greeting` tells the program that the way is open; `early` is what it has sent already."""
    async with router.passage(host, port, via, tls=port != 80) as permit:
        wire = await dial(permit, trust)
        try:
            router.check(permit.host, port, via)  # The policy may have changed during the dial.
            channel.write(greeting)
            with suppress(OSError):
                wire.write(early)
                await splice(channel, wire)
        finally:
            wire.close()


async def splice(channel: Channel, wire: Wire) -> None:
    """Each direction ends by itself, so that a half-closed connection works as it does on any network."""
    pieces = 0

    async def upload() -> None:
        nonlocal pieces
        with suppress(OSError):  # The answer of a server that stopped reading may still be on its way.
            while data := await channel.read():
                pieces += 1
                wire.write(data)
                await wire.drain()
            wire.write_eof()

    async def download() -> bool:
        """Whether the other direction is still of use."""
        nonlocal pieces
        with suppress(OSError):
            while data := await wire.read():
                pieces += 1
                channel.write(data)
                await channel.drain()
            channel.write_eof()
            return not wire.closed
        return False

    async with task_group() as group:
        up, down = group.create_task(upload()), group.create_task(download())
        await asyncio.wait((up, down), return_when=asyncio.FIRST_COMPLETED)
        other, seen = down if up.done() else up, -1
        while not other.done() and seen != pieces and (other is down or down.result()):
            seen = pieces
            await asyncio.wait([other], timeout=_HALF_OPEN_SECONDS)
        other.cancel()
