"""Installs, updates and removes plugins. Each change is all or nothing, and every function blocks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from plugbox.errors import InvalidInput, PlugboxError, PluginConflict, PluginInvalid, PluginNotFound, StateError
from plugbox.log import log
from plugbox.plugins.configuration.composition import Configuration, compose
from plugbox.plugins.findings import quoted
from plugbox.plugins.installed.identity import link_sources, same_plugin
from plugbox.plugins.installed.records import DAMAGED, InstallRecord, changing_records, note_uninstalled, read_records
from plugbox.plugins.model import Plugin, Preferences
from plugbox.settings import Settings

if TYPE_CHECKING:
    from plugbox.plugins.packages.store import Store


def enabled_plugins(settings: Settings) -> list[Plugin]:
    """What a session gets if it names no plugin. One that no longer loads is left out, with a warning."""
    plugins = []
    for name, record in read_records(settings.home).items():
        if record.enabled:
            try:
                plugins.append(load_installed(name, record, settings))
            except PlugboxError as error:
                log.warning(f"The installed plugin {name} is left out: {error.message}")
    return plugins


def load_installed(name: str, record: InstallRecord, settings: Settings, *, strict: bool = False) -> Plugin:
    from plugbox.errors import PackageNotStored
    from plugbox.plugins.formats.detection import read_plugin

    if record == DAMAGED:
        raise StateError(f"The record of {name} is damaged; install the plugin again. Its data is kept.")
    try:
        package = _store(settings).get(record.digest)
        plugin = read_plugin(package, settings.limits, strict=strict, name=name, preferences=record.preferences)
    except PackageNotStored:
        reason = f"The installed copy of {name} is lost or damaged; run `plugbox plugins update {name}`."
        raise PluginInvalid(reason, path=name, reason=reason) from None
    return replace(plugin, source=record.source, enabled=record.enabled)


def with_preferences(plugin: Plugin, preferences: Preferences, settings: Settings) -> Plugin:
    """The plugin as it will load once it is installed with these preferences. That load is never strict."""
    from plugbox.plugins.formats.detection import read_plugin
    from plugbox.plugins.packages.tree import Tree

    assert isinstance(plugin.package, Tree)
    loaded = read_plugin(plugin.package, settings.limits, strict=False, name=plugin.name, preferences=preferences)
    return replace(loaded, source=plugin.source, enabled=plugin.enabled)


def record_of(name: str, records: dict[str, InstallRecord]) -> InstallRecord:
    if name not in records:
        raise PluginNotFound(f"No plugin named {quoted(name)} is installed; see `plugbox plugins list`.")
    return records[name]


def install(plugins: Sequence[Plugin], settings: Settings) -> None:
    """Install plugins that `load` gave. One that is installed from the same source is updated."""
    compose(Configuration(plugins=[replace(plugin, enabled=False) for plugin in plugins]))
    with _changing(settings) as records:
        for plugin in plugins:
            # A package picks its own name, and with the name it would get the other's PLUGIN_DATA.
            old = records.get(plugin.name, DAMAGED)
            if old != DAMAGED and not same_plugin(old.source, plugin.source or "", settings.home):
                raise PluginConflict(
                    f"A plugin named {plugin.name} is installed from {old.source}, not from {plugin.source}; "
                    f"to replace it and hand over its data, run `plugbox plugins update {plugin.name} SOURCE`.",
                    component="plugin",
                    name=plugin.name,
                    between=[plugin.name, plugin.name],
                )
        _put(plugins, records, settings)


def update(plugins: dict[str, Plugin], settings: Settings) -> None:
    """Replace the package of each installed plugin that a key names. PLUGIN_DATA is not touched."""
    with _changing(settings) as records:
        for name, plugin in plugins.items():
            record_of(name, records)
            if plugin.name != name:
                reason = f"The package is now named {plugin.name}, not {name}; install it as a new plugin."
                raise PluginInvalid(reason, path="plugin.json", reason=reason)
        old = {name: records[name].source for name in plugins if records[name] != DAMAGED}
        _put(list(plugins.values()), records, settings)
        for name, source in old.items():
            link_sources(source, records[name].source, settings.home)


def set_enabled(name: str, enabled: bool, settings: Settings) -> None:
    with _changing(settings) as records:
        if record_of(name, records) == DAMAGED:
            load_installed(name, DAMAGED, settings)
        records[name] = replace(records[name], enabled=enabled)
        _check_together([], records, settings)


def set_preferences(name: str, change: Callable[[Plugin], Preferences], settings: Settings) -> None:
    """Store what `change` makes of the plugin's present preferences."""
    with _changing(settings) as records:
        record = record_of(name, records)
        records[name] = replace(record, preferences=change(load_installed(name, record, settings)))


def uninstall(name: str, settings: Settings) -> None:
    """Remove the package. PLUGIN_DATA belongs to the sessions, and is not touched."""
    with _changing(settings) as records:
        digest = record_of(name, records).digest
        if source := records.pop(name).source:
            note_uninstalled(settings.home, name, source)
    with changing_records(settings.home) as records:
        if name not in records:
            _store(settings).remove(digest)


def _put(plugins: Sequence[Plugin], records: dict[str, InstallRecord], settings: Settings) -> None:
    plugins = [replace(it, enabled=records[it.name].enabled) if it.name in records else it for it in plugins]
    _check_together(plugins, records, settings)
    for plugin in plugins:
        if plugin.source is None:
            raise InvalidInput(f"The plugin {plugin.name} has no source to be updated from; get it with `load`.")
        digest = _store(settings).put(plugin.package).digest
        kept = records.get(plugin.name, DAMAGED).preferences
        preferences = kept if plugin.preferences == Preferences() else plugin.preferences
        record = InstallRecord(source=plugin.source, digest=digest, enabled=plugin.enabled, preferences=preferences)
        records[plugin.name] = record


def _check_together(plugins: Sequence[Plugin], records: dict[str, InstallRecord], settings: Settings) -> None:
    """Raise `PluginConflict` unless `plugins` can run beside the other enabled ones."""
    together = {plugin.name: plugin for plugin in plugins}
    for name, record in records.items():
        if record.enabled and name not in together:
            with suppress(PlugboxError):
                together[name] = load_installed(name, record, settings)
    compose(Configuration(plugins=list(together.values())))


@contextmanager
def _changing(settings: Settings) -> Iterator[dict[str, InstallRecord]]:
    with changing_records(settings.home) as records:
        # An old version stays a while, for the commands that have loaded it.
        if DAMAGED not in records.values():  # Its package may be the only copy.
            _store(settings).collect(record.digest for record in records.values())
        yield records


def _store(settings: Settings) -> "Store":
    from plugbox.plugins.packages.store import Store

    return Store(settings, "installed-packages")
