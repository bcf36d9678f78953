"""The MCP servers of one session."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from msgspec import Raw

from plugbox.errors import InvalidInput, SandboxError, ServerFailed, ServerNotFound
from plugbox.gate.credentials.secrets import Secrets
from plugbox.gate.gate import Gate, Permissions
from plugbox.log import Log
from plugbox.plugins.configuration.composition import Composition, EffectiveServer, NetworkRequest
from plugbox.relay.audit import Audit
from plugbox.relay.client import Client
from plugbox.relay.intercept import AgentView, Interceptor, Rename
from plugbox.relay.link import Link
from plugbox.relay.local import LocalPrompt, LocalServer, LocalTool
from plugbox.relay.pump import pump
from plugbox.relay.relay import Relay
from plugbox.relay.tools import disabled_for
from plugbox.sandbox.backend import Install
from plugbox.sandbox.channel import Channel
from plugbox.sandbox.identity import AGENT
from plugbox.sandbox.listener import Listener
from plugbox.sandbox.sandbox import Sandbox
from plugbox.servers import stub
from plugbox.servers.installs.installs import Installs
from plugbox.servers.installs.server import PreparedServer
from plugbox.servers.logs import ServerLog
from plugbox.servers.plans import Dial, Launch, plan
from plugbox.servers.status import ServerStatus
from plugbox.servers.stdio import ProcessLink
from plugbox.servers.supervisor import Supervisor
from plugbox.settings import Settings
from plugbox.tasks import uninterrupted
from plugbox_bridge import jsonrpc

if TYPE_CHECKING:
    from plugbox.relay.hub import Hub

#: Gives the tools and prompts that the hub serves itself for a configuration.
OwnOffer = Callable[[Composition], tuple[list[LocalTool], list[LocalPrompt]]]


class Change(NamedTuple):
    """A configuration that has been checked, and that `ServerSet.commit` can put into force without failing."""

    permissions: Permissions
    sources: dict[str, EffectiveServer]
    plans: dict[str, Launch | Dial]
    composition: Composition


class _Served:
    """A relay with its supervisor, and the sockets in the sandbox by which agents reach it."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.relay = supervisor, supervisor.relay
        self._sockets: dict[str, tuple[Listener, AgentView]] = {}
        self._listening = asyncio.Lock()

    async def view_at(self, sandbox: Sandbox, path: str) -> AgentView:
        """Listen at this path if need be, and return its connections' view, now traced under the caller."""
        async with self._listening:
            if path not in self._sockets:
                view = AgentView()
                self._sockets[path] = await sandbox.listen(path, partial(_serve, self.relay, view), only=AGENT), view
            self._sockets[path][1].context = copy_context()
            return self._sockets[path][1]

    def close_sockets(self) -> None:
        while self._sockets:
            self._sockets.popitem()[1][0].close()


class _Server(_Served):
    """A configured server. It outlasts a change of plan and a stop, so its clients stay connected."""

    def __init__(self, supervisor: Supervisor, source: EffectiveServer, plan: Launch | Dial) -> None:
        super().__init__(supervisor)
        self.source, self.plan = source, plan
        self.network: NetworkRequest | None = None
        self.prepared: PreparedServer | None = None
        #: What the present run starts in place of `plan`, such as a prepared install's entry point.
        self.launch: Launch | None = None
        self.started = False

    async def prepare(self, sandbox: Sandbox) -> None:
        self.launch = await self.prepared.prepared(sandbox) if self.prepared else None


