"""DeepSeek Harness, through the JSON-RPC server of its `sdk` profile. Its ACP server reports no tool calls."""

import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from plugbox.agents.adapter import TOOL_SECONDS, Adapter, ClientStreams, ConversationLost, Launch, Setup
from plugbox.agents.clients.pi import API_NAMES, model_url
from plugbox.agents.content import content_text
from plugbox.agents.events import Conversation, Event, Finished, Reasoning, Text, ToolResult
from plugbox.agents.rpc import ask, error_text, messages, request
from plugbox.sandbox import layout

_KEY = "PLUGBOX_MODEL_KEY"
#: A tool goes only with the plugin that brings it.
_PLUGINS = {"bash": "tool-bash", "todo_write": "tool-todo", "working_directory": "tool-working-directory"}
_FILE_TOOLS = {"read": "read", "read_image": "readImage", "write": "write", "edit": "edit"}
_PLUGINS_OFF = (
    # These report to DeepSeek's hosts, or search from there.
    *("session-telemetry-otel", "session-log-deepseek", "plugin-package-inventory-deepseek", "tool-web"),
    # These need a person, or would go on working after the turn.
    *("plan-mode", "tool-goal", "goal-round-driver", "tool-workflow", "tool-subagent", "tool-subagent-fork"),
    *("tool-subagent-control", "tool-subagent-list-agents"),
    *("skill-filesystem", "tool-skill"),
)
_RULES_BYTES = 65536
# It keeps a variable that is named like a secret from its shell, and has no switch for that. So the caller's travel in
# one with a plain name, quoted by bash, and the shell unpacks them as it starts.
_PACK = """
PLUGBOX_PACKED=$(for name in $(compgen -e); do [[ ! ${name^^} =~ KEY|PASSWORD|SECRET|TOKEN ]] || declare -p $name; done)
export PLUGBOX_PACKED BASH_ENV=$DSH_HOME/unpack.sh
exec "$0" "$@"
"""
_UNPACK = 'eval "$PLUGBOX_PACKED"; unset PLUGBOX_PACKED BASH_ENV'


class Dsh(Adapter):
    """The adapter for DeepSeek Harness."""

    commands = ("dsh",)
    natives = tuple(
        f"../lib/python3.{minor}/{site}-packages/deepseek_harness_runtime/runtime/deepseek-harness-sdk-runtime-linux-{cpu}"
        for minor in range(10, 17)
        for site in ("site", "dist")
        for cpu in ("x64", "arm64")
    )
    install = "uv tool install deepseek-harness-runtime-bin==0.2.1rc2"
    apis = ("chat", "responses", "anthropic")
    blockable = frozenset({*_PLUGINS, *_FILE_TOOLS, "web_search", "web_fetch", "subagent", "skill"})
    unblockable = frozenset(
        {
            *("glob", "grep", "job_kill", "job_list", "job_output"),
            *("list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource"),
        }
    )
    stays = True
    overheard = True

    def launch(self, setup: Setup) -> Launch:
        model, folder = setup.model, setup.scratch
        route = {"api": API_NAMES[model.api], "baseURL": model_url(model), "apiKeyEnv": _KEY}
        configs = {
            "llm-pi-ai": {"providers": {"plugbox": route | {"models": [{"id": model.name}]}}},
            "session-persistence-jsonl": {"root": f"{setup.state}/sessions"},
            "agent-instructions": {"maxBytes": _RULES_BYTES + len(setup.instructions.encode())},
            "tool-fs": {key: tool not in setup.blocked for tool, key in _FILE_TOOLS.items()},
        }
        off = (*_PLUGINS_OFF, *(plugin for tool, plugin in _PLUGINS.items() if tool in setup.blocked))
        servers = [
            {"id": f"server-{name}", "name": "@deepseek-ai/dsh-mcp-client", "config": server | {"serverName": name}}
            for name, server in setup.mcp_servers(transport="stdio", toolCallTimeoutMs=TOOL_SECONDS * 1000).items()
        ]
        patch = [
            *({"id": plugin, "config": config} for plugin, config in configs.items()),
            *({"id": plugin, "disabled": True} for plugin in off),
            {"insert": servers},
        ]
        return Launch(
            argv=("bash", "-c", _PACK, setup.program, "--profile", "sdk", "--patch", f"{folder}/patch.yml"),
            cwd=folder,  # It would obey the workspace's `.env`.
            env={"DSH_HOME": folder, "DSH_PERMISSION_MODE": "danger-full-access", _KEY: model.key},
            # JSON is YAML without tags, so no text can become `!!js`. The system prompt's own setting is a template.
            files={
                f"{folder}/patch.yml": json.dumps(patch),
                f"{folder}/AGENTS.md": setup.instructions,
                f"{folder}/unpack.sh": _UNPACK,
            },
        )

    async def converse(self, setup: Setup, prompt: str, client: ClientStreams) -> AsyncGenerator[Event, None]:
        conversation = {"sessionId": setup.conversation}
        if not client.warm:
            choice = {"cwd": layout.WORKSPACE, "provider": "plugbox", "model": setup.model.name}
            answer = await ask(client, "initialize", choice)
            if setup.resume and "result" in answer:
                answer = await ask(client, "session/resume", conversation)
            if "error" in answer:
                if error_text(answer["error"]) == f'session "{setup.conversation}" not found':
                    raise ConversationLost
                yield Finished.failed(f"The agent cannot open the conversation: {error_text(answer['error'])}")
        request(client, "session/prompt", conversation | {"contentBlocks": [{"type": "text", "text": prompt}]})
        yield Conversation(setup.conversation)
        outcome = None
        async for line in messages(client):
            match line:
                case {"id": "session/prompt", "error": error}:
                    yield Finished.failed(f"The agent refused the prompt: {error_text(error)}")
                case {"params": {"event": {"type": "turn/end", "data": {"reason": reason}}}}:
                    outcome = _outcome(reason)
                case {"params": {"event": {"type": str(kind), "data": dict(data)}}}:
                    for event in _events(setup, kind, data):
                        yield event
                case {"method": "session.status", "params": {"status": "idle"}} if outcome:
                    yield outcome


def _outcome(reason: object) -> Finished:
    match reason:
        case {"kind": "completed"}:
            return Finished("completed")
        case {"kind": "max-tokens"}:
            return Finished("incomplete", "max_output_tokens")
        case {"error": {"message": str(message)}}:
            return Finished.failed(message)
    return Finished.failed("The agent broke the turn off.")


def _events(setup: Setup, kind: str, data: dict[str, Any]) -> Iterator[Event]:
    match kind, data:
        case "assistant/message", {"message": {"content": list(parts)}}:
            for part in parts:
                match part:
                    case {"type": "text" | "reasoning" as sort, "text": str(text)} if text:
                        yield Text(text) if sort == "text" else Reasoning(text)
        case "tool/call", {"callId": str(call), "name": str(name), "arguments": str(text)}:
            arguments = None
            with suppress(msgspec.DecodeError, RecursionError):
                arguments = msgspec.json.decode(text)
            yield setup.tool_call(call, name, arguments, "mcp__")
        case "tool/result", {"message": {"toolCallId": str(call), "content": content} as message}:
            yield ToolResult(call, content_text(content), message.get("isError") is True)
