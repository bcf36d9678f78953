"""Streamable HTTP with sessions: revisions 2025-03-26 to 2025-11-25."""

import re
from collections.abc import Callable
from functools import partial

from plugbox_bridge import messages, replies
from plugbox_bridge.backoff import Backoff, may_pass
from plugbox_bridge.calls import Outcome
from plugbox_bridge.handshake import INITIALIZE, INITIALIZED
from plugbox_bridge.lines import Oversized
from plugbox_bridge.link import GET_HEADERS, POST_HEADERS, Link
from plugbox_bridge.messages import Envelope, Failure
from plugbox_bridge.outbox import Call
from plugbox_bridge.transfer import Transfer

_DELETE_S = 1.0
#: How often a call's stream is resumed in vain, unless the server has asked to be polled.
_MAX_VAIN_RESUMPTIONS = 3
_HEADER_VALUE = re.compile(rb"[ -~]{1,8192}")


class StreamableLink(Link):
    _session_id: bytes | None = None
    _revision: bytes | None = None

    def _session_headers(self) -> list[bytes]:
        headers = [b"Mcp-Session-Id: " + self._session_id] if self._session_id else []
        return [*headers, b"MCP-Protocol-Version: " + self._revision] if self._revision else headers

    def _headers_for(self, call: Call) -> list[bytes]:
        return self._session_headers()

    def _post(self, call: Call) -> None:
        if call.method == INITIALIZE:
            self._session_id = self._revision = None
            self._session = call.session = self._session + 1
            self._drop_stream()
        on_event = partial(self._on_event, call) if call.is_request else None
        headers = POST_HEADERS + self._headers_for(call)
        call.transfer = Transfer("POST", self._url, headers, call.raw, on_event, partial(self._on_end, call, None))
        self._client.start(call.transfer)

    def _get(self, call: Call | None, backoff: Backoff, on_end: Callable[[Transfer], None]) -> Transfer:
        headers = GET_HEADERS + self._session_headers()
        if backoff.last_id:
            headers.append(b"Last-Event-ID: " + backoff.last_id)
        transfer = Transfer("GET", self._url, headers, b"", partial(self._on_event, call), on_end)
        self._client.start(transfer)
        return transfer

    def _note_session(self, call: Call, transfer: Transfer) -> None:
        if call.method == INITIALIZE and transfer.verb == "POST" and transfer.ok and not call.done:
            self._session_id = _fit_for_header(transfer.header(b"mcp-session-id"))

    def _on_event(self, call: Call | None, transfer: Transfer, kind: bytes, data: bytes | Oversized) -> None:
        if call:
            self._note_session(call, transfer)
        if kind == b"message":
            self._receive(data, [call] if call else [])

    def _on_end(self, call: Call, backoff: Backoff | None, transfer: Transfer) -> None:
        call.transfer = None
        if call.done:
            self._clear_alarm(call)
            return
        self._note_session(call, transfer)
        if transfer.events:
            self._resume(call, backoff or Backoff(), transfer)
        elif backoff:
            cause = replies.failure_of(transfer, self._remote, "an event stream")
            self._finish(call, Failure(f"the call's stream was cut, and not resumed: {cause.text}", cause.status))
        elif not transfer.ok:
            in_session = call.revision is None and any(h.startswith(b"Mcp-Session-Id") for h in transfer.headers)
            if not (in_session and replies.session_is_gone(transfer, call.ids) and self._retry_in_new_session(call)):
                self._on_refusal(call, transfer)
        elif call.is_request:
            self._read_reply(call, transfer)
        else:
            self._finish(call, None)

    def _read_reply(self, call: Call, transfer: Transfer) -> None:
        reply, transfer.reply = transfer.reply, b""
        expected = "the answer to this request"
        if isinstance(reply, bytes) and not transfer.error:
            try:
                raw, envelopes = messages.read(reply)
            except ValueError as error:
                expected = f"JSON-RPC ({error})" if transfer.media_type == "application/json" else "JSON-RPC"
            else:
                self._forward(raw, envelopes, [])
        if not call.done:
            transfer.reply = reply
            self._finish(call, replies.failure_of(transfer, self._remote, expected))

    def _resume(self, call: Call, backoff: Backoff, transfer: Transfer) -> None:
        """A call's stream has ended without the answer. The request itself is never sent again."""

        def reopen() -> None:
            self._clear_alarm(call)
            if call.session == self._session:
                call.transfer = self._get(call, backoff, partial(self._on_end, call, backoff))
            else:
                self._finish(call, Failure(f"{self._remote.origin} lost the session during the call"))

        delay = backoff.after(transfer)
        hopeful = backoff.asked_s is not None or backoff.failures < _MAX_VAIN_RESUMPTIONS
        if backoff.last_id and hopeful and call.revision is None and not call.doubt:
            self._set_alarm(call, delay, reopen)
        else:
            failure = replies.failure_of(transfer, self._remote, "the answer to this request")
            self._finish(call, Failure(call.doubt.text, transfer.status) if call.doubt else failure)

    def _amend(self, call: Call, answer: Envelope, raw: bytes) -> bytes:
        if call.method == INITIALIZE:
            revision = messages.members(answer.result).get("protocolVersion")
            self._revision = _fit_for_header(revision.encode()) if isinstance(revision, str) else None
        return raw

    def _finished(self, call: Call, outcome: Outcome) -> None:
        if call.method == INITIALIZED and outcome is None and self._stream is None and not self._closed:
            self._listen(Backoff(), has_worked=False)
        super()._finished(call, outcome)

    def _listen(self, backoff: Backoff, has_worked: bool) -> None:
        self._stream_alarm.clear()
        self._stream = self._get(None, backoff, partial(self._on_listening_end, backoff, has_worked))

    def _on_listening_end(self, backoff: Backoff, has_worked: bool, stream: Transfer) -> None:
        self._stream = None
        has_worked = has_worked or stream.events is not None
        # A server that has no such stream may say 404 too, so only one that had it is taken at its word.
        if has_worked and self._session_id and replies.session_is_gone(stream, []):
            self._lose_session()
            self._repeat_handshake()
        elif may_pass(stream) and stream.status != 501:
            self._stream_alarm.set(backoff.after(stream), partial(self._listen, backoff, has_worked))
        elif backoff.last_id:  # the server may no longer know that event
            self._listen(Backoff(), has_worked)

    def _leave(self, then: Callable[[], None]) -> None:
        if not self._session_id or self._needs_handshake:
            then()
            return
        self._client.start(Transfer("DELETE", self._url, self._session_headers(), b"", None, lambda _: then()))
        self._stream_alarm.set(_DELETE_S, then)


def _fit_for_header(value: bytes | None) -> bytes | None:
    return value if value and _HEADER_VALUE.fullmatch(value) else None
