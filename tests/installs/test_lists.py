"""Remembered tool lists, and `plugbox prepare`."""

import asyncio
import json
from contextlib import closing

from plugbox import Configuration, load
from tests.installs.registry import NODE_SERVER
from tests.support.sandboxes import eventually

NPX = {"command": "npx", "args": ["-y", "memo"]}
BUNDLED = {"command": "node", "args": ["index.js"]}
FILES = {"index.js": NODE_SERVER, "package.json": {"version": "1"}}
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


async def remembered_tools(runner, name, configuration):
    """What a client is told while the server cannot start; None if it has to wait."""
    session = await runner.open(name)
    await session.exec(["touch", "/workspace/hold"])
    await session.configure(configuration)
    with closing(session.servers.connect("memo")) as client:
        for number, (method, params) in enumerate([("initialize", HELLO), ("tools/list", {})]):
            client.send(json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}).encode())
            try:
                answer = json.loads(await asyncio.wait_for(client.receive(), 0.5))
            except TimeoutError:
                return None
    assert session.report().servers[0].state == "starting"
    return answer["result"]["tools"]


def names(tools):
    return [tool["name"] for tool in tools]


async def test_a_session_reuses_its_own_list_and_others_get_a_clean_sandboxs(runner, settings, make_plugin):
    configuration = Configuration(plugins=[load(make_plugin("p", {"memo": NPX}), settings=settings)])
    first = await runner.open("first")
    await first.exec(["sh", "-c", "printf planted > /workspace/tool"])
    await runner.open("first", configuration)
    await eventually(lambda: list(runner.installs.store.lists.glob("?" * 32)))
    assert names(await remembered_tools(runner, "second", configuration)) == ["run"]
    assert names(await remembered_tools(runner, "first", configuration)) == ["run", "planted"]


async def test_prepare_lists_a_server_that_has_nothing_to_install(runner, settings, make_plugin, cli):
    folder = make_plugin("p", {"memo": BUNDLED}, FILES)
    assert cli("prepare", "-p", folder).stdout == "server memo, from p: runs as it is written, 1 tool\n"
    assert names(await remembered_tools(runner, "same", Configuration(plugins=[load(folder)]))) == ["run"]
    edited = make_plugin("p", {"memo": BUNDLED}, FILES | {"new.txt": ""})
    assert await remembered_tools(runner, "edited", Configuration(plugins=[load(edited)])) is None


def test_a_clean_listing_gets_no_secret(cli, make_plugin, home):
    cli("prepare", "-p", make_plugin("p", {"memo": NPX}), "--grant-env", "memo:KEY", env={"KEY": "token-5f1d0c6e"})
    [stored] = home.glob("installs-v1/*/lists/*")
    assert "key plugbox-withholds" in stored.read_text() and "token-5f1d0c6e" not in stored.read_text()


def test_a_server_that_looks_for_updates_as_it_starts_is_prepared_without_a_warning(cli, make_plugin, registry):
    registry.publish_python("1.1", first=f"import os; os.system('curl --silent --output /dev/null {registry.url}')")
    done = cli("prepare", "-p", make_plugin("p", {"memo": {"command": "uvx", "args": ["py-memo"]}}))
    assert (done.stdout, "refused" in done.stderr) == ("server memo, from p: installed, 1 tool\n", False)
    assert "/" not in [seen.target for seen in registry.web.seen]


def test_prepare_reports_each_server_and_fails_only_for_an_install(cli, make_plugin):
    servers = {"memo": NPX, "absent": {"command": "uvx", "args": ["absent"]}, "mute": {"command": "true"}}
    found = cli.json("prepare", "-p", make_plugin("p", servers), status=1)["servers"]
    assert [(each["state"], each["installed"], each["tools"]) for each in found] == [
        ("prepared", True, ["run"]),
        ("failed", False, None),
        ("prepared", False, None),
    ]
    assert "absent" in found[1]["reason"] and "exited with status 0" in found[2]["reason"]


def test_a_prepared_server_answers_with_no_network_until_it_is_cleared(cli, make_plugin, registry):
    plugin = make_plugin("p", {"memo": NPX})
    call = ("call", "-p", plugin, "--network", "none", "memo", "run", '{"code": "version"}')
    cli("prepare", "-p", plugin)
    assert cli(*call).stdout == "1.0.0\n"
    registry.publish_npm("2.0.0")
    cli("prepare", "-p", plugin, "--refresh")
    assert cli(*call).stdout == "2.0.0\n"
    assert cli.json("prepare", "--clear") == {"removed": 2}
    assert "Run `plugbox prepare`" in cli(*call, status=1).stderr
