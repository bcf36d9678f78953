"""Where each layout keeps its manifest and its catalogue."""

from typing import Literal

Layout = Literal["agent-plugins", "claude", "codex", "cursor", "copilot", "mcpb", "server"]

ROOT_MANIFEST = "plugin.json"
BUNDLE_MANIFEST = "manifest.json"
#: Plugbox writes this one, for a server that comes without a package.
SERVER_MANIFEST = ".plugbox/plugin.json"
#: An entry of the MCP registry. It counts only where nothing else makes a plugin.
REGISTRY_FILE = "server.json"
#: In order of precedence. A root `plugin.json` with a `$schema` comes before them all, as Agent Plugins.
MANIFESTS: dict[str, Layout] = {
    SERVER_MANIFEST: "server",
    ".claude-plugin/plugin.json": "claude",
    ".plugin/plugin.json": "claude",
    ".codex-plugin/plugin.json": "codex",
    ".cursor-plugin/plugin.json": "cursor",
    ".github/plugin/plugin.json": "copilot",
    ROOT_MANIFEST: "copilot",
    BUNDLE_MANIFEST: "mcpb",
}
#: A marketplace's entry, which is added to the package where it says more than the package does.
ENTRY_FILE = ".plugbox/entry.json"
#: In order of precedence.
MARKETPLACE_FILES = (
    ".claude-plugin/marketplace.json",
    ".agents/plugins/marketplace.json",
    ".github/plugin/marketplace.json",
    ".cursor-plugin/marketplace.json",
    ".plugin/marketplace.json",
)
#: Any of these makes a folder a plugin even without a manifest.
COMPONENT_PATHS = ("SKILL.md", "skills", "commands", "agents", "hooks/hooks.json", ".mcp.json", ".lsp.json")
#: The manifest fields that bring components.
COMPONENT_FIELDS = ("skills", "commands", "agents", "hooks", "mcpServers", "lspServers", "outputStyles", "userConfig")
