"""Oh My Pi, through the RPC mode that it has from Pi. Its ACP server reports a model's error as an answer."""

import json
from collections.abc import AsyncGenerator

from plugbox.agents.adapter import Adapter, ClientStreams, Launch, Setup
from plugbox.agents.clients.pi import API_NAMES, check_conversation, model_entry, model_url, prompt_events
from plugbox.agents.events import Event
from plugbox.sandbox import layout

#: Its others need a person or a download, work on after the turn, or reach the web past the session's policy.
_OWN = frozenset({"read", "bash", "edit", "write", "grep", "glob", "todo"})
#: Other programs, whose servers, tools and hooks it would take from the workspace.
_FOREIGN = (
    *("agent-plugins", "agents", "claude", "claude-plugins", "cline", "codex", "cursor", "gemini", "github"),
    *("mcp-json", "omp-plugins", "opencode", "ssh-json", "vscode", "windsurf"),
)
_LOCAL_MODELS = ("ollama", "llama.cpp", "lm-studio")
_SWITCHES_OFF = (
    *("async", "browser", "fetch", "magicKeywords", "recap", "contextPromotion", "advisor", "prewalk", "launch"),
    *("goal", "plan"),
)
# No setting keeps it from asking a dozen hosts for their lists of models.
_PRELOAD = """
const fetch = globalThis.fetch;
globalThis.fetch = Object.assign(async (target, options) => {
  if (!String(target.url ?? target).startsWith(%s)) throw Error("Only the model may be fetched.");
  return fetch(target, options);
}, fetch);
"""
# It waits 250 ms for its servers, and can miss one that is later for good. It also expands `@path`.
_EXTENSION = """
import { MCPManager } from "@oh-my-pi/pi-coding-agent/mcp";
export default (omp) => {
  omp.on("session_start", async () => {
    await MCPManager.instance().waitForPendingConnections();
    await MCPManager.instance().refreshAllTools();
  });
  omp.on("context", ({ messages }) => ({ messages: messages.filter(({ role }) => role !== "fileMention") }));
};
"""


class Omp(Adapter):
    """The adapter for Oh My Pi."""

    commands = ("omp",)
    install = "npm install -g bun@1.5.0 @oh-my-pi/pi-coding-agent@18.2.3"
    runtime = ("bun", "1.3.14")
    apis = ("chat", "responses", "anthropic")
    blockable = _OWN | {"web_search", "task", "eval"}
    folds_names = True
    unavoidable = (f"{layout.WORKSPACE}/.omp",)
    stays = overheard = takes_images = True

    def launch(self, setup: Setup) -> Launch:
        model, folder = setup.model, setup.scratch
        # Without `auth`, it takes any key for Anthropic's API to be a subscription's.
        route = {"auth": "apiKey", "api": API_NAMES[model.api], "baseUrl": model_url(model), "apiKey": model.key}
        settings = {name: {"enabled": False} for name in _SWITCHES_OFF} | {
            "disabledProviders": [*_FOREIGN, *_LOCAL_MODELS],
            "shellPath": "/bin/bash",
            "bash": {"direnv": "off", "autoBackground": {"enabled": False}},
            "dev": {"autoqa": False},
            "features": {"unexpectedStopDetection": "none"},
            "marketplace": {"autoUpdate": "off"},
            "mcp": {"enableProjectConfig": False, "renderMarkdownResults": False},
            "retry": {"modelFallback": False},
            "startup": {"checkUpdate": False},
            # With `xdev`, the model has to look a server's tools up.
            "tools": {"xdev": False, "intentTracing": False},
        }
        own = ",".join(sorted(_OWN - setup.blocked))
        return Launch(
            argv=(
                *("env", "bun", f"--preload={folder}/preload.js", setup.program, "--mode=rpc"),
                f"--cwd={layout.WORKSPACE}",
                *(f"--config={folder}/settings.yml", f"--append-system-prompt={folder}/instructions.md"),
                *("--no-extensions", f"--extension={folder}/extension.js", "--no-skills", "--no-rules", "--no-title"),
                *("--no-lsp", "--no-pty", "--auto-approve", f"--tools={own}" if own else "--no-tools"),
                *(f"--model=plugbox/{model.name}", f"--session-dir={setup.state}/{setup.conversation}", "--continue"),
            ),
            cwd=folder,  # It and Bun would obey the workspace's `.env` and `bunfig.toml`.
            env={"PI_CODING_AGENT_DIR": folder, "OMP_MCP_TIMEOUT_MS": "0"},
            files={
                f"{folder}/models.yml": json.dumps(
                    {"providers": {"plugbox": route | {"models": [model_entry(setup)]}}}
                ),
                f"{folder}/settings.yml": json.dumps(settings),
                f"{folder}/mcp.json": json.dumps({"mcpServers": setup.mcp_servers()}),
                f"{folder}/instructions.md": setup.instructions,
                f"{folder}/preload.js": _PRELOAD % json.dumps(f"{model.origin}/"),
                f"{folder}/extension.js": _EXTENSION,
            },
        )

    async def converse(self, setup: Setup, prompt: str, client: ClientStreams) -> AsyncGenerator[Event, None]:
        if not client.warm:
            await check_conversation(setup, client)
        async for event in prompt_events(setup, prompt, client, "agent_end", joint="_"):
            yield event
