"""The MCP servers of one sandbox."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Raw

from plugbox.errors import InvalidInput, ServerFailed, ServerNotFound
from plugbox.gate.gate import Gate
from plugbox.log import Log
from plugbox.plugins.configuration.composition import Composition, EffectiveServer
from plugbox.relay import wire
from plugbox.relay.audit import Audit
from plugbox.relay.client import Client
from plugbox.relay.link import Link
from plugbox.relay.pump import pump
from plugbox.relay.relay import Relay
from plugbox.relay.tools import Rename, disabled_for
from plugbox.sandbox.channel import Channel
from plugbox.sandbox.listener import Listener
from plugbox.sandbox.sandbox import Sandbox
from plugbox.servers import stub
from plugbox.servers.logs import ServerLog
from plugbox.servers.plans import Dial, Launch, plan
from plugbox.servers.status import ServerStatus
from plugbox.servers.stdio import ProcessLink
from plugbox.servers.supervisor import Supervisor
from plugbox.settings import Limits
from plugbox.tasks import uninterrupted


class _Server:
    """A name's supervisor and relay. They outlast a change of plan, so that clients stay connected."""

    def __init__(self, supervisor: Supervisor, source: EffectiveServer) -> None:
        self.supervisor, self.relay, self.source = supervisor, supervisor.relay, source
        #: What is running; None while it is stopped.
        self.plan: Launch | Dial | None = None
        self.listener: Listener | None = None
        self.exposing = asyncio.Lock()


