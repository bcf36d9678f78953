"""The `plugbox` command. Each subcommand is a module with `configure` and `run`, imported only when named."""

import argparse
import gc
import io
import os
import sys
from importlib import import_module
from typing import Any, NoReturn

from plugbox.cli.output import add_json_flag, print_json
from plugbox.errors import InvalidInput, PlugboxError
from plugbox.text import printable

COMMANDS = {
    "check": "load packages, and say what is wrong with them",
    "tools": "start the servers and print the session report",
    "call": "call one tool",
    "mcp": "serve all plugins, one server or a command, as an MCP server on stdio",
    "exec": "run a command in the session",
    "run": "run one agent turn",
    "init": "start a new package",
    "export": "make a package of a configuration's own servers and skills",
    "plugins": "install, list, enable, disable, update or uninstall plugins",
    "marketplaces": "add, list, update or remove catalogues of plugins",
    "prepare": "install and list each server ahead of time",
    "login": "log in to a remote server with OAuth",
    "logout": "delete and revoke a login",
    "secrets": "store, list or remove the secrets that grants name",
    "sessions": "list or remove sessions, or clear their caches",
    "logs": "show what a server wrote to stderr",
    "activity": "show what plugins have called and contacted",
    "serve": "run the HTTP worker",
    "tokens": "give the worker's tenants tokens, limits and model keys",
    "backup": "save a worker's whole deployment as one file, or restore it",
    "completion": "print the script that completes commands in a shell",
    "chat": "use an agent's own terminal interface, sandboxed",
    "connect": "make Plugbox the one MCP entry in an editor's config",
    "lock": "pin what has been reviewed, or check it for drift",
    "doctor": "check what works on this machine",
}


class _WrongUsage(InvalidInput):
    """A command line that cannot be parsed."""

    def __init__(self, message: str, usage: str) -> None:
        super().__init__(message)
        self.usage = usage


class _StoreOnce(argparse.Action):
    """Refuses a second value for a flag that takes one, where argparse would drop the first in silence."""

    given = False

    def __call__(self, _: object, namespace: argparse.Namespace, value: object, flag: str | None = None) -> None:
        if flag and self.given and getattr(namespace, self.dest) != value:
            raise argparse.ArgumentError(self, "it takes one value, and was given two")
        self.given = True
        setattr(namespace, self.dest, value)


class _Parser(argparse.ArgumentParser):
    """Raises its errors, so that `--json` can print them."""

    def __init__(self, prog: str, **options: Any) -> None:
        super().__init__(prog, **options)
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        raise _WrongUsage(message, self.format_usage())


class _Version(argparse.Action):
    """Prints the version, which is slow to look up, only when asked."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print("plugbox", version("plugbox"))
        parser.exit()


def _overview() -> argparse.ArgumentParser:
    parser = _Parser("plugbox", description="Run agent plugins in a sandbox.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _dispatch(arguments: list[str]) -> int:
    if not arguments or arguments[0] not in COMMANDS:
        _overview().parse_args(arguments)
        _overview().error("the command comes first")
    name, *rest = arguments
    command = import_module(f"plugbox.cli.{name}")
    parser = _Parser(f"plugbox {name}", description=f"{COMMANDS[name][0].upper()}{COMMANDS[name][1:]}.")
    add_json_flag(parser)
    command.configure(parser)
    status: int = command.run(parser.parse_args(rest, argparse.Namespace(json=False)))
    sys.stdout.flush()
    return status


def _drop_output() -> None:
    """For a stdout that has failed, and would again at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _report(error: PlugboxError, as_json: bool) -> int:
    try:
        if as_json:
            print_json(error.envelope())
        sys.stdout.flush()
    except OSError:
        _drop_output()
        as_json = False
    if isinstance(error, _WrongUsage) and not as_json:
        print(f"{error.usage}plugbox: {printable(error.message)}", file=sys.stderr)
    elif not as_json:
        print(f"plugbox: {printable(error.message)} [{error.code}]", file=sys.stderr)
    return 2 if isinstance(error, _WrongUsage) else 1


def _open_closed_streams() -> None:
    """Put /dev/null where a standard stream is closed. Else the next file that is opened would take its place."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            setattr(sys, name, open(descriptor, "w" if descriptor else "r", closefd=False))  # noqa: SIM115


def run() -> int:
    """Run the command that `sys.argv` names, and return its exit status."""
    _open_closed_streams()
    # Imports make many objects and no garbage; the default threshold spends a tenth of the start on them.
    gc.set_threshold(50_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack what a package has to say.
    arguments = sys.argv[1:]
    as_json = "--json" in arguments[: arguments.index("--") if "--" in arguments else None]
    try:
        return _dispatch(arguments)
    except PlugboxError as error:
        return _report(error, as_json)
    except OSError as error:
        if isinstance(error, BrokenPipeError):  # Whoever read the output has had enough.
            _drop_output()
            return 141
        hint = " If that is the state folder, set PLUGBOX_HOME to another." if error.filename else ""
        return _report(PlugboxError(f"{error}.{hint}"), as_json)
