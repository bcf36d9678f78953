"""The Claude Code layout, converted into the same plugin as Agent Plugins gives. The files stay as they are."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from plugbox.plugins.findings import Findings, Violation, quoted
from plugbox.plugins.formats.documents import Document, Pointer, read_document
from plugbox.plugins.formats.manifest import MANIFEST_SCHEMA, METADATA_FIELDS, derived_name, manifest_object, unmet_type
from plugbox.plugins.formats.mcp_json import FIELDS, Server, read_server
from plugbox.plugins.formats.server_rules import contained
from plugbox.plugins.formats.skills import discover_skills, read_skill
from plugbox.plugins.model import Finding, Plugin, Skill
from plugbox.plugins.packages.tree import Tree
from plugbox.settings.limits import Limits

_RULE = "Claude Code layout"
#: Manifest fields for components that only Claude Code runs, and where each is by default.
_NOT_RUN = {
    "commands": "commands",
    "agents": "agents",
    "hooks": "hooks",
    "outputStyles": "output-styles",
    "lspServers": ".lsp.json",
}
_MAX_SERVER_FILES = 8
_READ = frozenset({"$schema", "name", "skills", "mcpServers", *METADATA_FIELDS})


def read_claude_plugin(tree: Tree, document: Document, limits: Limits, findings: Findings) -> Plugin:
    reason = "The package is in the Claude Code layout, and was converted."
    fix = "For it to load in every client, add a plugin.json with a $schema, and an mcp.json, at its root."
    findings.warnings.append(Finding(document.path, reason, rule="Agent Plugins §5.1", fix=fix))
    manifest = _manifest(document, findings)
    findings.skipped += (_not_run(Finding(path, "")) for path in _NOT_RUN.values() if path in tree)
    return Plugin(
        name=manifest["name"],
        package=tree,
        manifest=manifest,
        mcp_servers=_servers(tree, document, limits, findings),
        skills=_skills(tree, document, limits, findings),
        layout="claude",
    )


def _not_run(place: Finding) -> Finding:
    reason = "Only Claude Code runs this kind of component; its files are carried, but it is not run."
    return replace(place, reason=reason, rule=_RULE, fix="Offer it as a skill or an MCP server.")


def _manifest(document: Document, findings: Findings) -> dict[str, Any]:
    given = manifest_object(document)
    name = derived_name(given["name"]) if isinstance(given.get("name"), str) else ""
    if not name:
        reason, fix = "The manifest needs a name with a Latin letter or a digit.", 'Add "name": "my-plugin".'
        raise Violation(document.finding((), reason, _RULE, fix, near=("name",)))
    if name != given["name"]:
        reason = f"The name {quoted(given['name'])} is not valid in Agent Plugins, so the plugin is named {name}."
        findings.warnings.append(document.finding(("name",), reason, "Agent Plugins §5.5", f"Rename it to {name}."))
    manifest = {"$schema": MANIFEST_SCHEMA, "name": name}
    for field, value in given.items():
        if field in _NOT_RUN:
            findings.skipped.append(_not_run(document.finding((field,), "", "", "")))
        elif field not in _READ:
            reason = f"The field {quoted(field)} has no counterpart in Agent Plugins, and is ignored."
            findings.skipped.append(document.finding((field,), reason, _RULE, "Do not depend on it here."))
        elif field in METADATA_FIELDS and (wanted := unmet_type(field, value)):
            reason = f"The field {field} is not {wanted}, and is ignored."
            findings.skipped.append(document.finding((field,), reason, "Agent Plugins §5.4", "Correct the field."))
        elif field in METADATA_FIELDS:
            manifest[field] = value
    return manifest


def _listed(document: Document, field: str) -> list[Any]:
    value = document.value.get(field, [])
    return value if isinstance(value, list) else [value]


def _named_path(tree: Tree, document: Document, field: str, value: object) -> str:
    """The path in the package that a manifest field names."""
    path = contained(_from_root(value), tree) if isinstance(value, str) and not value.startswith("/") else None
    if path is None or (path and path not in tree):
        reason = f"{quoted(str(value))} is not a path to something in the package."
        raise Violation(document.finding((field,), reason, _RULE, "Write a path that starts with ./."))
    return path


def _skills(tree: Tree, document: Document, limits: Limits, findings: Findings) -> tuple[Skill, ...]:
    found = discover_skills(tree, limits, findings)
    visited = {"skills"}
    for value in _listed(document, "skills"):
        with findings.isolating():
            path = _named_path(tree, document, "skills", value)
            if path in visited:
                continue
            if f"{path}/SKILL.md" not in tree.by_path:
                found += discover_skills(tree, limits, findings, path)
            elif path.rpartition("/")[0] not in visited:
                found.append(read_skill(tree, path, limits, findings))
            visited.add(path)
    if "SKILL.md" in tree.by_path:
        reason, fix = "A skill at the package's root is not loaded.", "Move it to skills/NAME/SKILL.md."
        findings.skipped.append(Finding("SKILL.md", reason, rule=_RULE, fix=fix))
    skills: dict[str, Skill] = {}
    for skill in found:
        if skills.setdefault(skill.name, skill).folder != skill.folder:
            reason = f"The skill in {skills[skill.name].folder} has the same name."
            findings.skipped.append(Finding(skill.folder, reason, rule=_RULE, fix="Rename one of the two."))
    return tuple(skills.values())


def _servers(tree: Tree, manifest: Document, limits: Limits, findings: Findings) -> tuple[Server, ...]:
    servers: dict[str, Server] = {}
    for document, at, entries in _server_tables(tree, manifest, limits, findings):
        for name, entry in entries.items():
            with findings.isolating():
                place = (*at, name)
                entry = _converted(document, place, entry, findings)
                server = read_server(document, place, entry, tree, findings, fills_secrets=True)
                if servers.get(name, server) != server:
                    reason = "This entry replaces an earlier one of the same name."
                    findings.warnings.append(document.finding(place, reason, _RULE, "Keep one of the two."))
                servers[name] = server
    return tuple(servers.values())


def _server_tables(
    tree: Tree, manifest: Document, limits: Limits, findings: Findings
) -> Iterator[tuple[Document, Pointer, dict[str, Any]]]:
    """Each object that maps names to servers: `.mcp.json`, then what the manifest holds or names."""
    visited = set()
    for value in [".mcp.json"] * (".mcp.json" in tree) + _listed(manifest, "mcpServers"):
        if isinstance(value, dict):
            yield manifest, ("mcpServers",), value
            continue
        with findings.isolating():
            path = _named_path(tree, manifest, "mcpServers", value)
            if path in visited:
                continue
            visited.add(path)
            if len(visited) > _MAX_SERVER_FILES:
                reason = f"It names more than {_MAX_SERVER_FILES} files of servers, so {quoted(path)} is not read."
                raise Violation(manifest.finding(("mcpServers",), reason, _RULE, "Merge the files."))
            document = read_document(tree, path, limits)
            findings.warnings += document.repeats()
            wrapped = isinstance(document.value, dict) and "mcpServers" in document.value
            table = document.value["mcpServers"] if wrapped else document.value
            if not isinstance(table, dict):
                reason, fix = "It does not map names to servers.", "Put the servers into an object named mcpServers."
                raise Violation(document.finding((), reason, _RULE, fix))
            table.pop("$schema", None)
            yield document, ("mcpServers",) if wrapped else (), table
    if "mcp.json" in tree and "mcp.json" not in visited:
        reason, fix = "The Claude Code layout does not read servers from this file.", "Name it in mcpServers."
        findings.warnings.append(Finding("mcp.json", reason, rule=_RULE, fix=fix))


def _converted(document: Document, at: Pointer, entry: object, findings: Findings) -> object:
    """An entry as `mcp.json` would spell it. What cannot be converted is left for its rules to refuse."""
    if not isinstance(entry, dict):
        return entry
    kind = entry.get("type", "http" if "url" in entry else "stdio")
    kind = "streamable-http" if kind == "http" else kind
    if not isinstance(kind, str) or kind not in FIELDS:
        return entry
    converted = {"type": kind}
    for field, value in entry.items():
        if field in FIELDS[kind]:
            converted[field] = _renamed(value) if kind == "stdio" else value
        elif field != "type":
            reason = f"The field {quoted(field)} has no counterpart in Agent Plugins, and is ignored."
            findings.warnings.append(document.finding(at, reason, _RULE, "Do not depend on it here.", near=(field,)))
    if isinstance(command := converted.get("command"), str):
        converted["command"] = _from_root(command)
    if isinstance(cwd := converted.get("cwd"), str) and not cwd.startswith(("/", "$", "./")):
        converted["cwd"] = f"./{cwd}"
    if isinstance(env := converted.get("env"), dict):
        # Passing a placeholder on under its own name asks for what every server gets.
        for name in ("PLUGIN_ROOT", "PLUGIN_DATA"):
            if env.get(name) == f"${{{name}}}":
                del env[name]
    return converted


def _renamed(value: Any) -> Any:
    if isinstance(value, list):
        return [_renamed(item) for item in value]
    if isinstance(value, dict):
        return {key: _renamed(item) for key, item in value.items()}
    if isinstance(value, str):
        return re.sub(r"\$\{CLAUDE_(PLUGIN_(?:ROOT|DATA))(?::-[^{}]*+)?\}", r"${\1}", value)
    return value


def _from_root(path: str) -> str:
    return re.sub(r"^\$\{(?:CLAUDE_)?PLUGIN_ROOT\}/", "./", path)
