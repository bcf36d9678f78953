"""A composition from a gateway that has composed the lists itself, as HarnessRouter's does."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from plugbox.errors import InvalidInput, PlugboxError
from plugbox.plugins.configuration.composition import Composition, EffectiveServer
from plugbox.plugins.configuration.objects import parse_plugin, parse_skill
from plugbox.plugins.configuration.parsing import converted, parse_remote_server
from plugbox.plugins.findings import quoted
from plugbox.plugins.formats.mcp_json import bundled_program
from plugbox.plugins.formats.server_rules import BadServer, check_stdio
from plugbox.plugins.model import Finding, Plugin, Skill, StdioServer
from plugbox.plugins.packages.filelist import read_file_list
from plugbox.plugins.packages.paths import readable
from plugbox.plugins.packages.store import Store
from plugbox.plugins.packages.tree import Tree
from plugbox.settings.limits import Limits

Item = TypeVar("Item")


def compose_lists(
    *,
    plugins: Sequence[object] | None = None,
    mcp_servers: Sequence[object] | None = None,
    skills: Sequence[object] | None = None,
    disabled_tools: Iterable[str] | None = None,
    suppressed_skills: Iterable[str] | None = None,
    limits: Limits,
    store: Store | None = None,
) -> Composition:
    """Servers and skills are what the lists say, whatever the packages declare. This blocks.

    An entry that is invalid, or repeats a name, is skipped. Only a failure of the store is raised.
    """
    skipped: list[Finding] = []

    def valid(field: str, entries: Sequence[object] | None, parse: Callable[[object], tuple[str, Item]]) -> list[Item]:
        items: dict[str, Item] = {}
        for index, entry in enumerate(entries or ()):
            try:
                name, item = parse(entry)
                if name in items:
                    raise InvalidInput(f"An earlier entry is also named {quoted(name)}.")
                items[name] = item
            except PlugboxError as error:
                if error.status >= 500:
                    raise
                path = f"{field}/{_text(entry, 'name') or index}"
                skipped.append(Finding(path, error.message, plugin=_text(entry, "plugin")))
        return list(items.values())

    def plugin(entry: object) -> tuple[str, Plugin]:
        loaded = parse_plugin(entry, limits=limits, store=store)
        return loaded.name, loaded

    def server(entry: object) -> tuple[str, EffectiveServer]:
        found = _server(entry, owners)
        return found.spec.name, found

    def skill(entry: object) -> tuple[str, Skill]:
        found = _packaged_skill(entry, owners, limits) or parse_skill(entry, limits=limits, store=store)
        return found.name, found

    owners = {it.name: it for it in valid("plugins", plugins, plugin) if it.enabled}
    servers = [it for it in valid("mcp_servers", mcp_servers, server) if getattr(it.spec, "enabled", True)]
    owners = {name: _with_programs(owner, servers) for name, owner in owners.items()}
    suppressed = set(suppressed_skills or ())
    wanted = [entry for entry in skills or () if _text(entry, "name") not in suppressed]
    kept = tuple(it for it in valid("skills", wanted, skill) if it.enabled)
    return Composition(
        plugins=tuple(owners.values()),
        servers=tuple(EffectiveServer(it.spec, it.plugin and owners[it.plugin.name]) for it in servers),
        skills=kept,
        disabled_tools=frozenset(disabled_tools or ()),
        skipped=tuple(skipped),
        warnings=tuple(found for it in kept for found in it.warnings),
    )


def _text(entry: object, field: str) -> str | None:
    value = entry.get(field) if isinstance(entry, dict) else None
    return readable(value) if isinstance(value, str) else None


def _tree(plugin: Plugin) -> Tree:
    assert isinstance(plugin.package, Tree)
    return plugin.package


def _server(entry: object, owners: dict[str, Plugin]) -> EffectiveServer:
    owner = owners.get(_text(entry, "plugin") or "")
    if _text(entry, "transport") != "stdio":
        return EffectiveServer(parse_remote_server(entry), owner)
    if owner is None:
        raise InvalidInput("A stdio server needs its plugin, which was not sent or did not load.")
    server = converted(entry, StdioServer)
    server = replace(server, cwd=server.cwd or None)
    try:
        check_stdio(server, _tree(owner))
    except BadServer as bad:
        raise InvalidInput(bad.reason) from None
    return EffectiveServer(server, owner)


def _with_programs(plugin: Plugin, servers: list[EffectiveServer]) -> Plugin:
    """The plugin with the listed servers alone, and with their `./` commands executable."""
    own = tuple(it.spec for it in servers if it.plugin is plugin)
    package = _tree(plugin).with_executables(filter(None, map(bundled_program, own)))
    return replace(plugin.with_package(package), mcp_servers=own)


def _packaged_skill(entry: object, owners: dict[str, Plugin], limits: Limits) -> Skill | None:
    """The plugin's own copy of a listed skill, if the two are alike. There its links to other files still hold."""
    owner = owners.get(_text(entry, "plugin") or "")
    skill = next((it for it in owner.skills if it.name == _text(entry, "name")), None) if owner else None
    if skill is None or not isinstance(entry, dict) or not entry.get("files"):
        return None
    prefix = f"{skill.folder}/"
    listed = {prefix + file.path: file.checksums for file in read_file_list(entry["files"], limits).files}
    packaged = {file.path: file.checksums for file in skill.package.files if file.path.startswith(prefix)}
    return skill if listed == packaged else None
