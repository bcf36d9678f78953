"""Cline's CLI, through ACP, which is its only way to take a second prompt."""

import json
import re
from typing import Any

from plugbox.agents.acp import AcpAdapter
from plugbox.agents.adapter import ClientStreams, Launch, Setup
from plugbox.agents.content import content_text
from plugbox.agents.events import ToolCall, ToolResult
from plugbox.sandbox import layout

_PROVIDERS = {"chat": "openai-compatible", "anthropic": "anthropic"}
_OFF = ("ask_question", "skills", "spawn_agent", "ux_verifier")
#: The most that it accepts.
_TOOL_SECONDS = 3600


class Cline(AcpAdapter):
    """The adapter for Cline."""

    commands = ("cline",)
    natives = tuple(
        f"{packages}/@cline/cli-linux-{machine}/bin/cline"
        for packages in ("../..", "../node_modules")
        for machine in ("x64", "arm64")
    )
    install = "npm install -g cline@3.0.76"
    apis = ("chat", "anthropic")
    blockable = frozenset(
        {"run_commands", "read_files", "search_codebase", "fetch_web_content", "apply_patch", "editor", *_OFF}
    )
    unavoidable = tuple(
        f"{layout.WORKSPACE}/{path}" for path in (".cline/hooks", ".cline/plugins", ".clinerules/hooks")
    )
    unknown_conversation = ("not found",)

    def launch(self, setup: Setup) -> Launch:
        model, provider = setup.model, _PROVIDERS[setup.model.api]
        route = {"provider": provider, "model": model.name, "baseUrl": model.base_url, "apiKey": model.key}
        entry = {"settings": route, "tokenSource": "manual", "updatedAt": "2026-01-01T00:00:00Z"}
        servers = {
            name: {"transport": server, "timeout": _TOOL_SECONDS}
            for name, server in setup.mcp_servers(type="stdio").items()
        }
        documents = {
            "providers": {"version": 1, "lastUsedProvider": provider, "providers": {provider: entry}},
            "cline_mcp_settings": {"mcpServers": servers},
            "global-settings": {
                "telemetryOptOut": True,
                "autoUpdateEnabled": False,
                "disabledTools": sorted(setup.blocked.union(_OFF)),
            },
        }
        data = f"{setup.scratch}/data"
        return Launch(
            argv=(setup.program, "--acp", "--auto-approve", "true"),
            cwd=setup.scratch,  # Its runtime would obey the workspace's `.env` and `bunfig.toml`.
            env={
                "CLINE_DIR": setup.scratch,
                "CLINE_PROVIDER": provider,
                "CLINE_API_KEY": model.key,
                "CLINE_SESSION_BACKEND_MODE": "local",  # Else it starts a daemon.
                "CLINE_NO_AUTO_UPDATE": "1",
                "E2E_TEST": "true",  # Nothing else stops it from asking its makers for feature flags.
            },
            files={f"{data}/settings/{name}.json": json.dumps(document) for name, document in documents.items()}
            | {f"{setup.scratch}/rules/instructions.md": f"# Instructions\n\n{setup.instructions}"},
            links={f"{data}/{name}": f"{setup.state}/{name}" for name in ("sessions", "db")},
        )

    def literal(self, prompt: str) -> str:
        """Keep Cline from attaching each file that the prompt names as ` @path`, for which it has no switch.

        Cline strips its `<user_command>` tag once before it looks for those names, and once after. So a tag nested in
        another separates the space from the `@` during the search, and the model sees neither tag.
        """
        return re.sub(r"(?<![^\s\ufeff])@", "<user_<user_command>command>@", prompt)

    def choices(self, setup: Setup) -> dict[str, dict[str, str]]:
        """Set the model by request. Cline replaces an unknown model that is named in any other way."""
        return {"session/set_model": {"modelId": setup.model.name}}

    def tool_call(self, setup: Setup, update: dict[str, Any], client: ClientStreams) -> ToolCall:
        name = str(update.get("title")).partition(":")[0]
        return setup.tool_call(update["toolCallId"], name, update.get("rawInput"))

    def tool_result(self, update: dict[str, Any]) -> ToolResult:
        failed = update["status"] == "failed"
        match update.get("rawOutput"):
            case {"content": content, **rest}:
                return ToolResult(update["toolCallId"], content_text(content), failed or rest.get("isError") is True)
            case list(results):  # One for each command or file of the call.
                pass
            case result:
                results = [result]
        texts = []
        for result in results:
            match result:
                case {"success": False} | {"error": str()}:
                    failed = True
                    texts += [str(result[key]) for key in ("result", "error") if result.get(key)]
                case {"result": str(text)} | str(text):
                    texts.append(text)
                case {"result": content}:
                    texts.append(content_text(content))
        return ToolResult(update["toolCallId"], "\n".join(texts), failed)
