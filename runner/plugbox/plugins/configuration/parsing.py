"""A configuration from JSON, spelled as in a UHP harness."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from plugbox.errors import InvalidInput, PlugboxError
from plugbox.plugins.configuration.composition import Configuration, NetworkRequest
from plugbox.plugins.findings import quoted
from plugbox.plugins.formats.server_rules import BadServer, check_remote
from plugbox.plugins.model import Plugin, RemoteServer, Skill
from plugbox.settings import Limits

if TYPE_CHECKING:
    from plugbox.plugins.packages.store import Store

Item = TypeVar("Item")
FIELDS = ("plugins", "mcpServers", "skills", "disabledTools", "network")
SNAKE_CASE = {"mcpServers": "mcp_servers", "disabledTools": "disabled_tools"}


def parse_configuration(
    value: object, *, limits: Limits, store: "Store | None" = None, strict: bool = True
) -> Configuration:
    """A configuration from a request. It names no host path, and with `strict` takes Agent Plugins only. This blocks.

    Other fields of a harness are ignored. With a store, packages are put there, and a `blob` is found there.
    """
    from plugbox.plugins.configuration.objects import parse_plugin, parse_skill

    return parse_fields(
        configuration_object(value),
        lambda entry: parse_plugin(entry, limits=limits, store=store, strict=strict),
        lambda entry: parse_skill(entry, limits=limits, store=store),
        strict,
    )


def configuration_object(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidInput("A configuration must be a JSON object.")
    return value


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


def parse_fields(
    value: dict[str, Any], plugin: Callable[[object], Plugin], skill: Callable[[object], Skill], strict: bool
) -> Configuration:
    """A configuration whose plugins and skills are read by the given functions."""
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
    meant = {bare(field): field for field in FIELDS}
    for field in value.keys() - {*FIELDS, *SNAKE_CASE.values()}:
        if bare(field) in meant:
            raise InvalidInput(f"The field {quoted(field)} is unknown; write {meant[bare(field)]}.", param=field)


def _items(value: dict[str, Any], field: str, parse: Callable[[object], Item]) -> tuple[Item, ...]:
    # A client that edits what it read sends both spellings, and the one that it added is the snake_case one.
    if value.get(SNAKE_CASE.get(field, field)) is not None:
        field = SNAKE_CASE.get(field, field)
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
