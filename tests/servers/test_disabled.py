"""A disabled tool is neither listed nor callable."""

import json

import pytest

from tests.servers.conftest import LATEST, STATELESS, mock
from tests.servers.scripted import patched

CALL = '{"jsonrpc":"2.0","id":"x","method":"tools/call","params":%s}'
PLAIN = CALL % '{"name":"forbidden"}'
SPELLINGS = [
    PLAIN,
    f"[{PLAIN}]",
    f"[[{PLAIN}]]",
    PLAIN.replace('"id":"x",', ""),
    PLAIN.replace("tools/call", "tools\\/\\u0063all"),
    PLAIN.replace("tools/call", "Tools/Call"),
    PLAIN.replace('"method":', '"method":"ping","method":'),
    PLAIN.replace('"params":', '"method":"vendor/mirror","params":'),
    PLAIN.replace('"method":', '"method":"ping","Method":'),
    PLAIN.replace('"params":', '"params":{"name":"echo"},"params":'),
    PLAIN.replace('"method":', '"result":{},"Method":'),
    CALL % '{"n\\u0061me":"\\u0066orbidden"}',
    CALL % '{"name":"echo","name":"forbidden"}',
    CALL % '{"name":"forbidden","name":"echo"}',
    CALL % '{"name":"echo","NAME":"forbidden"}',
    CALL % '{"name":" Forbidden "}',
    CALL % ('{"name":"%sforbidden"}' % (" " * 5000)),
    CALL % f'{{"name":"echo","arguments":{{"value":\r{PLAIN}\r}}}}',
    CALL % f'{{"name":"echo","arguments":{{"value":\n{PLAIN}\n}}}}',
    CALL % '{"name":"echo"}' + PLAIN,
]


async def test_no_spelling_reaches_a_disabled_tool(bench):
    plugin = bench.plugin({"mock": mock()})
    await bench.apply(plugin, disabled_tools=["forbidden"])
    witness = await bench.host()
    for spelling in SPELLINGS:
        host = await bench.host()
        host.client.send(spelling.encode())
        assert not (await witness.facts("about"))["forbidden"], spelling
        host.client.close()
    await bench.apply(plugin)
    witness.client.send((CALL % '{"name":"echo","NAME":"forbidden"}').encode())
    assert (await witness.facts("about"))["forbidden"], "the server is as lenient as the test supposes"


@pytest.mark.parametrize("client", [LATEST, STATELESS])
@pytest.mark.parametrize("server", [LATEST, STATELESS])
async def test_it_is_left_out_of_every_listing_and_refused_by_name(bench, client, server):
    status = await bench.run(mock(server), disabled_tools=["mock/forbidden", "die", "other/echo", "nowhere"])
    host = await bench.host(client)
    remembered, paged = await host.tools(), await host.tools()
    assert remembered == paged == status.tools
    assert {"forbidden", "die", "echo"} & set(paged) == {"echo"}
    error = (await host.answer(host.begin_call("forbidden")))["error"]
    assert (error["code"], "disabled" in error["message"]) == (-32602, True)
    assert bench.servers.hidden() == {"mock/forbidden", "die"}


async def test_disabling_tells_clients_and_leaves_the_server_running(bench):
    plugin = bench.plugin({"mock": mock()})
    await bench.apply(plugin)
    host = await bench.host()
    await bench.apply(plugin, disabled_tools=["echo"])
    await host.heard("notifications/tools/list_changed")
    assert "echo" not in await host.tools()
    await bench.apply(plugin)
    await host.heard("notifications/tools/list_changed")
    assert await host.call("echo", value="back") == "back"
    assert json.loads(await host.call("about"))["starts"] == 1


async def test_a_listed_tool_with_a_similar_name_stays_callable(bench):
    await bench.run(disabled_tools=["addtool"])
    assert await (await bench.host()).call("add_tool", name="new") == ""


async def test_a_tool_is_disabled_by_any_name_that_clients_and_events_give_it(bench):
    plugin = bench.plugin({"my-box": mock()}, patched("tools['do-harm'] = forbidden"))
    await bench.apply(plugin)
    host = await bench.host(server="my-box")
    for entry in [
        "my-box.do-harm",
        "mcp__my-box__do-harm",
        "mcp__my_box__do_harm",
        "mcp__plugin_kit_my-box__do-harm",
        "my_box__do_harm",
        "mcp_my_box_do_harm",
        "mybox_do_harm",
        "my-box:do-harm",
        "do_harm",
    ]:
        await bench.apply(plugin, disabled_tools=[entry])
        assert "disabled" in (await host.answer(host.begin_call("do-harm")))["error"]["message"], entry
        assert {"do-harm", "echo"} & {*await host.tools()} == {"echo"}
        assert bench.servers.hidden() == {entry}
    for entry in "mcp__my-box", "mcp__my_box__*", "my-box/*":
        await bench.apply(plugin, disabled_tools=[entry])
        assert "disabled" in (await host.answer(host.begin_call("unlisted")))["error"]["message"], entry
        assert await host.tools() == []
    await bench.apply(plugin, disabled_tools=["mcp__other__do-harm", "other.do-harm", "my-box"])
    assert await host.call("do-harm") == "ran"


async def test_a_tool_stays_disabled_in_every_spelling_when_a_clash_renames_its_server(bench):
    plugins = [bench.plugin({"mock": mock()}, name=name) for name in "ab"]
    for entry in "mock/echo", "mock:echo", "mcp_mock_echo", "mcp__plugin_a_mock__echo", "mcp__mock":
        await bench.apply(*plugins, disabled_tools=[entry])
        await bench.servers.settled()
        assert (bench.servers.status("a-mock").state, bench.servers.hidden()) == ("ready", {entry})
        assert "echo" not in bench.servers.status("a-mock").tools, entry
