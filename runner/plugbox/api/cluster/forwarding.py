"""Passes a request on to another worker, and its answer back, both as streams."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send
from yarl import URL

from plugbox.api.http.bodies import STALL_SECONDS
from plugbox.api.http.responses import while_connected
from plugbox.api.http.tls import Tls
from plugbox.log import log

HOPS = b"x-plugbox-hops"
#: RFC 9110 §7.6.1, and what each worker adds itself.
_NOT_PASSED = frozenset(
    (b"connection", b"keep-alive", b"te", b"transfer-encoding", b"upgrade", b"expect", b"x-content-type-options", HOPS)
)
_CONNECT_SECONDS = 2


class NotDelivered(Exception):
    """There was no connection, so the request is still unread."""


class Interrupted(Exception):
    """The other worker may have had the request."""


def hops_of(scope: Scope) -> int:
    """How many workers have passed this request on."""
    return len(dict(scope["headers"]).get(HOPS, b""))


class Forwarder:
    """The caller's own credential goes with the request, so the other worker checks it as it does any other."""

    def __init__(self, tls: Tls | None) -> None:
        self._tls = tls
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=tls.client if tls else True),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
        )

    async def forward(self, url: str, scope: Scope, receive: Receive, send: Send) -> None:
        if self._tls and not url.startswith("https:"):  # The request has a token in it.
            raise NotDelivered
        given = [(name, value) for name, value in scope["headers"] if name not in _NOT_PASSED]
        headers = [(name.decode(), value.decode(errors="replace")) for name, value in given]
        headers.append((HOPS.decode(), "+" * (hops_of(scope) + 1)))
        target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"]))).decode("latin-1")
        caller = _CallerBody(scope, receive)

        async def exchange() -> None:
            options: dict[str, Any] = {"headers": headers, "data": caller.body(), "allow_redirects": False}
            options |= {"middlewares": (caller.only_once,), "server_hostname": self._tls and self._tls.peer_name}
            async with self._session.request(scope["method"], URL(url + target, encoded=True), **options) as answer:
                await _relay(answer, send)

        try:
            await while_connected(caller.after_body, exchange())
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            if isinstance(error, aiohttp.ClientSSLError):
                log.warning("peer_not_trusted", url=url, cause=str(error))
            raise (Interrupted if caller.begun else NotDelivered) from None
        except aiohttp.ClientError:
            raise Interrupted from None
        await send({"type": "http.response.body"})

    async def aclose(self) -> None:
        await self._session.close()


class _CallerBody:
    """The body is read only as the other worker takes it. After it, all that a caller can say is that it has left."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self._receive, self._read = receive, asyncio.Event()
        self.begun = False
        headers = dict(scope["headers"])
        if headers.get(b"content-length", b"0") == b"0" and b"transfer-encoding" not in headers:
            self._read.set()

    def body(self) -> AsyncIterator[bytes] | None:
        return None if self._read.is_set() else self._pieces()

    async def only_once(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """aiohttp repeats a PUT whose connection broke, and would send the rest of its body as if it were all."""
        if self.begun:
            raise Interrupted
        return await send(request)

    async def after_body(self) -> Message:
        await self._read.wait()
        return await self._receive()

    async def _pieces(self) -> AsyncIterator[bytes]:
        self.begun = True
        while not self._read.is_set():
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            if not message.get("more_body"):
                self._read.set()
            yield message.get("body", b"")


async def _relay(answer: aiohttp.ClientResponse, send: Send) -> None:
    headers = [(name.lower(), value) for name, value in answer.raw_headers if name.lower() not in _NOT_PASSED]
    await send({"type": "http.response.start", "status": answer.status, "headers": headers})
    async for piece in answer.content.iter_any():
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        except TimeoutError:
            raise ClientDisconnect from None
