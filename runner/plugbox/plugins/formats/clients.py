"""Reads a package in a client's own layout as that client would. The files stay as they are."""

from typing import Any

from msgspec.structs import replace

from plugbox.plugins.findings import Findings, Violation, quoted
from plugbox.plugins.formats.client_servers import ServerReader
from plugbox.plugins.formats.declarations import LAYOUT_RULE, Declarations
from plugbox.plugins.formats.documents import Document
from plugbox.plugins.formats.hooks import read_hooks
from plugbox.plugins.formats.manifest import MANIFEST_SCHEMA, METADATA_FIELDS, derived_name, unmet_type
from plugbox.plugins.formats.mcp_json import Server
from plugbox.plugins.formats.mcpb import BUNDLE_FIELDS, bundle_entry
from plugbox.plugins.formats.options import read_options
from plugbox.plugins.formats.prompts import PromptReader
from plugbox.plugins.formats.skills import client_skills
from plugbox.plugins.formats.unsupported import UNSUPPORTED_FIELDS, unsupported_parts
from plugbox.plugins.layouts import COMPONENT_FIELDS, Layout
from plugbox.plugins.model import Finding, Plugin, Preferences

_CLIENTS = {"claude": "Claude Code", "codex": "Codex", "cursor": "Cursor", "copilot": "Copilot", "mcpb": "MCPB"}
#: What a client only shows in its catalogue.
_DISPLAY_FIELDS = ("displayName", "category", "tags", "interface", "logo", "icon", "publisher", "metadata", "variables")
_KNOWN_FIELDS = frozenset(
    {"$schema", "name", *METADATA_FIELDS, *COMPONENT_FIELDS, *UNSUPPORTED_FIELDS, *_DISPLAY_FIELDS, *BUNDLE_FIELDS}
)
#: The first of these that exists is read without being named.
_SERVER_FILES = {"claude": (".mcp.json",), "codex": (".mcp.json",), "server": ()}
_ANY_SERVER_FILE = (".mcp.json", "mcp.json", ".github/mcp.json")


def read_client_plugin(declared: Declarations, layout: Layout, name: str, preferences: Preferences) -> Plugin:
    """`name` is for a package whose manifests give none."""
    tree, findings = declared.tree, declared.findings
    if layout in _CLIENTS:
        reason = f"The package is in the {_CLIENTS[layout]} layout, and was converted."
        fix = "For it to load in every client, add a plugin.json with a $schema, and an mcp.json, at its root."
        path = declared.manifests[0].path if declared.manifests else "."
        findings.warnings.append(Finding(path, reason, rule="Agent Plugins §5.1", fix=fix))
    manifest: dict[str, Any] = {"$schema": MANIFEST_SCHEMA, "name": _name(declared, name)}
    for document in reversed(declared.manifests):
        manifest |= _metadata(document, findings)
    name = manifest["name"]
    options, values = read_options(declared, name, preferences)
    in_project = layout not in ("copilot", "mcpb")
    reader = ServerReader(tree, findings, name, options, values, preferences, in_project=in_project)
    plugin = Plugin(
        name=name,
        package=tree,
        manifest=manifest,
        mcp_servers=_servers(declared, layout, name, reader),
        options=options,
        option_values=values,
        layout=layout,
    )
    if layout in ("mcpb", "server"):  # The files are the server's own, whatever their names.
        return plugin
    plugin = replace(plugin, skills=client_skills(declared, name), bin="bin" if "bin" in tree.folders else None)
    return with_client_parts(plugin, declared)


def with_client_parts(plugin: Plugin, declared: Declarations) -> Plugin:
    """The plugin with its commands, agents and hooks. What else it holds for some client is noted as skipped."""
    prompts = PromptReader(declared, plugin.name)
    plugin = replace(plugin, commands=prompts.commands(), agents=prompts.agents(), hooks=read_hooks(declared, plugin))
    declared.findings.skipped += unsupported_parts(declared)
    return plugin


def _name(declared: Declarations, fallback: str) -> str:
    document = next((it for it in declared.manifests if isinstance(it.value.get("name"), str)), None)
    given = document.value["name"] if document else fallback
    if not (name := derived_name(given) or derived_name(fallback)):
        reason = "The package needs a name with a Latin letter or a digit."
        fix = 'Add "name": "my-plugin" to its manifest, such as .claude-plugin/plugin.json.'
        raise Violation(Finding(document.path if document else ".", reason, rule=LAYOUT_RULE, fix=fix))
    if document and name != given:
        reason = f"The name {quoted(given)} is not valid in Agent Plugins, so the plugin is named {name}."
        finding = document.finding(("name",), reason, "Agent Plugins §5.5", f"Rename it to {name}.")
        declared.findings.warnings.append(finding)
    return name


def _metadata(document: Document, findings: Findings) -> dict[str, Any]:
    metadata = {}
    for field, value in document.value.items():
        if field == "repository" and isinstance(value, dict):
            value = value.get("url")
        if field not in _KNOWN_FIELDS:
            reason = f"The field {quoted(field)} is unknown, and is ignored."
            findings.warnings.append(document.finding((field,), reason, LAYOUT_RULE, "Do not depend on it here."))
        elif field in METADATA_FIELDS and (wanted := unmet_type(field, value)):
            reason = f"The field {field} is not {wanted}, and is ignored."
            findings.warnings.append(document.finding((field,), reason, "Agent Plugins §5.4", "Correct the field."))
        elif field in METADATA_FIELDS:
            metadata[field] = value
    return metadata


def _servers(declared: Declarations, layout: Layout, name: str, reader: ServerReader) -> tuple[Server, ...]:
    findings = declared.findings
    servers: dict[str, Server] = {}
    if layout == "mcpb":
        with findings.isolating():
            manifest = declared.manifests[0]
            servers[name] = reader.read(manifest, ("server",), name, bundle_entry(manifest))
        return tuple(servers.values())
    read = set()
    for document, at, entries in declared.tables("mcpServers", _SERVER_FILES.get(layout, _ANY_SERVER_FILE)):
        read.add(document.path)
        for key, entry in entries.items():
            with findings.isolating():
                server = reader.read(document, (*at, key), key, entry)
                if servers.get(key, server) != server:
                    reason = "This entry replaces an earlier one of the same name."
                    findings.warnings.append(document.finding((*at, key), reason, LAYOUT_RULE, "Keep one of the two."))
                servers[key] = server
    if "mcp.json" in declared.tree and not read:
        reason, fix = "This layout does not read servers from this file.", "Name it in mcpServers."
        findings.warnings.append(Finding("mcp.json", reason, rule=LAYOUT_RULE, fix=fix))
    return tuple(servers.values())
