"""A configuration from JSON, spelled as in a UHP harness."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from plugbox.errors import InvalidInput, PlugboxError
from plugbox.plugins.configuration.composition import Configuration, NetworkRequest
from plugbox.plugins.findings import Violation, quoted
from plugbox.plugins.formats.documents import read_json_file
from plugbox.plugins.formats.manifest import derived_name
from plugbox.plugins.formats.server_rules import BadServer, check_remote
from plugbox.plugins.model import Plugin, RemoteServer, Skill
from plugbox.plugins.packages.sources import canonical_source
from plugbox.settings import Limits, Settings

if TYPE_CHECKING:
    from plugbox.plugins.packages.store import Store

Item = TypeVar("Item")
_FIELDS = ("plugins", "mcpServers", "skills", "disabledTools", "network")
_SNAKE_CASE = {"mcpServers": "mcp_servers", "disabledTools": "disabled_tools"}


def parse_configuration(
    value: object, *, limits: Limits, store: "Store | None" = None, strict: bool = True
) -> Configuration:
    """A configuration from a request. It names no host path, and with `strict` takes Agent Plugins only. This blocks.

    Other fields of a harness are ignored. With a store, packages are put there, and a `blob` is found there.
    """
    from plugbox.plugins.configuration.objects import parse_plugin, parse_skill

    return _parse(
        _object(value),
        lambda entry: parse_plugin(entry, limits=limits, store=store, strict=strict),
        lambda entry: parse_skill(entry, limits=limits, store=store),
        strict,
    )


def read_configuration(path: str | os.PathLike[str], settings: Settings, *, strict: bool = False) -> Configuration:
    """A configuration from a file. There a plugin may also be a SOURCE, and a skill a folder, relative to it."""
    from difflib import get_close_matches

    value = _read(path, settings.limits)
    known = [*_FIELDS, *_SNAKE_CASE.values()]
    if "$schema" in value and "plugin.schema" in str(value["$schema"]):
        raise InvalidInput(f"{path} is a package's manifest, not a configuration; name its folder with -p.")
    # A person typed this file, and `netwrok` must not leave the network open in silence.
    for field in value.keys() - set(known):
        if meant := get_close_matches(field, known, 1, cutoff=0.8):
            raise InvalidInput(f"The field {quoted(field)} is unknown; write {meant[0]}.", param=field)
    if table := editor_servers(value):
        from plugbox.plugins.configuration.bare_servers import with_editor_servers

        if strict:
            raise InvalidInput(f"{path} is an editor's list of servers, and --strict takes Agent Plugins only.")
        rest = _from_file(
            {key: it for key, it in value.items() if not _is_editors(key, it)}, Path(path).parent, settings
        )
        return with_editor_servers(rest, table, canonical_source(Path(path)), settings.limits)
    if table is not None or (value and value.keys().isdisjoint((*known, "name", "id"))):
        raise InvalidInput(f"{path} has no server, plugin or skill; a configuration has {', '.join(_FIELDS)}.")
    return _from_file(value, Path(path).parent, settings, strict)


def editor_servers(value: dict[str, Any]) -> dict[str, Any] | None:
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
        return _object(read_json_file(Path(path), limits))
    except Violation as violation:
        raise InvalidInput(violation.message, **violation.detail) from None


def _object(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidInput("A configuration must be a JSON object.")
    return value


def _from_file(value: dict[str, Any], base: Path, settings: Settings, strict: bool = False) -> Configuration:
    from plugbox.plugins.configuration.objects import parse_plugin, parse_skill
    from plugbox.plugins.loading import load, load_skill
    from plugbox.plugins.packages.store import Store

    limits = settings.limits

    def store_for(entry: object) -> "Store | None":
        return Store(settings) if isinstance(entry, dict) and entry.get("blob") else None

    def plugin(entry: object) -> Plugin:
        if isinstance(entry, str):
            return load(entry, strict=strict, settings=settings, base=base)
        return parse_plugin(entry, limits=limits, store=store_for(entry), strict=strict)

    def skill(entry: object) -> Skill:
        if isinstance(entry, str):
            return load_skill(entry, settings=settings, base=base)
        return parse_skill(entry, limits=limits, store=store_for(entry))

    return _parse(value, plugin, skill, strict)


def parse_remote_server(entry: object) -> RemoteServer:
    """One entry of a harness's own `mcpServers`."""
    if isinstance(entry, dict) and (entry.get("transport") == "stdio" or entry.get("command")):
        raise InvalidInput("A stdio server can be declared only in a plugin; this list is for remote servers.")
    server = converted(entry, RemoteServer)
    try:
        check_remote(server, packaged=False)
    except BadServer as bad:
        raise InvalidInput(bad.reason) from None
    return server


def converted(value: object, kind: type[Item]) -> Item:
    """A JSON value as a `kind`. A field that is null counts as absent."""
    if isinstance(value, dict):
        value = {field: item for field, item in value.items() if item is not None}
    try:
        msgspec.json.encode(value)  # Refuses half a surrogate pair, which no later step could write.
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"{error}.") from None
    except (UnicodeEncodeError, RecursionError):
        raise InvalidInput("The value is not valid Unicode, or is nested too deeply.") from None


def _parse(
    value: dict[str, Any], plugin: Callable[[object], Plugin], skill: Callable[[object], Skill], strict: bool
) -> Configuration:
    _refuse_misspellings(value)
    network = value.get("network")
    return Configuration(
        mcp_servers=_items(value, "mcpServers", parse_remote_server),
        disabled_tools=_items(value, "disabledTools", lambda entry: converted(entry, str)),
        network=None if network is None else _at("network", network, lambda it: converted(it, NetworkRequest)),
        skills=_items(value, "skills", skill),
        plugins=_items(value, "plugins", plugin),
        strict=strict,
    )


def _refuse_misspellings(value: dict[str, Any]) -> None:
    """Unknown fields are ignored, but `disabled-tools` must not leave a tool enabled in silence."""

    def bare(field: str) -> str:
        return field.lower().replace("_", "").replace("-", "").strip().removesuffix("s")

    # A harness that is read back has no `plugin` or `skill`, so those can only be typing errors.
    meant = {bare(field): field for field in _FIELDS}
    for field in value.keys() - {*_FIELDS, *_SNAKE_CASE.values()}:
        if bare(field) in meant:
            raise InvalidInput(f"The field {quoted(field)} is unknown; write {meant[bare(field)]}.", param=field)


def _items(value: dict[str, Any], field: str, parse: Callable[[object], Item]) -> tuple[Item, ...]:
    # A client that edits what it read sends both spellings, and the one that it added is the snake_case one.
    if value.get(_SNAKE_CASE.get(field, field)) is not None:
        field = _SNAKE_CASE.get(field, field)
    entries = value.get(field)
    if not isinstance(entries, list | None):
        raise InvalidInput(f"The field {field} must be a list, as in a UHP harness.", param=field)
    return tuple(_at(f"{field}.{index}", entry, parse) for index, entry in enumerate(entries or ()))


def _at(param: str, entry: object, parse: Callable[[object], Item]) -> Item:
    try:
        return parse(entry)
    except PlugboxError as error:
        error.param = param
        error.message = f"In {param}: {error.message}"
        error.args = (error.message,)
        raise
