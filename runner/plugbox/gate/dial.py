"""Opens the connection that a `Passage` permits: directly, or through the operator's proxy."""

import asyncio
import os
import ssl
from collections.abc import Sequence
from functools import cache

from plugbox.gate.hosts import authority
from plugbox.gate.route import Unreachable
from plugbox.gate.router import Passage
from plugbox.gate.trust import Trust

_CONNECT_SECONDS = 30
#: How long one address has before the next is tried beside it (RFC 8305).
_HEAD_START_SECONDS = 0.25
_MOST_ADDRESSES = 6
_PIECE = 256 << 10

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@cache
def _tls_context(trust: Trust | None) -> ssl.SSLContext:
    return ssl.create_default_context(cadata=trust.bundle.decode("ascii", "ignore") if trust else None)


class Wire:
    """An open connection, with the methods of a sandbox's `Channel`."""

    def __init__(self, streams: Streams, passage: Passage) -> None:
        (self._reader, self._writer), self._passage = streams, passage
        passage.cut = self.close

    @property
    def closed(self) -> bool:
        return self._writer.is_closing()

    @property
    def quiet(self) -> bool:
        """Whether the peer has not closed a connection that is between requests."""
        return not (self.closed or self._reader.at_eof())

    async def read(self) -> bytes:
        data = await self._reader.read(_PIECE)
        self._passage.received += len(data)
        return data

    def write(self, data: bytes) -> None:
        if self._writer.is_closing():
            raise BrokenPipeError("the connection has closed")
        self._passage.sent += len(data)
        self._writer.write(data)

    async def drain(self) -> None:
        await self._writer.drain()

    def write_eof(self) -> None:
        if self._writer.can_write_eof() and not self._writer.is_closing():
            self._writer.write_eof()

    async def flush(self) -> None:
        """Wait until the kernel has all that was written."""
        if not self._writer.is_closing():
            self._writer.transport.set_write_buffer_limits(0)
            await self._writer.drain()

    def close(self) -> None:
        self._writer.transport.abort()


async def dial(passage: Passage, trust: Trust | None, *, tls: bool = False, tunnel: bool = True) -> Wire:
    """Without `tunnel`, a passage that has an upstream proxy gets a connection to the proxy itself."""
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            reader, writer = await (_through_proxy(passage, trust, tunnel) if passage.upstream else _direct(passage))
            if tls:
                await _secure(writer, passage.host, trust)
            return Wire((reader, writer), passage)
    except OSError as error:
        proxy = " through the upstream proxy" if passage.upstream else ""
        raise Unreachable(f"Cannot reach {authority(passage.host, passage.port)}{proxy}: {_cause(error)}.") from None


def proxy_targets(passage: Passage) -> list[str]:
    """What to ask the upstream proxy for. IPv4 comes first, since many proxies have nothing else."""
    return sorted(passage.addresses, key=lambda address: ":" in address)[:_MOST_ADDRESSES] or [passage.host]


def _cause(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    is_system_error = error.errno and error.errno > 0 and not isinstance(error, ssl.SSLError)
    return os.strerror(error.errno or 0) if is_system_error else str(error) or "it closed the connection"


async def _secure(writer: asyncio.StreamWriter, host: str, trust: Trust | None) -> None:
    try:
        await writer.start_tls(await asyncio.to_thread(_tls_context, trust), server_hostname=host)
    except BaseException:
        writer.transport.abort()
        raise


async def _direct(passage: Passage) -> Streams:
    passage.dialled, streams = await _first_to_answer(_families_in_turn(passage.addresses), passage.port)
    return streams


def _families_in_turn(addresses: Sequence[str]) -> list[str]:
    def rank(address: str) -> int:
        return [other for other in addresses if (":" in other) == (":" in address)].index(address)

    return sorted(addresses, key=rank)[:_MOST_ADDRESSES]


async def _first_to_answer(addresses: list[str], port: int) -> tuple[str, Streams]:
    attempts: dict[asyncio.Task[Streams], str] = {}
    winner = None
    try:
        while (pending := [each for each in attempts if not each.done()]) or addresses:
            if addresses:
                address = addresses.pop(0)
                pending.append(asyncio.create_task(asyncio.open_connection(address, port, limit=_PIECE)))
                attempts[pending[-1]] = address
            patience = _HEAD_START_SECONDS if addresses else None
            await asyncio.wait(pending, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            if winner := next((each for each in attempts if each.done() and not each.exception()), None):
                break
        winner = winner or next(iter(attempts))
        return attempts[winner], winner.result()
    finally:
        for attempt in attempts:
            if attempt is not winner and not attempt.cancel() and not attempt.exception():
                attempt.result()[1].transport.abort()


async def _through_proxy(passage: Passage, trust: Trust | None, tunnel: bool) -> Streams:
    assert passage.upstream
    proxy, status = passage.upstream.origin, 0
    for target in proxy_targets(passage):
        passage.dialled = target
        reader, writer = await asyncio.open_connection(proxy.host, proxy.port, limit=_PIECE)
        try:
            if proxy.scheme == "https":
                await _secure(writer, proxy.host, trust)
            status = await _connect(reader, writer, passage, target) if tunnel else 200
        except BaseException:
            writer.transport.abort()
            raise
        if status < 300:
            return reader, writer
        writer.transport.abort()
        if status < 500:
            break
    by_address = status == 403 and passage.addresses and passage.host not in passage.addresses
    hint = " (if it takes names only, set `proxy_resolves` in [network])" if by_address else ""
    raise ConnectionError(f"it answered {status}{hint}")


async def _connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, passage: Passage, host: str) -> int:
    import h11

    assert passage.upstream
    client, target = h11.Connection(h11.CLIENT), authority(host, passage.port).encode()
    request = h11.Request(method="CONNECT", target=target, headers=[(b"Host", target), *passage.upstream.headers])
    writer.write(client.send(request) + client.send(h11.EndOfMessage()))
    try:
        while not isinstance(event := client.next_event(), h11.Response):
            if event is h11.NEED_DATA:  # Line by line, so that the tunnel's first bytes stay in the reader.
                client.receive_data(await reader.readline())
    except (h11.RemoteProtocolError, ValueError):
        raise ConnectionError("it gave no HTTP answer") from None
    return event.status_code
