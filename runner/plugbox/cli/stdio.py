"""This process's standard streams, for asyncio."""

import asyncio
import errno
import fcntl
import os
import select
import sys
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress


class Stdio:
    """Reads one descriptor and writes another, of any kind.

    asyncio's pipe transports refuse files, and make a descriptor non-blocking for every process that shares it.
    """

    def __init__(self, source: int = 0, sink: int = 1) -> None:
        self._source, self._sink = source, sink
        self._unsent: deque[bytes] = deque()
        self._writer: asyncio.Task[None] | None = None
        self._error: OSError | None = None
        self._waiter: asyncio.Future[bytes] | None = None
        self._watching = False
        self._room = select.poll()
        self._room.register(sink, select.POLLOUT)
        if sys.platform == "linux":
            with suppress(OSError):  # A large result then takes a few writes, not hundreds.
                fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, 1 << 20)

    async def read(self) -> bytes:
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[bytes] = loop.create_future()
        self._waiter = waiter
        try:
            if not self._watching:
                loop.add_reader(self._source, self._readable, loop)
                self._watching = True
        except OSError:  # A file or /dev/null cannot be waited for, and never blocks.
            await asyncio.sleep(0)
            return self._take()
        return await waiter

    def _readable(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._waiter and not self._waiter.done():
            try:
                self._waiter.set_result(self._take())
            except OSError as error:
                self._waiter.set_exception(error)
        else:
            loop.remove_reader(self._source)
            self._watching = False

    def _take(self) -> bytes:
        try:
            return os.read(self._source, 1 << 18)
        except OSError as error:
            if error.errno in (errno.ECONNRESET, errno.EBADF):  # `nohup` leaves a stdin that cannot be read.
                return b""
            raise

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while data := await self.read():
            yield data

    def write(self, data: bytes) -> None:
        if self._error:
            return
        if not self._unsent and len(data) <= select.PIPE_BUF and self._room.poll(0):
            try:  # This much fits at once, so most messages need no task.
                data = data[os.write(self._sink, data) :]
            except OSError as error:
                self._error = error
                return
        if data:
            self._unsent.append(data)
            if len(self._unsent) == 1:
                self._writer = asyncio.create_task(self._flush())

    async def drain(self) -> None:
        if self._writer and not self._writer.done():
            await asyncio.shield(self._writer)
        if self._error:
            raise self._error

    async def _flush(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self._unsent:
                await self._send(loop, memoryview(self._unsent[0]))
                self._unsent.popleft()
        except OSError as error:
            self._error = error
            self._unsent.clear()

    async def _send(self, loop: asyncio.AbstractEventLoop, rest: memoryview) -> None:
        while rest:
            if not self._room.poll(0):
                writable = asyncio.Event()
                loop.add_writer(self._sink, writable.set)
                try:
                    await writable.wait()
                finally:
                    loop.remove_writer(self._sink)
            blocking = os.get_blocking(self._sink)
            os.set_blocking(self._sink, False)
            try:
                with suppress(BlockingIOError):
                    rest = rest[os.write(self._sink, rest) :]
            finally:
                os.set_blocking(self._sink, blocking)
