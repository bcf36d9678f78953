"""A server that speaks only 2026-07-28, made to serve clients of every revision."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import UNSET, Raw, Struct

from plugbox.relay import revisions
from plugbox.relay.client import Call
from plugbox.relay.peer import OnAnswer, Peer
from plugbox.relay.upstream import Greeting, Upstream
from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import Message

#: A server may ask again and again; a client that answers without a person would never stop.
MAX_ROUNDS = 32
#: The pause before a subscription that has ended is opened again: the first, and the longest.
RELISTEN_SECONDS = 0.5, 30.0

#: `Fanout.ask`.
AskClient = Callable[[list[Call], str, Raw, OnAnswer, None], None]

#: What the relay's own requests carry in `_meta`.
OWN_ENVELOPE = {
    revisions.META_REVISION: revisions.STATELESS_REVISION,
    revisions.META_CAPABILITIES: {"roots": {}},
    revisions.META_CLIENT: revisions.IDENTITY,
}


class _Question(Struct):
    """One request that a server has put into an `input_required` result."""

    method: str
    params: Raw = jsonrpc.ABSENT


class _Result(Struct, rename="camel"):
    """A result, as far as it may ask for input."""

    result_type: str = "complete"
    input_requests: Raw = jsonrpc.ABSENT
    request_state: Raw = jsonrpc.ABSENT


class StatelessUpstream(Upstream):
    """Adds each request's envelope, keeps one subscription for all, and turns `input_required` into requests."""

    stateless = True

    def __init__(self, peer: Peer, greeting: Greeting, ask_client: AskClient) -> None:
        super().__init__(peer, greeting)
        self._ask_client = ask_client
        self._listening: int | None = None
        self._listen_lost = asyncio.Event()
        self._listen()

    async def maintain(self) -> None:
        """Open the subscription again whenever it ends, as it does with its HTTP connection."""
        pause, longest = RELISTEN_SECONDS
        while True:
            await self._listen_lost.wait()
            await asyncio.sleep(pause)
            pause = min(2 * pause, longest)
            self._listen()

    async def ask(self, method: str, params: dict[str, Any]) -> Message:
        return await self.peer.ask(method, params | {"_meta": OWN_ENVELOPE})

    def forward(self, call: Call, on_answer: OnAnswer) -> None:
        if call.id is UNSET:
            super().forward(call, on_answer)
            return
        meta: dict[str, Any] = OWN_ENVELOPE | call.meta
        meta[revisions.META_CAPABILITIES] = call.capabilities | {"roots": {}}
        if call.client.level and not call.revision:
            meta[revisions.META_LEVEL] = call.client.level
        if call.progress_token:
            meta["progressToken"] = call.number
        if call.params.get("cursor") == revisions.EMPTY_CURSOR:
            call.params["cursor"] = revisions.EMPTY_TEXT
        self._round(call, call.params | {"_meta": jsonrpc.raw(meta)}, on_answer, MAX_ROUNDS)

    def watch(self, resources: set[str]) -> None:
        if resources != self.watched:
            self.watched = resources
            self._listen()

    def set_level(self, level: str | None) -> None:
        """Do nothing: in this revision each request carries its own log level."""

    def _listen(self) -> None:
        wanted: dict[str, Any] = dict.fromkeys(revisions.announced_lists(self.greeting.capabilities).values(), True)
        if self.watched:
            wanted["resourceSubscriptions"] = sorted(self.watched)
        self._listen_lost.clear()
        earlier, self._listening = self._listening, None
        if wanted:
            params = jsonrpc.raw({"notifications": wanted, "_meta": OWN_ENVELOPE})
            self._listening = self.peer.request("subscriptions/listen", params, self._listen_ended)
        if earlier is not None:
            self.peer.cancel(earlier, {})

    def _listen_ended(self, answer: Message) -> None:
        if jsonrpc.problem(answer).code not in (jsonrpc.METHOD_NOT_FOUND, jsonrpc.INVALID_PARAMS):
            self._listen_lost.set()

    def _round(self, call: Call, params: jsonrpc.Members, on_answer: OnAnswer, left: int) -> None:
        answered = partial(self._answered, call, params, on_answer, left)
        call.sent_as = self.peer.request(call.method, jsonrpc.raw(params), answered)

    def _answered(self, call: Call, params: jsonrpc.Members, on_answer: OnAnswer, left: int, answer: Message) -> None:
        result = jsonrpc.read(answer.result, _Result)
        if result is None or result.result_type != "input_required":
            on_answer(answer)
            return
        questions = jsonrpc.read_small(result.input_requests or jsonrpc.raw({}), dict[str, _Question])
        if questions is None or not left:
            reason = "cannot be read" if left else f"have not ended after {MAX_ROUNDS} rounds"
            on_answer(jsonrpc.failure(jsonrpc.INTERNAL_ERROR, f"The server's requests for input {reason}."))
            return
        if call.revision and all(question.method != "roots/list" for question in questions.values()):
            on_answer(answer)
            return
        responses: jsonrpc.Members = {}

        def retry() -> None:
            again = {key: it for key, it in params.items() if key not in ("requestState", "inputResponses")}
            added = {"requestState": result.request_state, "inputResponses": responses and jsonrpc.raw(responses)}
            self._round(call, again | {key: it for key, it in added.items() if it}, on_answer, left - 1)

        def responded(key: str, response: Message) -> None:
            if call.done:
                return
            if response.error:
                on_answer(response)
                return
            responses[key] = response.result
            if len(responses) == len(questions):
                retry()

        if not questions:
            retry()
        for key, question in questions.items():
            if not call.done:
                asked = revisions.with_elicitation_id(question.method, question.params)
                self._ask_client([call], question.method, asked, partial(responded, key), None)
