"""What both transports share: the order of sending, the handshake, back-pressure and closing."""

from abc import abstractmethod
from collections.abc import Callable

from plugbox_bridge import messages, replies, urls
from plugbox_bridge.calls import Calls, Outcome
from plugbox_bridge.client import Router
from plugbox_bridge.handshake import INITIALIZE, INITIALIZED, REMEMBERED, Handshake, restore
from plugbox_bridge.lines import Oversized
from plugbox_bridge.loop import Alarm, Loop
from plugbox_bridge.messages import Envelope, Failure
from plugbox_bridge.outbox import Call
from plugbox_bridge.remote import Remote
from plugbox_bridge.transfer import Transfer

POST_HEADERS = [b"Content-Type: application/json", b"Accept: application/json, text/event-stream"]
GET_HEADERS = [b"Accept: text/event-stream", b"Cache-Control: no-cache"]

#: A call may take as long as it likes. These hold up other messages, so they may not.
_HANDSHAKE_S, _ACCEPT_S = 120, 30
_MAX_UNREAD_ERRORS = 4096


class Link(Calls):
    """One client's link to one remote server.

    `deliver` gets each message for the client. `on_progress` says that `congested` or `unfinished` may have changed.
    """

    def __init__(
        self,
        loop: Loop,
        remote: Remote,
        deliver: Callable[[bytes], None],
        on_progress: Callable[[], None],
        router: Router | None = None,
    ) -> None:
        super().__init__(loop, remote, router, deliver)
        self._on_progress = on_progress
        self._url = urls.parse(remote.url)[1]
        self._handshake = Handshake()
        #: Counts the sessions, so that late news of an old one does not end its successor.
        self._session = 0
        self._needs_handshake = self._closed = False
        #: The step of the handshake that requests and notifications are waiting for.
        self._barrier: Call | None = None
        #: The stream for messages that belong to no POST, and the timer that opens it again.
        self._stream: Transfer | None = None
        self._stream_alarm = Alarm(loop)

    @abstractmethod
    def _post(self, call: Call) -> None: ...

    def _connected(self) -> bool:
        """Whether messages can be posted. If not, this sets about it."""
        return True

    def _take_cancellation(self, call: Call | None) -> bool:
        """Act on the cancellation of a call. True means that the server need not be sent the notification."""
        unsent = call is not None and call.session is None
        if call and len(call.ids) == 1:
            self._finish(call, None)
            return unsent
        return False

    def _leave(self, then: Callable[[], None]) -> None:
        """Tell the server that the session is over."""
        then()

    @property
    def congested(self) -> bool:
        """Whether the client should wait before it sends more."""
        return self._outbox.full or self._unread_errors > _MAX_UNREAD_ERRORS

    @property
    def unfinished(self) -> int:
        return self._outbox.unfinished

    @property
    def paused(self) -> bool:
        return self._client.paused

    def pause(self) -> None:
        """Stop reading from the server."""
        self._client.paused = True

    def resume(self) -> None:
        if self._client.paused:
            self._unread_errors = 0
            self._client.resume()
            self._on_progress()

    def send(self, message: bytes | Oversized) -> None:
        if isinstance(message, bytes) and len(message) > self._remote.max_message_bytes:
            message = Oversized(message)
        if isinstance(message, Oversized):
            text = replies.too_large("the client's message", self._remote.max_message_bytes)
            self._reject(message, Failure(text, code=messages.INVALID_REQUEST))
            return
        try:
            call = Call(*messages.read(message))
        except ValueError as error:
            if message.strip():
                failure = Failure(f"the client's message is not JSON-RPC: {error}", code=messages.PARSE_ERROR)
                self._reject(Oversized(message), failure)
            return
        self._admit(call)

    def close(self, then: Callable[[], None]) -> None:
        """Fail what is unanswered, end the session, and call `then` within a second."""

        def release() -> None:
            self._stream_alarm.clear()
            self._client.close()
            then()

        self._closed = True
        self._drop_stream()
        for call in [*self._pending.values(), *self._outbox.queued()]:
            self._finish(call, Failure("the bridge was closed before the server answered"))
        for call in list(self._alarmed):
            self._hang_up(call)
        self._leave(release)

    def _reject(self, edges: Oversized, failure: Failure) -> None:
        request_id, method = edges.id, edges.method
        if request_id is not None and method is None and (b'"result"' in edges.head or b'"error"' in edges.head):
            self._admit(Call(*messages.read(failure.reply(request_id))))  # it is the server that is waiting
        elif request_id is None and method is not None:
            self._warn(failure.text)
        else:
            self._refuse(request_id, failure)

    def _admit(self, call: Call) -> None:
        if self._closed:
            return
        for position, request_id in enumerate(call.ids):
            if request_id in self._pending:
                for earlier in call.ids[:position]:
                    del self._pending[earlier]
                failure = Failure("a request with this id is in flight already", code=messages.INVALID_REQUEST)
                self._refuse(request_id, failure)
                return
            self._pending[request_id] = call
        if call.method == "notifications/cancelled":
            target = messages.members(call.params).get("requestId")
            if self._take_cancellation(self._pending.get(target) if isinstance(target, messages.Id) else None):
                return
        elif call.method == INITIALIZE:
            self._needs_handshake = False
        self._outbox.add(call)
        self._pump()

    def _pump(self) -> None:
        if not self._outbox.waiting or self._closed or not self._connected():
            return
        self._repeat_handshake()
        while call := self._outbox.take(only_responses=self._barrier is not None):
            self._dispatch(call)
        self._on_progress()

    def _dispatch(self, call: Call) -> None:
        if call.method in (INITIALIZE, INITIALIZED):
            self._barrier = call
        call.session = self._session
        if call.method == INITIALIZE or not call.is_request:
            limit = _HANDSHAKE_S if call.is_request else _ACCEPT_S
            self._fail_after(limit, call, Failure(f"{self._remote.origin} did not answer within {limit} s"))
        self._post(call)

    def _finished(self, call: Call, outcome: Outcome) -> None:
        if call is self._barrier:
            self._barrier = None
        if call.method in REMEMBERED and isinstance(outcome, Envelope) and outcome.result and not call.then:
            self._handshake.remember(call.method, call.params)
        if self._outbox.waiting:
            self._loop.call_soon(self._pump)
        self._on_progress()

    def _lose_session(self) -> None:
        self._session += 1
        self._needs_handshake = self._handshake.params is not None
        self._drop_stream()

    def _drop_stream(self) -> None:
        self._stream_alarm.clear()
        if self._stream:
            self._client.cancel(self._stream)
            self._stream = None

    def _retry_in_new_session(self, call: Call) -> bool:
        """Queue a message again that was refused for its session. False if it must fail instead."""
        if call.session == self._session:
            self._lose_session()
        if call.retried or call.then or call.method in (None, INITIALIZED):
            return False
        if call is self._barrier:
            self._barrier = None
        self._clear_alarm(call)
        self._outbox.remove(call)
        call.retried, call.doubt = True, None
        self._outbox.add(call)
        self._pump()
        return True

    def _repeat_handshake(self) -> None:
        if self._needs_handshake and not self._barrier:
            self._needs_handshake = False
            self._dispatch(self._own_call(INITIALIZE, self._handshake.params, self._on_initialized_again))

    def _on_initialized_again(self, outcome: Outcome) -> None:
        if isinstance(outcome, Envelope) and outcome.result:
            self._dispatch(self._own_call(INITIALIZED, None, self._on_ready_again))
        elif isinstance(outcome, Failure):
            self._give_up_handshake(outcome)
        else:
            self._give_up_handshake(Failure(f"{self._remote.origin} lost the session, and refused to open another"))

    def _on_ready_again(self, outcome: Outcome) -> None:
        if isinstance(outcome, Failure):
            self._give_up_handshake(outcome)
            return
        for method, params in restore(self._handshake.resources, self._handshake.level):
            call = self._own_call(method, params, lambda _: None)
            call.retried = True  # so that it goes ahead of the client's requests
            self._outbox.add(call)

    def _give_up_handshake(self, failure: Failure) -> None:
        """Fail what waits. The client's next message brings another try."""
        self._needs_handshake = True
        self._fail_queued(failure)

    def _fail_queued(self, failure: Failure) -> None:
        for call in self._outbox.queued():
            self._finish(call, failure)

    def _on_refusal(self, call: Call, transfer: Transfer) -> None:
        """Pass on the server's own error if the reply holds one for this call, or else name the cause."""
        if transfer.status not in replies.DENIALS and isinstance(transfer.reply, bytes):
            answered, error = replies.rpc_error(transfer)
            if error and answered in call.ids:
                self._receive(transfer.reply, [call])
        if not call.done:
            self._finish(call, replies.failure_of(transfer, self._remote, "a JSON-RPC answer"))
