"""`plugbox connect`: makes Plugbox the one MCP entry of a client."""

import argparse
import shlex
import sys
from collections.abc import Iterator

from plugbox.cli.describing import one_line
from plugbox.cli.output import print_json
from plugbox.cli.preferences import agrees
from plugbox.editors import files
from plugbox.editors.clients import CLIENTS, ENTRY
from plugbox.editors.connection import Change, Connection, Move
from plugbox.errors import Declined
from plugbox.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("client", choices=CLIENTS, metavar="CLIENT", help=", ".join(CLIENTS))
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--import", dest="moves", action="store_true", help="also move its servers under Plugbox")
    action.add_argument("--undo", action="store_true", help="restore its file")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask first")


def run(options: argparse.Namespace) -> int:
    connection = Connection(options.client, Settings.load())
    change = connection.plan_undo() if options.undo else connection.plan(import_servers=options.moves)
    shown = sys.stderr if options.json else sys.stdout
    lines = _undo_lines(connection, change) if options.undo else _lines(connection, change)
    print(*lines, sep="\n", file=shown, flush=True)
    if has_work := bool(options.undo or change.put or change.remove):
        if not (options.yes or agrees("Go on?")):
            raise Declined("Nothing was changed. To go on without a question, give --yes.")
        (connection.undo if options.undo else connection.apply)(change)
        print(f"Done. Restart {connection.client.title}.", file=shown)
    if options.json:
        moved = {move.name: move.plugin.name for move in change.moves}
        print_json({"file": str(connection.path), "changed": has_work, "moved": moved, "stays": change.stays})
    return 0


def _lines(connection: Connection, change: Change) -> Iterator[str]:
    """The change, described. A diff of the file would print its keys."""
    client, path = connection.client, connection.path
    if entry := change.put.get(ENTRY):
        own = {name: value for name, value in entry.get(client.env, {}).items() if name in ("PLUGBOX_HOME", "PATH")}
        snippet = files.edited("", client, path, {ENTRY: entry | ({client.env: own} if client.env in entry else {})})
        yield one_line(f"Write this entry to {path}:")
        yield from (f"    {line}" for line in snippet.splitlines())
    else:
        yield one_line(f"{path} has the entry already.")
    for move in change.moves:
        yield one_line(f"Move {move.name} out of the file, and install it as the plugin {move.plugin.name}:")
        yield from (f"    {one_line(line)}" for line in _move_lines(move))
    if any("command" in move.imported.entry for move in change.moves):
        yield "A sandboxed server starts with an empty home. If it keeps files in yours, give it their folder with"
        yield "`plugbox plugins configure NAME --folder DIR`."
    yield from (one_line(f"Leave {name} where it is, unsandboxed: {why}.") for name, why in change.stays.items())


def _move_lines(move: Move) -> list[str]:
    entry, given = move.imported.entry, move.plugin.preferences
    return [
        entry.get("url") or shlex.join([entry["command"], *entry["args"]]),
        *(f"gets {it.variable} from the stored secret {it.secret}" for it in given.secrets),
        *(f"gets the variable {name}" for name in given.env),
        *(f"may reach {host}" for host in given.allow_hosts),
        *(f"may read and write {folder.path}" for folder in given.folders),
    ]


def _undo_lines(connection: Connection, change: Change) -> Iterator[str]:
    yield one_line(f"Restore {connection.path}:")
    yield from (f"    remove {name}" for name in change.remove)
    yield from (f"    put back {one_line(name)}" for name in change.put)
    if change.put.keys() - {ENTRY}:
        yield "Their plugins and secrets stay installed, since another client may use them."
