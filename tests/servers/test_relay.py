"""Several clients on one server."""

import asyncio
import json

import pytest

from plugbox.errors import InvalidInput, ServerFailed, ServerNotFound
from plugbox.relay.client import BACKLOG_BYTES
from tests.servers.conftest import mock
from tests.support.sandboxes import eventually
from tests.support.sessions import text_of

SAMPLE = {"method": "sampling/createMessage", "params": {"messages": [], "maxTokens": 1}}


async def test_later_clients_are_answered_from_the_one_handshake_and_listing(bench):
    status = await bench.run()
    first, second = await bench.host(), await bench.host()
    before = len(await first.sent("tools/list"))
    assert await second.tools() == status.tools
    assert second.greeting["instructions"] == "Hi."
    assert len(await first.sent("tools/list")) == before
    assert [it["capabilities"] for it in await first.sent("initialize")] == [{"roots": {}}]
    assert len(await first.sent("notifications/initialized")) == 1


async def test_clients_that_use_the_same_ids_and_tokens_get_their_own_answers_and_progress(bench):
    await bench.run()
    first, second = await bench.host(), await bench.host()
    waiting = first.begin_call("wait", {"progressToken": "t"})
    assert (await first.heard("notifications/progress"))["params"] == {"progressToken": "t", "progress": 1}
    assert second.begin_call("progress", {"progressToken": 7}) == waiting
    assert (await second.heard("notifications/progress"))["params"]["progressToken"] == 7
    await second.call("release")
    assert text_of((await first.answer(waiting))["result"]) == "released"
    assert first.inbox == []


@pytest.mark.parametrize("request_id", ["1", "", "é\n", 0, -1, 2**70, 1.5])
async def test_an_id_comes_back_as_it_was_sent(bench, request_id):
    await bench.run()
    host = await bench.host()
    host.send(id=request_id, method="vendor/mirror", params={"a": [1, {"b": None}]})
    assert await host.answer(request_id) == {"jsonrpc": "2.0", "id": request_id, "result": {"a": [1, {"b": None}]}}


async def test_a_client_can_cancel_only_its_own_call(bench):
    await bench.run()
    first, second = await bench.host(), await bench.host()
    waiting = first.begin_call("wait")
    second.send(method="notifications/cancelled", params={"requestId": waiting})
    assert await second.sent("notifications/cancelled") == []
    assert bench.servers.busy
    first.send(method="notifications/cancelled", params={"requestId": waiting, "reason": "enough"})
    history = await second.facts("history")
    upstream_id = next(it["id"] for it in history if it.get("params", {}).get("name") == "wait")
    assert await second.sent("notifications/cancelled") == [{"requestId": upstream_id, "reason": "enough"}]
    await first.call("release")
    assert (first.inbox, bench.servers.busy) == ([], False)


async def test_a_client_that_leaves_has_its_calls_cancelled(bench):
    await bench.run()
    first, second = await bench.host(), await bench.host()
    first.begin_call("wait")
    first.client.close()
    assert len(await second.sent("notifications/cancelled")) == 1
    assert await first.client.receive() is None


async def test_roots_and_a_variable_both_name_the_workspace(bench):
    await bench.run()
    host = await bench.host(roots={})
    assert [root["uri"] for root in (await host.facts("ask", method="roots/list"))["roots"]] == ["file:///workspace"]
    assert (await host.facts("about"))["env"]["PLUGBOX_WORKSPACE"] == "/workspace"


async def test_a_servers_request_goes_to_the_client_whose_call_is_in_flight(bench):
    await bench.run()
    caller, idle = await bench.host(sampling={}), await bench.host(sampling={})
    request = caller.begin_call("ask", **SAMPLE)
    question = await caller.heard("sampling/createMessage")
    idle.send(id=question["id"], result={"model": "forged"})
    caller.send(id=question["id"], result={"model": "real"})
    assert json.loads(text_of((await caller.answer(request))["result"])) == {"model": "real"}
    unable = await bench.host()
    assert (await unable.facts("ask", **SAMPLE))["code"] == -32601


async def test_a_question_to_a_client_whose_input_ends_is_failed_and_its_call_still_answered(bench):
    await bench.run()
    host = await bench.host(sampling={})
    request = host.begin_call("ask", **SAMPLE)
    await host.heard("sampling/createMessage")
    host.client.end_input()
    assert "has left" in text_of((await host.answer(request))["result"])
    assert await host.client.receive() is None


async def test_a_client_with_new_capabilities_gets_a_new_handshake_which_restores_subscriptions(bench):
    await bench.run()
    first = await bench.host()
    await first.request("resources/subscribe", {"uri": "a://1"})
    await first.request("logging/setLevel", {"level": "error"})
    await bench.host(elicitation={"url": {}})
    await bench.host(elicitation={"url": {}})
    assert [it["capabilities"] for it in await first.sent("initialize")] == [{"roots": {}, "elicitation": {"url": {}}}]
    assert await first.sent("resources/subscribe") == [{"uri": "a://1"}]
    assert await first.sent("logging/setLevel") == [{"level": "error"}]
    assert (await first.facts("about"))["starts"] == 2


