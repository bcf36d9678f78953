"""URLs, rebuilt from checked parts so that libcurl cannot read another host in them than was checked."""

import re
from typing import NamedTuple
from urllib.parse import quote, urljoin, urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443}
_VISIBLE_ASCII = "".join(map(chr, range(0x21, 0x7F)))


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    def __str__(self) -> str:
        port = "" if self.port == _DEFAULT_PORTS[self.scheme] else f":{self.port}"
        return f"{self.scheme}://{bracketed(self.host)}{port}"


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def parse(url: str) -> tuple[Origin, str]:
    """A URL's origin, and the URL as it is requested. A ValueError never quotes the URL, which may hold a key."""
    try:
        parts = urlsplit(url.strip())
        host, port = parts.hostname or "", parts.port
        host = host if host.isascii() else host.encode("idna").decode()
        target = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), _VISIBLE_ASCII)
    except ValueError:
        raise ValueError("the URL is malformed") from None
    if parts.scheme not in _DEFAULT_PORTS:
        raise ValueError("the URL must start with http:// or https://")
    if "@" in parts.netloc:
        raise ValueError("the URL must not hold a user name or password; send an Authorization header instead")
    if not re.fullmatch(r"[a-z0-9_.-]+|[a-f0-9:.]+", host) or port == 0:
        raise ValueError("the URL has no valid host and port")
    origin = Origin(parts.scheme, host, port or _DEFAULT_PORTS[parts.scheme])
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
