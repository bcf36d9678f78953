"""`plugbox plugins`: finds, installs, configures and removes plugins."""

import argparse
import os
import shlex
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from msgspec.structs import replace

from plugbox.cli import preferences
from plugbox.cli.describing import component_lines, one_line, plugin_findings, print_rows, title
from plugbox.cli.output import add_json_flag, print_json
from plugbox.errors import Declined, InvalidInput, PlugboxError, PluginInvalid, PluginNotFound
from plugbox.log import log
from plugbox.plugins.configuration.composition import Configuration
from plugbox.plugins.configuration.objects import plugin_object
from plugbox.plugins.formats.manifest import is_plugin_name
from plugbox.plugins.formats.unsupported import NOT_RUN
from plugbox.plugins.installed import installation
from plugbox.plugins.installed.identity import link_sources
from plugbox.plugins.installed.records import DAMAGED, InstallRecord, read_records, uninstalled_source
from plugbox.plugins.loading import load, load_source
from plugbox.plugins.marketplaces import known
from plugbox.plugins.model import Plugin, Preferences, StdioServer
from plugbox.plugins.packages.sources import MARKETPLACE_PREFIX, SERVER_PREFIX, canonical_source
from plugbox.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def action(name: str, act: Callable[..., None], summary: str) -> argparse.ArgumentParser:
        subparser = actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        subparser.set_defaults(act=act, enabled=name == "enable")
        add_json_flag(subparser)
        return subparser

    install = action("install", _install, "install plugins for the commands that name none")
    install.add_argument("sources", nargs="+", metavar="SOURCE", help="a folder, file, URL or NAME@MARKETPLACE")
    add = action("add", _add, "install a bare server as a plugin")
    add.add_argument("name", metavar="NAME")
    add.add_argument("target", nargs="+", metavar="URL | -- COMMAND", help="where it is, or how it starts")
    add.add_argument("--transport", choices=("http", "sse"), default="http", help="for a URL (default: http)")
    search = action("search", _search, "find plugins in the marketplaces")
    search.add_argument("text", nargs="*", metavar="TEXT", help="words that must all occur (default: list all)")
    change = action("configure", _configure, "show or change a plugin's options, secrets, hosts and folders")
    change.add_argument("name", metavar="NAME")
    for subparser in (install, add, change):
        preferences.add_flags(subparser, can_forget=subparser is change)
    link = action("link", _link, "say that two sources are one plugin, so that they share its data")
    link.add_argument("sources", nargs=2, metavar="SOURCE")
    action("list", _list, "list the installed plugins")
    action("enable", _switch, "use an installed plugin again").add_argument("name", metavar="NAME")
    action("disable", _switch, "keep a plugin and its data, but do not use it").add_argument("name", metavar="NAME")
    update = action("update", _update, "load plugins again from their sources, and keep their data")
    update.add_argument("name", nargs="?", metavar="NAME", help="default: all of them")
    update.add_argument("source", nargs="?", metavar="SOURCE", help="a new source for it")
    for subparser in (install, update):
        subparser.add_argument("--strict", action="store_true", help="take Agent Plugins packages only")
    for subparser in (install, add, update):
        subparser.add_argument("-y", "--yes", action="store_true", help="do not ask first")
        subparser.add_argument("--no-prepare", action="store_true", help="do not install and list its servers now")
    uninstall = action("uninstall", _uninstall, "remove a plugin, and ask whether to delete its data")
    uninstall.add_argument("name", metavar="NAME")
    uninstall.add_argument("--source", help="whose data to delete, for a plugin that is not installed")
    data = uninstall.add_mutually_exclusive_group()
    data.add_argument("-y", "--yes", action="store_true", help="delete its PLUGIN_DATA in every session")
    data.add_argument("--keep-data", action="store_true", help="keep its PLUGIN_DATA (default, without a terminal)")


def run(options: argparse.Namespace) -> int:
    options.act(options, Settings.load())
    return 0


