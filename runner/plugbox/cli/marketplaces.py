"""`plugbox marketplaces`: keeps the catalogues that `plugins search` and `NAME@MARKETPLACE` use."""

import argparse
import sys
from collections.abc import Iterable

from plugbox.cli.describing import print_rows
from plugbox.cli.output import add_json_flag, print_json
from plugbox.errors import PlugboxError
from plugbox.plugins.marketplaces import known
from plugbox.settings import Settings

_ACTIONS = {
    "add": "add a marketplace or an MCP registry",
    "list": "list the marketplaces",
    "update": "fetch the catalogues again",
    "remove": "forget a marketplace; its plugins stay installed",
}


def configure(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(required=True, metavar="ACTION", dest="action")
    actions = {name: subparsers.add_parser(name, help=summary) for name, summary in _ACTIONS.items()}
    for action in actions.values():
        add_json_flag(action)
    actions["add"].add_argument("source", metavar="SOURCE", help="a folder, a URL, or OWNER/REPO on GitHub")
    actions["add"].add_argument("--name", help="default: the name that it gives itself")
    actions["update"].add_argument("name", nargs="?", metavar="NAME", help="default: all of them")
    actions["remove"].add_argument("name", metavar="NAME")


def run(options: argparse.Namespace) -> int:
    settings = Settings.load()
    if options.action == "add":
        return _show([known.add(options.source, settings, name=options.name)], options, settings)
    if options.action == "remove":
        known.remove(options.name, settings.home)
        print_json({"removed": options.name}) if options.json else print(f"Removed {options.name}.")
        return 0
    name = getattr(options, "name", None)
    return _show(
        [known.named(name, settings.home)] if name else known.all_marketplaces(settings.home), options, settings
    )


def _show(marketplaces: Iterable[known.Marketplace], options: argparse.Namespace, settings: Settings) -> int:
    """One that fails is shown with its error, and holds up no other."""
    objects, rows, failed = [], [], False
    for it in marketplaces:
        value: dict[str, object] = {"name": it.name, "kind": it.kind, "source": it.source}
        try:
            it = known.update(it, settings) if options.action == "update" else it
            count = None if it.kind == "registry" else len(it.catalogue(settings.limits).entries)
        except PlugboxError as error:
            failed = True
            objects.append(value | error.envelope())
            rows.append((it.name, "failed", error.message))
        else:
            objects.append(value | {"commit": it.commit or None, "plugins": count})
            size = "registry" if count is None else f"{count} plugin{'s' * (count != 1)}"
            rows.append((it.name, size, f"{it.source} at {it.commit[:12]}" if it.commit else it.source))
    if options.json:
        print_json({"marketplaces": objects})
    elif rows:
        print_rows(rows)
    else:
        print("No marketplace is added. Add one with `plugbox marketplaces add SOURCE`.", file=sys.stderr)
    return int(failed and options.action == "update")
