"""The `[worker]` table."""

from typing import Annotated

from msgspec import Meta

from plugbox.settings.section import GIB, MIB, Amount, Count, Section


class Worker(Section, frozen=True, kw_only=True):
    """How `plugbox serve` listens, what it stores, and its limits."""

    host: str = "127.0.0.1"
    #: 0 picks a free one.
    port: Annotated[int, Meta(ge=0, le=65535)] = 8080
    #: Names that a request may give in `Host` and `Origin`, besides those of loopback.
    allowed_hosts: tuple[str, ...] = ()
    #: Where browsers reach the worker, for the callbacks of logins. On loopback it is known without this.
    public_url: Annotated[str, Meta(pattern=r"^https?://[^/?#\s]+/?$")] | None = None
    #: PEM files. With a certificate the worker speaks only TLS. It may hold its key too.
    tls_certificate: str = ""
    tls_key: str = ""
    #: The authorities that other workers' certificates are checked against, in place of the system's.
    tls_authority: str = ""
    #: A postgresql:// URL, in place of the SQLite file in the state folder.
    database_url: str = ""
    #: Encrypts the secrets in that database.
    database_key: str = ""
    #: One JSON request. A package of the largest size fits, as Base64.
    body_bytes: Count = GIB
    #: One file of a task, uploaded or inline.
    upload_bytes: Count = 100 * MIB
    #: The agent of a task that names no harness.
    default_agent: str = "codex"
    #: The models that `/v1/models` lists, in place of each provider's usual one. The first is the default of tasks.
    models: tuple[str, ...] = ()
    #: The events of one turn, which is ended if it makes more.
    transcript_bytes: Count = 256 * MIB
    #: How long running turns may go on after SIGTERM. Unset means 20, or two hours where other workers take over.
    drain_seconds: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    #: Delete a session, with all its data, once it has not been used for this long. Unset means never.
    retention_seconds: Amount | None = None
