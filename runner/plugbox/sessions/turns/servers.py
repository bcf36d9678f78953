"""A session's servers, as one turn's clients and caller see them."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from msgspec.structs import replace

from plugbox.agents.adapter import ExposedServer
from plugbox.agents.events import DisabledTools, ServerStatus, ToolCall
from plugbox.agents.tool_rules import TASK_TOOL, ToolLimits, mcp_names
from plugbox.relay.intercept import Interceptor
from plugbox.relay.local import LocalServer, LocalTool
from plugbox.relay.names import server_names, tool_names
from plugbox.sessions.turns.context import TurnContext
from plugbox.sessions.turns.progress import TurnProgress

#: The server under which the model finds the tools of Plugbox's own.
_OWN = "plugbox"


class TurnServers:
    """Exposes the servers to the client under names that it can use, and reports their states as events."""

    def __init__(self, context: TurnContext, progress: TurnProgress) -> None:
        self._servers, self._adapter, self._progress = context.live.servers, context.adapter, progress
        self._sources = {server.spec.name: server for server in context.composition.servers}
        names = (status.name for status in self._servers.statuses())
        self._shown = server_names(names, {*self._adapter.reserved, _OWN}, self._adapter.folds_names)
        self._tool_names = partial(tool_names, folded=self._adapter.folds_names)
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

    async def listed(self) -> None:
        """Wait until each server has failed or has a list of tools, which may be a remembered one."""
        await self._servers.listed()
        await self.report()

    async def expose(
        self,
        label: str,
        limits: ToolLimits,
        interceptor: Callable[[Callable[[str], Sequence[str]]], Interceptor] | None,
    ) -> list[ExposedServer]:
        """Each listed server of which `limits` allow anything. `interceptor` is given the names of a server's tools."""
        exposed = []
        for status in self._servers.statuses():
            if not (shown := self._shown.get(status.name)) or not self._servers.is_listed(status.name):
                continue
            names = partial(self._standard_names, status.name)
            only = None
            if limits.restricts and not (
                only := frozenset(it for it in status.tools if limits.access(names(it)) == "all")
            ):
                continue
            rename = partial(self._tool_names, shown)
            argv = await self._servers.expose(
                status.name, rename, label=label, only=only, interceptor=interceptor(names) if interceptor else None
            )
            tools = sorted(alias for name, alias in rename(status.tools).items() if only is None or name in only)
            exposed.append(ExposedServer(shown, tuple(argv), tuple(tools)))
        return exposed

    async def offer(self, label: str, tools: Sequence[LocalTool]) -> ExposedServer:
        argv = await self._servers.expose_local(f"{_OWN}{label}", LocalServer(tools=tools))
        return ExposedServer(_OWN, tuple(argv), tuple(tool.name for tool in tools))

    def enforcement(self, disabled: Collection[str]) -> DisabledTools:
        blocked = (self._servers.hidden() | self._adapter.blockable | {"task", *TASK_TOOL}) - self._adapter.unblockable
        return DisabledTools(tuple(sorted(blocked & {*disabled})), tuple(sorted({*disabled} - blocked)))

    def as_configured(self, call: ToolCall) -> ToolCall:
        """The call with the server's and the tool's own names, in place of those that the client knows."""
        for status in self._servers.statuses():
            if call.server and self._shown.get(status.name) == call.server:
                real = {shown: name for name, shown in self._tool_names(call.server, status.tools).items()}
                return replace(call, server=status.name, name=real.get(call.name, call.name))
        return replace(call, server=None) if call.server == _OWN else call

    def _standard_names(self, server: str, tool: str) -> tuple[str, ...]:
        source = self._sources[server]
        return mcp_names(source.plugin.name if source.plugin else None, (source.declared_name, server), tool)

    def _states(self) -> list[ServerStatus]:
        return [ServerStatus(status.name, status.state, status.error) for status in self._servers.statuses()]
