"""A session has one plan, which is applied whole or not at all, and which outlasts its sandbox."""

import asyncio
import gc
import json
from contextlib import closing

import pytest
from msgspec.structs import replace

from plugbox import Configuration, Network, NetworkRequest, Runner, compose, load
from plugbox.errors import InvalidInput, PlugboxError, PluginConflict, SessionBusy
from plugbox.plugins.model import Preferences, SharedFolder
from plugbox.sessions.bindings import Bindings
from tests.gate.servers import Web
from tests.sessions.archives import shell
from tests.support.sessions import NOTES, text_of

FETCH = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], timeout=20)"


@pytest.fixture
def web():
    with Web() as server:
        yield server


@pytest.fixture
def settings(settings, web):
    return replace(settings, network=Network(policy="allowlist", allow_hosts=(f"127.0.0.1:{web.port}",), proxy=""))


@pytest.fixture
def offline(settings):
    return Configuration(plugins=[load(NOTES, settings=settings)], network=NetworkRequest("none"))


async def reaches(session, web):
    return (await session.exec(["python3", "-c", FETCH, f"http://127.0.0.1:{web.port}/"])).status == 0


async def test_a_stopped_session_keeps_its_plan_when_its_handle_is_collected(runner, offline, web, tmp_path):
    assert await reaches(await runner.open("open"), web)
    (tmp_path / "mine").touch()
    await (await runner.open("s", offline, workspace=tmp_path)).stop()
    gc.collect()
    session = await runner.get("s")
    assert not await reaches(session, web)
    assert text_of(await session.call("notes", "list")) == "No notes yet."
    assert await shell(session, "ls") == "mine"


async def test_a_later_runner_keeps_a_narrowed_network_until_it_gives_a_configuration(settings, offline, web):
    async with Runner(settings) as first:
        await first.open("s", offline)
    async with Runner(settings) as later:
        assert not await reaches(await later.get("s"), web)
        assert await reaches(await later.open("s"), web)
    async with Runner(settings) as last:
        assert await reaches(await last.get("s"), web)


async def test_each_opening_decides_the_workspace(runner, offline, tmp_path):
    (tmp_path / "mine").touch()
    session = await runner.open("s", workspace=tmp_path)
    await session.configure(offline)
    assert await shell(session, "ls") == "mine"
    async with session.using():
        with pytest.raises(SessionBusy, match="workspace"):
            await runner.open("s")
    assert await shell(await runner.open("s"), "ls") == ""
    assert await shell(await runner.open("s", workspace=tmp_path), "ls") == "mine"


async def test_a_plan_whose_package_cannot_be_written_changes_nothing(runner, settings, offline, web, make_plugin):
    session = await runner.open("s", offline)
    folder = make_plugin("changing", files={"big": "x" * (8 << 20)})
    wider = Configuration(plugins=[load(folder, settings=settings)])
    (folder / "big").write_text("y" * (8 << 20))
    with pytest.raises(PlugboxError):
        await runner.open("s", wider)
    assert not await reaches(session, web)
    assert [(server.name, server.state) for server in session.report().servers] == [("notes", "ready")]


async def test_a_plan_with_a_bad_host_changes_nothing(runner, offline):
    session = await runner.open("s", offline)
    with pytest.raises(InvalidInput, match="not a host"):
        await runner.open("s", Configuration(network=NetworkRequest("allowlist", ("https://a/b",))))
    assert text_of(await session.call("notes", "list")) == "No notes yet."


async def test_a_client_stays_connected_through_a_stop_and_its_request_starts_the_sandbox(runner, offline):
    session = await runner.open("s", offline)
    with closing(session.servers.connect("notes")) as client:
        for number in (1, 2):
            await session.stop()
            call = {"name": "add", "arguments": {"text": "x"}}
            client.send(json.dumps({"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": call}).encode())
            async with asyncio.timeout(60):
                while "id" not in (answer := json.loads(await client.receive())):
                    pass
            assert (text_of(answer["result"]), session.running) == (f"Saved note {number}.", True)


async def test_a_request_fails_with_the_cause_if_its_session_cannot_start(settings, offline):
    async with Runner(replace(settings, max_sessions=1)) as runner:
        session = await runner.open("s", offline)
        async with (await runner.open("other")).using():
            with pytest.raises(PlugboxError, match="sandboxes are busy"):
                await session.servers.call("notes", "list", {})
        assert text_of(await session.servers.call("notes", "list", {})) == "No notes yet."


def test_without_landlock_only_plugins_that_were_configured_together_share_a_session(make_plugin):
    a, b = (load(make_plugin(name)) for name in "ab")
    only_a, only_b, both = (compose(Configuration(plugins=plugins)) for plugins in ([a], [b], [a, b]))
    with pytest.raises(PluginConflict, match="`b` could read what `a` keeps"):
        Bindings().after(only_a).check_together(only_b, "s")
    Bindings().after(only_a).check_together(both, "s")
    Bindings().after(both).check_together(only_b, "s")


async def test_a_plugins_folders_are_mounted_whenever_its_plan_becomes_known(runner, make_plugin, tmp_path):
    (tmp_path / "kube").mkdir()
    (tmp_path / "kube/config").write_text("mine")
    plain = load(make_plugin("own"))
    shared = replace(
        plain, preferences=Preferences(folders=(SharedFolder(path=str(tmp_path / "kube"), read_only=True),))
    )

    async def reads(configuration):
        session = await runner.open("s", configuration)
        return (await session.exec(["cat", f"{tmp_path}/kube/config"], plugin="own")).stdout == b"mine"

    assert await reads(lambda: Configuration(plugins=[shared]))
    assert not await reads(Configuration(plugins=[plain]))
    assert await reads(Configuration(plugins=[shared]))