def _install(options: argparse.Namespace, settings: Settings) -> None:
    plugins = []
    for source in options.sources:
        # Here a folder comes before an installed plugin of its name.
        read = load_source if os.path.exists(source) else load
        plugins.append(read(source, strict=options.strict, settings=settings))
    _install_loaded(plugins, options, settings)


def _add(options: argparse.Namespace, settings: Settings) -> None:
    from plugbox.plugins.configuration.bare_servers import added_server, command_entry

    first, *rest = options.target
    is_url = first.startswith(("http://", "https://"))
    if is_url and (rest or options.env or options.arg):
        raise InvalidInput("A remote server takes no arguments or variables; give it a secret with --grant-header.")
    entry = {"type": options.transport, "url": first} if is_url else command_entry(options.target)
    _install_loaded([added_server(options.name, entry, settings)], options, settings)


def _install_loaded(plugins: list[Plugin], options: argparse.Namespace, settings: Settings) -> None:
    if plugins[1:] and preferences.are_given(options):
        raise InvalidInput("What is configured holds for one plugin; install it by itself.")
    records = read_records(settings.home)
    for index, plugin in enumerate(plugins):
        kept = records.get(plugin.name, DAMAGED).preferences
        chosen = preferences.changed(replace(plugin, preferences=kept), options, settings)
        if _asks(options):
            chosen = preferences.completed(plugin, chosen, settings)
        preferences.checked(plugin, chosen)
        plugins[index] = _usable(installation.with_preferences(plugin, chosen, settings))
    _review(options, "Install?", (line for plugin in plugins for line in _summary(plugin)))
    with ExitStack() as stack:
        for plugin in plugins:
            before = records.get(plugin.name, DAMAGED).preferences
            stack.enter_context(preferences.storing_secrets(before, plugin.preferences, settings))
        installation.install(plugins, settings)
    _report(options, settings, [plugin.name for plugin in plugins], "Installed")
    _prepare(plugins, options, settings)


def _update(options: argparse.Namespace, settings: Settings) -> None:
    records = read_records(settings.home)
    if options.name is not None:
        records = {options.name: installation.record_of(options.name, records)}
    if options.source is None:
        _refresh_marketplaces(records.values(), settings)
    plugins: dict[str, Plugin] = {}
    lines: list[str] = []
    changed = []
    for name, record in records.items():
        old = _loaded(name, record, settings)
        source = record.source if options.source is None else options.source
        if record == DAMAGED and options.source is None and isinstance(old, PlugboxError):
            if options.name:
                raise old
            lines.append(old.message)
            continue
        try:
            # A bare server has no other source than its installed copy.
            plugin = load(
                name if source.startswith(SERVER_PREFIX) else source, strict=options.strict, settings=settings
            )
            plugins[name] = plugin = installation.with_preferences(plugin, record.preferences, settings)
            if isinstance(old, Plugin) and old.is_usable:
                _usable(plugin)
        except PlugboxError as error:
            error.message = f"Cannot update {name}, so nothing was changed: {error.message}"
            raise
        if isinstance(old, Plugin) and (old.package.digest, old.source) == (plugin.package.digest, plugin.source):
            lines.append(f"{title(plugin)} is up to date.")
        else:
            changed.append(name)
            lines += _summary(plugin, old if isinstance(old, Plugin) else None)
            if isinstance(old, Plugin) and record.enabled and not options.no_prepare:
                lines += _changed_behaviour(old, plugin, settings)
    _review(options, "Update?" if changed else None, lines)
    installation.update(plugins, settings)
    _report(options, settings, plugins if options.json else changed, "Updated")
    _prepare([plugins[name] for name in changed], options, settings)


def _changed_behaviour(old: Plugin, new: Plugin, settings: Settings) -> Sequence[str]:
    """The dependencies and tool definitions that differ, as clean sandboxes find them."""
    from plugbox.cli.lock import describe_update

    try:
        return describe_update(old, new, settings)
    except PlugboxError as error:
        return [one_line(f"The tools of {new.name} were not compared: {error.message}")]


