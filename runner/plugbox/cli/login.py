"""`plugbox login`: log in to a remote server with OAuth."""

import argparse

from plugbox.cli.opening import add_session_flags, load_settings_and_configuration, run_async
from plugbox.cli.output import print_json
from plugbox.servers.logins import Logins
from plugbox.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("server", metavar="SERVER")
    parser.add_argument("--no-browser", action="store_true", help="print the URL, and take the callback pasted")
    add_session_flags(parser)


def run(options: argparse.Namespace) -> int:
    return run_async(_login(options))


async def _login(options: argparse.Namespace) -> int:
    settings, configuration = load_settings_and_configuration(options)
    done = await Logins(settings).login(configuration, options.server, browser=not options.no_browser)
    if options.json:
        print_json(done)
    else:
        scopes = f", with the scopes {' '.join(done.scopes)}" if done.scopes else ""
        print(printable(f"Logged in to {done.server} at {done.origin}{scopes}."))
    return 0
