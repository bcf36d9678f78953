"""What each client has asked to hear, in either era's words. The server is asked for the union."""

from typing import Any

from msgspec import UNSET

from plugbox.relay import wire
from plugbox.relay.call import Call
from plugbox.relay.fanout import Fanout
from plugbox.relay.revisions import LEVELS, LIST_CHANGES, META_SUBSCRIPTION
from plugbox.relay.upstream import Upstream
from plugbox.relay.wire import Malformed, Message

MAX_RESOURCES = 1024
MAX_LISTENS = 64
MAX_URI_LENGTH = 8192


def subscribe(call: Call, server: Upstream, fanout: Fanout) -> Message | None:
    """Like `set_level` and `unsubscribe`, this returns the answer, or None if the server must give it."""
    uri = call.text("uri")
    _check_room(fanout, [uri])
    call.client.resources.add(uri)
    if server.stateless:
        server.watch(fanout.resources())
        return wire.success({})
    server.watched.add(uri)
    return None


def unsubscribe(call: Call, server: Upstream, fanout: Fanout) -> Message | None:
    uri = call.text("uri")
    call.client.resources.discard(uri)
    wanted = fanout.resources()
    if server.stateless or uri in wanted:
        server.watch(wanted)
        return wire.success({})
    server.watched.discard(uri)
    return None


def set_level(call: Call, server: Upstream, fanout: Fanout) -> Message | None:
    level = call.text("level")
    if level not in LEVELS:
        raise Malformed(f"`level` must be one of {', '.join(LEVELS)}")
    call.client.level = level
    if server.stateless:
        return wire.success({})
    server.level = fanout.level()
    call.params["level"] = wire.raw(server.level)
    return None


def listen(call: Call, server: Upstream, fanout: Fanout) -> None:
    """Open a 2026-07-28 subscription. Its request stays unanswered while it lasts."""
    asked = wire.read_small(call.params.get("notifications"), dict[str, Any])
    if asked is None or call.id is UNSET:
        raise Malformed("`notifications` must be an object")
    if len(call.client.listens) >= MAX_LISTENS:
        raise Malformed(f"a client may have {MAX_LISTENS} subscriptions open")
    capabilities = server.greeting.capabilities
    granted: dict[str, Any] = {
        name: True
        for name in LIST_CHANGES.values()
        if asked.get(name) and capabilities.get(name.removesuffix("ListChanged"), {}).get("listChanged")
    }
    if (uris := asked.get("resourceSubscriptions")) and capabilities.get("resources", {}).get("subscribe"):
        if not isinstance(uris, list) or not all(isinstance(uri, str) for uri in uris):
            raise Malformed("`resourceSubscriptions` must be a list of strings")
        _check_room(fanout, uris)
        granted["resourceSubscriptions"] = uris
    call.client.listens[call.id] = granted
    server.watch(fanout.resources())
    params = {"_meta": {META_SUBSCRIPTION: call.id}, "notifications": granted}
    call.client.tell(wire.notification("notifications/subscriptions/acknowledged", params), is_change=True)


def ended(call: Call) -> Message:
    """The answer that closes a subscription in good order."""
    return wire.success({"_meta": {META_SUBSCRIPTION: call.id}})


def _check_room(fanout: Fanout, uris: list[str]) -> None:
    if len(fanout.resources().union(uris)) > MAX_RESOURCES or max(map(len, uris)) > MAX_URI_LENGTH:
        raise Malformed(f"the limit is {MAX_RESOURCES} subscribed resources, of {MAX_URI_LENGTH} characters each")
