"""The effective configuration: what a session runs with (UHP Plugins §4)."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from plugbox.errors import InvalidInput, PluginConflict
from plugbox.plugins.findings import quoted
from plugbox.plugins.model import Agent, Command, Finding, Hook, Plugin, RemoteServer, Skill, StdioServer

_NOT_GIVEN: Any = None


class NetworkRequest(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """A configuration's own egress policy. It can only narrow the operator's."""

    #: If it is not given, it is `allowlist` where `allow_hosts` is given, and otherwise `public`.
    policy: Literal["public", "allowlist", "none"] = _NOT_GIVEN
    allow_hosts: tuple[str, ...] = _NOT_GIVEN

    def __post_init__(self) -> None:
        if self.policy is _NOT_GIVEN:
            force_setattr(self, "policy", "public" if self.allow_hosts is _NOT_GIVEN else "allowlist")
        if self.allow_hosts is _NOT_GIVEN:
            force_setattr(self, "allow_hosts", ())


class Configuration(Struct, frozen=True, kw_only=True):
    """What a harness carries: plugins, and remote servers and skills of its own. Disabled ones included."""

    plugins: Sequence[Plugin] = ()
    mcp_servers: Sequence[RemoteServer] = ()
    skills: Sequence[Skill] = ()
    disabled_tools: Sequence[str] = ()
    network: NetworkRequest | None = None
    #: Refuse two servers or skills of one name, as UHP does. Otherwise each is named after its plugin.
    strict: bool = False

    def __post_init__(self) -> None:
        """A string is a sequence too, and `disabled_tools="add"` would leave `add` enabled."""
        kinds = {"plugins": Plugin, "mcp_servers": RemoteServer, "skills": Skill, "disabled_tools": str}
        for field, kind in kinds.items():
            items = getattr(self, field)
            if (
                isinstance(items, str)
                or not isinstance(items, Collection)
                or not all(isinstance(it, kind) for it in items)
            ):
                hint = "" if kind is str else " `load`, `load_skill` and `parse_configuration` make them."
                raise InvalidInput(f"A configuration's {field} must be a list of {kind.__name__}.{hint}", param=field)
        if not isinstance(self.network, NetworkRequest | None):
            raise InvalidInput("A configuration's network must be a NetworkRequest.", param="network")


class EffectiveServer(Struct, frozen=True):
    """A server and the plugin that brought it. A stdio server always has one."""

    spec: StdioServer | RemoteServer
    plugin: Plugin | None = None
    #: The name that its plugin gives it, where a clash has made `spec.name` another.
    renamed_from: str | None = None

    @property
    def declared_name(self) -> str:
        return self.renamed_from or self.spec.name


class Composition(Struct, frozen=True, kw_only=True):
    """What a session runs: the enabled parts of a configuration, with every name unique."""

    plugins: tuple[Plugin, ...] = ()
    servers: tuple[EffectiveServer, ...] = ()
    skills: tuple[Skill, ...] = ()
    disabled_tools: frozenset[str] = frozenset()
    network: NetworkRequest | None = None
    skipped: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()

    @property
    def commands(self) -> tuple[Command, ...]:
        return tuple(command for plugin in self.plugins for command in plugin.commands)

    @property
    def agents(self) -> tuple[Agent, ...]:
        return tuple(agent for plugin in self.plugins for agent in plugin.agents)

    @property
    def hooks(self) -> tuple[Hook, ...]:
        return tuple(hook for plugin in self.plugins for hook in plugin.hooks)

    def plugin_named(self, name: str | None) -> Plugin | None:
        """The plugin that a component's `plugin` names."""
        return next((plugin for plugin in self.plugins if plugin.name == name), None)


