"""What turns, files and checkpoints need of a session. `Session` imports them, so they cannot import it."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from plugbox.log import Log
from plugbox.plugins.configuration.composition import Composition
from plugbox.sandbox.backend import Workspace
from plugbox.sessions.live import Live
from plugbox.settings import Settings

if TYPE_CHECKING:
    from plugbox.sessions.plan import Configurable


class SessionInterface(Protocol):
    """The members of `Session` that its parts use. They are documented there."""

    id: str
    folder: Path
    settings: Settings
    log: Log

    @property
    def workspace(self) -> Workspace | None: ...

    @property
    def composition(self) -> Composition: ...

    async def configure(self, configuration: Configurable) -> None: ...

    def using(self) -> AbstractAsyncContextManager[Live]: ...

    def halted(self) -> AbstractAsyncContextManager[Live]: ...

    def claim_turn(self) -> AbstractContextManager[None]: ...
