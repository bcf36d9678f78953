"""Qwen Code, through ACP."""

import json
from typing import Any

from plugbox.agents.acp import AcpAdapter
from plugbox.agents.adapter import ARGUMENT_BYTES, TOOL_SECONDS, ClientStreams, Launch, Setup
from plugbox.agents.clients.node import NODE, node_command
from plugbox.agents.events import ToolCall

_OWN = frozenset({"run_shell_command", "read_file", "write_file", "edit", "notebook_edit", "glob", "grep_search"})
#: These need a person, work on after the turn, or reach the web past the session's policy.
_OFF = (
    *("agent", "ask_user_question", "enter_plan_mode", "exit_plan_mode", "get_goal", "update_goal", "list_agents"),
    *("skill", "tool_call", "tool_search", "task_stop", "send_message", "enter_worktree", "exit_worktree"),
    *("web_search", "web_fetch", "report_findings", "record_source", "create_sub_session"),
)


class Qwen(AcpAdapter):
    """The adapter for Qwen Code."""

    commands = ("qwen",)
    natives = ("cli.js",)
    install = "npm install -g @qwen-code/qwen-code@0.24.4"
    runtime = NODE
    apis = ("chat", "anthropic")
    blockable = _OWN.union(_OFF)
    instruction_bytes = ARGUMENT_BYTES
    unknown_conversation = ("not found",)

    def launch(self, setup: Setup) -> Launch:
        model, folder = setup.model, setup.scratch
        provider, url = ("anthropic", model.origin) if model.api == "anthropic" else ("openai", model.base_url)
        command, files = node_command(setup, hidden=(".qwen/settings.json", ".qwen/.env", ".env"))
        settings = {
            "disableAllHooks": True,
            "general": {"enableAutoUpdate": False, "cleanupPeriodDays": 36500, "preventSystemSleep": False},
            "ui": {"enableFollowupSuggestions": False},
            "memory": dict.fromkeys(("enableManagedAutoMemory", "enableManagedAutoDream", "enableAutoSkill"), False),
            "skills": {"disabledLevels": ["bundled", "extension", "project", "user"]},
            "agents": {"crossSessionMessaging": False},
            "experimental": dict.fromkeys(("cron", "artifact", "emitToolUseSummaries"), False),
            "tools": {"disabled": sorted(setup.blocked.union(_OFF)), "shell": {"enableInteractiveShell": False}},
        }
        servers = setup.mcp_servers(timeout=TOOL_SECONDS * 1000, alwaysLoadTools=True)
        documents = {"settings.json": settings, "mcp.json": {"mcpServers": servers}}
        return Launch(
            argv=(
                *(*command, "--acp", "--approval-mode=yolo", f"--auth-type={provider}", f"--model={model.name}"),
                *(f"--mcp-config={folder}/mcp.json", f"--core-tools={','.join(sorted(_OWN))}"),
                f"--allowed-mcp-server-names={','.join(servers) or '-'}",  # Not those of the workspace's `.mcp.json`.
                *([f"--append-system-prompt={setup.instructions}"] if setup.instructions else []),
            ),
            env={
                "QWEN_HOME": folder,
                "QWEN_CODE_NO_RELAUNCH": "true",
                "QWEN_CODE_LEGACY_MCP_BLOCKING": "1",  # Wait for every server.
                "QWEN_CODE_MCP_TOOL_IDLE_TIMEOUT_MS": str(TOOL_SECONDS * 1000),
                "QWEN_CODE_DISABLE_PRECONNECT": "1",
                "QWEN_DISABLE_AUTO_TITLE": "1",
                "QWEN_USAGE_STATISTICS_ENABLED": "false",
                f"{provider.upper()}_BASE_URL": url,
                f"{provider.upper()}_API_KEY": model.key,
            },
            files=files | {f"{folder}/{name}": json.dumps(document) for name, document in documents.items()},
            links={f"{folder}/projects": f"{setup.state}/projects"},
        )

    def tool_call(self, setup: Setup, update: dict[str, Any], client: ClientStreams) -> ToolCall | None:
        match update:
            case {"_meta": {"toolName": str(name)} as meta} if meta.get("phase") != "preparing":
                return setup.tool_call(update["toolCallId"], name, update.get("rawInput"), "mcp__")
        return None
