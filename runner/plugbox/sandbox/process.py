"""A process in a sandbox."""

import asyncio
import errno
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from plugbox.errors import JobFailed
from plugbox.sandbox.channel import Channel
from plugbox.sandbox.connection import ANSWER_SECONDS, Connection
from plugbox.sandbox.identity import Identity
from plugbox.tasks import within

_ERROR_BYTES = 4096


@asynccontextmanager
async def job_deadline(seconds: float, failure: str) -> AsyncIterator[asyncio.Timeout]:
    """Bound a wait for a job. `failure` says what went wrong, and has `{}` in place of the time."""
    try:
        async with asyncio.timeout(seconds) as deadline:
            yield deadline
    except TimeoutError:
        raise JobFailed(failure.format(f"{seconds:g} s")) from None


class Process:
    """A program or a job. Closing it, as `with` does, ends its whole tree and releases its channels."""

    def __init__(self, connection: Connection, identity: Identity | None) -> None:
        self._connection, self.identity = connection, identity
        self.number = connection.reserve()
        #: Writing feeds stdin; reading yields stdout.
        self.stdio: Channel = connection.channel(self.number)
        self.stderr: Channel = connection.channel(self.number + 1)
        #: The exit status once it has ended, negative for a signal.
        self.status: int | None = None
        self._exited = asyncio.Event()
        self._closed = False
        connection.exits[self.number] = self._exit

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def wait(self) -> int:
        """The exit status. A process that went down with its sandbox was killed."""
        await self._exited.wait()
        assert self.status is not None
        return self.status

    def signal(self, number: int) -> None:
        """Signal the process and its group."""
        self._connection.tell(self.number, "signal", int(number))

    def kill(self) -> None:
        """End the process and all that it started, daemons included. This also works after its own exit."""
        self.signal(signal.SIGKILL)

    async def finish(self) -> int:
        """Kill what is left of the tree, so that its output ends, and return the process's own status."""
        self.kill()
        if not await within(ANSWER_SECONDS, self.wait()):
            self._connection.end(f"a program in it outlived SIGKILL by {ANSWER_SECONDS} s")
        return await self.wait()

    def resize(self, rows: int, columns: int) -> None:
        self._connection.tell(self.number, "resize", rows, columns)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.kill()
            self.stdio.close()
            self.stderr.close()

    def abandon(self) -> None:
        """For a process that never started, and so will never be reported as ended."""
        self._connection.exits.pop(self.number, None)
        self.close()

    async def succeeded(self) -> None:
        """Wait for a job's end, and raise its error if it had one."""
        text = b""
        async for data in self.stderr:
            text = (text + data)[-_ERROR_BYTES:]
        status = await self.wait()
        self._connection.check()  # A job may end well, and the last of its output be lost with the sandbox.
        if status:
            reason = text.decode(errors="replace") or f"it ended with status {status}"
            raise JobFailed(f"File work in the sandbox failed: {reason}.", status if status in errno.errorcode else 0)

    def _exit(self, status: int | None) -> None:
        self.status = -signal.SIGKILL if status is None else status
        self._exited.set()
