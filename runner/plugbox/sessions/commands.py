"""Runs one command in a session, and collects its output."""

import asyncio
import os
from collections.abc import AsyncIterable, Mapping, Sequence
from contextlib import suppress

from msgspec import Struct

from plugbox.errors import InvalidInput
from plugbox.sandbox.channel import Channel
from plugbox.sandbox.identity import Identity
from plugbox.sandbox.sandbox import Sandbox
from plugbox.sessions.data.transfer import check_content
from plugbox.tasks import task_group, within

_LAST_OUTPUT_SECONDS = 5


class Completed(Struct, frozen=True):
    """How a command ended, and what it printed."""

    #: The exit status, negative for a signal.
    status: int
    stdout: bytes
    stderr: bytes
    #: Whether it was killed for running past its time.
    timed_out: bool = False
    #: Whether output past `limits.message_bytes` was dropped, or had not ended soon after the command did.
    truncated: bool = False


async def run_command(
    sandbox: Sandbox,
    argv: Sequence[str],
    stdin: bytes | AsyncIterable[bytes],
    env: Mapping[str, str] | None,
    cwd: str,
    seconds: float | None,
    identity: Identity | None = None,
) -> Completed:
    """Run a command to its end, or for `seconds`, and end all that it has started."""
    if not isinstance(argv, list | tuple) or not argv or not all(isinstance(it, str | os.PathLike) for it in argv):
        raise InvalidInput('A command is a list of words, such as ["sh", "-c", "ls | wc -l"].', param="command")
    if not all(isinstance(text, str) for pair in (env or {}).items() for text in pair):
        raise InvalidInput("The names and values of `env` must be text.", param="env")
    check_content(stdin, "stdin")
    limit = sandbox.limits.message_bytes
    with await sandbox.spawn([*map(os.fspath, argv)], env=env, cwd=os.fspath(cwd), identity=identity) as process:
        async with task_group() as group:
            feeding = group.create_task(feed(process.stdio, stdin))
            outputs = [group.create_task(_collect(channel, limit)) for channel in (process.stdio, process.stderr)]
            await within(seconds, process.wait())
            timed_out = process.status is None
            feeding.cancel()
            await process.finish()
            # A program outside the tree may hold the pipes open.
            _, unfinished = await asyncio.wait(outputs, timeout=_LAST_OUTPUT_SECONDS)
            process.close()
        sandbox.check()
    stdout, stderr = (task.result() for task in outputs)
    truncated = max(len(stdout), len(stderr)) > limit or bool(unfinished)
    return Completed(await process.wait(), bytes(stdout[:limit]), bytes(stderr[:limit]), timed_out, truncated)


async def feed(channel: Channel, source: bytes | AsyncIterable[bytes]) -> None:
    """Give a program all its input, or as much as it takes."""
    if isinstance(source, bytes | bytearray | memoryview):
        channel.write(bytes(source))
    else:
        with suppress(BrokenPipeError):
            async for data in source:
                channel.write(data)
                await channel.drain()
    channel.write_eof()


async def _collect(channel: Channel, limit: int) -> bytearray:
    output = bytearray()
    async for data in channel:
        if len(output) <= limit:
            output += data
    return output
