"""What the client has told a session, kept so that a new session can be told the same."""

from collections.abc import Iterator

from msgspec import Raw

from plugbox_bridge.messages import members

INITIALIZE, INITIALIZED = "initialize", "notifications/initialized"
REMEMBERED = frozenset({INITIALIZE, "logging/setLevel", "resources/subscribe", "resources/unsubscribe"})


class Handshake:
    def __init__(self) -> None:
        #: The params of the `initialize` that the server accepted.
        self.params: Raw | None = None
        self._settings: dict[tuple[str, str], Raw] = {}

    def remember(self, method: str, params: Raw) -> None:
        """Note a request that succeeded."""
        uri = str(members(params).get("uri"))
        if method == INITIALIZE:
            self.params, self._settings = params or Raw(b"{}"), {}
        elif method == "resources/unsubscribe":
            self._settings.pop(("resources/subscribe", uri), None)
        elif params:
            self._settings[method, uri] = params

    def settings(self) -> Iterator[tuple[str, Raw]]:
        """The method and params of each request that restores the log level or a subscription."""
        return ((method, params) for (method, _), params in self._settings.items())
