"""Spare sandboxes, with the servers of a recent plan already running."""

import os

import pytest
from msgspec.structs import replace

from plugbox import Configuration, NetworkRequest, RemoteServer, Runner, load
from plugbox.servers.logs import read_log
from tests.gate.servers import Web
from tests.sessions.archives import shell
from tests.support.sandboxes import eventually, every_backend, with_limits
from tests.support.sessions import NOTES, text_of


@pytest.fixture
def notes(settings):
    return Configuration(plugins=[load(NOTES, settings=settings)])


@pytest.fixture
async def runner(settings):
    async with Runner(replace(settings, pool_size=2)) as runner:
        await runner.warmed()
        yield runner
        for record in await runner.sessions():
            await runner.remove(record.id)


async def is_ready_at_once(runner, session_id, configuration):
    await runner.warmed()
    session = await runner.open(session_id, configuration, wait=False)
    return session.report().servers[0].state == "ready"


def spares(settings):
    return set(os.listdir(settings.home / "pool" / settings.sandbox))


@every_backend
async def test_a_plan_seen_before_finds_its_servers_running_and_no_data_of_another(runner, notes):
    assert not await is_ready_at_once(runner, "first", notes)
    for name in ("second", "third"):
        assert await is_ready_at_once(runner, name, notes)
        session = await runner.get(name)
        assert text_of(await session.call("notes", "add", {"text": name})) == "Saved note 1."
        await session.stop()
        assert text_of(await session.call("notes", "list")) == name
    await runner.warmed()
    assert len(spares(runner.settings)) == 2


async def test_a_spare_serves_no_other_tenant_network_or_workspace(runner, notes, tmp_path):
    await runner.open("first", notes)
    assert not await is_ready_at_once(runner, "s@acme", notes)
    assert not await is_ready_at_once(runner, "offline@acme", replace(notes, network=NetworkRequest("none")))
    await runner.open("again", notes)
    await runner.warmed()
    (tmp_path / "mine").touch()
    assert await shell(await runner.open("project", notes, workspace=tmp_path), "ls") == "mine"
    assert await shell(await runner.open("empty"), "find /plugbox -name server.py") == ""


async def test_a_spare_takes_the_sessions_disabled_tools_and_log(runner, settings, make_plugin):
    server = {"command": "sh", "args": ["-c", "echo early words >&2; exec python3 server.py notes"]}
    files = {"server.py": (NOTES / "server.py").read_text()}
    plugin = load(make_plugin("loud", {"loud": server}, files), settings=settings)
    await runner.open("first", Configuration(plugins=[plugin]))
    assert await is_ready_at_once(runner, "second", Configuration(plugins=[plugin], disabled_tools=["add"]))
    session = await runner.get("second")
    assert list(session.report().servers[0].tools) == ["list"]
    await session.stop()
    assert "early words" in read_log(session.folder / "logs", "loud")


async def test_a_spare_dials_no_remote_server(settings, notes):
    with Web() as web:
        network = replace(settings.network, allow_hosts=(f"127.0.0.1:{web.port}",))
        remote = RemoteServer(name="remote", url=f"http://127.0.0.1:{web.port}/", auth="one-users-token")
        async with Runner(replace(settings, pool_size=1, network=network)) as runner:
            await (await runner.open("s", replace(notes, mcp_servers=[remote]))).stop()
            seen = len(web.seen)
            await runner.warmed()
            assert len(web.seen) == seen > 0


async def test_a_spare_for_a_plan_that_is_no_longer_used_gives_way_to_an_empty_one(settings, notes):
    async with Runner(replace(with_limits(settings, idle_seconds=1.5), pool_size=1)) as runner:
        await runner.open("first", notes)
        await runner.warmed()
        before = spares(settings)
        await eventually(lambda: len(now := spares(settings)) == 1 and now != before)
        assert not await is_ready_at_once(runner, "late", notes)
