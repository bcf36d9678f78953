"""Works out a client's prompt, tools and hooks, for the turn itself or for one of a plugin's agents."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any
from uuid import uuid4

from msgspec import Struct

from plugbox.agents.adapter import ModelEndpoint, Setup
from plugbox.agents.events import Notice
from plugbox.agents.instructions import instructions
from plugbox.agents.tool_rules import COMMON_TOOLS, TASK_TOOL, ToolLimits, standard_names
from plugbox.errors import UnsupportedBase
from plugbox.plugins.model import Agent
from plugbox.relay.local import LocalTool, text_result
from plugbox.sessions.placement import roots
from plugbox.sessions.turns.context import TurnContext
from plugbox.sessions.turns.file_tools import file_tool
from plugbox.sessions.turns.hook_socket import hook_command
from plugbox.sessions.turns.hooks import Hooks
from plugbox.sessions.turns.progress import TurnProgress
from plugbox.sessions.turns.prompts import SKILL_COPIES, agent_prompt, skill_files
from plugbox.sessions.turns.servers import TurnServers
from plugbox.sessions.turns.tool_guard import Json, McpGuard, ToolGuard

Delegate = Callable[[Agent, str], Awaitable[Json]]
_TASK = """\
Hand a task to one of the agents in your instructions, and get its answer. It works in the same folder, but sees \
nothing of this conversation, so say all that it needs in `prompt`. Tasks that you hand over at once run at once."""


class Role(Struct, frozen=True, kw_only=True):
    """Who a client works as."""

    #: One of a plugin's agents, whose prompt and limits hold.
    agent: Agent | None = None
    #: The caller's addition to the system prompt.
    system_prompt: str = ""
    #: Tells a sub-agent's folders and sockets from those of the other clients that run. Empty for the turn's own.
    label: str = ""
    #: What hooks are told of it.
    fields: Mapping[str, Any] = {}
    #: Runs a task, if it may hand any over.
    delegate: Delegate | None = None

    @property
    def limits(self) -> ToolLimits:
        return ToolLimits(self.agent.tools, self.agent.disallowed_tools) if self.agent else ToolLimits()


class Roles:
    """Sets up the clients of one turn."""

    def __init__(self, context: TurnContext, hooks: Hooks, servers: TurnServers) -> None:
        self._context, self._adapter, self._hooks, self._servers = context, context.adapter, hooks, servers

    async def instructions(self, role: Role, forbidden: Sequence[str]) -> str:
        """Raises `UnsupportedBase` if they are too long for the client."""
        prompts = [await agent_prompt(self._context, role.agent)] if role.agent else []
        prompt = "\n\n".join(filter(None, [*prompts, role.system_prompt]))
        text = instructions(prompt, await skill_files(self._context), self._delegates(role), forbidden)
        if (limit := self._adapter.instruction_bytes) and len(text.encode()) > limit:
            message = f"The agent `{self._context.agent}` takes {limit} bytes of system prompt and skill list at most."
            raise UnsupportedBase(message, param="system_prompt")
        return text

    async def set_up(
        self, role: Role, model: ModelEndpoint, max_steps: int, progress: TurnProgress, stack: AsyncExitStack
    ) -> Setup:
        """The setup for a new conversation. What serves it stays open until `stack` closes."""
        context, home, label = self._context, self._context.home, role.label
        guard = ToolGuard(self._adapter, self._hooks, role.limits, role.fields, progress)
        stack.callback(guard.close)
        disabled = self._servers.enforcement(context.composition.disabled_tools)
        servers = await self._servers.expose(label, guard.limits, partial(McpGuard, guard) if guard.has_hooks else None)
        if tools := self._own_tools(role, guard):
            servers.append(await self._servers.offer(label, tools))
        denied = await self._denied(role, progress)
        skills = await skill_files(context)
        asks = (
            await hook_command(context.live.sandbox, f"tools{label}", guard.answer, stack) if guard.own_events else ()
        )
        return Setup(
            program=home.program,
            state=f"{home.scratch}{label}-state" if label else home.state,
            scratch=f"{home.scratch}{label}",
            cache=home.cache,
            autoloaded=tuple(home.autoloaded),
            packages=(*roots(context.composition), *{SKILL_COPIES for path in skills if path.startswith(SKILL_COPIES)}),
            model=model,
            servers=tuple(servers),
            instructions=await self.instructions(role, disabled.instructed),
            blocked=self._adapter.blockable.intersection([*disabled.blocked, *denied]),
            hook_command=asks,
            hook_events=guard.own_events,
            conversation=str(uuid4()),
            max_steps=max_steps,
        )

    def _delegates(self, role: Role) -> dict[str, Agent]:
        """The agents to which the model may hand a task, by their full names."""
        composition = self._context.composition
        if not role.delegate or composition.disabled_tools & {"task", *TASK_TOOL}:
            return {}
        agents = {f"{it.plugin}:{it.name}": it for it in composition.agents if not it.disable_model_invocation}
        limits = role.limits
        return {name: agent for name, agent in agents.items() if limits.permits(TASK_TOOL, {"subagent_type": name})}

    def _own_tools(self, role: Role, guard: ToolGuard) -> list[LocalTool]:
        tools = []
        if role.delegate and (agents := self._delegates(role)):
            tools.append(_task_tool(agents, role.delegate, guard))
        disabled = {name for tool in self._context.composition.disabled_tools for name in standard_names(tool)}
        if guard.limits.access(["Bash"]) != "all" and "Bash" not in disabled:
            wanted = (name for name in sorted(self._adapter.lacks - disabled) if guard.limits.access([name]) != "none")
            tools += [file_tool(name, self._context, guard) for name in wanted]
        return tools

    async def _denied(self, role: Role, progress: TurnProgress) -> list[str]:
        """The client's own tools to take from the role. Where that fits its limits badly, a notice says so."""
        if not role.agent:
            return []
        adapter, limits, where = self._adapter, role.limits, f"On the agent `{self._context.agent}`, {role.agent.name}"
        access = {tool: limits.access(standard_names(tool)) for tool in sorted(adapter.blockable | adapter.unblockable)}
        if adapter.hook_events:
            return [tool for tool in access if access[tool] == "none"]
        denied = [tool for tool in access if access[tool] != "all"]
        if partly := [tool for tool in denied if access[tool] == "some"]:
            await progress.emit(Notice(f"{where} cannot be limited to some calls of {partly[0]}, so it gets none."))
        if kept := [
            tool for tool in denied if tool in adapter.unblockable and standard_names(tool)[0] in COMMON_TOOLS[1:]
        ]:
            await progress.emit(Notice(f"{where} cannot be kept from {', '.join(kept)}."))
        return denied


def _task_tool(agents: Mapping[str, Agent], delegate: Delegate, guard: ToolGuard) -> LocalTool:
    """The tool that hands a task to one of `agents`, and to no other. Limits and hooks see its full name."""

    def full_name(arguments: Json) -> str:
        given = str(arguments.get("subagent_type"))
        found = [name for name, agent in agents.items() if agent.name == given]
        return found[0] if len(found) == 1 else given

    async def proceed(arguments: Json) -> Json:
        agent, prompt = agents.get(full_name(arguments)), arguments.get("prompt")
        if agent and isinstance(prompt, str) and prompt.strip():
            return await delegate(agent, prompt)
        return text_result("Give a `prompt`, and one of the listed agents as `subagent_type`.", is_error=True)

    async def run(arguments: Json) -> Json:
        return await guard.call(TASK_TOOL, arguments | {"subagent_type": full_name(arguments)}, proceed)

    properties = {"subagent_type": {"type": "string", "enum": [*agents]}, "prompt": {"type": "string"}}
    return LocalTool("task", _TASK, {"type": "object", "properties": properties, "required": [*properties]}, run)
