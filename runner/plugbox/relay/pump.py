"""Joins a byte stream of newline-delimited JSON-RPC to a relay's client."""

import asyncio

from plugbox.pacing import Lines, Share
from plugbox.relay.client import Client
from plugbox.relay.link import Stream
from plugbox.tasks import task_group

#: Small messages go out together, up to this much. A larger one is not copied to have its line ending added.
_WRITE_BYTES = 256 << 10


async def pump(stream: Stream, client: Client, *, linger: float | None = None) -> None:
    """Serve until the stream breaks, or its input has ended and every request has its answer. Closes the client.

    With `linger`, the answers are waited for no longer than that many seconds.
    """

    async def read() -> None:
        await _read(stream, client)
        if linger is not None:
            await asyncio.sleep(linger)
            client.close()

    try:
        async with task_group() as group:
            reading = group.create_task(read())
            await _write(stream, client)
            reading.cancel()
    except ConnectionError:
        pass
    finally:
        client.close()


async def _read(stream: Stream, client: Client) -> None:
    lines, share = Lines(stream.read, client.limit), Share()
    while group := await lines.next_group():
        for line in group:
            client.send(line)
            if share.spent:
                await share.renew()
        await client.drain()
    client.end_input()


async def _write(stream: Stream, client: Client) -> None:
    while (message := await client.receive()) is not None:
        if len(message) > _WRITE_BYTES:
            stream.write(message)
            stream.write(b"\n")
        else:
            lines, size = [message], len(message)
            while size < _WRITE_BYTES and (message := client.receive_nowait()) is not None:
                lines.append(message)
                size += len(message)
            stream.write(b"\n".join([*lines, b""]))
        await stream.drain()
