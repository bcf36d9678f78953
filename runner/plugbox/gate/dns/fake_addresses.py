"""For programs that ignore proxy variables: addresses on the sandbox's loopback that stand for hosts outside.

Many programs look a name up first, and refuse an address that is not public. So a public host gets one that passes.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from ipaddress import IPv4Network

from plugbox.errors import Refused
from plugbox.gate.policy.addresses import FAKE_PUBLIC
from plugbox.gate.policy.hosts import LOOPBACK, AllowedHost, is_localhost, parse_entry
from plugbox.gate.policy.machine import listening_ports
from plugbox.gate.policy.router import Router
from plugbox.gate.policy.rules import Policy
from plugbox.sandbox.channel import Channel
from plugbox.sandbox.listener import Listener
from plugbox.sandbox.sandbox import Sandbox

_PUBLIC, _OTHER = IPv4Network(FAKE_PUBLIC), IPv4Network("127.64.0.0/11")
_MOST_NAMES = 256
_MOST_NAMED_PORTS = 32
_WEB_PORTS = (80, 443)
#: SSH, mail, databases and the like. While one is open, a server in the sandbox cannot bind that port on 0.0.0.0,
#: so they stay open only for a moment after a lookup.
_SERVICE_PORTS = (22, 465, 587, 993, 1433, 3306, 5432, 5671, 6379, 6380, 6443, 6543, 7687, 8080, 8443, 9200, 27017)
_OPEN_SECONDS = 5


class _FakeAddress:
    """One loopback address, and the listeners that carry its ports to one host."""

    def __init__(self, address: str, host: str) -> None:
        self.address, self.host = address, host
        self.listeners: dict[int, Listener] = {}
        self.lock = asyncio.Lock()
        self.timer: asyncio.TimerHandle | None = None

    def close(self, keep: Iterable[int] = ()) -> None:
        if self.timer:
            self.timer.cancel()
        for port in self.listeners.keys() - keep:
            self.listeners.pop(port).close()


def _loopback_places(entry: AllowedHost) -> list[tuple[str, str]]:
    """Each address of the sandbox's loopback that an entry opens, with the host that it stands for."""
    if isinstance(entry.host, str):
        is_local = is_localhost(entry.host) and "*" not in entry.host
        return [(str(address), entry.host) for address in LOOPBACK if is_local]
    addresses = [entry.host[0]] if entry.host.num_addresses == 1 else filter(entry.has_address, LOOPBACK)
    return [(str(address), str(address)) for address in addresses if address.is_loopback]


class FakeAddresses:
    """Gives out the fake addresses of one sandbox, and hands each connection to `serve`, with its host and port.

    `texts` yields the servers' arguments and variables, in which a host may stand with a port.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        serve: Callable[[str, int, Channel], Awaitable[None]],
        texts: Callable[[], Iterable[str]],
    ) -> None:
        self._sandbox, self._serve, self._texts = sandbox, serve, texts
        self._names: dict[str, _FakeAddress] = {}
        self._mirrors: dict[tuple[str, str], _FakeAddress] = {}
        self._mirrored: set[str] = set()
        self._issued = 0
        self._routing = asyncio.Lock()
        self._has_public_route: bool | None = None

    async def mirror_loopback(self, hosts: Iterable[str]) -> None:
        """Show each port of the host's loopback that `hosts` open at the same address."""
        ports: dict[tuple[str, str], set[int]] = {}
        new = [host for host in hosts if host not in self._mirrored]  # Of two for one port, the first gets it.
        self._mirrored.update(new)
        for entry in map(parse_entry, new):
            for place in _loopback_places(entry):
                found = {entry.port} if entry.port else await asyncio.to_thread(listening_ports)
                ports.setdefault(place, set()).update(found)
        mirrors = [self._mirrors.setdefault(place, _FakeAddress(*place)) for place in ports]
        await asyncio.gather(*map(self._open, mirrors, ports.values()))

    async def address_for(self, router: Router, name: str) -> str:
        """Raises `EgressRefused` or `Unreachable`. Each connection is judged again, with its port."""
        permit = await router.plan(name, None, "dns")
        needs_public = name not in self._names and permit.is_public and await self._route_public()
        fake = self._names.pop(name, None) or self._issue(name, _PUBLIC if needs_public else _OTHER)
        self._names[name] = fake
        if len(self._names) > _MOST_NAMES:
            self._names.pop(next(iter(self._names))).close()
        lasting = {*_WEB_PORTS, *self._named_ports(router.policy, name)[:_MOST_NAMED_PORTS]}
        if fake.timer:
            fake.timer.cancel()
        await self._open(fake, lasting.union(_SERVICE_PORTS))
        if fake.timer:
            fake.timer.cancel()
        if self._names.get(name) is fake:
            fake.timer = asyncio.get_running_loop().call_later(_OPEN_SECONDS, fake.close, lasting)
        else:
            fake.close()
        return fake.address

    def host_at(self, address: str) -> str | None:
        return next((fake.host for fake in self._names.values() if fake.address == address), None)

    def close(self) -> None:
        for fake in (*self._names.values(), *self._mirrors.values()):
            fake.close()
        self._names.clear()

    def _named_ports(self, policy: Policy, name: str) -> list[int]:
        mention = re.compile(rf"{re.escape(name)}:([0-9]{{1,5}})", re.IGNORECASE)
        listed = [entry.port for entry in (*policy.entries, *policy.requested) if entry.port and entry.has_name(name)]
        mentioned = [int(port) for text in self._texts() for port in mention.findall(text)]
        return [port for port in dict.fromkeys([*listed, *mentioned]) if 0 < port < 65536]

    async def _route_public(self) -> bool:
        """That takes a process, so it waits for the first public name."""
        async with self._routing:
            if self._has_public_route is None:
                self._has_public_route = await self._sandbox.instance.route_to_loopback(FAKE_PUBLIC)
            return self._has_public_route

    def _issue(self, name: str, network: IPv4Network) -> _FakeAddress:
        self._issued = self._issued % (network.num_addresses - 2) + 1
        return _FakeAddress(str(network[self._issued]), name)

    async def _open(self, fake: _FakeAddress, ports: set[int]) -> None:
        async def listen(port: int) -> None:
            with suppress(Refused):  # A server in the sandbox has the port, or there is no IPv6.
                handler = partial(self._serve, fake.host, port)
                fake.listeners[port] = await self._sandbox.listen((fake.address, port), handler)

        async with fake.lock:
            await asyncio.gather(*map(listen, ports - fake.listeners.keys()))
