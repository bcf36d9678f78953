"""The variables that lead programs in a sandbox to the gate, the operator's authorities and package indexes."""

from plugbox.errors import InvalidInput
from plugbox.sandbox import layout
from plugbox.settings import Network

PROXY_ADDRESS = (layout.RESOLVER, 61080)

_PROXY_URL = "http://{}:{}".format(*PROXY_ADDRESS)
_OWN_LOOPBACK = "localhost,127.0.0.1,::1,0.0.0.0,plugbox,127.0.0.0/8"
PROXY_VARIABLES = {
    **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), _PROXY_URL),
    **dict.fromkeys(("NO_PROXY", "no_proxy"), _OWN_LOOPBACK),
}


def trust_variables(bundle: str, extra: str) -> dict[str, str]:
    """Return the variables that name a file of all authorities, or one of those that are not the system's."""
    return {
        **dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT"), bundle),
        **dict.fromkeys(("GIT_SSL_CAINFO", "AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO"), bundle),
        **dict.fromkeys(("NODE_EXTRA_CA_CERTS", "DENO_CERT"), extra),
    }


def package_indexes(network: Network) -> tuple[dict[str, str], list[str]]:
    """The variables that name the operator's indexes, and the entries that allow their hosts.

    The worker's own `PIP_INDEX_URL` and its kin are not passed on, since their URLs often hold a token.
    """
    variables: dict[str, str] = {}
    hosts = []
    if url := network.python_index:
        hosts.append(host := _index_host("python_index", url))
        variables |= {"PIP_INDEX_URL": url, "UV_DEFAULT_INDEX": url}
        if url.startswith("http:"):
            variables["PIP_TRUSTED_HOST"] = host
    if url := network.npm_registry:
        hosts.append(_index_host("npm_registry", url))
        variables["npm_config_registry"] = url
    return variables, hosts


def _index_host(setting: str, url: str) -> str:
    from urllib.parse import urlsplit

    from plugbox.gate.policy.hosts import origin_of
    from plugbox_bridge.urls import authority

    try:
        origin = origin_of(url)
    except ValueError:
        raise InvalidInput(f"The `{setting}` setting must be an http:// or https:// URL.") from None
    if urlsplit(url).username is not None:
        raise InvalidInput(f"The `{setting}` setting holds a login, which every plugin could read. Use a URL without.")
    return authority(origin.host, origin.port)
