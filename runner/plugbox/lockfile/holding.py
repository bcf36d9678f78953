"""Holds a command to a lock file: loads the plugins that it names, and refuses all else. Every method blocks."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from plugbox.errors import LockMismatch, PlugboxError
from plugbox.gate.environment import package_indexes
from plugbox.lockfile.entries import plugin_entry, server_entry, skill_digest
from plugbox.lockfile.model import LockedPlugin, LockedServer, read_lock
from plugbox.plugins.config_file import read_configuration
from plugbox.plugins.configuration.composition import (
    Composition,
    Configuration,
    EffectiveServer,
    NetworkRequest,
    compose,
)
from plugbox.plugins.installed.installation import load_installed
from plugbox.plugins.installed.records import read_record
from plugbox.plugins.loading import load_source
from plugbox.plugins.model import Plugin
from plugbox.plugins.packages.sources import SERVER_PREFIX, git_source
from plugbox.servers.installs.installs import Reviewed
from plugbox.settings import Settings


class Lockfile:
    """A lock file that has been read."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self.lock, self._path, self._settings = read_lock(path), path, settings

    def configuration(self, *, newest: bool = False) -> Configuration:
        """What the lock was made of. With `newest`, as its sources have it now."""
        base = Configuration()
        if self.lock.config:
            base = read_configuration(self._path.parent / self.lock.config, self._settings, strict=False)
        named = [self._load(name, entry, newest) for name, entry in self.lock.plugins.items() if entry.source]
        return replace(base, plugins=[*base.plugins, *named])

    def hold(self, configuration: Configuration) -> Configuration:
        """Return it with no more network than the lock has. Raises `LockMismatch` if the lock lacks any part of it."""
        if found := list(self._unreviewed(compose(configuration))):
            listed = "".join(f"\n{line}" for line in found)
            raise LockMismatch(
                f"This is not what {self._path} has; see `plugbox lock --check`:{listed}", differences=found
            )
        network = self.lock.network
        if configuration.network or network.policy == "public":
            return configuration
        own = [host for entry in self.lock.plugins.values() for host in entry.hosts]
        hosts = (*network.allow_hosts, *own, *package_indexes(self._settings.network)[1])
        return replace(configuration, network=NetworkRequest(network.policy, hosts if network.policy != "none" else ()))

    def reviewed(self, configuration: Configuration) -> dict[str, Reviewed]:
        """For `Installs.reviewed`, of a configuration that `hold` has returned."""
        found = {}
        for server in compose(configuration).servers:
            entry = self._entry(server)
            assert entry
            found[server.spec.name] = Reviewed(
                (entry.dependencies and "\n".join(entry.dependencies)) or None, entry.tools or {}
            )
        return found

    def _entry(self, server: EffectiveServer) -> LockedServer | None:
        owner = self.lock.plugins.get(server.plugin.name) if server.plugin else self.lock
        return owner.servers.get(server.declared_name) if owner else None

    def _unreviewed(self, composition: Composition) -> Iterator[str]:
        """Less than the lock has is no difference here."""
        for plugin in composition.plugins:
            now = plugin_entry(plugin, self._path)
            if not (entry := self.lock.plugins.get(plugin.name)):
                yield f"+ plugin {plugin.name}"
                continue
            if now.files != entry.files:
                yield f"~ plugin {plugin.name}: files: changed"
            yield from (f"+ plugin {plugin.name}: host {host}" for host in now.hosts if host not in entry.hosts)
        for server in composition.servers:
            is_known = not server.plugin or server.plugin.name in self.lock.plugins
            if is_known and (not (locked := self._entry(server)) or locked.target != server_entry(server.spec).target):
                yield f"+ server {server.declared_name}: {server_entry(server.spec).target}"
        for skill in composition.skills:
            if not skill.plugin and self.lock.skills.get(skill.name) != skill_digest(skill):
                yield f"+ skill {skill.name}"
        if composition.network not in (None, self.lock.network):
            yield "~ network policy: changed"

    def _load(self, name: str, entry: LockedPlugin, newest: bool) -> Plugin:
        """An installed copy comes first, since it needs no network and has the user's options."""
        source = entry.source or ""
        is_bare = source.startswith(SERVER_PREFIX)
        if (is_bare or not newest) and (record := read_record(self._settings.home, name)):
            with suppress(PlugboxError):
                installed = replace(load_installed(name, record, self._settings), enabled=True)
                if is_bare or (not source.startswith(".") and self._matches(installed, entry)):
                    return installed
        if is_bare:
            raise LockMismatch(f"{self._path} has the bare server {name}; add it with `plugbox plugins add`.")
        plugin = self._load_source(source)
        if not newest and entry.commit and not self._matches(plugin, entry) and (git := git_source(source)):
            return self._load_source(str(replace(git, ref=entry.commit)))
        return plugin

    def _load_source(self, source: str) -> Plugin:
        return load_source(source, strict=False, settings=self._settings, base=self._path.parent)

    def _matches(self, plugin: Plugin, entry: LockedPlugin) -> bool:
        return plugin_entry(plugin, self._path).files == entry.files


def relative_to(lockfile: Path, path: str | Path) -> str:
    relative = os.path.relpath(os.path.realpath(path), lockfile.resolve().parent)
    return relative if relative.startswith(("./", "../")) or relative in (".", "..") else f"./{relative}"
