"""Servers that bend the protocol, list their tools oddly, or define one of them badly."""

import json

import pytest

from plugbox.servers.logs import read_log
from tests.servers.conftest import LATEST, STATELESS, mock, shell
from tests.servers.scripted import OBJECT, answering, listing, named, patched
from tests.support.sandboxes import eventually
from tests.support.sessions import text_of


@pytest.fixture
async def bench(open_bench):
    return await open_bench(server_start_seconds=20)


async def test_an_id_that_comes_back_as_text_is_understood(bench):
    await bench.run(files=patched("plain = send\ndef send(**it): plain(**it | {'id': str(it['id'])})"))
    assert await (await bench.host()).call("echo", value="works") == "works"


async def test_a_progress_token_that_comes_back_as_text_is_understood(bench):
    code = "tools['told'] = lambda it: notify(it, 'notifications/progress', {'progressToken': str(it['params']['_meta']['progressToken'])})"  # noqa: E501
    await bench.run(files=patched(code))
    host = await bench.host()
    await host.call("told", {"progressToken": 7})
    assert [it["params"] for it in host.inbox] == [{"progressToken": 7}]


async def test_older_revisions_are_tried_when_a_refusal_lists_none(bench):
    refusal = {"error": {"code": -32602, "message": "Unsupported protocol version"}}
    files = answering("initialize", f"usual(request) if params['protocolVersion'] == REVISION else {refusal}")
    assert (await bench.run(mock("2025-03-26"), files)).state == "ready"
    assert (await bench.host()).greeting["protocolVersion"] == "2025-03-26"


async def test_a_greeting_with_parts_missing_reaches_clients_whole(bench):
    sparse = {"capabilities": None, "serverInfo": {"name": "bare"}, "instructions": None}
    await bench.run(files=answering("initialize", {"result": sparse}))
    greeting = (await bench.host()).greeting
    assert greeting.pop("serverInfo").keys() == {"name", "version"}
    assert greeting == {"protocolVersion": "2024-11-05", "capabilities": {"tools": {"listChanged": True}}}


async def test_clients_get_only_well_formed_answers(bench):
    await bench.run()
    host = await bench.host()
    for sent, expected in [
        ('"jsonrpc":"1.0","result":{"n":1}', {"result": {"n": 1}}),
        ('"result":null', {"result": {}}),
        ('"error":"boom"', {"error": {"code": -32603, "message": "boom"}}),
        ('"error":{"code":"E1","message":"boom"}', {"error": {"code": -32603, "message": "boom"}}),
        ('"result":null,"error":{"code":5,"message":"m","data":1}', {"error": {"code": 5, "message": "m", "data": 1}}),
        ('"result":"text"', {"error": {"code": -32603, "message": 'The result is no JSON object: "text"'}}),
    ]:
        request = host.begin_call("verbatim", line=f'{{"id":ID,{sent}}}')
        assert await host.answer(request) == {"jsonrpc": "2.0", "id": request} | expected


async def test_tools_that_the_capabilities_leave_out_are_listed(bench):
    status = await bench.run(files=patched("CAPABILITIES.clear()"))
    host = await bench.host()
    assert "echo" in status.tools
    assert ("tools" in host.greeting["capabilities"], await host.tools()) == (True, status.tools)


@pytest.mark.parametrize("answer", [None, {"error": {"code": -32601, "message": "no"}}])
async def test_a_server_that_has_no_tools_is_ready_with_no_warning(bench, monkeypatch, answer):
    monkeypatch.setattr("plugbox.relay.tools.UNDECLARED_SECONDS", 0.2)
    status = await bench.run(mock(CAPABILITIES='{"tools": null}'), answering("tools/list", answer))
    assert (status.state, status.tools, status.warnings) == ("ready", [], [])


