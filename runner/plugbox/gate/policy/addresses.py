"""What kind of place an address is. The ranges follow IANA's special-purpose address registries."""

from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_network
from typing import Literal

from plugbox.gate.policy.hosts import Address

Kind = Literal["public", "private", "loopback", "link-local", "reserved"]

#: The fake addresses of public hosts. Programs refuse every special-purpose range, so this is part of a block that
#: counts as public and holds no public site. The gate never dials it, so that a stale one leads to no stranger.
FAKE_PUBLIC = "28.64.0.0/11"

# The first match counts. Python's own `is_global` is not used, since its answers differ between releases.
_RANGES: dict[Kind, str] = {
    "loopback": "127.0.0.0/8 0.0.0.0/32 ::1/128 ::/128",
    # With the metadata services that clouds keep elsewhere: Alibaba, Azure, Oracle, AWS and Google.
    "link-local": "169.254.0.0/16 fe80::/10 100.100.100.200/32 168.63.129.16/32 192.0.0.192/32 "
    "fd00:ec2::/32 fd20:ce::254/128",
    "private": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 198.18.0.0/15 fc00::/7 fec0::/10",
    "reserved": "0.0.0.0/8 192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 "
    f"2001::/23 2001:db8::/32 3fff::/20 {FAKE_PUBLIC}",
    "public": "0.0.0.0/0 2000::/3",
}
_NETWORKS = [(ip_network(text), kind) for kind, texts in _RANGES.items() for text in texts.split()]
_NAT64 = IPv6Network("64:ff9b::/96")


def carried(address: Address) -> Address:
    """The IPv4 address at which a mapped, NAT64 or 6to4 address ends up; any other address itself."""
    if not isinstance(address, IPv6Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def classify(address: Address) -> Kind:
    address = carried(address)
    return next((kind for network, kind in _NETWORKS if address in network), "reserved")
