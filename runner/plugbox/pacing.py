"""Reading from a peer that may flood, without keeping the event loop from its other work."""

import asyncio
from collections.abc import Awaitable, Callable
from time import perf_counter

from plugbox_bridge.lines import LineSplitter, Oversized

Read = Callable[[], Awaitable[bytes]]

_SHARE_SECONDS = 0.0005
_RATION, _BURST_SECONDS = 0.1, 0.1
_SLICE_BYTES = 4096
_SLICE_LINES = 256


class Share:
    """A task's share of the event loop. A read that finds data waiting never gives the loop back by itself."""

    def __init__(self) -> None:
        self._ends = perf_counter() + _SHARE_SECONDS

    @property
    def spent(self) -> bool:
        return perf_counter() > self._ends

    async def renew(self) -> None:
        await asyncio.sleep(0)
        self._ends = perf_counter() + _SHARE_SECONDS


class Ration:
    """Limits work that nobody asked for to a tenth of the time, after a burst. Its source then blocks as well."""

    def __init__(self) -> None:
        self._paid_until = 0.0

    async def charge(self, seconds: float) -> None:
        now = perf_counter()
        self._paid_until = max(self._paid_until, now - _BURST_SECONDS) + max(seconds, _SHARE_SECONDS) / _RATION
        await asyncio.sleep(self._paid_until - now)


class Lines:
    """A stream's lines, in groups that are quick to cut."""

    def __init__(self, read: Read, limit: int) -> None:
        self._read = read
        self._splitter = LineSplitter(limit)
        self._uncut = memoryview(b"")
        self._ended = False

    async def next_group(self) -> list[bytes | Oversized]:
        """Empty at the end of the stream."""
        while True:
            if self._uncut:
                await asyncio.sleep(0)
                data, self._uncut = bytes(self._uncut[:_SLICE_BYTES]), self._uncut[_SLICE_BYTES:]
            elif self._ended or not (data := await self._read()):
                self._ended = True
                return self._splitter.finish()
            elif len(data) > _SLICE_BYTES and b"\n" in data and data.count(b"\n") > _SLICE_LINES:
                self._uncut = memoryview(data)
                continue
            if lines := self._splitter.feed(data):
                return lines
