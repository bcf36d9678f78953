"""What a client has told a session, kept so that a new session can be told the same."""

from collections.abc import Iterable, Iterator

from msgspec import Raw

from plugbox_bridge import jsonrpc

INITIALIZE, INITIALIZED = "initialize", "notifications/initialized"
_SUBSCRIBE, _UNSUBSCRIBE, _SET_LEVEL = "resources/subscribe", "resources/unsubscribe", "logging/setLevel"
REMEMBERED = frozenset({INITIALIZE, _SUBSCRIBE, _UNSUBSCRIBE, _SET_LEVEL})


def restore(resources: Iterable[str], level: str | None) -> Iterator[tuple[str, Raw]]:
    """The method and params of each request that gives a new session these subscriptions and this log level."""
    for uri in resources:
        yield _SUBSCRIBE, jsonrpc.raw({"uri": uri})
    if level:
        yield _SET_LEVEL, jsonrpc.raw({"level": level})


class Handshake:
    """The `initialize`, subscriptions and log level that the server has accepted."""

    def __init__(self) -> None:
        self.params: Raw | None = None
        self.resources: set[str] = set()
        self.level: str | None = None

    def remember(self, method: str, params: Raw) -> None:
        """Note a request that succeeded."""
        match method, jsonrpc.object_of(params):
            case "initialize", _:
                self.params, self.resources, self.level = params or Raw(b"{}"), set(), None
            case "resources/subscribe", {"uri": str(uri)}:
                self.resources.add(uri)
            case "resources/unsubscribe", {"uri": str(uri)}:
                self.resources.discard(uri)
            case "logging/setLevel", {"level": str(level)}:
                self.level = level
