"""Streamable HTTP of revision 2026-07-28, for the requests that name it. Others go the older way."""

from functools import cached_property, partial
from typing import Any

from plugbox_bridge import messages, metadata, replies
from plugbox_bridge.calls import Outcome
from plugbox_bridge.handshake import INITIALIZE
from plugbox_bridge.messages import Envelope
from plugbox_bridge.outbox import Call
from plugbox_bridge.streamable import StreamableLink
from plugbox_bridge.transfer import Transfer

_MAX_PAGES = 100
_MAX_MARKED_TOOLS = 10_000


class StatelessLink(StreamableLink):
    #: What the client's requests name, unless it has opened a session. Its notifications name nothing.
    _stateless_revision: str | None = None

    @cached_property
    def _tools(self) -> dict[str, metadata.Marks]:
        return {}

    def _headers_for(self, call: Call) -> list[bytes]:
        if call.method == INITIALIZE:
            self._stateless_revision = None
        # The search spares the older revisions a decoding of every request's arguments.
        elif call.method and b"protocolVersion" in call.raw:
            params = messages.members(call.params)
            if revision := metadata.revision_of(params):
                call.revision = revision
                if self._handshake.params is None:
                    self._stateless_revision = revision
                return metadata.headers_for(revision, call.method, params, self._tools)
        if self._stateless_revision and call.method and not call.is_request:
            return metadata.headers_for(self._stateless_revision, call.method, {}, {})
        return self._session_headers()

    def _take_cancellation(self, call: Call | None) -> bool:
        if call and call.revision:
            self._hang_up(call)
            self._finish(call, None)
            return True
        return super()._take_cancellation(call) or self._stateless_revision is not None

    def _amend(self, call: Call, answer: Envelope, raw: bytes) -> bytes:
        if not call.revision or call.method != "tools/list":
            return super()._amend(call, answer, raw)
        result = messages.members(answer.result)
        if isinstance(tools := result.get("tools"), list):
            valid = [tool for tool in tools if self._learn(messages.as_object(tool))]
            if len(valid) < len(tools):
                return messages.encode(id=answer.id, result=result | {"tools": valid})
        return raw

    def _learn(self, tool: dict[str, Any]) -> bool:
        """Note which arguments of a tool go into headers. False if the tool is invalid, and must not be listed."""
        name = str(tool.get("name"))
        self._tools.pop(name, None)
        try:
            marks = metadata.marks_of(tool.get("inputSchema"))
        except ValueError as error:
            self._warn(f"the tool {name[:200]!r} is left out: {error}")
            return False
        if marks and len(self._tools) < _MAX_MARKED_TOOLS:
            self._tools[name] = marks
        return True

    def _on_refusal(self, call: Call, transfer: Transfer) -> None:
        mismatch = transfer.status == 400 and replies.rpc_error(transfer)[1].get("code") == metadata.HEADER_MISMATCH
        if mismatch and call.revision and call.method == "tools/call" and not call.retried:
            call.retried = True
            self._list_tools(call, {}, _MAX_PAGES)
        else:
            super()._on_refusal(call, transfer)

    def _list_tools(self, refused: Call, page: dict[str, object], pages_left: int) -> None:
        """The tool's schema is unknown or has changed. Learn it, and then send the refused call once more."""
        meta = messages.members(refused.params)["_meta"]
        params = {**page, "_meta": {key: value for key, value in meta.items() if key != "progressToken"}}
        self._dispatch(self._own_call("tools/list", params, partial(self._on_tools, refused, pages_left - 1)))

    def _on_tools(self, refused: Call, pages_left: int, outcome: Outcome) -> None:
        if refused.done or self._closed:
            return
        cursor = messages.members(outcome.result).get("nextCursor") if isinstance(outcome, Envelope) else None
        if cursor is not None and pages_left:
            self._list_tools(refused, {"cursor": cursor}, pages_left)
        else:
            self._post(refused)
