"""JSON-RPC messages. Only the envelope is decoded; what is forwarded is the original bytes."""

import re
from typing import Any

import msgspec
from msgspec import Raw

Id = str | int | float

PARSE_ERROR, INVALID_REQUEST, BRIDGE_ERROR = -32700, -32600, -32000
_ABSENT = Raw()
_LONE_SURROGATE = rb"(?i)\\ud(?:[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f]..)"
_MAX_REPAIRS = 100_000


class Envelope(msgspec.Struct, gc=False):
    """A request has an id and a method, a notification only a method, and a response no method."""

    id: Id | None = None
    method: str | None = None
    params: Raw = _ABSENT
    result: Raw = _ABSENT
    error: Raw = _ABSENT


class Failure(msgspec.Struct, frozen=True):
    """Why the bridge answers a request itself."""

    text: str
    status: int | None = None
    code: int = BRIDGE_ERROR
    data: dict[str, Any] = {}

    def reply(self, request_id: Id | None) -> bytes:
        import json  # unlike msgspec, it can write any string

        data = {**self.data, "source": "plugbox-bridge"} | ({"status": self.status} if self.status else {})
        error = {"code": self.code, "message": self.text, "data": data}
        return json.dumps({"jsonrpc": "2.0", "id": request_id, "error": error}).encode()


_decoder: msgspec.json.Decoder[Envelope | list[Envelope]] = msgspec.json.Decoder(Envelope | list[Envelope])


def read(raw: bytes) -> tuple[bytes, list[Envelope]]:
    """A message on one line, and its envelopes: several for a batch. Raises ValueError if it is no JSON-RPC."""
    if not raw.isascii():
        raw.decode()  # msgspec does not check the strings that it skips
        raw = raw.removeprefix(b"\xef\xbb\xbf")
    try:
        try:
            found = _decoder.decode(raw)
        except msgspec.DecodeError:
            found = _decoder.decode(whole_characters(raw))
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    envelopes = found if isinstance(found, list) else [found]
    if not envelopes:
        raise ValueError("the batch is empty")
    for envelope in envelopes:
        if envelope.method is None and not envelope.result and not envelope.error:
            raise ValueError("it has no method, result or error")
    if b"\n" in raw or b"\r" in raw:  # in valid JSON these stand only between tokens
        raw = raw.replace(b"\n", b"").replace(b"\r", b"")
    return raw, envelopes


def whole_characters(raw: bytes) -> bytes:
    """JSON allows half a surrogate pair, and JavaScript writes one when it cuts an emoji. msgspec refuses it."""
    if b"\0" in raw:  # no JSON has one, and it stands for a backslash here
        return raw
    masked = raw.replace(b"\\\\", b"\0\0")
    return re.sub(_LONE_SURROGATE, rb"\\ufffd", masked, count=_MAX_REPAIRS).replace(b"\0\0", b"\\\\")


def members(raw: Raw | bytes) -> dict[str, Any]:
    """A part of an envelope, decoded. Anything but an object counts as an empty one."""
    try:
        return as_object(msgspec.json.decode(raw))
    except (msgspec.DecodeError, ValueError, RecursionError):
        return {}


def as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def encode(**fields: object) -> bytes:
    return msgspec.json.encode({"jsonrpc": "2.0", **fields})
