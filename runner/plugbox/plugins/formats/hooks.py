"""Reads a plugin's hooks, in Claude Code's format. Each that cannot fire is noted as skipped."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from plugbox.plugins.findings import Violation, quoted
from plugbox.plugins.formats.declarations import LAYOUT_RULE, Declarations
from plugbox.plugins.formats.documents import Document, Pointer, located
from plugbox.plugins.formats.unsupported import NOT_RUN
from plugbox.plugins.model import Hook, Plugin

#: The events that a turn fires.
EVENTS = (
    *("SessionStart", "UserPromptSubmit", "UserPromptExpansion", "PreToolUse", "PostToolUse", "PostToolUseFailure"),
    *("Stop", "SubagentStart", "SubagentStop"),
)
_MAX_HOOKS = 1000


class _Handler(Struct, frozen=True, rename={"background": "async", "condition": "if", "wakes": "asyncRewake"}):
    """A handler of the type `command`, as a package writes it."""

    command: str
    args: tuple[str, ...] | None = None
    timeout: float | None = None
    background: bool = False
    wakes: bool = False
    condition: str = ""


def read_hooks(declared: Declarations, plugin: Plugin) -> tuple[Hook, ...]:
    hooks: list[Hook] = []
    count = 0
    for document, at, events in declared.tables("hooks", ("hooks/hooks.json", "hooks.json")):
        for event, groups in events.items():
            if isinstance(groups, str | int) and event in ("description", "version"):
                continue
            for matcher, handler in _handlers(groups):
                if (count := count + 1) > _MAX_HOOKS:
                    reason = f"A plugin can have {_MAX_HOOKS:,} hooks, so the rest are not run."
                    declared.findings.skipped.append(document.finding((*at, event), reason, NOT_RUN, "Merge them."))
                    return tuple(hooks)
                with declared.findings.isolating():
                    hooks.append(_hook(document, (*at, event), matcher, handler, plugin.name))
    return tuple(hooks)


def _handlers(groups: object) -> Iterator[tuple[object, object]]:
    """Each handler with its matcher. VS Code writes handlers without a group around them."""
    for group in groups if isinstance(groups, list) else [groups]:
        fields = group if isinstance(group, dict) else {}
        for handler in fields["hooks"] if isinstance(fields.get("hooks"), list) else [group]:
            yield fields.get("matcher") or "", handler


def _hook(document: Document, at: Pointer, matcher: object, fields: Any, plugin: str) -> Hook:
    def refusal(reason: str, fix: str, rule: str = LAYOUT_RULE) -> Violation:
        return Violation(document.finding(at, reason, rule, fix))

    event, elsewhere = at[-1], "Do not count on it here; use the plugin's own client if you need it."
    if event not in EVENTS:
        why = "has the contract of another client than Claude Code" if event[:1].islower() else "is never fired"
        raise refusal(f"The event {quoted(event)} {why}, so this hook is not run.", elsewhere, NOT_RUN)
    if not isinstance(fields, dict) or not isinstance(matcher, str):
        raise refusal("A hook must be an object, and its matcher a string.", 'Write {"matcher": "…", "hooks": [{…}]}.')
    if (kind := fields.get("type", "command")) != "command" or (kind := fields.get("shell", "bash")) != "bash":
        raise refusal(
            f"A hook of the kind {quoted(str(kind))} is not run; only shell commands are.", elsewhere, NOT_RUN
        )
    try:
        handler = msgspec.convert(fields, _Handler)
    except msgspec.ValidationError as error:
        raise refusal(f"{error}.", "Correct the hook.") from None
    if "\0" in "".join((handler.command, *(handler.args or ()))):
        raise refusal("A process cannot be given the NUL character.", "Remove it.")
    if handler.args is None and "${user_config." in handler.command:
        raise refusal("An option cannot be written into a shell command.", "Read $CLAUDE_PLUGIN_OPTION_KEY instead.")
    return Hook(
        plugin=plugin,
        path=located(document.path, at),
        event=event,
        matcher=matcher,
        command=handler.command,
        args=handler.args,
        timeout=handler.timeout if (handler.timeout or 0) > 0 else None,
        # Nothing can wake a turn that has ended, so a hook that would do that is waited for.
        background=handler.background and not handler.wakes,
        condition=handler.condition,
        fields=fields,
    )
