"""Runs a task that the model hands to one of a plugin's agents, in a client and a conversation of its own."""

import asyncio
from contextlib import AsyncExitStack
from itertools import count

from plugbox.agents.events import Finished
from plugbox.agents.instructions import with_context
from plugbox.errors import PlugboxError
from plugbox.plugins.model import Agent
from plugbox.relay.local import text_result
from plugbox.sessions.turns.context import TurnContext
from plugbox.sessions.turns.dialogue import Dialogue
from plugbox.sessions.turns.hooks import Hooks
from plugbox.sessions.turns.progress import SubagentProgress, TurnProgress
from plugbox.sessions.turns.roles import Role, Roles
from plugbox.sessions.turns.secrets import Redaction
from plugbox.sessions.turns.servers import TurnServers
from plugbox.sessions.turns.tool_guard import Json
from plugbox.sessions.turns.transcript import TurnTranscript
from plugbox.sessions.turns.watcher import ModelWatcher
from plugbox.tasks import Tasks

#: Each is a whole client, in the sandbox's memory. Further tasks wait.
_AT_ONCE = 3


class Subagents:
    """The tasks of one turn. They share its budgets, and end with it."""

    def __init__(
        self, context: TurnContext, progress: TurnProgress, watcher: ModelWatcher, hooks: Hooks, servers: TurnServers
    ) -> None:
        self._context, self._progress, self._watcher = context, progress, watcher
        self._hooks, self._servers = hooks, servers
        self._tasks, self._numbers = Tasks(), count(1)
        self._closed = False
        self._room = asyncio.Semaphore(_AT_ONCE)
        self._labels = [f"-task{number}" for number in range(_AT_ONCE)]

    async def delegate(self, agent: Agent, prompt: str) -> Json:
        """Run a task, and return the MCP result."""
        async with self._room:
            if self._closed:
                return text_result("The turn has ended.", is_error=True)
            return await self._tasks.start(self._run(agent, prompt))

    async def aclose(self) -> None:
        self._closed = True
        await self._tasks.aclose()

    async def _run(self, agent: Agent, prompt: str) -> Json:
        name, number = f"{agent.plugin}:{agent.name}", next(self._numbers)
        role = Role(agent=agent, label=self._labels.pop(), fields={"agent_id": str(number), "agent_type": name})
        progress = SubagentProgress(self._progress, name, number)
        progress.redaction = Redaction(self._context.live.gate.secrets)
        progress.transcript = transcript = TurnTranscript()
        try:
            async with AsyncExitStack() as stack, progress.until_ended():
                progress.settle(await self._converse(role, (name, agent.name), prompt, progress, stack))
        except PlugboxError as error:
            progress.settle(Finished.failed(error.message))
        finally:
            self._labels.append(role.label)
            outcome = progress.finish()
        if outcome.status == "completed":
            return text_result(transcript.answer or "The agent finished without an answer.")
        cause = outcome.error.message if outcome.error else outcome.reason or outcome.status
        return text_result(f"The agent did not finish: {cause}\n\n{transcript.answer}".strip(), is_error=True)

    async def _converse(
        self, role: Role, names: tuple[str, str], prompt: str, progress: TurnProgress, stack: AsyncExitStack
    ) -> Finished:
        context, hooks = self._context, self._hooks
        watcher = ModelWatcher((role.agent and role.agent.max_turns) or self._watcher.budget, progress, self._watcher)
        endpoint = context.endpoint(await stack.enter_async_context(context.model_route(watcher)))
        setup = await Roles(context, hooks, self._servers).set_up(role, endpoint, watcher.budget, progress, stack)
        dialogue = Dialogue(context, setup, progress, watcher, self._servers.as_configured)
        stack.push_async_callback(dialogue.aclose)
        if context.adapter.overheard:
            stack.callback(watcher.count_tokens)
        started = await hooks.fire("SubagentStart", names, role.fields)
        outcome = await dialogue.ask(with_context(prompt, started.context))
        return await hooks.until_stop(dialogue, outcome, names, **role.fields)
