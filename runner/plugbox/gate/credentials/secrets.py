"""Keeps known secrets out of text that is logged or shown."""

import re
from collections.abc import Iterable
from typing import AnyStr
from urllib.parse import quote

import msgspec

MARK = "[redacted]"
#: Shorter values, such as `true`, are settings. Hiding them would garble the text and give them away.
SHORTEST = 6
_MOST = 1024
_CREDENTIAL_HEADER = r"(?i)auth|token|key|secret|passw|cookie|credential|signature|session"


def is_credential_header(name: str) -> bool:
    return re.search(_CREDENTIAL_HEADER, name) is not None


class Secrets:
    """The secrets that one session knows of."""

    def __init__(self) -> None:
        #: Each spelling to hide, oldest first.
        self.forms: tuple[str, ...] = ()

    def add(self, value: str) -> None:
        """Hide a value, also as programs print it: escaped, in lower case, without its `Bearer`, or line by line."""
        value = value.strip().encode(errors="replace").decode()
        scheme, _, token = value.partition(" ")
        parts = (value, *value.splitlines(), token if scheme.lower() in ("bearer", "basic", "token") else "")
        new = dict.fromkeys(
            form
            for part in parts
            if len(part) >= SHORTEST
            for form in (part, part.lower(), quote(part, safe=""), msgspec.json.encode(part)[1:-1].decode())
        )
        # The oldest are dropped, since a session may be given a new key each turn.
        self.forms = (*(form for form in self.forms if form not in new), *new)[-_MOST:]

    def redact(self, text: str) -> str:
        for form in sorted(filter(text.__contains__, self.forms), key=len, reverse=True):
            text = text.replace(form, MARK)
        return text


class StreamRedactor:
    """Hides secrets in text that arrives in pieces, which may cut one in two."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._held = ""

    def feed(self, piece: str) -> str:
        """Return what may be shown now. An end that could be the start of a secret waits for the next piece."""
        text = self._secrets.redact(self._held + piece)
        cut = unfinished_at(text, self._secrets.forms)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def unfinished_at(text: AnyStr, secrets: Iterable[AnyStr]) -> int:
    """Return where the longest end of `text` begins that is the start of a secret; its length if there is none."""
    cut = len(text)
    for secret in secrets:
        at = max(len(text) - len(secret), -1)
        while 0 <= (at := text.find(secret[:1], at + 1)) < cut:
            if secret.startswith(text[at:]):
                cut = at
    return cut
