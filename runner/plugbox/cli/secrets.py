"""`plugbox secrets`: store the values that grants name. No action prints one."""

import argparse
import getpass
import sys

from plugbox.cli.output import add_json_flag, print_json
from plugbox.errors import InvalidInput
from plugbox.gate.credentials.store import MAX_BYTES, SecretStore, check_name
from plugbox.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    for name, act, summary in (
        ("set", _set, "store a secret, from a prompt or from stdin"),
        ("list", _list, "list the names of the stored secrets"),
        ("rm", _remove, "delete a secret"),
    ):
        action = actions.add_parser(name, help=summary)
        action.set_defaults(act=act)
        add_json_flag(action)
        if act is not _list:
            action.add_argument("name", metavar="NAME", help="the name that grants use, such as GITHUB_TOKEN")
            # Taken here, since argparse's own error would quote what may be the secret.
            action.add_argument("surplus", nargs="*", help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> int:
    if getattr(options, "surplus", None):
        raise InvalidInput("Give one NAME alone. A value goes to the prompt or to stdin, never on the command line.")
    options.act(options, SecretStore(Settings.load()))
    return 0


def _set(options: argparse.Namespace, store: SecretStore) -> None:
    name = check_name(options.name)
    try:
        if sys.stdin.isatty():
            value = getpass.getpass(f"{name}: ")
        else:
            value = sys.stdin.buffer.read(2 * MAX_BYTES).decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except (UnicodeError, EOFError):
        raise InvalidInput("Nothing was stored: the secret must be UTF-8 text.") from None
    store.set(name, value)
    _say(options, {"stored": name}, f"Stored {name}.")


def _list(options: argparse.Namespace, store: SecretStore) -> None:
    names = store.names()
    _say(options, {"secrets": names}, "\n".join(names))


def _remove(options: argparse.Namespace, store: SecretStore) -> None:
    store.remove(options.name)
    _say(options, {"removed": options.name}, f"Removed {options.name}.")


def _say(options: argparse.Namespace, value: object, text: str) -> None:
    if options.json:
        print_json(value)
    elif text:
        print(text)
