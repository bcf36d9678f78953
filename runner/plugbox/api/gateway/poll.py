"""A turn's transcript, as the answer to a gateway's poll."""

import time
from typing import Any

import msgspec

from plugbox.agents.events import (
    Conversation,
    Event,
    Finished,
    Reasoning,
    Retracted,
    ServerStatus,
    Text,
    ToolCall,
    ToolResult,
)
from plugbox.worker.transcript import Transcript, TurnSummary

Json = dict[str, Any]


async def poll(turn: Transcript, since: int, *, later_gateway: bool = True) -> Json:
    """One page of events. `done` waits for the page that holds the last, since it ends the polling."""
    since = min(since, turn.count)
    events = await turn.timed_events(since)
    summary, total = turn.summary, since + len(events)
    done = turn.done and total >= turn.count
    error = summary.error.message if done and summary.error else None
    result = error or (await _final_text(turn) if done else "")
    return {
        "turn_id": turn.id,
        "status": status_of(summary, later_gateway=later_gateway) if done else "running",
        "done": done,
        "events": [translate(event, summary, result) | {"_ts": at} for at, event in events],
        "n_total": total,
        "session_id": summary.conversation,
        "result": result,
        "error": error,
        "reason": summary.reason if done else None,
        "backend": summary.agent,
        "model": summary.model,
        "elapsed": round((summary.ended or time.time()) - summary.created, 3),
    }


def status_of(summary: TurnSummary, *, later_gateway: bool = True) -> str:
    """The earlier gateway takes `incomplete` for a failure and runs the task again, so it gets `max_turns`."""
    budgets = {"max_steps": "max_turns", "timeout": "timeout"}
    names = {
        "in_progress": "running",
        "completed": "done",
        "incomplete": "incomplete" if later_gateway else "max_turns",
    }
    return budgets.get(summary.reason or "") or names.get(summary.status, summary.status)


def translate(event: Event, summary: TurnSummary, result: str) -> Json:
    """Exactly one for each, so that a gateway's `since` is the transcript's own count."""
    match event:
        case Text(text):
            return _message("assistant", type="text", text=text)
        case Retracted():  # The protocol cannot take text back.
            return _message("assistant", type="text", text="\n\n[The answer above broke off. It starts again.]\n\n")
        case Reasoning(text):
            return _message("assistant", type="thinking", thinking=text)
        case ToolCall():
            return _message("assistant", type="tool_use", id=event.id, name=event.dotted_name, input=event.arguments)
        case ToolResult():
            fields = {"tool_use_id": event.id, "content": event.output, "is_error": event.is_error}
            return _message("user", type="tool_result", **fields)
        case Conversation(lost=str(lost)):
            return _system("resume_lost", requested_session_id=lost, session_id=event.id, model=summary.model)
        case Conversation():
            return _system("init", session_id=event.id, model=summary.model)
        case ServerStatus(state="failed" | "needs_login"):
            return _system("mcp_unavailable", servers=[{"name": event.name, "error": event.error}])
        case Finished():
            return _result(event, summary, result)
    fields = msgspec.to_builtins(event)  # A gateway keeps these in its trace, and does not show them.
    return _system(f"plugbox_{fields.pop('type')}", **fields)


def _message(role: str, **block: object) -> Json:
    return {"type": role, "message": {"content": [block]}}


def _system(subtype: str, **fields: object) -> Json:
    return {"type": "system", "subtype": subtype, **fields}


def _result(end: Finished, summary: TurnSummary, result: str) -> Json:
    subtype = "success" if end.status == "completed" else "error_max_turns" if end.reason == "max_steps" else "error"
    usage = {"usage": msgspec.structs.asdict(summary.usage)} if summary.usage else {}
    return {"type": "result", "subtype": subtype, "is_error": subtype != "success", "result": result, **usage}


async def _final_text(turn: Transcript) -> str:
    """What the agent said after its last tool call."""
    said: list[str] = []
    since = 0
    while events := await turn.events(since):
        since += len(events)
        for event in events:
            if isinstance(event, Text):
                said.append(event.text)
            elif isinstance(event, Retracted) and event.characters:
                said = ["".join(said)[: -event.characters]]
            elif isinstance(event, ToolCall):
                said.clear()
    return "".join(said)
