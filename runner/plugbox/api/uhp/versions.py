"""Agrees on UHP's version with a request."""

from collections.abc import Mapping

from plugbox.errors import UnsupportedVersion

#: Newest first. The later one only adds to the earlier, so both get the same objects (UHP Plugins §4.1).
VERSIONS = ("2026-09-12", "2026-08-11")
_HEADER = b"uhp-version"


def version_header(headers: Mapping[bytes, bytes]) -> tuple[bytes, bytes]:
    """The header of every answer under `/v1`, a refusal included."""
    asked = headers.get(_HEADER, b"")
    return _HEADER, asked if asked.decode("latin-1") in VERSIONS else VERSIONS[0].encode()


def check_version(headers: Mapping[bytes, bytes]) -> None:
    if headers.get(_HEADER) not in (None, b"", version_header(headers)[1]):
        raise UnsupportedVersion(f"This worker serves UHP {' and '.join(VERSIONS)}.", supported=VERSIONS)
