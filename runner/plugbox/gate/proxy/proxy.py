"""The HTTP proxy that programs in the sandbox are pointed to."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import h11

from plugbox.errors import BadRequest, PlugboxError, Unreachable
from plugbox.gate.credentials.authority import server_context
from plugbox.gate.credentials.held_keys import HeldKey, Mask, swap_header, swap_target
from plugbox.gate.credentials.trust import Trust
from plugbox.gate.policy.hosts import canonical_host, is_localhost, literal, origin_of, split_port
from plugbox.gate.policy.router import Router
from plugbox.gate.proxy.messages import HttpClient, HttpServer, end_to_end, exchange, pass_on
from plugbox.gate.proxy.tls import TlsChannel
from plugbox.gate.proxy.tunnel import tunnel
from plugbox.sandbox.channel import Channel
from plugbox.tasks import within
from plugbox_bridge.urls import Origin

_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_TEXT = [(b"Content-Type", b"text/plain; charset=utf-8"), (b"Connection", b"close")]
_TLS_HANDSHAKE = b"\x16"
_METHODS = (b"GET ", b"HEAD ", b"POST ", b"PUT ", b"PATCH ", b"DELETE ", b"OPTIONS ")
#: Off the web's ports, a client that is silent for this long has a protocol in which the server speaks first.
_FIRST_BYTES_SECONDS = 0.5
_MOST_CONTEXTS, _MOST_IDLE, _IDLE_SECONDS = 64, 4, 2


class Proxy:
    """Carries one session's connections out. Only at the hosts of its held keys does it look inside TLS."""

    def __init__(
        self,
        router: Router,
        trust: Trust | None,
        keys: Callable[[], Sequence[HeldKey]],
        home: Path,
        real_host: Callable[[str], str] = str,
    ) -> None:
        self._router, self._trust, self._keys, self._home = router, trust, keys, home
        #: Turns a fake address back into its name.
        self._real_host = real_host
        self._contexts: dict[str, ssl.SSLContext] = {}
        #: Connections to the hosts of held keys that no program is using, each with an event for when one takes it.
        self._idle: dict[HttpServer, tuple[Origin, asyncio.Event]] = {}

    async def serve(self, channel: Channel) -> None:
        """Serve a program that has connected to the proxy's own port."""
        await self._serve(HttpClient(channel), "proxy", None)

    async def connect(
        self, channel: Channel, host: str, port: int, via: str, greeting: bytes = b"", early: bytes = b""
    ) -> None:
        """Join a channel to a host. `greeting` tells the program that the way is open; it has sent `early` already."""
        if self.keys_for(Origin("https", host, port)):
            await self._router.plan(host, port, via)  # A refusal must come before the greeting.
            channel.write(greeting)
            with suppress(TimeoutError):
                async with asyncio.timeout(None if port in (80, 443) else _FIRST_BYTES_SECONDS):
                    early = early or await channel.read()
            if early.startswith(_TLS_HANDSHAKE):
                await self._serve_tls(channel, Origin("https", host, port), via, early)
                return
            if early.startswith(_METHODS) and self.keys_for(plain := Origin("http", host, port)):
                (client := HttpClient(channel)).state.receive_data(early)
                await self._serve(client, via, plain)
                return
            greeting = b""
        await tunnel(channel, self._router, self._trust, host, port, via, greeting, early)

    def keys_for(self, origin: Origin) -> list[HeldKey]:
        """Return the keys that a request to this origin may carry. None crosses a network in the clear."""
        if not (keys := [key for key in self._keys() if key.works_at(origin.host, origin.port)]):
            return keys
        address = literal(origin.host)
        return (
            keys if origin.scheme == "https" or (address.is_loopback if address else is_localhost(origin.host)) else []
        )

    async def _serve_tls(self, channel: Channel, origin: Origin, via: str, hello: bytes) -> None:
        if origin.host not in self._contexts:
            if len(self._contexts) >= _MOST_CONTEXTS:
                self._contexts.clear()
            self._contexts[origin.host] = await asyncio.to_thread(server_context, self._home, origin.host)
        secured = TlsChannel(channel, self._contexts[origin.host], hello)

        async def finish(server: HttpServer | None) -> bool:
            secured.finish()
            await channel.drain()
            channel.close()
            return bool(server and server.reusable and await self._offer(server, origin))

        await self._serve(HttpClient(secured), via, origin, finish)
        secured.flush()

    async def _offer(self, server: HttpServer, origin: Origin) -> bool:
        """Keep a connection for a moment, to spare the next program a second handshake. Returns whether one took it."""
        if len(self._idle) >= _MOST_IDLE:
            return False
        self._idle[server] = origin, (taken := asyncio.Event())
        try:
            await within(_IDLE_SECONDS, taken.wait())
        finally:
            self._idle.pop(server, None)
        return taken.is_set()

    async def _serve(
        self,
        client: HttpClient,
        via: str,
        only: Origin | None,
        finish: Callable[[HttpServer | None], Awaitable[bool]] | None = None,
    ) -> None:
        """Forward each request: to `only`, or else to the URL that it names.

        If all end in order, `finish` gets the last connection, and says whether it has handed that on.
        """
        server: HttpServer | None = None
        origin = None
        try:
            async for request in client.requests():
                if request.method == b"CONNECT" and isinstance(client.stream, Channel) and not only:
                    await self._open_tunnel(client, client.stream, request)
                    continue
                wanted, target = _destination(request, only)
                wanted = wanted._replace(host=self._real_host(wanted.host))
                if not server and (server := self._take_idle(wanted)):
                    origin = wanted
                last = server
                if not (server and origin == wanted and server.reusable):
                    if server:
                        await server.aclose()
                    server, origin = await self._dial(wanted, via), wanted
                try:
                    await self._forward(client, server, request, wanted, target)
                except Unreachable:
                    if server is last:  # It closed a kept connection just then. Clients know to try again after that.
                        return
                    raise
                server.recycle()
            if finish and await finish(server):
                server = None
        except PlugboxError as error:
            # Many programs show the status line of a refused CONNECT and nothing else.
            reason = error.message.encode("ascii", "replace").decode()
            with suppress(OSError):
                await client.reply(error.status, f"{error.message}\n".encode(), _TEXT, reason)
                await client.discard_body()
        except h11.RemoteProtocolError as error:
            with suppress(OSError):
                await client.reply(error.error_status_hint, b"Plugbox's proxy takes HTTP/1.1.\n", _TEXT)
        except OSError:
            pass
        finally:
            if server:
                await server.aclose()

    def _take_idle(self, origin: Origin) -> HttpServer | None:
        server = next((it for it, (its, _) in self._idle.items() if its == origin and it.reusable), None)
        if server:
            self._idle.pop(server)[1].set()
        return server

    async def _open_tunnel(self, client: HttpClient, channel: Channel, request: h11.Request) -> None:
        try:
            host, port = split_port(request.target.decode())
            host = self._real_host(canonical_host(host))
        except ValueError:
            port = None
        if port is None or not isinstance(await client.next(), h11.EndOfMessage):
            raise BadRequest("CONNECT needs HOST:PORT, and no body.")
        await self.connect(channel, host, port, "proxy", _ESTABLISHED, client.state.trailing_data[0])

    async def _dial(self, origin: Origin, via: str) -> HttpServer:
        tls = origin.scheme == "https"
        permitting = self._router.passage(origin.host, origin.port, via, tls=tls)
        check = partial(self._router.check, origin.host, origin.port, via)
        return await HttpServer.open(permitting, self._trust, tls=tls, check=check)

    async def _forward(
        self, client: HttpClient, server: HttpServer, request: h11.Request, origin: Origin, path: bytes
    ) -> None:
        respond = partial(pass_on, client, server)
        if keys := self.keys_for(origin):
            # A key in a compressed answer could not be hidden.
            headers = [*end_to_end(request, [b"host", b"accept-encoding"]), (b"Accept-Encoding", b"identity")]
            headers = [(name, swap_header(value, keys)) for name, value in headers]
            path, respond = swap_target(path, keys), partial(_pass_on_masked, client, server, Mask(keys))
        else:
            headers = end_to_end(request, [b"host"])
        target, extra = server.target(path, origin.scheme == "https")
        # The program's own Host could lead a shared front end, and so the key, to another site.
        headers = [(b"Host", origin.authority.encode()), *headers, *extra]
        await exchange(client, server, h11.Request(method=request.method, target=target, headers=headers), respond)


