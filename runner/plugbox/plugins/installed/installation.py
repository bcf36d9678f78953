"""Installs, updates and removes plugins. Each change is all or nothing, and every function blocks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from msgspec.structs import replace

from plugbox.errors import InvalidInput, PluginConflict, PluginInvalid, PluginNotFound
from plugbox.plugins.configuration.composition import Configuration, compose
from plugbox.plugins.findings import quoted
from plugbox.plugins.installed.records import InstallRecord, changing_records, read_records
from plugbox.plugins.model import Plugin
from plugbox.settings import Settings

if TYPE_CHECKING:
    from plugbox.plugins.packages.store import Store


def enabled_plugins(settings: Settings) -> list[Plugin]:
    """What a session gets if it names no plugin."""
    return _enabled(read_records(settings.home), settings)


def load_installed(name: str, record: InstallRecord, settings: Settings, *, strict: bool = False) -> Plugin:
    from plugbox.errors import PackageNotStored
    from plugbox.plugins.formats.detection import read_plugin

    try:
        plugin = read_plugin(_store(settings).get(record.digest), settings.limits, strict=strict)
    except PackageNotStored:
        reason = f"The installed copy of {name} is lost or damaged; run `plugbox plugins update {name}`."
        raise PluginInvalid(reason, path=name, reason=reason) from None
    return replace(plugin, source=record.source, enabled=record.enabled)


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
            if (old := records.get(plugin.name)) and old.source != plugin.source:
                raise PluginConflict(
                    f"A plugin named {plugin.name} is installed from {old.source}; "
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
        _put(list(plugins.values()), records, settings)


def set_enabled(name: str, enabled: bool, settings: Settings) -> None:
    with _changing(settings) as records:
        records[name] = replace(record_of(name, records), enabled=enabled)
        if enabled:
            compose(Configuration(plugins=_enabled(records, settings)))


def uninstall(name: str, settings: Settings) -> None:
    """Remove the package. PLUGIN_DATA belongs to the sessions, and is not touched."""
    with _changing(settings) as records:
        digest = record_of(name, records).digest
        del records[name]
    with changing_records(settings.home) as records:
        if name not in records:
            _store(settings).remove(digest)


def _put(plugins: Sequence[Plugin], records: dict[str, InstallRecord], settings: Settings) -> None:
    changed = {it.name: replace(it, enabled=records[it.name].enabled) if it.name in records else it for it in plugins}
    others = {name: record for name, record in records.items() if name not in changed}
    compose(Configuration(plugins=[*_enabled(others, settings), *changed.values()]))
    for plugin in changed.values():
        if plugin.source is None:
            raise InvalidInput(f"The plugin {plugin.name} has no source to be updated from; get it with `load`.")
        digest = _store(settings).put(plugin.package).digest
        records[plugin.name] = InstallRecord(source=plugin.source, digest=digest, enabled=plugin.enabled)


def _enabled(records: dict[str, InstallRecord], settings: Settings) -> list[Plugin]:
    return [load_installed(name, record, settings) for name, record in records.items() if record.enabled]


@contextmanager
def _changing(settings: Settings) -> Iterator[dict[str, InstallRecord]]:
    with changing_records(settings.home) as records:
        # An old version stays a while, for the commands that have loaded it.
        _store(settings).collect(record.digest for record in records.values())
        yield records


def _store(settings: Settings) -> "Store":
    from plugbox.plugins.packages.store import Store

    return Store(settings, "installed-packages")
