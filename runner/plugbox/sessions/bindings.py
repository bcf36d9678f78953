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
    sources: dict[str, str] = {}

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
        sources = {plugin.name: plugin.source for plugin in composition.plugins if plugin.source}
        return replace(self, network=composition.network, sources=self.sources | sources)

    def without(self, name: str) -> Bindings:
        return replace(self, sources={other: source for other, source in self.sources.items() if other != name})

    def other_owner(self, name: str, source: str | None, home: Path) -> str | None:
        """Return the source that the data under this name belongs to, if that is another plugin than `source`."""
        if source is None or (owner := self.sources.get(name, source)) == source:
            return None
        return owner

    def check(self, composition: Composition, session_id: str, home: Path) -> None:
        """Raise `PluginConflict` for a plugin that would get the data of another."""
        for plugin in composition.plugins:
            if plugin.source and (owner := self.other_owner(plugin.name, plugin.source, home)):
                raise PluginConflict(
                    f"In session `{session_id}` the data of `{plugin.name}` belongs to {owner}, and this plugin of "
                    f"that name comes from {plugin.source}. Give it its own --session.",
                    component="plugin",
                    name=plugin.name,
                    between=[owner, plugin.source],
                )
