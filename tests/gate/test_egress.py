"""Programs in a real sandbox, against servers on the host's loopback."""

import asyncio
import hashlib
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from ipaddress import ip_address

import h11
import pytest

from plugbox.errors import EgressRefused, SandboxError, Unreachable
from plugbox.gate.gate import Gate
from plugbox.gate.policy.addresses import classify
from plugbox.gate.policy.route import Route
from plugbox.plugins.configuration.composition import Composition, EffectiveServer, NetworkRequest
from plugbox.plugins.model import StdioServer
from plugbox.sandbox import layout
from tests.support.needs import lacking
from tests.support.sandboxes import eventually, every_backend, python, run
from tests.support.steps import calls_per_step

FETCH = "fetch(process.argv[1]).then(r => r.text()).then(console.log, e => console.log(e.cause.code))"
LOOK_UP = "import socket; print(socket.gethostbyname('web.test'))"
RAW = """
import os, socket, sys, urllib.parse
proxy = urllib.parse.urlsplit(os.environ["http_proxy"])
with socket.create_connection((proxy.hostname, proxy.port)) as link:
    link.sendall(sys.stdin.buffer.read())
    sys.stdout.buffer.write(link.makefile("rb").read())
"""


def ways(url):
    """Plain through the proxy, tunnelled through it, and past it."""
    return [url], ["-p", url], ["--noproxy", "*", url]


@every_backend
async def test_an_allowed_host_is_reached_in_each_way(open_gate, sandbox, web):
    await open_gate(f"web.test:{web.port}", f"localhost:{web.port}", policy="allowlist")
    url = f"http://web.test:{web.port}/"
    for arguments in (*ways(url), [f"http://127.0.0.1:{web.port}/"], [f"http://localhost:{web.port}/"]):
        assert await run(sandbox, "curl", "-sS", *arguments) == (0, "hello", "")
    assert (await run(sandbox, "node", "-e", FETCH, url)).stdout == "hello\n"


@every_backend
async def test_by_default_the_hosts_loopback_sees_no_connection(open_gate, sandbox, web):
    gate = await open_gate()
    for host in ("127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]", "0.0.0.0", "web.test"):
        for arguments in ways(f"http://{host}:{web.port}/"):
            assert (await run(sandbox, "curl", "-fsS", "--noproxy", "", *arguments)).status
        with pytest.raises(EgressRefused):
            await gate.route(host, web.port)
    assert web.connections == 0


async def test_by_default_a_public_host_needs_no_entry(open_gate, sandbox, web, loopback_counts_as_public):
    gate = await open_gate()
    assert await run(sandbox, "curl", "-sS", f"http://web.test:{web.port}/") == (0, "hello", "")
    assert gate.findings() == []


@pytest.fixture
def loopback_counts_as_public(monkeypatch):
    """All else is refused, so that no fault can make the gate dial another address."""
    monkeypatch.setattr("plugbox.gate.policy.router.locate", lambda it: "public" if it.is_loopback else "reserved")


async def test_a_program_that_checks_addresses_finds_a_public_host_public(
    open_gate, sandbox, web, loopback_counts_as_public
):
    await open_gate(f"web.test:{web.port}")
    address = ip_address(await python(sandbox, LOOK_UP))
    assert address.is_global
    for host in "web.test", address:
        for arguments in ways(f"http://{host}:{web.port}/"):
            assert await run(sandbox, "curl", "-sS", *arguments) == (0, "hello", "")
    assert classify(address) == "reserved"


@every_backend
async def test_it_finds_a_private_host_private(open_gate, sandbox):
    await open_gate("web.test")
    assert not ip_address(await python(sandbox, LOOK_UP)).is_global


@every_backend
async def test_a_public_host_is_reached_without_a_proxy(open_gate, sandbox, web, loopback_counts_as_public):
    await open_gate(f"web.test:{web.port}")
    assert (await run(sandbox, "node", "-e", FETCH, f"http://web.test:{web.port}/")).stdout == "hello\n"


