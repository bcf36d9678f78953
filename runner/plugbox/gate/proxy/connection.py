"""The HTTP proxy that programs in the sandbox are pointed to."""

from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

import h11

from plugbox.errors import BadRequest, PlugboxError, Unreachable
from plugbox.gate.credentials.trust import Trust
from plugbox.gate.policy.hosts import canonical_host, origin_of, split_port
from plugbox.gate.policy.router import Router
from plugbox.gate.proxy.messages import Client, Server, end_to_end, exchange, pass_on
from plugbox.gate.proxy.tunnel import tunnel
from plugbox.sandbox.channel import Channel
from plugbox_bridge.urls import Origin

_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_TEXT = [(b"Content-Type", b"text/plain; charset=utf-8"), (b"Connection", b"close")]


class ProxyConnection:
    def __init__(self, channel: Channel, router: Router, trust: Trust | None) -> None:
        self._channel, self._router, self._trust = channel, router, trust
        self._client = Client(channel)
        self._server: Server | None = None
        self._origin: Origin | None = None

    async def serve(self) -> None:
        try:
            with suppress(OSError):
                await self._serve()
        finally:
            if self._server:
                await self._server.aclose()

    async def _serve(self) -> None:
        try:
            async for request in self._client.requests():
                await (self._connect(request) if request.method == b"CONNECT" else self._forward(request))
        except PlugboxError as error:
            # Many programs show the status line of a refused CONNECT and nothing else.
            reason = error.message.encode("ascii", "replace").decode()
            await self._client.reply(error.status, f"{error.message}\n".encode(), _TEXT, reason)
            await self._client.discard_body()
        except h11.RemoteProtocolError as error:
            await self._client.reply(error.error_status_hint, b"Plugbox's proxy takes HTTP/1.1.\n", _TEXT)

    async def _connect(self, request: h11.Request) -> None:
        try:
            host, port = split_port(request.target.decode())
            host = canonical_host(host)
        except ValueError:
            port = None
        if port is None or not isinstance(await self._client.next(), h11.EndOfMessage):
            raise BadRequest("CONNECT needs HOST:PORT, and no body.")
        early = self._client.state.trailing_data[0]
        await tunnel(self._channel, self._router, self._trust, host, port, "proxy", _ESTABLISHED, early)

    async def _forward(self, request: h11.Request) -> None:
        try:
            origin, url = origin_of(request.target.decode()), urlsplit(request.target)
        except ValueError:
            raise BadRequest("Plugbox's proxy needs a whole URL, such as http://example.com/.") from None
        # Some clients, such as axios, ask a proxy for an https URL itself and leave TLS to it.
        tls = origin.scheme == "https"
        last, server = self._server, await self._server_for(origin)
        target, extra = server.target((url.path or b"/") + (b"?" + url.query if url.query else b""), tls)
        headers = [(b"Host", origin.authority.encode()), *end_to_end(request, [b"host"]), *extra]
        request = h11.Request(method=request.method, target=target, headers=headers)
        try:
            await exchange(self._client, server, request, partial(pass_on, self._client, server))
        except Unreachable:
            if server is last:  # It closed a kept connection just then. Clients know to try again after that.
                raise ConnectionResetError from None
            raise
        server.recycle()

    async def _server_for(self, origin: Origin) -> Server:
        if self._server and self._origin == origin and self._server.reusable:
            return self._server
        if self._server:
            await self._server.aclose()
        tls = origin.scheme == "https"
        permit = self._router.passage(origin.host, origin.port, "proxy", tls=tls)
        check = partial(self._router.check, origin.host, origin.port, "proxy")
        self._server, self._origin = await Server.open(permit, self._trust, tls=tls, check=check), origin
        return self._server
