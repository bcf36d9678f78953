"""Reads a model's answer as it passes the gate, since clients do not faithfully tell how it ended, or what it cost."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from plugbox.agents.content import usage
from plugbox.agents.events import Finished, Usage
from plugbox_bridge.lines import LineSplitter

_MOST_BYTES = 16 << 20
_CUT_OFF = ("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded", "MAX_TOKENS")
_FILTERED = ("content_filter", "refusal", "SAFETY", "PROHIBITED_CONTENT", "BLOCKLIST", "SPII")
#: Gemini has a dozen ways to fail, and one to succeed.
_GEMINI_SUCCESS = ("STOP", "MAX_TOKENS")


class ModelAnswer:
    """One response of any wire API, streamed or whole. `on_call` gets each tool call of a Gemini model."""

    def __init__(self, on_call: Callable[[dict[str, Any]], None]) -> None:
        #: How the turn ends if this is its last answer.
        self.outcome = Finished.failed("The model's answer broke off.", "provider_error")
        self.filtered = False
        self._on_call = on_call
        self._lines = LineSplitter(_MOST_BYTES)
        self._begun = self._ended = False
        self._whole: bytearray | None = None
        self._counts: dict[str, Any] = {}
        self._calls: list[dict[str, Any]] = []

    def feed(self, data: bytes) -> None:
        """Take the next piece of the body, or nothing at its end."""
        if not self._begun and data.strip():
            self._begun, self._whole = True, bytearray() if data.lstrip().startswith(b"{") else None
        if self._whole is None:
            for line in self._lines.feed(data) if data else self._lines.finish():
                if isinstance(line, bytes) and line.startswith(b"data:"):
                    self._decode(line[5:])
        elif not data:
            self._decode(self._whole)
        elif len(self._whole) < _MOST_BYTES:
            self._whole += data

    @property
    def usage(self) -> Usage:
        """Nothing for an answer that never ended. Each API's counts are totals so far, so the last ones hold."""
        counts = self._counts if self._ended else {}
        if "promptTokenCount" in counts:
            said = usage(counts, "promptTokenCount", "candidatesTokenCount", "cachedContentTokenCount", "")
            thought = usage(counts, "", "thoughtsTokenCount", "", "").output_tokens
            return msgspec.structs.replace(said, output_tokens=said.output_tokens + thought)
        for sent, output in ("prompt_tokens", "completion_tokens"), ("input_tokens", "output_tokens"):
            if isinstance(details := counts.get(f"{sent}_details"), dict):
                return usage(counts | details, sent, output, "cached_tokens", "cache_write_tokens")
        if "prompt_tokens" in counts:
            return usage(counts, "prompt_tokens", "completion_tokens", "prompt_cache_hit_tokens", "")
        keys = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        return usage(counts, *keys, input_has_cache=False)

    def _decode(self, text: bytes | bytearray) -> None:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            event = msgspec.json.decode(text, type=dict[str, Any])
            # Anthropic's first event, and the last one of Responses, wrap what a whole answer has at its top.
            inner = event.get("message") or event.get("response")
            if event.get("type") == "response.completed":
                self._end("completed")
            self._read(inner if isinstance(inner, dict) else event)

    def _read(self, event: dict[str, Any]) -> None:
        if isinstance(counts := event.get("usage") or event.get("usageMetadata"), dict):
            self._counts |= {key: value for key, value in counts.items() if value}
        match event:
            case {"candidates": [{"content": {"parts": list(parts)}}, *_]}:
                calls = (part.get("functionCall") for part in parts if isinstance(part, dict))
                self._calls += [call for call in calls if isinstance(call, dict)]
        match event:
            case {"error": {"message": str(message)}}:
                self.outcome = Finished.failed(f"The model's provider failed: {message[:1000]}", "provider_error")
            case {"promptFeedback": {"blockReason": str(why)}} | {"candidates": [{"finishReason": str(why)}, *_]}:
                self._end(why)
                if why not in (*_GEMINI_SUCCESS, *_FILTERED):
                    self.outcome = Finished.failed(f"The model stopped with {why[:100]}.", "provider_error")
            case (
                {"choices": [{"finish_reason": str(why)}, *_]}
                | {"delta": {"stop_reason": str(why)}}
                | {"stop_reason": str(why)}
                | {"incomplete_details": {"reason": str(why)}}
                | {"object": "response", "status": "completed" as why}
                | {"object": "response.compaction" as why}
            ) if why:
                self._end(why)

    def _end(self, why: str) -> None:
        self._ended = True
        self.outcome = Finished("incomplete", "max_output_tokens") if why in _CUT_OFF else Finished("completed")
        if why in _FILTERED:
            self.filtered = True
            self.outcome = Finished.failed("The provider's content filter stopped the answer.", "provider_error")
        while self._calls:
            self._on_call(self._calls.pop(0))
