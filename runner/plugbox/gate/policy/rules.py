"""The egress policy, as pure rules. A name is judged before it is resolved, and then each of its addresses."""

from collections.abc import Iterable
from typing import NamedTuple

from plugbox.gate.policy.addresses import Kind
from plugbox.gate.policy.hosts import Address, AllowedHost, is_localhost, literal, parse_entry
from plugbox.plugins.configuration.composition import NetworkRequest
from plugbox.settings.network import Network, PolicyName
from plugbox_bridge.urls import authority

#: No stranger can register a name under these.
_LOCAL_SUFFIXES = (".localhost", ".test", ".local", ".internal", ".home.arpa")
_PLACES = {
    "private": "a private address",
    "loopback": "an address of the worker's own machine",
    "link-local": "a link-local or cloud metadata address",
    "reserved": "a reserved address",
}


class Refusal(NamedTuple):
    """Why a host is refused, and how the user can allow it."""

    #: A clause that follows "because".
    cause: str
    fix: str


class Policy:
    """The operator's policy, narrowed by a configuration's. A port of None is any port, as in a DNS lookup."""

    def __init__(self, network: Network, request: NetworkRequest | None = None) -> None:
        self.name: PolicyName = network.policy
        self.entries = [parse_entry(text) for text in network.allow_hosts]
        self._narrowed: PolicyName = request.policy if request else "public"
        self.requested = [parse_entry(text) for text in request.allow_hosts] if request else []

    def judge_host(self, host: str, port: int | None) -> Refusal | None:
        """What can be said without resolving. A refused name must not be looked up: that too carries data out."""
        target = authority(host, port)
        if self.name == "none":
            return Refusal("the network policy is none", f"Use --network allowlist --allow-host {target}.")
        if self.name == "allowlist" and not _listed(self.entries, host, port):
            return Refusal("it is not on the allowlist", f"Add --allow-host {target}.")
        if self._narrowed == "none" or (self._narrowed == "allowlist" and not _listed(self.requested, host, port)):
            return Refusal(
                "the configuration's own network policy leaves it out",
                f"Give the configuration the policy allowlist, with {target} in network.allowHosts.",
            )
        return None

    def judge_address(self, host: str, port: int | None, address: Address, kind: Kind) -> Refusal | None:
        """For a host that `judge_host` has passed."""
        entries = [entry for entry in self.entries if entry.has_port(port)]
        if kind == "public" or any(entry.has_address(address) or _opens(entry, host, kind) for entry in entries):
            return None
        verb = "resolves to" if literal(host) is None else "is"
        if kind == "link-local":
            target = authority(str(address), port)
        else:
            target = authority(host, port) + (":PORT" if port is None and kind == "loopback" else "")
        return Refusal(f"it {verb} {_PLACES[kind]}", f"Add --allow-host {target}.")


def _listed(entries: Iterable[AllowedHost], host: str, port: int | None) -> bool:
    return any(entry.covers(host, port) for entry in entries)


def _opens(entry: AllowedHost, host: str, kind: Kind) -> bool:
    """Whether an allowed name may lead to an address that is not public. Whoever owns the name picks the address."""
    if not isinstance(entry.host, str) or not entry.has_name(host) or kind == "link-local":
        return False
    if is_localhost(host) or "." not in host or host.endswith(_LOCAL_SUFFIXES):
        return True
    # Anyone can get a name under many wildcards, and one name must not open every port of this machine.
    return entry.host == host and (kind != "loopback" or entry.port is not None)
