"""Strangers' text, made fit for a terminal or a line of JSON."""

import re

import msgspec

#: Colour codes, control characters but tab and newline, and the marks that reorder text.
_STEERING = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
#: Those of them that JSON does not escape by itself, and the line separators, in UTF-8.
_RAW_IN_JSON = re.compile(rb"\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]")
_encode = msgspec.json.Encoder(enc_hook=repr).encode


def printable(text: str) -> str:
    """Return the text without the characters by which its author could steer the reader's terminal."""
    return text if text.isprintable() else _STEERING.sub("", text).encode(errors="replace").decode()


def as_json(value: object) -> bytes:
    """Return JSON that cannot steer a terminal, even of a file name or an argument that is not UTF-8."""
    try:
        data = _encode(value)
    except UnicodeEncodeError:
        import json

        return json.dumps(msgspec.to_builtins(value, enc_hook=repr)).encode()
    return data if data.isascii() else _RAW_IN_JSON.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), data)
