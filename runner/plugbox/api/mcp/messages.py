"""Reads what the MCP route must know of a posted message, and checks its headers. The relay reads the rest."""

import binascii
from collections.abc import Mapping
from contextlib import suppress

from msgspec import UNSET, Raw, Struct, field

from plugbox.errors import InvalidInput
from plugbox.relay import revisions
from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import Id, Malformed, Message
from plugbox_bridge.metadata import HEADER_MISMATCH, Marks, headers_for, marks_of

VERSION_HEADER = b"mcp-protocol-version"
_MISSING_CAPABILITY = -32021
#: The errors that 2026-07-28 sends with a status of their own.
_STATUSES = dict.fromkeys((HEADER_MISMATCH, _MISSING_CAPABILITY, revisions.UNSUPPORTED_REVISION), 400)
_STATUSES[jsonrpc.METHOD_NOT_FOUND] = 404


class _Meta(Struct, gc=False):
    """The members of a request's `_meta` that the route reads."""

    progress_token: Id | None = field(default=None, name="progressToken")
    revision: str | None = field(default=None, name=revisions.META_REVISION)
    capabilities: Raw = field(default=jsonrpc.ABSENT, name=revisions.META_CAPABILITIES)


class _MetaHolder(Struct, gc=False):
    """A request's parameters, of which only `_meta` is read."""

    meta: _Meta | None = field(default=None, name="_meta")


class _Named(Struct, gc=False):
    """Left raw, so that one of a wrong type does not hide the others from the check."""

    name: Raw = jsonrpc.ABSENT
    uri: Raw = jsonrpc.ABSENT
    task_id: Raw = field(default=jsonrpc.ABSENT, name="taskId")
    arguments: Raw = jsonrpc.ABSENT


class _Progress(Struct, gc=False, rename="camel"):
    """The parameters of a progress notification."""

    progress_token: Id | None = None


_NO_META = _Meta()


class Posted:
    """One message of a client."""

    __slots__ = ("line", "message", "meta", "request")

    def __init__(self, line: bytes) -> None:
        self.line, self.message = line, jsonrpc.decode(line)
        params = jsonrpc.read(self.message.params, _MetaHolder) if b"_meta" in line else None
        self.meta = (params and params.meta) or _NO_META
        #: Its id, if it wants an answer.
        self.request: Id | None = None
        if self.message.method is not None and self.message.id is not UNSET:
            if self.message.id is None:
                raise Malformed("not a JSON-RPC message: a request's id must not be null")
            self.request = self.message.id


def read_posted(body: bytes) -> tuple[list[Posted], bool]:
    """The messages in a POST, and whether they came as a 2025-03-26 batch."""
    body = body.removeprefix(b"\xef\xbb\xbf")
    try:
        if body[:64].lstrip().startswith(b"["):
            return [Posted(part) for part in jsonrpc.batch(body)], True
        return [Posted(body)], False
    except Malformed as error:
        raise InvalidInput(f"The body was refused: {error}.") from None


def progress_token(params: Raw) -> Id | None:
    return (jsonrpc.read(params, _Progress) or _Progress()).progress_token


def stateless_fault(posted: Posted, headers: Mapping[bytes, bytes], tool: Raw | None) -> Message | None:
    """The error for a 2026-07-28 request whose headers do not mirror its body (Streamable HTTP, Server Validation).

    `tool` is the definition of the tool that it calls, whose schema may mark arguments for headers too.
    """
    if not (posted.meta.revision and posted.meta.capabilities):
        needed = f"{revisions.META_REVISION} and {revisions.META_CAPABILITIES}"
        return jsonrpc.failure(jsonrpc.INVALID_PARAMS, f"A request's _meta must hold {needed}.")
    named = jsonrpc.read(posted.message.params, _Named) or _Named()
    marks = _marks(tool)
    texts = {"name": named.name, "uri": named.uri, "taskId": named.task_id}
    params: dict[str, object] = {key: jsonrpc.read(value, str) for key, value in texts.items()}
    params["arguments"] = jsonrpc.read(named.arguments, object) if marks else None
    expected = {f"mcp-param-{mark}".lower().encode(): None for mark in marks}
    lines = headers_for(posted.meta.revision, posted.message.method or "", params, {str(params["name"]): marks})
    mirrored = {name.lower(): _plain(value.strip()) for name, _, value in (line.partition(b":") for line in lines)}
    for name, value in (expected | mirrored).items():
        if (name in headers) != (name in mirrored) or (name in headers and _plain(headers[name]) != value):
            return jsonrpc.failure(
                HEADER_MISMATCH, f"The header {name.decode()} is missing, or does not match the body."
            )
    return None


def called_tool(posted: Posted) -> str | None:
    named = jsonrpc.read(posted.message.params, _Named) if posted.message.method == "tools/call" else None
    return jsonrpc.read(named.name, str) if named else None


def _marks(tool: Raw | None) -> Marks:
    if tool and b"x-mcp-header" in bytes(tool):
        with suppress(ValueError):  # No client sends headers for a tool whose marks are invalid.
            return marks_of((jsonrpc.read_small(tool, dict[str, object]) or {}).get("inputSchema"))
    return {}


def stateless_status(answer: bytes) -> int:
    problem = jsonrpc.read(jsonrpc.decode(answer).error, jsonrpc.Problem)
    return _STATUSES.get(problem.code, 200) if problem else 200


def _plain(value: bytes) -> bytes | None:
    if not (value.startswith(b"=?base64?") and value.endswith(b"?=")):
        return value
    try:
        return binascii.a2b_base64(value[9:-2], strict_mode=True)
    except ValueError:
        return None
