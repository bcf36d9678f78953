"""Runs a client's own terminal interface. Its prompts do not pass the worker, so its hooks report them."""

import re
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from msgspec.structs import replace

from plugbox.agents.adapter import Chat, Setup
from plugbox.agents.events import Finished, Notice, Text
from plugbox.errors import InvalidInput, UnsupportedBase
from plugbox.plugins.model import Command, Skill
from plugbox.sandbox.process import Process
from plugbox.sessions.turns.agent_home import CONVERSATION_ID
from plugbox.sessions.turns.context import TurnSession
from plugbox.sessions.turns.dialogue import DAMAGED
from plugbox.sessions.turns.hook_socket import HookInput, hook_command
from plugbox.sessions.turns.options import TurnOptions
from plugbox.sessions.turns.progress import TurnProgress
from plugbox.sessions.turns.transcript import TurnTranscript
from plugbox.sessions.turns.work import TurnWork

_PROMPT_EVENTS = ("SessionStart", "UserPromptSubmit", "UserPromptExpansion", "Stop")
#: The key as terminals send it: plain, or by kitty's or xterm's protocol.
_ENTER = re.compile(rb"[\r\n]|\x1b\[(?:13[;:\d]*u|27;\d+;13~)")
_FILE_NAME = r"\w[\w.:-]{0,200}"


class ChatWork(TurnWork):
    """A chat, which holds the session as one long turn. The user sees the model's errors, and there is no budget."""

    _interactive = True

    def __init__(
        self,
        session: TurnSession,
        options: TurnOptions,
        progress: TurnProgress,
        attach: Callable[[Process, Callable[[bytes], None]], Awaitable[int]],
    ) -> None:
        """`attach` joins the client to the user's terminal, reports each key, and returns the exit status."""
        super().__init__(session, options, progress)
        if not self._adapter.chats:
            raise UnsupportedBase(
                f"The agent `{self._agent}` cannot chat; codex, claude, goose and pi can.", param="agent"
            )
        self._attach = attach
        #: Whether the user has sent anything since the last prompt. The agent's shell can call the hook command too.
        self._entered = False
        self._transcript = TurnTranscript()
        #: The client's id of the conversation that the last prompt went to. The user can switch to another.
        self._conversation: str | None = None

    def _notices(self) -> Iterator[Notice]:
        yield from super()._notices()
        composition = self._context.composition
        if not self._adapter.hook_events:
            where = f"in a chat with the agent `{self._agent}`"
            for hook in composition.hooks:
                if hook.event in _PROMPT_EVENTS:
                    yield Notice(f"The {hook.event} hook of {hook.plugin} cannot fire {where}.")
            if composition.commands:
                yield Notice(f"Commands cannot run {where}. Use `plugbox run` for them.")

    async def _answer(self, setup: Setup) -> Finished:
        context, home = self._context, self._context.home
        setup, self._hook_id = self._wanted(setup) or (setup, setup.conversation)
        if not re.match(CONVERSATION_ID, setup.conversation):
            raise InvalidInput(f"{setup.conversation!r} is not the id of a conversation.", param="resume")
        self._hooks.conversation = self._hook_id
        asks = await hook_command(context.live.sandbox, "chat", self._on_hook, self._stack)
        self._setup = setup = replace(setup, chat=Chat(asks, self._commands()))
        await self._slot.take(None)
        if await home.stage(launch := self._adapter.launch(setup), setup):
            await self._progress.emit(DAMAGED)
        with await home.spawn(launch, context.env, terminal=True) as process:
            status = await self._attach(process, self._on_keys)
        if not self._adapter.hook_events and not status:
            await home.remember(setup, self._hook_id)
        if not status:
            return Finished("completed")
        cause = (
            await home.missing_runtime()
            or f"The agent `{self._agent}` {await context.live.sandbox.explain_exit(status)}."
        )
        return Finished.failed(cause)

    def _commands(self) -> dict[str, str]:
        composition = self._context.composition
        named: list[Command | Skill] = [*composition.skills, *composition.commands]
        described = {
            name: it.description
            for it in named
            for name in (it.name, f"{it.plugin}:{it.name}" if it.plugin else it.name)
        }
        return {name: text for name, text in described.items() if re.fullmatch(_FILE_NAME, name)}

    def _on_keys(self, keys: bytes) -> None:
        self._entered |= bool(_ENTER.search(keys))

    async def _on_hook(self, given: HookInput | None) -> dict[str, Any]:
        if not given:
            return _block("The prompt is too large for hooks to judge it.")
        if given.hook_event_name == "Stop":
            self._transcript.note(Text(answer := given.last_assistant_message or ""))
            fields = {"stop_hook_active": given.stop_hook_active, "last_assistant_message": answer}
            verdict = await self._hooks.fire("Stop", (), fields, self._transcript)
            if not verdict.blocked or verdict.halted:
                return {}
            self._transcript.prompted(verdict.blocked)
            return _block(verdict.blocked)
        entered, self._entered = self._entered, False
        self._transcript = TurnTranscript()
        self._transcript.prompted(given.prompt)
        added = "" if given.session_id == self._conversation else await self._enter(given.session_id)
        try:
            invoked = await self._find_command(given.prompt)
        except InvalidInput as error:
            return _block(error.message)
        if invoked and not entered:
            return _block("Only the user can run a command. If you typed it ahead, enter it again.")
        verdict, expanded = await self._submit(given.prompt, invoked)
        if verdict.blocked:
            return _block(verdict.blocked)
        if given.session_id != self._conversation and re.match(CONVERSATION_ID, given.session_id):
            self._conversation = given.session_id
            await self._context.home.remember(
                replace(self._setup, conversation=given.session_id), self._hooks.conversation
            )
        command = expanded and f"The user has run a command. Follow its text:\n\n{expanded}"
        context = "\n\n".join(filter(None, (added, verdict.context, command)))
        specific = {"hookEventName": given.hook_event_name, "additionalContext": context}
        return {"hookSpecificOutput": specific} if context else {}

    async def _enter(self, conversation: str) -> str:
        first = conversation == self._setup.conversation
        self._hooks.conversation = self._hook_id if first else conversation
        return await self._start_conversation(resumed=first and self._setup.resume)


def _block(reason: str) -> dict[str, Any]:
    return {"decision": "block", "reason": reason}
