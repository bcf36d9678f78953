"""The Streamable HTTP transport, of revisions 2025-03-26 to 2026-07-28."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from plugbox_bridge import jsonrpc, metadata, urls
from plugbox_bridge.handshake import INITIALIZE, INITIALIZED
from plugbox_bridge.http import replies
from plugbox_bridge.http.backoff import Backoff, is_transient
from plugbox_bridge.http.replies import Failure
from plugbox_bridge.http.transfer import GET_HEADERS, POST_HEADERS, Transfer
from plugbox_bridge.jsonrpc import Malformed, Message
from plugbox_bridge.lines import Oversized
from plugbox_bridge.link import Link
from plugbox_bridge.loop import Alarm
from plugbox_bridge.outbox import Call, Outcome

_DELETE_S = 1.0
#: How often a call's stream is resumed in vain, unless the server has asked to be polled.
_MAX_VAIN_RESUMPTIONS = 3
_MAX_PAGES, _MAX_MARKED_TOOLS = 100, 10_000
_HEADER_VALUE = re.compile(rb"[ -~]{1,8192}")


class StreamableHttp:
    """A `Transport` that posts each message to one URL. A request that names revision 2026-07-28 has no session."""

    def __init__(self, link: Link) -> None:
        self._link, self._remote, self._url = link, link.remote, urls.parse(link.remote.url)[1]
        self._session_id: bytes | None = None
        self._revision: bytes | None = None
        #: The revision that the client's requests name, unless it has opened a session. Its notifications name none.
        self._stateless_revision: str | None = None
        self._tools: dict[str, metadata.Marks] = {}
        #: The stream for messages that belong to no POST, and the timer that opens it again.
        self._stream: Transfer | None = None
        self._alarm = Alarm(link.loop)

    def connect(self) -> bool:
        return True

    def post(self, call: Call) -> None:
        if call.method == INITIALIZE:
            self._session_id = self._revision = self._stateless_revision = None
            self._link.session = call.session = self._link.session + 1
            self.disconnect()
        on_event = partial(self._on_event, call) if call.is_request else None
        headers = POST_HEADERS + self._headers_for(call)
        call.transfer = Transfer("POST", self._url, headers, call.raw, on_event, partial(self._on_end, call, None))
        self._link.client.start(call.transfer)

    def on_answer(self, call: Call, answer: Message, raw: bytes) -> bytes:
        if call.method == INITIALIZE:
            revision = jsonrpc.object_of(answer.result).get("protocolVersion")
            self._revision = _fit_for_header(revision.encode()) if isinstance(revision, str) else None
        elif call.revision and call.method == "tools/list":
            result = jsonrpc.object_of(answer.result)
            if isinstance(tools := result.get("tools"), list):
                valid = [tool for tool in tools if self._learn(jsonrpc.as_object(tool))]
                if len(valid) < len(tools):
                    return jsonrpc.encode(Message(id=answer.id, result=jsonrpc.raw(result | {"tools": valid})))
        return raw

    def cancel(self, call: Call | None) -> bool:
        if call and call.revision:
            self._link.hang_up(call)
            self._link.finish(call, None)
            return True
        return self._stateless_revision is not None

    def disconnect(self) -> None:
        self._alarm.clear()
        if self._stream:
            self._link.client.cancel(self._stream)
            self._stream = None

    def close(self, then: Callable[[], None]) -> None:
        if not self._session_id or self._link.needs_handshake:
            then()
            return
        self._link.client.start(Transfer("DELETE", self._url, self._session_headers(), b"", None, lambda _: then()))
        self._alarm.set(_DELETE_S, then)

    def _session_headers(self) -> list[bytes]:
        headers = [b"Mcp-Session-Id: " + self._session_id] if self._session_id else []
        return [*headers, b"MCP-Protocol-Version: " + self._revision] if self._revision else headers

    def _headers_for(self, call: Call) -> list[bytes]:
        # The search spares the older revisions a decoding of every request's arguments.
        if call.method and call.method != INITIALIZE and b"protocolVersion" in call.raw:
            params = jsonrpc.object_of(call.params)
            if revision := metadata.revision_of(params):
                call.revision = revision
                if self._link.handshake.params is None:
                    self._stateless_revision = revision
                return metadata.headers_for(revision, call.method, params, self._tools)
        if self._stateless_revision and call.method and not call.is_request:
            return metadata.headers_for(self._stateless_revision, call.method, {}, {})
        return self._session_headers()

    def _get(self, call: Call | None, backoff: Backoff, on_end: Callable[[Transfer], None]) -> Transfer:
        headers = GET_HEADERS + self._session_headers()
        if backoff.last_id:
            headers.append(b"Last-Event-ID: " + backoff.last_id)
        transfer = Transfer("GET", self._url, headers, b"", partial(self._on_event, call), on_end)
        self._link.client.start(transfer)
        return transfer

    def _note_session(self, call: Call, transfer: Transfer) -> None:
        if call.method == INITIALIZE and transfer.verb == "POST" and transfer.ok and not call.done:
            self._session_id = _fit_for_header(transfer.header(b"mcp-session-id"))

    def _on_event(self, call: Call | None, transfer: Transfer, kind: bytes, data: bytes | Oversized) -> None:
        if call:
            self._note_session(call, transfer)
        if kind == b"message":
            self._link.receive(data, [call] if call else [])

    def _on_end(self, call: Call, backoff: Backoff | None, transfer: Transfer) -> None:
        link, call.transfer = self._link, None
        if call.done:
            link.clear_alarm(call)
            return
        self._note_session(call, transfer)
        if transfer.events:
            self._resume(call, backoff or Backoff(), transfer)
        elif backoff:
            cause = replies.failure_of(transfer, self._link.client, "an event stream")
            link.finish(call, Failure(f"the call's stream was cut, and not resumed: {cause.text}", cause.status))
        elif not transfer.ok:
            self._on_http_error(call, transfer)
        elif call.is_request:
            self._read_reply(call, transfer)
        else:
            if call.method == INITIALIZED and self._stream is None:
                self._listen(Backoff(), has_worked=False)
            link.finish(call, None)

    def _on_http_error(self, call: Call, transfer: Transfer) -> None:
        in_session = any(header.startswith(b"Mcp-Session-Id") for header in transfer.headers)
        if in_session and replies.session_is_gone(transfer, call.ids) and self._link.retry_in_new_session(call):
            return
        mismatch = transfer.status == 400 and replies.rpc_error(transfer)[1].get("code") == metadata.HEADER_MISMATCH
        if mismatch and call.revision and call.method == "tools/call" and not call.retried:
            call.retried = True
            self._list_tools(call, {}, _MAX_PAGES)
        else:
            self._link.on_http_error(call, transfer)

    def _read_reply(self, call: Call, transfer: Transfer) -> None:
        reply, transfer.reply = transfer.reply, b""
        expected = "the answer to this request"
        if isinstance(reply, bytes) and not transfer.error:
            try:
                raw, messages = jsonrpc.decode_all(reply)
            except Malformed as error:
                expected = f"JSON-RPC ({error})" if transfer.media_type == "application/json" else "JSON-RPC"
            else:
                self._link.forward(raw, messages, [])
        if not call.done:
            transfer.reply = reply
            self._link.finish(call, replies.failure_of(transfer, self._link.client, expected))

    def _resume(self, call: Call, backoff: Backoff, transfer: Transfer) -> None:
        """A call's stream has ended without the answer. The request itself is never sent again."""
        link = self._link

        def reopen() -> None:
            link.clear_alarm(call)
            if call.session == link.session:
                call.transfer = self._get(call, backoff, partial(self._on_end, call, backoff))
            else:
                link.finish(call, Failure(f"{self._remote.origin} lost the session during the call"))

        delay = backoff.after(transfer)
        hopeful = backoff.asked_s is not None or backoff.failures < _MAX_VAIN_RESUMPTIONS
        if backoff.last_id and hopeful and call.revision is None and not call.doubt:
            link.set_alarm(call, delay, reopen)
        else:
            failure = replies.failure_of(transfer, self._link.client, "the answer to this request")
            link.finish(call, Failure(call.doubt.text, transfer.status) if call.doubt else failure)

    def _listen(self, backoff: Backoff, has_worked: bool) -> None:
        self._alarm.clear()
        self._stream = self._get(None, backoff, partial(self._on_listening_end, backoff, has_worked))

    def _on_listening_end(self, backoff: Backoff, has_worked: bool, stream: Transfer) -> None:
        self._stream = None
        has_worked = has_worked or stream.events is not None
        # A server that has no such stream may say 404 too, so only one that had it is taken at its word.
        if has_worked and self._session_id and replies.session_is_gone(stream, []):
            self._link.lose_session()
            self._link.repeat_handshake()
        elif is_transient(stream) and stream.status != 501:
            self._alarm.set(backoff.after(stream), partial(self._listen, backoff, has_worked))
        elif backoff.last_id:  # the server may no longer know that event
            self._listen(Backoff(), has_worked)

    def _learn(self, tool: dict[str, Any]) -> bool:
        """Note which arguments of a tool go into headers. False if the tool is invalid, and must not be listed."""
        name = str(tool.get("name"))
        self._tools.pop(name, None)
        try:
            marks = metadata.marks_of(tool.get("inputSchema"))
        except ValueError as error:
            self._link.warn(f"the tool {name[:200]!r} is left out: {error}")
            return False
        if marks and len(self._tools) < _MAX_MARKED_TOOLS:
            self._tools[name] = marks
        return True

    def _list_tools(self, refused: Call, page: dict[str, object], pages_left: int) -> None:
        """The tool's schema is unknown or has changed. Learn it, and then send the refused call once more."""
        meta = jsonrpc.object_of(refused.params)["_meta"]
        params = {**page, "_meta": {key: value for key, value in meta.items() if key != "progressToken"}}
        self._link.ask("tools/list", params, partial(self._on_tools, refused, pages_left - 1))

    def _on_tools(self, refused: Call, pages_left: int, outcome: Outcome) -> None:
        if refused.done or self._link.closed:
            return
        cursor = jsonrpc.object_of(outcome.result).get("nextCursor") if isinstance(outcome, Message) else None
        if cursor is not None and pages_left:
            self._list_tools(refused, {"cursor": cursor}, pages_left)
        else:
            self.post(refused)


def _fit_for_header(value: bytes | None) -> bytes | None:
    return value if value and _HEADER_VALUE.fullmatch(value) else None
