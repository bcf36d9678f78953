"""A server that has made an `initialize` handshake."""

from collections.abc import Iterable
from typing import Any

from msgspec import UNSET, Raw, Struct

from plugbox.relay import revisions
from plugbox.relay.client import Call
from plugbox.relay.peer import OnAnswer, Peer
from plugbox_bridge import jsonrpc
from plugbox_bridge.handshake import restore
from plugbox_bridge.jsonrpc import Message


class Greeting(Struct, frozen=True):
    """What a server said of itself."""

    revision: str
    capabilities: dict[str, dict[str, Any]]
    info: Raw
    #: The other members of its answer, such as `instructions`.
    rest: jsonrpc.Members


class Upstream:
    """Speaks to one run of a server in the server's own revision."""

    stateless = has_run_tools = False

    def __init__(self, peer: Peer, greeting: Greeting) -> None:
        self.peer = peer
        self.greeting = greeting
        #: The resources whose updates the server has been asked for, and the log level that it has been given.
        self.watched: set[str] = set()
        self.level: str | None = None

    async def ask(self, method: str, params: dict[str, Any]) -> Message:
        """A request of the relay's own."""
        return await self.peer.ask(method, params)

    async def maintain(self) -> None:
        """Background work, for as long as the server is served."""

    def forward(self, call: Call, on_answer: OnAnswer) -> None:
        params = self._params(call)
        if call.id is UNSET:
            self.peer.notify(Message("2.0", method=call.method, params=params))
        else:
            call.sent_as = self.peer.request(call.method, params, on_answer)
            call.params = call.meta = {}

    def cancel(self, call: Call, params: jsonrpc.Members) -> None:
        if call.sent_as is not None:
            self.peer.cancel(call.sent_as, params)

    def watch(self, resources: set[str]) -> None:
        """Have updates sent for exactly these resources."""
        if self.greeting.capabilities.get("resources", {}).get("subscribe"):
            dropped = [("resources/unsubscribe", jsonrpc.raw({"uri": uri})) for uri in self.watched - resources]
            self._send([*dropped, *restore(resources - self.watched, None)])
        self.watched = resources

    def set_level(self, level: str | None) -> None:
        if level and level != self.level and "logging" in self.greeting.capabilities:
            self.level = level
            self._send(restore((), level))

    def _send(self, requests: Iterable[tuple[str, Raw]]) -> None:
        for method, params in requests:
            self.peer.request(method, params, lambda _: None)

    def _params(self, call: Call) -> Raw:
        if call.revision or call.progress_token:
            meta: dict[str, Any] = {key: it for key, it in call.meta.items() if key not in revisions.ENVELOPE}
            if call.progress_token:
                meta["progressToken"] = call.number
            return jsonrpc.raw(call.params | {"_meta": meta})
        return jsonrpc.raw(call.params) if call.has_params else jsonrpc.ABSENT
