"""HTTP/1.1 on a channel or a wire, and the passing of one request and its response from one to the other."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from http import HTTPStatus

import h11

from plugbox.errors import Unreachable
from plugbox.gate.credentials.trust import Trust
from plugbox.gate.policy.router import Permit
from plugbox.gate.proxy.dial import dial
from plugbox.gate.proxy.tls import TlsChannel
from plugbox.gate.wire import Wire
from plugbox.pacing import Share
from plugbox.sandbox.channel import Channel
from plugbox.tasks import task_group
from plugbox_bridge.urls import authority

Headers = list[tuple[bytes, bytes]]

_HEAD_BYTES = 64 << 10
_DISCARD_SECONDS = 5
_JOINED_CHUNKS = 64
# RFC 9110 §7.6.1. The two headers that frame a body pass, since h11 frames it anew by them.
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization proxy-authenticate te trailer upgrade expect".split()
)


def end_to_end(message: h11.Request | h11.Response, without: Iterable[bytes] = ()) -> Headers:
    dropped = _HOP_BY_HOP.union(without)
    if any(name == b"transfer-encoding" for name, _ in message.headers):
        dropped |= {b"content-length"}  # With both, two parsers could disagree on where the body ends.
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]


class HttpPeer:
    """One HTTP connection. A peer that breaks the protocol raises `h11.RemoteProtocolError`."""

    def __init__(self, stream: Channel | TlsChannel | Wire) -> None:
        self.stream = stream
        role = h11.CLIENT if isinstance(stream, Wire) else h11.SERVER
        self.state = h11.Connection(role, max_incomplete_event_size=_HEAD_BYTES)
        self._share = Share()

    async def next(self) -> object:
        if self._share.spent:
            await self._share.renew()
        while (event := self.state.next_event()) is h11.NEED_DATA:
            self.state.receive_data(await self.stream.read())
        return event

    async def send(self, event: h11.Event) -> None:
        self.stream.write(self.state.send(event) or b"")
        await self.stream.drain()

    async def body(self) -> AsyncIterator[h11.Data]:
        """Small chunks that have arrived together, such as a model's tokens, come as one."""
        event: object = h11.NEED_DATA
        while not isinstance(event, h11.EndOfMessage) and isinstance(event := await self.next(), h11.Data):
            pieces = [event.data]
            while len(pieces) < _JOINED_CHUNKS and isinstance(event := self.state.next_event(), h11.Data):
                pieces.append(event.data)
            yield h11.Data(b"".join(pieces) if pieces[1:] else pieces[0])

    def recycle(self) -> bool:
        """Get ready for the next request, if the connection can carry one."""
        if reusable := self.state.our_state is self.state.their_state is h11.DONE:
            self.state.start_next_cycle()
        return reusable


class HttpClient(HttpPeer):
    """A program in the sandbox."""

    _is_head = False

    async def requests(self) -> AsyncIterator[h11.Request]:
        while isinstance(request := await self.next(), h11.Request):
            self._is_head = request.method == b"HEAD"
            yield request
            await self.discard_body()
            if not self.recycle():
                return

    async def reply(self, status: int, body: bytes, headers: Headers, reason: str | None = None) -> None:
        """Answer in place of the server, unless its answer has begun."""
        if self.state.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return
        headers = [*headers, (b"Content-Length", b"%d" % len(body))]
        if self.state.they_are_waiting_for_100_continue:  # Whether a body follows now is the client's choice.
            headers.append((b"Connection", b"close"))
        await self.send(h11.Response(status_code=status, headers=headers, reason=reason or _phrase(status)))
        await self.send(h11.Data(b"" if self._is_head else body))
        await self.send(h11.EndOfMessage())

    async def discard_body(self) -> None:
        """Many clients read no answer until they have sent all, and a close would cut them off first."""
        if self.state.their_state is h11.SEND_BODY:
            with suppress(TimeoutError, h11.RemoteProtocolError):
                async with asyncio.timeout(_DISCARD_SECONDS):
                    async for _ in self.body():
                        pass

    async def hung_up(self) -> None:
        """Return when a program that has sent its request gives up waiting."""
        while len(self.state.trailing_data[0]) < _HEAD_BYTES:
            self.state.receive_data(data := await self.stream.read())
            if not data:
                return
        await asyncio.Event().wait()


def _phrase(status: int) -> str:
    return HTTPStatus(status).phrase if status in HTTPStatus.__members__.values() else ""


class HttpServer(HttpPeer):
    """A host outside. Closing it ends its permit."""

    def __init__(self, wire: Wire, permit: Permit, lifetime: AsyncExitStack) -> None:
        super().__init__(wire)
        self.wire, self.permit, self.aclose = wire, permit, lifetime.aclose

    @classmethod
    async def open(
        cls,
        permitting: AbstractAsyncContextManager[Permit],
        trust: Trust | None,
        *,
        tls: bool,
        check: Callable[[], None],
    ) -> "HttpServer":
        """`check` is asked once more after the dial, during which the policy may have changed."""
        async with AsyncExitStack() as stack:
            permit = await stack.enter_async_context(permitting)
            wire = await dial(permit, trust, tls=tls, tunnel=tls)
            stack.callback(wire.close)
            check()
            return cls(wire, permit, stack.pop_all())

    @property
    def reusable(self) -> bool:
        return self.state.our_state is h11.IDLE and self.wire.quiet and not self.state.trailing_data[0]

    async def response(self) -> h11.Response:
        try:
            while not isinstance(event := await self.next(), h11.Response):
                pass  # An interim response, such as 103.
        except (h11.RemoteProtocolError, OSError):
            raise Unreachable(f"{self.permit.host} closed the connection without an HTTP answer.") from None
        return event

    def target(self, path: bytes, tls: bool) -> tuple[bytes, Headers]:
        """A request's target and extra headers. Plain HTTP is addressed to the upstream proxy, if there is one."""
        permit = self.permit
        if tls or not permit.upstream or not permit.dialled:
            return path, []
        return f"http://{authority(permit.dialled, permit.port)}".encode() + path, permit.upstream.headers


async def exchange(
    client: HttpClient, server: HttpServer, request: h11.Request, respond: Callable[[h11.Response], Awaitable[None]]
) -> None:
    """Send the request with the client's body, and meanwhile hand the response to `respond`."""

    async def upload() -> None:
        if client.state.they_are_waiting_for_100_continue:
            await client.send(h11.InformationalResponse(status_code=100, headers=[]))
        try:
            await server.send(request)
            async for data in client.body():
                await server.send(data)
            await server.send(h11.EndOfMessage())
        except OSError:
            return  # The server has stopped reading, and its answer says why.
        await client.hung_up()
        raise ConnectionResetError

    async def download() -> None:
        await respond(await server.response())

    async with task_group() as group:
        uploading = group.create_task(upload())
        await group.create_task(download())
        uploading.cancel()


async def pass_on(
    client: HttpClient, server: HttpServer, response: h11.Response, without: Iterable[bytes] = ()
) -> None:
    """Stream a response, each piece as it comes."""
    headers = end_to_end(response, without)
    await client.send(h11.Response(status_code=response.status_code, headers=headers, reason=response.reason))
    async for data in server.body():
        await client.send(data)
    await client.send(h11.EndOfMessage())
