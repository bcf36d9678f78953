"""Makes a plugin of a server that has no package: a command, a URL, or an entry of an editor's file."""

import re
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from msgspec.structs import replace

from plugbox.errors import InvalidInput
from plugbox.plugins.configuration.composition import Configuration
from plugbox.plugins.findings import quoted
from plugbox.plugins.formats.client_servers import VERBATIM, is_switched_off
from plugbox.plugins.formats.detection import read_plugin
from plugbox.plugins.formats.manifest import derived_name
from plugbox.plugins.layouts import SERVER_MANIFEST
from plugbox.plugins.model import Plugin
from plugbox.plugins.packages.sources import SERVER_PREFIX
from plugbox.plugins.packages.tree import one_file
from plugbox.settings import Limits, Settings
from plugbox.text import as_json


def bare_server(name: str, command: Sequence[str], settings: Settings) -> Plugin:
    """A plugin for one run, with the one stdio server `name`. Its source and its data follow the exact command."""
    plugin_name = derived_name(f"{name[:40]}-{_fingerprint(command)[:8]}")
    plugin = _checked(_server_plugin(plugin_name, name, command_entry(command), settings.limits))
    return _without_entry(plugin, SERVER_PREFIX + plugin_name)


def added_server(name: str, entry: Mapping[str, Any], settings: Settings) -> Plugin:
    """A plugin to install, with the one server `name`. `entry` is spelled as in an editor's file, and is stored."""
    if not derived_name(name):
        raise InvalidInput(f"The name {quoted(name)} needs a Latin letter or a digit.")
    plugin = _checked(_server_plugin(derived_name(name), name, dict(entry), settings.limits))
    return replace(plugin, source=SERVER_PREFIX + plugin.name)


def command_entry(command: Sequence[str]) -> dict[str, Any]:
    """The entry for a command line as it was typed."""
    if not command:
        raise InvalidInput("Name the server's command after --.")
    return {"command": command[0], "args": list(command[1:]), VERBATIM: True}


def with_editor_servers(base: Configuration, entries: Mapping[str, object], file: str, limits: Limits) -> Configuration:
    """`base` with each entry as a plugin of its own, so that the servers are kept apart."""
    plugins, disabled = list(base.plugins), list(base.disabled_tools)
    for name, entry in entries.items():
        if is_switched_off(entry):
            continue
        if isinstance(entry, dict):
            tools = [entry.pop(field, []) for field in ("disabledTools", "excludeTools")]
            disabled += (f"{name}/{tool}" for it in tools for tool in (it if isinstance(it, list) else [it]))
        # Editors' files often give one name to different servers, and each has its own data.
        plugin_name = derived_name(f"{name[:40]}-{_fingerprint((file, name))[:8]}")
        plugin = _server_plugin(plugin_name, name, entry, limits)
        plugins.append(_without_entry(plugin, f"{SERVER_PREFIX}{name}@{file}"))
    return replace(base, plugins=plugins, disabled_tools=disabled)


def _server_plugin(plugin_name: str, name: str, entry: object, limits: Limits) -> Plugin:
    if isinstance(entry, dict):  # With no package, a relative path is one of the project.
        for field, pattern in (("command", r"[^/$].*/.*"), ("cwd", r"[^/$].*")):
            if isinstance(path := entry.get(field), str) and re.fullmatch(pattern, path):
                entry = entry | {field: f"${{CLAUDE_PROJECT_DIR}}/{path.removeprefix('./')}"}
    manifest = as_json({"name": plugin_name, "mcpServers": {"mcpServers": {name: entry}}})
    return read_plugin(one_file(SERVER_MANIFEST, manifest), limits, strict=False)


def _checked(plugin: Plugin) -> Plugin:
    if plugin.skipped:
        raise InvalidInput(plugin.skipped[0].advice)
    return plugin


def _without_entry(plugin: Plugin, source: str) -> Plugin:
    """The entry may hold a key, which must not reach the sandbox's files or a checkpoint."""
    package = one_file(SERVER_MANIFEST, as_json({"name": plugin.name}))
    return replace(plugin, package=package, source=source)


def _fingerprint(value: object) -> str:
    return sha256(as_json(value)).hexdigest()
