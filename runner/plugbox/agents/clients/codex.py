"""OpenAI's Codex, through its app server. Unlike `codex exec`, that streams text and takes further prompts."""

import json
import posixpath
import re
from collections.abc import AsyncGenerator, Iterator
from typing import Any, ClassVar

import tomli_w
from msgspec.structs import replace

from plugbox.agents.adapter import TOOL_SECONDS, Adapter, ClientStreams, ConversationLost, Launch, Setup
from plugbox.agents.content import content_text
from plugbox.agents.events import Conversation, Event, Finished, Notice, Reasoning, Text, ToolCall, ToolResult
from plugbox.agents.rpc import ask, messages, request
from plugbox.agents.verdicts import Verdict
from plugbox.sandbox import layout

_KEY = "PLUGBOX_MODEL_KEY"
_SHELL = frozenset({"shell", "exec_command", "write_stdin"})
_FEATURES_OFF = (
    # These call OpenAI's or GitHub's hosts.
    *("plugins", "apps", "api_key_model_discovery", "image_generation", "skill_mcp_dependency_install"),
    # These would hide a server or a skill from the first request.
    *("mcp_lazy_stdio_startup", "omit_skill_descriptions"),
    # A snapshot runs a login shell at each start, and writes the environment to disk.
    "shell_snapshot",
    # These would go on working after the turn, or for ever.
    *("goals", "unbounded_connection_retries"),
)