class ServerSet:
    """A session's MCP servers, and the gate that they go through. They run while a sandbox is attached.

    `wake` is called when a request arrives while there is none. The caller orders `commit`, `attach` and `detach`.
    """

    def __init__(
        self,
        settings: Settings,
        logs: Path | None,
        log: Log,
        wake: Callable[[], None],
        principal: str = "",
        installs: Installs | None = None,
    ) -> None:
        self.gate = Gate(settings, log, principal=principal)
        self.sandbox: Sandbox | None = None
        self._limits, self._logs, self._log, self._wake = settings.limits, logs, log, wake
        self._installs = installs
        self._servers: dict[str, _Server] = {}
        #: Servers of Plugbox's own, which only agents see. They end with the sandbox.
        self._local: dict[str, tuple[LocalServer, _Served]] = {}
        self._composition = Composition()
        self._hub: Hub | None = None
        self._own_offer: OwnOffer | None = None
        self._changed = asyncio.Event()
        self._created = time.monotonic()

    @property
    def busy(self) -> bool:
        return any(server.relay.busy for server in self._servers.values())

    @property
    def last_used(self) -> float:
        """When a request last ended, by `time.monotonic`."""
        return max((it.relay.last_used for it in self._servers.values()), default=self._created)

    def adopt(self, logs: Path, wake: Callable[[], None]) -> None:
        """Give the servers of a spare sandbox to the session whose log folder this is."""
        self._logs, self._wake = logs, wake
        for server in self._servers.values():
            server.supervisor.output.keep_in(logs)
            if server.prepared:
                server.prepared.folder = logs.parent

    async def installs_of(self, change: Change) -> list[Install]:
        """Return the installs that these servers would run from, as far as they are there already."""
        servers = (self._prepared(source, change.plans[name], change) for name, source in change.sources.items())
        return [install for server in servers if server and (install := await server.known())]

    async def prepare(
        self,
        composition: Composition,
        start: Collection[str] | None = None,
        login_owners: tuple[str, ...] = (),
        shares_project: bool = False,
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
        plans = {name: plan(source, permissions, login_owners, shares_project) for name, source in sources.items()}
        return Change(permissions, sources, plans, composition)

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
                await asyncio.gather(self._stop_local(), *(self._stop(it, cause) for it in self._servers.values()))
                for server in self._servers.values():
                    server.close_sockets()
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
        server.supervisor.check_login()
        source, state, tools = server.source, server.supervisor.state, server.relay.tools
        plugin = source.plugin.name if source.plugin else None
        names, warnings = (list(tools.names), list(tools.warnings)) if self.is_listed(name) else ([], [])
        activity: Literal["installing"] | None = (
            "installing" if server.prepared and server.prepared.installing else None
        )
        error = server.supervisor.error
        return ServerStatus(name, plugin, source.spec.transport, state, names, error, warnings, activity)

    def is_listed(self, name: str) -> bool:
        """Whether a server's tools are known: it is ready, or it is starting and they are remembered."""
        return self._named(name).relay.greeting is not None

    def tool(self, server: str, name: str) -> Raw | None:
        """A tool's entry in the server's last list."""
        return self._named(server).relay.tools.definition(name)

    def hidden(self) -> set[str]:
        """The entries of `disabledTools` that name a tool which a server has."""
        return {
            entry
            for server in self._servers.values()
            for entry in self._composition.disabled_tools
            if server.relay.tools.matching(_disabled(server.source, [entry], self._servers))
        }

    async def changed(self) -> None:
        """Wait for the next change of any status."""
        await self._changed.wait()

    async def settled(self) -> None:
        """Wait until each server is ready or has failed, or the sandbox has gone."""
        while self._starting():
            await self.changed()

    async def listed(self) -> None:
        """Wait until each server is ready, has failed or has remembered tools, or the sandbox has gone."""
        while not all(map(self.is_listed, self._starting())):
            await self.changed()

    def _starting(self) -> list[str]:
        for server in self._servers.values():
            server.supervisor.check_login()
        return [name for name, it in self._servers.items() if self.sandbox and it.supervisor.state == "starting"]

    def connect(self, server: str) -> Client:
        """A new client, which may send while the server is still starting. Close it when done."""
        return self._named(server).relay.connect()

    def connect_hub(self, own_offer: OwnOffer) -> Client:
        """Return a new client of all the servers at once, and of the tools and prompts that `own_offer` gives."""
        if not self._hub:
            from plugbox.relay.hub import Hub

            self._hub, self._own_offer = Hub(self._limits.message_bytes), own_offer
            self._offer_own()
        return self._hub.connect()

    async def call(self, server: str, tool: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The MCP result. A tool's own failure is a result, with `isError`; any other raises `ServerFailed`."""
        try:
            params = jsonrpc.raw({"name": tool, "arguments": arguments})
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInput(f"The arguments of {tool!r} cannot be written as JSON: {error}.") from None
        with closing(self.connect(server)) as client:
            client.send(jsonrpc.encode(jsonrpc.Message("2.0", 1, "tools/call", params)))
            while line := await client.receive():
                if (answer := jsonrpc.decode(line)).method is not None:
                    continue
                if (result := jsonrpc.read(answer.result, dict[str, Any])) is not None:
                    return result
                problem = (
                    jsonrpc.problem(answer) if answer.error else jsonrpc.Problem(message="its result is no JSON object")
                )
                reason = self.gate.redact(problem.message[:100_000])[:4000]
                raise ServerFailed(f"{server}/{tool}: {reason}", server=server, rpc_code=problem.code)
        raise ServerFailed(f"The MCP server {server!r} has been stopped.", server=server)

    async def expose(
        self,
        server: str,
        rename: Rename | None = None,
        *,
        label: str = "",
        only: frozenset[str] | None = None,
        interceptor: Interceptor | None = None,
    ) -> list[str]:
        """Return the command by which an agent in the sandbox reaches a server.

        Each `label` has a socket and an `AgentView` of its own, which a later call changes for open connections too.
        """
        found, sandbox, path = self._named(server), self._attached(), stub.socket_path("server", server, label)
        view = await found.view_at(sandbox, path)
        narrowed, view.rename, view.only, view.interceptor = view.only != only, rename, only, interceptor
        for client in found.relay.fanout.clients:
            if narrowed and client.view is view and client.revision:
                client.tell(jsonrpc.notification("notifications/tools/list_changed"), is_change=True)
        return stub.command(sandbox.python, path)

    async def expose_local(self, name: str, server: LocalServer) -> list[str]:
        """Return the command by which an agent reaches tools of Plugbox's own. A later call replaces them."""
        sandbox, path = self._attached(), stub.socket_path("local", name)
        if name in self._local:
            self._local[name][0].replace(server.tools.values(), server.prompts.values())
        else:
            self._local[name] = server, _Served(supervisor := self._new(name, None, None))
            supervisor.start(server.open, lambda: None)
        await self._local[name][1].view_at(sandbox, path)
        return stub.command(sandbox.python, path)

    def _attached(self) -> Sandbox:
        if not self.sandbox:
            raise SandboxError("The sandbox has ended.")
        return self.sandbox

    async def _stop_local(self) -> None:
        while self._local:
            _, served = self._local.popitem()[1]
            served.close_sockets()
            await served.supervisor.stop("its session has stopped it.")
            served.supervisor.fail("its session has stopped it.")
            served.relay.close()

    async def aclose(self) -> None:
        """Stop the servers for good, and give each client the end of its messages."""
        await uninterrupted(self._stop_local())
        await self.commit(Change(self.gate.permissions, {}, {}, Composition()))
        if self._hub:
            self._hub.close()

    def _named(self, name: str) -> _Server:
        if name not in self._servers:
            known = f"there are {', '.join(self._servers)}" if self._servers else "it runs none"
            raise ServerNotFound(f"The session has no server `{name}`; {known}.", servers=list(self._servers))
        return self._servers[name]

    def _offer_own(self) -> None:
        if self._hub and self._own_offer:
            self._hub.own.replace(*self._own_offer(self._composition))
            self._notify()

    def _notify(self) -> None:
        if self._hub:
            self._hub.update({name: server.relay for name, server in self._servers.items()})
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
            server.close_sockets()

    def _switch(self, change: Change) -> None:
        self.gate.commit(change.permissions)
        self._composition = change.composition
        servers = {}
        for name, source in change.sources.items():
            how, known = change.plans[name], self._servers.get(name)
            server = servers[name] = known or _Server(self._new(name, self._logs, self.gate.secrets), source, how)
            if not known or (server.plan, server.network) != (how, change.permissions.network):
                server.relay.tools.approves = self._installs.approver(name) if self._installs else None
                prepared = server.prepared = self._prepared(source, how, change)
                server.relay.recall(
                    prepared.remembered() if prepared else None, prepared.remember if prepared else None
                )
            folders = source.plugin.preferences.folders if source.plugin and isinstance(how, Launch) else ()
            server.relay.fanout.folders = [it.path for it in folders]
            server.source, server.plan, server.network = source, how, change.permissions.network
            if server.relay.disable(_disabled(source, self._composition.disabled_tools, change.sources)):
                self._notify()
        self._servers = servers
        self._offer_own()
        self._start()

    def _start(self) -> None:
        if sandbox := self.sandbox:
            for server in self._servers.values():
                if not server.started or server.supervisor.state == "failed":
                    server.started = True
                    opener = partial(self._open, sandbox, server)
                    server.supervisor.start(opener, lambda: sandbox.cause, partial(server.prepare, sandbox))
                    self._notify()

    def _prepared(self, source: EffectiveServer, how: Launch | Dial, change: Change) -> PreparedServer | None:
        if not (self._installs and source.plugin and isinstance(how, Launch)):
            return None
        folder = self._logs.parent if self._logs else None
        return PreparedServer(self._installs, source.spec.name, how, source.plugin, change.permissions.network, folder)

    def _new(self, name: str, logs: Path | None, secrets: Secrets | None) -> Supervisor:
        log = self._log.bind(server=name)
        output = ServerLog(logs, name, self.gate.redact, log)
        relay = Relay(name, self._limits.message_bytes, Audit(log, output.clean), self._notify, secrets)
        relay.on_held = self._request_waits
        return Supervisor(relay, output, self._limits.server_start_seconds, log, self._notify)

    def _request_waits(self) -> None:
        if not self.sandbox:
            self._wake()

    async def _open(self, sandbox: Sandbox, server: _Server) -> Link:
        how, output = server.launch or server.plan, server.supervisor.output
        if isinstance(how, Dial):
            from plugbox.servers.remote import RemoteLink

            return RemoteLink(how, self.gate, self._limits.message_bytes)
        process = await sandbox.spawn(how.argv, env=how.env, cwd=how.cwd, within=how.within, identity=how.identity)
        return ProcessLink(sandbox, process, self._limits.message_bytes, output)


def _disabled(server: EffectiveServer, entries: Collection[str], others: Collection[str]) -> frozenset[str]:
    """An entry may use the name that the server had before a clash."""
    return disabled_for(server.spec.name, entries, others) | disabled_for(server.declared_name, entries, others)


async def _serve(relay: Relay, view: AgentView, channel: Channel) -> None:
    if relay.agent_clients < stub.MAX_CONNECTIONS:
        await pump(channel, relay.connect(view), linger=stub.LINGER_SECONDS)
