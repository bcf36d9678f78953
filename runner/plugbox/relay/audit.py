"""One log line and one trace span for each tool call, with neither its arguments nor its result."""

import asyncio
import time
from collections.abc import Callable

from msgspec import Struct

from plugbox import tracing
from plugbox.log import Log
from plugbox.relay.client import Call
from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import Message


class _Result(Struct, rename="camel"):
    """What a tool's result says of its outcome."""

    is_error: bool | None = None
    result_type: str | None = None


_PLAIN = _Result()


class Audit:
    """Logs tool calls in the loop's next step, so that answers leave first and a burst shares one write."""

    def __init__(self, log: Log, clean: Callable[[str], str]) -> None:
        self._log, self._clean = log, clean
        self._ended: list[tuple[Call, Message | None]] = []

    def begin(self, call: Call, server: str) -> None:
        """Start a tool call's span, under its caller's or under the turn of its agent."""
        if tracing.is_enabled():
            span, view = (f"tools/call {call.tool:.128}", {"server": server}), call.client.view
            context = view.context if view and call.client.agent else None
            call.end_span = tracing.begin(*span) if context is None else context.run(tracing.begin, *span)

    def note(self, call: Call, answer: Message | None) -> None:
        """Log a call that has ended. `answer` is None if it was cancelled."""
        if call.end_span:
            call.end_span(None if (outcome := _outcome(call, answer)) in ("ok", "input_required") else outcome)
        if self._log.enabled("info"):
            if not self._ended:
                asyncio.get_running_loop().call_soon(self._write)
            self._ended.append((call, answer))

    def _write(self) -> None:
        ended, self._ended, now = self._ended, [], time.monotonic()
        rows = [
            {
                "tool": self._clean((call.tool or "")[:8192])[:200],
                "client": "agent" if call.client.agent else "caller",
                "outcome": _outcome(call, answer),
                "ms": round((now - call.started) * 1000, 1),
                "result_bytes": len(answer.result) if answer else 0,
            }
            for call, answer in ended
        ]
        self._log.several("info", "tool_call", rows)


def _outcome(call: Call, answer: Message | None) -> str:
    if answer is None:
        return "cancelled"
    if answer.error:
        return "refused" if call.refused else "failed"
    result = jsonrpc.read(answer.result, _Result) or _PLAIN
    return "tool_error" if result.is_error else "input_required" if result.result_type == "input_required" else "ok"
