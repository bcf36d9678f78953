"""What a session's plans leave on the disk, so that it binds later commands too."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from plugbox.errors import DamagedRecord, PluginConflict
from plugbox.plugins.configuration.composition import Composition, NetworkRequest
from plugbox.state import replacing, using_state

_FILE = "bindings.json"


class Bindings(Struct, frozen=True):
    """The network policy that a session last had, and the source to which each plugin name's data belongs."""

    format: Literal[1] = 1
    network: NetworkRequest | None = None
    #: Each plugin that the session has had. One that arrived as data has no source.
    sources: dict[str, str | None] = {}

    @classmethod
    def read(cls, folder: Path) -> Bindings:
        try:
            return msgspec.json.decode((folder / _FILE).read_bytes(), type=cls)
        except FileNotFoundError:
            return cls()
        except (msgspec.DecodeError, UnicodeError) as error:
            raise DamagedRecord(
                f"{folder / _FILE} is damaged, or from a later Plugbox: {error}. If you delete it, the session keeps "
                "its data, and forgets its network policy and which source each of its plugins came from."
            ) from None

    def write(self, folder: Path) -> None:
        with using_state(), replacing(folder / _FILE) as file:
            file.write(msgspec.json.encode(self))

    def after(self, composition: Composition) -> Bindings:
        """Return the bindings of a session that has taken this configuration."""
        sources = {it.name: it.source or self.sources.get(it.name) for it in composition.plugins}
        return replace(self, network=composition.network, sources=self.sources | sources)

    def without(self, name: str) -> Bindings:
        return replace(self, sources={other: source for other, source in self.sources.items() if other != name})

    def other_owner(self, name: str, source: str | None, home: Path) -> str | None:
        """Return the source that the data under this name belongs to, if that is another plugin than `source`."""
        if not (source and (owner := self.sources.get(name))) or owner == source:
            return None
        from plugbox.plugins.installed.identity import same_plugin

        return None if same_plugin(owner, source, home) else owner

    def check(self, composition: Composition, session_id: str, home: Path) -> None:
        """Raise `PluginConflict` for a plugin that would get the data of another."""
        for plugin in composition.plugins:
            if plugin.source and (owner := self.other_owner(plugin.name, plugin.source, home)):
                from plugbox.plugins.installed.identity import link_command

                raise PluginConflict(
                    f"In session `{session_id}` the data of `{plugin.name}` belongs to {owner}, and this plugin of "
                    f"that name comes from {plugin.source}. Give it its own --session or, if they are one plugin, run "
                    f"`{link_command(owner, plugin.source)}`.",
                    component="plugin",
                    name=plugin.name,
                    between=[owner, plugin.source],
                )

    def check_together(self, composition: Composition, session_id: str) -> None:
        """For a kernel that cannot keep plugins apart: raise `PluginConflict` if the user has not put them together."""
        earlier, now = self.sources.keys(), {plugin.name for plugin in composition.plugins}
        if earlier - now and now - earlier:
            between = [min(earlier - now), min(now - earlier)]
            raise PluginConflict(
                f"This kernel has no Landlock, so `{between[1]}` could read what `{between[0]}` keeps in session "
                f"`{session_id}`. Give it its own session (--session), or configure both at once if they may meet.",
                component="plugin",
                name=between[1],
                between=between,
            )
