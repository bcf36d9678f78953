"""Keeps secrets out of a turn's events, also one that the model spells out over several pieces of text."""

from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from plugbox.agents.events import Event, Reasoning, Text
from plugbox.gate.credentials.secrets import Secrets, StreamRedactor

#: The fields that hold free text. The others are names and states, which must stay as they are.
_FREE = ("arguments", "output", "message", "error")


class Redaction:
    """Redacts one stream of events."""

    def __init__(self, secrets: Secrets) -> None:
        self._redact, self._stream = secrets.redact, StreamRedactor(secrets)
        self._streaming: type[Text | Reasoning] = Text

    def apply(self, event: Event) -> list[Event]:
        """What may be shown, now that `event` has come."""
        held = "" if isinstance(event, self._streaming) else self._stream.flush()
        shown: list[Event] = [self._streaming(held)] if held else []
        if not isinstance(event, Text | Reasoning):
            return [*shown, self._clean(event)]
        self._streaming, text = type(event), self._stream.feed(event.text)
        return [*shown, self._streaming(text)] if text else shown

    def discard(self) -> None:
        """Drop the text that is held back."""
        self._stream.flush()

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
