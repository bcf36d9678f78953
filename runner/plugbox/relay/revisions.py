"""What differs between the revisions of MCP, as pure rules."""

import os
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

from msgspec import Raw, Struct

from plugbox.sandbox.layout import WORKSPACE
from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import Message

#: The revisions that open with `initialize`, oldest first. As dates, revisions sort as text.
HANDSHAKE_REVISIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_REVISION = "2026-07-28"
UNSUPPORTED_REVISION = -32022

RESERVED = "io.modelcontextprotocol/"
META_REVISION = RESERVED + "protocolVersion"
META_CAPABILITIES = RESERVED + "clientCapabilities"
META_CLIENT = RESERVED + "clientInfo"
META_SERVER = RESERVED + "serverInfo"
META_LEVEL = RESERVED + "logLevel"
META_SUBSCRIPTION = RESERVED + "subscriptionId"
ENVELOPE = (META_REVISION, META_CAPABILITIES, META_CLIENT, META_LEVEL)

IDENTITY = {"name": "plugbox", "version": "1"}
LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
#: Each list's notification, and its name in the filter of `subscriptions/listen`.
LIST_CHANGES = {
    f"notifications/{kind}/list_changed": f"{kind}ListChanged" for kind in ("tools", "prompts", "resources")
}
#: The requests that 2026-07-28 lets a server interrupt with a question.
INTERRUPTIBLE = frozenset({"tools/call", "prompts/get", "resources/read"})

#: What clients get in place of a 2026-07-28 server's empty cursor.
EMPTY_CURSOR, EMPTY_TEXT = Raw(b'"plugbox:empty"'), Raw(b'""')

_CACHEABLE = frozenset(
    {"server/discover", "tools/list", "prompts/list", "resources/list", "resources/templates/list", "resources/read"}
)
_FEATURES = {"sampling": ("context", "tools"), "elicitation": ("form", "url")}
_CONTENT_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}
_RESOURCE_NOT_FOUND = -32002


def roots(folders: Iterable[str]) -> dict[str, Any]:
    """The answer to `roots/list`: the workspace, and these folders."""
    paths = map(PurePosixPath, dict.fromkeys([WORKSPACE, *folders]))
    return {"roots": [{"uri": path.as_uri(), "name": path.name} for path in paths]}


def announced_lists(capabilities: dict[str, dict[str, Any]]) -> dict[str, str]:
    """The part of `LIST_CHANGES` that a server with these capabilities sends."""
    return {it: name for it, name in LIST_CHANGES.items() if capabilities.get(it.split("/")[1], {}).get("listChanged")}


def end_of_listen(request: jsonrpc.Id) -> Message:
    """The answer that closes a `subscriptions/listen` in good order."""
    return jsonrpc.success({"_meta": {META_SUBSCRIPTION: request}})


def features(capabilities: dict[str, Any]) -> frozenset[str]:
    """What a client offers that a server must learn in its handshake, such as `elicitation.url`."""
    found = set()
    for name, parts in _FEATURES.items():
        if isinstance(offer := capabilities.get(name), dict):
            # An empty `elicitation` means forms (2025-11-25, Elicitation, Capabilities).
            found |= {name, *(f"{name}.{part}" for part in parts if part in (offer or {"form"}))}
    return frozenset(found)


