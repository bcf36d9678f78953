"""`plugbox logout`: delete a login, and revoke its tokens."""

import argparse

from plugbox.cli.opening import add_session_flags, load_settings_and_configuration, run_async
from plugbox.cli.output import print_json
from plugbox.servers.logins import Logins
from plugbox.text import printable
from plugbox_bridge.oauth.terminal import logout_text


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("server", metavar="SERVER")
    add_session_flags(parser)


def run(options: argparse.Namespace) -> int:
    return run_async(_logout(options))


async def _logout(options: argparse.Namespace) -> int:
    settings, configuration = load_settings_and_configuration(options)
    revoked = await Logins(settings).logout(configuration, options.server)
    if options.json:
        print_json({"server": options.server, "deleted": revoked is not None, "revoked": bool(revoked)})
    else:
        print(printable(logout_text(options.server, revoked)))
    return 0