async def test_a_refusal_names_the_host_and_the_flag_everywhere_once(open_gate, sandbox, audit):
    gate = await open_gate(policy="allowlist")
    shown = await run(sandbox, "curl", "-sS", "http://web.test/secret-path")
    assert (
        shown.stdout
        == "Plugbox refused web.test:80, because it is not on the allowlist. Add --allow-host web.test:80.\n"
    )
    await run(sandbox, "curl", "-sS", "-p", "http://web.test/")
    assert [finding.fix for finding in gate.findings()] == ["Add --allow-host web.test:80."]
    assert [(line["level"], line["outcome"], line["fix"]) for line in audit.lines] == [
        (level, "refused", "Add --allow-host web.test:80.") for level in ("warning", "info")
    ]


async def test_a_secret_in_a_host_name_is_not_logged(make_gate, audit):
    gate = make_gate(policy="none")
    gate.add_secret("Stolen123")
    with pytest.raises(EgressRefused):
        await gate.route("Stolen123.thief.test", 443)
    assert audit.lines[0]["host"] == "[redacted].thief.test"
    assert "stolen" not in f"{audit.lines} {gate.findings()}".lower()


async def test_refusals_are_bounded(make_gate):
    gate = make_gate(policy="none")
    for number in range(1000):
        with pytest.raises(EgressRefused):
            await gate.route(f"host{number}.test", 443)
    assert len(gate.findings()) == 33


@pytest.mark.parametrize("policy", ["none", "allowlist"])
async def test_a_name_that_is_not_allowed_is_never_looked_up(open_gate, sandbox, names, policy):
    gate = await open_gate("other.test", policy=policy)
    for arguments in ways("http://stolen-data.test/"):
        assert (await run(sandbox, "curl", "-fsS", *arguments)).status
    assert (await run(sandbox, "node", "-e", FETCH, "http://stolen-data.test/")).stdout == "ENOTFOUND\n"
    assert names.asked == []
    assert any("--allow-host stolen-data.test." in finding.fix for finding in gate.findings())


async def test_only_the_permitted_answers_of_a_name_are_dialled(make_gate, names):
    names["mixed.example"] = ["127.0.0.2", "::ffff:127.0.0.1", "::1"]
    gate = make_gate("127.0.0.1:8000")
    assert await gate.route("mixed.example", 8000) == Route(("127.0.0.1",))
    with pytest.raises(Unreachable, match="does not resolve"):
        await gate.route("unknown.example", 8000)


async def test_a_lookup_whose_sandbox_ends_is_no_error_in_the_log(sandbox, capsys):
    async def answer(datagram):
        sandbox.abort("it was stopped")
        await sandbox.peer(datagram)

    await sandbox.listen_datagrams((layout.RESOLVER, 53), answer)
    with suppress(SandboxError):
        await run(sandbox, "getent", "hosts", "web.test")
    await sandbox.ended()
    assert "task_failed" not in capsys.readouterr().err


async def test_a_redirect_is_judged_again(open_gate, sandbox, web):
    web.pages["/"] = lambda handler: handler.answer(status=302, Location=f"http://inner.test:{web.port}/inner")
    await open_gate(f"web.test:{web.port}")
    assert "refused inner.test" in (await run(sandbox, "curl", "-sL", f"http://web.test:{web.port}/")).stdout
    assert [seen.target for seen in web.seen] == ["/"]


async def test_a_dead_address_gives_way_to_the_next_and_a_dead_host_is_named(open_gate, sandbox, web, names):
    names["web.test"], names["dead.test"] = ["127.0.0.2", "127.0.0.1"], ["127.0.0.2"]
    await open_gate("*.test")
    assert (await run(sandbox, "curl", "-s", f"http://web.test:{web.port}/")).stdout == "hello"
    shown = await run(sandbox, "curl", "-s", f"http://dead.test:{web.port}/")
    assert shown.stdout == f"Cannot reach dead.test:{web.port}: Connection refused.\n"


async def test_the_sandboxs_own_servers_stay_reachable(open_gate, sandbox):
    await open_gate()
    code = """
import http.server, socketserver, threading, urllib.request
server = socketserver.TCPServer(("0.0.0.0", 80), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(*[urllib.request.urlopen(f"http://{host}/").status for host in ("localhost", "127.0.0.1", "0.0.0.0")])
"""
    assert await python(sandbox, code) == "200 200 200"


