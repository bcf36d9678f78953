"""Finds which layout a package has, and reads it as a plugin."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from plugbox.errors import FileTooLarge
from plugbox.plugins.findings import Findings, Violation, quoted
from plugbox.plugins.formats.declarations import Declarations
from plugbox.plugins.formats.documents import Document, DocumentTooLarge, read_document
from plugbox.plugins.formats.manifest import MANIFEST_SCHEMA, manifest_object, read_manifest
from plugbox.plugins.formats.mcp_json import Server, bundled_program, read_server, server_entries
from plugbox.plugins.formats.skills import discover_skills
from plugbox.plugins.formats.unsupported import NOT_RUN, UNSUPPORTED_FIELDS
from plugbox.plugins.layouts import (
    BUNDLE_MANIFEST,
    COMPONENT_PATHS,
    ENTRY_FILE,
    MANIFESTS,
    MARKETPLACE_FILES,
    REGISTRY_FILE,
    ROOT_MANIFEST,
    Layout,
)
from plugbox.plugins.model import Finding, Plugin, Preferences, RemoteServer, needs_container_engine
from plugbox.plugins.packages.paths import CONTAINMENT, parents
from plugbox.plugins.packages.tree import Omission, Tree
from plugbox.settings.limits import Limits

#: Only an Agent Plugins package with one of these holds anything for a particular client.
_CLIENT_PATHS = frozenset(
    {"commands", "agents", "hooks", "hooks.json", "extensions"}.union(*(it[0] for it in UNSUPPORTED_FIELDS.values()))
)
_OMISSIONS: dict[Omission, tuple[str, str]] = {
    "outside": ("It is a link that leads outside the package", "Copy its target into the package."),
    "dangling": ("It is a link to nothing that the package holds", "Add its target, or remove the link."),
    "loop": ("It is a link that leads in a circle", "Remove the link."),
    "special": ("It is not a regular file", "Remove it."),
    "name": ("Its name is not UTF-8", "Rename it."),
    "secret": ("It may hold the author's secrets", "Give a server its secrets with --grant-env."),
    "submodule": ("It is a git submodule", "Clone the repository with its submodules, and load that folder."),
}


def read_plugin(
    tree: Tree, limits: Limits, *, strict: bool, name: str = "", preferences: Preferences | None = None
) -> Plugin:
    """Validate a package and find its components. This blocks.

    With `strict`, only Agent Plugins is taken, and only what it defines. `name` is for a package that gives none.
    """
    findings, preferences = Findings(), preferences or Preferences()
    try:
        layout, manifests = _manifests(tree, limits, strict)
    except DocumentTooLarge as error:
        detail: dict[str, Any] = msgspec.to_builtins(error.finding)
        raise FileTooLarge(error.message, max_bytes=limits.document_bytes, **detail) from None
    findings.warnings += (repeat for manifest in manifests for repeat in manifest.repeats())
    if layout == "agent-plugins":
        plugin = _read_agent_plugin(tree, manifests[0], limits, findings)
        if not strict and any(path in tree for path in _CLIENT_PATHS):
            from plugbox.plugins.formats.clients import with_client_parts

            plugin = with_client_parts(plugin, Declarations(tree, [], limits, findings))
    else:
        from plugbox.plugins.formats.clients import read_client_plugin

        plugin = read_client_plugin(Declarations(tree, manifests, limits, findings), layout, name, preferences)
    if not strict:
        findings.warnings += _unusable_parts(plugin, findings)
    return replace(
        plugin.with_package(tree.with_executables(filter(None, map(bundled_program, plugin.mcp_servers)))),
        mcp_servers=tuple(_configured(server, preferences) for server in plugin.mcp_servers),
        preferences=preferences,
        skipped=tuple(findings.skipped),
        warnings=(*findings.warnings, *omission_warnings(tree, {found.path for found in findings.skipped})),
    )


def omission_warnings(tree: Tree, reported: set[str]) -> list[Finding]:
    return [
        Finding(path, f"{_OMISSIONS[why][0]}, and is left out.", rule=CONTAINMENT, fix=_OMISSIONS[why][1])
        for path, why in tree.omitted.items()
        if why in _OMISSIONS and not (why == "outside" and reported.intersection((path, *parents(path))))
    ]


def _manifests(tree: Tree, limits: Limits, strict: bool) -> tuple[Layout, list[Document]]:
    """The layout, and what describes the package: its own manifest, its marketplace entry, both or neither."""
    root = read_document(tree, ROOT_MANIFEST, limits) if ROOT_MANIFEST in tree else None
    present = [path for path in MANIFESTS if path in tree or tree.leaves_root(path)]
    if root and (strict or not isinstance(root.value, dict) or "$schema" in root.value):
        return "agent-plugins", [root]
    if strict:
        raise _no_manifest(tree, present)
    entry = [read_document(tree, ENTRY_FILE, limits)] if ENTRY_FILE in tree else []
    for path in present:
        document = read_document(tree, path, limits)
        # Web apps and browser extensions have a manifest.json too.
        if path != BUNDLE_MANIFEST or (isinstance(document.value, dict) and "server" in document.value):
            return MANIFESTS[path], _objects([document, *entry])
    if not entry and (catalogue := next((path for path in MARKETPLACE_FILES if path in tree), None)):
        from plugbox.plugins.formats.marketplace import entry_for_root

        entry = [entry_for_root(read_document(tree, catalogue, limits), limits)]
    if entry or any(path in tree for path in COMPONENT_PATHS):
        return "claude", _objects(entry)
    if REGISTRY_FILE not in tree:
        raise _no_manifest(tree, [])
    from plugbox.plugins.formats.server_json import registry_manifest

    return "server", [registry_manifest(read_document(tree, REGISTRY_FILE, limits), limits)]


def _objects(manifests: list[Document]) -> list[Document]:
    for manifest in manifests:
        manifest_object(manifest)
    return manifests


def _no_manifest(tree: Tree, others: list[str]) -> Violation:
    reason = "The package has no plugin.json at its root."
    fix = f'Add one: {{"$schema": "{MANIFEST_SCHEMA}", "name": "my-plugin"}}'
    if others:
        reason = f"The package has no plugin.json at its root, and {others[0]} is not Agent Plugins."
    elif nested := [path for path in tree.by_path if path.endswith("/plugin.json")]:
        nearest = min(nested, key=lambda path: path.count("/"))
        fix = f"If {nearest} is the manifest, load the package from its own folder."
    return Violation(Finding(ROOT_MANIFEST, reason, rule="Agent Plugins §5.1", fix=fix))


def _unusable_parts(plugin: Plugin, findings: Findings) -> Iterator[Finding]:
    """A server that is kept although it cannot start, and a plugin that would otherwise be empty in silence."""
    containers = list(filter(needs_container_engine, plugin.mcp_servers))
    for server in containers:
        reason = f"The server {quoted(server.name)} starts a container, and a sandbox has no container engine."
        fix = "Use the same server's npm or PyPI package, or its remote URL, with `plugbox plugins add`."
        yield Finding(f"mcpServers/{server.name}", reason, rule=NOT_RUN, fix=fix)
    if not (plugin.is_usable or containers or findings.skipped):
        reason = "The package has no server, skill, command, agent or hook."
        yield Finding(".", reason, rule=NOT_RUN, fix="If it is built from other folders, load the built package.")


def _configured(server: Server, preferences: Preferences) -> Server:
    if isinstance(server, RemoteServer):
        return server
    return replace(server, args=server.args + preferences.args.get(server.name, ()), env=server.env | preferences.env)


def _read_agent_plugin(tree: Tree, document: Document, limits: Limits, findings: Findings) -> Plugin:
    manifest = read_manifest(document, findings)
    servers: list[Server] = []
    if "mcp.json" in tree:
        with findings.isolating():
            declared = read_document(tree, "mcp.json", limits)
            findings.warnings += declared.repeats()
            for name, entry in server_entries(declared).items():
                with findings.isolating():
                    servers.append(read_server(declared, ("mcpServers", name), entry, tree, findings))
    elif unread := next((path for path in tree.by_path if path.lower() in ("mcp.json", ".mcp.json")), None):
        reason, fix = "Agent Plugins does not read servers from this file.", "Declare the servers in mcp.json."
        findings.warnings.append(Finding(unread, reason, rule="Agent Plugins §7.2.1", fix=fix))
    skills = discover_skills(tree, limits, findings, manifest["name"])
    return Plugin(name=manifest["name"], package=tree, manifest=manifest, mcp_servers=tuple(servers), skills=skills)
