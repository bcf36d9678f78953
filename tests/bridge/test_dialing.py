"""Whom the bridge connects to, whom it trusts, and where the headers go."""

import select
import shutil
import socket
import ssl
import subprocess
from types import SimpleNamespace

import pytest
import trustme

from plugbox_bridge import Remote, urls
from tests.bridge.host import HELLO, bridged, first_error, session
from tests.support.needs import lacking
from tests.support.remote_mcp import RemoteServer

KEY = {"Authorization": "Bearer s3cret"}


@pytest.fixture
def secure(tmp_path):
    """A server whose certificate names localhost only, with the file of its authority."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    with RemoteServer(tls=context) as server:
        server.ca = tmp_path / "ca.pem"
        authority.cert_pem.write_to_path(server.ca)
        yield server


@pytest.fixture
def proxy(secure):
    """Tunnels to the secure server, if asked for an address or name that is its own."""

    def tunnel(request, exchange):
        if request.path not in (f"127.0.0.1:{secure.port}", f"localhost:{secure.port}"):
            return exchange.reply(502)
        exchange.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        exchange.close_connection = True
        with socket.create_connection(("127.0.0.1", secure.port)) as upstream:
            other = {upstream: exchange.connection, exchange.connection: upstream}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)
        return True

    with RemoteServer(intercept=tunnel) as server:
        server.address = f"http://127.0.0.1:{server.port}"
        yield server


def routed(addresses, proxy=None):
    async def route(host, port):
        route.asked.append((host, port))
        return SimpleNamespace(addresses=addresses, proxy=proxy)

    route.asked = []
    return route


async def test_path_query_and_headers_arrive_as_given_but_the_transports_own_win(server, transport):
    headers = KEY | {
        "X-Empty": "",
        "X-Text": "${HOME} é",
        "ACCEPT": "text/html",
        "Host": "other",
        "mcp-session-id": "x",
    }
    async with session(server, transport, server.url(transport) + "?a=%2f&b=${X}+[1]", headers=headers):
        pass
    assert server.requests[0].path.endswith("?a=%2f&b=${X}+[1]")
    for got in (request.headers for request in server.requests):
        assert (got["Authorization"], got["X-Empty"]) == ("Bearer s3cret", "")
        assert got["X-Text"].encode("latin-1").decode() == "${HOME} é"
        assert got.get_all("Host") == [f"127.0.0.1:{server.port}"]
        assert "text/html" not in got.get_all("Accept") and got["Mcp-Session-Id"] != "x"


async def test_a_redirect_within_the_origin_is_followed_but_not_for_ever(server, transport):
    places = {"/old": server.url(transport), "/loop": "/loop"}
    server.intercept = lambda r, x: r.path in places and x.reply(307, b"moved", headers={"Location": places[r.path]})
    async with session(server, transport, f"http://127.0.0.1:{server.port}/old", headers=KEY) as host:
        assert await host.works()
    assert "redirected more" in (await first_error(f"http://127.0.0.1:{server.port}/loop", transport))["message"]


async def test_another_origin_is_never_contacted(server, transport):
    with RemoteServer() as other:
        server.intercept = lambda _, x: x.reply(307, headers={"Location": other.url(transport)})
        assert "another origin" in (await first_error(server.url(transport), transport, headers=KEY))["message"]
        server.intercept = lambda _, x: x.open_stream() or x.event(other.url().encode(), "endpoint") or True
        assert "another origin" in (await first_error(server.url("sse"), "sse", headers=KEY))["message"]
        assert other.connections == []


@pytest.mark.parametrize(
    "place",
    [
        b"//b.test/",
        b"http://a.test/",
        b"https://a.test:8/",
        b"https://a.test@b.test/",
        b"https://a.test\\@b.test/",
        b"file:///etc/passwd",
        b"https://a.test.b.test/",
        b"https://[",
        b"\xff",
    ],
)
def test_a_place_outside_the_origin_is_refused(place):
    with pytest.raises(ValueError, match=r"origin|URL"):
        urls.within_origin("https://a.test/sse", place)


def test_a_place_within_the_origin_is_rebuilt_on_it():
    assert urls.within_origin("https://a.test/x/sse", b"m?s=a b") == "https://a.test/x/m?s=a%20b"
    assert urls.within_origin("https://a.test/", b"HTTPS://A.test:443//b.test") == "https://a.test//b.test"


@pytest.mark.parametrize(
    ("url", "headers"),
    [
        ("ftp://a.test/s3cret", {}),
        ("https://me:s3cret@a.test/", {}),
        ("https://a.test:s3cret/", {}),
        ("https:///s3cret", {}),
        ("https://a.test/", {"A": "s3cret\r\nB: c"}),
        ("https://a.test/", {"A: s3cret": ""}),
        ("https://a.test/", {"A": "s3cret", "a": "s3cret"}),
    ],
)
def test_a_bad_remote_is_refused_without_quoting_a_secret(url, headers):
    with pytest.raises(ValueError, match=r"URL|header") as refusal:
        Remote(url, headers=headers)
    assert "s3cret" not in str(refusal.value) + repr(Remote("https://a.test/?s3cret", headers=KEY))


async def test_tls_verifies_the_authority_and_the_name(secure, transport):
    url = secure.url(transport, "localhost")
    assert "not trusted" in (await first_error(url, transport))["message"]
    assert "not trusted" in (await first_error(secure.url(transport), transport, ca_bundle=secure.ca))["message"]
    assert secure.requests == []
    async with session(secure, transport, url, ca_bundle=secure.ca) as host:
        assert await host.works()


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_DIR"])
async def test_the_usual_variables_name_the_authorities(secure, variable, monkeypatch, tmp_path):
    monkeypatch.setenv(variable, str(secure.ca))
    if variable == "SSL_CERT_DIR":
        if not shutil.which("openssl"):
            lacking("openssl")
        subprocess.run(["openssl", "rehash", tmp_path], check=True)
        monkeypatch.setenv(variable, str(tmp_path))
    async with session(secure, url=secure.url(host="localhost")) as host:
        assert await host.works()
    trustme.CA().cert_pem.write_to_path(tmp_path / "other")
    assert "not trusted" in (await first_error(secure.url(host="localhost"), ca_bundle=tmp_path / "other"))["message"]


async def test_the_proxy_variables_are_honoured_and_a_tunnel_hides_the_headers(secure, proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", proxy.address)
    async with session(secure, url=secure.url(host="localhost"), ca_bundle=secure.ca, headers=KEY):
        pass
    assert {(r.verb, r.headers["Authorization"]) for r in proxy.requests} == {("CONNECT", None)}
    proxy.requests.clear()
    monkeypatch.setenv("NO_PROXY", "localhost")
    async with session(secure, url=secure.url(host="localhost"), ca_bundle=secure.ca):
        assert proxy.requests == []


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
async def test_plain_http_goes_through_the_proxy_too(server, proxy, variable, monkeypatch):
    monkeypatch.setenv(variable, proxy.address)
    assert (await first_error(server.url()))["data"]["status"] == 502
    assert [request.path for request in proxy.requests] == [server.url()]


async def test_a_route_pins_the_addresses_and_replaces_the_proxy_variables(secure, proxy, transport, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", proxy.address)
    url, route = secure.url(transport, "localhost"), routed(["127.0.0.2", "127.0.0.1"])
    async with session(secure, transport, url, ca_bundle=secure.ca, route=route) as host:
        assert await host.works()
    assert (route.asked, proxy.requests) == ([("localhost", secure.port)], [])
    error = await first_error(url, transport, ca_bundle=secure.ca, route=routed(["127.0.0.2"]))
    assert "cannot connect" in error["message"]


@pytest.mark.parametrize(("addresses", "asked"), [(["127.0.0.2", "127.0.0.1"], "127.0.0.1"), ([], "localhost")])
async def test_a_routes_proxy_is_asked_for_the_address_or_else_the_name(secure, proxy, addresses, asked, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    route = routed(addresses, proxy.address)
    async with session(secure, url=secure.url(host="localhost"), ca_bundle=secure.ca, route=route):
        assert proxy.requests[-1].path == f"{asked}:{secure.port}"


async def test_plain_http_through_a_routes_proxy_is_pinned_too(server, proxy):
    error = await first_error(server.url(host="localhost"), route=routed(["127.0.0.2"], proxy.address))
    assert "the proxy answered HTTP 502" in error["message"]
    assert [(r.verb, r.path) for r in proxy.requests] == [("CONNECT", f"127.0.0.2:{server.port}")]


async def test_the_route_is_asked_again_after_a_failure_and_its_refusal_is_told(server, transport):
    outcomes = [PermissionError("the policy says no"), [], ["localhost"], ["127.0.0.2"], ["127.0.0.1"]]

    async def route(host, port):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return SimpleNamespace(addresses=outcome, proxy=None)

    async with bridged(server.url(transport), transport, route=route) as host:
        for cause in "the policy says no", "neither an address nor a proxy", "IPv4 or IPv6", "cannot connect":
            assert cause in (await host.request("initialize", HELLO))["error"]["message"]
        assert server.connections == []
        assert "result" in await host.request("initialize", HELLO)
