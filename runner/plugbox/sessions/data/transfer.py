"""Streams to and from a job, which may stall, lie or die at any moment."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import TypeVar

from plugbox.errors import InvalidInput, JobFailed
from plugbox.sandbox.process import Process, job_deadline
from plugbox.sandbox.sandbox import Job, Sandbox
from plugbox.tasks import within

T = TypeVar("T")
Content = bytes | AsyncIterable[bytes]

PIECE = 1 << 20
STALL_SECONDS = 300
_TIDY_SECONDS = 2


async def unless_stalled(step: Awaitable[T]) -> T:
    """Bound one wait for the sandbox. Waits for the caller's own source or reader are the caller's to bound."""
    async with job_deadline(STALL_SECONDS, "File work in the sandbox made no progress for {}."):
        return await step


def check_content(content: object, name: str = "content") -> None:
    if not isinstance(content, bytes | bytearray | memoryview | AsyncIterable):
        kind = type(content).__name__
        raise InvalidInput(f"The {name} must be bytes, or an async iterable of bytes, not {kind}.", param=name)


async def pieces(content: Content) -> AsyncIterator[bytes]:
    """None is empty, or longer than `PIECE`."""
    check_content(content)
    if isinstance(content, bytes | bytearray | memoryview):
        for start in range(0, len(content), PIECE):
            yield content[start : start + PIECE]
    else:
        async for data in content:
            async for piece in pieces(data):
                yield piece


@asynccontextmanager
async def feeding(sandbox: Sandbox, job: Job, *arguments: object) -> AsyncIterator[Process]:
    """A job to `send` to. Leaving the block ends its input, and raises its error."""
    with await unless_stalled(sandbox.job(job, *arguments)) as process:
        try:
            yield process
        except BaseException:
            process.stdio.write_eof()  # It finds its input cut off, and removes what it has written.
            await within(_TIDY_SECONDS, process.wait())
            raise
        process.stdio.write_eof()
        await unless_stalled(process.succeeded())


async def send(process: Process, *parts: bytes) -> None:
    try:
        await unless_stalled(process.stdio.drain())
    except BrokenPipeError:
        await unless_stalled(process.succeeded())
        raise JobFailed("File work in the sandbox ended before its input did.") from None
    for part in parts:
        process.stdio.write(part)
