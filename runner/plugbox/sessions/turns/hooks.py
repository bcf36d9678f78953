"""Runs the plugins' hooks in the sandbox, each confined as its plugin."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from plugbox.agents.events import Finished, Notice, Text
from plugbox.agents.tool_rules import COMMON_TOOLS, Rule, listed_names
from plugbox.agents.verdicts import Verdict, combine, read_verdict
from plugbox.errors import JobFailed, PlugboxError
from plugbox.plugins.formats.placeholders import hook_process
from plugbox.plugins.model import Hook
from plugbox.sandbox import layout
from plugbox.sandbox.guest import clients
from plugbox.sandbox.identity import PluginIdentity
from plugbox.sessions.commands import run_command
from plugbox.sessions.turns.context import TurnContext
from plugbox.sessions.turns.dialogue import Dialogue
from plugbox.sessions.turns.progress import TurnProgress
from plugbox.sessions.turns.slot import AgentSlot
from plugbox.sessions.turns.transcript import TurnTranscript
from plugbox.tasks import Tasks, within

BLOCKED = "blocked_by_hook"
TOOL_EVENTS = ("PreToolUse", "PostToolUse", "PostToolUseFailure")
_SECONDS = 600
_PROMPT_SECONDS = 30
_MATCH_SECONDS = 10
#: How long the end of a turn waits for the hooks that run in the background.
_BACKGROUND_SECONDS = 5
_MOST_MATCHES = 4096


class Hooks:
    """The hooks of one turn."""

    def __init__(self, context: TurnContext, progress: TurnProgress, *, may_halt: bool) -> None:
        """Without `may_halt`, a hook that wants to end the turn only blocks its action."""
        self._context, self._progress, self._may_halt = context, progress, may_halt
        #: The `session_id` that hooks are given.
        self.conversation = ""
        self._by_event: dict[str, list[Hook]] = {}
        for hook in context.composition.hooks:
            self._by_event.setdefault(hook.event, []).append(hook)
        self._tasks = Tasks()
        self._background: list[asyncio.Task[Verdict]] = []

    def __contains__(self, event: str) -> bool:
        return event in self._by_event

    def may_match(self, names: Sequence[str]) -> bool:
        """False if no hook can be about the tool with these names."""
        matchers = (listed_names(hook.matcher) for event in TOOL_EVENTS for hook in self._by_event.get(event, ()))
        return any(not listed or not listed.isdisjoint(names) for listed in matchers)

    async def fire(
        self, event: str, names: Sequence[str], fields: Mapping[str, Any], transcript: TurnTranscript | None = None
    ) -> Verdict:
        """Run the hooks that match any of `names`, all at once. One that says so ends the turn."""
        chosen = []
        for hook in self._by_event.get(event, ()):
            if (
                hook.condition
                and event in TOOL_EVENTS
                and not Rule.parse(hook.condition).touches(names, fields["tool_input"])
            ):
                continue
            if matched := await self._matched(hook, names) if names else [""]:
                chosen.append((hook, {**fields, "tool_name": matched[0]} if event in TOOL_EVENTS else fields))
        if transcript:
            for plugin in {hook.plugin for hook, _ in chosen}:
                await self._write_transcript(plugin, transcript, fields)
        self._background += [self._tasks.start(self._run(*each)) for each in chosen if each[0].background]
        running = [self._tasks.start(self._run(*each)) for each in chosen if not each[0].background]
        verdict = combine(await asyncio.gather(*running))
        if verdict.halted and not event.endswith("Stop"):
            if self._may_halt:
                self._progress.end(Finished.failed(verdict.halted, BLOCKED))
            return replace(verdict, blocked=verdict.halted)
        return verdict

    async def until_stop(
        self, dialogue: Dialogue, outcome: Finished, agent: Sequence[str] = (), **fields: Any
    ) -> Finished:
        """Prompt the client again for as long as a hook keeps it from stopping. `agent` names a sub-agent."""
        event, transcript = "SubagentStop" if agent else "Stop", dialogue.progress.transcript
        fields["stop_hook_active"] = False
        while outcome.status == "completed" and event in self and transcript:
            verdict = await self.fire(event, agent, fields | {"last_assistant_message": transcript.answer}, transcript)
            if verdict.halted or not verdict.blocked:
                break
            await dialogue.progress.emit(Text("\n\n"))
            await dialogue.progress.emit(Notice(f"The agent goes on. {verdict.blocked}"))
            fields["stop_hook_active"] = True
            outcome = await dialogue.ask(verdict.blocked)
        return outcome

    async def limitations(self) -> AsyncIterator[Notice]:
        """Name each hook that is about tools of the client's own, where it cannot see them."""
        adapter, agent = self._context.adapter, self._context.agent
        for hook in (hook for event in TOOL_EVENTS for hook in self._by_event.get(event, ())):
            tools = await self._matched(hook, COMMON_TOOLS)
            if hook.event in adapter.hook_events:
                tools = [] if "Bash" in tools else [tool for tool in tools if tool in adapter.lacks - {"Write"}]
            if tools:
                yield Notice(f"{_title(hook)} cannot fire for {', '.join(tools)} on the agent `{agent}`.")

    async def wait_for_background(self) -> None:
        if self._background and not await within(_BACKGROUND_SECONDS, asyncio.wait(self._background)):
            await self._progress.emit(Notice("A hook that ran in the background was ended with the turn."))

    async def aclose(self) -> None:
        await self._tasks.aclose()

    async def _matched(self, hook: Hook, names: Sequence[str]) -> list[str]:
        """Those of `names` that its matcher takes. One that cannot be judged takes all, since it may be a guard."""
        if (listed := listed_names(hook.matcher)) is not None:
            return [name for name in names if not listed or name in listed]
        live, key = self._context.live, (hook.matcher, tuple(names))
        cache = AgentSlot.of(live).matches
        if (found := cache.get(key)) is None:
            try:
                found = await live.sandbox.ask(clients.search, hook.matcher, list(names), seconds=_MATCH_SECONDS)
            except JobFailed:
                await self._progress.emit(Notice(f"{_title(hook)} has a matcher that cannot be used, so it fires."))
                found = b"1" * len(names)
            if len(cache) < _MOST_MATCHES:
                cache[key] = found
        return [name for name, flag in zip(names, found, strict=False) if flag == ord("1")]

    async def _write_transcript(self, plugin: str, transcript: TurnTranscript, fields: Mapping[str, Any]) -> None:
        """A plugin cannot read the client's own, so it gets a copy of this turn's part."""
        live, identity = self._context.live, PluginIdentity.of(self._context.plugin(plugin))
        files = {_transcript_path(plugin, fields): live.gate.redact(transcript.lines())}
        await live.sandbox.ask(clients.stage, [], files, {}, {}, identity=identity)

    async def _run(self, hook: Hook, fields: Mapping[str, Any]) -> Verdict:
        live, plugin = self._context.live, self._context.plugin(hook.plugin)
        argv, env = hook_process(hook, plugin, self._context.places(plugin))
        event = {
            "session_id": self.conversation,
            "transcript_path": _transcript_path(hook.plugin, fields),
            "cwd": layout.WORKSPACE,
            "permission_mode": "bypassPermissions",
            "hook_event_name": hook.event,
            **fields,
        }
        stdin = live.gate.redact(msgspec.json.encode(event).decode()).encode()
        seconds = hook.timeout or (_PROMPT_SECONDS if hook.event == "UserPromptSubmit" else _SECONDS)
        try:
            done = await run_command(
                live.sandbox, argv, stdin, env, layout.WORKSPACE, seconds, PluginIdentity.of(plugin)
            )
            ended = await live.sandbox.explain_exit(done.status)
        except PlugboxError as error:
            if live.sandbox.cause is not None:  # The turn is over, but a remote server would still take the call.
                return Verdict(blocked=f"{_title(hook)} gave no answer. {error.message}")
            verdict = Verdict(message=f"{error.message} That stops nothing.")
        else:
            stdout, stderr = (output.decode(errors="replace") for output in (done.stdout, done.stderr))
            timed_out = Verdict(message=f"It took over {seconds:g} s and was ended, which stops nothing.")
            verdict = timed_out if done.timed_out else read_verdict(hook.event, done.status, stdout, stderr, ended)
        if verdict.message:
            await self._progress.emit(Notice(f"{_title(hook)}: {verdict.message}"))
        blocked, halted = (text and f"{_title(hook)} says: {text}" for text in (verdict.blocked, verdict.halted))
        return replace(verdict, blocked=blocked, halted=halted)


def _title(hook: Hook) -> str:
    return f"The {hook.event} hook of {hook.plugin}"


def _transcript_path(plugin: str, fields: Mapping[str, Any]) -> str:
    return f"{layout.plugin_temp(plugin)}/transcript{fields.get('agent_id', '')}.jsonl"
