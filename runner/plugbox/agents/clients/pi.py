"""Pi, through its RPC mode."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

from plugbox.agents.adapter import TOOL_SECONDS, Adapter, ClientStreams, ConversationLost, Launch, ModelEndpoint, Setup
from plugbox.agents.clients.node import NODE, node_command
from plugbox.agents.clients.pi_hooks import hooks_extension
from plugbox.agents.content import content_text, plain_prompt
from plugbox.agents.events import Conversation, Event, Finished, Notice, Reasoning, Text, ToolResult

#: As Pi's library for models calls them, which Oh My Pi and DeepSeek Harness also use.
API_NAMES = {"chat": "openai-completions", "responses": "openai-responses", "anthropic": "anthropic-messages"}
#: Pi's own providers. They know their models' context windows, reasoning levels and input types.
_CATALOGUES = {"responses": "openai", "anthropic": "anthropic"}
_RESOURCE_TOOLS = ("list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource")


class Pi(Adapter):
    """The adapter for Pi."""

    commands = ("pi",)
    install = "npm install -g @earendil-works/pi-coding-agent@1.11.0"
    runtime = NODE
    apis = ("chat", "responses", "anthropic")
    blockable = frozenset({"read", "bash", "edit", "write", "grep", "find", "ls", *_RESOURCE_TOOLS})
    lacks = frozenset({"Glob", "Grep"})
    hook_events = ("PreToolUse", "PostToolUse", "PostToolUseFailure")
    stays = overheard = takes_images = chats = True

    def launch(self, setup: Setup) -> Launch:
        model, folder = setup.model, setup.scratch
        route = {"baseUrl": model_url(model), "apiKey": model.key}
        providers: dict[str, Any] = {"plugbox": route | {"api": API_NAMES[model.api], "models": [model_entry(setup)]}}
        if catalogue := _CATALOGUES.get(model.api):
            providers[catalogue] = route
        servers = setup.mcp_servers(exposure="direct", timeout=TOOL_SECONDS)
        command, files = node_command(setup)
        if hooked := setup.hook_events or setup.chat:
            files[f"{folder}/hooks.js"] = hooks_extension(setup)
        mode = ("--provider", catalogue or "plugbox", "--model", model.name) if setup.chat else ("--mode", "rpc")
        return Launch(
            argv=(
                *(*command, *mode, "--offline", "--no-approve", "--agent-dir", folder),
                *("--no-extensions", "--extension", "builtin:mcp", "--no-skills", "--no-prompt-templates"),
                *("--no-themes", "--session-dir", f"{setup.state}/sessions", "--session-id", setup.conversation),
                *(("--exclude-tools", ",".join(sorted(setup.blocked))) if setup.blocked else ()),
                *(("--extension", f"{folder}/hooks.js") if hooked else ()),
            ),
            files=files
            | {
                f"{folder}/models.json": json.dumps({"providers": providers}),
                f"{folder}/mcp.json": json.dumps({"mcpServers": servers}),
                # Warming would call the model between turns.
                f"{folder}/settings.json": json.dumps({"cacheWarming": "off", "transport": "sse"}),
                f"{folder}/APPEND_SYSTEM.md": setup.instructions,
            },
        )

    async def converse(self, setup: Setup, prompt: str, client: ClientStreams) -> AsyncGenerator[Event, None]:
        if not client.warm:
            await check_conversation(setup, client)
            # Unlike `--model`, this takes the name as it is, and never a similar one.
            for provider in filter(None, (_CATALOGUES.get(setup.model.api), "plugbox")):
                answer = await ask(client, "set_model", provider=provider, modelId=setup.model.name)
                if "error" not in answer:
                    break
            else:
                yield Finished.failed(f"Pi refused the model: {answer['error']}")
        async for event in prompt_events(setup, prompt, client, "agent_settled"):
            yield event


async def check_conversation(setup: Setup, client: ClientStreams) -> None:
    """Pi opens a conversation that it does not have as an empty one."""
    match await ask(client, "get_state"):
        case {"data": {"messageCount": 0}} if setup.resume:
            raise ConversationLost


async def prompt_events(
    setup: Setup, prompt: str, client: ClientStreams, last: str, joint: str = "__"
) -> AsyncIterator[Event]:
    """One prompt's events. `last` is the type of the line that ends them, and `joint` is in MCP tools' names."""
    images = [{"type": "image", "data": each.base64, "mimeType": each.media_type} for each in client.images]
    client.send({"type": "prompt", "message": plain_prompt(prompt)} | ({"images": images} if images else {}))
    yield Conversation(setup.conversation)
    outcome = Finished.failed("The agent ended the turn without an answer.")
    async for line in client:
        match line:
            case {"type": "response", "success": False, "error": str(text)}:
                yield Finished.failed(f"The agent refused the prompt: {text}")
            case {"type": "message_end", "message": {"role": "assistant"} as message}:
                outcome = _outcome(message)
            case {"type": kind} if kind == last and line.get("isTerminal") is not False:
                yield outcome
        for event in _events(setup, line, joint):
            yield event


def model_entry(setup: Setup) -> dict[str, object]:
    return {"id": setup.model.name, "input": ["text", "image"] if setup.vision else ["text"]}


def model_url(model: ModelEndpoint) -> str:
    return model.origin if model.api == "anthropic" else model.base_url


async def ask(client: ClientStreams, command: str, **fields: str) -> dict[str, Any]:
    """The response, or nothing if Pi ends first."""
    client.send({"type": command, **fields})
    async for line in client:
        if line.get("command") == command:
            return line
    return {}


def _outcome(message: dict[str, Any]) -> Finished:
    """How the turn ends if this is the model's last message."""
    match message.get("stopReason"):
        case "error" | "aborted":
            return Finished.failed(str(message.get("errorMessage") or "The request was aborted."), "provider_error")
        case "length":
            return Finished("incomplete", "max_output_tokens")
    return Finished("completed")


def _events(setup: Setup, line: dict[str, Any], joint: str) -> Iterator[Event]:
    match line:
        case {"assistantMessageEvent": {"type": "text_delta", "delta": str(text)}}:
            yield Text(text)
        case {"assistantMessageEvent": {"type": "thinking_delta", "delta": str(text)}}:
            yield Reasoning(text)
        case {"type": "tool_execution_start", "toolCallId": str(call), "toolName": str(name)}:
            yield setup.tool_call(call, name, line.get("args"), "mcp__", joint)
        case {"type": "tool_execution_end", "toolCallId": str(call), "result": dict(result)}:
            yield ToolResult(call, content_text(result.get("content")), line.get("isError") is True)
        case {"type": "auto_retry_start", "errorMessage": str(text)}:
            yield Notice(f"Trying the model again after: {text}")
