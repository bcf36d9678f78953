"""A local URL in the sandbox that stands for one model API. The gate swaps a placeholder for the real key."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext, suppress
from contextvars import copy_context
from functools import partial
from hmac import compare_digest
from typing import Protocol
from urllib.parse import quote, urlsplit

import h11
import msgspec

from plugbox.errors import InvalidInput, PlugboxError, Refused
from plugbox.gate.credentials.trust import Trust
from plugbox.gate.model.endpoints import KEY_HEADERS, PREFIX, Api, ApiCall, recognise, upstream_target
from plugbox.gate.model.flat_tools import FlatTools
from plugbox.gate.policy.hosts import origin_of
from plugbox.gate.policy.router import Router
from plugbox.gate.proxy.messages import Headers, HttpClient, HttpServer, end_to_end, exchange
from plugbox.sandbox.channel import Channel
from plugbox.sandbox.listener import ConnectionHandler, Listener
from plugbox.sandbox.sandbox import Sandbox
from plugbox.tasks import Tasks
from plugbox.tracing import span

#: Above the ports that the kernel hands out, and the same each turn, so that a client's config need not change.
_PORT = 61443
_ERROR_BYTES = 16 << 10
_REQUEST_BYTES = 64 << 20
_MOST_IDLE = 4
_KEY_HEADER_NAMES = (b"authorization", b"x-api-key", b"x-goog-api-key", b"api-key")
# With these, a request could reach another method or path behind the base URL, or bill another account.
_DROPPED_HEADERS = (
    *(b"host", b"cookie", b"accept-encoding", b"forwarded", b"openai-organization", b"openai-project"),
    *(b"x-http-method-override", b"x-http-method", b"x-method-override", b"x-original-url", b"x-rewrite-url"),
    *(b"x-forwarded-host", b"x-forwarded-for", b"x-goog-user-project"),
)
_FRAMING = (b"content-length", b"transfer-encoding")
_JSON = [(b"Content-Type", b"application/json")]


class Watcher(Protocol):
    """Sees each inference request. Token counts pass unseen."""

    async def admit(self) -> str | None:
        """Called before the request is sent on. Return a reason to refuse it."""

    def answered(self, status: int | None, error: str) -> Callable[[bytes], None] | None:
        """`status` is None if no answer came. `error` is empty for a good one, and else the cause or the body.

        What it returns gets each piece of a good answer's body before the client does, and then an empty one.
        """


class _Address:
    """A port in the sandbox and its placeholder. They can serve one route after another."""

    def __init__(self) -> None:
        self.placeholder = f"plugbox-{os.urandom(16).hex()}"
        self.listener: Listener | None = None
        self.handler: ConnectionHandler | None = None
        self.held = False

    async def bind(self, sandbox: Sandbox) -> Listener:
        if not self.listener:
            try:
                self.listener = await sandbox.listen(("127.0.0.1", _PORT), self._accept)
            except Refused:
                self.listener = await sandbox.listen(("127.0.0.1", 0), self._accept)
        return self.listener

    def release(self) -> None:
        self.handler = None
        if self.listener and not self.held:
            self.listener.close()
            self.listener = None

    async def _accept(self, channel: Channel) -> None:
        if self.handler:
            await self.handler(channel)


class _ModelClient(HttpClient):
    """A program in the sandbox, whose request's body can be replaced once it has been read."""

    replacement: bytes | None = None

    async def body(self) -> AsyncIterator[h11.Data]:
        if (replacement := self.replacement) is not None:
            self.replacement = None
            yield h11.Data(replacement)
        else:
            async for data in super().body():
                yield data

    async def rewrite(self, request: h11.Request, change: Callable[[bytes], bytes]) -> h11.Request:
        body = bytearray()
        async for piece in self.body():
            body += piece.data
            if len(body) > _REQUEST_BYTES:
                raise InvalidInput(f"The request to the model has over {_REQUEST_BYTES} bytes.")
        self.replacement = change(bytes(body))
        headers = [*end_to_end(request, _FRAMING), (b"Content-Length", b"%d" % len(self.replacement))]
        return h11.Request(method=request.method, target=request.target, headers=headers, http_version=b"1.0")