def _prepare(plugins: list[Plugin], options: argparse.Namespace, settings: Settings) -> None:
    """Install and list the stdio servers ahead of their first use. The plugins stay installed if that fails."""
    enabled = [name for name, record in read_records(settings.home).items() if record.enabled]
    plugins = [it for it in plugins if it.name in enabled and any(isinstance(s, StdioServer) for s in it.mcp_servers)]
    if options.no_prepare or not plugins:
        return
    from plugbox.cli.opening import run_async
    from plugbox.cli.prepare import describe, prepare_servers

    async def prepare() -> int:
        report = await prepare_servers(replace(settings, pool_size=0), Configuration(plugins=plugins))
        if shown := [it for it in report if it.reason or sys.stderr.isatty()]:
            print(describe(shown), file=sys.stderr)
        return 0

    sys.stdout.flush()
    try:
        if status := run_async(prepare()):
            raise SystemExit(status)
    except PlugboxError as error:
        log.warning(f"The servers are not prepared, so their first start takes longer: {error.message}")


def _refresh_marketplaces(records: Collection[InstallRecord], settings: Settings) -> None:
    sources = [record.source for record in records if record.source.startswith(MARKETPLACE_PREFIX)]
    for marketplace in known.all_marketplaces(settings.home) if sources else ():
        if any(source.endswith(f"@{marketplace.source}") for source in sources):
            known.update(marketplace, settings)


def _usable(plugin: Plugin) -> Plugin:
    if plugin.is_usable:
        return plugin
    causes = [*plugin.skipped, *(it for it in plugin.warnings if it.rule == NOT_RUN)][:3]
    why = " ".join(f"{it.path}: {it.reason} {it.fix or ''}".rstrip() for it in causes) or "It has no server or skill."
    reason = f"Nothing of {plugin.name} can run here, so it is not installed. {why}"
    raise PluginInvalid(reason, path=".", reason=reason)


def _configure(options: argparse.Namespace, settings: Settings) -> None:
    name = options.name
    if preferences.are_given(options):
        with ExitStack() as stack:

            def change(old: Plugin) -> Preferences:
                new = preferences.checked(old, preferences.changed(old, options, settings))
                return stack.enter_context(preferences.storing_secrets(old.preferences, new, settings))

            installation.set_preferences(name, change, settings)
    plugin = installation.load_installed(name, installation.record_of(name, read_records(settings.home)), settings)
    if options.json:
        print_json({"name": name, "declaredOptions": plugin.options, "preferences": plugin.preferences})
    else:
        print(*map(one_line, preferences.lines(plugin)), *plugin_findings(plugin), sep="\n")


def _link(options: argparse.Namespace, settings: Settings) -> None:
    first, second = (_canonical(source, settings) for source in options.sources)
    link_sources(first, second, settings.home)
    if options.json:
        print_json({"linked": [first, second]})
    else:
        print(one_line(f"{first} and {second} are now one plugin, and share its data."))


def _canonical(source: str, settings: Settings) -> str:
    listed = known.find_listed(source, settings, required=False) if not source.startswith(MARKETPLACE_PREFIX) else None
    return listed[0].source_of(listed[1]) if listed else canonical_source(source)


