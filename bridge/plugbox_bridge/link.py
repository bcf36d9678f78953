"""One client's link to one remote server: the order of sending, the handshake, and exactly one answer for each call."""

import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

from plugbox_bridge import jsonrpc
from plugbox_bridge.handshake import INITIALIZE, INITIALIZED, REMEMBERED, Handshake, restore
from plugbox_bridge.http import replies
from plugbox_bridge.http.client import Client, Spawn
from plugbox_bridge.http.replies import Failure
from plugbox_bridge.http.transfer import Transfer
from plugbox_bridge.jsonrpc import Id, Malformed, Message
from plugbox_bridge.lines import Oversized
from plugbox_bridge.loop import Alarm, Loop
from plugbox_bridge.outbox import Call, Outbox, Outcome
from plugbox_bridge.remote import Remote

#: A call may take as long as it likes. These hold up other messages, so they may not.
_HANDSHAKE_S, _ACCEPT_S, _PING_S = 120, 30, 5
#: How long a call may still take once something that was perhaps its answer proved unreadable.
_DOUBT_S = 3.0
#: How long a finished call's stream may stay open. Most end at once, and their connection is used again.
_LINGER_S = 1.0
_MAX_UNREAD_ERRORS = 4096
_KEEP_ALIVE = rb"(?i)\s*(ping|pong|keep-?alive|heartbeat)?\s*"


class Transport(Protocol):
    """Carries a link's messages over HTTP. It reports back through the link's public methods."""

    def connect(self) -> bool:
        """Whether messages can be posted now. If not, start to connect, and call `pump` when they can."""

    def post(self, call: Call) -> None: ...

    def on_answer(self, call: Call, answer: Message, raw: bytes) -> bytes:
        """Learn from an answer, and return it as the client is to see it."""

    def cancel(self, call: Call | None) -> bool:
        """True if the transport cancels in its own way, so that no notification is to be posted."""

    def disconnect(self) -> None:
        """Close the stream that belongs to the current session."""

    def close(self, then: Callable[[], None]) -> None:
        """Tell the server that the session is over, and call `then` once, within a second."""


