"""A sandbox's way out. This is on the start-up path, so all that judges or speaks a protocol loads at first use."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from plugbox.errors import PlugboxError
from plugbox.gate import environment
from plugbox.gate.credentials.secrets import Secrets, is_credential_header
from plugbox.gate.credentials.trust import Trust, bundle_file, operator_trust, trusting
from plugbox.gate.policy.refusals import Refusals
from plugbox.log import Log
from plugbox.plugins.configuration.composition import Composition, EffectiveServer, NetworkRequest
from plugbox.plugins.model import Finding, RemoteServer, StdioServer
from plugbox.sandbox import layout
from plugbox.sandbox.channel import Channel
from plugbox.sandbox.identity import Identity, PluginIdentity
from plugbox.sandbox.listener import Datagram, Listener
from plugbox.sandbox.sandbox import Sandbox
from plugbox.settings import Settings
from plugbox.tasks import uninterrupted

if TYPE_CHECKING:
    from plugbox.gate.credentials.held_keys import HeldKey
    from plugbox.gate.dns.fake_addresses import FakeAddresses
    from plugbox.gate.model.endpoints import Api
    from plugbox.gate.model.route import CredentialRoute, Watcher
    from plugbox.gate.policy.resolver import Lookup
    from plugbox.gate.policy.route import Route
    from plugbox.gate.policy.router import Router
    from plugbox.gate.policy.rules import Policy
    from plugbox.gate.proxy.proxy import Proxy


class Permissions(Struct, frozen=True):
    """What one configuration may reach, and which secrets its servers get."""

    network: NetworkRequest | None = None
    servers: Sequence[EffectiveServer] = ()
    #: For each plugin, the hosts that the user has opened to it alone.
    hosts: dict[str, tuple[str, ...]] = {}
    #: The granted variables, by server. A remote server's are for its headers alone.
    env: dict[str, dict[str, str]] = {}
    #: The granted headers, by remote server.
    headers: dict[str, dict[str, str]] = {}
    keys: Sequence[HeldKey] = ()
    warnings: Sequence[Finding] = ()


class Gate:
    """Holds one session's network policy and secrets, and serves its sandbox as proxy and name server.

    Each plugin has a router of its own. The agent and the operator share the one under None, as does a program that
    cannot be identified. `lookup` replaces the system's resolver. `principal` is the session's tenant, if it has one.
    """

    def __init__(self, settings: Settings, log: Log, *, lookup: Lookup | None = None, principal: str = "") -> None:
        self.settings, self._log, self._lookup = settings, log, lookup
        self.principal, self._grants = principal, settings.grants.given_to(principal)
        self.secrets, self._refusals = Secrets(), Refusals()
        self.permissions = Permissions()
        self._trust = operator_trust(settings, os.environ)
        self._indexes, index_hosts = environment.package_indexes(settings.network)
        self._network = replace(settings.network, allow_hosts=(*settings.network.allow_hosts, *index_hosts))
        self._routers: dict[str | None, Router] = {}
        self._proxies: dict[str | None, Proxy] = {}
        self._sandbox: Sandbox | None = None
        self._listeners: list[Listener] = []
        self._fake_addresses: FakeAddresses | None = None
        self._has_own_authority = False

    async def attach(self, sandbox: Sandbox) -> None:
        """Open the sandbox's way out, and point its programs there."""
        self._sandbox, self._has_own_authority = sandbox, False
        sandbox.environment |= environment.PROXY_VARIABLES | self._indexes
        *self._listeners, _, _ = await asyncio.gather(
            sandbox.listen(environment.PROXY_ADDRESS, partial(self._serve_proxy, sandbox)),
            sandbox.listen_datagrams((layout.RESOLVER, 53), partial(self._answer_query, sandbox)),
            _install_trust(sandbox, self._trust, "ca"),
            self._mirror_loopback(sandbox, self._network.allow_hosts),
        )
        await self._equip(sandbox, self.permissions)

    def detach(self) -> None:
        """Close the sandbox's way out. The policy and the secrets stay, for the next sandbox."""
        for listener in self._listeners:
            listener.close()
        if self._fake_addresses:
            self._fake_addresses.close()
        self._sandbox, self._listeners, self._fake_addresses = None, [], None
        for router in self._routers.values():
            router.close_connections()

    async def prepare(self, composition: Composition) -> Permissions:
        """Check a configuration's network policy, and match the grants to its servers. Nothing is permitted yet."""
        hosts = {plugin.name: plugin.preferences.allow_hosts for plugin in composition.plugins}
        if composition.network or any(hosts.values()):
            from plugbox.gate.policy.rules import Policy

            Policy(replace(self._network, allow_hosts=sum(hosts.values(), ())), composition.network)
        for server in composition.servers:
            if isinstance(spec := server.spec, RemoteServer):
                for value in (spec.auth, *(spec.headers[name] for name in filter(is_credential_header, spec.headers))):
                    if value and "${" not in value:  # A placeholder is no secret, and warnings quote it.
                        self.add_secret(value)
        permissions = Permissions(composition.network, composition.servers, hosts)
        if self._grants.env or self._grants.headers or any(it.preferences.secrets for it in composition.plugins):
            from plugbox.gate.credentials.grants import match_grants

            granted = await asyncio.to_thread(match_grants, self._grants, self.settings, os.environ, composition)
            for value in granted.secrets:
                self.add_secret(value)
            permissions = replace(
                permissions, env=granted.env, headers=granted.headers, keys=granted.keys, warnings=granted.warnings
            )
        if self._sandbox:
            await self._equip(self._sandbox, permissions)
        return permissions

    def commit(self, permissions: Permissions) -> None:
        """Put what `prepare` gave into force, and end the connections that it forbids."""
        before, self.permissions = self.permissions, permissions
        if (before.network, before.hosts) != (permissions.network, permissions.hosts):
            for plugin, router in self._routers.items():
                if {*before.hosts.get(plugin or "", ())} - {*permissions.hosts.get(plugin or "", ())}:
                    router.close_connections()
                router.enforce(self._policy(plugin))

    async def configure(self, composition: Composition) -> None:
        self.commit(await self.prepare(composition))

    def findings(self) -> list[Finding]:
        return [*self.permissions.warnings, *self._refusals.all()]

    def add_secret(self, value: str) -> None:
        self.secrets.add(value)

    def redact(self, text: str) -> str:
        return self.secrets.redact(text)

    async def route(self, host: str, port: int, *, tls: bool | None = None, plugin: str | None = None) -> Route:
        """How the worker may dial a plugin's URL. Raises `EgressRefused` or `Unreachable`.

        `tls` picks between `HTTPS_PROXY` and `HTTP_PROXY`; unset, the port does.
        """
        from urllib.parse import unquote, urlsplit

        route = await self._router(plugin).route(host, port, port != 80 if tls is None else tls)
        if password := urlsplit(route.proxy or "").password:
            self.add_secret(password)
            self.add_secret(unquote(password))
        return route

    @property
    def ca_bundle(self) -> str | None:
        """A file of the system's authorities and the operator's; None if the operator has added none."""
        return bundle_file(self._trust, self.settings.home) if self._trust else None

    @asynccontextmanager
    async def credential_route(
        self,
        sandbox: Sandbox,
        base_url: str,
        key: str,
        *,
        api: Api,
        trusted: bool,
        watcher: Watcher | None = None,
        reuse: CredentialRoute | None = None,
    ) -> AsyncIterator[CredentialRoute]:
        """Lend the sandbox a model's API for the length of the block.

        `trusted` is for the operator's own URL, which needs no policy entry. `reuse` is a closed route whose
        placeholder, and port if it is free, to take over, for a client that is still running.
        """
        from plugbox.gate.model.route import CredentialRoute

        self.add_secret(key := key.strip())
        route = CredentialRoute(self._router(None), self._trust, self.redact, base_url, key, api, trusted, watcher)
        try:
            await route.open(sandbox, reuse)
            yield route
        finally:
            await uninterrupted(route.aclose())

    def _policy(self, plugin: str | None) -> Policy:
        from plugbox.gate.policy.rules import Policy

        hosts = (*self._network.allow_hosts, *self.permissions.hosts.get(plugin or "", ()))
        return Policy(replace(self._network, allow_hosts=hosts), self.permissions.network)

    def _router(self, plugin: str | None) -> Router:
        from plugbox.gate.policy.router import Router

        if plugin not in self._routers:
            log = self._log.bind(plugin=plugin) if plugin else self._log
            policy = self._policy(plugin)
            self._routers[plugin] = Router(self._network, policy, self._refusals, log, self.redact, self._lookup)
        return self._routers[plugin]

    async def _proxy(self, sandbox: Sandbox, channel: Channel) -> Proxy:
        """Return the proxy for the program that has opened this connection."""
        from plugbox.gate.proxy.proxy import Proxy

        plugin = _plugin_of(await sandbox.peer(channel)) if self.permissions.hosts else None

        def keys() -> Sequence[HeldKey]:
            """A program that cannot be identified may be a key's own server; its placeholder then tells."""
            return [key for key in self.permissions.keys if plugin in (None, key.plugin)]

        if plugin not in self._proxies:
            self._proxies[plugin] = Proxy(self._router(plugin), self._trust, keys, self.settings.home, self._real_host)
        return self._proxies[plugin]

    def _real_host(self, host: str) -> str:
        """A program that has checked an address often asks for that very address, and not for the name."""
        return (self._fake_addresses and self._fake_addresses.host_at(host)) or host

    def _fake_addresses_of(self, sandbox: Sandbox) -> FakeAddresses:
        from plugbox.gate.dns.fake_addresses import FakeAddresses

        if not self._fake_addresses:
            self._fake_addresses = FakeAddresses(sandbox, partial(self._serve_direct, sandbox), self._server_texts)
        return self._fake_addresses

    def _server_texts(self) -> Iterator[str]:
        for server in self.permissions.servers:
            if isinstance(server.spec, StdioServer):
                granted = self.permissions.env.get(server.spec.name, {})
                yield from (*server.spec.args, *server.spec.env.values(), *granted.values())

    async def _equip(self, sandbox: Sandbox, permissions: Permissions) -> None:
        """Give the sandbox what these permissions need. That alone permits nothing, since each connection is judged."""
        await self._mirror_loopback(sandbox, sum(permissions.hosts.values(), ()))
        if (permissions.keys or any(grant.hosts for grant in self._grants.env)) and not self._has_own_authority:
            from plugbox.gate.credentials.authority import own_authority

            authority = await asyncio.to_thread(own_authority, self.settings.home)
            await _install_trust(sandbox, trusting(self._trust, authority.certificate), "gate")
            self._has_own_authority = True

    async def _mirror_loopback(self, sandbox: Sandbox, hosts: Sequence[str]) -> None:
        if hosts:
            await self._fake_addresses_of(sandbox).mirror_loopback(hosts)

    async def _serve_proxy(self, sandbox: Sandbox, channel: Channel) -> None:
        await (await self._proxy(sandbox, channel)).serve(channel)

    async def _serve_direct(self, sandbox: Sandbox, host: str, port: int, channel: Channel) -> None:
        with suppress(PlugboxError):  # The program sees its connection close; the log and the report say why.
            await (await self._proxy(sandbox, channel)).connect(channel, host, port, "direct")

    async def _answer_query(self, sandbox: Sandbox, datagram: Datagram) -> bytes | None:
        from plugbox.gate.dns.nameserver import answer

        router = self._router(_plugin_of(await sandbox.peer(datagram)) if self.permissions.hosts else None)
        return await answer(datagram, partial(self._fake_addresses_of(sandbox).address_for, router))


def _plugin_of(identity: Identity | None) -> str | None:
    return identity.name if isinstance(identity, PluginIdentity) else None


async def _install_trust(sandbox: Sandbox, trust: Trust | None, name: str) -> None:
    if trust:
        bundle, extra = f"{layout.RUN}/{name}-bundle.pem", f"{layout.RUN}/{name}-extra.pem"
        await sandbox.put({bundle: trust.bundle, extra: trust.extra})
        sandbox.environment |= environment.trust_variables(bundle, extra)
