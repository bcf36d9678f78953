"""TLS for the worker's listener, and for the requests that it passes to other workers."""

import ssl
from pathlib import Path
from typing import NamedTuple

from cryptography import x509

from plugbox.errors import InvalidInput
from plugbox.settings import Worker


class Tls(NamedTuple):
    """The worker's TLS contexts. Peers are dialled by address, so each certificate must be valid for `peer_name`."""

    server: ssl.SSLContext
    client: ssl.SSLContext
    peer_name: str | None


def load_tls(settings: Worker) -> Tls | None:
    """None if the worker speaks plain HTTP."""
    certificate, key = settings.tls_certificate, settings.tls_key
    if not (certificate or key):
        return None
    if not certificate:
        raise InvalidInput("worker.tls_key needs worker.tls_certificate.")
    try:
        server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        server.load_cert_chain(certificate, key or None, password="")  # Else OpenSSL would ask for one.
        client = ssl.create_default_context(cafile=settings.tls_authority or None)
        extensions = x509.load_pem_x509_certificates(Path(certificate).read_bytes())[0].extensions
    except (OSError, ValueError) as error:
        message = "worker.tls_certificate, tls_key and tls_authority must name PEM files, and the key have no password"
        raise InvalidInput(f"{message}: {error}.") from None
    lists = [it.value for it in extensions if isinstance(it.value, x509.SubjectAlternativeName)]
    names = [name for each in lists for name in each.get_values_for_type(x509.DNSName)]
    return Tls(server, client, names[0].replace("*", "worker") if names else None)