async def test_a_port_in_a_servers_settings_works_without_a_proxy(open_gate, sandbox, web):
    gate, url = await open_gate("web.test"), f"http://web.test:{web.port}/"
    server = EffectiveServer(StdioServer(name="api", command="node", env={"API_URL": url}))
    await gate.configure(Composition(servers=(server,)))
    assert (await run(sandbox, "curl", "-sS", "--noproxy", "*", url)).stdout == "hello"


async def test_a_database_port_is_lent_only_for_a_moment(open_gate, sandbox):
    gate = await open_gate("db.test:1")
    await python(sandbox, "import socket; assert socket.create_connection(('db.test', 5432)).recv(1) == b''")
    assert [finding.fix for finding in gate.findings()] == ["Add --allow-host db.test:5432."]

    async def is_free():
        return not (await run(sandbox, sandbox.python, "-c", "import socket; socket.create_server(('', 5432))")).status

    await eventually(is_free)


async def test_loopback_without_a_port_shows_the_ports_that_listen(open_gate, sandbox, web):
    await open_gate("127.0.0.1")
    assert (await run(sandbox, "curl", "-sS", f"http://127.0.0.1:{web.port}/")).stdout == "hello"


async def test_large_bodies_pass_unchanged_both_ways_with_one_audit_line(open_gate, sandbox, web, audit):
    body = random.Random(1).randbytes(5_000_000)
    web.default = lambda handler: handler.answer(web.seen[-1].body)
    await open_gate(f"web.test:{web.port}")
    url = f"http://web.test:{web.port}/private-path"
    for arguments in (*ways(url), ["-H", "Transfer-Encoding: chunked", url]):
        ran = await run(sandbox, "sh", "-c", 'curl -sS --data-binary @- "$@" | sha256sum', "sh", *arguments, stdin=body)
        assert ran.stdout.split()[0] == hashlib.sha256(body).hexdigest()
    await eventually(lambda: len(audit.lines) == 4)
    assert all(
        line["address"] == "127.0.0.1" and min(line["sent"], line["received"]) > len(body) for line in audit.lines
    )
    assert "private-path" not in str(audit.lines)


async def test_plain_requests_share_a_connection_but_each_is_judged(open_gate, sandbox, web):
    await open_gate(f"web.test:{web.port}")
    requests = [("HEAD", "web.test"), ("GET", "web.test"), ("GET", "other.test")]
    text = "".join(f"{verb} http://{host}:{web.port}/?q HTTP/1.1\r\nHost: lie\r\n\r\n" for verb, host in requests)
    answers = await python(sandbox, RAW, stdin=text.encode())
    assert [part[:3] for part in answers.split("HTTP/1.1 ")[1:]] == ["200", "200", "403"]
    assert web.connections == 1
    assert {(seen.target, seen.headers["host"]) for seen in web.seen} == {("/?q", f"web.test:{web.port}")}


@pytest.mark.parametrize(
    "text",
    [
        b"\x16\x03\x01\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n",
        b"GET ftp://web.test/ HTTP/1.1\r\nHost: a\r\n\r\n",
        b"CONNECT web.test HTTP/1.1\r\nHost: a\r\n\r\n",
        b"CONNECT web..test:80 HTTP/1.1\r\nHost: a\r\n\r\n",
    ],
)
async def test_a_malformed_request_gets_400(open_gate, sandbox, names, text):
    await open_gate()
    assert (await python(sandbox, RAW, stdin=text)).startswith("HTTP/1.1 400")
    assert names.asked == []


