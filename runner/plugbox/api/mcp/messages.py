"""The little that the route must know of a message, and the rules for its headers. The relay reads the rest."""

import binascii
from collections.abc import Mapping

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType, field

from plugbox.errors import InvalidInput
from plugbox.servers import revisions, wire
from plugbox.servers.wire import Id, Malformed, Message
from plugbox_bridge.metadata import HEADER_MISMATCH, headers_for

VERSION_HEADER = b"mcp-protocol-version"
_MISSING_CAPABILITY = -32021
#: The errors that 2026-07-28 sends with a status of their own.
_STATUSES = dict.fromkeys((HEADER_MISMATCH, _MISSING_CAPABILITY, revisions.UNSUPPORTED_REVISION), 400)
_STATUSES[wire.METHOD_NOT_FOUND] = 404


class _Meta(Struct, gc=False):
    progress_token: Id | None = field(default=None, name="progressToken")
    revision: str | None = field(default=None, name=revisions.META_REVISION)
    capabilities: Raw = field(default=wire.ABSENT, name=revisions.META_CAPABILITIES)


class _Params(Struct, gc=False):
    meta: _Meta | None = field(default=None, name="_meta")


class _Progress(Struct, gc=False, rename="camel"):
    progress_token: Id | None = None


class _Head(Struct, gc=False):
    id: Id | UnsetType | None = UNSET
    method: str | None = None
    params: Raw = wire.ABSENT
    error: Raw = wire.ABSENT


_NO_META = _Meta()
#: For what the relay wrote, which is always sound.
read_head = msgspec.json.Decoder(_Head).decode


class Posted:
    """One message of a client."""

    __slots__ = ("line", "message", "meta", "request")

    def __init__(self, line: bytes) -> None:
        self.line, self.message = line, wire.decode(line)
        params = wire.read(self.message.params, _Params) if b"_meta" in line else None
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
            return [Posted(part) for part in wire.batch(body)], True
        return [Posted(body)], False
    except Malformed as error:
        raise InvalidInput(f"The body was refused: {error}.") from None


def progress_token(params: Raw) -> Id | None:
    return (wire.read(params, _Progress) or _Progress()).progress_token


def stateless_fault(posted: Posted, headers: Mapping[bytes, bytes]) -> Message | None:
    """The error for a 2026-07-28 request whose headers do not mirror its body (Streamable HTTP, Server Validation)."""
    if not (posted.meta.revision and posted.meta.capabilities):
        needed = f"{revisions.META_REVISION} and {revisions.META_CAPABILITIES}"
        return wire.failure(wire.INVALID_PARAMS, f"A request's _meta must hold {needed}.")
    members = wire.members(posted.message.params)
    params = {name: wire.read_small(members.get(name), str) for name in ("name", "uri", "taskId")}
    for line in headers_for(posted.meta.revision, posted.message.method or "", params, {}):
        name, _, value = line.partition(b":")
        if _plain(headers.get(name.lower(), b"")) != _plain(value.strip()):
            return wire.failure(HEADER_MISMATCH, f"The header {name.decode()} is missing, or does not match the body.")
    return None


def stateless_status(answer: bytes) -> int:
    problem = wire.read(read_head(answer).error, wire.Problem)
    return _STATUSES.get(problem.code, 200) if problem else 200


def _plain(value: bytes) -> bytes | None:
    if not (value.startswith(b"=?base64?") and value.endswith(b"?=")):
        return value
    try:
        return binascii.a2b_base64(value[9:-2], strict_mode=True)
    except ValueError:
        return None
