"""One log line for each tool call, with neither its arguments nor its result."""

import time
from collections.abc import Callable

from msgspec import Struct

from plugbox.log import Log
from plugbox.servers import wire
from plugbox.servers.call import Call
from plugbox.servers.wire import Message


class _Result(Struct, rename="camel"):
    is_error: bool | None = None
    result_type: str | None = None


def audit(log: Log, clean: Callable[[str], str], call: Call, answer: Message | None) -> None:
    if not log.enabled("info"):
        return
    log.info(
        "tool_call",
        tool=clean((call.tool or "")[:8192])[:200],
        client="agent" if call.client.agent else "caller",
        outcome=_outcome(call, answer),
        ms=round((time.monotonic() - call.started) * 1000, 1),
        result_bytes=len(answer.result) if answer else 0,
    )


def _outcome(call: Call, answer: Message | None) -> str:
    if answer is None:
        return "cancelled"
    if answer.error:
        return "refused" if call.refused else "failed"
    result = wire.read(answer.result, _Result) or _Result()
    return "tool_error" if result.is_error else "input_required" if result.result_type == "input_required" else "ok"
