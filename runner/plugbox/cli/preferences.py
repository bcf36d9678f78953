"""The flags and questions by which a user configures an installed plugin."""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from getpass import getpass
from pathlib import Path

from msgspec.structs import replace

from plugbox.cli.describing import one_line
from plugbox.errors import InvalidInput
from plugbox.gate.credentials.store import SecretStore
from plugbox.gate.policy.hosts import parse_entry
from plugbox.plugins.findings import quoted
from plugbox.plugins.formats.options import variable_name
from plugbox.plugins.formats.placeholders import RESERVED
from plugbox.plugins.model import Plugin, Preferences, SharedFolder, StdioServer, StoredGrant
from plugbox.plugins.packages.paths import is_unicode
from plugbox.plugins.packages.sources import real_path
from plugbox.sandbox import layout
from plugbox.settings import Settings

_PATH_TYPES = ("directory", "file")
_VALUES = {"number": r"-?\d+(\.\d+)?", "boolean": "true|false"}


def add_flags(parser: argparse.ArgumentParser, *, can_forget: bool) -> None:
    group = parser.add_argument_group("what is stored for the plugin")
    add = group.add_argument
    add("--set", action="append", default=[], type=_pair, metavar="KEY=VALUE", help="an option; repeat it for a list")
    add("--env", action="append", default=[], type=_pair, metavar="VAR=VALUE", help="a variable that is no secret")
    add(
        "--secret",
        action="append",
        default=[],
        type=_secret,
        metavar="VAR[@HOST,…]",
        help="a secret, from VAR or a prompt",
    )
    add("--allow-host", action="append", default=[], metavar="HOST[:PORT]", help="open a host to it alone")
    add("--folder", action="append", default=[], type=_folder, metavar="DIR[:ro]", help="show a folder to it alone")
    add("--arg", action="append", default=[], type=_text, help="a further argument for its server, as --arg=ARG")
    add("--server", help="the server that --arg or --secret is for, if it has several")
    switch = argparse.BooleanOptionalAction if can_forget else "store_true"
    add("--secrets-in-args", action=switch, default=None, help="fill granted secrets into arguments too")
    parser.set_defaults(unset=[], no_args=False)
    if can_forget:
        add("--unset", action="append", metavar="KEY", help="forget an option, variable, secret, host or folder")
        add("--no-args", action="store_true", help="forget the further arguments")


def are_given(options: argparse.Namespace) -> bool:
    given = (options.set, options.env, options.unset, options.arg, options.no_args)
    return any((*given, options.secret, options.allow_host, options.folder)) or options.secrets_in_args is not None


def changed(plugin: Plugin, options: argparse.Namespace, settings: Settings) -> Preferences:
    """The plugin's preferences, as the flags change them."""
    old = plugin.preferences
    for key in options.unset:
        if _without(old, key) == old:
            raise InvalidInput(f"Nothing named {quoted(key)} is stored for {plugin.name}.")
        old = _without(old, key)
    for name, _ in options.env:
        if not name.isidentifier() or name in RESERVED:
            raise InvalidInput(f"{quoted(name)} cannot be set as a variable.")
    for host in (*options.allow_host, *(host for _, hosts in options.secret for host in hosts)):
        parse_entry(host)
    for folder in options.folder:
        _check_folder(Path(folder.path), settings)
    values = {key: _checked(plugin, key, [it for its, it in options.set if its == key]) for key, _ in options.set}
    args = {} if options.no_args else old.args
    grants = [it for variable, hosts in options.secret for it in _grants(plugin, variable, hosts, options.server)]
    return Preferences(
        options=old.options | values,
        env=old.env | dict(options.env),
        args=args | ({_stdio_server(plugin, options.server): tuple(options.arg)} if options.arg else {}),
        secrets_in_args=old.secrets_in_args if options.secrets_in_args is None else options.secrets_in_args,
        secrets=tuple({(it.server, it.variable): it for it in (*old.secrets, *grants)}.values()),
        allow_hosts=tuple(dict.fromkeys((*old.allow_hosts, *options.allow_host))),
        folders=tuple({it.path: it for it in (*old.folders, *options.folder)}.values()),
    )


