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
    refusal = jsonrpc.problem(answer)
    for older in _older_revisions(refusal) if answer.error else ():
        answer = await peer.ask("initialize", {"protocolVersion": older} | params)
        if not answer.error:
            break
    if not answer.error:
        result = jsonrpc.members(answer.result)
        revision = jsonrpc.read_small(result.get("protocolVersion"), str)
        if revision in (None, "2024-10-07"):  # Both come from SDKs that predate the first published revision.
            revision = HANDSHAKE_REVISIONS[0]
        if revision is None or revision not in HANDSHAKE_REVISIONS:
            raise ServerFailed(f"it answered initialize with the MCP revision {revision!r:.80}; Plugbox has {_SPOKEN}")
        peer.notify(jsonrpc.notification("notifications/initialized"))
        return Upstream(peer, _greeting(revision, result, result.get("serverInfo")))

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


def stand_in(cause: str) -> Greeting:
    """The greeting of a server that cannot be asked yet. It says that each list may change."""
    capabilities = {kind: {"listChanged": True} for kind in ("tools", "prompts", "resources")}
    instructions = jsonrpc.raw(f"This server is not available yet: {cause}")
    return Greeting(
        HANDSHAKE_REVISIONS[-1], capabilities, jsonrpc.raw(revisions.IDENTITY), {"instructions": instructions}
    )


def use_initialize(reason: str) -> Message:
    """The refusal of a probe. A client of both eras falls back to `initialize` on it (2026-07-28, stdio)."""
    return jsonrpc.failure(jsonrpc.METHOD_NOT_FOUND, f"Open with `initialize`: the server {reason}.")


def at_once(call: Call, *, forward_ping: bool = False) -> Message | None:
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
    if call.tool is None and call.method.endswith("/list") and not answer.error:
        answer = revisions.with_sound_cursor(answer, stateless_server=greeting.revision == STATELESS_REVISION)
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
    rest = {name: value for name, value in result.items() if name not in _TRANSIENT and value != jsonrpc.NULL}
    if jsonrpc.read(rest.get("instructions"), str) is None:
        rest.pop("instructions", None)
    given = {key: it for key, it in (jsonrpc.read_small(info, dict[str, Any]) or {}).items() if it is not None}
    identity = {key: str(given.get(key, default)) for key, default in revisions.IDENTITY.items()}
    return Greeting(revision, capabilities, jsonrpc.raw(given | identity), rest)


def _details(refusal: jsonrpc.Problem) -> dict[str, Any]:
    return jsonrpc.read_small(refusal.data, dict[str, Any]) or {}


def _older_revisions(refusal: jsonrpc.Problem) -> list[str]:
    """The revisions to try, newest first, on a server that refuses one where it should answer with its own."""
    older, details = [*reversed(HANDSHAKE_REVISIONS[:-1])], _details(refusal)
    if isinstance(supported := details.get("supported"), list):
        return [it for it in older if it in supported][:1]
    has_no_handshake = refusal.code == jsonrpc.METHOD_NOT_FOUND or details.get("status") in (404, 405)
    return [] if has_no_handshake or _is_unreachable(refusal) else older


def _is_unreachable(refusal: jsonrpc.Problem) -> bool:
    """Whether the bridge made the error for a cause that another revision would meet too."""
    details = _details(refusal)
    return details.get("source") == "plugbox-bridge" and details.get("status") not in (400, 404, 405)
