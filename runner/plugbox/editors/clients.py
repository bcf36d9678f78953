"""Where each client keeps a user's MCP servers, and how it spells an entry."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

Entry = dict[str, Any]
#: The name of the one entry.
ENTRY = "plugbox"
#: Codex starts a server with a handful of variables, and those that its entry names.
_FOR_PLUGBOX = [
    *("DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR", "DOCKER_HOST", "SSL_CERT_FILE"),
    *("HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "https_proxy", "http_proxy", "no_proxy"),
]


class Client(NamedTuple):
    """One client's file of servers for the user, as opposed to a project."""

    title: str
    path: Callable[[Mapping[str, str]], Path]
    syntax: Literal["json", "toml", "yaml"]
    #: The top-level key of the servers.
    key: str
    #: What an entry has besides its command, arguments and variables, and the names of the first and the last.
    fixed: Mapping[str, Any] = {}
    command: str = "command"
    env: str = "env"


def _home(environ: Mapping[str, str], variable: str = "HOME", below: str = "") -> Path:
    """The folder that a variable names, or else one below the user's home."""
    return Path(environ.get(variable) or Path.home() / below).absolute()


def _config(environ: Mapping[str, str]) -> Path:
    return _home(environ, "XDG_CONFIG_HOME", ".config")


def _applications(environ: Mapping[str, str]) -> Path:
    return Path.home() / "Library/Application Support" if sys.platform == "darwin" else _config(environ)


_STDIO = {"type": "stdio"}
CLIENTS = {
    "claude-code": Client(
        "Claude Code", lambda env: _home(env, "CLAUDE_CONFIG_DIR") / ".claude.json", "json", "mcpServers", _STDIO
    ),
    "claude-desktop": Client(
        "Claude Desktop", lambda env: _applications(env) / "Claude/claude_desktop_config.json", "json", "mcpServers"
    ),
    "cursor": Client("Cursor", lambda env: _home(env) / ".cursor/mcp.json", "json", "mcpServers"),
    "vscode": Client("VS Code", lambda env: _applications(env) / "Code/User/mcp.json", "json", "servers", _STDIO),
    "codex": Client(
        "Codex",
        lambda env: _home(env, "CODEX_HOME", ".codex") / "config.toml",
        "toml",
        "mcp_servers",
        {"env_vars": _FOR_PLUGBOX, "startup_timeout_sec": 60},
    ),
    "goose": Client(
        "Goose",
        lambda env: _config(env) / "goose/config.yaml",
        "yaml",
        "extensions",
        {"enabled": True, "name": ENTRY, "description": "Plugins, sandboxed by Plugbox", **_STDIO},
        command="cmd",
        env="envs",
    ),
    "gemini": Client(
        "Gemini CLI", lambda env: _home(env, "GEMINI_CLI_HOME") / ".gemini/settings.json", "json", "mcpServers"
    ),
}
