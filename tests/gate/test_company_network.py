"""A machine behind a proxy that wants a login, with an authority of its own."""

import base64

import pytest

from plugbox.errors import EgressRefused, InvalidInput
from plugbox.gate.policy.route import Route
from tests.gate.servers import Web, act_as_proxy, company_tls
from tests.gate.test_egress import FETCH
from tests.support.sandboxes import every_backend, python, run

LOGIN = "Basic " + base64.b64encode(b"me:p@ss-word").decode()


@pytest.fixture
def proxy(monkeypatch):
    with Web() as server:
        server.default = act_as_proxy
        server.url = f"http://me:p%40ss-word@127.0.0.1:{server.port}"
        monkeypatch.setenv("HTTPS_PROXY", server.url)
        monkeypatch.setenv("http_proxy", server.url)
        yield server


@pytest.fixture
def site(tmp_path, monkeypatch):
    context, file = company_tls(tmp_path, "site.test")
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", file)
    with Web(context) as server:
        server.url = f"https://site.test:{server.port}"
        yield server


@every_backend
async def test_downloads_work_and_no_login_or_private_key_enters(open_gate, sandbox, proxy, site):
    await open_gate(f"site.test:{site.port}")
    site.pages["/repo/info/refs"] = lambda handler: handler.answer(b"%b\trefs/heads/main\n" % (b"a" * 40))
    site.pages["/repo/HEAD"] = lambda handler: handler.answer(b"ref: refs/heads/main\n")
    assert await run(sandbox, "curl", "-sS", site.url) == (0, "hello", "")
    assert (await run(sandbox, "node", "-e", FETCH, site.url)).stdout == "hello\n"
    assert await python(sandbox, f"import urllib.request as u; print(u.urlopen('{site.url}').read())") == "b'hello'"
    assert "refs/heads/main" in (await run(sandbox, "git", "ls-remote", f"{site.url}/repo")).stdout
    assert {(seen.target, seen.headers["proxy-authorization"]) for seen in proxy.seen} == {
        (f"127.0.0.1:{site.port}", LOGIN)
    }
    inside = (await run(sandbox, "sh", "-c", 'env; cat "$SSL_CERT_FILE" "$NODE_EXTRA_CA_CERTS"')).stdout
    assert "BEGIN CERTIFICATE" in inside
    assert "ss-word" not in inside and "PRIVATE KEY" not in inside


async def test_the_gate_judges_before_the_proxy_is_asked(open_gate, sandbox, proxy, site):
    await open_gate()
    assert "403" in (await run(sandbox, "curl", "-sS", site.url)).stderr
    assert proxy.connections == 0


async def test_plain_http_goes_to_the_proxy_by_address(open_gate, sandbox, proxy):
    await open_gate("site.test")
    assert (await run(sandbox, "curl", "-sS", "http://site.test/a?b")).stdout == "from the proxy"
    [seen] = proxy.seen
    assert (seen.target, seen.headers["host"]) == ("http://127.0.0.1:80/a?b", "site.test")
    assert seen.headers["proxy-authorization"] == LOGIN


async def test_the_operator_can_hand_names_to_the_proxy(open_gate, sandbox, proxy, site, names):
    gate = await open_gate(proxy_resolves=True)
    assert (await run(sandbox, "curl", "-sS", site.url)).stdout == "hello"
    assert ([seen.target for seen in proxy.seen], names.asked) == ([f"site.test:{site.port}"], [])
    assert await gate.route("site.test", 443) == Route((), proxy.url)
    assert gate.redact(f"cannot use {proxy.url}") == f"cannot use http://me:[redacted]@127.0.0.1:{proxy.port}"
    for host in ("localhost", "127.0.0.1"):
        with pytest.raises(EgressRefused):
            await gate.route(host, 443)


async def test_a_proxys_refusal_is_explained(open_gate, sandbox, proxy, site):
    proxy.default = lambda handler: handler.answer(status=403)
    await open_gate("site.test")
    shown = (await run(sandbox, "curl", "-si", site.url)).stdout
    assert "through the upstream proxy: it answered 403" in shown and "proxy_resolves" in shown


@pytest.mark.parametrize(("host", "expected"), [("site.test", "hello"), ("other.test", "certificate is not trusted")])
async def test_a_client_that_leaves_tls_to_the_proxy_gets_it_verified(open_gate, sandbox, proxy, site, host, expected):
    await open_gate("*.test")
    ran = await run(sandbox, "curl", "-sS", "--request-target", f"https://{host}:{site.port}/", "http://site.test/")
    assert expected in ran.stdout
    assert not any("proxy-authorization" in seen.headers for seen in site.seen)


async def test_the_proxy_itself_may_speak_tls(open_gate, sandbox, web, tmp_path):
    context, file = company_tls(tmp_path, "127.0.0.1")
    with Web(context) as proxy:
        proxy.default = act_as_proxy
        await open_gate("web.test", proxy=f"https://127.0.0.1:{proxy.port}", ca_bundle=file)
        assert (await run(sandbox, "curl", "-sS", "-p", f"http://web.test:{web.port}/")).stdout == "hello"
        assert proxy.connections == 1


@pytest.mark.parametrize("saved", [lambda pem: pem, lambda pem: b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n")])
async def test_the_worker_gets_the_authority_as_a_file(make_gate, tmp_path, saved):
    company_tls(tmp_path, "site.test")
    pem = (file := tmp_path / "company.pem").read_bytes()
    file.write_bytes(saved(pem))
    with open(make_gate(ca_bundle=str(file)).ca_bundle, "rb") as bundle:
        assert bundle.read().endswith(pem[pem.index(b"-----BEGIN CERTIFICATE") :])
    assert make_gate(ca_bundle="").ca_bundle is None


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"ca_bundle": "absent.pem"}, "no readable file of PEM certificates"),
        ({"npm_registry": "registry.example"}, "must be an http"),
        ({"python_index": "https://me:token@index.example/simple"}, "holds a login"),
    ],
)
async def test_a_bad_setting_is_named(make_gate, setting, message):
    with pytest.raises(InvalidInput, match=message):
        make_gate(**setting)
