"""Keeps known secrets out of text that is logged or shown."""

import re
from urllib.parse import quote

import msgspec

MARK = "[redacted]"
#: Shorter values, such as `true`, are settings. Hiding them would garble the text and give them away.
_SHORTEST = 6
_MOST = 1024
_CREDENTIAL_HEADER = r"(?i)auth|token|key|secret|passw|cookie|credential|signature|session"


def is_credential_header(name: str) -> bool:
    return re.search(_CREDENTIAL_HEADER, name) is not None


class Secrets:
    def __init__(self) -> None:
        self._forms: dict[str, None] = {}

    def add(self, value: str) -> None:
        """Also hides it as programs print it: escaped, in lower case, without its `Bearer`, or line by line."""
        value = value.strip().encode(errors="replace").decode()
        scheme, _, token = value.partition(" ")
        for part in (value, *value.splitlines(), token if scheme.lower() in ("bearer", "basic", "token") else ""):
            if len(part) >= _SHORTEST:
                for form in (part, part.lower(), quote(part, safe=""), msgspec.json.encode(part)[1:-1].decode()):
                    self._forms.pop(form, None)
                    self._forms[form] = None
        while len(self._forms) > _MOST:  # A session may be given a new key each turn.
            del self._forms[next(iter(self._forms))]

    def redact(self, text: str) -> str:
        for form in sorted(filter(text.__contains__, self._forms), key=len, reverse=True):
            text = text.replace(form, MARK)
        return text
