"""Strangers' text, made fit for a terminal or a line of JSON."""

import re

import msgspec

#: Colour codes, control characters but tab and newline, and the marks that reorder text.
_STEERING = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_encode = msgspec.json.Encoder(enc_hook=repr).encode


def printable(text: str) -> str:
    """Text without all by which its author could steer the reader's terminal."""
    return text if text.isprintable() else _STEERING.sub("", text).encode(errors="replace").decode()


def as_json(value: object) -> bytes:
    """JSON even of a file name or an argument that is not UTF-8."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        import json

        return json.dumps(msgspec.to_builtins(value, enc_hook=repr)).encode()
