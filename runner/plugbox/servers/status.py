"""How a server is doing."""

from typing import Literal

from msgspec import Struct

State = Literal["starting", "ready", "failed"]


class ServerStatus(Struct, frozen=True):
    """An entry of the session report's `servers`. `tools` leaves out those that are disabled."""

    name: str
    plugin: str | None
    transport: str
    state: State
    tools: list[str]
    error: str | None
