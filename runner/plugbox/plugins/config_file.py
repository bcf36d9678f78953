"""Reads a configuration from a file that the operator names: a harness, or an editor's list of servers."""

import os
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from plugbox.errors import InvalidInput
from plugbox.plugins.configuration.composition import Configuration
from plugbox.plugins.configuration.objects import parse_plugin, parse_skill
from plugbox.plugins.configuration.parsing import FIELDS, SNAKE_CASE, configuration_object, parse_fields
from plugbox.plugins.findings import Violation, quoted
from plugbox.plugins.formats.documents import read_json_file
from plugbox.plugins.formats.manifest import derived_name
from plugbox.plugins.loading import load, load_skill
from plugbox.plugins.model import Plugin, Skill
from plugbox.plugins.packages.sources import canonical_source
from plugbox.plugins.packages.store import Store
from plugbox.settings import Limits, Settings


def read_configuration(path: str | os.PathLike[str], settings: Settings, *, strict: bool = False) -> Configuration:
    """A configuration from a file. There a plugin may also be a SOURCE, and a skill a folder, relative to it."""

    value = _read(path, settings.limits)
    known = [*FIELDS, *SNAKE_CASE.values()]
    if "$schema" in value and "plugin.schema" in str(value["$schema"]):
        raise InvalidInput(f"{path} is a package's manifest, not a configuration; name its folder with -p.")
    # A person typed this file, and `netwrok` must not leave the network open in silence.
    for field in value.keys() - set(known):
        if meant := get_close_matches(field, known, 1, cutoff=0.8):
            raise InvalidInput(f"The field {quoted(field)} is unknown; write {meant[0]}.", param=field)
    if table := _editor_servers(value):
        from plugbox.plugins.configuration.bare_servers import with_editor_servers

        if strict:
            raise InvalidInput(f"{path} is an editor's list of servers, and --strict takes Agent Plugins only.")
        rest = _from_file(
            {key: it for key, it in value.items() if not _is_editors(key, it)}, Path(path).parent, settings
        )
        return with_editor_servers(rest, table, canonical_source(Path(path)), settings.limits)
    if table is not None or (value and value.keys().isdisjoint((*known, "name", "id"))):
        raise InvalidInput(f"{path} has no server, plugin or skill; a configuration has {', '.join(FIELDS)}.")
    return _from_file(value, Path(path).parent, settings, strict)


def _editor_servers(value: dict[str, Any]) -> dict[str, Any] | None:
    """The entries by name, if this is an editor's file. A harness has a list there instead."""
    nested = value["mcp"].get("servers") if isinstance(value.get("mcp"), dict) else None
    return next((it for it in (value.get("mcpServers"), value.get("servers"), nested) if isinstance(it, dict)), None)


def _is_editors(field: str, value: object) -> bool:
    return isinstance(value, dict) and field != "network"


def read_own_parts(path: str | os.PathLike[str], settings: Settings) -> tuple[str, Configuration]:
    """A harness's name, or else its id, and its configuration without the plugins, which are not loaded."""
    value = _read(path, settings.limits)
    names = (derived_name(name) for name in (value.get("name"), value.get("id")) if isinstance(name, str))
    return next(filter(None, names), ""), _from_file(value | {"plugins": []}, Path(path).parent, settings)


def _read(path: str | os.PathLike[str], limits: Limits) -> dict[str, Any]:
    try:
        return configuration_object(read_json_file(Path(path), limits))
    except Violation as violation:
        raise InvalidInput(violation.message, **violation.detail) from None


def _from_file(value: dict[str, Any], base: Path, settings: Settings, strict: bool = False) -> Configuration:

    limits = settings.limits

    def store_for(entry: object) -> Store | None:
        return Store(settings) if isinstance(entry, dict) and entry.get("blob") else None

    def plugin(entry: object) -> Plugin:
        if isinstance(entry, str):
            return load(entry, strict=strict, settings=settings, base=base)
        return parse_plugin(entry, limits=limits, store=store_for(entry), strict=strict)

    def skill(entry: object) -> Skill:
        if isinstance(entry, str):
            return load_skill(entry, settings=settings, base=base)
        return parse_skill(entry, limits=limits, store=store_for(entry))

    return parse_fields(value, plugin, skill, strict)
