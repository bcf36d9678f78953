"""Keeps what was said in a turn, for the hooks that run at its stop, and for an agent's answer to its task."""

from collections import deque

import msgspec

from plugbox.agents.events import Event, Text, ToolCall

_MOST_BYTES = 4 << 20


class TurnTranscript:
    """The prompts, text and tool calls of one turn. Past its limit, it drops the oldest."""

    def __init__(self) -> None:
        #: The model's text since the last prompt or tool call.
        self._answer = bytearray()
        self._confirmed = 0
        self._lines: deque[bytes] = deque()
        self._size = 0

    @property
    def answer(self) -> str:
        return self._answer.decode()

    def prompted(self, prompt: str) -> None:
        self._append(_line("user", {"type": "text", "text": prompt}))

    def note(self, event: Event) -> None:
        if isinstance(event, Text) and len(self._answer) < _MOST_BYTES:
            self._answer += event.text.encode()
        elif isinstance(event, ToolCall):
            name = f"mcp__{event.server}__{event.name}" if event.server else event.name
            self._append(_line("assistant", {"type": "tool_use", "name": name, "input": event.arguments}))

    def next_answer(self, *, retry: bool) -> None:
        if retry:
            del self._answer[self._confirmed :]
        self._confirmed = len(self._answer)

    def lines(self) -> str:
        """JSON lines, shaped as in Claude Code's transcripts."""
        return b"".join([*self._lines, self._answer_line()]).decode()

    def _answer_line(self) -> bytes:
        return _line("assistant", {"type": "text", "text": self.answer}) if self._answer else b""

    def _append(self, line: bytes) -> None:
        self._lines.append(self._answer_line() + line)
        self._answer, self._confirmed, self._size = bytearray(), 0, self._size + len(self._lines[-1])
        while self._size > _MOST_BYTES:
            self._size -= len(self._lines.popleft())


def _line(role: str, part: dict[str, object]) -> bytes:
    return msgspec.json.encode({"type": role, "message": {"role": role, "content": [part]}}) + b"\n"
