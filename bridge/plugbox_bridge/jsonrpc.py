"""JSON-RPC messages, decoded no deeper than routing needs."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from plugbox_bridge.lines import Oversized

T = TypeVar("T")
Id = int | float | str
Members = dict[str, Raw]

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
#: The code by which the MCP SDKs report a lost connection.
UNAVAILABLE = -32000

ABSENT = Raw()
#: What may be decoded into many Python objects without holding up the event loop.
SMALL_BYTES = 1 << 20
MAX_MEMBERS = 1024

NULL = Raw(b"null")
_UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)
_LONE_SURROGATE = rb"(?i)\\ud(?:[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f]..)"
_MAX_REPAIRS = 100_000

encode = msgspec.json.Encoder().encode


class Message(Struct, omit_defaults=True, gc=False):
    """A message's envelope. A request has an id and a method, a notification only a method, a response no method.

    The relay forwards only these members, so a peer cannot read a message otherwise than the relay did.
    """

    #: A peer may leave it out. A default from a factory is written all the same.
    jsonrpc: str = msgspec.field(default_factory=lambda: "2.0")
    id: Id | UnsetType | None = UNSET
    method: str | None = None
    params: Raw = ABSENT
    result: Raw = ABSENT
    error: Raw = ABSENT


class Problem(Struct):
    """A JSON-RPC error object."""

    code: int = INTERNAL_ERROR
    message: str = "it gave no reason"
    data: Raw = ABSENT


class Malformed(Exception):
    """A message or part of one that cannot be read."""

    def __init__(self, reason: str, code: int = INVALID_PARAMS) -> None:
        super().__init__(reason)
        self.code = code


_message = msgspec.json.Decoder(Message).decode
_message_or_batch: Callable[[bytes], Message | list[Message]] = msgspec.json.Decoder(Message | list[Message]).decode
_members = msgspec.json.Decoder(Members).decode


def decode(line: bytes) -> Message:
    # A reader with universal newlines would take what stands between two CRs for a message of its own.
    try:
        message = _leniently(_message, line.replace(b"\r", b" ").replace(b"\n", b" "))
    except _UNREADABLE as error:
        code = INVALID_REQUEST if isinstance(error, msgspec.ValidationError) else PARSE_ERROR
        raise Malformed(f"not a JSON-RPC message: {error}", code) from None
    if message.error and message.error == NULL:
        message.error = ABSENT
    if message.params and message.params == NULL:
        message.params = ABSENT
    if message.method is None and not (message.result or message.error):
        raise Malformed("not a JSON-RPC message: it has no method, result or error", INVALID_REQUEST)
    return message


def decode_all(data: bytes) -> tuple[bytes, list[Message]]:
    """For a message or batch that is forwarded as it is: its bytes on one line, and the envelopes in it."""
    try:
        if not data.isascii():
            data.decode()  # msgspec does not check the strings that it skips
            data = data.removeprefix(b"\xef\xbb\xbf")
        found = _leniently(_message_or_batch, data)
    except _UNREADABLE as error:
        raise Malformed(str(error)) from None
    messages = found if isinstance(found, list) else [found]
    if not messages:
        raise Malformed("the batch is empty")
    for message in messages:
        if message.method is None and not message.result and not message.error:
            raise Malformed("it has no method, result or error")
    if b"\n" in data or b"\r" in data:  # in valid JSON these stand only between tokens
        data = data.replace(b"\n", b"").replace(b"\r", b"")
    return data, messages


def _leniently(decoder: Callable[[bytes], T], line: bytes) -> T:
    """JSON allows half a surrogate pair, and JavaScript writes one when it cuts an emoji. msgspec refuses it."""
    try:
        return decoder(line)
    except msgspec.DecodeError:
        if b"\0" in line:  # no JSON has one, and it stands for a backslash here
            raise
    masked = line.replace(b"\\\\", b"\0\0")
    return decoder(re.sub(_LONE_SURROGATE, rb"\\ufffd", masked, count=_MAX_REPAIRS).replace(b"\0\0", b"\\\\"))


def ends_of(line: bytes | Oversized) -> Oversized:
    """The two ends of a message that cannot be decoded, which may still show its id and method."""
    return line if isinstance(line, Oversized) else Oversized(line)


def id_of(ends: Oversized) -> Id | None:
    found = ends.id
    return found.encode(errors="replace").decode() if isinstance(found, str) else found


def items(value: Raw | bytes | None) -> list[Raw] | None:
    """An array's items, left as they are. None if it is no array, or may be too long to take apart in a moment."""
    return read(value, list[Raw]) if value and bytes(value).count(b",") < SMALL_BYTES else None


def batch(line: bytes) -> list[bytes]:
    """The messages of a 2025-03-26 batch."""
    parts = items(line)
    if not parts or len(parts) > MAX_MEMBERS:
        raise Malformed(f"a batch must be a JSON array of 1 to {MAX_MEMBERS} messages", INVALID_REQUEST)
    return [bytes(part) for part in parts]


class _Key:
    """Stands for a key while an object's members are counted."""


def members(value: Raw | None) -> Members:
    """An object's members, their values left as they are. Of two with one name, the last stays."""
    if not value:
        return {}
    try:
        if len(value) > SMALL_BYTES:
            allowance = iter(range(MAX_MEMBERS))

            def count(_type: type, _key: object) -> _Key:
                if next(allowance, None) is None:
                    raise Malformed(f"an object has more than {MAX_MEMBERS} members")
                return _Key()

            msgspec.json.decode(value, type=dict[_Key, Raw], dec_hook=count)
        return _members(value)
    except _UNREADABLE as error:
        raise Malformed(str(error)) from None


def read(value: Raw | bytes | None, shape: type[T]) -> T | None:
    """The value, if it is there and has that shape."""
    try:
        return msgspec.json.decode(value, type=shape) if value else None
    except _UNREADABLE:
        return None


def read_small(value: Raw | None, shape: type[T]) -> T | None:
    """As `read`, for a shape that holds lists or objects of any length."""
    return read(value, shape) if value and len(value) <= SMALL_BYTES else None


def object_of(value: Raw | bytes) -> dict[str, Any]:
    """An object, decoded in full. Anything else counts as an empty one."""
    return read(value, dict) or {}


def as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def raw(value: Any) -> Raw:
    return Raw(encode(value))


def notification(method: str, params: Any = None) -> Message:
    return Message("2.0", method=method, params=ABSENT if params is None else raw(params))


def success(result: Any) -> Message:
    return Message("2.0", result=raw(result))


def failure(code: int, text: str, data: Any = None) -> Message:
    return Message("2.0", error=raw({"code": code, "message": text} | ({} if data is None else {"data": data})))


def problem(answer: Message) -> Problem:
    return read(answer.error, Problem) or Problem()
