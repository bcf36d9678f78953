"""This process's standard streams, for asyncio."""

import asyncio
import os
import select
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
        self._room = select.poll()
        self._room.register(sink, select.POLLOUT)

    async def read(self) -> bytes:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        with suppress(OSError):  # A file or /dev/null cannot be waited for, and never blocks.
            loop.add_reader(self._source, readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(self._source)
        with suppress(OSError):
            return os.read(self._source, 1 << 18)
        return b""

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
