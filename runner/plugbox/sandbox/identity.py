"""Who a process in a sandbox runs as: a plugin, the agent, or with None the operator, who sees all."""

from typing import Self

from msgspec import Struct

from plugbox.plugins.configuration.composition import Composition
from plugbox.plugins.model import Plugin, Skill, StdioServer
from plugbox.sandbox import layout


class PluginIdentity(Struct, frozen=True):
    """A plugin's servers and hooks. They have its own folders, and none of another plugin's or of the agent's."""

    name: str
    root: str

    @classmethod
    def of(cls, plugin: Plugin) -> Self:
        return cls(plugin.name, root_of(plugin))


class AgentIdentity(Struct, frozen=True):
    """The agent's client, and all that it starts. Plugins that are not named here are closed to it."""

    #: Plugins that run programs of their own. Any of their files may be code, so the agent only reads them.
    reads: tuple[PluginIdentity, ...] = ()
    #: Plugins that run none. Their skills' scripts run as the agent, and may write to the root and PLUGIN_DATA.
    writes: tuple[PluginIdentity, ...] = ()
    #: Further folders that it may write to, such as those of skills that belong to no plugin.
    folders: tuple[str, ...] = ()

    @classmethod
    def of(cls, composition: Composition) -> Self:
        return cls(
            tuple(PluginIdentity.of(plugin) for plugin in composition.plugins if _runs_programs(plugin)),
            tuple(PluginIdentity.of(plugin) for plugin in composition.plugins if not _runs_programs(plugin)),
            tuple(lone_skills(composition)),
        )


Identity = PluginIdentity | AgentIdentity

#: The agent, where it does not matter which plugins it has.
AGENT = AgentIdentity()


def root_of(plugin: Plugin) -> str:
    return layout.plugin_root(plugin.name, plugin.package.digest)


def lone_skills(composition: Composition) -> dict[str, Skill]:
    """The skills that lie in no plugin's root, by the folder that each gets instead."""
    digests = {plugin.package.digest for plugin in composition.plugins}
    lone = (it for it in composition.skills if not (it.plugin or it.folder) or it.package.digest not in digests)
    return {layout.skill_root(skill.name, skill.package.digest): skill for skill in lone}


def _runs_programs(plugin: Plugin) -> bool:
    return bool(plugin.hooks) or any(isinstance(server, StdioServer) for server in plugin.mcp_servers)
