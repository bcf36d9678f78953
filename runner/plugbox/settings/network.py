"""The `[network]` and `[grants]` tables."""

from typing import Literal

from plugbox.settings.section import Section

PolicyName = Literal["public", "allowlist", "none"]


class Network(Section, frozen=True, kw_only=True):
    """Which hosts a sandbox may reach, and how the worker reaches them."""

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


class Grant(Section, frozen=True, kw_only=True):
    """A secret of the operator's, and who may use it."""

    #: The name of the value: a variable of the worker's environment, or else a stored secret.
    variable: str
    #: The worker's tenants whose sessions get it too; `*` is all of them.
    principals: tuple[str, ...] = ()
    #: Warn in a session that has no use for it.
    expected: bool = False


class EnvGrant(Grant, frozen=True, kw_only=True):
    """A variable for one server of one source."""

    #: A folder, a file, a git URL, or `sha256:` and a package's digest.
    source: str
    server: str
    #: The worker's variable that holds the value, if its name is another.
    read_from: str | None = None
    #: With these, a stdio server holds a placeholder, which the gate swaps for the value in requests to them alone.
    hosts: tuple[str, ...] = ()


class HeaderGrant(Grant, frozen=True, kw_only=True):
    """A header for the remote servers at one origin."""

    origin: str
    name: str


class Grants(Section, frozen=True, kw_only=True):
    """Secrets that the operator gives to one URL origin, or to one server of a named source."""

    env: tuple[EnvGrant, ...] = ()
    headers: tuple[HeaderGrant, ...] = ()

    def given_to(self, principal: str) -> "Grants":
        """Return those that hold for a tenant's sessions. The operator's own sessions, with no principal, get all."""

        def holds(grant: Grant) -> bool:
            return not principal or principal in grant.principals or "*" in grant.principals

        return Grants(env=tuple(filter(holds, self.env)), headers=tuple(filter(holds, self.headers)))
