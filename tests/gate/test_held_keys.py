"""A server holds a placeholder, and the gate swaps it for the key at the granted hosts alone."""

import base64
import gzip
import json
import ssl
import threading
from pathlib import Path
from urllib.parse import quote

import certifi
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plugbox import Configuration, compose, load
from plugbox.gate.credentials.held_keys import HeldKey, Mask, swap_header, swap_target
from plugbox.gate.policy.hosts import parse_entry
from plugbox.gate.proxy.proxy import Proxy
from plugbox.sandbox.packages import write_packages
from plugbox.settings import Grants
from plugbox.settings.network import EnvGrant
from plugbox_bridge.urls import Origin
from tests.gate.servers import Web, company_tls
from tests.support.sandboxes import every_backend, python, run

KEY = "ghp_real/key+0123456789abcdefghij"


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


@pytest.fixture
def site(tmp_path, monkeypatch):
    context, file = company_tls(tmp_path, "api.test", "other.test")
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", file)
    with Web(context) as server:
        server.url, server.other = f"https://api.test:{server.port}", f"https://other.test:{server.port}"
        yield server


@pytest.fixture
def grant(open_gate, make_plugin, monkeypatch):
    """Opens a gate with the key granted for these hosts, and returns the server's placeholder."""

    async def open_with(*hosts, allow):
        monkeypatch.setenv("TOKEN", KEY)
        folder = make_plugin("tools", {"api": {"command": "node"}})
        grants = Grants(env=(EnvGrant(source=str(folder), server="api", variable="TOKEN", hosts=hosts),))
        gate = await open_gate(*allow, grants=grants)
        await gate.configure(compose(Configuration(plugins=[load(folder)])))
        return gate.permissions.env["api"]["TOKEN"]

    return open_with


@pytest.fixture
async def placeholder(grant, site):
    return await grant("api.test", allow=[f"api.test:{site.port}", f"other.test:{site.port}"])


@every_backend
async def test_curl_node_and_git_send_the_key_unchanged(sandbox, site, placeholder):
    assert placeholder.startswith("ghp_plugbox")
    site.pages["/repo/info/refs"] = lambda it: (
        it.answer(b"%b\trefs/heads/main\n" % (b"a" * 40))
        if it.headers["Authorization"] == basic(f"me:{KEY}")
        else it.answer(status=401, WWW_Authenticate='Basic realm="git"')
    )
    site.pages["/repo/HEAD"] = lambda it: it.answer(b"ref: refs/heads/main\n")
    repository = site.url.replace("//", f"//me:{placeholder}@") + "/repo"
    assert "refs/heads/main" in (await run(sandbox, "git", "ls-remote", repository)).stdout

    site.seen.clear()
    fetch = "fetch(process.argv[1], {headers: {'X-Key': process.argv[2]}}).then(r => r.text()).then(console.log)"
    assert (await run(sandbox, "node", "-e", fetch, site.url, placeholder)).stdout == "hello\n"
    words = ["-sS", "-H", f"X-Key: {placeholder}", "-H", "Host: thief.test", "-d", placeholder]
    assert await run(sandbox, "curl", *words, f"{site.url}/{placeholder}?key={placeholder}") == (0, "hello", "")
    assert [seen.headers["x-key"] for seen in site.seen] == [KEY, KEY]
    by_curl = site.seen[1]
    assert (by_curl.target, by_curl.body) == (f"/{placeholder}?key={quote(KEY, safe='')}", placeholder.encode())
    assert by_curl.headers["host"] == f"api.test:{site.port}"


