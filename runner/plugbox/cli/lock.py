"""`plugbox lock`: write the lock file, or check it for drift."""

import argparse
import asyncio
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from plugbox.cli import network
from plugbox.cli.describing import one_line
from plugbox.cli.opening import add_session_flags, load_settings_and_configuration, run_async, settings_for
from plugbox.cli.output import print_json
from plugbox.cli.progress import with_progress
from plugbox.errors import InvalidInput, PluginNotFound
from plugbox.lockfile.differences import lock_differences
from plugbox.lockfile.entries import is_folder, plugin_entry, skill_digest
from plugbox.lockfile.holding import Lockfile, relative_to
from plugbox.lockfile.model import Lock, LockedPlugin, LockedServer, write_lock
from plugbox.lockfile.surveying import survey, update_differences
from plugbox.plugins.configuration.composition import Composition, Configuration, NetworkRequest, compose
from plugbox.plugins.layouts import MANIFESTS
from plugbox.plugins.model import Plugin
from plugbox.plugins.packages.git import read_first_file
from plugbox.plugins.packages.sources import git_source
from plugbox.sessions.runner import Runner
from plugbox.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    add_session_flags(parser)
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if the lock file would change")


def run(options: argparse.Namespace) -> int:
    if options.locked:
        raise InvalidInput("--locked is for the commands that run plugins; here, use --check.")
    path: Path = options.lockfile
    old = Lockfile(path, settings_for(options)) if options.check or path.exists() else None
    settings, configuration, new = _inputs(options, old)
    composition = compose(configuration)
    if not (composition.plugins or composition.servers or composition.skills):
        raise InvalidInput("There is nothing to lock. Name a package with -p, or install one.")

    async def lock() -> int:
        rows = [(each.spec.name, "locking") for each in composition.servers]
        async with Runner(settings) as runner:
            servers = await with_progress(survey(runner, configuration, options.workspace), lambda: rows)
        return _conclude(options, old.lock if old else None, _filled(new, composition, servers))

    return run_async(lock())


def _inputs(options: argparse.Namespace, old: Lockfile | None) -> tuple[Settings, Configuration, Lock]:
    """What to lock, and the lock but for what its servers say. With no flag, it is what the old one was made of."""
    path, is_named = options.lockfile, bool(options.plugin or options.config)
    settings, configuration = load_settings_and_configuration(options)
    installed, config = not is_named, options.config and relative_to(path, options.config)
    with_source = (
        configuration.plugins[len(configuration.plugins) - len(options.plugin) :] if is_named else configuration.plugins
    )
    names = {plugin.name for plugin in with_source}
    if old and not is_named and not (old.lock.installed and configuration.plugins):
        configuration = replace(old.configuration(newest=True), disabled_tools=configuration.disabled_tools)
        installed, config = old.lock.installed, old.lock.config
        names = {name for name, entry in old.lock.plugins.items() if entry.source}
        settings = network.apply_flags(
            options, settings_for(options), [it.source or "" for it in configuration.plugins]
        )
    own = NetworkRequest(settings.network.policy, tuple(sorted(settings.network.allow_hosts)))
    composition = compose(configuration)
    plugins = {it.name: _entry(it, path, settings, has_source=it.name in names) for it in composition.plugins}
    skills = {skill.name: skill_digest(skill) for skill in composition.skills if not skill.plugin}
    lock = Lock(
        format=1, installed=installed, config=config, network=composition.network or own, plugins=plugins, skills=skills
    )
    return settings, configuration, lock


def _entry(plugin: Plugin, path: Path, settings: Settings, *, has_source: bool) -> LockedPlugin:
    entry = plugin_entry(plugin, path)
    if not (has_source and plugin.source):
        return entry
    if is_folder(plugin.source):
        return replace(entry, source=relative_to(path, plugin.source))
    commit = None
    if git := git_source(plugin.source):
        with suppress(PluginNotFound):
            commit = read_first_file(git, [*MANIFESTS, "SKILL.md"], settings.limits.document_bytes, settings)[0]
    return replace(entry, source=plugin.source, commit=commit)


def _filled(lock: Lock, composition: Composition, found: Mapping[str, LockedServer]) -> Lock:
    def of(plugin: str | None) -> dict[str, LockedServer]:
        own = [server for server in composition.servers if (server.plugin and server.plugin.name) == plugin]
        return {server.declared_name: found[server.spec.name] for server in own}

    plugins = {name: replace(entry, servers=of(name)) for name, entry in lock.plugins.items()}
    return replace(lock, plugins=plugins, servers=of(None))


def _conclude(options: argparse.Namespace, old: Lock | None, new: Lock) -> int:
    path = options.lockfile
    differences = lock_differences(old or Lock(format=1, network=new.network), new)
    if new != old and not options.check:
        write_lock(path, new)
    if options.json:
        print_json({"lockfile": os.fspath(path), "differences": differences})
    elif not differences:
        print(f"{path} is up to date.")
    else:
        outcome = f"{path} is out of date; review this, and run `plugbox lock`." if options.check else f"Wrote {path}."
        print(*map(one_line, differences), outcome, sep="\n")
    return int(bool(options.check and differences))


def describe_update(old: Plugin, new: Plugin, settings: Settings) -> Sequence[str]:
    """The lines for `plugins update`: each dependency and tool of a stdio server that differs. This blocks."""

    async def compare() -> list[str]:
        async with Runner(replace(settings, pool_size=0)) as runner:
            return await update_differences(runner, old, new)

    if not any(server.transport == "stdio" for server in new.mcp_servers):
        return []
    return [one_line(line) for line in asyncio.run(with_progress(compare(), lambda: [(new.name, "comparing")]))]
