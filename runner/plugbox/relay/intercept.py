"""What an agent's connection sees of a server: its names for the tools, which it may use, and hooks around calls."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import Context
from typing import Any, Protocol

#: Gives each tool's name the one that agents see, one to one.
Rename = Callable[[Sequence[str]], Mapping[str, str]]
#: Calls the server with these arguments and returns its MCP result. A JSON-RPC error raises `ServerFailed`.
Proceed = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]


class Interceptor(Protocol):
    """Runs around tool calls. Tools have the names that the session report shows."""

    def wants(self, tool: str) -> bool:
        """Return False to let a call pass without being decoded."""

    async def __call__(self, tool: str, arguments: dict[str, Any], proceed: Proceed) -> dict[str, Any]:
        """Return the call's MCP result. This is cancelled if the call is, or if its server ends."""


class AgentView:
    """The settings that the connections of one agent share. A change holds for those that are open too."""

    def __init__(self) -> None:
        self.rename: Rename | None = None
        #: The only tools that are listed and callable; None for all.
        self.only: frozenset[str] | None = None
        self.interceptor: Interceptor | None = None
        #: The context of the agent's turn, whose trace its calls belong to.
        self.context = Context()
        self._renamed: tuple[Rename | None, Sequence[str]] = None, ()
        self._originals: dict[str, str] = {}

    def original_name(self, shown: str, names: Sequence[str]) -> str:
        """Undo `rename` for one of `names`."""
        if self.rename and (self._renamed[0] is not self.rename or self._renamed[1] is not names):
            self._renamed = self.rename, names
            self._originals = {alias: name for name, alias in self.rename(names).items()}
        return self._originals.get(shown, shown) if self.rename else shown

    def shown_names(self, names: Sequence[str], more: Sequence[str]) -> Mapping[str, str]:
        """Apply `rename` to `names` and to `more`, which the server has listed since."""
        if not self.rename:
            return {}
        shown = self.rename([*dict.fromkeys([*names, *more])])
        self._renamed, self._originals = (self.rename, names), {alias: name for name, alias in shown.items()}
        return shown
