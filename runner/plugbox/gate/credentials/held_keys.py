"""Keys that stay at the gate while a server holds a placeholder: the rules for swapping one in, and for hiding it."""

import binascii
import hmac
from base64 import b64decode, b64encode, urlsafe_b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, quote_plus

import msgspec

from plugbox.gate.credentials.secrets import MARK, SHORTEST, unfinished_at
from plugbox.gate.policy.hosts import AllowedHost

#: Some programs check a key's kind before they use it, so a placeholder keeps these. The longer of two comes first.
_PUBLIC_PREFIXES = (
    *("github_pat_", "ghp_", "gho_", "ghs_", "glpat-", "xoxb-", "xoxp-", "sk-ant-", "sk-", "sk_live_", "sk_test_"),
    *("rk_live_", "rk_test_", "sbp_", "ntn_", "hf_", "fc-", "tvly-", "ctx7sk-", "lin_api_"),
)


class HeldKey(NamedTuple):
    """A granted value, what its server has in its place, and the hosts at which the one becomes the other."""

    placeholder: str
    value: str
    hosts: tuple[AllowedHost, ...]
    plugin: str | None = None

    def works_at(self, host: str, port: int) -> bool:
        return any(entry.covers(host, port) for entry in self.hosts)


def placeholder_for(value: str, grant: str, secret: bytes) -> str:
    """Return a placeholder that nobody can guess, that needs no escaping, and that stays the same for one grant."""
    prefix = next(filter(value.startswith, _PUBLIC_PREFIXES), "")
    return f"{prefix}plugbox{hmac.digest(secret, grant.encode(errors='replace'), 'sha256').hex()[:33]}"


def swap_target(target: bytes, keys: Sequence[HeldKey]) -> bytes:
    """Put each key in place of its placeholder in a request's query. In a path it could be stored as a name."""
    path, mark, query = target.partition(b"?")
    for key in keys:
        query = query.replace(key.placeholder.encode(), quote(key.value, safe="").encode())
    return path + mark + query


def swap_header(value: bytes, keys: Sequence[HeldKey]) -> bytes:
    """Put each key in place of its placeholder in a header's value, or in the Basic login that it holds."""

    def swapped(text: bytes) -> bytes:
        for key in keys:
            text = text.replace(key.placeholder.encode(), key.value.encode())
        return text

    if value[:6].lower() == b"basic ":
        with suppress(binascii.Error):
            if (login := b64decode(value[6:].strip(), validate=True)) != swapped(login):
                return value[:6] + b64encode(swapped(login))
    return swapped(value)


class Mask:
    """Hides keys in what their host sends back. Lengths stay the same, so `Content-Length` and ranges still hold."""

    def __init__(self, keys: Sequence[HeldKey]) -> None:
        self._forms = [form for key in keys for form in _forms(key.value)]
        self._held = b""

    def hide(self, data: bytes) -> bytes:
        for form in self._forms:
            if form in data:
                data = data.replace(form, (MARK.encode() if len(form) >= len(MARK) else b"").ljust(len(form), b"*"))
        return data

    def feed(self, piece: bytes) -> bytes:
        """Return what may pass now. An end that could be the start of a key waits for the next piece."""
        data = self.hide(self._held + piece)
        cut = unfinished_at(data, self._forms)
        self._held = data[cut:]
        return data[:cut]

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return held


@lru_cache(256)
def _forms(value: str) -> list[bytes]:
    """Return the spellings in which a host may echo a key, longest first."""
    in_json = msgspec.json.encode(value)[1:-1]
    in_urls = (quote(value, safe=""), quote(value), quote_plus(value))
    forms = {value.encode(), in_json, in_json.replace(b"/", b"\\/"), *map(str.encode, in_urls), *_in_base64(value)}
    return sorted((form for form in forms if len(form) >= SHORTEST), key=len, reverse=True)


def _in_base64(value: str) -> Iterator[bytes]:
    """Yield the characters that depend on the value alone, wherever it stands in a Basic login."""
    data = value.encode()
    for before in range(3):
        for encode in (b64encode, urlsafe_b64encode):
            yield encode(bytes(before) + data)[(before * 8 + 5) // 6 : (before + len(data)) * 8 // 6]
