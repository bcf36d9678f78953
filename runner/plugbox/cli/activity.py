"""`plugbox activity`: show which tools were called, and which hosts were reached or refused."""

import argparse
import shlex
import sys
from collections.abc import Collection
from datetime import UTC, datetime
from itertools import groupby

from msgspec.structs import asdict

from plugbox.cli.describing import one_line
from plugbox.cli.output import print_json
from plugbox.errors import SessionNotFound
from plugbox.plugins.installed.records import read_records
from plugbox.sessions.activity import Use, merged, read_activity
from plugbox.sessions.records import Registry
from plugbox.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plugin", nargs="?", metavar="PLUGIN", help="default: all of them")
    parser.add_argument("--session", metavar="ID", help="default: all of them")


def run(options: argparse.Namespace) -> int:
    home = Settings.load().home
    if options.session is None:
        folders = list(home.glob("sessions/*"))
    elif not (folders := [Registry(home).folder(options.session)])[0].exists():
        raise SessionNotFound(f"There is no session `{options.session}`.")
    uses = merged(use for folder in folders for use in read_activity(folder) if options.plugin in (None, use.plugin))
    uses.sort(key=lambda use: (use.plugin is None, use.plugin or "", use.kind == "host", use.name))
    installed = read_records(home)
    if options.json:
        last = {id(use): datetime.fromtimestamp(use.last, UTC).isoformat(timespec="seconds") for use in uses}
        print_json({"activity": [asdict(it) | {"last": last[id(it)], "fix": _fix(it, installed)} for it in uses]})
        return 0
    width = min(48, max((len(use.name) for use in uses), default=0))
    for plugin, own in groupby(uses, lambda use: use.plugin):
        print(one_line(plugin or "(no plugin)"))
        for use in own:
            when = f"{datetime.fromtimestamp(use.last):%Y-%m-%d %H:%M}"
            print(one_line(f"  {use.kind}  {use.name:{width}}  {use.outcome:11} {use.count:6}x  last {when}"))
            if fix := _fix(use, installed):
                print(one_line(f"        {'to allow it' if use.outcome == 'refused' else 'under an allowlist'}: {fix}"))
    if not uses:
        print("No tool call or connection has been recorded.", file=sys.stderr)
    return 0


def _fix(use: Use, installed: Collection[str]) -> str | None:
    """Return what would allow a host: for that plugin alone, if it is installed."""
    if use.kind != "host":
        return None
    if use.fix and not use.fix.startswith("Add --allow-host "):
        return use.fix
    flag = f"--allow-host {shlex.quote(use.fix.split()[-1].removesuffix('.') if use.fix else use.name)}"
    return f"plugbox plugins configure {use.plugin} {flag}" if use.plugin in installed else flag
