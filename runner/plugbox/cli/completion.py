"""`plugbox completion`: prints the script by which a shell completes commands and flags."""

import argparse
from importlib import import_module

import shtab

from plugbox.cli.main import COMMANDS
from plugbox.cli.output import add_json_flag, print_json

_PATHS = ("SOURCE", "FILE", "DIR")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=shtab.SUPPORTED_SHELLS)


def run(options: argparse.Namespace) -> int:
    parser = argparse.ArgumentParser("plugbox")
    commands = parser.add_subparsers()
    for name, summary in COMMANDS.items():
        add_json_flag(command := commands.add_parser(name, help=summary))
        import_module(f"plugbox.cli.{name}").configure(command)
    _mark_paths(parser)
    script = shtab.complete(parser, options.shell)
    print_json({"script": script}) if options.json else print(script)
    return 0


def _mark_paths(parser: argparse.ArgumentParser) -> None:
    """Have the shell offer file names wherever a path goes."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                _mark_paths(subparser)
        elif str(action.metavar).startswith(_PATHS):
            vars(action)["complete"] = shtab.FILE
