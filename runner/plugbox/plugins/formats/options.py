"""The options that a plugin asks its user for: Claude Code's `userConfig`, and MCPB's `user_config`."""

import re
from typing import Any

import msgspec

from plugbox.plugins.findings import Violation
from plugbox.plugins.formats.declarations import LAYOUT_RULE, Declarations
from plugbox.plugins.model import Option, Preferences

OptionValues = dict[str, tuple[str, ...]]
#: A default is copied to each place that uses it.
_DEFAULT_LENGTH = 1024


def read_options(
    declared: Declarations, plugin: str, preferences: Preferences
) -> tuple[dict[str, Option], OptionValues]:
    """The options, and the configured or default value of each that is not sensitive."""
    options: dict[str, Option] = {}
    values: OptionValues = {}
    for field in ("userConfig", "user_config"):
        for manifest, table in declared.values(field):
            for key, entry in table.items() if isinstance(table, dict) else [("", table)]:
                with declared.findings.isolating():
                    try:
                        option = msgspec.convert(entry, Option)
                    except msgspec.ValidationError as error:
                        fix = "Give each option a type, a title and a description."
                        raise Violation(manifest.finding((field, key), f"{error}.", LAYOUT_RULE, fix)) from None
                    if len(as_text(entry.get("default"))) > _DEFAULT_LENGTH:
                        reason = f"Its default has over {_DEFAULT_LENGTH:,} characters, which is the limit."
                        raise Violation(manifest.finding((field, key), reason, LAYOUT_RULE, "Shorten it."))
                    if "\0" in "".join(default := _texts(entry.get("default"))):
                        reason = "Its default has the NUL character, which no process can be given."
                        raise Violation(manifest.finding((field, key), reason, LAYOUT_RULE, "Remove it."))
                    options[key] = option
                    if option.sensitive:
                        continue
                    values[key] = preferences.options.get(key, default)
                    if option.required and not values[key]:
                        reason, fix = "This option is required, and has no value.", how_to_set(plugin, "--set", key)
                        declared.findings.warnings.append(manifest.finding((field, key), reason, LAYOUT_RULE, fix))
    return options, values


def variable_name(key: str) -> str:
    """The variable that holds a sensitive option or an editor's input."""
    return re.sub(r"[^A-Za-z0-9]|^(?=\d)", "_", key).upper()


def how_to_set(plugin: str, flag: str, key: str) -> str:
    return f"Pass `{flag} {key}=VALUE` to `plugbox plugins install`, or later to `plugbox plugins configure {plugin}`."


def as_text(value: Any) -> str:
    """A string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _texts(value: object) -> tuple[str, ...]:
    return () if value is None else tuple(map(as_text, value if isinstance(value, list) else [value]))
