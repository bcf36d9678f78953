"""Removes a session's secrets from the JSON that a server sends."""

import re
from collections.abc import Collection

from msgspec import Raw

from plugbox.gate.credentials.secrets import MARK, Secrets
from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import Malformed, Message

#: Characters that no JSON writer in use escapes, and the escapes by which one could.
_PLAIN = re.compile(r"[A-Za-z0-9_.-]+")
_PLAIN_ESCAPED = re.compile(rb"\\u00(?:2[dDeE]|3[0-9]|[46][1-9a-fA-F]|[57][0-9aA]|5[fF])")
#: Members that a client must send back unchanged, and that it shows to no model.
_OPAQUE = ("nextCursor", "requestState", "protocolVersion", "progressToken")
#: Members of a schema that name its parts.
_STRUCTURAL = ("required", "type", "$ref")
_MAX_DEPTH = 32


def _telltale(form: str) -> str:
    """The longest part of a secret that is written the same way in all JSON."""
    return max(_PLAIN.findall(form), key=len, default="")


def _spellings(character: str) -> str:
    """A pattern for a character as it stands, or escaped up to three times over."""
    if _PLAIN.match(character):
        return re.escape(character)
    units = character.encode("utf-16-be").hex(" ", 2).split()
    short = re.escape({"\n": "n", "\r": "r", "\t": "t"}.get(character, character))
    numeric = "".join(rf"\\{{1,8}}u(?i:{unit})" for unit in units)
    return rf"(?:{numeric}|\\{{1,8}}{short}|{re.escape(character)})"


class Redactor:
    """Searches the bytes for a telltale part of each secret, and decodes only the values that have one."""

    def __init__(self, secrets: Secrets) -> None:
        self.secrets = secrets
        self._forms: Collection[str] = ()
        self._telltales: list[bytes] = []

    def message(self, message: Message) -> None:
        """Redact a message in place."""
        message.params = self._value(message.params, _OPAQUE, False, 0)
        message.result = self._value(message.result, _OPAQUE, False, 0)
        message.error = self._value(message.error, (), False, 0)

    def definition(self, tool: Raw) -> Raw:
        """Redact a tool's definition. Its parameters keep their names, even where a password is `password`."""
        return self._value(tool, ("name",), True, 0)

    def suspects(self, text: bytes) -> bool:
        """Return False if JSON text certainly holds no secret."""
        if (forms := self.secrets.forms) is not self._forms:
            parts = {_telltale(form).encode() for form in forms}
            self._forms, self._telltales = forms, list(parts)
        if not forms:
            return False
        return any(map(text.__contains__, self._telltales)) or (b"\\" in text and bool(_PLAIN_ESCAPED.search(text)))

    def _value(self, value: Raw, kept: Collection[str], is_schema: bool, depth: int) -> Raw:
        if not value or not self.suspects(text := bytes(value)):
            return value
        redact, inner = self._text, _STRUCTURAL if is_schema else ()
        try:
            if text.startswith(b"{") and depth < _MAX_DEPTH:
                return jsonrpc.raw(
                    {
                        key if is_schema else redact(key): (
                            it if key in kept else self._value(it, inner, is_schema, depth + 1)
                        )
                        for key, it in jsonrpc.members(value).items()
                    }
                )
        except Malformed:
            pass  # It has too many members to take apart, and is treated as text below.
        if text.startswith(b"[") and depth < _MAX_DEPTH and (items := jsonrpc.items(text)) is not None:
            return jsonrpc.raw([self._value(it, inner, is_schema, depth + 1) for it in items])
        if (string := jsonrpc.read(text, str)) is not None:
            return jsonrpc.raw(redact(string))
        return self._as_text(text)

    def _text(self, text: str) -> str:
        """Redact decoded text, which is often JSON again, in any writer's escapes."""
        text = self.secrets.redact(text)
        if "\\" in text:
            for form in sorted(self._forms, key=len, reverse=True):
                if not _PLAIN.fullmatch(form) and _telltale(form) in text:
                    text = re.sub("".join(map(_spellings, form)), MARK, text)
        return text

    def _as_text(self, text: bytes) -> Raw:
        """Redact a number, or a value too large or too deep to take apart. It is dropped if that would be unsound."""
        plain = text.decode(errors="replace")
        if (redacted := self._text(plain)) == plain and not _PLAIN_ESCAPED.search(text):
            return Raw(text)
        if redacted != plain and text.startswith((b"{", b"[")) and (sound := jsonrpc.read(redacted.encode(), Raw)):
            return sound
        return jsonrpc.raw(MARK)
