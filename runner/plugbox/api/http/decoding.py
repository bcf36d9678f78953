"""Decodes a request's JSON, bounded in how many values it may hold, and the Base64 in it."""

import base64
from typing import Any

import msgspec

from plugbox.errors import FileTooLarge, InvalidInput
from plugbox.plugins.formats.documents import MAX_VALUES, has_more_values


def decode(body: bytes) -> Any:
    if has_more_values(body, MAX_VALUES):
        raise FileTooLarge(f"The request's body has over {MAX_VALUES} JSON values.", max_values=MAX_VALUES)
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidInput(f"The request's body is not JSON in UTF-8: {error}.") from None
    except RecursionError:
        raise InvalidInput("The request's body is nested too deeply.") from None


def file_content(name: str, text: str, param: str = "files") -> bytes:
    """The bytes of a file that was sent as Base64, which may be broken into lines. This blocks."""
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise InvalidInput(f"The content of `{name[:200]}` is not Base64.", param=param) from None
