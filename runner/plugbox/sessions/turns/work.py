"""Runs a turn: claim the session, wait for its servers, lend it the model, and talk to the client."""

import asyncio
import os
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack

from msgspec.structs import replace

from plugbox.agents import catalogue
from plugbox.agents.adapter import ConversationLost, Image, Setup
from plugbox.agents.events import Conversation, Finished, Notice, Started
from plugbox.agents.instructions import with_context
from plugbox.agents.model import Model, resolve
from plugbox.agents.verdicts import combine
from plugbox.errors import InvalidInput
from plugbox.plugins.configuration.composition import Composition
from plugbox.plugins.configuration.invocation import find_agent, find_command
from plugbox.plugins.model import Finding
from plugbox.sandbox import layout
from plugbox.sandbox.identity import AGENT, AgentIdentity
from plugbox.sandbox.sandbox import Sandbox
from plugbox.sessions.turns.agent_home import AgentHome
from plugbox.sessions.turns.context import TurnContext, TurnSession
from plugbox.sessions.turns.dialogue import Dialogue
from plugbox.sessions.turns.hooks import BLOCKED, Hooks
from plugbox.sessions.turns.options import MAX_STEPS, TurnOptions, image_type
from plugbox.sessions.turns.progress import TurnProgress
from plugbox.sessions.turns.prompts import command_prompt
from plugbox.sessions.turns.roles import Role, Roles
from plugbox.sessions.turns.secrets import Redaction
from plugbox.sessions.turns.servers import TurnServers
from plugbox.sessions.turns.slot import AgentSlot, ClientInputs
from plugbox.sessions.turns.subagents import Subagents
from plugbox.sessions.turns.transcript import TurnTranscript
from plugbox.sessions.turns.watcher import ModelWatcher
from plugbox.tasks import Tasks

_MOST_NOTICES = 50


