"""Anthropic's Claude Code, through its stream of JSON in both directions."""

import json
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import yaml

from plugbox.agents.adapter import TOOL_SECONDS, Adapter, Chat, ClientStreams, ConversationLost, Launch, Setup
from plugbox.agents.content import content_text
from plugbox.agents.events import Conversation, Event, Finished, Notice, Reasoning, Text, ToolResult
from plugbox.sandbox import layout

#: Its others need a person, work on after the turn, or reach the web past the session's policy.
_OWN = frozenset({"Bash", "Read", "Edit", "Write", "Glob", "Grep", "NotebookEdit"})
_HEADLESS = (
    *("--print", "--input-format=stream-json", "--output-format=stream-json", "--verbose"),
    *("--include-partial-messages", "--disable-slash-commands"),
)
_MISSING = ("No conversation found", "requires a valid session ID")


class Claude(Adapter):
    """The adapter for Claude Code."""

    commands = ("claude",)
    #: Where its install script has not run, the command is only a stub.
    natives = tuple(
        f"{packages}/claude-code-linux-{machine}/claude"
        for packages in ("../..", "../node_modules/@anthropic-ai")
        for machine in ("x64", "arm64")
    )
    install = "npm install -g @anthropic-ai/claude-code@2.1.358"
    apis = ("anthropic",)
    blockable = _OWN | {"WebSearch", "WebFetch", "Agent", "Task", "Skill"}
    hook_events = ("PreToolUse", "PostToolUse", "PostToolUseFailure")
    reserved = frozenset({"ide", "workspace"})
    stays = overheard = takes_images = chats = True

    def launch(self, setup: Setup) -> Launch:
        folder = setup.scratch
        # By default it deletes a conversation after 30 days.
        settings = {"skipDangerousModePermissionPrompt": True, "autoMemoryEnabled": False, "cleanupPeriodDays": 36500}
        hooks = {"hooks": setup.hooks(_OWN), "disableAllHooks": not (setup.hook_events or setup.chat)}
        return Launch(
            argv=(
                *(setup.program, *(() if setup.chat else _HEADLESS), "--dangerously-skip-permissions"),
                *("--setting-sources=user", "--strict-mcp-config", f"--mcp-config={folder}/mcp.json"),
                *(f"--append-system-prompt-file={folder}/instructions.md", "--system-prompt-snapshot=off"),
                *(f"--model={setup.model.name}", f"--tools={','.join(sorted(_OWN - setup.blocked))}"),
                f"--{'resume' if setup.resume else 'session-id'}={setup.conversation}",
            ),
            env={
                "CLAUDE_CONFIG_DIR": folder,
                "ANTHROPIC_BASE_URL": setup.model.origin,
                "ANTHROPIC_API_KEY": setup.model.key,
                "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
                "CLAUDE_CODE_DISABLE_LEGACY_MODEL_REMAP": "1",
                "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # The end of one would start a turn of its own.
                "CLAUDE_CODE_EAGER_FLUSH": "1",
                # In a chat, these would call GitHub, and spend requests that the user has not made.
                "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
                "CLAUDE_CODE_DISABLE_TERMINAL_TITLE": "1",
                "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false",
                "ENABLE_TOOL_SEARCH": "false",  # Else the model has to search for a server's tools.
                "MCP_CONNECTION_NONBLOCKING": "false",
                **dict.fromkeys(("MCP_TOOL_TIMEOUT", "CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT"), str(TOOL_SECONDS * 1000)),
            },
            files={
                **(_chat_files(setup, setup.chat) if setup.chat else {}),
                f"{folder}/settings.json": json.dumps(settings | hooks),
                f"{folder}/mcp.json": json.dumps({"mcpServers": setup.mcp_servers(alwaysLoad=True)}),
                f"{folder}/instructions.md": setup.instructions,
                # Without the workspace's settings, it would not read these either.
                f"{folder}/CLAUDE.md": f"@{layout.WORKSPACE}/CLAUDE.md\n@{layout.WORKSPACE}/AGENTS.md\n",
            },
            links={f"{folder}/projects": f"{setup.state}/projects"},
        )

    async def converse(self, setup: Setup, prompt: str, client: ClientStreams) -> AsyncGenerator[Event, None]:
        sources = [{"type": "base64", "media_type": each.media_type, "data": each.base64} for each in client.images]
        parts = [*({"type": "image", "source": source} for source in sources), {"type": "text", "text": prompt}]
        # `client_composed` keeps it from reading `/command` and `@file` in the text.
        message = {"role": "user", "content": parts if sources else prompt}
        client.send({"type": "user", "message": message, "client_composed": True})
        streamed: object = None
        announced = False
        async for line in client:
            match line:
                case {"type": "system", "subtype": "init"} if not announced:
                    announced = True
                    yield Conversation(setup.conversation)
                case {"type": "result", "errors": [str(text), *_]} if any(words in text for words in _MISSING):
                    raise ConversationLost
                case {"type": "result", "is_error": False}:
                    yield Finished("completed")
                case {"type": "result", "result": str(text)} | {"type": "result", "errors": [str(text), *_]}:
                    yield Finished.failed(text)
                case {"type": "stream_event", "event": {"type": "message_start", "message": {"id": streamed}}}:
                    pass
            for event in _events(setup, line, streamed):
                yield event


def _chat_files(setup: Setup, chat: Chat) -> dict[str, str]:
    """Answers to its first questions, and a file for each command, which it would otherwise refuse as unknown."""
    answers = {
        "hasCompletedOnboarding": True,
        "customApiKeyResponses": {"approved": [setup.model.key[-20:]], "rejected": []},
        "projects": {layout.WORKSPACE: {"hasTrustDialogAccepted": True}},
    }
    files = {f"{setup.scratch}/.claude.json": json.dumps(answers)}
    for name, description in chat.commands.items():
        head = yaml.safe_dump({"description": description, "disable-model-invocation": True})
        files[f"{setup.scratch}/commands/{name}.md"] = f"---\n{head}---\nFollow the command's text, which a hook adds."
    return files


def _events(setup: Setup, line: dict[str, Any], streamed: object) -> Iterator[Event]:
    match line:
        case {"type": "stream_event", "event": {"delta": {"type": "text_delta", "text": str(text)}}}:
            yield Text(text)
        case {"type": "stream_event", "event": {"delta": {"type": "thinking_delta", "thinking": str(text)}}}:
            yield Reasoning(text)
        case {"type": "system", "subtype": "api_retry"}:
            yield Notice(f"Trying the model again after: {line.get('error')}")
        case {"type": "assistant" | "user" as role, "message": {"content": list(parts)} as message}:
            # It words its own errors as an answer, and asks again without streaming after a stream that broke.
            unstreamed = role == "assistant" and message.get("model") != "<synthetic>" and message.get("id") != streamed
            for part in parts:
                match part:
                    case {"type": "text", "text": str(text)} if unstreamed:
                        yield Text(text)
                    case {"type": "tool_use", "id": str(call), "name": str(name)}:
                        yield setup.tool_call(call, name, part.get("input"), "mcp__")
                    case {"type": "tool_result", "tool_use_id": str(call)}:
                        output = text if isinstance(text := part.get("content"), str) else content_text(text)
                        yield ToolResult(call, output, part.get("is_error") is True)
