"""Matches the server's messages to the client's calls, and sees that each call gets exactly one answer."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial

from plugbox_bridge import messages, replies
from plugbox_bridge.client import Client, Router
from plugbox_bridge.lines import Oversized
from plugbox_bridge.loop import Alarm, Loop
from plugbox_bridge.messages import Envelope, Failure, Id
from plugbox_bridge.outbox import Call, Outbox
from plugbox_bridge.remote import Remote

Outcome = Envelope | Failure | None

#: How long a call may still take once something that was perhaps its answer proved unreadable.
_DOUBT_S = 3.0
#: How long a finished call's stream may stay open. Most end at once, and their connection is used again.
_LINGER_S = 1.0
_KEEP_ALIVE = rb"(?i)\s*(ping|pong|keep-?alive|heartbeat)?\s*"


class Calls(ABC):
    def __init__(self, loop: Loop, remote: Remote, router: Router | None, deliver: Callable[[bytes], None]) -> None:
        self._loop, self._remote, self._deliver = loop, remote, deliver
        self._client = Client(loop, remote, router)
        self._outbox = Outbox()
        self._pending: dict[Id, Call] = {}
        self._alarmed: set[Call] = set()
        self._unread_errors = 0
        self._last_warning = ""

    @abstractmethod
    def send(self, message: bytes | Oversized) -> None:
        """Take one message from the client."""

    @abstractmethod
    def _finished(self, call: Call, outcome: Outcome) -> None:
        """A call has been answered, accepted, cancelled or failed."""

    def _amend(self, call: Call, answer: Envelope, raw: bytes) -> bytes:
        """The answer as the client is to see it."""
        return raw

    def _receive(self, data: bytes | Oversized, awaited: Iterable[Call]) -> None:
        """Take one message from the server. `awaited` are the calls whose answers would come the same way."""
        if isinstance(data, Oversized):
            text = replies.too_large(f"a message from {self._remote.origin}", self._remote.max_message_bytes)
            self._unreadable(data, Failure(text), awaited)
            return
        try:
            raw, envelopes = messages.read(data)
        except ValueError as error:
            if not re.fullmatch(_KEEP_ALIVE, data):
                text = f"{self._remote.origin} sent a message that is not JSON-RPC: {error}"
                self._unreadable(Oversized(data), Failure(text), awaited)
            return
        self._forward(raw, envelopes, awaited)

    def _forward(self, raw: bytes, envelopes: list[Envelope], awaited: Iterable[Call]) -> None:
        wanted = False
        answered = []
        for envelope in envelopes:
            if envelope.method is not None:
                wanted = True
            elif envelope.id is None:
                said = self._remote.redact(str(messages.members(envelope.error).get("message")))[:500]
                self._doubt(Failure(f"{self._remote.origin} sent an answer without an id: {said}"), awaited)
            # Any other answer is to a call that was cancelled, or has failed already.
            elif call := self._pending.pop(envelope.id, None):
                call.ids.remove(envelope.id)
                wanted = wanted or not call.then
                if len(envelopes) == 1:
                    raw = self._amend(call, envelope, raw)
                if not call.ids:
                    answered.append((call, envelope))
        if wanted:
            self._deliver(raw)
        for call, envelope in answered:
            self._finish(call, envelope)

    def _unreadable(self, edges: Oversized, failure: Failure, awaited: Iterable[Call]) -> None:
        request_id = edges.id
        if edges.method is not None:
            self._warn(failure.text)
            if request_id is not None:
                self.send(failure.reply(request_id))
        elif request_id is None:
            self._doubt(failure, awaited)
        elif call := self._pending.get(request_id):
            self._finish(call, failure)

    def _doubt(self, failure: Failure, awaited: Iterable[Call]) -> None:
        """Nothing says whose answer was lost, so fail those of the possible calls that get no other soon."""
        self._warn(failure.text)
        for call in awaited:
            if call.session is not None and not call.doubt and not call.done:
                call.doubt = failure
                self._fail_after(_DOUBT_S, call, failure)

    def _fail_after(self, delay: float, call: Call, failure: Failure) -> None:
        def expire() -> None:
            if self._client.paused:  # the answer may be waiting behind what the client has not read
                self._fail_after(delay, call, failure)
            else:
                self._finish(call, failure)

        self._set_alarm(call, delay, expire)

    def _set_alarm(self, call: Call, delay: float, callback: Callable[[], None]) -> None:
        call.alarm = call.alarm or Alarm(self._loop)
        call.alarm.set(delay, callback)
        self._alarmed.add(call)

    def _clear_alarm(self, call: Call) -> None:
        if call.alarm:
            call.alarm.clear()
            self._alarmed.discard(call)

    def _finish(self, call: Call, outcome: Outcome) -> None:
        if call.done:
            return
        call.done = True
        self._clear_alarm(call)
        self._outbox.remove(call)
        for request_id in call.ids:
            del self._pending[request_id]
            if isinstance(outcome, Failure) and not call.then:
                self._refuse(request_id, outcome)
        if isinstance(outcome, Failure) and not call.is_request:
            self._warn(f"a message was not delivered: {outcome.text}")
        if call.transfer and not call.transfer.over:
            self._set_alarm(call, _LINGER_S, partial(self._hang_up, call))
        if call.then:
            call.then(outcome)
        self._finished(call, outcome)

    def _hang_up(self, call: Call) -> None:
        self._clear_alarm(call)
        if call.transfer:
            self._client.cancel(call.transfer)
            call.transfer = None

    def _refuse(self, request_id: Id | None, failure: Failure) -> None:
        self._unread_errors += self._client.paused
        self._deliver(failure.reply(request_id))

    def _own_call(self, method: str, params: object, then: Callable[[Outcome], None]) -> Call:
        """A message of the bridge's own. Its id cannot be one that the client uses."""
        if method.startswith("notifications/"):
            raw = messages.encode(method=method)
        else:
            raw = messages.encode(id=f"plugbox-bridge-{os.urandom(8).hex()}", method=method, params=params)
        call = Call(*messages.read(raw))
        call.then = then
        self._pending |= dict.fromkeys(call.ids, call)
        return call

    def _warn(self, text: str) -> None:
        if text != self._last_warning:
            import logging

            self._last_warning = text
            logging.getLogger("plugbox_bridge").warning("%s", text)
