"""The variables that lead programs in a sandbox to the gate, the operator's authorities and package indexes."""

from collections.abc import Mapping

from plugbox.sandbox import layout

PROXY_ADDRESS = (layout.RESOLVER, 61080)
BUNDLE = f"{layout.RUN}/ca-bundle.pem"
EXTRA_AUTHORITIES = f"{layout.RUN}/ca-extra.pem"

_PROXY_URL = "http://{}:{}".format(*PROXY_ADDRESS)
_OWN_LOOPBACK = "localhost,127.0.0.1,::1,0.0.0.0,plugbox,127.0.0.0/8"
PROXY_VARIABLES = {
    **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), _PROXY_URL),
    **dict.fromkeys(("NO_PROXY", "no_proxy"), _OWN_LOOPBACK),
}
TRUST_VARIABLES = {
    **dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT"), BUNDLE),
    **dict.fromkeys(("GIT_SSL_CAINFO", "AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO"), BUNDLE),
    **dict.fromkeys(("NODE_EXTRA_CA_CERTS", "DENO_CERT"), EXTRA_AUTHORITIES),
}
_INDEX_VARIABLES = (
    *("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL"),
    *("npm_config_registry", "NPM_CONFIG_REGISTRY"),
)


def index_variables(environ: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The operator's package indexes without their logins, and the names of the variables that lost one."""
    given = {name: environ[name].split() for name in _INDEX_VARIABLES if environ.get(name)}
    passed = {name: [_without_login(url) for url in urls] for name, urls in given.items()}
    return {name: " ".join(urls) for name, urls in passed.items()}, [n for n in given if given[n] != passed[n]]


def _without_login(url: str) -> str:
    scheme, slashes, rest = url.partition("://")
    return scheme + slashes + rest.rpartition("@")[2].partition("?")[0]
