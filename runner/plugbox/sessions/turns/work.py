"""Runs a turn: claim the session, wait for its servers, lend it the model, and talk to the client."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import TYPE_CHECKING
from uuid import uuid4

from msgspec.structs import replace

from plugbox.agents import catalogue
from plugbox.agents.adapter import ConversationLost, Endpoint, Setup
from plugbox.agents.events import Conversation, Finished, Notice, Started, ToolCall, Usage
from plugbox.agents.instructions import instructions
from plugbox.agents.model import Model, resolve
from plugbox.agents.process import ClientProcess
from plugbox.errors import UnsupportedBase
from plugbox.plugins.model import Finding
from plugbox.sessions.placement import skill_path
from plugbox.sessions.turns.agent_home import CONVERSATION_ID, AgentHome, ClientInputs, KeptClient
from plugbox.sessions.turns.options import MAX_STEPS, TurnOptions
from plugbox.sessions.turns.progress import TurnProgress
from plugbox.sessions.turns.secrets import Redaction
from plugbox.sessions.turns.servers import TurnServers
from plugbox.sessions.turns.watcher import ModelWatcher
from plugbox.tasks import Tasks, uninterrupted

if TYPE_CHECKING:
    from plugbox.sessions.session import Session

_MOST_NOTICES = 50


class TurnWork:
    """The background half of a `Turn`. It writes its events and its outcome to a `TurnProgress`."""

    def __init__(self, session: Session, prompt: str, options: TurnOptions, progress: TurnProgress) -> None:
        self._session, self._prompt, self._options, self._progress = session, prompt, options, progress
        self._agent = options["agent"]
        self._adapter = catalogue.find(self._agent)
        model = choice if isinstance(choice := options.get("model"), Model) else Model(choice)
        self._upstream = resolve(model, self._adapter.apis, os.environ, options.get("operator_base_url"))
        self._env = dict(options.get("env") or {})
        self._max_steps = options.get("max_steps") or MAX_STEPS
        self._watcher = ModelWatcher(self._max_steps, progress, self._adapter.overheard)

    async def run(self, begun: Callable[[], None]) -> None:
        """Call `begun` once nothing can refuse the turn. Its outcome is left in the progress."""
        # The stack is the outer block, so that an interruption never cuts its clean-up short.
        async with AsyncExitStack() as stack, self._progress.until_ended():
            endpoint = await self._prepare(stack)
            await self._progress.emit(Started(self._agent, endpoint.name))
            begun()
            for notice in _notices(self._composition.skipped):
                await self._progress.emit(notice)
            following = Tasks()
            stack.push_async_callback(following.aclose)
            following.start(self._servers.follow())
            setup = await self._set_up(endpoint)
            if wanted := self._wanted_conversation():
                try:
                    return await self._attempt(replace(setup, conversation=wanted, resume=True))
                except ConversationLost:
                    self._session.log.info("conversation_lost", agent=self._agent)
            return await self._attempt(setup, lost=wanted)

    async def _prepare(self, stack: AsyncExitStack) -> Endpoint:
        session, options, upstream = self._session, self._options, self._upstream
        stack.enter_context(session.claim_turn())
        if (configuration := options.get("configuration")) is not None:
            await session.configure(configuration)
        live = await stack.enter_async_context(session.using())
        self._sandbox, self._composition = live.sandbox, session.composition
        self._check_instructions()
        self._servers = TurnServers(live.servers, self._adapter, self._progress)
        secrets = [self._env[name] for name in options.get("secret_env") or () if name in self._env]
        for secret in secrets:
            live.gate.add_secret(secret)
        self._progress.redaction = Redaction(live.gate.redact, secrets)
        self._home = AgentHome(live, self._agent, self._adapter)
        await self._home.inspect()
        self._route = route = await stack.enter_async_context(
            live.gate.credential_route(
                live.sandbox,
                upstream.base_url,
                upstream.key,
                api=upstream.dialect,
                trusted=upstream.trusted,
                watcher=self._watcher,
                list_models=False,
                reuse=self._home.last_route,
            )
        )
        if files := options.get("files"):
            await session.files.write_all(files)
            await self._home.inspect()
        return Endpoint(upstream.name, upstream.api, route.base_url, route.placeholder)

    def _instructions(self, forbidden: Sequence[str]) -> str:
        skills = {skill_path(skill, self._composition): skill for skill in self._composition.skills}
        return instructions(self._options.get("system_prompt") or "", skills, forbidden)

    def _check_instructions(self) -> None:
        limit = self._adapter.instruction_bytes
        if limit and len(self._instructions([*self._composition.disabled_tools]).encode()) > limit:
            message = f"The agent `{self._agent}` takes {limit} bytes of system prompt and skill list at most."
            raise UnsupportedBase(message, param="system_prompt")

    async def _set_up(self, endpoint: Endpoint) -> Setup:
        composition, home = self._composition, self._home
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
            model=endpoint,
            servers=servers,
            instructions=self._instructions(disabled.instructed),
            blocked=self._adapter.blockable.intersection(disabled.blocked),
            conversation=str(uuid4()),
            max_steps=self._max_steps,
        )

    def _wanted_conversation(self) -> str | None:
        resume, record = self._options.get("resume"), self._home.record
        if resume is True or resume is None:
            return record.conversation if record else None
        return resume or None

    async def _attempt(self, setup: Setup, lost: str | None = None) -> None:
        if not re.match(CONVERSATION_ID, setup.conversation):
            raise ConversationLost
        home, progress = self._home, self._progress
        before = ClientInputs(home.record, setup, self._composition, self._env)
        client = await home.take(before) or await ClientProcess.start(
            self._sandbox, self._adapter.launch(setup), setup.scratch, self._env
        )
        client.model_calls = self._watcher.calls
        try:
            async with client.supervised():
                reported = await self._converse(setup, client, lost) or await self._unfinished(client)
            progress.settle(self._watcher.outcome(reported))
        finally:
            for answer in self._watcher.answers:
                progress.count(answer.usage)
            if progress.outcome == Finished("completed") and self._adapter.stays and home.record:
                resumed = replace(setup, conversation=home.record.conversation, resume=True)
                home.keep(KeptClient(client, replace(before, record=home.record, setup=resumed), self._route))
            else:
                await uninterrupted(client.aclose())

    async def _converse(self, setup: Setup, client: ClientProcess, lost: str | None) -> Finished | None:
        async with aclosing(self._adapter.converse(setup, self._prompt, client)) as events:
            async for event in events:
                match event:
                    case Finished():
                        return event
                    case Conversation(id=conversation):
                        await self._home.remember(conversation)
                        event = Conversation(conversation, setup.resume, lost)
                    case Usage():
                        if not self._adapter.overheard:
                            self._progress.count(event)
                        continue
                    case ToolCall():
                        event = self._servers.as_configured(event)
                await self._progress.emit(event)
        return None

    async def _unfinished(self, client: ClientProcess) -> Finished:
        errors = await client.errors()
        if lack := await self._home.missing_runtime():
            return Finished.failed(lack, UnsupportedBase.code)
        ending = await self._sandbox.explain_exit(await client.process.wait())
        return Finished.failed(f"The agent `{self._agent}` {ending}" + (f": {errors}" if errors else "."))


def _notices(skipped: Sequence[Finding]) -> Iterator[Notice]:
    for finding in skipped[:_MOST_NOTICES]:
        where = f"{finding.plugin}: {finding.path}" if finding.plugin else finding.path
        yield Notice(f"{where} was skipped: {finding.reason}")
    if len(skipped) > _MOST_NOTICES:
        yield Notice(f"{len(skipped) - _MOST_NOTICES} more were skipped; the session's report lists them.")
