"""The worker's end of one byte channel into a sandbox."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable

from plugbox.sandbox.backend import Instance
from plugbox.sandbox.guest.wire import CHUNK, CLOSE, CREDIT, DATA, END, NUMBER, WINDOW, frame


class Channel:
    """A byte stream both ways, like an asyncio stream pair. One that nobody reads holds up its own peer alone."""

    def __init__(self, stream: Instance, number: int, forget: Callable[[int], object]) -> None:
        self._stream, self.number, self._forget = stream, number, forget
        self._received: list[bytes] = []
        self._unacknowledged = self._consumed = 0
        self._unsent: deque[memoryview] = deque()
        self._backlog = 0
        self._credit = WINDOW
        self._owes_end = False
        self._ended = self._broken = self._finished = self._closed = False
        self._readable, self._flushed = asyncio.Event(), asyncio.Event()

    async def read(self) -> bytes:
        """All that has arrived; nothing once the peer has finished, or the channel or its sandbox has ended."""
        while not self._received:
            if self._ended:
                return b""
            self._readable.clear()
            await self._readable.wait()
        data = b"".join(self._received)
        self._received.clear()
        self._consumed += len(data)
        if self._consumed >= WINDOW // 4 and not self._ended:
            self._stream.write(frame(CREDIT, self.number, NUMBER.pack(self._consumed)))
            self._unacknowledged -= self._consumed
            self._consumed = 0
        return data

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while data := await self.read():
            yield data

    def write(self, data: bytes) -> None:
        """Queue bytes. They are dropped if the peer takes no more, which `drain` reports."""
        if data and not self._broken and not self._finished:
            self._unsent.append(memoryview(data))
            self._backlog += len(data)
            self._flush()

    @property
    def backlog(self) -> int:
        """How many written bytes the peer has had no room for."""
        return self._backlog

    async def drain(self) -> None:
        """Wait until the peer has room. Raises `BrokenPipeError` if it takes no more."""
        while self._unsent:
            self._flushed.clear()
            await self._flushed.wait()
        await self._stream.drain()
        if self._broken:
            raise BrokenPipeError("the program in the sandbox takes no more input")

    def write_eof(self) -> None:
        if not self._finished:
            self._finished = self._owes_end = True
            self._flush()

    def close(self) -> None:
        """Stop reading, and release the channel. What the peer has no room for by now is dropped: `drain` first."""
        if not self._closed:
            self._closed = self._finished = True
            self._received.clear()
            self.lose()
            self._stream.write(frame(CLOSE, self.number))
            self._forget(self.number)

    def lose(self) -> None:
        """The sandbox has ended. What has arrived can still be read."""
        self._ended = True
        self._readable.set()
        self._break()

    def receive(self, kind: int, payload: bytes) -> None:
        """Take a frame from the guest. Raises `ValueError` for one that breaks the protocol."""
        if kind == DATA and payload and not self._ended:
            self._unacknowledged += len(payload)
            if self._unacknowledged > WINDOW:
                raise ValueError("more data than it had credit for")
            self._received.append(payload)
            if len(self._received) > 1024:  # Each piece costs more memory than a few bytes do.
                self._received[:] = [b"".join(self._received)]
            self._readable.set()
        elif kind == END:
            self._ended = True
            self._readable.set()
        elif kind == CREDIT:
            granted = NUMBER.unpack(payload)[0]
            if not 0 < granted <= WINDOW - self._credit:
                raise ValueError("credit for bytes that were never sent")
            self._credit += granted
            self._flush()
        elif kind == CLOSE:
            self._break()
        else:
            raise ValueError(f"a frame of kind {kind} on a byte channel")

    def _break(self) -> None:
        self._broken = True
        self._unsent.clear()
        self._backlog = 0
        self._flushed.set()

    def _flush(self) -> None:
        while self._unsent and self._credit:
            data = self._unsent.popleft()
            size = min(len(data), self._credit, CHUNK)
            if size < len(data):
                self._unsent.appendleft(data[size:])
            self._credit -= size
            self._backlog -= size
            self._stream.write(frame(DATA, self.number, data[:size]))
        if not self._unsent:
            self._flushed.set()
            if self._owes_end:
                self._owes_end = False
                self._stream.write(frame(END, self.number))
