"""Opening a connection to a server of any revision, and answering clients from what it said."""

from typing import Any

from msgspec import Raw

from plugbox.errors import ServerFailed
from plugbox.relay import revisions
from plugbox.relay.client import Call
from plugbox.relay.peer import Peer
from plugbox.relay.revisions import HANDSHAKE_REVISIONS, STATELESS_REVISION
from plugbox.relay.stateless_server import OWN_ENVELOPE, AskClient, StatelessUpstream
from plugbox.relay.upstream import Greeting, Upstream
from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import Message

_SPOKEN = ", ".join((*HANDSHAKE_REVISIONS, STATELESS_REVISION))
#: What a result says of the exchange rather than of the server.
_TRANSIENT = ("protocolVersion", "supportedVersions", "capabilities", "serverInfo", "resultType", "ttlMs", "cacheScope")


async def greet(peer: Peer, capabilities: dict[str, Any], ask_client: AskClient) -> Upstream:
    """Make the handshake. `initialize` goes first, since some earlier servers exit or hang on `server/discover`."""
    params = {"capabilities": capabilities, "clientInfo": revisions.IDENTITY}
    answer = await peer.ask("initialize", {"protocolVersion": HANDSHAKE_REVISIONS[-1]} | params)
    if answer.error and (older := _offered(answer)):
        answer = await peer.ask("initialize", {"protocolVersion": older} | params)
    if not answer.error:
        result = jsonrpc.members(answer.result)
        revision = jsonrpc.read_small(result.get("protocolVersion"), str)
        if revision is None or revision not in HANDSHAKE_REVISIONS:
            raise ServerFailed(f"it answered initialize with the MCP revision {revision!r:.80}; Plugbox has {_SPOKEN}")
        peer.notify(jsonrpc.notification("notifications/initialized"))
        return Upstream(peer, _greeting(revision, result, result.get("serverInfo")))

    refusal = jsonrpc.problem(answer)
    if _is_unreachable(refusal):
        raise ServerFailed(refusal.message)
    answer = await peer.ask("server/discover", {"_meta": OWN_ENVELOPE})
    result = jsonrpc.members(answer.result)
    if STATELESS_REVISION in (jsonrpc.read_small(result.get("supportedVersions"), list[str]) or ()):
        info = jsonrpc.members(result.get("_meta")).get(revisions.META_SERVER)
        return StatelessUpstream(peer, _greeting(STATELESS_REVISION, result, info), ask_client)
    if not answer.error or jsonrpc.problem(answer).code == revisions.UNSUPPORTED_REVISION:
        raise ServerFailed(f"it speaks none of the MCP revisions {_SPOKEN}")
    raise ServerFailed(f"it refused initialize: {refusal.message}")


def initialized(call: Call, greeting: Greeting) -> Message:
    """Answer a client's `initialize`, which settles its revision."""
    asked = jsonrpc.read_small(call.params.get("protocolVersion"), str)
    call.client.revision = revision = revisions.agreed(asked, greeting.revision)
    own = {"protocolVersion": revision, "capabilities": greeting.capabilities, "serverInfo": greeting.info}
    return jsonrpc.success(own | greeting.rest)


def use_initialize(reason: str) -> Message:
    """The refusal of a probe. A client of both eras falls back to `initialize` on it (2026-07-28, stdio)."""
    return jsonrpc.failure(jsonrpc.METHOD_NOT_FOUND, f"Open with `initialize`: the server {reason}.")


def at_once(call: Call, *, forward_ping: bool) -> Message | None:
    """The answer to a request that need not wait for the server."""
    if call.revision is not None and call.revision != STATELESS_REVISION:
        data = {"supported": [STATELESS_REVISION, *reversed(HANDSHAKE_REVISIONS)], "requested": call.revision[:80]}
        return jsonrpc.failure(revisions.UNSUPPORTED_REVISION, "Unsupported protocol version", data)
    if call.method == "server/discover" and call.client.agent:
        return use_initialize("may be slower to start than an agent waits for a probe")
    if call.method == "ping" and not forward_ping:
        return jsonrpc.success({})
    return None


def discovered(call: Call, greeting: Greeting) -> Message:
    """The answer to a client's `server/discover`."""
    if call.revision is None:
        return use_initialize("was probed without a protocol version in `_meta`")
    if "tasks" in greeting.capabilities and not call.client.is_stateless:
        return use_initialize(f"offers the tasks of {greeting.revision}, which {STATELESS_REVISION} cannot carry")
    capabilities = {name: offer for name, offer in greeting.capabilities.items() if name != "tasks"}
    return jsonrpc.success({"supportedVersions": [STATELESS_REVISION], "capabilities": capabilities} | greeting.rest)


def translated(call: Call, answer: Message, greeting: Greeting) -> Message:
    """A server's answer, in the revision of the client that made the call."""
    if call.revision:
        return revisions.for_stateless_client(call.method, answer, greeting.info)
    if greeting.revision == STATELESS_REVISION:
        answer = revisions.for_handshake_client(call.method, answer)
    if (revision := call.client.revision) and revision < "2025-06-18" and revision < greeting.revision:
        answer = revisions.for_older_client(call.method, answer, revision)
    return answer


def _greeting(revision: str, result: jsonrpc.Members, info: Raw | None) -> Greeting:
    offered = jsonrpc.read_small(result.get("capabilities"), dict[str, Any]) or {}
    capabilities = {name: it if isinstance(it, dict) else {} for name, it in offered.items() if it not in (None, False)}
    if "tools" in capabilities:
        # Disabling a tool changes the list, whatever the server does.
        capabilities["tools"]["listChanged"] = True
    rest = {name: value for name, value in result.items() if name not in _TRANSIENT}
    return Greeting(revision, capabilities, info or jsonrpc.raw(revisions.IDENTITY), rest)


def _details(refusal: jsonrpc.Problem) -> dict[str, Any]:
    return jsonrpc.read_small(refusal.data, dict[str, Any]) or {}


def _offered(answer: Message) -> str | None:
    """The newest revision that a server lists when it refuses one, rather than answering with its own."""
    supported = _details(jsonrpc.problem(answer)).get("supported")
    return max((it for it in HANDSHAKE_REVISIONS[:-1] if isinstance(supported, list) and it in supported), default=None)


def _is_unreachable(refusal: jsonrpc.Problem) -> bool:
    """Whether the bridge made the error for a cause that another revision would meet too."""
    details = _details(refusal)
    return details.get("source") == "plugbox-bridge" and details.get("status") not in (400, 404, 405)
