"""A call's way to the server, or to the relay's own answer, and back."""

import time
from collections.abc import Callable
from functools import partial
from itertools import count

from msgspec import UNSET

from plugbox.relay import handshake, revisions, subscriptions, wire
from plugbox.relay.audit import Audit
from plugbox.relay.call import Call
from plugbox.relay.client import Client
from plugbox.relay.fanout import Fanout
from plugbox.relay.input_required import Rounds
from plugbox.relay.tools import Tools
from plugbox.relay.upstream import Upstream
from plugbox.relay.wire import Malformed, Message

_SETTINGS = {
    "resources/subscribe": subscriptions.subscribe,
    "resources/unsubscribe": subscriptions.unsubscribe,
    "logging/setLevel": subscriptions.set_level,
}


class Dispatcher:
    def __init__(self, audit: Audit, on_tools: Callable[[], None], on_idle: Callable[[], None]) -> None:
        self.flight: dict[int, Call] = {}
        self.rounds = Rounds(self._reply, lambda call: self.cancel(call, {}))
        self.fanout = Fanout(self.flight, self.rounds)
        self.tools = Tools(on_tools)
        #: The run of the server that has the calls in flight.
        self.server: Upstream | None = None
        self.last_used = time.monotonic()
        self._audit = audit
        self._on_idle = on_idle
        self._numbers = count(1)

    def dispatch(self, call: Call, server: Upstream) -> None:
        try:
            if server.peer.is_deaf(self._weight):
                raise Malformed("the server does not read its input", wire.UNAVAILABLE)
            if call.client.agent:
                self.tools.restore_name(call)
            if self.tools.disabled:
                self.tools.check(call)
            if call.id is UNSET:
                if call.tool is not None:  # Some servers would run it, with an outcome that nobody learns.
                    raise Malformed("a tool call needs an id", wire.INVALID_REQUEST)
                server.forward(call, lambda _: None)
                return
            if call.revision:
                if self.rounds.resume(call):
                    return
                if call.method == "subscriptions/listen":
                    subscriptions.listen(call, server, self.fanout)
                    if call.client.input_ended:
                        self.end_listens(call.client)
                    return
                if call.level:
                    server.set_level(self.fanout.level(call.level, server.level))
            if answer := self._own_answer(call, server):
                self.finish(call, answer)
                return
        except Malformed as error:
            self.refuse(call, error)
            return
        call.number = next(self._numbers)
        self.flight[call.number] = call
        if call.progress_token and "task" in call.params:
            self.fanout.keep_progress(call)
        server.forward(call, partial(self.finish, call))

    def refuse(self, call: Call, error: Malformed) -> None:
        call.refused = True
        self.finish(call, wire.failure(error.code, f"The request was refused: {error}."))

    def cancel(self, call: Call, params: wire.Members) -> None:
        if self.server:
            self.server.cancel(call, params)
        self.finish(call, None)

    def finish(self, call: Call, answer: Message | None) -> None:
        if call.done:
            return
        call.done = True
        self.last_used = time.monotonic()
        if self.flight.pop(call.number, None) and not self.flight:
            self._on_idle()
        if call.revision:
            listened = None if call.id is UNSET else call.client.listens.pop(call.id, None)
            if listened and self.server:
                self.server.watch(self.fanout.resources())
        if not (call.revision and self.rounds.keeps(call, answer)):
            self._reply(call, answer)
        if call.tool is not None:
            self._audit.note(call, answer)

    def end_listens(self, client: Client) -> None:
        for request in list(client.listens):
            self.finish(client.calls[request], subscriptions.ended(client.calls[request]))

    def fail_all(self, error: Message) -> None:
        self.fanout.forget_server()
        for call in list(self.flight.values()):
            self.finish(call, Message("2.0", error=error.error))

    def _weight(self) -> int:
        return sum(call.weight for call in self.flight.values())

    def _own_answer(self, call: Call, server: Upstream) -> Message | None:
        client, method = call.client, call.method
        if method == "server/discover":
            return handshake.discovered(call, server)
        if call.revision:
            client.is_stateless = True
        if method == "initialize":
            asked = wire.read_small(call.params.get("protocolVersion"), str)
            client.revision = revisions.agreed(asked, server.greeting.revision)
            return handshake.initialized(server.greeting, client.revision)
        if method == "tools/list" and not client.has_listed:
            # A client that asks again may know of a change that the server did not announce.
            client.has_listed = True
            return None if call.params.get("cursor", wire.NULL) != wire.NULL else self.tools.remembered()
        if method in _SETTINGS:
            return _SETTINGS[method](call, server, self.fanout)
        return None

    def _reply(self, call: Call, answer: Message | None) -> None:
        try:
            answer = answer and self._translated(call, answer)
        except Malformed as error:
            answer = wire.failure(wire.INTERNAL_ERROR, f"The server's answer cannot be read: {error}.")
        call.client.reply(call, answer)

    def _translated(self, call: Call, answer: Message) -> Message:
        if call.method == "tools/list":
            answer = self.tools.as_shown(answer, call.client)
        if self.server is None:
            return answer
        greeting, revision = self.server.greeting, call.client.revision
        if call.revision:
            return revisions.for_stateless_client(call.method, answer, greeting.info)
        if self.server.stateless:
            answer = revisions.for_handshake_client(call.method, answer)
        if revision and revision < min(greeting.revision, "2025-06-18"):
            answer = revisions.for_older_client(call.method, answer, revision)
        return answer
