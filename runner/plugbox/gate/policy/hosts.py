"""One spelling for each host, origin and `--allow-host` entry."""

import re
import socket
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import NamedTuple

from plugbox.errors import InvalidInput
from plugbox_bridge import urls
from plugbox_bridge.urls import authority as authority

Address = IPv4Address | IPv6Address
LOOPBACK: tuple[Address, ...] = (IPv4Address("127.0.0.1"), IPv6Address("::1"))

_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_HOST_AND_PORT = re.compile(r"(\[[^\]]*\](?:/[0-9]+)?|[^:]*):([0-9]{1,5})")


def canonical_host(text: str) -> str:
    """A lower-case ASCII name, or an address in its usual form. Raises `ValueError` for anything else."""
    if ":" in text and "%" not in text:
        return str(unmapped(IPv6Address(text[1:-1] if text[0] + text[-1] == "[]" else text)))
    host = (text if text.isascii() else text.encode("idna").decode()).lower().removesuffix(".")
    if len(host) > 253 or not _NAME.fullmatch(host):
        raise ValueError("not a host name")
    if not _NUMBER.fullmatch(host.rpartition(".")[2]):
        return host
    try:  # Resolvers read 2130706433, 0x7f.1 and 0177.0.0.1 as addresses too.
        return socket.inet_ntoa(socket.inet_aton(host))
    except OSError:
        raise ValueError("not an address") from None


def unmapped(address: Address) -> Address:
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def literal(host: str) -> Address | None:
    """The address that a canonical host is, if it is one."""
    return ip_address(host) if ":" in host or host.rpartition(".")[2].isdigit() else None


def is_localhost(host: str) -> bool:
    return host == "localhost" or host.endswith(".localhost")


def split_port(text: str) -> tuple[str, int | None]:
    if not (match := _HOST_AND_PORT.fullmatch(text)):
        return text, None
    if not 0 < int(match[2]) < 65536:
        raise ValueError("not a port")
    return match[1], int(match[2])


def origin_of(url: str) -> urls.Origin:
    """Return a URL's origin, with a canonical host. Raises `ValueError` unless every parser reads that host alike."""
    if not url.isprintable():
        raise ValueError("not an http or https URL")
    origin = urls.origin_of(url)
    return origin._replace(host=canonical_host(origin.host))


class AllowedHost(NamedTuple):
    """One allowed host: a name, `*.` and a name, or a range of addresses."""

    host: str | IPv4Network | IPv6Network
    port: int | None

    def has_port(self, port: int | None) -> bool:
        return port is None or self.port in (None, port)

    def has_name(self, name: str) -> bool:
        if not isinstance(self.host, str):
            return is_localhost(name) and any(map(self.has_address, LOOPBACK))
        return name.endswith(self.host[1:]) if self.host.startswith("*.") else name == self.host

    def has_address(self, address: Address) -> bool:
        if isinstance(self.host, str):
            return self.host == "localhost" and address in LOOPBACK
        return address in self.host

    def has_host(self, host: str) -> bool:
        address = literal(host)
        return self.has_name(host) if address is None else self.has_address(address)

    def covers(self, host: str, port: int | None) -> bool:
        return self.has_port(port) and self.has_host(host)


def parse_entry(text: str) -> AllowedHost:
    try:
        host, port = split_port(text.strip())
        if "/" in host:
            return AllowedHost(ip_network(host.replace("[", "").replace("]", "")), port)
        name = canonical_host(host.removeprefix("*."))
        address = literal(name)
        if not host.startswith("*."):
            return AllowedHost(name if address is None else ip_network(address), port)
        if address is None:
            return AllowedHost(f"*.{name}", port)
    except ValueError:
        pass
    raise InvalidInput(
        f"{text[:300]!r} is not a host to allow. Write HOST or HOST:PORT, with no scheme or path, "
        "such as api.example.com, *.example.com:443, localhost:8000, [::1]:8000 or 10.0.0.0/8."
    )
