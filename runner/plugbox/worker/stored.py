"""A configuration as the worker stores it: with each package named by its digest."""

from typing import Any

from msgspec import Struct, json

from plugbox.plugins.configuration.composition import Configuration, NetworkRequest
from plugbox.plugins.configuration.parsing import parse_configuration
from plugbox.plugins.model import RemoteServer
from plugbox.plugins.packages.store import Store
from plugbox.settings import Limits


class Blob(Struct, frozen=True):
    """A plugin or a skill by the digest of its package. It can be sent in place of the files."""

    name: str
    blob: str
    enabled: bool


class Stored(Struct, frozen=True, rename="camel"):
    """A configuration as `parse_configuration` reads it."""

    plugins: tuple[Blob, ...] = ()
    mcp_servers: tuple[RemoteServer, ...] = ()
    skills: tuple[Blob, ...] = ()
    disabled_tools: tuple[str, ...] = ()
    network: NetworkRequest | None = None
    #: The harness that it was taken from.
    harness: str | None = None
    #: Whether its packages load as UHP has them, or as their own clients load them.
    strict: bool = True

    @classmethod
    def of(cls, configuration: Configuration, harness: str | None = None) -> "Stored":
        return cls(
            tuple(Blob(it.name, it.package.digest, it.enabled) for it in configuration.plugins),
            tuple(configuration.mcp_servers),
            tuple(Blob(it.name, it.package.digest, it.enabled) for it in configuration.skills),
            tuple(configuration.disabled_tools),
            configuration.network,
            harness,
            configuration.strict,
        )

    @property
    def digests(self) -> set[str]:
        return {it.blob for it in (*self.plugins, *self.skills)}

    def load(self, limits: Limits, store: Store) -> Configuration:
        """This blocks."""
        return parse_configuration(json_values(self), limits=limits, store=store, strict=self.strict)


def shelf_of(principal: str) -> str:
    """Each principal has a package store of its own, so that a digest never gives one the package of another."""
    return f"tenants/{principal}/packages" if principal else "packages"


def json_values(value: Struct) -> dict[str, Any]:
    """Unlike `to_builtins`, this makes a list of each tuple."""
    return json.decode(json.encode(value), type=dict)
