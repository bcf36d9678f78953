"""Opening a connection to a server of any revision, and answering clients from what it said."""

from collections.abc import Callable
from typing import Any

from msgspec import Raw

from plugbox.errors import ServerFailed
from plugbox.relay import revisions, wire
from plugbox.relay.call import Call
from plugbox.relay.peer import OnAnswer, Peer
from plugbox.relay.revisions import HANDSHAKE_REVISIONS, STATELESS_REVISION
from plugbox.relay.stateless_server import OWN_ENVELOPE, StatelessUpstream
from plugbox.relay.upstream import Greeting, Upstream
from plugbox.relay.wire import Message

_SPOKEN = ", ".join((*HANDSHAKE_REVISIONS, STATELESS_REVISION))
#: What a result says of the exchange rather than of the server.
_TRANSIENT = ("protocolVersion", "supportedVersions", "capabilities", "serverInfo", "resultType", "ttlMs", "cacheScope")


async def greet(peer: Peer, capabilities: dict[str, Any], put: Callable[[Call, str, Raw, OnAnswer], None]) -> Upstream:
    """`initialize` goes first, since some earlier servers exit on `server/discover` and others never answer it."""
    params = {"capabilities": capabilities, "clientInfo": revisions.IDENTITY}
    answer = await peer.ask("initialize", {"protocolVersion": HANDSHAKE_REVISIONS[-1]} | params)
    if answer.error and (older := _offered(answer)):
        answer = await peer.ask("initialize", {"protocolVersion": older} | params)
    if not answer.error:
        result = wire.members(answer.result)
        revision = wire.read_small(result.get("protocolVersion"), str)
        if revision is None or revision not in HANDSHAKE_REVISIONS:
            raise ServerFailed(f"it answered initialize with the MCP revision {revision!r:.80}; Plugbox has {_SPOKEN}")
        peer.notify(wire.notification("notifications/initialized"))
        return Upstream(peer, _greeting(revision, result, result.get("serverInfo")))

    refusal = wire.problem(answer)
    if _is_unreachable(refusal):
        raise ServerFailed(refusal.message)
    answer = await peer.ask("server/discover", {"_meta": OWN_ENVELOPE})
    result = wire.members(answer.result)
    if STATELESS_REVISION in (wire.read_small(result.get("supportedVersions"), list[str]) or ()):
        info = wire.members(result.get("_meta")).get(revisions.META_SERVER)
        return StatelessUpstream(peer, _greeting(STATELESS_REVISION, result, info), put)
    if not answer.error or wire.problem(answer).code == revisions.UNSUPPORTED_REVISION:
        raise ServerFailed(f"it speaks none of the MCP revisions {_SPOKEN}")
    raise ServerFailed(f"it refused initialize: {refusal.message}")


def initialized(greeting: Greeting, revision: str) -> Message:
    """The answer to a client's `initialize`."""
    own = {"protocolVersion": revision, "capabilities": greeting.capabilities, "serverInfo": greeting.info}
    return wire.success(own | greeting.rest)


def use_initialize(reason: str) -> Message:
    """The refusal of a probe. A client of both eras falls back to `initialize` on it (2026-07-28, stdio)."""
    return wire.failure(wire.METHOD_NOT_FOUND, f"Open with `initialize`: the server {reason}.")


def at_once(call: Call, server: Upstream | None) -> Message | None:
    """The answer to a request that need not wait for the server."""
    if call.revision is not None and call.revision != STATELESS_REVISION:
        data = {"supported": [STATELESS_REVISION, *reversed(HANDSHAKE_REVISIONS)], "requested": call.revision[:80]}
        return wire.failure(revisions.UNSUPPORTED_REVISION, "Unsupported protocol version", data)
    if call.method == "server/discover" and call.client.agent:
        return use_initialize("may be slower to start than an agent waits for a probe")
    if call.method == "ping" and (server is None or server.stateless):
        return wire.success({})
    return None


def discovered(call: Call, server: Upstream) -> Message:
    """The answer to a client's `server/discover`."""
    greeting = server.greeting
    if call.revision is None:
        return use_initialize("was probed without a protocol version in `_meta`")
    if "tasks" in greeting.capabilities and not call.client.is_stateless:
        return use_initialize(f"offers the tasks of {greeting.revision}, which {STATELESS_REVISION} cannot carry")
    capabilities = {name: offer for name, offer in greeting.capabilities.items() if name != "tasks"}
    return wire.success({"supportedVersions": [STATELESS_REVISION], "capabilities": capabilities} | greeting.rest)


def _greeting(revision: str, result: wire.Members, info: Raw | None) -> Greeting:
    offered = wire.read_small(result.get("capabilities"), dict[str, Any]) or {}
    capabilities = {name: it if isinstance(it, dict) else {} for name, it in offered.items() if it not in (None, False)}
    if "tools" in capabilities:
        # Disabling a tool changes the list, whatever the server does.
        capabilities["tools"]["listChanged"] = True
    rest = {name: value for name, value in result.items() if name not in _TRANSIENT}
    return Greeting(revision, capabilities, info or wire.raw(revisions.IDENTITY), rest)


def _details(refusal: wire.Problem) -> dict[str, Any]:
    return wire.read_small(refusal.data, dict[str, Any]) or {}


def _offered(answer: Message) -> str | None:
    """The newest revision that a server lists when it refuses one, rather than answering with its own."""
    supported = _details(wire.problem(answer)).get("supported")
    return max((it for it in HANDSHAKE_REVISIONS[:-1] if isinstance(supported, list) and it in supported), default=None)


def _is_unreachable(refusal: wire.Problem) -> bool:
    """Whether the bridge made the error for a cause that another revision would meet too."""
    details = _details(refusal)
    return details.get("source") == "plugbox-bridge" and details.get("status") not in (400, 404, 405)
