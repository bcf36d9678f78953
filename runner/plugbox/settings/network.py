"""The `[network]` and `[grants]` tables."""

from typing import Literal

from plugbox.settings.section import Section

PolicyName = Literal["public", "allowlist", "none"]


class Network(Section, frozen=True, kw_only=True):
    policy: PolicyName = "public"
    #: Each is `HOST[:PORT]`, where HOST is a name, `*.` and a name, an address, or a range such as `10.0.0.0/8`.
    allow_hosts: tuple[str, ...] = ()
    #: The upstream proxy's URL. Unset, `HTTPS_PROXY` and its kin apply; empty, there is none.
    proxy: str | None = None
    #: Give the upstream proxy names, not judged addresses. It alone then keeps sandboxes off private networks.
    proxy_resolves: bool = False
    #: A PEM file of more authorities to trust. Unset, `SSL_CERT_FILE` and its kin apply; empty, there is none.
    ca_bundle: str | None = None
    #: The URLs that pip and uv, and npm, install from. Their hosts are allowed, and sandboxes see the URLs.
    python_index: str | None = None
    npm_registry: str | None = None


class EnvGrant(Section, frozen=True, kw_only=True):
    """A variable of the worker's environment, for one server of one source."""

    #: A folder, a file, a git URL, or `sha256:` and a package's digest.
    source: str
    server: str
    variable: str
    #: The worker's variable that holds the value, if its name is another.
    read_from: str | None = None
    #: Warn in a session that has no use for it.
    expected: bool = False


class HeaderGrant(Section, frozen=True, kw_only=True):
    """A header for the remote servers at one origin. Its value is in the worker's `variable`."""

    origin: str
    name: str
    variable: str
    expected: bool = False


class Grants(Section, frozen=True, kw_only=True):
    """Secrets that the operator gives to one URL origin, or to one server of a named source."""

    env: tuple[EnvGrant, ...] = ()
    headers: tuple[HeaderGrant, ...] = ()
