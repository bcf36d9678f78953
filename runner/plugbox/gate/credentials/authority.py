"""The certificate authority with which the gate ends TLS for the hosts of a held key. Only sandboxes trust it."""

from __future__ import annotations

import os
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from plugbox.errors import StateError
from plugbox.gate.policy.hosts import literal
from plugbox.state import private_folder, replacing, using_state

if TYPE_CHECKING:
    import ssl

_BEGIN = b"-----BEGIN CERTIFICATE-----"
_YEARS = 30


class Authority(NamedTuple):
    """A private key and its certificate, as PEM."""

    key: bytes
    certificate: bytes


@cache
def own_authority(home: Path) -> Authority:
    """Return the state folder's authority. It is made once, so that a start needs no cryptography. This blocks."""
    file = home / "grants" / "v1" / "authority.pem"
    with using_state():
        if not file.exists():
            draft = private_folder(file.parent) / f"{os.urandom(8).hex()}.pem"
            with replacing(draft) as out:
                out.write(_issue(None, None))
            with suppress(FileExistsError):  # Another command was first.
                os.link(draft, file)
            draft.unlink()
        key, begin, rest = file.read_bytes().partition(_BEGIN)
    if not rest.rstrip().endswith(b"-----END CERTIFICATE-----"):
        raise StateError(f"{file} is damaged. Delete it, and Plugbox makes another.")
    return Authority(key, begin + rest)


def server_context(home: Path, host: str) -> ssl.SSLContext:
    """Return the context with which the gate answers a sandbox as `host`. This blocks."""
    import ssl
    import tempfile

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    context.num_tickets = 0
    with using_state(), tempfile.NamedTemporaryFile(dir=home / "grants") as file:  # `ssl` reads keys only from files.
        file.write(_issue(host, own_authority(home)))
        file.flush()
        context.load_cert_chain(file.name)
    return context


def _issue(host: str | None, authority: Authority | None) -> bytes:
    """Return a new key and its certificate: a host's, or with neither argument an authority's own."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    def named(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    key, now, issuer = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC), named("Plugbox gate")
    signer = serialization.load_pem_private_key(authority.key, None) if authority else key
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    is_authority = authority is None
    builder = (
        x509.CertificateBuilder()
        .issuer_name(issuer)
        .subject_name(named(host[:64]) if host else issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=2))
        .not_valid_after(now + timedelta(days=365 * _YEARS))
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(x509.KeyUsage(True, False, False, False, False, is_authority, False, False, False), True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
    )
    if host:
        name = x509.DNSName(host) if (address := literal(host)) is None else x509.IPAddress(address)
        builder = builder.add_extension(x509.SubjectAlternativeName([name]), critical=False)
        builder = builder.add_extension(
            x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False
        )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private + builder.sign(signer, hashes.SHA256()).public_bytes(pem)