async def test_a_server_that_has_run_a_tool_keeps_its_memory_and_learns_of_capabilities_at_its_next_start(bench):
    await bench.run()
    await bench.servers.call("mock", "add_tool", {"name": "in_memory"})
    second = await bench.host(sampling={})
    assert await second.call("in_memory") == "in_memory"
    await second.answer(second.begin_call("die"))
    assert "sampling" in (await second.sent("initialize"))[0]["capabilities"]


async def test_a_client_that_is_there_from_the_start_costs_no_second_start(bench):
    await bench.apply(bench.plugin({"mock": mock()}))
    host = await bench.host(sampling={})
    assert (await host.facts("about"))["starts"] == 1
    assert "sampling" in (await host.sent("initialize"))[0]["capabilities"]


async def test_subscriptions_and_log_levels_are_each_clients_own(bench):
    await bench.run()
    first, second = await bench.host(), await bench.host()
    for host, level in (first, "debug"), (second, "error"):
        await host.request("logging/setLevel", {"level": level})
        await host.request("resources/subscribe", {"uri": "a://1"})
    await second.request("resources/unsubscribe", {"uri": "a://1"})
    assert await first.sent("resources/unsubscribe") == []
    assert (await first.sent("logging/setLevel"))[-1] == {"level": "debug"}
    await second.call("notify", method="notifications/resources/updated", params={"uri": "a://1"})
    await second.call("notify", method="notifications/message", params={"level": "info", "data": "x"})
    await second.call("notify", method="vendor/news")
    assert [it["method"] for it in second.inbox] == ["vendor/news"]
    for method in "notifications/resources/updated", "notifications/message", "vendor/news":
        await first.heard(method)
    first.client.close()
    assert await second.sent("resources/unsubscribe") == [{"uri": "a://1"}]


async def test_a_changed_list_reaches_clients_and_the_status(bench):
    await bench.run()
    host = await bench.host()
    await host.call("add_tool", name="fresh")
    await host.heard("notifications/tools/list_changed")
    assert "fresh" in await host.tools()
    await eventually(lambda: "fresh" in bench.servers.status("mock").tools)


async def test_a_change_that_the_server_keeps_quiet_about_is_found(bench, monkeypatch):
    monkeypatch.setattr("plugbox.relay.tools.FRESH_SECONDS", 0)
    await bench.run()
    await bench.servers.call("mock", "add_tool", {"name": "quiet", "announce": False})
    host = await bench.host()
    await host.tools()
    await host.heard("notifications/tools/list_changed")
    assert "quiet" in await host.tools()


async def test_a_listing_that_fails_reaches_the_client_and_leaves_the_reported_tools_as_they_were(bench):
    before = await bench.run()
    host = await bench.host()
    await host.call("break_listing")
    assert "error" in await host.request("tools/list")
    await host.call("echo")
    await eventually(lambda: bench.servers.status("mock").warnings)
    assert bench.servers.status("mock").tools == before.tools


async def test_a_batch_is_answered_as_one_array(bench):
    await bench.run()
    host = await bench.host("2025-03-26")
    parts = [{"id": "a", "method": "ping"}, {"method": "vendor/note"}, {"id": "b", "method": "nope"}]
    host.client.send(json.dumps([{"jsonrpc": "2.0"} | part for part in parts] + [5]).encode())
    answers = await host.next(lambda it: isinstance(it, list))
    assert {it["id"]: it.get("error", {}).get("code") for it in answers} == {"a": None, "b": -32601, None: -32600}


@pytest.mark.parametrize(
    ("line", "request_id", "code"),
    [
        (b"{nope", None, -32700),
        (b"[]", None, -32600),
        (b'{"jsonrpc":"2.0","id":9,"method":7}', 9, -32600),
        (b'{"jsonrpc":"2.0","id":null,"method":"ping"}', None, -32600),
        (b'{"jsonrpc":"2.0","id":9,"method":"tools/call","params":[]}', 9, -32602),
        (b'{"jsonrpc":"2.0","id":9,"method":"tools/call","params":{"name":["echo"]}}', 9, -32602),
        (b'{"jsonrpc":"2.0","id":"\\ud800","method":"x","params":NaN}', "?", -32700),
        pytest.param(b'{"jsonrpc":"2.0","id":9,"method":"x","params":' + b"[" * 100_000, 9, -32700, id="deep"),
    ],
)
async def test_a_bad_message_gets_an_error_and_the_client_goes_on(bench, line, request_id, code):
    await bench.run()
    host = await bench.host()
    host.client.send(line)
    assert (await host.answer(request_id))["error"]["code"] == code
    assert await host.call("echo", value="on") == "on"


