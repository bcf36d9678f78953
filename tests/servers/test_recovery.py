"""A server that has failed, or waits for a login, comes up once the cause has gone."""

import asyncio

import pytest

from plugbox.errors import LoginRequired, ServerFailed
from plugbox.relay import hub
from plugbox.servers import supervisor
from plugbox.servers.logs import read_log
from plugbox.servers.set import ServerSet
from tests.servers.conftest import shell
from tests.servers.test_hub import connect
from tests.servers.test_remote import allowing, entry
from tests.support.remote_mcp import RemoteServer
from tests.support.sandboxes import eventually, run
from tests.support.sessions import text_of


async def test_a_request_starts_a_failed_server_again_but_not_too_often(bench, monkeypatch):
    monkeypatch.setattr(supervisor, "RETRY_SECONDS", 1)
    status = await bench.run(shell("[ -e /tmp/fixed ] && exec python3 -IS mock.py 2025-11-25; exit 9"))
    for _ in range(20):
        with pytest.raises(ServerFailed, match="status 9"):
            await bench.servers.call("mock", "echo", {})
    assert (status.state, read_log(bench.logs, "mock").count("Stopped")) == ("failed", 1)
    await run(bench.sandbox, "touch", "/tmp/fixed")

    async def answers():
        return "result" in await bench.stranger().request("tools/call", {"name": "echo"})

    await eventually(answers)


@pytest.mark.parametrize("asks", [True, False])
async def test_a_server_that_needs_a_login_comes_up_when_there_is_one(bench, monkeypatch, asks):
    logins, usual = [], ServerSet._open

    async def opener(*arguments):
        if not logins:
            raise LoginRequired("it needs `plugbox login mock`.", lambda: bool(logins))
        return await usual(*arguments)

    monkeypatch.setattr(ServerSet, "_open", opener)
    assert (await bench.run()).state == "needs_login"
    with pytest.raises(ServerFailed, match="plugbox login mock"):
        await bench.servers.call("mock", "echo", {})
    host = await bench.host()
    assert ("plugbox login mock" in host.greeting["instructions"], await host.tools()) == (True, [])
    logins.append("stored")
    if not asks:
        await asyncio.wait_for(bench.servers.changed(), 30)
    assert text_of(await bench.servers.call("mock", "echo", {"value": "in"})) == "in"
    await host.heard("notifications/tools/list_changed")
    assert "echo" in await host.tools()


@pytest.mark.parametrize("through_hub", [False, True])
async def test_a_remote_server_that_listens_only_later_is_dialled_again(open_bench, monkeypatch, through_hub):
    monkeypatch.setattr(supervisor, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr(hub, "RETRY_SECONDS", (0.2, 0.2))
    with RemoteServer() as gone:
        pass
    bench = await open_bench(allowing(gone))
    await bench.apply(mcp_servers=[entry(gone)])
    await bench.servers.settled()
    assert bench.servers.status("far").state == "failed"
    if through_hub:
        host = await connect(bench)
        assert await host.tools() == []

    async def answers():
        return "result" in await bench.stranger(server="far").request(
            "tools/call", {"name": "echo", "arguments": {"text": ""}}
        )

    with RemoteServer(port=gone.port):
        if through_hub:
            await host.heard("notifications/tools/list_changed")
            assert "far__echo" in await host.tools()
        await eventually(answers)
