"""`plugbox logs`: print what a server wrote to stderr."""

import argparse
import sys

from plugbox.cli.opening import add_session_flags
from plugbox.cli.output import print_json
from plugbox.errors import SessionNotFound
from plugbox.servers.logs import read_log
from plugbox.sessions.records import LOGS, Registry
from plugbox.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("server", metavar="SERVER")
    # Only --session matters, but the line that started the server can be reused as it is.
    add_session_flags(parser)


def run(options: argparse.Namespace) -> int:
    if not (folder := Registry(Settings.load().home).folder(options.session)).exists():
        raise SessionNotFound(f"There is no session `{options.session}`.")
    text = read_log(folder / LOGS, options.server)
    if options.json:
        print_json({"server": options.server, "log": text})
    else:
        sys.stdout.write(text)
    return 0