def _destination(request: h11.Request, only: Origin | None) -> tuple[Origin, bytes]:
    """Return where a request goes, and its path with the query."""
    if only and request.target.startswith(b"/"):
        return only, request.target
    try:
        # Some clients, such as axios, ask a proxy for an https URL itself and leave TLS to it.
        origin, url = origin_of(request.target.decode()), urlsplit(request.target)
    except ValueError:
        raise BadRequest("Plugbox's proxy needs a whole URL, such as http://example.com/.") from None
    return only or origin, (url.path or b"/") + (b"?" + url.query if url.query else b"")


async def _pass_on_masked(client: HttpClient, server: HttpServer, mask: Mask, response: h11.Response) -> None:
    if any(name == b"content-encoding" and value.lower() != b"identity" for name, value in response.headers):
        raise PlugboxError(f"{server.permit.host} compressed its answer unasked, so a key in it could not be hidden.")
    headers = [(name, mask.hide(value)) for name, value in end_to_end(response) if mask.hide(name) == name]
    await client.send(
        h11.Response(status_code=response.status_code, headers=headers, reason=mask.hide(response.reason))
    )
    async for data in server.body():
        if piece := mask.feed(bytes(data.data)):
            await client.send(h11.Data(piece))
    if piece := mask.flush():
        await client.send(h11.Data(piece))
    await client.send(h11.EndOfMessage())
