"""The flags and questions by which a user configures an installed plugin."""

import argparse
import re
import shlex
import sys
from collections.abc import Iterator

from msgspec.structs import replace

from plugbox.cli.describing import one_line
from plugbox.errors import InvalidInput
from plugbox.plugins.findings import quoted
from plugbox.plugins.formats.options import variable_name
from plugbox.plugins.formats.placeholders import RESERVED
from plugbox.plugins.model import Plugin, Preferences, StdioServer
from plugbox.plugins.packages.paths import is_unicode

_VALUES = {"number": r"-?\d+(\.\d+)?", "boolean": "true|false"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what is stored for the plugin")
    add = group.add_argument
    add("--set", action="append", default=[], type=_pair, metavar="KEY=VALUE", help="an option; repeat it for a list")
    add("--env", action="append", default=[], type=_pair, metavar="VAR=VALUE", help="a variable that is no secret")
    add("--unset", action="append", default=[], metavar="KEY", help="forget an option or a variable")
    add("--arg", action="append", default=[], type=_text, help="a further argument for its server, as --arg=ARG")
    add("--no-args", action="store_true", help="forget the further arguments")
    add("--server", help="the server that --arg is for, if it has several")
    add("--secrets-in-args", action=argparse.BooleanOptionalAction, help="fill granted secrets into arguments too")


def are_given(options: argparse.Namespace) -> bool:
    given = (options.set, options.env, options.unset, options.arg, options.no_args)
    return any(given) or options.secrets_in_args is not None


def changed(plugin: Plugin, options: argparse.Namespace) -> Preferences:
    """The plugin's preferences, as the flags change them."""
    old = plugin.preferences
    for key in options.unset:
        if key not in old.options and key not in old.env:
            raise InvalidInput(f"{plugin.name} has no stored option or variable {quoted(key)}.")
    for name, _ in options.env:
        if not name.isidentifier() or name in RESERVED:
            raise InvalidInput(f"{quoted(name)} cannot be set as a variable.")
    values = {key: _checked(plugin, key, [it for its, it in options.set if its == key]) for key, _ in options.set}
    args = {} if options.no_args else old.args
    return Preferences(
        options={key: value for key, value in old.options.items() if key not in options.unset} | values,
        env={name: value for name, value in old.env.items() if name not in options.unset} | dict(options.env),
        args=args | ({_stdio_server(plugin, options.server): tuple(options.arg)} if options.arg else {}),
        secrets_in_args=old.secrets_in_args if options.secrets_in_args is None else options.secrets_in_args,
    )


def completed(plugin: Plugin, preferences: Preferences) -> Preferences:
    """Ask on the terminal for each required option that has no value."""
    values = dict(preferences.options)
    for key, option in plugin.options.items():
        if option.required and not (option.sensitive or key in values or plugin.option_values.get(key)):
            print(
                one_line(f"{key} ({option.description or option.title or option.type}): "),
                end="",
                file=sys.stderr,
                flush=True,
            )
            if answer := sys.stdin.buffer.readline().decode(errors="replace").strip():
                values[key] = _checked(plugin, key, [answer])
    return replace(preferences, options=values)


def lines(plugin: Plugin) -> Iterator[str]:
    """What can be configured, and what is."""
    stored = plugin.preferences
    for key, option in plugin.options.items():
        value = f"granted as {variable_name(key)}" if option.sensitive else shlex.join(plugin.option_values[key])
        about = "; ".join(filter(None, (option.type, "required" * option.required, option.description or option.title)))
        yield f"option {key}: {value or 'not set'} ({about})"
    yield from (f"variable {name}={shlex.quote(value)}" for name, value in stored.env.items())
    yield from (f"arguments of {server}: {shlex.join(args)}" for server, args in stored.args.items())
    if stored.secrets_in_args:
        yield "granted secrets are filled into arguments"
    if not plugin.options and stored == Preferences():
        yield f"{plugin.name} has no options, and nothing is stored for it."


def _checked(plugin: Plugin, key: str, values: list[str]) -> tuple[str, ...]:
    if not (option := plugin.options.get(key)):
        known = ", ".join(plugin.options) or "none"
        raise InvalidInput(f"{plugin.name} has no option {quoted(key)}; it has {known}. For a variable, use --env.")
    if option.sensitive:
        raise InvalidInput(f"{key} is a secret; grant it with --grant-env SERVER:{variable_name(key)}.")
    if values[1:] and not option.multiple:
        raise InvalidInput(f"{key} takes one value.")
    if not all(re.fullmatch(_VALUES.get(option.type, r"[^\0]*"), value) for value in values):
        raise InvalidInput(f"{key} must be {'true or false' if option.type == 'boolean' else f'a {option.type}'}.")
    return tuple(values)


def _stdio_server(plugin: Plugin, name: str | None) -> str:
    names = [server.name for server in plugin.mcp_servers if isinstance(server, StdioServer)]
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    raise InvalidInput(f"Name one of {plugin.name}'s stdio servers with --server; it has {', '.join(names) or 'none'}.")


def _text(text: str) -> str:
    if not is_unicode(text):
        raise argparse.ArgumentTypeError("it is not UTF-8 text")
    return text


def _pair(text: str) -> tuple[str, str]:
    key, has_value, value = _text(text).partition("=")
    if not key or not has_value:
        raise argparse.ArgumentTypeError("give a name, = and a value")
    return key, value
