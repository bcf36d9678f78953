"""Goose, through `goose run`. Its ACP server reports a model's error as an answer."""

from collections.abc import AsyncGenerator, Iterator
from typing import Any

import yaml

from plugbox.agents.adapter import (
    ARGUMENT_BYTES,
    TOOL_SECONDS,
    Adapter,
    ClientStreams,
    ConversationLost,
    Launch,
    ModelEndpoint,
    Setup,
)
from plugbox.agents.content import content_text, plain_prompt
from plugbox.agents.events import Conversation, Event, Finished, Reasoning, Text, ToolResult
from plugbox.sandbox import layout

_DEVELOPER = frozenset({"shell", "edit", "write", "tree", "read_image"})
_EXTENSIONS_OFF = (
    *("analyze", "apps", "chatrecall", "code_execution", "extensionmanager", "orchestrator", "scheduler", "skills"),
    *("summarize", "summon", "todo", "tom"),
)
# A resumed conversation uses the extensions that are stored with it, and those of the config only if there are none.
_RESET = """UPDATE sessions SET extension_data = json_remove(extension_data, '$."enabled_extensions.v0"')"""


class Goose(Adapter):
    """The adapter for Goose."""

    commands = ("goose", "goose-binary-linux-x64", "goose-binary-linux-arm64")
    install = "npm install -g @aaif/goose-binary-linux-$(node -p process.arch)@1.52.0"
    apis = ("chat", "responses", "anthropic")
    blockable = _DEVELOPER
    lacks = frozenset({"Read", "Glob", "Grep"})
    overheard = chats = True
    autoloaded = (f"{layout.WORKSPACE}/.agents/plugins",)
    # Every file that Goose would take instructions from is expanded as a template.
    instruction_bytes = ARGUMENT_BYTES
    reserved = frozenset({*_EXTENSIONS_OFF, "developer", "platform"})

    def launch(self, setup: Setup) -> Launch:
        tools = sorted(_DEVELOPER - setup.blocked)
        extensions: list[dict[str, Any]] = [
            {"name": "developer", "type": "platform", "enabled": bool(tools), "available_tools": tools},
            *({"name": name, "type": "platform", "enabled": False} for name in _EXTENSIONS_OFF),
            *(
                {"name": name, "type": "stdio", "enabled": True, "cmd": command, "args": args, "timeout": TOOL_SECONDS}
                for name, (command, *args) in ((server.name, server.argv) for server in setup.servers)
            ),
        ]
        config = {
            "extensions": {extension["name"]: extension for extension in extensions},
            "plugins": {path: {"enabled": False} for path in setup.autoloaded},
        }
        return Launch(
            argv=(
                setup.program,
                *(["session"] if setup.chat else ["run", "--quiet", "--output-format=stream-json", "--instructions=-"]),
                *(f"--name={setup.conversation}", *(["--resume"] if setup.resume else [])),
                f"--provider={'anthropic' if setup.model.api == 'anthropic' else 'openai'}",
                *(f"--model={setup.model.name}", f"--max-turns={setup.max_steps}", f"--system={setup.instructions}"),
            ),
            env={
                "GOOSE_PATH_ROOT": setup.scratch,
                "GOOSE_MODE": "auto",
                "GOOSE_DISABLE_KEYRING": "1",
                "GOOSE_DISABLE_SESSION_NAMING": "true",
                "GOOSE_TELEMETRY_OFF": "1",
                "GOOSE_TOOL_PAIR_SUMMARIZATION": "false",  # Its requests would use up the step budget.
                **_provider(setup.model),
            },
            files={f"{setup.scratch}/config/config.yaml": yaml.safe_dump(config)},
            links={f"{setup.scratch}/data/sessions": f"{setup.state}/sessions"},
            sql={f"{setup.state}/sessions/sessions.db": _RESET} if setup.resume else {},
        )

    async def converse(self, setup: Setup, prompt: str, client: ClientStreams) -> AsyncGenerator[Event, None]:
        client.write(plain_prompt(prompt).encode())
        client.write_eof()
        # Goose is silent until the model answers. Only a missing conversation makes it exit before that.
        announced = not setup.resume
        if announced:
            yield Conversation(setup.conversation)
        outcome = Finished("completed")
        async for line in client:
            if not announced:
                announced = True
                yield Conversation(setup.conversation)
            match line:
                case {"type": "message", "message": {"content": list(parts), "metadata": dict(metadata)} as message}:
                    if message.get("role") == "assistant":
                        outcome = _outcome(parts, metadata) or outcome
                    for part in parts:
                        for event in _events(setup, part, from_model="inference" in metadata):
                            yield event
                case {"type": "error", "error": str(text)}:
                    yield Finished.failed(text)
                case {"type": "complete"}:
                    yield outcome
        if not announced and "No session found" in await client.errors():
            raise ConversationLost


def _provider(model: ModelEndpoint) -> dict[str, str]:
    if model.api == "anthropic":
        return {"ANTHROPIC_HOST": model.origin, "ANTHROPIC_API_KEY": model.key}
    # With its default path, Goose picks the API by the model's name. The slash makes this one differ from it.
    path = "v1/responses" if model.api == "responses" else "/v1/chat/completions"
    return {"OPENAI_HOST": model.origin, "OPENAI_BASE_PATH": path, "OPENAI_API_KEY": model.key}


def _outcome(parts: list[Any], metadata: dict[str, Any]) -> Finished | None:
    """How the turn ends if this is the last message. Goose words its own troubles as the assistant's text."""
    if metadata.get("outputTokenLimitReached"):
        return Finished("incomplete", "max_output_tokens")
    if "inference" in metadata:
        return Finished("completed")
    match parts:
        case [{"type": "text", "text": str(text)}, *_] if "maximum number of actions" in text:
            return Finished("incomplete", "max_steps")
        case [{"type": "text", "text": str(text)} | {"type": "error", "message": str(text)}, *_]:
            return Finished.failed(text, "provider_error")
    return None


def _events(setup: Setup, part: object, from_model: bool) -> Iterator[Event]:
    match part:
        case {"type": "text", "text": str(text)} if from_model:
            yield Text(text)
        case {"type": "thinking", "thinking": str(text)}:
            yield Reasoning(text)
        case {"type": "toolRequest", "id": str(call), "toolCall": {"value": {"name": str(name)} as value}}:
            yield setup.tool_call(call, name, value.get("arguments"))
        case {"type": "toolResponse", "id": str(call), "toolResult": {"value": dict(value)}}:
            yield ToolResult(call, content_text(value.get("content")), value.get("isError") is True)
        case {"type": "toolResponse", "id": str(call), "toolResult": {"error": str(text)}}:
            yield ToolResult(call, text, is_error=True)
