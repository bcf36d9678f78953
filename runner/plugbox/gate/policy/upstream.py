"""The operator's upstream proxy. Its URL may hold a password, so it never enters a sandbox or a message."""

from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from plugbox.errors import InvalidInput
from plugbox.gate.policy.hosts import AllowedHost, is_localhost, literal, origin_of, parse_entry
from plugbox.settings import Network
from plugbox_bridge.urls import Origin


class UpstreamProxy(NamedTuple):
    """The proxy to go through, and the headers that log in to it."""

    url: str
    origin: Origin
    headers: list[tuple[bytes, bytes]]


def choose_upstream(network: Network, environ: Mapping[str, str], host: str, tls: bool) -> UpstreamProxy | None:
    url = network.proxy
    if url is None:
        url = _variable(environ, "https_proxy" if tls else "http_proxy") or _variable(environ, "all_proxy")
    address = literal(host)
    # The proxy's loopback is not this machine's.
    if not url or is_localhost(host) or (address and address.is_loopback):
        return None
    return None if bypasses(_variable(environ, "no_proxy"), host) else _parse(url)


def bypasses(no_proxy: str, host: str) -> bool:
    """As curl reads `NO_PROXY`: `*`, addresses, ranges, and names with all that lies under them."""
    for text in no_proxy.replace(",", " ").split():
        if text == "*":
            return True
        with suppress(InvalidInput):
            entry = parse_entry(text.lstrip("*."))
            under = AllowedHost(f"*.{entry.host}", None)
            if entry.has_host(host) or under.has_name(host):
                return True
    return False


def _variable(environ: Mapping[str, str], name: str) -> str:
    return environ.get(name) or environ.get(name.upper(), "")


def _parse(url: str) -> UpstreamProxy:
    url = url if "://" in url else f"http://{url}"
    try:
        origin, parts = origin_of(url), urlsplit(url)
    except ValueError:
        raise InvalidInput(
            "The upstream proxy must be an http:// or https:// URL. Set `proxy` in [network] to one, or to an empty "
            "string to ignore HTTPS_PROXY, HTTP_PROXY and ALL_PROXY."
        ) from None
    if parts.username is None:
        return UpstreamProxy(url, origin, [])
    login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    return UpstreamProxy(url, origin, [(b"Proxy-Authorization", b"Basic " + b64encode(login.encode()))])
