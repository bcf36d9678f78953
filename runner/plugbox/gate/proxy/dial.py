"""Opens the connection that a `Permit` permits: directly, or through the operator's proxy."""

import asyncio
import os
import ssl
from collections.abc import Sequence
from functools import cache

import h11

from plugbox.errors import Unreachable
from plugbox.gate.credentials.trust import Trust
from plugbox.gate.policy.router import Permit
from plugbox.gate.wire import Wire
from plugbox_bridge.urls import authority

_CONNECT_SECONDS = 30
#: How long one address has before the next is tried beside it (RFC 8305).
_HEAD_START_SECONDS = 0.25
_MOST_ADDRESSES = 6


@cache
def _tls_context(trust: Trust | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=trust.bundle.decode("ascii", "ignore") if trust else None)
    # Python 3.13 turned this on. Many company authorities fail it, and curl and Node accept them.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


async def dial(permit: Permit, trust: Trust | None, *, tls: bool = False, tunnel: bool = True) -> Wire:
    """Without `tunnel`, a permit that has an upstream proxy gets a connection to the proxy itself."""
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            wire = await (_through_proxy(permit, trust, tunnel) if permit.upstream else _direct(permit))
            if tls:
                await _secure(wire, permit.host, trust)
            permit.link = wire
            return wire
    except OSError as error:
        proxy = " through the upstream proxy" if permit.upstream else ""
        raise Unreachable(f"Cannot reach {authority(permit.host, permit.port)}{proxy}: {_cause(error)}.") from None


def proxy_targets(permit: Permit) -> list[str]:
    """What to ask the upstream proxy for. IPv4 comes first, since many proxies have nothing else."""
    return sorted(permit.addresses, key=lambda address: ":" in address)[:_MOST_ADDRESSES] or [permit.host]


def _cause(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    is_system_error = error.errno and error.errno > 0 and not isinstance(error, ssl.SSLError)
    return os.strerror(error.errno or 0) if is_system_error else str(error) or "it closed the connection"


async def _secure(wire: Wire, host: str, trust: Trust | None) -> None:
    try:
        await wire.start_tls(await asyncio.to_thread(_tls_context, trust), host)
    except BaseException:
        wire.close()
        raise


async def _direct(permit: Permit) -> Wire:
    permit.dialled, wire = await _first_to_answer(_families_in_turn(permit.addresses), permit.port)
    return wire


def _families_in_turn(addresses: Sequence[str]) -> list[str]:
    def rank(address: str) -> int:
        return [other for other in addresses if (":" in other) == (":" in address)].index(address)

    return sorted(addresses, key=rank)[:_MOST_ADDRESSES]


async def _first_to_answer(addresses: list[str], port: int) -> tuple[str, Wire]:
    attempts: dict[asyncio.Task[Wire], str] = {}
    winner = None
    try:
        while (pending := [each for each in attempts if not each.done()]) or addresses:
            if addresses:
                address = addresses.pop(0)
                pending.append(asyncio.create_task(Wire.connect(address, port)))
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
                attempt.result().close()


async def _through_proxy(permit: Permit, trust: Trust | None, tunnel: bool) -> Wire:
    assert permit.upstream
    proxy, status = permit.upstream.origin, 0
    for target in proxy_targets(permit):
        permit.dialled = target
        wire = await Wire.connect(proxy.host, proxy.port)
        try:
            if proxy.scheme == "https":
                await _secure(wire, proxy.host, trust)
            status = await _connect(wire, permit, target) if tunnel else 200
        except BaseException:
            wire.close()
            raise
        if status < 300:
            return wire
        wire.close()
        if status < 500:
            break
    by_address = status == 403 and permit.addresses and permit.host not in permit.addresses
    hint = " (if it takes names only, set `proxy_resolves` in [network])" if by_address else ""
    raise ConnectionError(f"it answered {status}{hint}")


async def _connect(wire: Wire, permit: Permit, host: str) -> int:
    assert permit.upstream
    client, target = h11.Connection(h11.CLIENT), authority(host, permit.port).encode()
    request = h11.Request(method="CONNECT", target=target, headers=[(b"Host", target), *permit.upstream.headers])
    wire.write(client.send(request) + client.send(h11.EndOfMessage()))
    try:
        while not isinstance(event := client.next_event(), h11.Response):
            if event is h11.NEED_DATA:
                client.receive_data(await wire.read())
    except h11.RemoteProtocolError:
        raise ConnectionError("it gave no HTTP answer") from None
    wire.unread(client.trailing_data[0])  # A server may speak first, as SSH does.
    return event.status_code
