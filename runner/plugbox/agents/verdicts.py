"""Reads what a hook decided from its exit status and output, by Claude Code's contract."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

_MOST_CHARACTERS = 10_000
_BLOCKING_STATUS = 2
_NEVER_BLOCKED = ("SessionStart", "SubagentStart")
_PLAIN_CONTEXT = ("SessionStart", "UserPromptSubmit", "UserPromptExpansion")


class Verdict(Struct, frozen=True, kw_only=True):
    """What the hooks of one event have decided. An empty text means that none said so."""

    #: Why the action must not happen. After a tool, and at a stop, it is feedback for the model.
    blocked: str = ""
    #: Why the whole turn must end.
    halted: str = ""
    #: To show to the model.
    context: str = ""
    #: To show to the user.
    message: str = ""
    #: What replaces a tool's arguments, and its output.
    arguments: dict[str, Any] | None = None
    output: Any = None


def read_verdict(event: str, status: int, stdout: str, stderr: str, ended: str = "failed") -> Verdict:
    """One hook's verdict. An exit status other than 0 and 2 is the hook's own failure, and lets the action go on.

    `ended` says how it failed, such as "was killed by SIGKILL".
    """
    parsed = _json_object(stdout := stdout.removeprefix("\ufeff").strip())
    said, is_json = parsed or {}, parsed is not None
    specific = found if isinstance(found := said.get("hookSpecificOutput"), dict) else {}
    reason = _text(specific.get("permissionDecisionReason")) or _text(said.get("reason"))
    message, blocked = _text(said.get("systemMessage")), ""
    decision = specific.get("permissionDecision") if event == "PreToolUse" else None
    if status == _BLOCKING_STATUS and event not in _NEVER_BLOCKED:
        blocked = _text(stderr) or reason or "It gave no reason."
    elif decision == "deny" or (said.get("decision") == "block" and event not in _NEVER_BLOCKED):
        blocked = reason or message or "It gave no reason."
    elif decision in ("ask", "defer"):
        blocked = f"It wants a person's approval, and nobody is there to ask. {reason}".strip()
    elif status:
        message = f"It {ended}, which stops nothing. {message or _text(stderr)[-500:]}".strip()
    elif stdout.startswith("{") and not is_json and event not in _PLAIN_CONTEXT:
        message = "Its output is not one JSON object, so it stops nothing."
    plain = _text(stdout) if event in _PLAIN_CONTEXT and not status and not is_json else ""
    return Verdict(
        blocked=blocked,
        halted=(_text(said.get("stopReason")) or "It gave no reason.") if said.get("continue") is False else "",
        context=plain or _text(specific.get("additionalContext")),
        message=message,
        arguments=arguments if isinstance(arguments := specific.get("updatedInput"), dict) else None,
        output=specific.get("updatedToolOutput", specific.get("updatedMCPToolOutput")),
    )


def combine(verdicts: Iterable[Verdict]) -> Verdict:
    """Texts add up, so one refusal outweighs any consent. Of two replacements, the later hook's holds."""
    fields: dict[str, Any] = {}
    for verdict in verdicts:
        for name, value in msgspec.structs.asdict(verdict).items():
            if name in ("arguments", "output"):
                fields[name] = fields.get(name) if value is None else value
            elif value:
                fields[name] = f"{fields[name]}\n\n{value}" if name in fields else value
    return Verdict(**fields)


def _json_object(text: str) -> dict[str, Any] | None:
    """A refusal must count even if it quotes half an emoji, as JavaScript writes one. msgspec would refuse that."""
    try:
        value = json.loads(json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _text(value: object) -> str:
    return value.strip()[:_MOST_CHARACTERS].replace("\0", "") if isinstance(value, str) else ""
