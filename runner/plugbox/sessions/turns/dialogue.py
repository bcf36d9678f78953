"""Gives prompts to a client in one conversation, and turns what it does into a turn's events."""

import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing

from msgspec.structs import replace

from plugbox.agents.adapter import ConversationLost, PromptImage, Setup
from plugbox.agents.events import Conversation, Finished, Notice, ToolCall, Usage
from plugbox.agents.process import ClientProcess
from plugbox.errors import UnsupportedBase
from plugbox.sessions.turns.agent_home import CONVERSATION_ID
from plugbox.sessions.turns.context import TurnContext
from plugbox.sessions.turns.progress import TurnProgress
from plugbox.sessions.turns.watcher import ModelWatcher
from plugbox.tasks import uninterrupted

DAMAGED = Notice("A saved conversation was damaged. What cannot be read is left out.")


class Dialogue:
    """One conversation during one turn. It starts the client when none is running; close it to end the client."""

    def __init__(
        self,
        context: TurnContext,
        setup: Setup,
        progress: TurnProgress,
        watcher: ModelWatcher,
        as_configured: Callable[[ToolCall], ToolCall],
        on_open: Callable[[Setup], Awaitable[None]] | None = None,
    ) -> None:
        """`on_open` is called once the conversation has its id, with the setup that would continue it."""
        self._context, self.progress, self._watcher, self._as_configured = context, progress, watcher, as_configured
        self._on_open, self._opened = on_open, False
        #: How the client is started for the next prompt.
        self.setup = setup
        #: A running client that can take the next prompt.
        self.client: ClientProcess | None = None

    async def ask(self, prompt: str, images: Sequence[PromptImage] = ()) -> Finished:
        """Run one prompt to its end. Raises `ConversationLost` if the client cannot continue the conversation."""
        if not re.match(CONVERSATION_ID, self.setup.conversation):
            raise ConversationLost
        if images and not self._context.adapter.takes_images:
            prompt, images = "\n".join([prompt, "\nAttached images:", *(image.path for image in images)]), ()
        if self.progress.transcript:
            self.progress.transcript.prompted(prompt)
        damaged = False if self.client else await self._start()
        client = self.client
        assert client
        self._watcher.client, client.model_calls, client.images = client, self._watcher.calls, images
        resumes, reusable = self.setup.resume and not self._opened, False
        try:
            async with client.supervised():
                reported = await self._converse(client, prompt)
                outcome = self._watcher.outcome(reported or await self._explain_exit(client))
            if resumes and outcome.error and not self._watcher.asked and (damaged or (reported and not self._opened)):
                await self.progress.emit(Notice(f"The saved conversation may be damaged. {outcome.error.message}"))
                raise ConversationLost
            reusable = client.warm = outcome.status == "completed" and self._context.adapter.stays
            return outcome
        finally:
            if not reusable:
                await uninterrupted(self.aclose())

    async def aclose(self) -> None:
        if client := self.client:
            self.client = None
            await client.aclose()

    async def _start(self) -> bool:
        """Returns whether the saved conversation was damaged."""
        context = self._context
        launch = context.adapter.launch(self.setup)
        if damaged := await context.home.stage(launch, self.setup):
            await self.progress.emit(DAMAGED)
        self.client = ClientProcess(
            await context.home.spawn(launch, context.env), context.live.sandbox.limits.message_bytes
        )
        return damaged

    async def _converse(self, client: ClientProcess, prompt: str) -> Finished | None:
        adapter = self._context.adapter
        async with aclosing(adapter.converse(self.setup, prompt, client)) as events:
            async for event in events:
                match event:
                    case Finished():
                        return event
                    case Conversation(id=conversation):
                        self.setup = replace(self.setup, conversation=conversation, resume=True)
                        first, self._opened = not self._opened, True
                        if self._on_open and first:
                            await self._on_open(self.setup)
                    case Usage():
                        if not adapter.overheard:
                            self.progress.count(event)
                    case ToolCall():
                        await self.progress.emit(self._as_configured(event))
                    case _:
                        await self.progress.emit(event)
        return None

    async def _explain_exit(self, client: ClientProcess) -> Finished:
        context = self._context
        errors = await client.errors()
        if missing := await context.home.missing_runtime():
            return Finished.failed(missing, UnsupportedBase.code)
        ending = await context.live.sandbox.explain_exit(await client.process.wait())
        return Finished.failed(f"The agent `{context.agent}` {ending}" + (f": {errors}" if errors else "."))
