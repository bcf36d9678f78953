"""Finds which layout a package has, and reads it as a plugin."""

from typing import Any

import msgspec
from msgspec.structs import replace

from plugbox.errors import FileTooLarge
from plugbox.plugins.findings import Findings, Violation
from plugbox.plugins.formats.documents import Document, DocumentTooLarge, read_document
from plugbox.plugins.formats.manifest import MANIFEST_SCHEMA, read_manifest
from plugbox.plugins.formats.mcp_json import Server, bundled_program, read_server, server_entries
from plugbox.plugins.formats.skills import discover_skills
from plugbox.plugins.model import Finding, Plugin
from plugbox.plugins.packages.paths import CONTAINMENT, parents
from plugbox.plugins.packages.tree import Omission, Tree
from plugbox.settings.limits import Limits

#: In order of precedence. The first counts only if it has a `$schema`.
MANIFESTS = ("plugin.json", ".claude-plugin/plugin.json", ".plugin/plugin.json")

_OMISSIONS: dict[Omission, tuple[str, str]] = {
    "outside": ("It is a link that leads outside the package", "Copy its target into the package."),
    "dangling": ("It is a link to nothing that the package holds", "Add its target, or remove the link."),
    "loop": ("It is a link that leads in a circle", "Remove the link."),
    "special": ("It is not a regular file", "Remove it."),
    "name": ("Its name is not UTF-8", "Rename it."),
    "secret": ("It may hold the author's secrets", "Give a server its secrets with --grant-env."),
    "submodule": ("It is a git submodule", "Clone the repository with its submodules, and load that folder."),
}


def read_plugin(tree: Tree, limits: Limits, *, strict: bool) -> Plugin:
    """Validate a package and find its components. With `strict`, only Agent Plugins is taken. This blocks."""
    findings = Findings()
    document = _manifest(tree, limits, strict)
    findings.warnings += document.repeats()
    if document.path == MANIFESTS[0]:
        plugin = _read_agent_plugin(tree, document, limits, findings)
    else:
        from plugbox.plugins.formats.claude import read_claude_plugin

        plugin = read_claude_plugin(tree, document, limits, findings)
    return replace(
        plugin.with_package(tree.with_executables(filter(None, map(bundled_program, plugin.mcp_servers)))),
        skipped=tuple(findings.skipped),
        warnings=(*findings.warnings, *omission_warnings(tree, {found.path for found in findings.skipped})),
    )


def omission_warnings(tree: Tree, reported: set[str]) -> list[Finding]:
    return [
        Finding(path, f"{_OMISSIONS[why][0]}, and is left out.", rule=CONTAINMENT, fix=_OMISSIONS[why][1])
        for path, why in tree.omitted.items()
        if why in _OMISSIONS and not (why == "outside" and reported.intersection((path, *parents(path))))
    ]


def _manifest(tree: Tree, limits: Limits, strict: bool) -> Document:
    root, *others = MANIFESTS
    other = next((path for path in others if path in tree or tree.leaves_root(path)), None)
    try:
        document = read_document(tree, root, limits) if root in tree else None
        declared = document and isinstance(document.value, dict) and "$schema" in document.value
        if other and not strict and not declared:
            return read_document(tree, other, limits)
    except DocumentTooLarge as error:
        detail: dict[str, Any] = msgspec.to_builtins(error.finding)
        raise FileTooLarge(error.message, max_bytes=limits.document_bytes, **detail) from None
    if document:
        return document
    reason = "The package has no plugin.json at its root."
    fix = f'Add one: {{"$schema": "{MANIFEST_SCHEMA}", "name": "my-plugin"}}'
    if other:
        reason = f"The package has no plugin.json at its root, and {other} is not Agent Plugins."
    elif nested := [path for path in tree.by_path if path.endswith("/plugin.json")]:
        nearest = min(nested, key=lambda path: path.count("/"))
        fix = f"If {nearest} is the manifest, load the package from its own folder."
    raise Violation(Finding(root, reason, rule="Agent Plugins §5.1", fix=fix))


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
    skills = tuple(discover_skills(tree, limits, findings))
    return Plugin(name=manifest["name"], package=tree, manifest=manifest, mcp_servers=tuple(servers), skills=skills)