def compose(configuration: Configuration) -> Composition:
    """The union of all that is enabled.

    Servers or skills that share a name become `PLUGIN-NAME`. If the configuration is strict (UHP Plugins §4.2), or
    that does not part them, this raises `PluginConflict`.
    """
    if not isinstance(configuration, Configuration):
        raise InvalidInput("Give a Configuration; `parse_configuration` makes one from JSON.", param="configuration")
    _require_unique("plugin", ((plugin.name, plugin.name) for plugin in configuration.plugins))
    plugins = tuple(plugin for plugin in configuration.plugins if plugin.enabled)
    own_skills = [skill for skill in configuration.skills if skill.enabled]
    servers = [EffectiveServer(server) for server in configuration.mcp_servers if server.enabled]
    notes: list[Finding] = []
    if not configuration.strict:
        plugins = _with_distinct_skills(plugins, own_skills, notes)
    servers += [EffectiveServer(server, plugin) for plugin in plugins for server in plugin.mcp_servers]
    if not configuration.strict:
        servers = _distinct_servers(servers, notes)
    skills = [(skill, "harness") for skill in own_skills]
    skills += [(skill, plugin.name) for plugin in plugins for skill in plugin.skills]
    _require_unique("mcp_server", ((it.spec.name, it.plugin.name if it.plugin else "harness") for it in servers))
    _require_unique("skill", ((skill.name, owner) for skill, owner in skills))
    return Composition(
        plugins=plugins,
        servers=tuple(servers),
        skills=tuple(skill for skill, _ in skills),
        disabled_tools=frozenset(configuration.disabled_tools),
        network=configuration.network,
        skipped=tuple(replace(found, plugin=plugin.name) for plugin in plugins for found in plugin.skipped),
        warnings=(
            *(found for skill in own_skills for found in skill.warnings),
            *(replace(found, plugin=plugin.name) for plugin in plugins for found in plugin.warnings),
            *notes,
        ),
    )


def _with_distinct_skills(plugins: tuple[Plugin, ...], own: list[Skill], notes: list[Finding]) -> tuple[Plugin, ...]:
    counts = Counter(skill.name for skills in (own, *(plugin.skills for plugin in plugins)) for skill in skills)

    def distinct(skill: Skill, plugin: Plugin) -> Skill:
        name = _distinct_name("skill", skill.name, plugin, counts, notes)
        return skill if name == skill.name else replace(skill, name=name, aliases=(skill.name, *skill.aliases))

    if counts.total() == len(counts):
        return plugins
    return tuple(replace(plugin, skills=tuple(distinct(it, plugin) for it in plugin.skills)) for plugin in plugins)


def _distinct_servers(servers: list[EffectiveServer], notes: list[Finding]) -> list[EffectiveServer]:
    counts = Counter(server.spec.name for server in servers)

    def distinct(server: EffectiveServer) -> EffectiveServer:
        old = server.spec.name
        name = _distinct_name("server", old, server.plugin, counts, notes)
        return server if name == old else EffectiveServer(replace(server.spec, name=name), server.plugin, old)

    return list(map(distinct, servers))


def _distinct_name(kind: str, name: str, plugin: Plugin | None, counts: Counter[str], notes: list[Finding]) -> str:
    """No plugin keeps a name that is shared, so that none can take the place of another's server or skill."""
    if plugin is None or counts[name] == 1:
        return name
    reason = f"More than one {kind} is named {quoted(name)}, so this one is {plugin.name}-{name}."
    notes.append(Finding(f"{kind}s/{name}", reason, plugin.name, rule="Name clash", fix="Use that name."))
    return f"{plugin.name}-{name}"


def _require_unique(component: str, owned: Iterable[tuple[str, str]]) -> None:
    owners: dict[str, str] = {}
    for name, owner in owned:
        if name in owners:
            if component == "plugin":
                message = f"Two plugins are named {quoted(name)}; remove one of them."
            else:
                kind = "MCP server" if component == "mcp_server" else component
                message = f"The {kind} {quoted(name)} is in both {owners[name]} and {owner}; disable or rename one."
            raise PluginConflict(message, component=component, name=name, between=[owners[name], owner])
        owners[name] = owner
