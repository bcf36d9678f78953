"""A session's servers, as one turn's client and caller see them."""

from collections.abc import Collection
from functools import partial

from msgspec.structs import replace

from plugbox.agents.adapter import Adapter, ExposedServer
from plugbox.agents.events import DisabledTools, ServerStatus, ToolCall
from plugbox.agents.names import server_names, tool_names
from plugbox.servers.set import ServerSet
from plugbox.sessions.turns.progress import TurnProgress


class TurnServers:
    """Exposes the servers to the client under names that it can use, and reports their states as events."""

    def __init__(self, servers: ServerSet, adapter: Adapter, progress: TurnProgress) -> None:
        self._servers, self._adapter, self._progress = servers, adapter, progress
        self._shown = server_names(
            (status.name for status in servers.statuses()), adapter.reserved, adapter.folds_names
        )
        self._tool_names = partial(tool_names, folded=adapter.folds_names)
        self._reported: dict[str, ServerStatus] = {}

    async def report(self) -> None:
        """Emit each state that is new, until there is none."""
        while changed := [each for each in self._states() if self._reported.get(each.name) != each]:
            for event in changed:
                self._reported[event.name] = event
                await self._progress.emit(event)

    async def follow(self) -> None:
        while True:
            await self.report()
            await self._servers.changed()

    async def expose(self) -> tuple[ExposedServer, ...]:
        """Each server that is ready once all have settled."""
        await self._servers.settled()
        await self.report()
        exposed = []
        for status in self._servers.statuses():
            if status.state == "ready" and (shown := self._shown.get(status.name)):
                argv = await self._servers.expose(status.name, partial(self._tool_names, shown))
                tools = sorted(self._tool_names(shown, status.tools).values())
                exposed.append(ExposedServer(shown, tuple(argv), tuple(tools)))
        return tuple(exposed)

    def enforcement(self, disabled: Collection[str]) -> DisabledTools:
        blocked = (self._servers.hidden() | self._adapter.blockable) - self._adapter.unblockable
        return DisabledTools(tuple(sorted(blocked & {*disabled})), tuple(sorted({*disabled} - blocked)))

    def as_configured(self, call: ToolCall) -> ToolCall:
        """The call with the server's and the tool's own names, in place of those that the client knows."""
        for status in self._servers.statuses():
            if call.server and self._shown.get(status.name) == call.server:
                real = {shown: name for name, shown in self._tool_names(call.server, status.tools).items()}
                return replace(call, server=status.name, name=real.get(call.name, call.name))
        return call

    def _states(self) -> list[ServerStatus]:
        return [ServerStatus(status.name, status.state, status.error) for status in self._servers.statuses()]
