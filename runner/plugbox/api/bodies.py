"""Request bodies, bounded in size, in time, and in how many large ones are in memory at once."""

import asyncio
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import ExitStack
from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from plugbox.api.problems import RequestStalled
from plugbox.errors import AtCapacity, FileTooLarge, InvalidInput
from plugbox.plugins.state import using_state
from plugbox.settings import Settings

T = TypeVar("T")
STALL_SECONDS = 120
_SMALL_BYTES = 1 << 20
#: How many bodies of the largest size may wait on the disk, and how many large ones are decoded at once.
_SPOOLED, _DECODED = 4, 2


def too_large(limit: int) -> FileTooLarge:
    return FileTooLarge(f"The request's body is over the limit of {limit} bytes.", max_bytes=limit)


def stream(request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    """The body as it arrives. One that is cut off, stalls or passes `limit` raises, and so never looks whole."""
    if int(request.headers.get("content-length") or 0) > limit:
        raise too_large(limit)
    return _pieces(request, limit)


async def _pieces(request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    size, more = 0, True
    while more:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                message = await request.receive()
        except TimeoutError:
            raise RequestStalled(f"No more of the request's body came for {STALL_SECONDS} seconds.") from None
        if message["type"] != "http.request":
            raise ClientDisconnect
        data, more = message.get("body", b""), message.get("more_body", False)
        if (size := size + len(data)) > limit:
            raise too_large(limit)
        if data:
            yield data


def decode(body: bytes, shape: type[T]) -> T:
    """JSON as a `shape`."""
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=shape)
    except msgspec.ValidationError as error:
        raise invalid(error) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidInput(f"The request's body is not JSON in UTF-8: {error}.") from None
    except RecursionError:
        raise InvalidInput("The request's body is nested too deeply.") from None


def invalid(error: msgspec.ValidationError) -> InvalidInput:
    place = str(error).partition(" - at `$")[2].rstrip("`").replace("[", ".").replace("]", "").lstrip(".")
    return InvalidInput(f"{str(error)[:500]}.", param=place or None)


class Bodies:
    def __init__(self, settings: Settings) -> None:
        self._home, self._limit = settings.home, settings.worker.body_bytes
        self._decoding = asyncio.Semaphore(_DECODED)
        self._spooled = 0

    async def load(self, request: Request, parse: Callable[[bytes], T]) -> T:
        """What `parse` makes of the whole body, on a thread."""
        pieces = stream(request, self._limit)
        head = await _gather(pieces)
        if len(head) <= _SMALL_BYTES:
            return await asyncio.to_thread(parse, head)
        return await self._load_large(head, pieces, parse)

    async def read(self, request: Request, limit: int) -> bytes:
        """The whole body as it is."""
        pieces = stream(request, limit)
        head = await _gather(pieces)
        return head if len(head) <= _SMALL_BYTES else await self._load_large(head, pieces, bytes)

    async def _load_large(self, data: bytes, rest: AsyncIterator[bytes], parse: Callable[[bytes], T]) -> T:
        """The body waits on the disk until it is whole, so that a slow sender keeps nobody from a place in memory."""
        size = 0
        with ExitStack() as stack:
            with using_state():
                spool = stack.enter_context(tempfile.TemporaryFile(dir=self._home))
            try:
                while data:
                    if self._spooled + len(data) > _SPOOLED * self._limit:
                        raise AtCapacity("Too many large requests are arriving; try again.", retry_after_ms=2000)
                    size, self._spooled = size + len(data), self._spooled + len(data)
                    with using_state():
                        await asyncio.to_thread(spool.write, data)
                    data = await _gather(rest)
                async with self._decoding:
                    spool.seek(0)
                    return await asyncio.to_thread(lambda: parse(spool.read()))
            finally:
                self._spooled -= size


async def _gather(pieces: AsyncIterator[bytes]) -> bytes:
    """All that is left, or as much as makes it large."""
    taken, size = [], 0
    async for data in pieces:
        taken.append(data)
        if (size := size + len(data)) > _SMALL_BYTES:
            break
    return b"".join(taken)
