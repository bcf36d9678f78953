"""The operator's own certificate authorities, for the worker and for programs in a sandbox."""

import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from plugbox.errors import InvalidInput
from plugbox.settings import Settings
from plugbox.state import private_folder, replacing

_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
_SYSTEM_BUNDLES = (
    *("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"),
    *("/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"),
)
#: Where an administrator adds authorities to the system's store, which Node, uv and a container's image never see.
_ANCHORS = (
    *("/usr/local/share/ca-certificates", "/etc/pki/ca-trust/source/anchors"),
    *("/etc/ca-certificates/trust-source/anchors", "/etc/pki/trust/anchors"),
)
_BEGIN, _END = b"-----BEGIN CERTIFICATE-----", b"-----END CERTIFICATE-----"


class Trust(NamedTuple):
    """Certificate authorities, as PEM."""

    #: The system's authorities and the operator's.
    bundle: bytes
    #: The operator's alone. Node adds these to its own, and parses each at every start.
    extra: bytes


def operator_trust(settings: Settings, environ: Mapping[str, str]) -> Trust | None:
    """None if the operator has no authority of their own. The files are read once in a process's life."""
    setting = settings.network.ca_bundle
    if setting == "":
        return None
    if setting is None:
        return _read(tuple(dict.fromkeys(filter(None, map(environ.get, _VARIABLES)))))
    file = str(settings.home / os.path.expanduser(setting))
    if not _certificates(file):
        raise InvalidInput(f"The `ca_bundle` setting names {file}, which is no readable file of PEM certificates.")
    return _read((file,))


@cache
def _read(files: tuple[str, ...]) -> Trust | None:
    system = _system()
    added = [f"{folder}/{name}" for anchors in _ANCHORS for folder, _, names in os.walk(anchors) for name in names]
    # An anchor counts only once the administrator has built it into the system's bundle.
    extra = {key: block for file in sorted(added) for key, block in _certificates(file).items() if key in system}
    extra |= {key: block for file in files for key, block in _certificates(file).items() if key not in system}
    return Trust(b"".join((system | extra).values()), b"".join(extra.values())) if extra else None


def trusting(trust: Trust | None, certificate: bytes) -> Trust:
    """Return the same trust, with one more authority."""
    bundle, extra = trust or (b"".join(_system().values()), b"")
    return Trust(bundle + certificate, extra + certificate)


def _system() -> dict[bytes, bytes]:
    return next(filter(None, map(_certificates, _SYSTEM_BUNDLES)), {})


@cache
def _certificates(file: str) -> dict[bytes, bytes]:
    """Each PEM certificate by its content. All else is left behind, since such a file may hold a private key."""
    with suppress(OSError):
        pieces = [piece.partition(_END) for piece in Path(file).read_bytes().split(_BEGIN)[1:]]
        bodies = [body.split() for body, end, _ in pieces if end and b"-" not in body]
        return {b"".join(lines): b"\n".join([_BEGIN, *lines, _END, b""]) for lines in bodies}
    return {}


@cache
def bundle_file(trust: Trust, home: Path) -> str:
    """The bundle as a file of the worker's."""
    path = private_folder(home / "trust") / f"{zlib.crc32(trust.bundle):08x}.pem"
    with replacing(path, synced=False) as file:
        file.write(trust.bundle)
    return str(path)