class ServerSet:
    def __init__(self, sandbox: Sandbox, *, limits: Limits, gate: Gate, logs: Path, log: Log) -> None:
        self._sandbox, self._limits, self._gate, self._logs, self._log = sandbox, limits, gate, logs, log
        self._servers: dict[str, _Server] = {}
        self._disabled: frozenset[str] = frozenset()
        self._changed = asyncio.Event()
        self._lock = asyncio.Lock()
        self._created = time.monotonic()

    @property
    def busy(self) -> bool:
        return any(server.relay.busy for server in self._servers.values())

    @property
    def last_used(self) -> float:
        """When a request last ended, by `time.monotonic`."""
        return max((it.relay.last_used for it in self._servers.values()), default=self._created)

    async def apply(self, composition: Composition) -> None:
        """Stop what has gone or changed, and start what is new or has failed, without waiting for it to be ready."""
        async with self._lock:
            sources = {server.spec.name: server for server in composition.servers}
            plans = {name: plan(source, self._gate, composition.network) for name, source in sources.items()}
            self._disabled = composition.disabled_tools
            for name, server in self._servers.items():
                if server.relay.disable(disabled_for(name, self._disabled)):
                    self._notify()
            if outdated := [name for name, server in self._servers.items() if server.plan != plans.get(name)]:
                await uninterrupted(self._replace(outdated, sources, plans))
            else:
                self._start(sources, plans)

    def statuses(self) -> list[ServerStatus]:
        return [self.status(name) for name in self._servers]

    def status(self, name: str) -> ServerStatus:
        server = self._named(name)
        source, state = server.source, server.supervisor.state
        plugin = source.plugin.name if source.plugin else None
        tools = server.relay.tools.names if state == "ready" else []
        return ServerStatus(name, plugin, source.spec.transport, state, tools, server.supervisor.error)

    def tool(self, server: str, name: str) -> Raw | None:
        """A tool's entry in the server's last list."""
        return self._named(server).relay.tools.definition(name)

    def hidden(self) -> set[str]:
        """The entries of `disabledTools` that name a tool which a server has."""
        return {
            entry
            for name, server in self._servers.items()
            for entry in self._disabled
            if any(server.relay.tools.definition(tool) for tool in disabled_for(name, [entry]))
        }

    async def changed(self) -> None:
        """Wait for the next change of any status."""
        await self._changed.wait()

    async def settled(self) -> None:
        """Wait until each server is ready or has failed."""
        while any(server.supervisor.state == "starting" for server in self._servers.values()):
            await self.changed()

    def connect(self, server: str) -> Client:
        """A new client, which may send while the server is still starting. Close it when done."""
        return self._named(server).relay.connect()

    async def call(self, server: str, tool: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The MCP result. A tool's own failure is a result, with `isError`; any other raises `ServerFailed`."""
        try:
            params = wire.raw({"name": tool, "arguments": arguments})
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInput(f"The arguments of {tool!r} cannot be written as JSON: {error}.") from None
        with closing(self.connect(server)) as client:
            client.send(wire.encode(wire.Message("2.0", 1, "tools/call", params)))
            while line := await client.receive():
                if (answer := wire.decode(line)).method is not None:
                    continue
                if (result := wire.read(answer.result, dict[str, Any])) is not None:
                    return result
                problem = wire.problem(answer) if answer.error else wire.Problem(message="its result is no JSON object")
                reason = self._gate.redact(problem.message[:100_000])[:4000]
                raise ServerFailed(f"{server}/{tool}: {reason}", server=server, rpc_code=problem.code)
        raise ServerFailed(f"The MCP server {server!r} has been stopped.", server=server)

    async def expose(self, server: str, rename: Rename | None = None) -> list[str]:
        """The command by which an agent in the sandbox reaches a server. It sees the tools under `rename`'s names."""
        found = self._named(server)
        found.relay.tools.rename_with(rename)
        async with found.exposing:
            if not found.listener:
                found.listener = await self._sandbox.listen(stub.socket_path(server), partial(_serve, found.relay))
        return stub.command(self._sandbox.python, server)

    async def aclose(self) -> None:
        await uninterrupted(self.apply(Composition()))

    def _named(self, name: str) -> _Server:
        if name not in self._servers:
            known = f"there are {', '.join(self._servers)}" if self._servers else "it runs none"
            raise ServerNotFound(f"The session has no server `{name}`; {known}.", servers=list(self._servers))
        return self._servers[name]

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _replace(
        self, names: Iterable[str], sources: dict[str, EffectiveServer], plans: dict[str, Launch | Dial]
    ) -> None:
        """The old process ends before the new one starts, since they share PLUGIN_DATA."""
        await asyncio.gather(*(self._stop(name, for_good=name not in plans) for name in names))
        self._start(sources, plans)
        self._notify()

    async def _stop(self, name: str, *, for_good: bool) -> None:
        server = self._servers[name]
        server.plan = None
        cause = "its session has stopped it." if for_good else "its configuration has changed."
        await server.supervisor.stop(cause)
        if for_good:
            del self._servers[name]
            server.supervisor.fail(cause)
            server.relay.close()
            if server.listener:
                server.listener.close()

    def _start(self, sources: dict[str, EffectiveServer], plans: dict[str, Launch | Dial]) -> None:
        self._servers = {name: self._servers.get(name) or self._new(source) for name, source in sources.items()}
        for name, server in self._servers.items():
            server.source = sources[name]
            if server.plan is None or server.supervisor.state == "failed":
                server.plan = plans[name]
                opener = partial(self._open, plans[name], server.supervisor.output)
                server.supervisor.start(opener, lambda: self._sandbox.cause)
                self._notify()

    def _new(self, source: EffectiveServer) -> _Server:
        name = source.spec.name
        log = self._log.bind(server=name)
        output = ServerLog(self._logs, name, self._gate.redact, log)
        relay = Relay(name, self._limits.message_bytes, Audit(log, output.clean), self._notify)
        relay.disable(disabled_for(name, self._disabled))
        return _Server(Supervisor(relay, output, self._limits.server_start_seconds, log, self._notify), source)

    async def _open(self, how: Launch | Dial, output: ServerLog) -> Link:
        if isinstance(how, Dial):
            from plugbox.servers.remote import RemoteLink

            return RemoteLink(how, self._gate, self._limits.message_bytes)
        process = await self._sandbox.spawn(how.argv, env=how.env, cwd=how.cwd, within=how.within)
        return ProcessLink(self._sandbox, process, self._limits.message_bytes, output)


async def _serve(relay: Relay, channel: Channel) -> None:
    if relay.agent_clients < stub.MAX_CONNECTIONS:
        await pump(channel, relay.connect(agent=True), linger=stub.LINGER_SECONDS)
