"""The MCP servers of one session."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Raw

from plugbox.errors import InvalidInput, SandboxError, ServerFailed, ServerNotFound
from plugbox.gate.gate import Gate, Permissions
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
from plugbox.sandbox.identity import AGENT
from plugbox.sandbox.listener import Listener
from plugbox.sandbox.sandbox import Sandbox
from plugbox.servers import stub
from plugbox.servers.logs import ServerLog
from plugbox.servers.plans import Dial, Launch, plan
from plugbox.servers.status import ServerStatus
from plugbox.servers.stdio import ProcessLink
from plugbox.servers.supervisor import Supervisor
from plugbox.settings import Settings
from plugbox.tasks import uninterrupted


class Change(NamedTuple):
    """A configuration that has been checked, and that `ServerSet.commit` can put into force without failing."""

    permissions: Permissions
    sources: dict[str, EffectiveServer]
    plans: dict[str, Launch | Dial]
    disabled_tools: frozenset[str]


class _Server:
    """The supervisor and the relay of one name. They outlast a change of plan and a stop, so clients stay connected."""

    def __init__(self, supervisor: Supervisor, source: EffectiveServer, plan: Launch | Dial) -> None:
        self.supervisor, self.relay, self.source, self.plan = supervisor, supervisor.relay, source, plan
        self.started = False
        self.listener: Listener | None = None
        self.exposing = asyncio.Lock()

    def close_listener(self) -> None:
        if self.listener:
            self.listener.close()
            self.listener = None


class ServerSet:
    """A session's MCP servers, and the gate that they go through. They run while a sandbox is attached.

    `wake` is called when a request arrives while there is none. The caller orders `commit`, `attach` and `detach`.
    """

    def __init__(self, settings: Settings, logs: Path, log: Log, wake: Callable[[], None], principal: str = "") -> None:
        self.gate = Gate(settings, log, principal=principal)
        self.sandbox: Sandbox | None = None
        self._limits, self._logs, self._log, self._wake = settings.limits, logs, log, wake
        self._servers: dict[str, _Server] = {}
        self._disabled: frozenset[str] = frozenset()
        self._changed = asyncio.Event()
        self._created = time.monotonic()

    @property
    def busy(self) -> bool:
        return any(server.relay.busy for server in self._servers.values())

    @property
    def last_used(self) -> float:
        """When a request last ended, by `time.monotonic`."""
        return max((it.relay.last_used for it in self._servers.values()), default=self._created)

    async def prepare(
        self, composition: Composition, start: Collection[str] | None = None, login_owners: tuple[str, ...] = ()
    ) -> Change:
        """Work out how to run the servers in `start`, or all of them. This changes nothing."""
        sources = {server.spec.name: server for server in composition.servers}
        for name in sorted(start or ()):
            if name not in sources:
                others = f"there are {', '.join(sources)}" if sources else "name a plugin with -p"
                skipped = "".join(f" {each.path} was skipped: {each.reason}" for each in composition.skipped[:3])
                raise ServerNotFound(f"The session has no server `{name}`; {others}.{skipped}", servers=list(sources))
        sources = {name: source for name, source in sources.items() if start is None or name in start}
        permissions = await self.gate.prepare(composition)
        plans = {name: plan(source, permissions, login_owners) for name, source in sources.items()}
        return Change(permissions, sources, plans, composition.disabled_tools)

    async def commit(self, change: Change) -> None:
        """Stop what has gone or changed, switch the gate, and start what is new or has failed, without waiting.

        An old process ends first, so that it never has the new network, nor shares PLUGIN_DATA with its successor.
        """

        async def replace() -> None:
            await asyncio.gather(*(self._stop_outdated(name, name not in change.plans) for name in outdated))
            self._switch(change)
            self._notify()

        if outdated := [name for name, server in self._servers.items() if server.plan != change.plans.get(name)]:
            await uninterrupted(replace())
        else:
            self._switch(change)

    async def apply(self, composition: Composition) -> None:
        await self.commit(await self.prepare(composition))

    def attach(self, sandbox: Sandbox) -> None:
        """Start the servers in this sandbox, without waiting for them."""
        if sandbox is not self.sandbox:
            self.sandbox = sandbox
            self._start()

    async def detach(self) -> None:
        """Stop every server. Requests that were waiting fail; later ones wait for the next `attach`."""
        if sandbox := self.sandbox:
            cause = f"its sandbox has ended: {sandbox.cause}." if sandbox.cause else "its session has stopped it."
            self.fail_waiting(cause)
            self.sandbox = None

            async def stop() -> None:
                await asyncio.gather(*(self._stop(server, cause) for server in self._servers.values()))
                for server in self._servers.values():
                    server.close_listener()
                self._notify()

            await uninterrupted(stop())

    def fail_waiting(self, cause: str) -> None:
        """Fail the requests that wait for a server to start."""
        for server in self._servers.values():
            if server.supervisor.state == "starting" and server.relay.busy:
                server.relay.refuse(cause)
                server.relay.refuse(None)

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
        """Wait until each server is ready or has failed, or the sandbox has gone."""
        while self.sandbox and any(server.supervisor.state == "starting" for server in self._servers.values()):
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
                reason = self.gate.redact(problem.message[:100_000])[:4000]
                raise ServerFailed(f"{server}/{tool}: {reason}", server=server, rpc_code=problem.code)
        raise ServerFailed(f"The MCP server {server!r} has been stopped.", server=server)

    async def expose(self, server: str, rename: Rename | None = None) -> list[str]:
        """The command by which an agent in the sandbox reaches a server. It sees the tools under `rename`'s names."""
        found = self._named(server)
        if not (sandbox := self.sandbox):
            raise SandboxError("The sandbox has ended.")
        found.relay.tools.rename_with(rename)
        async with found.exposing:
            if not found.listener:
                found.listener = await sandbox.listen(
                    stub.socket_path(server), partial(_serve, found.relay), only=AGENT
                )
        return stub.command(sandbox.python, server)

    async def aclose(self) -> None:
        """Stop the servers for good, and give each client the end of its messages."""
        await self.commit(Change(self.gate.permissions, {}, {}, frozenset()))

    def _named(self, name: str) -> _Server:
        if name not in self._servers:
            known = f"there are {', '.join(self._servers)}" if self._servers else "it runs none"
            raise ServerNotFound(f"The session has no server `{name}`; {known}.", servers=list(self._servers))
        return self._servers[name]

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _stop(self, server: _Server, cause: str) -> None:
        server.started = False
        await server.supervisor.stop(cause)

    async def _stop_outdated(self, name: str, for_good: bool) -> None:
        server = self._servers[name]
        cause = "its session has stopped it." if for_good else "its configuration has changed."
        await self._stop(server, cause)
        if for_good:
            del self._servers[name]
            server.supervisor.fail(cause)
            server.relay.close()
            server.close_listener()

    def _switch(self, change: Change) -> None:
        self.gate.commit(change.permissions)
        self._disabled = change.disabled_tools
        servers = {}
        for name, source in change.sources.items():
            server = servers[name] = self._servers.get(name) or _Server(self._new(name), source, change.plans[name])
            server.source, server.plan = source, change.plans[name]
            if server.relay.disable(disabled_for(name, self._disabled)):
                self._notify()
        self._servers = servers
        self._start()

    def _start(self) -> None:
        if sandbox := self.sandbox:
            for server in self._servers.values():
                if not server.started or server.supervisor.state == "failed":
                    server.started = True
                    opener = partial(self._open, sandbox, server.plan, server.supervisor.output)
                    server.supervisor.start(opener, lambda: sandbox.cause)
                    self._notify()

    def _new(self, name: str) -> Supervisor:
        log = self._log.bind(server=name)
        output = ServerLog(self._logs, name, self.gate.redact, log)
        relay = Relay(name, self._limits.message_bytes, Audit(log, output.clean), self._notify)
        relay.on_held = self._request_waits
        return Supervisor(relay, output, self._limits.server_start_seconds, log, self._notify)

    def _request_waits(self) -> None:
        if not self.sandbox:
            self._wake()

    async def _open(self, sandbox: Sandbox, how: Launch | Dial, output: ServerLog) -> Link:
        if isinstance(how, Dial):
            from plugbox.servers.remote import RemoteLink

            return RemoteLink(how, self.gate, self._limits.message_bytes)
        process = await sandbox.spawn(how.argv, env=how.env, cwd=how.cwd, within=how.within, identity=how.identity)
        return ProcessLink(sandbox, process, self._limits.message_bytes, output)


async def _serve(relay: Relay, channel: Channel) -> None:
    if relay.agent_clients < stub.MAX_CONNECTIONS:
        await pump(channel, relay.connect(agent=True), linger=stub.LINGER_SECONDS)
