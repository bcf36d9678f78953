"""A sandbox's way out. This is on the start-up path, so all that judges or speaks a protocol loads at first use."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from plugbox.errors import PlugboxError
from plugbox.gate import environment
from plugbox.gate.credentials.secrets import Secrets, is_credential_header
from plugbox.gate.credentials.trust import bundle_file, operator_trust, trusting
from plugbox.gate.policy.refusals import Refusals
from plugbox.log import Log
from plugbox.plugins.configuration.composition import Composition, EffectiveServer, NetworkRequest
from plugbox.plugins.model import Finding, RemoteServer, StdioServer
from plugbox.sandbox import layout
from plugbox.sandbox.channel import Channel
from plugbox.sandbox.listener import Listener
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
    from plugbox.gate.proxy.proxy import Proxy


class Permissions(Struct, frozen=True):
    """What one configuration may reach, and which secrets its servers get."""

    network: NetworkRequest | None = None
    servers: Sequence[EffectiveServer] = ()
    #: The granted variables, by server. A remote server's are for its headers alone.
    env: dict[str, dict[str, str]] = {}
    #: The granted headers, by remote server.
    headers: dict[str, dict[str, str]] = {}
    keys: Sequence[HeldKey] = ()
    warnings: Sequence[Finding] = ()


class Gate:
    """Holds one session's network policy and secrets, and serves its sandbox as proxy and name server.

    `lookup` replaces the system's resolver. `principal` is the session's tenant, or empty for the operator.
    """

    def __init__(self, settings: Settings, log: Log, *, lookup: Lookup | None = None, principal: str = "") -> None:
        self.settings, self._log, self._lookup = settings, log, lookup
        self.principal, self._grants = principal, settings.grants.given_to(principal)
        self.secrets, self._refusals = Secrets(), Refusals()
        self.permissions = Permissions()
        self._listeners: list[Listener] = []
        self._fake_addresses: FakeAddresses | None = None
        self._trust = operator_trust(settings, os.environ)
        self._indexes, index_hosts = environment.package_indexes(settings.network)
        self._network = replace(settings.network, allow_hosts=(*settings.network.allow_hosts, *index_hosts))

    async def attach(self, sandbox: Sandbox) -> None:
        """Open the sandbox's way out, and point its programs there."""
        sandbox.environment |= environment.PROXY_VARIABLES | self._indexes
        *self._listeners, _, _ = await asyncio.gather(
            sandbox.listen(environment.PROXY_ADDRESS, self._serve_proxy),
            sandbox.listen_datagrams((layout.RESOLVER, 53), partial(self._answer_query, sandbox)),
            self._install_trust(sandbox),
            self._mirror_loopback(sandbox),
        )

    def detach(self) -> None:
        """Close the sandbox's way out. The policy and the secrets stay, for the next sandbox."""
        for listener in self._listeners:
            listener.close()
        if self._fake_addresses:
            self._fake_addresses.close()
        self._listeners, self._fake_addresses = [], None
        if "_router" in vars(self):
            self._router.close_connections()

    async def prepare(self, composition: Composition) -> Permissions:
        """Check a configuration's network policy, and match the grants to its servers. Nothing takes effect yet."""
        if composition.network:
            from plugbox.gate.policy.rules import Policy

            Policy(self._network, composition.network)
        for server in composition.servers:
            if isinstance(spec := server.spec, RemoteServer):
                for value in (spec.auth, *(spec.headers[name] for name in filter(is_credential_header, spec.headers))):
                    if value and "${" not in value:  # A placeholder is no secret, and warnings quote it.
                        self.add_secret(value)
        if not (self._grants.env or self._grants.headers):
            return Permissions(composition.network, composition.servers)
        from plugbox.gate.credentials.grants import match_grants

        granted = await asyncio.to_thread(match_grants, self._grants, self.settings, os.environ, composition.servers)
        for value in granted.secrets:
            self.add_secret(value)
        return Permissions(
            composition.network, composition.servers, granted.env, granted.headers, granted.keys, granted.warnings
        )

    def commit(self, permissions: Permissions) -> None:
        """Put what `prepare` gave into force, and end the connections that it forbids."""
        if permissions.network != self.permissions.network:
            self._router.narrow(permissions.network)
        self.permissions = permissions

    async def configure(self, composition: Composition) -> None:
        self.commit(await self.prepare(composition))

    def findings(self) -> list[Finding]:
        return [*self.permissions.warnings, *self._refusals.all()]

    def add_secret(self, value: str) -> None:
        self.secrets.add(value)

    def redact(self, text: str) -> str:
        return self.secrets.redact(text)

    async def route(self, host: str, port: int, *, tls: bool | None = None) -> Route:
        """How the worker may dial a plugin's URL. Raises `EgressRefused` or `Unreachable`.

        `tls` picks between `HTTPS_PROXY` and `HTTP_PROXY`; unset, the port does.
        """
        from urllib.parse import unquote, urlsplit

        route = await self._router.route(host, port, port != 80 if tls is None else tls)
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
        list_models: bool = True,
        reuse: CredentialRoute | None = None,
    ) -> AsyncIterator[CredentialRoute]:
        """Lend the sandbox a model's API for the length of the block.

        `trusted` is for the operator's own URL, which needs no policy entry. Without `list_models`, a request for
        the model list gets 404 at once. `reuse` is a closed route whose placeholder, and port if it is free, to take
        over, for a client that is still running.
        """
        from plugbox.gate.model.route import CredentialRoute

        self.add_secret(key := key.strip())
        route = CredentialRoute(
            self._router, self._trust, self.redact, base_url, key, api, trusted, watcher, list_models
        )
        try:
            await route.open(sandbox, reuse)
            yield route
        finally:
            await uninterrupted(route.aclose())

    @cached_property
    def _router(self) -> Router:
        from plugbox.gate.policy.router import Router

        return Router(self._network, self._refusals, self._log, self.redact, self._lookup)

    @cached_property
    def _proxy(self) -> Proxy:
        from plugbox.gate.proxy.proxy import Proxy

        return Proxy(self._router, self._trust, lambda: self.permissions.keys, self.settings.home)

    def _fake_addresses_of(self, sandbox: Sandbox) -> FakeAddresses:
        from plugbox.gate.dns.fake_addresses import FakeAddresses

        self._fake_addresses = self._fake_addresses or FakeAddresses(
            sandbox, self._router, self._serve_direct, self._server_texts
        )
        return self._fake_addresses

    def _server_texts(self) -> Iterator[str]:
        for server in self.permissions.servers:
            if isinstance(server.spec, StdioServer):
                granted = self.permissions.env.get(server.spec.name, {})
                yield from (*server.spec.args, *server.spec.env.values(), *granted.values())

    async def _install_trust(self, sandbox: Sandbox) -> None:
        trust = self._trust
        if any(grant.hosts for grant in self._grants.env):
            from plugbox.gate.credentials.authority import own_authority

            trust = trusting(trust, (await asyncio.to_thread(own_authority, self.settings.home)).certificate)
        if trust:
            await sandbox.put({environment.BUNDLE: trust.bundle, environment.EXTRA_AUTHORITIES: trust.extra})
            sandbox.environment |= environment.TRUST_VARIABLES

    async def _mirror_loopback(self, sandbox: Sandbox) -> None:
        if self._network.allow_hosts:
            await self._fake_addresses_of(sandbox).mirror_loopback()

    async def _serve_proxy(self, channel: Channel) -> None:
        await self._proxy.serve(channel)

    async def _serve_direct(self, host: str, port: int, channel: Channel) -> None:
        with suppress(PlugboxError):  # The program sees its connection close; the log and the report say why.
            await self._proxy.connect(channel, host, port, "direct")

    async def _answer_query(self, sandbox: Sandbox, datagram: bytes) -> bytes | None:
        from plugbox.gate.dns.nameserver import answer

        return await answer(datagram, self._fake_addresses_of(sandbox).address_for)