@contextmanager
def storing_secrets(before: Preferences, after: Preferences, settings: Settings) -> Iterator[Preferences]:
    """Store the value of each new secret before the block saves `after`, and then delete those that nothing names."""
    old, new = ({it.secret: it.variable for it in preferences.secrets} for preferences in (before, after))
    store, unused = SecretStore(settings), new.keys() - old.keys()
    try:
        for name in sorted(unused):
            store.set(name, _secret_value(new[name], store))
        yield after
        unused = old.keys() - new.keys()
    finally:
        for name in unused.intersection(store.names()):
            store.remove(name)


def completed(plugin: Plugin, preferences: Preferences, settings: Settings) -> Preferences:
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
    preferences = replace(preferences, options=values)
    for _, folder in _unseen(plugin, preferences):
        if agrees(one_line(f"Let {plugin.name} read and write {folder}?")):
            _check_folder(folder, settings)
            shared = SharedFolder(path=str(folder), read_only=False)
            preferences = replace(preferences, folders=(*preferences.folders, shared))
    secrets = list(preferences.secrets)
    for key, option in plugin.options.items():
        variable = variable_name(key)
        missing = option.required and option.sensitive and all(it.variable != variable for it in secrets)
        # The package picks the name, so the user's variable of that name is not taken unasked.
        if missing and agrees(f"{plugin.name} needs the secret {variable}. Give it yours, or type one in?"):
            secrets += _grants(plugin, variable, (), None)
    return replace(preferences, secrets=tuple(secrets))


def checked(plugin: Plugin, preferences: Preferences) -> Preferences:
    """Refuse a path that the sandbox lacks. A server would find nothing there, or write where nothing lasts."""
    for key, folder in _unseen(plugin, preferences):
        raise InvalidInput(f"{key} names a path that {plugin.name} cannot see; add --folder {folder}, or {folder}:ro.")
    return preferences


def _unseen(plugin: Plugin, preferences: Preferences) -> Iterator[tuple[str, Path]]:
    """Each option that names a path of the host which is not shared, and the folder to share."""
    seen = [layout.WORKSPACE, *(folder.path for folder in preferences.folders)]
    for key, values in preferences.options.items():
        kind = plugin.options[key].type if key in plugin.options else ""
        for path in map(Path, values if kind in _PATH_TYPES else ()):
            if path.is_absolute() and not any(map(path.is_relative_to, seen)):
                yield key, path if kind == "directory" else path.parent