class CredentialRoute:
    """Serves the local URL, and forwards each request that is for inference and has the placeholder."""

    #: `http://127.0.0.1:PORT/v1`, which stands for the real base URL.
    base_url: str
    placeholder: str

    def __init__(
        self,
        router: Router,
        trust: Trust | None,
        redact: Callable[[str], str],
        base_url: str,
        key: str,
        api: Api,
        trusted: bool,
        watcher: Watcher | None,
    ) -> None:
        self._router, self._trust, self._redact = router, trust, redact
        self._api, self._trusted, self._watcher = api, trusted, watcher
        try:
            self._remote, self._url = origin_of(base_url), urlsplit(base_url)
        except ValueError:
            raise InvalidInput("The model's base URL must be an http:// or https:// URL with a host.") from None
        if self._url.username is not None:
            raise InvalidInput("The model's base URL must not hold a login; give the key apart from it.")
        if not (key.isascii() and key.isprintable()):
            raise InvalidInput("The model's key has a line break, or a character that is not ASCII.")
        self._key, self._tls = key.encode(), self._remote.scheme == "https"
        self._address = _Address()
        self._tasks = Tasks()
        #: The turn's, with its span. A connection arrives in that of whatever started the sandbox.
        self._context = copy_context()
        self._idle: list[HttpServer] = []

    async def open(self, sandbox: Sandbox, reuse: "CredentialRoute | None") -> None:
        if reuse:
            self._address = reuse._address
        if not self._trusted:
            await self._router.plan(self._remote.host, self._remote.port, "model", tls=self._tls)
        listener = await self._address.bind(sandbox)
        self._address.handler, self.placeholder = self._accept, self._address.placeholder
        self.base_url = f"http://127.0.0.1:{listener.port}{PREFIX}"

    def hold(self) -> None:
        """Keep the port bound until the sandbox ends, so that no plugin can pose as the model to a kept client."""
        self._address.held = True

    async def aclose(self) -> None:
        self._address.release()
        await self._tasks.aclose()
        while self._idle:
            await self._idle.pop().aclose()

    async def _accept(self, channel: Channel) -> None:
        await asyncio.wait([self._context.run(self._tasks.start, self._serve(_ModelClient(channel)))])

    async def _serve(self, client: _ModelClient) -> None:
        with suppress(OSError, h11.RemoteProtocolError):
            async for request in client.requests():
                await self._answer(client, request)

    async def _answer(self, client: _ModelClient, request: h11.Request) -> None:
        call = recognise(self._api, request.method.decode(), request.target.decode())
        if call is None:
            return await _fail(client, 404, "Plugbox passes only inference requests on to the model's API.")
        if not self._has_placeholder(request):
            return await _fail(client, 401, "This is not the key that Plugbox gave to this turn.")
        watcher = self._watcher if call.purpose == "inference" else None
        if watcher and (reason := await watcher.admit()):
            return await _fail(client, 400, reason)  # Clients repeat a request after most other statuses.
        try:
            with (
                span("model request", {"server.address": self._remote.host})
                if call.purpose == "inference"
                else nullcontext()
            ):
                await self._forward(client, request, call, watcher)
        except PlugboxError as error:
            client.replacement = None
            if watcher:
                watcher.answered(None, error.message)
            await _fail(client, error.status, error.message)
        return None

    def _has_placeholder(self, request: h11.Request) -> bool:
        given = [value.rpartition(b" ")[2] for name, value in request.headers if name in _KEY_HEADER_NAMES]
        given += [each[4:] for each in request.target.partition(b"?")[2].split(b"&") if each.startswith(b"key=")]
        return any(compare_digest(each, self.placeholder.encode()) for each in given)

    async def _forward(
        self, client: _ModelClient, request: h11.Request, call: ApiCall, watcher: Watcher | None
    ) -> None:
        tools = FlatTools()
        if self._api == "openai-flat" and call.purpose == "inference":
            request = await client.rewrite(request, tools.request)
        server = await self._server()
        try:
            path = quote(upstream_target(self._url.path, self._url.query, call), safe="%/:?&=@+,;$")
            target, extra = server.target(path.encode(), self._tls)
            headers = [
                (b"Host", self._remote.authority.encode()),
                *end_to_end(request, (*_KEY_HEADER_NAMES, *_DROPPED_HEADERS)),
                (b"Accept-Encoding", b"identity"),  # A key in a compressed error could not be redacted.
                *self._key_headers(request),
                *extra,
            ]
            request = h11.Request(method=request.method, target=target, headers=headers)
            await exchange(client, server, request, partial(self._respond, client, server, watcher, tools))
        finally:
            if server.recycle() and len(self._idle) < _MOST_IDLE:
                self._idle.append(server)
            else:
                await server.aclose()

    def _key_headers(self, request: h11.Request) -> Headers:
        """Gateways and Azure want the key in another header than the API's own, and a client knows which."""
        if not self._key:
            return []
        mark = self.placeholder.encode()
        names = [name for name, value in dict(request.headers).items() if name in _KEY_HEADER_NAMES and mark in value]
        if not names or self._api == "anthropic-bearer":
            names = [KEY_HEADERS.get(self._api, b"authorization")]
        return [(name, (b"Bearer " if name == b"authorization" else b"") + self._key) for name in names]

    async def _server(self) -> HttpServer:
        while self._idle:
            if (server := self._idle.pop()).reusable:
                return server
            await server.aclose()
        _, host, port = self._remote
        permit = self._router.passage(host, port, "model", tls=self._tls, trusted=self._trusted)
        check = (lambda: None) if self._trusted else partial(self._router.check, host, port, "model")
        return await HttpServer.open(permit, self._trust, tls=self._tls, check=check)

    async def _respond(
        self, client: HttpClient, server: HttpServer, watcher: Watcher | None, tools: FlatTools, response: h11.Response
    ) -> None:
        status = response.status_code
        hidden = [b"set-cookie", b"location"]
        hidden += [name for name, value in response.headers if self._key and self._key in value]
        page = dict(response.headers).get(b"content-type", b"").lower().startswith(b"text/html")
        if status < 300 and not page:
            headers = end_to_end(response, (*hidden, *_FRAMING))
            await client.send(h11.Response(status_code=status, headers=headers))
            return await _stream(client, server, tools, watcher.answered(status, "") if watcher else None)
        body = bytearray()
        with suppress(OSError, h11.RemoteProtocolError):  # The status matters even if the body is cut off.
            async for piece in server.body():
                body += piece.data
                if len(body) > 4 * _ERROR_BYTES:
                    break
        # Cut after redacting, so that the cut leaves no part of a key.
        text = self._redact(body.decode(errors="replace"))[:_ERROR_BYTES]
        if status < 300:
            text = "That is a web page, and no model's answer. Check the model's base URL."
        elif status < 400:
            text = f"The model's base URL redirects ({status}), and Plugbox follows no redirect with a key."
        if watcher:
            watcher.answered(status, text)
        if status < 400:
            return await _fail(client, 400, text)
        return await client.reply(
            status, text.encode(), end_to_end(response, (*hidden, *_FRAMING, b"content-encoding"))
        )


async def _stream(
    client: HttpClient, server: HttpServer, tools: FlatTools, reader: Callable[[bytes], None] | None
) -> None:
    """Pass on a good answer's body, each piece as it comes."""

    async def send(data: bytes) -> None:
        if reader:
            reader(data)
        if data := tools.answer(data):
            await client.send(h11.Data(data))

    async for piece in server.body():
        await send(bytes(piece.data))
    await send(b"")
    await client.send(h11.EndOfMessage())


async def _fail(client: HttpClient, status: int, message: str) -> None:
    """The three APIs all keep an error's text in `error.message`."""
    body = {"type": "error", "error": {"type": "invalid_request_error", "code": status, "message": message}}
    await client.reply(status, msgspec.json.encode(body), _JSON)