class Link:
    """Sends a client's messages in order, matches the answers to them, and replaces a session that is lost.

    `deliver` gets each message for the client. `on_progress` says that `congested` or `unfinished` may have changed.
    """

    def __init__(
        self,
        loop: Loop,
        remote: Remote,
        transport: Callable[["Link"], Transport],
        deliver: Callable[[bytes], None],
        on_progress: Callable[[], None],
        spawn: Spawn,
    ) -> None:
        self.loop, self.remote, self._deliver, self._on_progress = loop, remote, deliver, on_progress
        self.client = Client(loop, remote, spawn)
        self.handshake = Handshake()
        self.pending: dict[Id, Call] = {}
        #: Counts the sessions, so that late news of an old one does not end its successor.
        self.session = 0
        self.needs_handshake = self.closed = False
        #: The session in which a call was last refused. It is pinged before it gets another.
        self._suspect: int | None = None
        self._outbox = Outbox()
        #: The step of the handshake that requests and notifications are waiting for.
        self._barrier: Call | None = None
        self._alarmed: set[Call] = set()
        self._unread_errors = 0
        self._last_warning = ""
        self._transport = transport(self)

    # The client's side

    @property
    def congested(self) -> bool:
        """Whether the client should wait before it sends more."""
        return self._outbox.full or self._unread_errors > _MAX_UNREAD_ERRORS

    @property
    def unfinished(self) -> int:
        return self._outbox.unfinished

    def pause(self) -> None:
        """Stop reading from the server."""
        self.client.paused = True

    def resume(self) -> None:
        if self.client.paused:
            self._unread_errors = 0
            self.client.resume()
            self._on_progress()

    def send(self, message: bytes | Oversized) -> None:
        """Take one message from the client."""
        if isinstance(message, Oversized) or len(message) > self.remote.max_message_bytes:
            text = replies.too_large("the client's message", self.remote.max_message_bytes)
            self._reject(jsonrpc.ends_of(message), Failure(text, code=jsonrpc.INVALID_REQUEST))
            return
        try:
            call = Call(message)
        except Malformed as error:
            if message.strip():
                failure = Failure(f"the client's message is not JSON-RPC: {error}", code=jsonrpc.PARSE_ERROR)
                self._reject(Oversized(message), failure)
            return
        self._admit(call)

    def close(self, then: Callable[[], None]) -> None:
        """Fail what is unanswered, end the session, and call `then` within a second."""

        def release() -> None:
            self._transport.disconnect()
            self.client.close()
            then()

        self.closed = True
        self._transport.disconnect()
        for call in [*self.pending.values(), *self._outbox.queued()]:
            self.finish(call, Failure("the bridge was closed before the server answered"))
        for call in list(self._alarmed):
            self.hang_up(call)
        self._transport.close(release)

    def _reject(self, ends: Oversized, failure: Failure) -> None:
        """Tell whichever side waits for it that a message of the client cannot be sent."""
        request_id, method = ends.id, ends.method
        if request_id is not None and method is None and (b'"result"' in ends.head or b'"error"' in ends.head):
            self._admit(Call(failure.reply(request_id)))
        elif request_id is None and method is not None:
            self.warn(failure.text)
        else:
            self._answer_with(request_id, failure)

    def _answer_with(self, request_id: Id | None, failure: Failure) -> None:
        self._unread_errors += self.client.paused
        self._deliver(failure.reply(request_id))

    def _admit(self, call: Call) -> None:
        if self.closed:
            return
        for position, request_id in enumerate(call.ids):
            if request_id in self.pending:
                for earlier in call.ids[:position]:
                    del self.pending[earlier]
                failure = Failure("a request with this id is in flight already", code=jsonrpc.INVALID_REQUEST)
                self._answer_with(request_id, failure)
                return
            self.pending[request_id] = call
        if call.method == "notifications/cancelled":
            target = jsonrpc.object_of(call.params).get("requestId")
            if self._cancel(self.pending.get(target) if isinstance(target, Id) else None):
                return
        elif call.method == INITIALIZE:
            self.needs_handshake = False
        self._outbox.add(call)
        self.pump()

    def _cancel(self, call: Call | None) -> bool:
        """True if the server need not be sent the notification."""
        done = self._transport.cancel(call)
        if call and len(call.ids) == 1:
            done = done or call.session is None
            self.finish(call, None)
        return done

    # Sending

    def pump(self) -> None:
        """Post all that may go now."""
        if not self._outbox.waiting or self.closed or not self._transport.connect():
            return
        if self.needs_handshake:
            self.repeat_handshake()
        elif self._suspect == self.session and not self._barrier:
            self._ping_session()
        while call := self._outbox.take(only_responses=self._barrier is not None):
            self._dispatch(call)
        self._on_progress()

    def ask(self, method: str, params: object, then: Callable[[Outcome], None]) -> None:
        """Post a message of the bridge's own, past the queue. The client never sees it or its answer."""
        self._dispatch(self._own_call(method, params, then))

    def _own_call(self, method: str, params: object, then: Callable[[Outcome], None]) -> Call:
        message = jsonrpc.notification(method, params)
        if not method.startswith("notifications/"):
            message.id = f"plugbox-bridge-{os.urandom(8).hex()}"
        call = Call(jsonrpc.encode(message))
        call.then = then
        self.pending |= dict.fromkeys(call.ids, call)
        return call

    def _dispatch(self, call: Call) -> None:
        if call.method in (INITIALIZE, INITIALIZED):
            self._barrier = call
        call.session = self.session
        if call.method == INITIALIZE or not call.is_request:
            limit = _HANDSHAKE_S if call.is_request else _ACCEPT_S
            self.fail_after(limit, call, Failure(f"{self.remote.origin} did not answer within {limit} s"))
        self._transport.post(call)

    # Answers

    def receive(self, data: bytes | Oversized, awaited: Iterable[Call]) -> None:
        """Take one message from the server. `awaited` are the calls whose answers would come the same way."""
        if isinstance(data, Oversized):
            text = replies.too_large(f"a message from {self.remote.origin}", self.remote.max_message_bytes)
            self._on_unreadable(data, Failure(text), awaited)
            return
        try:
            raw, messages = jsonrpc.decode_all(data)
        except Malformed as error:
            if not re.fullmatch(_KEEP_ALIVE, data):
                text = f"{self.remote.origin} sent a message that is not JSON-RPC: {error}"
                self._on_unreadable(Oversized(data), Failure(text), awaited)
            return
        self.forward(raw, messages, awaited)

    def forward(self, raw: bytes, messages: list[Message], awaited: Iterable[Call]) -> None:
        wanted = False
        answered = []
        for message in messages:
            if message.method is not None:
                wanted = True
            elif not isinstance(message.id, Id):
                said = self.client.redact(jsonrpc.problem(message).message)[:500]
                self._doubt(Failure(f"{self.remote.origin} sent an answer without an id: {said}"), awaited)
            # Any other answer is to a call that was cancelled, or has failed already.
            elif call := self.pending.pop(message.id, None):
                call.ids.remove(message.id)
                wanted = wanted or not call.then
                if len(messages) == 1:
                    raw = self._transport.on_answer(call, message, raw)
                if not call.ids:
                    answered.append((call, message))
        if wanted:
            self._deliver(raw)
        for call, message in answered:
            self.finish(call, message)

    def on_http_error(self, call: Call, transfer: Transfer) -> None:
        """Pass on the server's own error if the reply holds one for this call, or else name the cause."""
        call.refused = replies.may_be_for_session(transfer)
        if transfer.status not in replies.DENIALS and isinstance(transfer.reply, bytes):
            answered, error = replies.rpc_error(transfer)
            if error and answered in call.ids:
                self.receive(transfer.reply, [call])
        if not call.done:
            self.finish(call, replies.failure_of(transfer, self.client, "a JSON-RPC answer"))

    def finish(self, call: Call, outcome: Outcome) -> None:
        """End a call: answered, failed, or with no outcome accepted or cancelled."""
        if call.done:
            return
        call.done = True
        self.clear_alarm(call)
        self._outbox.remove(call)
        for request_id in call.ids:
            del self.pending[request_id]
            if isinstance(outcome, Failure) and not call.then:
                self._answer_with(request_id, outcome)
        if isinstance(outcome, Failure) and not call.is_request:
            self.warn(f"a message was not delivered: {outcome.text}")
        if call.transfer and not call.transfer.over:
            self.set_alarm(call, _LINGER_S, partial(self.hang_up, call))
        if isinstance(outcome, Message) and outcome.error and len(outcome.error) < 4096:
            call.refused = call.refused or replies.names_session(bytes(outcome.error))
        if call.then:
            call.then(outcome)
        elif call.refused and call.session == self.session and self.handshake.params and not call.revision:
            self._suspect = self.session
        elif call.method in REMEMBERED and isinstance(outcome, Message) and outcome.result:
            self.handshake.remember(call.method, call.params)
        if call is self._barrier:
            self._barrier = None
        if self._outbox.waiting:
            self.loop.call_soon(self.pump)
        self._on_progress()

    def fail_queued(self, failure: Failure) -> None:
        for call in self._outbox.queued():
            self.finish(call, failure)

    def warn(self, text: str) -> None:
        if text != self._last_warning:
            import logging

            self._last_warning = text
            logging.getLogger("plugbox_bridge").warning("%s", text)

    def _on_unreadable(self, ends: Oversized, failure: Failure, awaited: Iterable[Call]) -> None:
        request_id = ends.id
        if ends.method is not None:
            self.warn(failure.text)
            if request_id is not None:
                self.send(failure.reply(request_id))
        elif request_id is None:
            self._doubt(failure, awaited)
        elif call := self.pending.get(request_id):
            self.finish(call, failure)

    def _doubt(self, failure: Failure, awaited: Iterable[Call]) -> None:
        """Nothing says whose answer was lost, so fail those of the possible calls that get no other soon."""
        self.warn(failure.text)
        for call in awaited:
            if call.session is not None and not call.doubt and not call.done:
                call.doubt = failure
                self.fail_after(_DOUBT_S, call, failure)

    # Each call's timer

    def fail_after(self, delay: float, call: Call, failure: Failure) -> None:
        def expire() -> None:
            if self.client.paused:  # the answer may be waiting behind what the client has not read
                self.fail_after(delay, call, failure)
            else:
                self.finish(call, failure)

        self.set_alarm(call, delay, expire)

    def set_alarm(self, call: Call, delay: float, callback: Callable[[], None]) -> None:
        call.alarm = call.alarm or Alarm(self.loop)
        call.alarm.set(delay, callback)
        self._alarmed.add(call)

    def clear_alarm(self, call: Call) -> None:
        if call.alarm:
            call.alarm.clear()
            self._alarmed.discard(call)

    def hang_up(self, call: Call) -> None:
        """Close the call's connection."""
        self.clear_alarm(call)
        if call.transfer:
            self.client.cancel(call.transfer)
            call.transfer = None

    # Replacing a lost session

    def lose_session(self) -> None:
        self.session += 1
        self.needs_handshake = self.handshake.params is not None
        self._transport.disconnect()

    def retry_in_new_session(self, call: Call) -> bool:
        """Queue a message again that was refused for its session. False if it must fail instead."""
        if call.session == self.session:
            self.lose_session()
        if call.retried or call.then or call.method in (None, INITIALIZED):
            return False
        if call is self._barrier:
            self._barrier = None
        self.clear_alarm(call)
        self._outbox.remove(call)
        call.retried, call.doubt = True, None
        self._outbox.add(call)
        self.pump()
        return True

    def _ping_session(self) -> None:
        """Servers refuse an old session in many ways. If a ping is refused too, the fault was not the call's."""

        def on_answer(_: Outcome) -> None:
            self._suspect = None
            if ping.refused and ping.session == self.session:
                self.lose_session()

        ping = self._barrier = self._own_call("ping", None, on_answer)
        self.fail_after(_PING_S, ping, Failure("a ping got no answer"))
        self._dispatch(ping)

    def repeat_handshake(self) -> None:
        if self.needs_handshake and not self._barrier:
            self.needs_handshake = False
            self.ask(INITIALIZE, self.handshake.params, self._on_initialized_again)

    def _on_initialized_again(self, outcome: Outcome) -> None:
        if isinstance(outcome, Message) and outcome.result:
            self.ask(INITIALIZED, None, self._on_ready_again)
        else:
            refused = Failure(f"{self.remote.origin} lost the session, and refused to open another")
            self._on_ready_again(outcome if isinstance(outcome, Failure) else refused)

    def _on_ready_again(self, outcome: Outcome) -> None:
        if isinstance(outcome, Failure):
            self.needs_handshake = True  # the client's next message brings another try
            self.fail_queued(outcome)
            return
        for method, params in restore(self.handshake.resources, self.handshake.level):
            call = self._own_call(method, params, lambda _: None)
            call.retried = True  # so that it goes ahead of the client's requests
            self._outbox.add(call)
