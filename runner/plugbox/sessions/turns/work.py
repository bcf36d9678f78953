"""Makes a session ready for a client: claim it, wait for its servers, and lend it the model."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack

from msgspec.structs import replace

from plugbox.agents import catalogue
from plugbox.agents.adapter import Setup
from plugbox.agents.events import Finished, Notice, Started
from plugbox.agents.model import Model, resolve
from plugbox.agents.verdicts import Verdict, combine
from plugbox.errors import InvalidInput
from plugbox.plugins.configuration.composition import Composition
from plugbox.plugins.configuration.invocation import find_agent, find_command
from plugbox.plugins.model import Command, Finding
from plugbox.sandbox.identity import AGENT, AgentIdentity, root_of
from plugbox.sandbox.sandbox import Sandbox
from plugbox.sessions.turns.agent_home import AgentHome
from plugbox.sessions.turns.context import TurnContext, TurnSession
from plugbox.sessions.turns.hooks import Hooks
from plugbox.sessions.turns.options import MAX_STEPS, TurnOptions
from plugbox.sessions.turns.progress import TurnProgress
from plugbox.sessions.turns.prompts import command_prompt
from plugbox.sessions.turns.roles import Role, Roles
from plugbox.sessions.turns.secrets import Redaction
from plugbox.sessions.turns.servers import TurnServers
from plugbox.sessions.turns.slot import AgentSlot
from plugbox.sessions.turns.subagents import Subagents
from plugbox.sessions.turns.watcher import ModelWatcher
from plugbox.tasks import Tasks

_MOST_NOTICES = 50


class TurnWork(ABC):
    """What a turn with one prompt and a chat have in common. Its events and its outcome go to a `TurnProgress`."""

    #: Whether a user sits at the client. Then neither a hook nor the model's failure ends the work.
    _interactive = False

    def __init__(self, session: TurnSession, options: TurnOptions, progress: TurnProgress) -> None:
        self._session, self._options, self._progress = session, options, progress
        self._agent = options["agent"]
        self._adapter = catalogue.find(self._agent)
        model = choice if isinstance(choice := options.get("model"), Model) else Model(choice)
        self._model = resolve(model, self._adapter.apis, os.environ, options.get("operator_base_url"))
        self._watcher = ModelWatcher(options.get("max_steps") or MAX_STEPS, progress)
        self._stack = AsyncExitStack()

    async def run(self, begun: Callable[[], Awaitable[None]] | None = None) -> None:
        """Await `begun` once nothing can refuse the turn. Its outcome is left in the progress."""
        progress = self._progress
        # The stack is the outer block, so that an interruption never cuts its clean-up short.
        async with self._stack as stack, progress.until_ended():
            await self._prepare()
            await progress.emit(Started(self._agent, self._model.name))
            if begun:
                await begun()
            for notice in self._notices():
                await progress.emit(notice)
            following = Tasks()
            stack.push_async_callback(following.aclose)
            following.start(self._servers.follow())
            async for notice in self._hooks.limitations():
                await progress.emit(notice)
            progress.settle(await self._answer(await self._set_up()))
            await self._hooks.wait_for_background()

    @abstractmethod
    async def _answer(self, setup: Setup) -> Finished:
        """Run the client."""

    async def _prepare(self) -> None:
        session, options, stack = self._session, self._options, self._stack
        stack.enter_context(session.claim_turn())
        if (configuration := options.get("configuration")) is not None:
            await session.configure(configuration)
        live = await stack.enter_async_context(session.using())
        composition = session.composition
        env = _with_programs(options.get("env") or {}, composition, live.sandbox)
        home = AgentHome(live.sandbox, self._agent, self._adapter, AgentIdentity.of(composition))
        self._context = context = TurnContext(
            session_id=session.id,
            live=live,
            composition=composition,
            agent=self._agent,
            adapter=self._adapter,
            home=home,
            model=self._model,
            env=env,
        )
        self._servers = TurnServers(context, self._progress)
        self._hooks = Hooks(context, self._progress, may_halt=not self._interactive)
        stack.push_async_callback(self._hooks.aclose)
        await self._choose_role()
        for name in env.keys() & (options.get("secret_env") or ()):
            live.gate.add_secret(env[name])
        self._progress.redaction = Redaction(live.gate.secrets)
        await home.inspect()
        if isinstance(named := options.get("resume"), str) and not (home.record and home.record.conversation == named):
            await home.bring_over(named)
        self._slot = slot = AgentSlot.of(live)
        slot.route = await stack.enter_async_context(
            context.model_route(None if self._interactive else self._watcher, slot.route)
        )
        slot.route.hold()
        self._endpoint = context.endpoint(slot.route)

    async def _choose_role(self) -> None:
        context, agent = self._context, None
        if (name := self._options.get("run_as")) and not (agent := find_agent(context.composition, name)):
            known = ", ".join(f"{each.plugin}:{each.name}" for each in context.composition.agents) or "none"
            raise InvalidInput(f"No plugin has the agent {name!r}; they have {known}.", param="run_as")
        if agent and agent.max_turns:
            self._watcher.budget = min(self._watcher.budget, agent.max_turns)
        self._subagents = Subagents(context, self._progress, self._watcher, self._hooks, self._servers)
        system_prompt = self._options.get("system_prompt") or ""
        self._role = Role(agent=agent, system_prompt=system_prompt, delegate=self._subagents.delegate)
        self._roles = Roles(context, self._hooks, self._servers)
        await self._roles.instructions(self._role, [*context.composition.disabled_tools])

    def _notices(self) -> Iterator[Notice]:
        yield from _skipped(self._context.composition.skipped)
        if self._context.home.record_damaged:
            yield Notice("The record of the last turn was damaged, so its conversation can only be resumed by id.")

    async def _set_up(self) -> Setup:
        await self._servers.listed()
        if disabled := self._context.composition.disabled_tools:
            await self._progress.emit(self._servers.enforcement(disabled))
        self._stack.push_async_callback(self._subagents.aclose)
        return await self._roles.set_up(self._role, self._endpoint, self._watcher.budget, self._progress, self._stack)

    def _wanted(self, setup: Setup) -> tuple[Setup, str] | None:
        """The setup that continues the conversation that the caller wants, and the id by which hooks know it."""
        resume, record = self._options.get("resume"), self._context.home.record
        last = record.conversation if record and resume is not False else None
        if not (wanted := resume if isinstance(resume, str) else last):
            return None
        setup = replace(setup, conversation=wanted, resume=True)
        if record and wanted == last:
            return replace(setup, vision=setup.vision or record.vision), record.hook_id or wanted
        return setup, wanted

    async def _start_conversation(self, *, resumed: bool) -> str:
        """Run the SessionStart hooks, and return what they add for the model."""
        source = "resume" if resumed else "startup"
        return (await self._hooks.fire("SessionStart", [source], {"source": source, "model": self._model.name})).context

    async def _find_command(self, prompt: str) -> tuple[Command, str] | None:
        if not prompt.lstrip().startswith("/"):
            return None
        return await asyncio.to_thread(find_command, self._context.composition, prompt)

    async def _submit(self, prompt: str, invoked: tuple[Command, str] | None) -> tuple[Verdict, str]:
        """The hooks' verdict on a prompt, and unless they block it, the text of the command that it invokes."""
        hooks = self._hooks
        verdict = await hooks.fire("UserPromptSubmit", (), {"prompt": prompt})
        if not invoked or verdict.blocked:
            return verdict, ""
        command, arguments = invoked
        names = [f"{command.plugin}:{command.name}", command.name] if command.plugin else [command.name]
        fields = {"expansion_type": "slash_command", "command_name": names[0], "command_args": arguments}
        verdict = combine([verdict, await hooks.fire("UserPromptExpansion", names, {"prompt": prompt, **fields})])
        if verdict.blocked:
            return verdict, ""
        return verdict, await command_prompt(self._context, self._progress, command, arguments, hooks.conversation)


def _with_programs(env: Mapping[str, str], composition: Composition, sandbox: Sandbox) -> dict[str, str]:
    """`env` with the plugins' `bin` folders on its PATH. They come last, so that none replaces a program."""
    folders = [f"{root_of(it)}/{it.bin}" for it in composition.plugins if it.bin]
    path = env.get("PATH") or sandbox.environment_of(AGENT)["PATH"]
    return {**env, "PATH": ":".join([path, *folders])} if folders else dict(env)


def _skipped(skipped: Sequence[Finding]) -> Iterator[Notice]:
    for finding in skipped[:_MOST_NOTICES]:
        yield Notice(f"{finding.place} was skipped: {finding.reason}")
    if len(skipped) > _MOST_NOTICES:
        yield Notice(f"{len(skipped) - _MOST_NOTICES} more were skipped; the session's report lists them.")
