"""The HTTP+SSE transport of revision 2024-11-05. A session lasts as long as its one event stream."""

from functools import cached_property, partial

from plugbox_bridge import replies, urls
from plugbox_bridge.backoff import Backoff, may_pass
from plugbox_bridge.lines import Oversized
from plugbox_bridge.link import GET_HEADERS, POST_HEADERS, Link
from plugbox_bridge.messages import Failure
from plugbox_bridge.outbox import Call
from plugbox_bridge.transfer import Transfer

_ENDPOINT_S = 30
#: How long a POST may take to show that it was refused, once its session is gone.
_VERDICT_S = 1.0


class LegacyLink(Link):
    _endpoint: str | None = None

    @cached_property
    def _backoff(self) -> Backoff:
        return Backoff()

    @cached_property
    def _lost(self) -> Failure:
        return Failure(f"the event stream from {self._remote.origin} was cut during the call, which may have run")

    def _connected(self) -> bool:
        if self._stream is None:
            self._open_stream()
        return self._endpoint is not None

    def _open_stream(self) -> None:
        self._stream = Transfer("GET", self._url, GET_HEADERS, b"", self._on_event, self._on_stream_end)
        self._client.start(self._stream)
        self._stream_alarm.set(_ENDPOINT_S, self._on_no_endpoint)

    def _on_no_endpoint(self) -> None:
        hint = "if it speaks Streamable HTTP, use the transport 'http'"
        self._abandon(Failure(f"{self._remote.origin} sent no endpoint event within {_ENDPOINT_S} s; {hint}"))

    def _on_event(self, stream: Transfer, kind: bytes, data: bytes | Oversized) -> None:
        if kind == b"message":
            self._receive(data, self._pending.values())
        elif kind == b"endpoint" and isinstance(data, bytes):
            try:
                self._endpoint = urls.within_origin(stream.url, data)
            except ValueError as error:
                text = f"refused the endpoint that {self._remote.origin} named: {error}"
                self._abandon(Failure(self._remote.redact(text)))
                return
            self._stream_alarm.clear()
            self._repeat_handshake()
            self._pump()

    def _on_stream_end(self, stream: Transfer) -> None:
        if self._endpoint is None:
            self._abandon(replies.failure_of(stream, self._remote, "an event stream with an endpoint event"))
        else:
            self._lose_session()
        if self._handshake.params is not None and may_pass(stream) and self._stream is None:
            self._stream_alarm.set(self._backoff.after(stream), self._open_stream)
        self._pump()

    def _abandon(self, failure: Failure) -> None:
        self._lose_session()
        self._fail_queued(failure)

    def _lose_session(self) -> None:
        super()._lose_session()
        self._endpoint = None
        for call in list(self._pending.values()):
            if call.transfer:
                self._fail_after(_VERDICT_S, call, self._lost)
            elif call.session is not None:
                self._finish(call, self._lost)

    def _post(self, call: Call) -> None:
        assert self._endpoint
        call.transfer = Transfer("POST", self._endpoint, POST_HEADERS, call.raw, None, partial(self._on_posted, call))
        self._client.start(call.transfer)

    def _on_posted(self, call: Call, transfer: Transfer) -> None:
        if call.done:
            self._hang_up(call)
        elif transfer.ok:
            call.transfer = None
            if not call.is_request:
                self._finish(call, None)
            elif call.session != self._session:
                self._finish(call, self._lost)
        else:
            if not (replies.session_is_gone(transfer, call.ids) and self._retry_in_new_session(call)):
                self._on_refusal(call, transfer)
            call.transfer = None
