"""Applies one session's policy: it judges, resolves, reports refusals, and ends what a new policy forbids."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from ipaddress import ip_address
from typing import NoReturn

from plugbox.errors import EgressRefused, PlugboxError, Unreachable
from plugbox.gate.policy.hosts import canonical_host, is_localhost, literal
from plugbox.gate.policy.machine import locate
from plugbox.gate.policy.refusals import Refusals
from plugbox.gate.policy.resolver import Lookup, Resolver
from plugbox.gate.policy.route import Route
from plugbox.gate.policy.rules import Policy, Refusal
from plugbox.gate.policy.upstream import UpstreamProxy, choose_upstream
from plugbox.gate.wire import Wire
from plugbox.log import Log
from plugbox.plugins.model import Finding
from plugbox.settings import Network
from plugbox_bridge.urls import authority

_RESOLVE_SECONDS = 20


class Permit:
    """One permitted connection: where it may go, and what its audit line will say."""

    def __init__(self, host: str, port: int, addresses: tuple[str, ...], upstream: UpstreamProxy | None) -> None:
        self.host, self.port, self.addresses, self.upstream = host, port, addresses, upstream
        self.dialled: str | None = None
        self.link: Wire | None = None

    @property
    def is_public(self) -> bool:
        """Also true for a name that only the upstream proxy resolves."""
        return all(locate(ip_address(address)) == "public" for address in self.addresses)


class Router:
    """Judges each connection of one plugin or of the agent, and keeps track of those that are open."""

    def __init__(
        self,
        network: Network,
        policy: Policy,
        refusals: Refusals,
        log: Log,
        redact: Callable[[str], str],
        lookup: Lookup | None,
    ) -> None:
        self._network, self._refusals, self._log, self._redact = network, refusals, log, redact
        self.policy = policy
        self._resolver = Resolver(lookup)
        self._open: set[Permit] = set()

    def enforce(self, policy: Policy) -> None:
        """Switch to another policy, and end the connections that it forbids."""
        self.policy = policy
        for permit in list(self._open):
            if permit.link and policy.judge_host(permit.host, permit.port):
                permit.link.close()

    def close_connections(self) -> None:
        for permit in list(self._open):
            if permit.link:
                permit.link.close()

    def check(self, host: str, port: int | None, via: str) -> None:
        """Raise `EgressRefused` if the policy rules this canonical host out, whatever it resolves to."""
        if refusal := self.policy.judge_host(host, port):
            self._refuse(host, port, via, refusal)

    async def plan(self, host: str, port: int | None, via: str, *, tls: bool = True, trusted: bool = False) -> Permit:
        """Judge a destination. `trusted` is for the operator's own URL, which no policy binds."""
        try:
            host = canonical_host(host)
        except ValueError:
            raise EgressRefused(f"Plugbox refused {host[:100]!r}, which is no host name or address.") from None
        if not trusted:
            self.check(host, port, via)
        upstream = choose_upstream(self._network, os.environ, host, tls)
        named = literal(host) is None and not is_localhost(host)
        if upstream and named and (trusted or self._network.proxy_resolves):
            return Permit(host, port or 0, (), upstream)
        addresses = await self._resolve(host, upstream)
        if not trusted:
            addresses = self._permitted(host, port, via, addresses)
        return Permit(host, port or 0, tuple(addresses), upstream)

    async def route(self, host: str, port: int, tls: bool) -> Route:
        permit = await self.plan(host, port, "worker", tls=tls)
        self._log.info("connection", via="worker", host=self._redact(permit.host), port=port, outcome="allowed")
        return Route(permit.addresses, permit.upstream.url if permit.upstream else None)

    @asynccontextmanager
    async def passage(
        self, host: str, port: int, via: str, *, tls: bool = True, trusted: bool = False
    ) -> AsyncIterator[Permit]:
        """The life of one connection. It leaves one audit line, whatever comes of it."""
        started, outcome, permit = time.monotonic(), "allowed", None
        try:
            permit = await self.plan(host, port, via, tls=tls, trusted=trusted)
            if not trusted:
                self._open.add(permit)
            yield permit
        except PlugboxError as error:
            outcome = "refused" if isinstance(error, EgressRefused) else "unreachable"
            raise
        finally:
            if permit:
                self._open.discard(permit)
            if outcome != "refused":  # A refusal has left its line already.
                fields = {"via": via, "host": self._redact(host), "port": port, "outcome": outcome}
                if permit and (link := permit.link):
                    fields |= {"address": permit.dialled, "sent": link.sent, "received": link.received}
                self._log.info("connection", **fields, seconds=round(time.monotonic() - started, 3))

    async def _resolve(self, host: str, upstream: UpstreamProxy | None) -> list[str]:
        try:
            async with asyncio.timeout(_RESOLVE_SECONDS):
                addresses = await self._resolver.resolve(host)
        except TimeoutError:
            addresses = []
        if not addresses:
            hint = " If only the upstream proxy knows outside names, set `proxy_resolves` in [network]."
            raise Unreachable(f"The name {host} does not resolve on the worker.{hint if upstream else ''}")
        return [str(address) for address in addresses]

    def _permitted(self, host: str, port: int | None, via: str, addresses: list[str]) -> list[str]:
        self.check(host, port, via)  # The policy may have changed during the lookup.
        parsed = [ip_address(text) for text in addresses]
        refusals = [self.policy.judge_address(host, port, address, locate(address)) for address in parsed]
        if all(refusals) and refusals[0]:
            self._refuse(host, port, via, refusals[0])
        return [address for address, refusal in zip(addresses, refusals, strict=True) if not refusal]

    def _refuse(self, host: str, port: int | None, via: str, refusal: Refusal) -> NoReturn:
        host, fix = self._redact(host), self._redact(refusal.fix)  # A name can carry a stolen secret.
        reason = f"Plugbox refused {authority(host, port)}, because {refusal.cause}."
        is_news = self._refusals.add(Finding("network", reason, rule="egress-refused", fix=fix))
        emit = self._log.warning if is_news else self._log.info
        emit("connection", via=via, host=host, port=port, outcome="refused", cause=refusal.cause, fix=fix)
        raise EgressRefused(f"{reason} {fix}", host=host, port=port)
