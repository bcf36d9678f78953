"""How a server is doing."""

from typing import Literal

from msgspec import Struct

State = Literal["starting", "ready", "needs_login", "failed"]


class ServerStatus(Struct, frozen=True):
    """An entry of the session report's `servers`. `tools` leaves out those that are disabled.

    A server that is still starting has the `tools` that are remembered of it, if any.
    """

    name: str
    plugin: str | None
    transport: str
    state: State
    tools: list[str]
    error: str | None
    #: What was odd about its list of tools.
    warnings: list[str] = []
    #: What a starting server waits for.
    activity: Literal["installing"] | None = None