async def test_the_words_of_a_refused_listing_are_in_the_status_and_the_log(bench):
    status = await bench.run(files=answering("tools/list", {"error": {"code": 1, "message": "API_KEY is not set"}}))
    assert "API_KEY is not set" in status.warnings[0]
    await eventually(lambda: "API_KEY is not set" in read_log(bench.logs, "mock"))


@pytest.mark.parametrize("second", [{"error": {"code": 1, "message": "lost"}}, None])
async def test_a_second_page_that_fails_or_repeats_costs_none_of_the_first(bench, second):
    first = {"result": {"tools": named("a", "b"), "nextCursor": "more"}}
    status = await bench.run(files=answering("tools/list", f"{second or first} if params.get('cursor') else {first}"))
    host = await bench.host()
    assert status.tools == await host.tools() == await host.tools() == ["a", "b"]
    assert len(status.warnings) == 1


@pytest.mark.parametrize(("server", "expected"), [(STATELESS, ["a", "b"]), (LATEST, ["a"])])
async def test_an_empty_cursor_means_what_the_servers_revision_says(bench, server, expected):
    first, second = {"tools": named("a"), "nextCursor": ""}, {"tools": named("b"), "nextCursor": None}
    pages = f"{{'result': {second} if params.get('cursor') == '' else {first}}}"
    status = await bench.run(mock(server), answering("tools/list", pages))
    assert (status.tools, status.warnings) == (expected, [])
    for revision in LATEST, STATELESS:
        host = await bench.host(revision)
        assert await host.tools() == await host.tools() == expected
    assert (await (await bench.host()).request("tools/list", {"cursor": None}))["result"].get("nextCursor") != ""


async def test_a_url_elicitation_gets_the_id_that_an_earlier_client_needs(bench):
    await bench.run(mock(STATELESS))
    host = await bench.host(elicitation={"url": {}})
    asked = {"mode": "url", "url": "https://example.test/", "message": "Go."}
    request = host.begin_call("ask", method="elicitation/create", params=asked)
    question = await host.heard("elicitation/create")
    assert isinstance(question["params"].pop("elicitationId"), str) and question["params"] == asked
    host.send(id=question["id"], result={"action": "accept"})
    assert json.loads(text_of((await host.answer(request))["result"])) == {"action": "accept"}


async def test_a_failed_start_shows_the_start_of_its_output_as_well_as_the_end(bench):
    status = await bench.run(shell("echo 'no such option --x' >&2; seq 3000 >&2; exit 2"))
    assert "no such option --x" in status.error and status.error.endswith("3000")


async def test_a_faulty_definition_costs_at_most_its_own_tool(bench):
    either = {"anyOf": [{"properties": {"a": {}}, "required": ["a"]}, {"properties": {"b": {}}}]}
    faulty = [{"name": "text", "inputSchema": {"type": "string"}}, {"name": "either", "inputSchema": either}, 5]
    status = await bench.run(files=listing(*named("good"), *faulty, {"name": "bare", "description": None}))
    host = await bench.host()
    expected = [*named("good"), {"name": "either", "inputSchema": OBJECT | {"properties": {"a": {}, "b": {}}}}]
    for _ in "kept", "forwarded":
        assert (await host.request("tools/list"))["result"]["tools"] == expected + named("bare")
    assert status.tools == ["good", "either", "bare"]
    assert len(status.warnings) == 2 and "'text'" in status.warnings[0]


async def test_a_name_with_a_line_break_is_shown_on_one_line_and_still_calls_its_tool(bench):
    code = "tools['two\\nlines'] = tools['no\\x1b[2Jgo'] = lambda it: text(it['params']['name'])"
    status = await bench.run(files=patched(code), disabled_tools=["no\x1b[2Jgo"])
    host = await bench.host()
    assert await host.tools() == await host.tools() == status.tools
    assert status.tools[-2:] == ["die", "two_lines"]
    assert await host.call("two_lines") == "two\nlines"
    assert "disabled" in (await host.answer(host.begin_call("no_2Jgo")))["error"]["message"]
