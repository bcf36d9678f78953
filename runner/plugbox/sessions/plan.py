"""What a session runs with."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from plugbox.errors import InvalidInput
from plugbox.sandbox.backend import PluginFolder, Workspace

if TYPE_CHECKING:
    from plugbox.plugins.configuration.composition import Composition, Configuration

    #: A function is called on a thread, while the sandbox starts.
    Configurable = Configuration | Composition | Callable[[], Configuration | Composition]


class Plan(Struct, frozen=True):
    """All that a session runs with, as one value. A session takes a new plan whole, or not at all."""

    #: The plugins, servers and skills, and the network policy.
    composition: Composition
    workspace: Workspace | None = None
    #: The only servers to start, or None for all.
    start: frozenset[str] | None = None
    #: Whose stored logins the remote servers may use. The first match wins.
    login_owners: tuple[str, ...] = ()

    @property
    def folders(self) -> list[PluginFolder]:
        """The host's folders that the user has configured for single plugins."""
        plugins = self.composition.plugins
        return [
            PluginFolder(it.name, Path(own.path), own.read_only) for it in plugins for own in it.preferences.folders
        ]


def composed(configuration: Configuration | Composition) -> Composition:
    """Return the effective configuration. Raises `InvalidInput` for any other kind of value."""
    from plugbox.plugins.configuration.composition import Composition, Configuration, compose

    if not isinstance(configuration, Configuration | Composition):
        raise InvalidInput(
            f"Give a `plugbox.Configuration`, not {type(configuration).__name__}.", param="configuration"
        )
    return configuration if isinstance(configuration, Composition) else compose(configuration)


def checked_workspace(workspace: Workspace | Path | str | None) -> Workspace | None:
    """Return the workspace with its real path. Raises `InvalidInput` if that is no folder."""
    if workspace is None:
        return None
    given = workspace if isinstance(workspace, Workspace) else Workspace(Path(workspace))
    if not (path := Path(given.path).expanduser().resolve()).is_dir():
        raise InvalidInput(f"The workspace {given.path} is not a folder.", param="workspace")
    return replace(given, path=path)
