"""What this machine's own network stack knows. Nothing here sends a packet."""

import socket
from contextlib import suppress
from ipaddress import ip_address

from plugbox.gate.policy.addresses import Kind, carried, classify
from plugbox.gate.policy.hosts import Address

_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
#: Addresses for documentation, which no machine has.
_NOWHERE = {4: ip_address("192.0.2.255"), 6: ip_address("2001:db8::ffff")}
_LISTENING = "0A"


def locate(address: Address) -> Kind:
    """Like `classify`, but an address of this machine is as good as loopback, and its IPv6 subnet is private."""
    kind, address = classify(address), carried(address)
    if kind not in ("public", "private"):
        return kind
    source = _source_for(address)
    # A machine with `ip_nonlocal_bind` binds anything, and then only the route tells.
    if source == address or (_binds(address) and not _binds(_NOWHERE[address.version])):
        return "loopback"
    if source and address.version == 6 and source.packed[:8] == address.packed[:8]:
        return "private"
    return kind


def _binds(address: Address) -> bool:
    with suppress(OSError), socket.socket(_FAMILIES[address.version], socket.SOCK_DGRAM) as probe:
        probe.bind((str(address), 0))
        return True
    return False


def _source_for(address: Address) -> Address | None:
    with suppress(OSError), socket.socket(_FAMILIES[address.version], socket.SOCK_DGRAM) as probe:
        probe.connect((str(address), 9))  # For UDP this only picks a route.
        return ip_address(probe.getsockname()[0])
    return None


def listening_ports() -> set[int]:
    """The TCP ports that have a listener, where the system says so (Linux). This blocks."""
    ports = set()
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/net/{table}") as lines:
            ports |= {int(row[1][-4:], 16) for row in map(str.split, lines) if row[3] == _LISTENING}
    return ports
