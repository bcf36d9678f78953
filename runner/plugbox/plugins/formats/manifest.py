"""The rules for `plugin.json` (Agent Plugins §5 and §8.1)."""

import re
from typing import Any
from unicodedata import normalize

import msgspec

from plugbox.errors import UnsupportedPluginSchema
from plugbox.plugins.findings import Findings, Violation, quoted
from plugbox.plugins.formats.documents import Document

MANIFEST_SCHEMA = "https://agent-plugins.org/schemas/1.0.0/plugin.schema.json"
#: What discovery lists as `plugin_schemas`.
PLUGIN_SCHEMAS = (MANIFEST_SCHEMA,)
NAME_LENGTH = 64

_TEXT_FIELDS = ("version", "description", "homepage", "repository", "license")
METADATA_FIELDS = (*_TEXT_FIELDS, "author", "keywords")
_FIELDS = frozenset({"$schema", "name", "extensions", *METADATA_FIELDS})


def is_plugin_name(name: str) -> bool:
    if len(name) > NAME_LENGTH or "--" in name or ".." in name:
        return False
    return re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name) is not None


def derived_name(text: str) -> str:
    """The plugin name that UHP Plugins §5 derives from free text. Empty if nothing remains."""
    name = re.sub(r"\.+", ".", re.sub(r"[^a-z0-9.]+", "-", normalize("NFC", text).lower()))
    return name.strip("-.")[:NAME_LENGTH].rstrip("-.")


def read_manifest(document: Document, findings: Findings) -> dict[str, Any]:
    """The manifest without the fields that are ignored. Raises if the plugin must be rejected."""
    manifest = manifest_object(document)
    _check_schema(document)
    name = manifest.get("name")
    if not isinstance(name, str):
        reason = "The name must be a string." if "name" in manifest else "The name is missing."
        fix = 'Add a name, such as "name": "my-plugin".'
        raise Violation(document.finding((), reason, "Agent Plugins §5.3", fix, near=("name",)))
    if not is_plugin_name(name):
        reason = (
            f"The name {quoted(name)} must be 1 to 64 of a-z, 0-9, '-' and '.', "
            "with a letter or digit at each end, and no '--' or '..'."
        )
        fix = f'Use a name such as "{derived_name(name) or "my-plugin"}".'
        raise Violation(document.finding((), reason, "Agent Plugins §5.5", fix, near=("name",)))
    for field in METADATA_FIELDS:
        if field in manifest and (wanted := unmet_type(field, manifest[field])):
            reason, fix = f"The field {field} must be {wanted}.", "Correct the field, or remove it."
            raise Violation(document.finding((), reason, "Agent Plugins §5.4", fix, near=(field,)))
    return {field: value for field, value in manifest.items() if _is_kept(document, field, findings)}


def manifest_object(document: Document) -> dict[str, Any]:
    if not isinstance(document.value, dict):
        reason, fix = "The manifest must be a JSON object.", "Put the fields between { and }."
        raise Violation(document.finding((), reason, "Agent Plugins §5.2", fix))
    return document.value


def unmet_type(field: str, value: object) -> str | None:
    """What a metadata field must be, if `value` is not that."""
    if field == "keywords":
        return None if is_text_list(value) else "a list of strings"
    if field == "author":
        fits = isinstance(value, dict) and is_text_map(value) and value.keys() <= {"name", "email", "url"}
        return None if fits else "an object with only name, email and url, each a string"
    return None if isinstance(value, str) else "a string"


def is_text_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def is_text_map(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(item, str) for item in value.values())


def _check_schema(document: Document) -> None:
    schema = document.value.get("$schema")
    if schema == MANIFEST_SCHEMA:
        return
    rule, fix = "Agent Plugins §5.2", f'Write "$schema": "{MANIFEST_SCHEMA}".'
    if not isinstance(schema, str) or not schema:
        reason = "The $schema field must be a URL." if "$schema" in document.value else "The $schema field is missing."
        raise Violation(document.finding((), reason, rule, fix, near=("$schema",)))
    reason = f"The $schema {quoted(schema)} is not supported; only Agent Plugins 1.0.0 is."
    finding = document.finding((), reason, rule, fix, near=("$schema",))
    raise UnsupportedPluginSchema(
        Violation(finding).message, supported=list(PLUGIN_SCHEMAS), **msgspec.to_builtins(finding)
    )


def _is_kept(document: Document, field: str, findings: Findings) -> bool:
    if field not in _FIELDS:
        fixes = {"skills": "Remove it: skills are found in skills/.", "mcpServers": "Move the servers to mcp.json."}
        fix = fixes.get(field, "Remove it, or move it under a namespace in extensions.")
        reason = f"The field {quoted(field)} is not part of the manifest, and is ignored."
        findings.skipped.append(document.finding((field,), reason, "Agent Plugins §5.2", fix))
        return False
    if field != "extensions":
        return True
    extensions, rule, fix = document.value[field], "Agent Plugins §8.1", "Map each namespace to an object."
    if not isinstance(extensions, dict):
        findings.skipped.append(document.finding((field,), "The field is not an object, and is ignored.", rule, fix))
        return False
    findings.warnings += (
        document.finding((field, namespace), "The value is not an object; other clients may refuse it.", rule, fix)
        for namespace, value in extensions.items()
        if not isinstance(value, dict)
    )
    return True
