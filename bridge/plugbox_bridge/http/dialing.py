"""The libcurl options that decide whom a connection reaches and trusts."""

import os
from collections.abc import Mapping

import pycurl

from plugbox_bridge.remote import Route
from plugbox_bridge.urls import Origin, authority

Options = dict[int, object]

CONNECT_TIMEOUT_S = 15
#: A name that never resolves (RFC 6761), so that only a route's addresses can stand behind it.
_ROUTED_HOST = "routed.invalid"
_BUNDLE_VARIABLES = ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE")
_SUPPRESS_CONNECT_HEADERS = 265  # pycurl has no name for this option


def fixed_options(ca_bundle: str | os.PathLike[str] | None) -> Options:
    return {
        pycurl.NOSIGNAL: 1,
        pycurl.USERAGENT: "plugbox-bridge",
        pycurl.PATH_AS_IS: 1,
        # With a connection for each transfer, pausing one holds the server back, and closing one cancels its call.
        pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
        pycurl.CONNECTTIMEOUT: CONNECT_TIMEOUT_S,
        # Node and uvicorn close a connection after 5 idle seconds. A call that crossed that could not be repeated.
        pycurl.MAXAGE_CONN: 4,
        # A quiet stream has no time limit, so only the kernel can find that its peer is gone.
        pycurl.TCP_KEEPALIVE: 1,
        pycurl.TCP_KEEPIDLE: 30,
        pycurl.TCP_KEEPINTVL: 10,
        pycurl.BUFFERSIZE: 256 << 10,
        _SUPPRESS_CONNECT_HEADERS: 1,
        **_trust(ca_bundle, os.environ),
    }


def _trust(ca_bundle: str | os.PathLike[str] | None, environ: Mapping[str, str]) -> Options:
    """libcurl reads none of these variables itself. Without them it uses the system's store."""
    bundle = ca_bundle or next(filter(None, map(environ.get, _BUNDLE_VARIABLES)), None)
    folder = None if ca_bundle else environ.get("SSL_CERT_DIR")
    options: Options = {}
    if bundle:
        options |= dict.fromkeys((pycurl.CAINFO, pycurl.PROXY_CAINFO), os.fsencode(bundle))
    if bundle or folder:
        options |= dict.fromkeys((pycurl.CAPATH, pycurl.PROXY_CAPATH), os.fsencode(folder) if folder else None)
    return options


def unrouted_dials(origin: Origin) -> list[Options]:
    """libcurl reads the proxy variables, except for HTTP_PROXY in capitals."""
    proxy = os.environ.get("HTTP_PROXY")
    if proxy and origin.scheme == "http" and "http_proxy" not in os.environ:
        return [{pycurl.PROXY: proxy}]
    return [{}]


def routed_dials(route: Route, port: int) -> list[Options]:
    """The options of each dial to try, in order. All set the same keys, so that none is left from an earlier dial."""
    from ipaddress import ip_address

    addresses = [authority(str(ip_address(address)), None) for address in route.addresses]
    dial: Options = {pycurl.PROXY: route.proxy or "", pycurl.NOPROXY: "", pycurl.CONNECT_TO: [], pycurl.RESOLVE: []}
    if route.proxy:
        return [dial | {pycurl.CONNECT_TO: [f"::{address}:{port}"]} for address in addresses] or [dial]
    if not addresses:
        raise ValueError("the route has neither an address nor a proxy")
    pinned = f"{_ROUTED_HOST}:{port}"
    return [dial | {pycurl.CONNECT_TO: [f"::{pinned}"], pycurl.RESOLVE: [f"{pinned}:{','.join(addresses)}"]}]


def explain(curl: pycurl.Curl, code: int, detail: str) -> str:
    """Why no connection came about."""
    if (status := curl.getinfo(pycurl.HTTP_CONNECTCODE)) >= 300:
        return f"the proxy answered HTTP {status}"
    if code == pycurl.E_COULDNT_CONNECT and (errno := curl.getinfo(pycurl.OS_ERRNO)):
        return os.strerror(errno) + (" (at the proxy)" if "proxy" in detail else "")
    if code == pycurl.E_OPERATION_TIMEDOUT:
        return f"no connection within {CONNECT_TIMEOUT_S} s"
    if code in (pycurl.E_COULDNT_RESOLVE_PROXY, pycurl.E_UNSUPPORTED_PROTOCOL):
        return "the proxy's URL is malformed, or its name does not resolve"  # libcurl would quote its password
    if code == pycurl.E_PEER_FAILED_VERIFICATION:
        return f"its TLS certificate is not trusted ({detail})"
    return detail