class Codex(Adapter):
    """The adapter for Codex."""

    commands = ("codex",)
    natives = tuple(
        f"{packages}/codex-linux-{npm}/vendor/{rust}-unknown-linux-musl/bin/codex"
        for packages in ("../..", "../node_modules/@openai")
        for npm, rust in (("x64", "x86_64"), ("arm64", "aarch64"))
    )
    install = "npm install -g @openai/codex@0.177.4"
    apis = ("responses",)
    blockable = _SHELL | {"view_image", "web_search"}
    unblockable = frozenset({"apply_patch", "list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource"})
    lacks = frozenset({"Read", "Glob", "Grep", "Write"})
    hook_events = ("PreToolUse", "PostToolUse")
    unreported_blocks: ClassVar = {"Bash": "shell", "apply_patch": "apply_patch"}
    reserved = frozenset({"codex", "codex_apps"})
    stays = overheard = takes_images = chats = True

    def launch(self, setup: Setup) -> Launch:
        provider = {"name": "Plugbox", "base_url": setup.model.base_url, "env_key": _KEY, "wire_api": "responses"}
        config = {
            "model": setup.model.name,
            "model_provider": "plugbox",
            "model_providers": {"plugbox": provider},
            "approval_policy": "never",
            "sandbox_mode": "danger-full-access",
            "allow_login_shell": False,
            "shell_environment_policy": {"exclude": [_KEY], "ignore_default_excludes": True},
            # The provider would search from its own network, past the session's policy.
            "web_search": "disabled",
            "check_for_update_on_startup": False,
            "analytics": {"enabled": False},
            "feedback": {"enabled": False},
            "agents": {"enabled": False},
            "skills": {"bundled": {"enabled": False}},
            "tools": {"experimental_request_user_input": {"enabled": False}},
            "features": dict.fromkeys(_FEATURES_OFF, False)
            | {"shell_tool": not setup.blocked & _SHELL, "view_image": "view_image" not in setup.blocked}
            | {"hooks": bool(setup.hook_events or setup.chat)},
            "hooks": setup.hooks(("Bash", "apply_patch"), additionalContextLimit=1 << 20),
            "mcp_optional_startup_grace_ms": 0,  # Wait for every server.
            # With a deferred tool, a model that Codex knows has to search for it.
            "mcp_servers": setup.mcp_servers(tool_timeout_sec=TOOL_SECONDS, omit_tools_from=["deferred"]),
        }
        arguments, env = ["app-server"], {"CODEX_HOME": setup.scratch, _KEY: setup.model.key}
        if setup.chat:
            env["TMPDIR"] = f"{setup.scratch}/temporary"  # It warns of a home within its TMPDIR.
            # Else it offers to trust the workspace, and would then run its config and hooks.
            config["projects"] = {layout.WORKSPACE: {"trust_level": "untrusted"}}
            config["tui"] = {"auto_recap": False}  # It would spend requests that the user has not made.
            arguments = ["resume", setup.conversation] if setup.resume else []
            arguments += ["--no-daemon", "--dangerously-bypass-hook-trust"]
        return Launch(
            argv=(setup.program, *arguments),
            env=env,
            # A resumed thread keeps its first `developer_instructions`, but takes up a changed AGENTS.md.
            files={
                f"{setup.scratch}/config.toml": tomli_w.dumps(config),
                f"{setup.scratch}/AGENTS.md": setup.instructions,
                f"{setup.scratch}/temporary/.keep": "",
            },
            links={f"{setup.scratch}/sessions": f"{setup.state}/sessions"},
        )

    def standard_calls(self, tool: str, arguments: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
        """A patch is a `Write` or an `Edit` of each of its files, also where the shell is given it."""
        edits = list(_edits(str(arguments.get("command"))))
        return edits if tool == "apply_patch" and edits else [(tool, arguments), *edits]

    def hook_reply(self, event: str, verdict: Verdict) -> dict[str, Any]:
        if verdict.output is None or event == "PreToolUse":
            return super().hook_reply(event, verdict)
        # The reason of a block replaces the tool's output.
        output = verdict.output if isinstance(verdict.output, str) else json.dumps(verdict.output)
        return super().hook_reply(event, replace(verdict, output=None)) | {"decision": "block", "reason": output or "-"}

    async def converse(self, setup: Setup, prompt: str, client: ClientStreams) -> AsyncGenerator[Event, None]:
        thread = setup.conversation
        if not client.warm:
            await ask(client, "initialize", {"clientInfo": {"name": "plugbox", "version": "1"}})
            client.send({"method": "initialized"})
            # It loads no hook of the workspace, which it does not trust. So this frees only those of `launch`.
            new = {"config": {"bypass_hook_trust": True}} if setup.hook_events else {}
            resume = {"threadId": thread, "excludeTurns": True, "model": setup.model.name, **new}
            match await (ask(client, "thread/resume", resume) if setup.resume else ask(client, "thread/start", new)):
                case {"result": {"thread": {"id": str(thread)}}}:
                    pass
                case {"error": {"message": str(message)}}:
                    if message.startswith(("no rollout found", "invalid session id")):
                        raise ConversationLost
                    yield Finished.failed(f"Codex cannot open the conversation: {message}")
                    return
                case _:
                    return
        images = ({"type": "image", "url": f"data:{each.media_type};base64,{each.base64}"} for each in client.images)
        start = {"threadId": thread, "input": [{"type": "text", "text": prompt}, *images]}
        request(client, "turn/start", start)
        yield Conversation(thread)
        turn = _TurnReader()
        async for line in messages(client):
            match line:
                case {"id": "turn/start", "error": {"message": str(message)}}:
                    yield Finished.failed(f"Codex refused the prompt: {message}")
                case {"method": str(method), "params": dict(params)} if params.get("threadId") == thread:
                    for event in turn.events(method, params):
                        yield event


def _edits(patch: str) -> Iterator[tuple[str, dict[str, Any]]]:
    _, *sections = re.split(r"(?m)^[ \t]*\*\*\* (Add File|Update File|Delete File|Move to): (.*)\n", patch)
    for action, name, body in zip(sections[::3], sections[1::3], sections[2::3], strict=True):
        path = posixpath.normpath(posixpath.join(layout.WORKSPACE, name.strip()))
        old, new = ("\n".join(re.findall(f"(?m)^[{mark} ](.*)", body)) for mark in "-+")
        if action == "Add File":
            yield "Write", {"file_path": path, "content": f"{new}\n"}
        else:
            yield "Edit", {"file_path": path, "old_string": old, "new_string": new}


class _TurnReader:
    """Reads one turn's notifications. Those of earlier turns can still arrive."""

    def __init__(self) -> None:
        self._id: object = None
        self._streamed: object = None

    def events(self, method: str, params: dict[str, Any]) -> Iterator[Event]:
        match method, params:
            case "turn/started", {"turn": {"id": turn}}:
                self._id = turn
            case "turn/completed", {"turn": dict(turn)}:
                yield _finished(turn)
            case _ if params.get("turnId") != self._id:
                pass
            case "item/agentMessage/delta", {"delta": str(text), "itemId": item}:
                self._streamed = item
                yield Text(text)
            case "item/reasoning/summaryTextDelta" | "item/reasoning/textDelta", {"delta": str(text)}:
                yield Reasoning(text)
            case "item/completed", {"item": {"type": "agentMessage", "id": item, "text": str(text)}}:
                if item != self._streamed:
                    yield Text(text)
            case "item/started", {"item": {"id": str(call)} as item}:
                yield from _call(call, item)
            case "item/completed", {"item": {"id": str(call)} as item}:
                yield from _result(call, item)
            case "error", {"willRetry": True, "error": {"message": str(message)}}:
                yield Notice(message)


def _call(call: str, item: dict[str, Any]) -> Iterator[ToolCall]:
    match item:
        case {"type": "mcpToolCall", "server": str(server), "tool": str(tool), "arguments": arguments}:
            yield ToolCall(call, tool, arguments if isinstance(arguments, dict) else {}, server)
        case {"type": "commandExecution", "command": command}:
            yield ToolCall(call, "shell", {"command": command})
        case {"type": "fileChange", "changes": changes}:
            yield ToolCall(call, "apply_patch", {"changes": changes})
        case {"type": "imageView", "path": path}:
            yield ToolCall(call, "view_image", {"path": path})


def _result(call: str, item: dict[str, Any]) -> Iterator[ToolResult]:
    failed = item.get("status", "completed") != "completed"
    match item:
        case {"type": "mcpToolCall", "result": {"content": content}}:
            yield ToolResult(call, content_text(content), failed)
        case {"type": "mcpToolCall", "error": {"message": str(text)}} | {"aggregatedOutput": str(text)}:
            yield ToolResult(call, text, failed)
        case {"type": "mcpToolCall" | "commandExecution" | "fileChange" | "imageView"}:
            yield ToolResult(call, "", failed)


def _finished(turn: dict[str, Any]) -> Finished:
    match turn:
        case {"status": "completed"}:
            return Finished("completed")
        case {"error": {"message": str(message)}} if message.endswith("reason: max_output_tokens"):
            return Finished("incomplete", "max_output_tokens")
        case {"error": {"message": str(message)}}:
            return Finished.failed(message, "provider_error")
    return Finished.failed("Codex broke the turn off.")
