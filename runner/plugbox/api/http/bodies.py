"""Request bodies, bounded in size, in time, and in how many large ones are in memory at once."""

import asyncio
import ctypes
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import IO, Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from plugbox.api.http.decoding import decode
from plugbox.api.http.large_uploads import UploadProcess
from plugbox.errors import AtCapacity, FileTooLarge, RequestStalled
from plugbox.settings import Settings
from plugbox.state import nameless_file, using_state

STALL_SECONDS = 120
#: In the scope of a request whose whole body is here. It cannot stall, so reading it needs no timer.
ARRIVED = "plugbox.arrived"
_LARGE_BYTES, _TRIM_BYTES = 1 << 20, 16 << 20
#: From here on, a process for the packages costs their sender less than they would cost all others without it.
_OWN_PROCESS_BYTES = 8 << 20
#: How many bodies of the largest size may be held, and how many large ones are decoded at once.
_SPOOLED, _DECODED = 4, 2


class _Arriving:
    """Reads a body as it arrives. One that is cut off, stalls or passes `limit` raises, and so never looks whole."""

    def __init__(self, request: Request, limit: int) -> None:
        self._receive, self._limit = request.receive, limit
        self._size, self._more = 0, True
        self._next = self._receive if ARRIVED in request.scope else self._in_time
        for name, value in request.scope["headers"]:
            if name == b"content-length":
                self._check(int(value))

    async def take(self, enough: int) -> bytes:
        """At least `enough` bytes, or all that are left."""
        taken, goal = [], self._size + enough
        while self._more and self._size < goal:
            message = await self._next()
            if message["type"] != "http.request":
                raise ClientDisconnect
            taken.append(message.get("body", b""))
            self._size, self._more = self._size + len(taken[-1]), message.get("more_body", False)
            self._check(self._size)
        return b"".join(taken)

    async def _in_time(self) -> Message:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                return await self._receive()
        except TimeoutError:
            raise RequestStalled(f"No more of the request's body came for {STALL_SECONDS} seconds.") from None

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise FileTooLarge(f"The request's body is over the limit of {self._limit} bytes.", max_bytes=self._limit)


def stream(request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    """A length that is declared to be over the limit is refused at once, before any iterating."""
    body = _Arriving(request, limit)

    async def pieces() -> AsyncGenerator[bytes, None]:
        while data := await body.take(1):
            yield data

    return pieces()


class Bodies:
    """Reads whole bodies. A large one waits on the disk until it is whole, so a slow sender holds no memory."""

    def __init__(self, settings: Settings) -> None:
        self._home, self._limit = settings.home, settings.worker.body_bytes
        self._decoding = asyncio.Semaphore(_DECODED)
        self._held = 0
        self._uploads = UploadProcess(settings)

    @asynccontextmanager
    async def json(self, request: Request, principal: str) -> AsyncIterator[Any]:
        """The body as JSON values. In a large one, each valid package has been stored, and is named by its blob."""
        body = _Arriving(request, self._limit)
        if len(head := await body.take(_LARGE_BYTES)) < _LARGE_BYTES:
            yield decode(head)
            return
        async with self._spooled(head, body) as (spool, size):
            async with self._decoding:
                if size >= _OWN_PROCESS_BYTES and (rest := await self._uploads.store_packages(spool, principal)):
                    value = await asyncio.to_thread(decode, rest)
                else:
                    value = await asyncio.to_thread(_parse_file, spool, decode)
            yield value

    async def read(self, request: Request, limit: int) -> bytes:
        """The body as it is."""
        body = _Arriving(request, limit)
        if len(head := await body.take(_LARGE_BYTES)) < _LARGE_BYTES:
            return head
        async with self._spooled(head, body) as (spool, _), self._decoding:
            return bytes(await asyncio.to_thread(_parse_file, spool, bytes))

    @asynccontextmanager
    async def _spooled(self, data: bytes, rest: _Arriving) -> AsyncIterator[tuple[IO[bytes], int]]:
        size = 0
        async with nameless_file(self._home) as spool:
            try:
                while data:
                    if self._held + len(data) > _SPOOLED * self._limit:
                        raise AtCapacity("Too many large requests are arriving; try again.", retry_after_ms=2000)
                    size, self._held = size + len(data), self._held + len(data)
                    with using_state():
                        await asyncio.to_thread(spool.write, data)
                    data = await rest.take(_LARGE_BYTES)
                with using_state():
                    spool.seek(0)
                yield spool, size
            finally:
                self._held -= size


def _parse_file(file: IO[bytes], parse: Callable[[bytes], Any]) -> Any:
    file.seek(0)
    try:
        return parse(file.read())
    finally:
        # glibc keeps what a thread has freed, which after one large package is twice the package's size.
        if file.tell() > _TRIM_BYTES and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)
