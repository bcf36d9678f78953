"""A server's requests to a 2026-07-28 client, which takes them as `input_required` results and then retries.

The server's side of the call stays in flight meanwhile. The retry, from any client, takes the call over.
"""

import asyncio
import os
from collections.abc import Callable
from itertools import count

from msgspec import UNSET, Raw

from plugbox.relay import revisions
from plugbox.relay.client import Call
from plugbox.relay.peer import OnAnswer
from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import Malformed, Message

#: How long a client has to come back. A person may be filling in a form.
RETRY_SECONDS = 600.0
MAX_WAITING = 64
MAX_QUESTIONS = 64

_PREFIX = "plugbox:"


class _Round:
    """A call whose server has asked its client questions, and waits for the answers."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.questions: dict[str, tuple[dict[str, str | Raw], OnAnswer]] = {}
        self.state: str | None = None
        self.expiry: asyncio.TimerHandle | None = None
        #: The server's answer, if it came while the client was away.
        self.outcome: Message | None = None


class Rounds:
    """The calls that have been interrupted by a question, and wait for their client's retry."""

    def __init__(self, reply: Callable[[Call, Message], None], abandon: Callable[[Call], None]) -> None:
        self._reply = reply
        self._abandon = abandon
        self._by_call: dict[Call, _Round] = {}
        self._by_state: dict[str, _Round] = {}
        self._keys = count(1)

    def interrupt(self, call: Call, method: str, params: Raw, on_answer: OnAnswer) -> bool:
        """Answer the call with a question for its client. Return False if that is not possible."""
        if call.method not in revisions.INTERRUPTIBLE:
            return False
        if call not in self._by_call and len(self._by_call) >= MAX_WAITING:
            return False
        waiting = self._by_call.setdefault(call, _Round(call))
        if len(waiting.questions) >= MAX_QUESTIONS or len(params) > jsonrpc.SMALL_BYTES * 8:
            return False
        waiting.questions[str(next(self._keys))] = {"method": method, "params": params or jsonrpc.raw({})}, on_answer
        self._ask(waiting)
        return True

    def resume(self, retry: Call) -> bool:
        """Whether this request is the retry of an interrupted call, which it has then taken over."""
        state = jsonrpc.read_small(retry.params.get("requestState"), str) or ""
        if not state.startswith(_PREFIX):
            return False
        waiting = self._by_state.get(state)
        if waiting is None or (waiting.call.method, waiting.call.tool) != (retry.method, retry.tool):
            raise Malformed("its `requestState` has expired or is another request's; send the request afresh")
        responses = jsonrpc.members(retry.params.get("inputResponses"))
        self._stop_waiting(waiting)
        call = waiting.call
        if retry.end_span:
            retry.end_span(None)
        call.client, call.id, call.batch, call.level = retry.client, retry.id, retry.batch, retry.level
        call.progress_token = retry.progress_token
        if retry.id is not UNSET:
            retry.client.calls[retry.id] = call
        if waiting.outcome:
            del self._by_call[call]
            self._reply(call, waiting.outcome)
            return True
        for key in responses.keys() & waiting.questions.keys():
            waiting.questions.pop(key)[1](Message("2.0", result=responses[key]))
        if waiting.questions and not call.done:
            self._ask(waiting)
        return True

    def keeps(self, call: Call, outcome: Message | None) -> bool:
        """A call has ended. Whether its client is away, and will get the outcome when it is back."""
        waiting = self._by_call.get(call)
        if waiting is None:
            return False
        questions, waiting.questions = waiting.questions, {}
        for _, on_answer in questions.values():
            on_answer(jsonrpc.failure(jsonrpc.UNAVAILABLE, "The call has ended."))
        if waiting.state and outcome:
            waiting.outcome = outcome
            return True
        self._stop_waiting(waiting)
        del self._by_call[call]
        return False

    def close(self) -> None:
        for waiting in list(self._by_state.values()):
            self._expire(waiting)

    def _ask(self, waiting: _Round) -> None:
        if waiting.state is None:
            waiting.state = _PREFIX + os.urandom(16).hex()
            waiting.expiry = asyncio.get_running_loop().call_later(RETRY_SECONDS, self._expire, waiting)
            self._by_state[waiting.state] = waiting
            requests = {key: request for key, (request, _) in waiting.questions.items()}
            result = {"resultType": "input_required", "inputRequests": requests, "requestState": waiting.state}
            waiting.call.client.reply(waiting.call, jsonrpc.success(result))
            waiting.call.id, waiting.call.progress_token = UNSET, jsonrpc.ABSENT

    def _stop_waiting(self, waiting: _Round) -> None:
        if waiting.state and waiting.expiry:
            del self._by_state[waiting.state]
            waiting.expiry.cancel()
            waiting.state = waiting.expiry = None

    def _expire(self, waiting: _Round) -> None:
        self.keeps(waiting.call, None)
        self._abandon(waiting.call)