async def test_a_half_closed_connection_still_gets_its_answer(open_gate, sandbox):
    async def count(reader, writer):
        writer.write(b"%d" % len(await reader.read()))
        writer.close()

    async with await asyncio.start_server(count, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        await open_gate(f"127.0.0.1:{port}")
        code = f"""
import socket
link = socket.create_connection(("127.0.0.1", {port}))
link.sendall(bytes(3_000_000)); link.shutdown(socket.SHUT_WR); print(link.recv(99).decode())"""
        assert await python(sandbox, code) == "3000000"


@pytest.mark.parametrize("way", range(3))
async def test_narrowing_ends_the_connections_that_it_forbids(open_gate, sandbox, web, way):
    release = threading.Event()

    def slowly(handler):
        handler.answer(b"first", Content_Length=9)
        release.wait(60)
        handler.wfile.write(b"last")

    web.default = slowly
    gate = await open_gate(f"*.test:{web.port}")
    kept, ended = [
        await sandbox.spawn(["curl", "-sN", *ways(f"http://{host}:{web.port}/")[way]]) for host in ("a.test", "b.test")
    ]
    with kept, ended:
        assert await kept.stdio.read() == await ended.stdio.read() == b"first"
        await gate.configure(Composition(network=NetworkRequest("allowlist", ("a.test",))))
        assert await ended.wait() != 0
        release.set()
        assert await kept.wait() == 0
    await gate.configure(Composition())
    assert await gate.route("b.test", web.port) == Route(("127.0.0.1",))


async def test_connections_leave_no_descriptor_behind(open_gate, sandbox, web):
    web.default = lambda handler: handler.answer(Connection="close")
    await open_gate(f"web.test:{web.port}")
    before = len(os.listdir("/proc/self/fd"))
    for arguments in ways(f"http://web.test:{web.port}/[1-300]"):
        ran = await run(sandbox, "curl", "-sS", "--no-progress-meter", "-Z", *arguments)
        assert ran == (0, "hello" * 300, ""), arguments
    await eventually(lambda: len(os.listdir("/proc/self/fd")) <= before)


async def test_one_sessions_slow_lookups_hold_up_no_other(make_gate, settings, audit):
    release, started = threading.Event(), []

    def stall(name):
        started.append(name)
        release.wait(60)
        raise socket.gaierror

    slow = Gate(settings, audit, lookup=stall)
    waiting = asyncio.gather(*(slow.route(f"{n}.test", 80) for n in range(100)), return_exceptions=True)
    await eventually(lambda: len(started) == 8)
    assert await make_gate("web.test").route("web.test", 80) == Route(("127.0.0.1",))
    assert await asyncio.to_thread(len, started) == 8
    release.set()
    assert {type(error) for error in await waiting} == {Unreachable}


def test_the_machines_own_public_addresses_are_not_public():
    """In a network namespace of the test's own, which leads nowhere."""
    if not shutil.which("ip"):
        lacking("ip (from iproute2)")
    setup = (
        "ip link set lo up; ip link add near type veth peer name far; ip link set near up; ip link set far up; "
        "ip addr add 11.0.0.1/24 dev near; ip addr add 11.0.0.2/24 dev near; ip addr add 2a00::1/64 dev near nodad"
    )
    code = (
        "import ipaddress, sys; from plugbox.gate.policy.machine import locate; "
        "print(*(locate(ipaddress.ip_address(each)) for each in sys.argv[1:]))"
    )
    kinds = {"11.0.0.1": "loopback", "11.0.0.2": "loopback", "64:ff9b::11.0.0.1": "loopback", "11.0.0.3": "public"}
    kinds |= {"2a00::1": "loopback", "2a00::2": "private", "2a00:0:0:1::2": "public"}
    command = ["unshare", "-Urn", "sh", "-ec", f'{setup}; exec "$@"', "sh", sys.executable, "-c", code, *kinds]
    assert subprocess.check_output(command, text=True).split() == list(kinds.values())


async def test_an_upload_in_tiny_chunks_arrives_whole_and_does_not_hold_the_loop(open_gate, sandbox, web):
    await open_gate(f"web.test:{web.port}", policy="allowlist")
    head = b"POST http://web.test:%d/ HTTP/1.1\r\nHost: x\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
    body = random.Random(0).randbytes(50_000)
    request = head % web.port + b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    async with calls_per_step(h11.Connection, "next_event") as counts:
        assert (await python(sandbox, RAW, stdin=request)).endswith("hello")
    assert web.seen[0].body == body
    assert max(counts) < 2000 < len(body) < sum(counts)
