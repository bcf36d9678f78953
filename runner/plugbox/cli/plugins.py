"""`plugbox plugins`"""

import argparse
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from plugbox.cli.describing import component_lines, one_line, plugin_findings, title
from plugbox.cli.output import add_json_flag, print_json
from plugbox.errors import Declined, PlugboxError
from plugbox.plugins.configuration.objects import plugin_object
from plugbox.plugins.installed import installation
from plugbox.plugins.installed.records import InstallRecord, read_records
from plugbox.plugins.loading import load
from plugbox.plugins.model import Plugin
from plugbox.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def action(name: str, act: Callable[..., None], summary: str) -> argparse.ArgumentParser:
        subparser = actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        subparser.set_defaults(act=act, enabled=name == "enable")
        add_json_flag(subparser)
        return subparser

    install = action("install", _install, "install plugins for the commands that name none")
    install.add_argument("sources", nargs="+", metavar="SOURCE", help="a folder, archive, JSON file or git URL")
    action("list", _list, "list the installed plugins")
    action("enable", _switch, "use an installed plugin again").add_argument("name", metavar="NAME")
    action("disable", _switch, "keep a plugin and its data, but do not use it").add_argument("name", metavar="NAME")
    update = action("update", _update, "load plugins again from their sources, and keep their data")
    update.add_argument("name", nargs="?", metavar="NAME", help="default: all of them")
    update.add_argument("source", nargs="?", metavar="SOURCE", help="a new source for it")
    for subparser in (install, update):
        subparser.add_argument("--strict", action="store_true", help="take Agent Plugins packages only")
        subparser.add_argument("-y", "--yes", action="store_true", help="do not ask first")
    uninstall = action("uninstall", _uninstall, "remove a plugin, and ask whether to delete its data")
    uninstall.add_argument("name", metavar="NAME")
    data = uninstall.add_mutually_exclusive_group()
    data.add_argument("-y", "--yes", action="store_true", help="delete its PLUGIN_DATA in every session")
    data.add_argument("--keep-data", action="store_true", help="keep its PLUGIN_DATA (default, without a terminal)")


def run(options: argparse.Namespace) -> int:
    options.act(options, Settings.load())
    return 0


def _install(options: argparse.Namespace, settings: Settings) -> None:
    # Here a folder comes before an installed plugin of its name.
    sources = [Path(source) if source and os.path.exists(source) else source for source in options.sources]
    plugins = [load(source, strict=options.strict, settings=settings) for source in sources]
    _review(options, "Install?", (line for plugin in plugins for line in _summary(plugin)))
    installation.install(plugins, settings)
    _report(options, settings, [plugin.name for plugin in plugins], "Installed")


def _update(options: argparse.Namespace, settings: Settings) -> None:
    records = read_records(settings.home)
    if options.name is not None:
        records = {options.name: installation.record_of(options.name, records)}
    plugins: dict[str, Plugin] = {}
    lines: list[str] = []
    changed = []
    for name, record in records.items():
        source = record.source if options.source is None else options.source
        try:
            plugins[name] = plugin = load(source, strict=options.strict, settings=settings)
        except PlugboxError as error:
            error.message = f"Cannot update {name}, so nothing was changed: {error.message}"
            raise
        old = _loaded(name, record, settings)
        if isinstance(old, Plugin) and (old.package.digest, old.source) == (plugin.package.digest, plugin.source):
            lines.append(f"{title(plugin)} is up to date.")
        else:
            changed.append(name)
            lines += _summary(plugin, old if isinstance(old, Plugin) else None)
    _review(options, "Update?" if changed else None, lines)
    installation.update(plugins, settings)
    _report(options, settings, plugins if options.json else changed, "Updated")


def _switch(options: argparse.Namespace, settings: Settings) -> None:
    installation.set_enabled(options.name, options.enabled, settings)
    _report(options, settings, [options.name], "Enabled" if options.enabled else "Disabled")


def _list(options: argparse.Namespace, settings: Settings) -> None:
    records = read_records(settings.home)
    if options.json:
        _report(options, settings, records, "")
        return
    rows = []
    for name, record in records.items():
        plugin = _loaded(name, record, settings)
        state = "enabled" if record.enabled else "disabled"
        rows.append((title(plugin), state, record.source) if isinstance(plugin, Plugin) else (name, "broken", plugin))
    width = max((len(row[0]) for row in rows), default=0)
    for name, state, source in rows:
        print(one_line(f"{name:{width}}  {state:8}  {source}"))
    if not rows:
        print("No plugin is installed. Add one with `plugbox plugins install SOURCE`.", file=sys.stderr)


def _uninstall(options: argparse.Namespace, settings: Settings) -> None:
    name = options.name
    records = read_records(settings.home)
    if not options.yes:  # With it, this also deletes what an earlier uninstall kept, or what a `-p` plugin stored.
        installation.record_of(name, records)
    question = f"Also delete the data of {name} in every session?"
    removes_data = options.yes or (not options.keep_data and os.isatty(0) and _agrees(question))
    if removes_data:
        _remove_data(name, settings)  # First, so that the command can be run again if a session is busy.
    if name in records:
        installation.uninstall(name, settings)
    if options.json:
        print_json({"uninstalled": name, "dataRemoved": removes_data})
    else:
        done = f"Uninstalled {name}." if name in records else f"{name} is not installed."
        print(f"{done} Its data was {'deleted' if removes_data else 'kept; run this again with --yes to delete it'}.")


def _remove_data(name: str, settings: Settings) -> None:
    from msgspec.structs import replace

    from plugbox.cli.opening import run_async
    from plugbox.sessions.runner import Runner

    async def remove() -> int:
        async with Runner(replace(settings, pool_size=0)) as runner:
            await runner.remove_plugin_data(name)
        return 0

    if status := run_async(remove()):
        raise SystemExit(status)


def _summary(plugin: Plugin, old: Plugin | None = None) -> list[str]:
    """What a plugin runs and contacts. Beside an older version, what is new has a `+`, and what is gone a `-`."""
    now = dict.fromkeys(component_lines(plugin))
    before = dict.fromkeys(component_lines(old)) if old else now
    return [
        one_line(f"{f'{title(old)} -> ' if old else ''}{title(plugin)} from {plugin.source}"),
        *(f"- {line}" for line in before if line not in now),
        *(f"{' ' if line in before else '+'} {line}" for line in now),
        *plugin_findings(plugin),
    ]


def _review(options: argparse.Namespace, question: str | None, lines: Iterable[str]) -> None:
    asks = not options.yes and os.isatty(0)
    if asks or not options.json:
        for line in lines:
            print(line, file=sys.stderr if options.json else sys.stdout, flush=True)
    if question and asks and not _agrees(question):
        raise Declined("Nothing was changed.")


def _agrees(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")


def _loaded(name: str, record: InstallRecord, settings: Settings) -> Plugin | PlugboxError:
    """A plugin that no longer loads can still be listed, disabled, updated and removed."""
    try:
        return installation.load_installed(name, record, settings)
    except PlugboxError as error:
        return error


def _report(options: argparse.Namespace, settings: Settings, names: Iterable[str], done: str) -> None:
    if not options.json:
        sys.stdout.writelines(f"{done} {name}.\n" for name in names)
        return
    records = read_records(settings.home)
    objects: list[dict[str, Any]] = []
    for name in names:
        plugin = _loaded(name, record := installation.record_of(name, records), settings)
        value = plugin_object(plugin) if isinstance(plugin, Plugin) else plugin.envelope()
        objects.append({"name": name, "enabled": record.enabled, "source": record.source, **value})
    print_json({"plugins": objects})