async def test_a_message_of_many_megabytes_passes_and_one_over_the_limit_fails_alone(open_bench):
    bench = await open_bench(message_bytes=6 << 20)
    await bench.run()
    host = await bench.host()
    waiting = host.begin_call("wait")
    assert await host.call("echo", value="é" * 900_000) == "é" * 900_000
    for request in host.begin_call("blob", size=7 << 20), host.begin_call("echo", value="x" * (7 << 20)):
        assert "over the limit of 6291456" in (await host.answer(request))["error"]["message"]
    await host.call("release")
    assert "result" in await host.answer(waiting)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('{"jsonrpc":"2.0","id":ID,"result":{"n":"\\ud83d \\ud83d\\ude00"}}', {"n": "\ufffd 😀"}),
        ('{"jsonrpc":"2.0","id":ID,"result":{"n":1},"error":null}\r', {"n": 1}),
        ('[{"jsonrpc":"2.0","id":ID,"result":{"n":1}}]', {"n": 1}),
        ('Working... {"jsonrpc":"2.0","id":ID,"result":{"n":1}}', {"n": 1}),
        ('{"jsonrpc":"2.0","id":ID,"result":{"n":NaN}}', None),
        ('{"jsonrpc":"2.0","id":ID}', None),
        ('{"id":ID,"result":{"n":1}}', {"n": 1}),
        ('{"jsonrpc":"2.0","id":null,"error":{"code":-32700,"message":"Parse error"}}', None),
    ],
)
async def test_a_sloppy_answer_is_read_or_fails_its_call_and_never_hangs(bench, line, expected):
    await bench.run()
    host = await bench.host()
    answer = await host.answer(host.begin_call("verbatim", line=line))
    assert answer.get("result") == expected
    assert await host.call("echo", value="on") == "on"


async def test_a_client_that_stops_reading_holds_up_nobody_and_costs_bounded_memory(open_bench):
    bench = await open_bench(message_bytes=2 << 20)
    await bench.run()
    slow, brisk = await bench.host(), await bench.host()
    await brisk.request("logging/setLevel", {"level": "error"})
    requests = [slow.begin_call("blob", size=1 << 20) for _ in range(20)]
    await brisk.call("notify", method="notifications/message", params={"level": "info"}, times=300, padding=100_000)
    await brisk.call("notify", method="notifications/tools/list_changed", times=100)
    slow.client.end_input()
    unread = [line async for line in _rest(slow.client)]
    assert sum(map(len, unread)) < 4 * BACKLOG_BYTES
    messages = [json.loads(line) for line in unread]
    assert [it["id"] for it in messages if "id" in it] == requests
    assert [it.get("method") for it in messages].count("notifications/tools/list_changed") == 1


async def _rest(client):
    while line := await client.receive():
        yield line


async def test_a_lone_slow_client_slows_the_server_and_loses_nothing(open_bench):
    bench = await open_bench(message_bytes=2 << 20)
    await bench.run()
    slow = await bench.host()
    requests = [slow.begin_call("blob", size=1 << 20) for _ in range(20)]
    await eventually(lambda: slow.client.behind)
    await asyncio.sleep(0.1)
    assert [len(text_of((await slow.answer(request))["result"])) for request in requests] == [1 << 20] * 20


async def test_call_returns_the_result_and_raises_for_anything_else(bench):
    await bench.run()
    assert await bench.servers.call("mock", "give", {"result": {"isError": True}}) == {"isError": True}
    with pytest.raises(ServerFailed, match="mock/absent: unknown"):
        await bench.servers.call("mock", "absent", {})
    with pytest.raises(ServerNotFound, match="there are mock"):
        await bench.servers.call("other", "echo", {})
    with pytest.raises(InvalidInput):
        await bench.servers.call("mock", "echo", {"value": object()})
    assert "-32601" in text_of(await bench.servers.call("mock", "ask", {"method": "vendor/question"}))


async def test_each_tool_call_leaves_one_audit_line_without_its_contents(bench):
    await bench.run(disabled_tools=["forbidden"])
    host = await bench.host()
    await host.call("echo", value="private")
    await host.answer(host.begin_call("give", result={"isError": True}))
    await host.answer(host.begin_call("absent"))
    await host.answer(host.begin_call("forbidden"))
    host.begin_call("wait")
    host.client.close()
    await asyncio.sleep(0)
    lines = [line for line in bench.log.lines if line["event"] == "tool_call"]
    assert [(line["server"], line["tool"], line["outcome"]) for line in lines] == [
        ("mock", "echo", "ok"),
        ("mock", "give", "tool_error"),
        ("mock", "absent", "failed"),
        ("mock", "forbidden", "refused"),
        ("mock", "wait", "cancelled"),
    ]
    assert "private" not in repr(bench.log.lines)