def merged(declared: dict[str, Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Capabilities that cover both. The relay answers for roots itself."""
    both: dict[str, Any] = declared | offered | {"roots": {}}
    wanted = features(declared) | features(offered)
    for name, parts in _FEATURES.items():
        if name in wanted:
            both[name] = {part: {} for part in parts if f"{name}.{part}" in wanted}
    return both


class _Mode(Struct):
    """The mode of an elicitation."""

    mode: str = "form"


def feature_for(method: str, params: Raw) -> str | None:
    """What a client must have offered to be sent this request."""
    if method == "elicitation/create":
        return f"elicitation.{(jsonrpc.read(params, _Mode) or _Mode()).mode}"
    return "sampling" if method == "sampling/createMessage" else None


def agreed(asked: object, server: str) -> str:
    """The revision of a client's handshake: its own, unless the server's is older."""
    newest = server if server in HANDSHAKE_REVISIONS else HANDSHAKE_REVISIONS[-1]
    return min(asked, newest) if isinstance(asked, str) and asked in HANDSHAKE_REVISIONS else newest


def with_sound_cursor(page: Message, *, stateless_server: bool) -> Message:
    """A page whose `nextCursor` every client reads alike. Only 2026-07-28 takes an empty one for a cursor."""
    result = jsonrpc.members(page.result)
    if (cursor := result.get("nextCursor")) not in (jsonrpc.NULL, EMPTY_TEXT):
        return page
    del result["nextCursor"]
    return jsonrpc.success(result | ({"nextCursor": EMPTY_CURSOR} if stateless_server and cursor == EMPTY_TEXT else {}))


def with_elicitation_id(method: str, params: Raw) -> Raw:
    """A 2026-07-28 question with the id that 2025-11-25 requires of a URL elicitation."""
    if feature_for(method, params) != "elicitation.url":
        return params
    return jsonrpc.raw({"elicitationId": os.urandom(16).hex()} | (jsonrpc.read(params, jsonrpc.Members) or {}))


def for_stateless_client(method: str, answer: Message, server_info: Raw) -> Message:
    """An answer with what 2026-07-28 requires of it."""
    if answer.error:
        if jsonrpc.problem(answer).code == _RESOURCE_NOT_FOUND:
            answer.error = jsonrpc.raw(jsonrpc.members(answer.error) | {"code": jsonrpc.INVALID_PARAMS})
        return answer
    result = jsonrpc.members(answer.result)
    hints = {"ttlMs": 0, "cacheScope": "private"} if method in _CACHEABLE else {}
    meta = {META_SERVER: server_info} | jsonrpc.members(result.get("_meta"))
    return jsonrpc.success({"resultType": "complete"} | hints | result | {"_meta": meta})


class _Schema(Struct):
    """A JSON Schema's type."""

    type: Raw = jsonrpc.ABSENT


def for_handshake_client(method: str, answer: Message) -> Message:
    """A 2026-07-28 result without structured output that is no object, which earlier clients reject."""
    if method not in ("tools/call", "tools/list") or answer.error:
        return answer
    result = jsonrpc.members(answer.result)
    if (output := result.get("structuredContent")) and memoryview(output)[0] != ord("{"):
        del result["structuredContent"]
        if result.get("content", jsonrpc.raw([])) == jsonrpc.raw([]):
            result["content"] = jsonrpc.raw([{"type": "text", "text": str(output, errors="replace")}])
    if tools := [jsonrpc.members(tool) for tool in jsonrpc.items(result.get("tools")) or ()]:
        for tool in tools:
            if (jsonrpc.read(tool.get("outputSchema"), _Schema) or _Schema()).type != jsonrpc.raw("object"):
                tool.pop("outputSchema", None)
        result["tools"] = jsonrpc.raw(tools)
    return jsonrpc.success(result)


class _Block(Struct):
    """A content block, as far as revisions differ in it."""

    type: str
    uri: str = ""


def for_older_client(method: str, answer: Message, revision: str) -> Message:
    """A result in which each kind of content that the revision lacks has become text."""
    if method not in ("tools/call", "prompts/get") or answer.error:
        return answer

    def known(content: Raw) -> Raw:
        block = jsonrpc.read(content, _Block)
        if block is None or _CONTENT_SINCE.get(block.type, "") <= revision:
            return content
        return jsonrpc.raw({"type": "text", "text": block.uri or f"[{block.type}, which MCP {revision} cannot carry]"})

    result = jsonrpc.members(answer.result)
    if blocks := jsonrpc.items(result.get("content")):
        result["content"] = jsonrpc.raw([known(block) for block in blocks])
    if messages := [jsonrpc.members(message) for message in jsonrpc.items(result.get("messages")) or ()]:
        result["messages"] = jsonrpc.raw(
            [it | {"content": known(it.get("content", jsonrpc.raw(None)))} for it in messages]
        )
    return jsonrpc.success(result)