def _search(options: argparse.Namespace, settings: Settings) -> None:
    marketplaces = list(known.all_marketplaces(settings.home))
    if not marketplaces:
        raise PluginNotFound("No marketplace is added. Add one with `plugbox marketplaces add SOURCE`.")
    found: list[dict[str, str]] = []
    for marketplace in marketplaces:
        try:
            entries = known.search(marketplace, " ".join(options.text), settings)
        except PlugboxError as error:
            if not marketplaces[1:]:
                raise
            log.warning(f"The marketplace {marketplace.name} was not searched: {error.message}")
        else:
            found += (
                {"name": it.name, "marketplace": marketplace.name, "description": it.description} for it in entries
            )
    if options.json:
        print_json({"plugins": found})
    elif found:
        print_rows(
            [(f"{it['name']}@{it['marketplace']}", " ".join(it["description"].split())) for it in found], cut=True
        )
    else:
        print("No plugin matches.", file=sys.stderr)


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
        rows.append(
            (title(plugin), state, record.source) if isinstance(plugin, Plugin) else (name, "broken", str(plugin))
        )
    print_rows(rows)
    if not rows:
        print("No plugin is installed. Add one with `plugbox plugins install SOURCE`.", file=sys.stderr)


def _uninstall(options: argparse.Namespace, settings: Settings) -> None:
    name = options.name
    records = read_records(settings.home)
    # With --yes, this also deletes what an earlier uninstall kept, or what a `-p` plugin stored.
    if not (options.yes and is_plugin_name(name)):
        installation.record_of(name, records)
    source = records[name].source if name in records else uninstalled_source(settings.home, name)
    if options.source:
        if name in records:
            raise InvalidInput(f"{name} is installed; --source is for data that an uninstalled plugin left.")
        source = _canonical(options.source, settings)
    question = f"Also delete the data of {name} in every session?"
    removes_data = options.yes or (not options.keep_data and os.isatty(0) and preferences.agrees(question))
    # The data goes first, so that the command can be run again if a session is busy.
    others = _remove_data(name, "a damaged record" if source == "" else source, settings) if removes_data else []
    if name in records:
        with preferences.storing_secrets(records[name].preferences, Preferences(), settings):
            installation.uninstall(name, settings)
    if options.json:
        print_json({"uninstalled": name, "dataRemoved": removes_data} | ({"dataKeptFor": others} if others else {}))
        return
    done = f"Uninstalled {name}." if name in records else f"{name} is not installed."
    print(f"{done} Its data was {'deleted' if removes_data else 'kept; run this again with --yes to delete it'}.")
    for other in others:
        command = shlex.join(("plugbox", "plugins", "uninstall", name, "--yes", "--source", other))
        print(one_line(f"The data of the {name} from {other} was kept; `{command}` deletes it."))


def _remove_data(name: str, source: str | None, settings: Settings) -> list[str]:
    """Returns the other sources that have data under the same name."""
    from plugbox.cli.opening import run_async
    from plugbox.sessions.runner import Runner

    others: list[str] = []

    async def remove() -> int:
        async with Runner(replace(settings, pool_size=0)) as runner:
            others.extend(await runner.remove_plugin_data(name, source))
        return 0

    if status := run_async(remove()):
        raise SystemExit(status)
    return others


def _summary(plugin: Plugin, old: Plugin | None = None) -> list[str]:
    """What a plugin runs and contacts. Beside an older version, what is new has a `+`, and what is gone a `-`."""
    now = dict.fromkeys(component_lines(plugin))
    before = dict.fromkeys(component_lines(old)) if old else now
    return [
        one_line(f"{f'{title(old)} -> ' if old else ''}{title(plugin)} from {plugin.source}"),
        *(f"- {line}" for line in before if line not in now),
        *(f"{' ' if line in before else '+'} {line}" for line in now),
        *(one_line(f"  {line}") for line in preferences.lines(plugin) if plugin.preferences != Preferences()),
        *plugin_findings(plugin),
    ]


def _review(options: argparse.Namespace, question: str | None, lines: Iterable[str]) -> None:
    asks = _asks(options)
    if asks or not options.json:
        for line in lines:
            print(line, file=sys.stderr if options.json else sys.stdout, flush=True)
    if question and asks and not preferences.agrees(question):
        raise Declined("Nothing was changed.")


def _asks(options: argparse.Namespace) -> bool:
    return not options.yes and os.isatty(0)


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
