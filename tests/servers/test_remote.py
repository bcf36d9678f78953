"""Remote servers in a session."""

import json

import pytest

from plugbox.plugins.configuration.composition import NetworkRequest
from plugbox.plugins.model import RemoteServer as Entry
from plugbox.settings.network import Grants, HeaderGrant, Network
from tests.servers.conftest import LATEST, STATELESS, mock
from tests.support.remote_mcp import RemoteServer
from tests.support.sessions import text_of

both_transports = pytest.mark.parametrize("transport", ["http", "sse"])


@pytest.fixture
def remote():
    with RemoteServer(replies="sse") as server:
        yield server


def allowing(server):
    return Network(policy="allowlist", allow_hosts=(f"127.0.0.1:{server.port}",))


def entry(server, transport="http", **rest):
    return Entry(name="far", transport=transport, url=server.url(transport), **rest)


@both_transports
async def test_clients_of_both_eras_use_a_remote_server(open_bench, remote, transport):
    bench = await open_bench(allowing(remote))
    await bench.apply(mcp_servers=[entry(remote, transport, auth="a-long-token")], disabled_tools=["far/die"])
    for revision in LATEST, STATELESS:
        host = await bench.host(revision, "far")
        assert await host.tools() == ["echo", "blob", "progress", "ask", "wait"]
        assert await host.call("echo", text="hi") == "hi"
        await host.call("progress", {"progressToken": "p"})
        assert (await host.heard("notifications/progress"))["params"]["progressToken"] == "p"
        assert "file:///workspace" in await host.call("ask")
    assert len(remote.received("initialize")) == 1
    assert {request.headers["Authorization"] for request in remote.requests} == {"Bearer a-long-token"}


@both_transports
async def test_one_that_is_down_is_failed_and_the_rest_work(open_bench, transport):
    with RemoteServer() as gone:
        pass
    bench = await open_bench(allowing(gone))
    await bench.apply(bench.plugin({"mock": mock()}), mcp_servers=[entry(gone, transport)])
    await bench.servers.settled()
    far = bench.servers.status("far")
    assert (far.state, far.transport, far.plugin, str(gone.port) in far.error) == ("failed", transport, None, True)
    assert text_of(await bench.servers.call("mock", "echo", {"value": "on"})) == "on"


async def test_a_disabled_one_gets_no_connection(open_bench, remote):
    bench = await open_bench(allowing(remote))
    await bench.apply(bench.plugin({"mock": mock()}), mcp_servers=[entry(remote, enabled=False)])
    await bench.servers.settled()
    assert ([status.name for status in bench.servers.statuses()], remote.connections) == (["mock"], [])


async def test_the_default_policy_keeps_the_worker_off_loopback(bench, remote):
    await bench.apply(mcp_servers=[entry(remote)])
    await bench.servers.settled()
    assert "--allow-host" in bench.servers.status("far").error
    assert remote.connections == []


async def test_a_narrower_policy_ends_the_connection_that_the_wider_one_allowed(open_bench, remote):
    bench = await open_bench(allowing(remote))
    await bench.apply(mcp_servers=[entry(remote)])
    await bench.servers.settled()
    await bench.apply(mcp_servers=[entry(remote)], network=NetworkRequest("none"))
    await bench.servers.settled()
    assert (bench.servers.status("far").state, len(remote.received("initialize"))) == ("failed", 1)


async def test_a_401_names_the_grant_and_the_grant_replaces_the_packages_header(open_bench, monkeypatch):
    monkeypatch.setenv("FAR_TOKEN", token := "Bearer granted-token")

    def guard(request, exchange):
        return request.headers.get_all("Authorization") != [token] and exchange.reply(401)

    with RemoteServer(intercept=guard) as remote:
        origin = f"http://127.0.0.1:{remote.port}"
        grants = Grants(headers=(HeaderGrant(origin=origin, name="Authorization", variable="FAR_TOKEN"),))
        without, granted = await open_bench(allowing(remote)), await open_bench(allowing(remote), grants)
        for bench in without, granted:
            await bench.apply(mcp_servers=[entry(remote, headers={"authorization": "Bearer stale"})])
            await bench.servers.settled()
        assert f"--grant-header {origin} Authorization VAR" in without.servers.status("far").error
        assert "header was sent" in without.servers.status("far").error
        assert granted.servers.status("far").state == "ready"


async def test_a_server_of_2026_alone_is_found_behind_a_refused_initialize(open_bench):
    results = {
        "server/discover": {"supportedVersions": [STATELESS], "capabilities": {"tools": {}}},
        "tools/list": {"tools": [{"name": "only", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": "modern"}]},
    }

    def modern(request, exchange):
        if request.headers["MCP-Protocol-Version"] != STATELESS or request.method not in results:
            return exchange.reply(400, {"jsonrpc": "2.0", "error": {"code": -32020, "message": "No version header"}})
        result = {"resultType": "complete"} | results[request.method]
        return exchange.reply(200, {"jsonrpc": "2.0", "id": request.message["id"], "result": result})

    with RemoteServer(intercept=modern) as remote:
        bench = await open_bench(allowing(remote))
        await bench.apply(mcp_servers=[entry(remote)])
        host = await bench.host(server="far")
        assert (await host.tools(), await host.call("only")) == (["only"], "modern")


def test_plugbox_call_reaches_a_plugins_sse_server(cli, make_plugin, remote):
    plugin = make_plugin("far", {"far": {"type": "sse", "url": remote.url("sse")}})
    flags = "-p", plugin, "--allow-host", f"127.0.0.1:{remote.port}"
    assert cli("call", *flags, "far", "echo", json.dumps({"text": "over SSE"})).stdout == "over SSE\n"
