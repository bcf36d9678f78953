"""Puts each tool call of one client before its agent's limits and the plugins' hooks."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from plugbox.agents.adapter import Adapter
from plugbox.agents.content import content_text
from plugbox.agents.events import ToolCall, ToolResult
from plugbox.agents.tool_rules import ToolLimits
from plugbox.agents.verdicts import Verdict, combine
from plugbox.errors import ServerFailed
from plugbox.relay.local import text_result
from plugbox.sessions.turns.hook_socket import HookInput
from plugbox.sessions.turns.hooks import TOOL_EVENTS, Hooks
from plugbox.sessions.turns.progress import TurnProgress

Json = dict[str, Any]
Proceed = Callable[[Json], Awaitable[Json]]


class ToolGuard:
    """Serves one client for one turn. Afterwards it refuses each call, since no hook could judge it."""

    def __init__(
        self, adapter: Adapter, hooks: Hooks, limits: ToolLimits, fields: Mapping[str, Any], progress: TurnProgress
    ) -> None:
        """`fields` go to each hook, and name the sub-agent that calls."""
        self._adapter, self._hooks, self.limits, self._fields = adapter, hooks, limits, fields
        self._progress, self._closed = progress, False

    def close(self) -> None:
        self._closed = True

    @property
    def has_hooks(self) -> bool:
        return any(event in self._hooks for event in TOOL_EVENTS)

    @property
    def own_events(self) -> tuple[str, ...]:
        """The events of the client's own tools at which it must ask."""
        limited = ["PreToolUse"] if self.limits.restricts else []
        return tuple(event for event in self._adapter.hook_events if event in self._hooks or event in limited)

    def wants(self, names: Sequence[str]) -> bool:
        return self._hooks.may_match(names)

    async def call(self, names: Sequence[str], arguments: Json, proceed: Proceed) -> Json:
        """Make an MCP call, unless it is refused, and return what the model should see of it."""
        before = await self._fire("PreToolUse", names, arguments)
        if before.blocked:
            return text_result(before.blocked, is_error=True)
        arguments = arguments if before.arguments is None else before.arguments
        try:
            result = await proceed(arguments)
        except ServerFailed as error:
            result = text_result(error.message, is_error=True)
        if result.get("isError") is True:
            after = await self._fire("PostToolUseFailure", names, arguments, error=content_text(result.get("content")))
        else:
            after = await self._fire("PostToolUse", names, arguments, tool_response=result.get("content"))
        if (output := after.output) is not None:
            text = output if isinstance(output, str) else content_text(output) or msgspec.json.encode(output).decode()
            result = text_result(text, is_error=result.get("isError") is True)
        if notes := [text for text in (before.context, after.blocked, after.context) if text]:
            # Given structured content too, some clients show the model nothing else.
            content = [*(result.get("content") or ()), *({"type": "text", "text": text} for text in notes)]
            result = {"content": content, "isError": result.get("isError") is True}
        return result

    async def answer(self, call: HookInput | None) -> Json:
        """Answer the client's hook command, which asks about a call of one of the client's own tools."""
        if not call:
            refusal = Verdict(blocked="The call is too large, or malformed, for hooks to judge it.")
            return self._adapter.hook_reply("PreToolUse", refusal)
        verdict, name = await self._judge(call), self._adapter.unreported_blocks.get(call.tool_name)
        if verdict.blocked and call.hook_event_name == "PreToolUse" and name and call.tool_use_id:
            await self._progress.emit(ToolCall(call.tool_use_id, name, call.tool_input))
            await self._progress.emit(ToolResult(call.tool_use_id, verdict.blocked, is_error=True))
        return self._adapter.hook_reply(call.hook_event_name, verdict)

    async def _judge(self, call: HookInput) -> Verdict:
        if (event := call.hook_event_name) not in TOOL_EVENTS:
            return Verdict()
        more = {
            key: value for key in ("tool_use_id", "tool_response", "error") if (value := getattr(call, key)) is not None
        }
        verdicts = []
        for tool, arguments in self._adapter.standard_calls(call.tool_name, call.tool_input):
            verdict = await self._fire(event, [tool], arguments, **more)
            if tool != call.tool_name and verdict.arguments is not None:
                reason = f"A hook wants these arguments instead: {msgspec.json.encode(verdict.arguments).decode()}"
                verdict = replace(verdict, blocked=verdict.blocked or reason)
            verdicts.append(verdict)
        return combine(verdicts)

    async def _fire(self, event: str, names: Sequence[str], arguments: Json, **more: object) -> Verdict:
        if self._closed:
            return Verdict(blocked="The turn has ended.")
        if event == "PreToolUse" and not self.limits.permits(names, arguments):
            return Verdict(blocked=f"This agent's tool limits do not allow this call of {names[0]}.")
        return await self._hooks.fire(event, names, {**self._fields, "tool_input": arguments, **more})


class McpGuard:
    """The relay's interceptor for one server."""

    def __init__(self, guard: ToolGuard, names: Callable[[str], Sequence[str]]) -> None:
        self._guard, self._names = guard, names

    def wants(self, tool: str) -> bool:
        return self._guard.wants(self._names(tool))

    async def __call__(self, tool: str, arguments: Json, proceed: Proceed) -> Json:
        return await self._guard.call(self._names(tool), arguments, proceed)
