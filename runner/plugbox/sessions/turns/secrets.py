"""Keeps secrets out of a turn's events, also one that the model spells out over several pieces of text."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from plugbox.agents.events import Event, Reasoning, Text

#: The fields that hold free text. The others are names and states, which must stay as they are.
_FREE = ("arguments", "output", "message", "error")


class Redaction:
    def __init__(self, redact: Callable[[str], str], secrets: Iterable[str]) -> None:
        """`redact` hides whole secrets. Text that may be the start of one of `secrets` waits for what follows."""
        self._redact = redact
        self._secrets = {part for secret in secrets for part in (secret.strip(), *secret.splitlines()) if part}
        self._held: Text | Reasoning | None = None

    def apply(self, event: Event) -> list[Event]:
        """What may be shown, now that `event` has come."""
        held, self._held = self._held, None
        shown: list[Event] = [held] if held and type(held) is not type(event) else []
        if not isinstance(event, Text | Reasoning):
            return [*shown, self._clean(event)]
        text = self._redact(held.text + event.text if held and not shown else event.text)
        cut = min((_start_of(secret, text) for secret in self._secrets), default=len(text))
        if text[cut:]:
            self._held = type(event)(text[cut:])
        return [*shown, type(event)(text[:cut])] if cut else shown

    def _clean(self, value: Any) -> Any:
        match value:
            case str():
                return self._redact(value)
            case list():
                return [self._clean(each) for each in value]
            case dict():
                return {self._redact(key): self._clean(each) for key, each in value.items()}
            case Struct():
                return replace(value, **{key: self._clean(each) for key, each in asdict(value).items() if key in _FREE})
        return value


def _start_of(secret: str, text: str) -> int:
    """Where the longest end of `text` begins that `secret` starts with."""
    at = max(len(text) - len(secret), -1)
    while (at := text.find(secret[0], at + 1)) >= 0:
        if secret.startswith(text[at:]):
            return at
    return len(text)