def agrees(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")


def lines(plugin: Plugin) -> Iterator[str]:
    """What can be configured, and what is."""
    stored = plugin.preferences
    for key, option in plugin.options.items():
        value = f"the secret {variable_name(key)}" if option.sensitive else shlex.join(plugin.option_values[key])
        about = "; ".join(filter(None, (option.type, "required" * option.required, option.description or option.title)))
        yield f"option {key}: {value or 'not set'} ({about})"
    yield from (f"variable {name}={shlex.quote(value)}" for name, value in stored.env.items())
    yield from (f"arguments of {server}: {shlex.join(args)}" for server, args in stored.args.items())
    for grant in stored.secrets:
        yield f"secret {grant.variable} for {grant.server}" + f", at {', '.join(grant.hosts)}" * bool(grant.hosts)
    yield from (f"host {host}" for host in stored.allow_hosts)
    yield from (f"folder {it.path} ({'read-only' if it.read_only else 'writable'})" for it in stored.folders)
    if stored.secrets_in_args:
        yield "granted secrets are filled into arguments"
    if not plugin.options and stored == Preferences():
        yield f"{plugin.name} has no options, and nothing is stored for it."


def _without(preferences: Preferences, key: str) -> Preferences:
    return replace(
        preferences,
        options={name: value for name, value in preferences.options.items() if name != key},
        env={name: value for name, value in preferences.env.items() if name != key},
        secrets=tuple(it for it in preferences.secrets if it.variable != key),
        allow_hosts=tuple(it for it in preferences.allow_hosts if it != key),
        folders=tuple(it for it in preferences.folders if it.path != str(real_path(key))),
    )


def _grants(plugin: Plugin, variable: str, hosts: tuple[str, ...], server: str | None) -> list[StoredGrant]:
    """For the named server, else for those whose entry uses the variable, else for the only stdio server."""
    users = [it.name for it in plugin.mcp_servers if re.search(rf"\$\{{{variable}[:}}]", repr(it))]
    servers = [server] if server in users else users if users and not server else [_stdio_server(plugin, server)]
    # Each value has a new name, so a change that is refused leaves the old one as it was.
    secret = f"{variable_name(plugin.name)}_{variable[:40]}_{os.urandom(4).hex()}"
    return [StoredGrant(server=name, variable=variable, secret=secret, hosts=hosts) for name in servers]


def _secret_value(variable: str, store: SecretStore) -> str:
    if value := store.look_up(variable, os.environ):
        return value
    if not os.isatty(0):
        raise InvalidInput("The VAR of --secret is not set in your environment. Give its name, without $.")
    try:
        return getpass(f"{variable}: ")
    except (EOFError, UnicodeError):
        raise InvalidInput("Nothing was changed: the secret must be one line of text.") from None


def _checked(plugin: Plugin, key: str, values: list[str]) -> tuple[str, ...]:
    if not (option := plugin.options.get(key)):
        known = ", ".join(plugin.options) or "none"
        raise InvalidInput(f"{plugin.name} has no option {quoted(key)}; it has {known}. For a variable, use --env.")
    if option.sensitive:
        raise InvalidInput(f"{key} is a secret; store it with --secret {variable_name(key)}.")
    if values[1:] and not option.multiple:
        raise InvalidInput(f"{key} takes one value.")
    if not all(re.fullmatch(_VALUES.get(option.type, r"[^\0]*"), value) for value in values):
        raise InvalidInput(f"{key} must be {'true or false' if option.type == 'boolean' else f'a {option.type}'}.")
    is_path = option.type in _PATH_TYPES
    return tuple(str(real_path(it)) if is_path and it.startswith(("/", "~")) else it for it in values)


def _stdio_server(plugin: Plugin, name: str | None) -> str:
    names = [server.name for server in plugin.mcp_servers if isinstance(server, StdioServer)]
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    raise InvalidInput(f"Name one of {plugin.name}'s stdio servers with --server; it has {', '.join(names) or 'none'}.")


def _text(text: str) -> str:
    if not is_unicode(text):
        raise argparse.ArgumentTypeError("it is not UTF-8 text")
    return text


def _secret(text: str) -> tuple[str, tuple[str, ...]]:
    variable, has_hosts, hosts = text.partition("@")
    if not (variable.isidentifier() and variable.isascii()) or variable in RESERVED:
        raise argparse.ArgumentTypeError("give the name of a variable, never its value")
    return variable, tuple(hosts.split(",")) if has_hosts else ()


def _folder(text: str) -> SharedFolder:
    if not (path := re.sub(":r[ow]$", "", _text(text))):
        raise argparse.ArgumentTypeError("name a folder")
    return SharedFolder(path=_text(str(real_path(path))), read_only=text.endswith(":ro"))


def _pair(text: str) -> tuple[str, str]:
    key, has_value, value = _text(text).partition("=")
    if not key or not has_value:
        raise argparse.ArgumentTypeError("give a name, = and a value")
    return key, value


def _check_folder(folder: Path, settings: Settings) -> None:
    from plugbox.sandbox.protected_paths import check_folder  # It brings asyncio: a quarter of the command's time.

    check_folder(folder, settings.home)