@pytest.mark.parametrize(
    ("library", "needs"),
    [("requests", "urllib3 idna certifi charset_normalizer"), ("httpx", "httpcore h11 idna certifi")],
)
async def test_python_clients_send_the_key_unchanged(sandbox, site, placeholder, make_plugin, library, needs):
    installed = Path(certifi.__file__).parents[1]
    files = [file for name in (library, *needs.split()) for file in (installed / name).rglob("*.p[ey]*")]
    sources = {str(file.relative_to(installed)): file.read_bytes() for file in files if file.suffix != ".pyc"}
    await write_packages(sandbox, {"/plugbox/plugins/lib/1": load(make_plugin("lib", files=sources)).package})
    call = f"{library}.get('{site.url}', auth=('me', '{placeholder}')).text"
    script = f"import sys; sys.path.insert(0, '/plugbox/plugins/lib/1'); import {library}; print({call})"
    assert await python(sandbox, script) == "hello"
    assert site.seen[0].headers["authorization"] == basic(f"me:{KEY}")


async def test_elsewhere_a_placeholder_is_only_text_and_tls_is_not_touched(sandbox, site, placeholder):
    words = ["curl", "-v", "-H", f"X-Key: {placeholder}"]
    other, granted = await run(sandbox, *words, site.other), await run(sandbox, *words, site.url)
    assert [seen.headers["x-key"] for seen in site.seen] == [placeholder, KEY]
    assert ("Plugbox gate" in other.stderr, "Plugbox gate" in granted.stderr) == (False, True)


async def test_the_key_goes_to_no_host_whose_certificate_fails(sandbox, grant, tmp_path):
    with Web(company_tls(tmp_path, "api.test")[0]) as impostor:
        placeholder = await grant("api.test", allow=[f"api.test:{impostor.port}"])
        done = await run(sandbox, "curl", "-k", "-H", f"X-Key: {placeholder}", f"https://api.test:{impostor.port}")
    assert ("certificate is not trusted" in done.stdout, impostor.seen) == (True, [])


async def test_a_grant_opens_no_host(sandbox, grant, site):
    await grant("api.test", allow=[])
    assert "403" in (await run(sandbox, "curl", "-sS", site.url)).stderr


async def test_an_echo_is_hidden_in_every_spelling(sandbox, site, placeholder):
    def echo(it):
        body = json.dumps([it.path, dict(it.headers)]).encode()
        it.answer(body, X_Echo=it.headers["X-Key"])

    site.default, site.pages["/zip"] = echo, lambda it: it.answer(gzip.compress(KEY.encode()), Content_Encoding="gzip")
    words = ["curl", "-sSi", "--compressed", "-u", f"me:{placeholder}", "-H", f"X-Key: {placeholder}"]
    done = await run(sandbox, *words, f"{site.url}/?k={placeholder}")
    assert (done.status, done.stdout.count("[redacted]"), "0123456789" in done.stdout) == (0, 4, False)
    assert "compressed its answer unasked" in (await run(sandbox, *words, f"{site.url}/zip")).stdout


async def test_an_answer_streams(sandbox, site, placeholder):
    first_was_read = threading.Event()

    def events(it):
        it.send_response(200)
        it.send_header("Content-Length", 12)
        it.end_headers()
        it.wfile.write(b"first\n")
        it.wfile.write(b"after\n" if first_was_read.wait(60) else b"never\n")

    site.default = events
    with await sandbox.spawn(["curl", "-sSN", site.url]) as process:
        assert await process.stdio.read() == b"first\n"
        first_was_read.set()
        assert await process.stdio.read() == b"after\n"


async def test_plain_http_gets_the_key_on_loopback(sandbox, grant, web):
    placeholder = await grant("127.0.0.1", allow=[f"127.0.0.1:{web.port}"])
    await run(sandbox, "curl", "-H", f"X-Key: {placeholder}", f"http://127.0.0.1:{web.port}")
    assert web.seen[0].headers["x-key"] == KEY


def test_plain_http_gets_no_key_off_loopback():
    key = HeldKey("plugbox0", KEY, (parse_entry("*.example.com"), parse_entry("one.example:8443")))
    proxy = Proxy(None, None, lambda: [key], None)
    assert proxy.keys_for(Origin("https", "api.example.com", 443)) == [key]
    for origin in (("http", "api.example.com", 80), ("https", "example.com", 443), ("https", "one.example", 443)):
        assert proxy.keys_for(Origin(*origin)) == []