class TurnWork:
    """The background half of a `Turn`. It writes its events and its outcome to a `TurnProgress`."""

    def __init__(self, session: TurnSession, prompt: str, options: TurnOptions, progress: TurnProgress) -> None:
        self._session, self._prompt, self._options, self._progress = session, prompt, options, progress
        self._agent = options["agent"]
        self._adapter = catalogue.find(self._agent)
        model = choice if isinstance(choice := options.get("model"), Model) else Model(choice)
        self._model = resolve(model, self._adapter.apis, os.environ, options.get("operator_base_url"))
        self._watcher = ModelWatcher(options.get("max_steps") or MAX_STEPS, progress)
        self._stack = AsyncExitStack()
        self._dialogue: Dialogue | None = None
        self._expanded: str | None = None

    async def run(self, begun: Callable[[], None]) -> None:
        """Call `begun` once nothing can refuse the turn. Its outcome is left in the progress."""
        progress = self._progress
        # The stack is the outer block, so that an interruption never cuts its clean-up short.
        async with self._stack as stack, progress.until_ended():
            await self._prepare()
            await progress.emit(Started(self._agent, self._model.name))
            begun()
            for notice in self._notices():
                await progress.emit(notice)
            following = Tasks()
            stack.push_async_callback(following.aclose)
            following.start(self._servers.follow())
            async for notice in self._hooks.limitations():
                await progress.emit(notice)
            stack.push_async_callback(self._release_client)
            progress.settle(await self._answer(await self._set_up()))
            await self._hooks.wait_for_background()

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
            live=live,
            composition=composition,
            agent=self._agent,
            adapter=self._adapter,
            home=home,
            model=self._model,
            env=env,
        )
        self._servers, self._hooks = TurnServers(context, self._progress), Hooks(context, self._progress)
        stack.push_async_callback(self._hooks.aclose)
        await self._choose_role()
        for name in env.keys() & (options.get("secret_env") or ()):
            live.gate.add_secret(env[name])
        self._progress.redaction = Redaction(live.gate.secrets)
        await home.inspect()
        self._slot = slot = AgentSlot.of(live)
        slot.route = await stack.enter_async_context(context.model_route(self._watcher, slot.route))
        slot.route.hold()
        self._endpoint = context.endpoint(slot.route)
        self._command = None
        if self._prompt.lstrip().startswith("/"):
            self._command = await asyncio.to_thread(find_command, composition, self._prompt)
        if files := options.get("files"):
            await session.files.write_all(files)
            await home.inspect()
        self._images = [
            Image(f"{layout.WORKSPACE}/{path}", image_type(path), b64encode(await session.files.read(path)).decode())
            for path in options.get("images") or ()
        ]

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
        if self._images and not self._adapter.takes_images:
            yield Notice(f"The agent `{self._agent}` cannot be given images, so it gets their paths.")

    async def _set_up(self) -> Setup:
        await self._servers.listed()
        if disabled := self._context.composition.disabled_tools:
            await self._progress.emit(self._servers.enforcement(disabled))
        if "Stop" in self._hooks:
            self._progress.transcript = TurnTranscript()
        self._stack.push_async_callback(self._subagents.aclose)
        setup = await self._roles.set_up(self._role, self._endpoint, self._watcher.budget, self._progress, self._stack)
        return replace(setup, vision=bool(self._images))

    async def _answer(self, setup: Setup) -> Finished:
        """Continue the conversation that the caller wants, or else start one."""
        resume, record = self._options.get("resume"), self._context.home.record
        last = record.conversation if record and resume is not False else None
        if wanted := resume if isinstance(resume, str) else last:
            record = record if wanted == last else None
            resumed = replace(
                setup, conversation=wanted, resume=True, vision=setup.vision or bool(record and record.vision)
            )
            try:
                return await self._converse(resumed, (record and record.hook_id) or wanted)
            except ConversationLost:
                self._session.log.info("conversation_lost", agent=self._agent)
        return await self._converse(setup, setup.conversation, lost=wanted or None)

    async def _converse(self, setup: Setup, hook_id: str, lost: str | None = None) -> Finished:
        context, hooks, slot = self._context, self._hooks, self._slot
        hooks.conversation, added = hook_id, ""
        if slot.started != (started := (hook_id, context.composition.hooks)):
            source = "resume" if setup.resume else "startup"
            added = (await hooks.fire("SessionStart", [source], {"source": source, "model": setup.model.name})).context
        if self._expanded is None:
            if isinstance(expanded := await self._expand(), Finished):
                return expanded
            self._expanded = expanded

        async def opened(resumable: Setup) -> None:
            slot.started = started
            await context.home.remember(resumable, hook_id)
            await self._progress.emit(Conversation(resumable.conversation, setup.resume, lost))

        dialogue = Dialogue(context, setup, self._progress, self._watcher, self._servers.as_configured, opened)
        self._dialogue, dialogue.client = dialogue, await slot.take(self._inputs(setup))
        return await hooks.until_stop(dialogue, await dialogue.ask(with_context(self._expanded, added), self._images))

    async def _expand(self) -> str | Finished:
        """What to send for the caller's prompt, unless a hook refuses it."""
        hooks, prompt = self._hooks, self._prompt
        verdict = await hooks.fire("UserPromptSubmit", (), {"prompt": prompt})
        if self._command and not verdict.blocked:
            command, arguments = self._command
            names = [f"{command.plugin}:{command.name}", command.name] if command.plugin else [command.name]
            fields = {"expansion_type": "slash_command", "command_name": names[0], "command_args": arguments}
            verdict = combine([verdict, await hooks.fire("UserPromptExpansion", names, {"prompt": prompt, **fields})])
            if not verdict.blocked:
                prompt = await command_prompt(self._context, self._progress, command, arguments, hooks.conversation)
        return Finished.failed(verdict.blocked, BLOCKED) if verdict.blocked else with_context(prompt, verdict.context)

    def _inputs(self, setup: Setup) -> ClientInputs:
        return ClientInputs(self._context.home.record, setup, self._context.composition, self._context.env)

    async def _release_client(self) -> None:
        """Count its tokens, and keep it if it can take another turn."""
        if self._adapter.overheard:
            self._watcher.count_tokens()
        if dialogue := self._dialogue:
            if dialogue.client and self._progress.outcome == Finished("completed"):
                self._slot.keep(dialogue.client, self._inputs(dialogue.setup))
            else:
                await dialogue.aclose()


def _with_programs(env: Mapping[str, str], composition: Composition, sandbox: Sandbox) -> dict[str, str]:
    """`env` with the plugins' `bin` folders on its PATH. They come last, so that none replaces a program."""
    folders = [f"{layout.plugin_root(it.name, it.package.digest)}/{it.bin}" for it in composition.plugins if it.bin]
    path = env.get("PATH") or sandbox.environment_of(AGENT)["PATH"]
    return {**env, "PATH": ":".join([path, *folders])} if folders else dict(env)


def _skipped(skipped: Sequence[Finding]) -> Iterator[Notice]:
    for finding in skipped[:_MOST_NOTICES]:
        where = f"{finding.plugin}: {finding.path}" if finding.plugin else finding.path
        yield Notice(f"{where} was skipped: {finding.reason}")
    if len(skipped) > _MOST_NOTICES:
        yield Notice(f"{len(skipped) - _MOST_NOTICES} more were skipped; the session's report lists them.")
