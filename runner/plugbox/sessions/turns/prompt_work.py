"""Runs a turn: gives the client one prompt, and keeps it for the next turn."""

import re
from base64 import b64encode
from collections.abc import Iterator

from msgspec.structs import replace

from plugbox.agents.adapter import ConversationLost, PromptImage, Setup
from plugbox.agents.events import Conversation, Finished, Notice
from plugbox.agents.instructions import with_context
from plugbox.agents.verdicts import Verdict
from plugbox.errors import InvalidInput
from plugbox.sandbox import layout
from plugbox.sessions.turns.context import TurnSession
from plugbox.sessions.turns.dialogue import Dialogue
from plugbox.sessions.turns.hooks import BLOCKED
from plugbox.sessions.turns.options import TurnOptions
from plugbox.sessions.turns.progress import TurnProgress
from plugbox.sessions.turns.slot import ClientInputs
from plugbox.sessions.turns.transcript import TurnTranscript
from plugbox.sessions.turns.work import TurnWork

#: How each format begins. A file's name often has the wrong one, and providers refuse a wrong media type.
_IMAGE_START = re.compile(rb"(?s)(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF.{4}WEBP)")


class PromptWork(TurnWork):
    """The background half of a `Turn`."""

    def __init__(self, session: TurnSession, prompt: str, options: TurnOptions, progress: TurnProgress) -> None:
        super().__init__(session, options, progress)
        self._prompt = prompt
        self._dialogue: Dialogue | None = None
        self._submitted: tuple[Verdict, str] | None = None

    async def _prepare(self) -> None:
        await super()._prepare()
        self._invoked, files = await self._find_command(self._prompt), self._session.files
        if contents := self._options.get("files"):
            await files.write_all(contents)
            await self._context.home.inspect()
        self._images = [_image(path, await files.read(path)) for path in self._options.get("images") or ()]
        if "Stop" in self._hooks:
            self._progress.transcript = TurnTranscript()
        self._stack.push_async_callback(self._release_client)

    def _notices(self) -> Iterator[Notice]:
        yield from super()._notices()
        if self._images and not self._adapter.takes_images:
            yield Notice(f"The agent `{self._agent}` cannot be given images, so it gets their paths.")

    async def _answer(self, setup: Setup) -> Finished:
        """Continue the conversation that the caller wants, or else start one."""
        setup = replace(setup, vision=bool(self._images))
        if wanted := self._wanted(setup):
            try:
                return await self._converse(*wanted)
            except ConversationLost:
                self._session.log.info("conversation_lost", agent=self._agent)
        return await self._converse(setup, setup.conversation, lost=wanted[0].conversation if wanted else None)

    async def _converse(self, setup: Setup, hook_id: str, lost: str | None = None) -> Finished:
        context, hooks, slot = self._context, self._hooks, self._slot
        hooks.conversation, started = hook_id, (hook_id, context.composition.hooks)
        added = "" if slot.started == started else await self._start_conversation(resumed=setup.resume)
        verdict, expanded = self._submitted = self._submitted or await self._submit(self._prompt, self._invoked)
        if verdict.blocked:
            return Finished.failed(verdict.blocked, BLOCKED)

        async def opened(resumable: Setup) -> None:
            slot.started = started
            await context.home.remember(resumable, hook_id)
            await self._progress.emit(Conversation(resumable.conversation, setup.resume, lost))

        dialogue = Dialogue(context, setup, self._progress, self._watcher, self._servers.as_configured, opened)
        self._dialogue, dialogue.client = dialogue, await slot.take(self._inputs(setup))
        prompt = with_context(expanded or self._prompt, added, verdict.context)
        return await hooks.until_stop(dialogue, await dialogue.ask(prompt, self._images))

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


def _image(path: str, data: bytes) -> PromptImage:
    if not (found := _IMAGE_START.match(data)):
        raise InvalidInput(f"`{path}` is not a PNG, JPEG, GIF or WebP image.", param="images")
    return PromptImage(f"{layout.WORKSPACE}/{path}", f"image/{found.lastgroup}", b64encode(data).decode())
