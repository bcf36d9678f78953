"""A request's JSON, bounded in how many values it may hold."""

from typing import TypeVar

import msgspec

from plugbox.errors import FileTooLarge, InvalidInput

T = TypeVar("T")
#: Decoded, `{},` takes over twenty times its size, so the limit on bytes alone would not bound memory.
MAX_VALUES = 2_000_000


def decode(body: bytes, shape: type[T]) -> T:
    """JSON as a `shape`."""
    if has_more_values(body, MAX_VALUES):
        raise FileTooLarge(f"The request's body has over {MAX_VALUES} JSON values.", max_values=MAX_VALUES)
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=shape)
    except msgspec.ValidationError as error:
        place = str(error).partition(" - at `$")[2].rstrip("`").replace("[", ".").replace("]", "").lstrip(".")
        raise InvalidInput(f"{str(error)[:500]}.", param=place or None) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidInput(f"The request's body is not JSON in UTF-8: {error}.") from None
    except RecursionError:
        raise InvalidInput("The request's body is nested too deeply.") from None


def has_more_values(text: bytes, most: int, step: int = 1 << 20) -> bool:
    """Whether JSON has more than `most` commas and opening brackets outside its strings."""
    found, inside, escaped = 0, 0, False
    if len(text) > most:
        for start in range(0, len(text), step):
            piece = text[start + escaped : start + step]
            if b"\\" in piece:
                piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            escaped, parts = piece.endswith(b"\\"), piece.split(b'"')
            found += sum(map(b"".join(parts[inside::2]).count, b",[{"))
            inside = (inside + len(parts) - 1) % 2
            if found > most:
                return True
    return False
