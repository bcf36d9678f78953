"""Builds the answers of routes: JSON, and streams that end when their reader leaves."""

import asyncio
import mimetypes
from collections.abc import AsyncIterable, Coroutine, Mapping
from contextlib import AsyncExitStack, aclosing
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from plugbox.api.http.bodies import STALL_SECONDS
from plugbox.tasks import Tasks

T = TypeVar("T")
EVENT_STREAM = "text/event-stream"
#: `X-Accel-Buffering` keeps nginx from holding events back.
EVENT_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
KEEP_ALIVE, KEEP_ALIVE_SECONDS = b": \n\n", 15.0


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def download_headers(path: str, size: int) -> dict[str, str]:
    """For a file that a sandbox wrote. A browser runs none of it (UHP Security)."""
    kind, packing = mimetypes.guess_type(f"/{path}")
    kind = "application/gzip" if packing == "gzip" else None if packing else kind
    return {
        "Content-Type": kind or "application/octet-stream",
        "Content-Length": str(size),
        "Content-Security-Policy": "sandbox; default-src 'none'",
    }


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Do `work`, unless the caller hangs up first. The request's body must have been read, or be of no use."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        hung_up.reschedule(0)

    try:
        async with asyncio.timeout(None) as hung_up:
            async with aclosing(Tasks()) as tasks:
                tasks.start(watch())
                return await work
    except TimeoutError:
        if hung_up.expired():
            raise ClientDisconnect from None
        raise


class Streamed(Response):
    """Sends each piece as it comes. `holding` is left when the answer ends, however it does."""

    def __init__(
        self,
        pieces: AsyncIterable[bytes],
        headers: Mapping[str, str] | None = None,
        media_type: str | None = None,
        holding: AsyncExitStack | None = None,
    ) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers(headers)
        self._pieces, self._holding = pieces, holding or AsyncExitStack()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._holding:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            await while_connected(receive, self._send_pieces(send))
        await send({"type": "http.response.body"})

    async def _send_pieces(self, send: Send) -> None:
        pieces = aiter(self._pieces)
        if close := getattr(pieces, "aclose", None):
            self._holding.push_async_callback(close)
        async for piece in pieces:
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
            except TimeoutError:
                raise ClientDisconnect from None
