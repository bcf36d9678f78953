"""Runs a turn: claim the session, wait for its servers, lend it the model, and talk to the client."""

import os
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from uuid import uuid4

from msgspec.structs import replace

from plugbox.agents import catalogue
from plugbox.agents.adapter import ConversationLost, Image, Setup
from plugbox.agents.events import Conversation, Finished, Notice, Started
from plugbox.agents.instructions import instructions
from plugbox.agents.model import Model, resolve
from plugbox.errors import UnsupportedBase
from plugbox.plugins.model import Finding
from plugbox.sandbox import layout
from plugbox.sandbox.identity import AgentIdentity
from plugbox.sessions.placement import roots, skill_path
from plugbox.sessions.turns.agent_home import AgentHome
from plugbox.sessions.turns.context import TurnContext, TurnSession
from plugbox.sessions.turns.dialogue import Dialogue
from plugbox.sessions.turns.options import MAX_STEPS, TurnOptions, image_type
from plugbox.sessions.turns.progress import TurnProgress
from plugbox.sessions.turns.secrets import Redaction
from plugbox.sessions.turns.servers import TurnServers
from plugbox.sessions.turns.slot import AgentSlot, ClientInputs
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
        self._max_steps = options.get("max_steps") or MAX_STEPS
        self._watcher = ModelWatcher(self._max_steps, progress)
        self._stack = AsyncExitStack()
        self._dialogue: Dialogue | None = None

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
            stack.push_async_callback(self._release_client)
            progress.settle(await self._answer(await self._set_up()))

    async def _prepare(self) -> None:
        session, options, stack = self._session, self._options, self._stack
        stack.enter_context(session.claim_turn())
        if (configuration := options.get("configuration")) is not None:
            await session.configure(configuration)
        live = await stack.enter_async_context(session.using())
        composition, env = session.composition, dict(options.get("env") or {})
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
        self._check_instructions()
        self._servers = TurnServers(live.servers, self._adapter, self._progress)
        for name in env.keys() & (options.get("secret_env") or ()):
            live.gate.add_secret(env[name])
        self._progress.redaction = Redaction(live.gate.secrets)
        await home.inspect()
        self._slot = slot = AgentSlot.of(live)
        slot.route = await stack.enter_async_context(context.model_route(self._watcher, slot.route))
        slot.route.hold()
        self._endpoint = context.endpoint(slot.route)
        if files := options.get("files"):
            await session.files.write_all(files)
            await home.inspect()
        self._images = [
            Image(f"{layout.WORKSPACE}/{path}", image_type(path), b64encode(await session.files.read(path)).decode())
            for path in options.get("images") or ()
        ]

    def _instructions(self, forbidden: Sequence[str]) -> str:
        composition = self._context.composition
        skills = {skill_path(skill, composition): skill for skill in composition.skills}
        return instructions(self._options.get("system_prompt") or "", skills, forbidden)

    def _check_instructions(self) -> None:
        limit = self._adapter.instruction_bytes
        if limit and len(self._instructions([*self._context.composition.disabled_tools]).encode()) > limit:
            message = f"The agent `{self._agent}` takes {limit} bytes of system prompt and skill list at most."
            raise UnsupportedBase(message, param="system_prompt")

    def _notices(self) -> Iterator[Notice]:
        yield from _skipped(self._context.composition.skipped)
        if self._context.home.record_damaged:
            yield Notice("The record of the last turn was damaged, so its conversation can only be resumed by id.")
        if self._images and not self._adapter.takes_images:
            yield Notice(f"The agent `{self._agent}` cannot be given images, so it gets their paths.")

    async def _set_up(self) -> Setup:
        composition, home = self._context.composition, self._context.home
        servers = await self._servers.expose()
        disabled = self._servers.enforcement(composition.disabled_tools)
        if composition.disabled_tools:
            await self._progress.emit(disabled)
        return Setup(
            program=home.program,
            state=home.state,
            scratch=home.scratch,
            cache=home.cache,
            autoloaded=tuple(home.autoloaded),
            packages=tuple(roots(composition)),
            model=self._endpoint,
            servers=servers,
            instructions=self._instructions(disabled.instructed),
            blocked=self._adapter.blockable.intersection(disabled.blocked),
            conversation=str(uuid4()),
            vision=bool(self._images),
            max_steps=self._max_steps,
        )

    async def _answer(self, setup: Setup) -> Finished:
        """Continue the conversation that the caller wants, or else start one."""
        resume, record = self._options.get("resume"), self._context.home.record
        if not (wanted := record and record.conversation if resume in (True, None) else resume):
            return await self._converse(setup)
        assert isinstance(wanted, str)
        vision = setup.vision or bool(record and record.conversation == wanted and record.vision)
        try:
            return await self._converse(replace(setup, conversation=wanted, resume=True, vision=vision))
        except ConversationLost:
            self._session.log.info("conversation_lost", agent=self._agent)
        return await self._converse(setup, lost=wanted)

    async def _converse(self, setup: Setup, lost: str | None = None) -> Finished:
        async def opened(resumable: Setup) -> None:
            await self._context.home.remember(resumable)
            await self._progress.emit(Conversation(resumable.conversation, setup.resume, lost))

        self._dialogue = dialogue = Dialogue(self._context, setup, self._progress, self._watcher, self._servers, opened)
        dialogue.client = await self._slot.take(self._inputs(setup))
        return await dialogue.ask(self._prompt, self._images)

    def _inputs(self, setup: Setup) -> ClientInputs:
        return ClientInputs(self._context.home.record, setup, self._context.composition, self._context.env)

    async def _release_client(self) -> None:
        """Count its tokens, and keep it if it can take another turn."""
        if self._adapter.overheard:
            for answer in self._watcher.answers:
                self._progress.count(answer.usage)
        if dialogue := self._dialogue:
            if dialogue.client and self._progress.outcome == Finished("completed"):
                self._slot.keep(dialogue.client, self._inputs(dialogue.setup))
            else:
                await dialogue.aclose()


def _skipped(skipped: Sequence[Finding]) -> Iterator[Notice]:
    for finding in skipped[:_MOST_NOTICES]:
        where = f"{finding.plugin}: {finding.path}" if finding.plugin else finding.path
        yield Notice(f"{where} was skipped: {finding.reason}")
    if len(skipped) > _MOST_NOTICES:
        yield Notice(f"{len(skipped) - _MOST_NOTICES} more were skipped; the session's report lists them.")
