"""The server of an MCPB bundle, as an entry of the kind that the other layouts have."""

from typing import Any

from plugbox.plugins.findings import Violation
from plugbox.plugins.formats.documents import Document

BUNDLE_FIELDS = (
    *("manifest_version", "dxt_version", "server", "user_config", "compatibility", "_meta"),
    *("display_name", "long_description", "documentation", "support", "icons", "screenshots", "localization"),
    *("tools", "tools_generated", "prompts", "prompts_generated", "privacy_policies"),
)
_RULE = "MCPB manifest"


def bundle_entry(manifest: Document) -> dict[str, Any]:
    """The command for Linux, which every sandbox is."""
    platforms = _object(manifest.value, "compatibility").get("platforms")
    if isinstance(platforms, list) and "linux" not in platforms:
        reason, fix = "The bundle is not for Linux, which the sandbox is.", "Ask its author for a Linux build."
        raise Violation(manifest.finding(("compatibility", "platforms"), reason, _RULE, fix))
    server = _object(manifest.value, "server")
    entry = dict(_object(server, "mcp_config"))
    linux = _object(entry.pop("platform_overrides", None), "linux")
    entry |= linux | {"env": _object(entry, "env") | _object(linux, "env")}
    if server.get("type") == "uv" and "command" not in entry:
        entry |= {"command": "uv", "args": ["run", "--directory", "${__dirname}", server.get("entry_point")]}
    if entry.get("command") == "python":  # Debian has no such name, and the bundle means its host's own Python.
        entry["command"] = "python3"
    return entry


def _object(parent: object, key: str) -> dict[str, Any]:
    value = parent.get(key) if isinstance(parent, dict) else None
    return value if isinstance(value, dict) else {}
