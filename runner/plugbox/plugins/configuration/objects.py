"""UHP's plugin and skill objects (UHP Plugins §2), to and from their models."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import msgspec
from msgspec.structs import replace

from plugbox.errors import InvalidInput
from plugbox.plugins.configuration.composition import Composition
from plugbox.plugins.findings import Violation, quoted
from plugbox.plugins.formats.detection import read_plugin
from plugbox.plugins.formats.skills import standalone_skill
from plugbox.plugins.model import Finding, Plugin, RemoteServer, Skill, StdioServer
from plugbox.plugins.packages.filelist import file_list, read_file_list
from plugbox.plugins.packages.tree import Tree
from plugbox.settings.limits import Limits

if TYPE_CHECKING:
    from plugbox.plugins.packages.store import Store

Loaded = TypeVar("Loaded", bound=Plugin | Skill)
_CAMEL_CASE = {"argument_hint": "argumentHint"}
_RULE = "UHP Plugins §3"


def plugin_object(plugin: Plugin, *, files: bool = False, blob: bool = False) -> dict[str, Any]:
    """The plugin as JSON values. With `files` this blocks. A `blob` names a package only if it is in the store."""
    return {
        "name": plugin.name,
        "enabled": plugin.enabled,
        "manifest": plugin.manifest,
        "mcpServers": [server_object(server) for server in plugin.mcp_servers],
        "skills": [{"name": skill.name, "description": skill.description} for skill in plugin.skills],
        **component_lists(plugin),
        "skipped": [finding_object(finding) for finding in plugin.skipped],
        "warnings": [finding_object(finding) for finding in plugin.warnings],
        **({"files": file_list(plugin.package)} if files else {}),
        **({"blob": plugin.package.digest} if blob else {}),
    }


def component_lists(owner: Plugin | Composition) -> dict[str, list[dict[str, Any]]]:
    """The commands, agents and hooks as JSON values, without their prompts."""
    shown = {
        "commands": ("name", "plugin", "description", "argument_hint"),
        "agents": ("name", "plugin", "description", "tools"),
        "hooks": ("event", "plugin", "matcher", "type", "command", "args"),
    }
    return {
        kind: [{_CAMEL_CASE.get(field, field): getattr(it, field) for field in fields} for it in getattr(owner, kind)]
        for kind, fields in shown.items()
    }


def finding_object(finding: Finding) -> dict[str, Any]:
    return {**msgspec.to_builtins(finding), "file": finding.file or finding.path}


def server_object(server: StdioServer | RemoteServer) -> dict[str, Any]:
    """The server as JSON values, without empty fields, and never with `auth`."""
    fields = msgspec.json.decode(msgspec.json.encode(server))
    enabled = fields.pop("enabled", True)
    return {field: value for field, value in fields.items() if value and field != "auth"} | {"enabled": enabled}


def skill_object(skill: Skill, *, files: bool = False, blob: bool = False) -> dict[str, Any]:
    """A configuration's own skill, as a harness has it."""
    return {
        "name": skill.name,
        "enabled": skill.enabled,
        **({"files": file_list(skill.package, skill.folder)} if files else {}),
        **({"blob": skill.package.digest} if blob else {}),
    }


def parse_plugin(value: object, *, limits: Limits, store: "Store | None" = None, strict: bool = True) -> Plugin:
    """A plugin from its object, by `files` or `blob`. All else is derived anew. This blocks.

    With a store, the package is put there and read from there, and the same request is not loaded twice.
    """
    if not isinstance(value, dict):
        raise InvalidInput("A plugin must be an object with files or a blob.")

    name = value.get("name")

    def read(tree: Tree) -> Plugin:
        plugin = read_plugin(tree, limits, strict=strict, name=name if isinstance(name, str) else "")
        if name not in (None, plugin.name):
            reason = f"The plugin is given as {quoted(str(name))}, but its manifest names it {plugin.name}."
            raise Violation(Finding("plugin.json", reason, rule=_RULE, fix="Leave the name out."))
        return plugin

    plugin = _loaded(value, ("plugin", strict, name), read, limits, store)
    return replace(plugin, enabled=_enabled(value))


def parse_skill(value: object, *, limits: Limits, store: "Store | None" = None) -> Skill:
    """A skill outside any plugin, by `files`, by `blob`, or by the text of its SKILL.md in `content`. This blocks."""
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        raise InvalidInput("A skill must be an object with a name and files.")
    if not value.get("files") and not value.get("blob"):
        text = value.get("content")
        value = value | {"files": [{"path": "SKILL.md", "content": text}] if text else []}

    try:
        skill = _loaded(value, ("skill", name), lambda tree: standalone_skill(name, tree, limits), limits, store)
    except Violation as violation:
        raise InvalidInput(f"In the skill {quoted(name)}, {violation.message}", **violation.detail) from None
    return replace(skill, enabled=_enabled(value))


def _loaded(
    value: dict[str, Any],
    kind: tuple[object, ...],
    read: Callable[[Tree], Loaded],
    limits: Limits,
    store: "Store | None",
) -> Loaded:
    """What `read` makes of the package that `value` gives. With a store, the result reads from the stored copy."""
    files, blob = value.get("files"), value.get("blob")
    by_blob = not files and isinstance(blob, str)
    if files is None and not by_blob:
        reason = "The package is given neither as files nor as a blob."
        raise Violation(Finding("files", reason, rule=_RULE, fix="Send its files."))
    if store is None:
        if by_blob:
            raise Violation(Finding("blob", "A blob cannot be looked up here; send the files.", rule=_RULE))
        return read(read_file_list(files, limits))

    def load() -> tuple[Tree, Loaded]:
        model = read(store.get(str(blob)) if by_blob else read_file_list(files, limits))
        stored = store.put(model.package)
        kept = model.with_package(stored) if isinstance(model, Plugin) else replace(model, package=stored)
        return stored, cast(Loaded, kept)

    try:
        return store.remembered((kind, limits, blob if by_blob else files), load)
    except (UnicodeEncodeError, OverflowError, RecursionError):
        return load()[1]  # It cannot be hashed for the cache. Loading says if that matters.


def _enabled(value: dict[str, Any]) -> bool:
    enabled = value.get("enabled")
    if not isinstance(enabled, bool | None):
        raise InvalidInput("The field enabled must be true or false.")
    return enabled is not False
