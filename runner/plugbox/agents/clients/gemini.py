"""Google's Gemini CLI, through ACP, which is its only way to take a second prompt."""

import json
import re
from typing import Any

from plugbox.agents.acp import AcpAdapter
from plugbox.agents.adapter import TOOL_SECONDS, ClientStreams, Launch, Setup
from plugbox.agents.clients.node import NODE, node_command
from plugbox.agents.events import ToolCall

_OWN = frozenset(
    {
        *("run_shell_command", "list_background_processes", "read_background_output", "list_directory", "glob"),
        *("read_file", "grep_search", "replace", "write_file", "write_todos"),
        *("list_mcp_resources", "read_mcp_resource"),
    }
)
#: The provider would search and fetch from its own network, past the session's policy.
_OFF = ("google_web_search", "web_fetch", "activate_skill", "invoke_agent", "update_topic")


class Gemini(AcpAdapter):
    """The adapter for Gemini CLI."""

    commands = ("gemini",)
    install = "npm install -g @google/gemini-cli@0.72.0"
    runtime = NODE
    apis = ("gemini",)
    blockable = _OWN.union(_OFF)
    folds_names = takes_images = True
    unknown_conversation = ("Invalid session identifier", "No previous sessions")

    def launch(self, setup: Setup) -> Launch:
        home = f"{setup.scratch}/.gemini"
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
            "general": {
                "enableAutoUpdate": False,
                "sessionRetention": {"enabled": False},
                "topicUpdateNarration": False,
            },
            "advanced": {"ignoreLocalEnv": True},
            "context": {
                "fileName": ["GEMINI.md", "AGENTS.md"],
                # Its file tools would refuse a skill's folder, and it would list these in each prompt.
                "includeDirectories": setup.packages,
                "includeDirectoryTree": False,
            },
            "model": {"disableLoopDetection": True},  # It asks another model.
            "experimental": {"enableAgents": False},
            "skills": {"enabled": False},
            "hooksConfig": {"enabled": False},
            "tools": {"exclude": sorted(setup.blocked.union(_OFF)), "shell": {"enableInteractiveShell": False}},
            "mcpServers": setup.mcp_servers(timeout=TOOL_SECONDS * 1000),
        }
        command, files = node_command(setup, hidden=(".gemini/settings.json", ".gemini/.env"))
        return Launch(
            argv=(*command, "--acp", "--approval-mode=yolo", f"--model={setup.model.name}"),
            env={
                "GEMINI_CLI_HOME": setup.scratch,
                "GEMINI_CLI_NO_RELAUNCH": "true",
                "GEMINI_CLI_TRUST_WORKSPACE": "true",
                "GEMINI_API_KEY": setup.model.key,
                "GOOGLE_GEMINI_BASE_URL": setup.model.origin,
                "GOOGLE_GENAI_API_VERSION": "v1",
            },
            files=files | {f"{home}/settings.json": json.dumps(settings), f"{home}/GEMINI.md": _fenced(setup)},
            links={f"{home}/tmp": f"{setup.state}/tmp"},
        )

    def tool_call(self, setup: Setup, update: dict[str, Any], client: ClientStreams) -> ToolCall:
        """An update has no arguments, and the name only as the start of its id. The gate saw both in the answer."""
        call = update["toolCallId"]
        name = call.partition("__")[0]
        for index, made in enumerate(client.model_calls):
            if made.get("name") == name:
                return setup.tool_call(call, name, client.model_calls.pop(index).get("args"), "mcp_", "_")
        return setup.tool_call(call, name, {}, "mcp_", "_")


def _fenced(setup: Setup) -> str:
    """Outside a code fence, `@path` would be replaced by that file."""
    fence = "```" + max(re.findall("`+", setup.instructions), key=len, default="")
    return f"{fence}\n{setup.instructions}\n{fence}" if "@" in setup.instructions else setup.instructions
