"""URLs, rebuilt from checked parts so that libcurl cannot read another host in them than was checked."""

import re
from typing import NamedTuple
from urllib.parse import quote, urljoin, urlsplit

DEFAULT_PORTS = {"http": 80, "https": 443}
_VISIBLE_ASCII = "".join(map(chr, range(0x21, 0x7F)))


class Origin(NamedTuple):
    """The scheme, host and port of an HTTP URL."""

    scheme: str
    host: str
    port: int

    @property
    def authority(self) -> str:
        return authority(self.host, None if self.port == DEFAULT_PORTS[self.scheme] else self.port)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


def authority(host: str, port: int | None) -> str:
    bracketed = f"[{host}]" if ":" in host else host
    return bracketed if port is None else f"{bracketed}:{port}"


def origin_of(url: str) -> Origin:
    """The origin of an HTTP URL whose host every parser reads alike. A ValueError never quotes the URL."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port
        host = host if host.isascii() else host.encode("idna").decode()
    except ValueError:
        raise ValueError("the URL is malformed") from None
    if parts.scheme not in DEFAULT_PORTS:
        raise ValueError("the URL must start with http:// or https://")
    if not re.fullmatch(r"[a-z0-9_.-]+|[a-f0-9:.]+", host) or port == 0 or "\\" in parts.netloc:
        raise ValueError("the URL has no valid host and port")
    return Origin(parts.scheme, host, port or DEFAULT_PORTS[parts.scheme])


def parse(url: str) -> tuple[Origin, str]:
    """A URL's origin, and the URL as it is requested."""
    origin, parts = origin_of(url.strip()), urlsplit(url.strip())
    if "@" in parts.netloc:
        raise ValueError("the URL must not hold a user name or password; send an Authorization header instead")
    try:
        target = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), _VISIBLE_ASCII)
    except ValueError:
        raise ValueError("the URL is malformed") from None
    return origin, f"{origin}{target}"


def within_origin(base: str, reference: bytes) -> str:
    """Resolve a redirect or an `endpoint` event against `base`. Raises ValueError if it leaves the origin."""
    try:
        joined = urljoin(base, reference.decode().strip())
    except ValueError:
        raise ValueError("the URL is malformed") from None
    origin, url = parse(joined)
    if origin != parse(base)[0]:
        raise ValueError(f"it leads to another origin, {origin}")
    return url