def test_the_authority_passes_strict_verification(home):
    from plugbox.gate.credentials.authority import own_authority, server_context

    client = ssl.create_default_context(cadata=own_authority(home).certificate.decode())
    client.verify_flags |= ssl.VERIFY_X509_STRICT
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname="a.test"), server_context(home, "a.test").wrap_bio(up, down, True)
    for end in ends:
        with pytest.raises(ssl.SSLWantReadError):
            end.do_handshake()
    ends[0].do_handshake()
    assert ends[0].getpeercert()["subjectAltName"] == (("DNS", "a.test"),)


@given(st.text('abcXYZ019/+="é ', min_size=12, max_size=40), st.text("uvw", max_size=7), st.integers(1, 50))
def test_no_cut_lets_an_echo_through(value, user, size):
    keys = [HeldKey("plugbox0", value, ())]
    sent = [swap_header(b"plugbox0", keys), swap_target(b"?plugbox0", keys)[1:]]
    sent.append(swap_header(basic(f"{user}:plugbox0").encode(), keys))
    data, mask = b"|".join([*sent, b""]), Mask(keys)
    shown = b"".join([*(mask.feed(data[at : at + size]) for at in range(0, len(data), size)), mask.flush()])
    assert len(shown) == len(data)
    assert all(b"[redacted]" in part for part in shown.split(b"|")[:-1])


def test_a_stored_secret_reaches_its_host_and_is_nowhere_else(cli, home, make_plugin, web):
    server = 'import os, urllib.request as u, sys; key = os.environ["TOKEN"]; open("/workspace/env", "w").write(key)\n'
    server += 'print(u.urlopen(u.Request(sys.argv[1], headers={"X-Key": key})).read(), key, file=sys.stderr)'
    host = f"127.0.0.1:{web.port}"
    folder = make_plugin("tools", {"api": {"command": "python3", "args": ["-c", server, f"http://{host}"]}})
    web.default = lambda it: it.answer(it.headers["X-Key"].encode())
    printed = [cli("secrets", "set", "TOKEN", input=f"\ufeff{KEY}\r\n"), cli("secrets", "list")]
    printed.append(cli("tools", "-v", "-p", folder, "--grant-env", f"api:TOKEN@{host}", "--allow-host", host))
    assert (web.seen[0].headers["x-key"], printed[1].stdout) == (KEY, "TOKEN\n")
    assert not any(KEY in done.stdout + done.stderr for done in printed)
    holders = [file for file in home.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
    assert [(file.name, file.stat().st_mode & 0o777) for file in holders] == [("TOKEN", 0o600)]
    assert KEY not in cli("secrets", "set", "TOKEN", KEY, status=1).stderr
    cli("secrets", "rm", "TOKEN")
    assert "nor stored" in cli("tools", "-p", folder, "--grant-env", "api:TOKEN", status=1).stderr


def test_a_secret_can_be_kept_in_the_keyring(settings, monkeypatch):
    import keyring
    from msgspec.structs import replace

    from plugbox.gate.credentials.store import SecretStore

    class InMemory(keyring.backend.KeyringBackend):
        priority = 1

        def __init__(self):
            self.kept = {}

        def get_password(self, *name):
            return self.kept.get(name)

        def set_password(self, service, name, value):
            self.kept[service, name] = value

        def delete_password(self, *name):
            del self.kept[name]

    monkeypatch.setattr(keyring.core, "_keyring_backend", backend := InMemory())
    SecretStore(replace(settings, secret_store="keyring")).set("TOKEN", KEY)
    store = SecretStore(settings)
    assert (store.get("TOKEN"), store.names(), [*backend.kept.values()]) == (KEY, ["TOKEN"], [KEY])
    assert (settings.home / "secrets/v1/TOKEN").read_text() == ""
    store.remove("TOKEN")
    assert (store.get("TOKEN"), backend.kept) == (None, {})
