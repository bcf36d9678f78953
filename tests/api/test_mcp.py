"""A session's servers over Streamable HTTP."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import httpx2
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client

from plugbox.api.mcp.connections import PER_SESSION
from plugbox.settings import Limits
from tests.api.conftest import WITH_NOTES, S, call, data_of
from tests.support.messages import rpc
from tests.support.sandboxes import eventually
from tests.support.sessions import text_of
from tests.support.worker import SESSIONS, ok, refusal

URL = f"{S}/mcp/talk"
BOTH = {"Accept": "application/json, text/event-stream"}
STATELESS = "2026-07-28"
META = {"io.modelcontextprotocol/protocolVersion": STATELESS, "io.modelcontextprotocol/clientCapabilities": {}}


def connect(worker, revision="2025-11-25", **capabilities):
    opening = rpc(
        "initialize", protocolVersion=revision, capabilities=capabilities, clientInfo={"name": "t", "version": "1"}
    )
    answer = worker.http.post(URL, json=opening, headers=BOTH)
    assert ok(answer)["result"]["protocolVersion"] == revision
    headers = BOTH | {"Mcp-Session-Id": answer.headers["mcp-session-id"], "MCP-Protocol-Version": revision}
    assert worker.http.post(URL, json=rpc("notifications/initialized", None), headers=headers).status_code == 202
    return headers


def state(worker):
    return json.loads(call(worker, "talk", "state"))


async def hang_up(worker, request, headers):
    """Closes the request's connection once the server has the call."""
    before = state(worker)["hanging"]
    async with httpx.AsyncClient(headers=worker.headers, trust_env=False, verify=False, timeout=60) as http:
        asking = asyncio.create_task(http.post(worker.url + URL, json=request, headers=headers))
        await eventually(lambda: state(worker)["hanging"] > before)
        asking.cancel()
        await asyncio.wait([asking])


async def test_the_official_client_calls_gets_progress_and_is_asked_for_a_sample_in_both_eras(worker, talkative):
    ok(worker.http.put(S, json=talkative))

    async def sample(_, params):
        reply = types.TextContent(type="text", text=params.messages[0].content.text.upper())
        return types.CreateMessageResult(role="assistant", content=reply, model="m")

    async def note(progress, *_):
        steps.append(progress)

    for mode, revision in ("legacy", "2025-11-25"), ("auto", STATELESS):
        steps = []
        async with httpx2.AsyncClient(headers=worker.headers, trust_env=False, timeout=60) as http:
            transport = streamable_http_client(worker.url + URL, http_client=http)
            async with Client(transport, mode=mode, sampling_callback=sample) as client:
                assert client.protocol_version == revision
                assert "echo" in [tool.name for tool in (await client.list_tools()).tools]
                texts = [f"née {number}\r\n" for number in range(20)] + ["x" * 3_000_000]
                results = await asyncio.gather(*(client.call_tool("echo", {"text": text}) for text in texts))
                assert [result.content[0].text for result in results] == texts
                await client.call_tool("steps", {}, progress_callback=note)
                assert steps == [1, 2]
                assert (await client.call_tool("ask", {"text": "hello"})).content[0].text == "HELLO"
                assert not (await client.call_tool("routed", {"region": "Zürich"})).is_error
    assert "plugbox_mcp_connections 0.0" in worker.http.get("/metrics").text


async def test_sessions_streams_batches_and_cancellation(worker, talkative):
    ok(worker.http.put(S, json=talkative))
    first, second = connect(worker), connect(worker, "2025-03-26")

    with worker.http.stream("GET", URL, headers=first) as listening:
        worker.http.post(URL, json=rpc("tools/call", name="grow"), headers=second)
        assert next(data_of(listening))["method"] == "notifications/tools/list_changed"

    batch = [rpc("tools/call", name, name="echo", arguments={"text": name}) for name in "ab"] + [rpc("x/note", None)]
    answers = ok(worker.http.post(URL, json=batch, headers=second))
    assert {answer["id"]: text_of(answer["result"]) for answer in answers} == {"a": "a", "b": "b"}

    hanging = asyncio.create_task(
        asyncio.to_thread(worker.http.post, URL, json=rpc("tools/call", name="hang"), headers=first)
    )
    await eventually(lambda: state(worker)["hanging"] == 1)
    refusal(worker.http.post(URL, json=rpc("ping"), headers=first), 400, "invalid_input")
    assert "result" in ok(worker.http.post(URL, json=rpc("tools/list"), headers=second)), "ids are each client's own"
    assert (
        worker.http.post(URL, json=rpc("notifications/cancelled", None, requestId=1), headers=first).status_code == 202
    )
    assert list(data_of(await hanging)) == []
    assert state(worker)["cancelled"] == 1

    await hang_up(worker, rpc("tools/call", name="hang"), first)
    assert state(worker)["cancelled"] == 1, "in a session, hanging up is no cancellation"
    assert worker.http.delete(URL, headers=first).status_code == 204
    assert state(worker)["cancelled"] == 2
    refusal(worker.http.post(URL, json=rpc("ping"), headers=first), 404, "plugbox_mcp_session_not_found")

    deaf = connect(worker, sampling={}) | {"Accept": "application/json"}
    assert text_of(ok(worker.http.post(URL, json=rpc("tools/call", name="ask"), headers=deaf))["result"]) == "refused"

    for _ in range(PER_SESSION):
        worker.http.post(URL, json=rpc("initialize", protocolVersion="2025-11-25"))
    refusal(worker.http.post(URL, json=rpc("ping"), headers=second), 404, "plugbox_mcp_session_not_found")
    assert f"plugbox_mcp_connections {PER_SESSION}.0" in worker.http.get("/metrics").text


async def test_stateless_requests_must_mirror_their_body_and_end_with_their_connection(worker, talkative):
    ok(worker.http.put(S, json=talkative))

    def post(method, headers=None, **params):
        mirrored = {"MCP-Protocol-Version": STATELESS, "Mcp-Method": method, "Mcp-Name": params.get("name", "")}
        body = rpc(method, **{"_meta": META} | params)
        return worker.http.post(URL, json=body, headers=BOTH | mirrored | (headers or {}))

    answer = post("tools/call", {"Mcp-Name": "=?base64?ZWNobw==?="}, name="echo")
    assert ok(answer)["result"]["resultType"] == "complete" and "mcp-session-id" not in answer.headers
    for wrong in {"Mcp-Name": "state"}, {"Mcp-Method": "ping"}, {"MCP-Protocol-Version": "2025-11-25"}:
        assert ok(post("tools/call", wrong, name="echo"), 400)["error"]["code"] == -32020
    routed = {"name": "routed", "arguments": {"region": "eu"}}
    assert "result" in ok(post("tools/call", {"Mcp-Param-Region": "eu"}, **routed))
    for wrong in {"Mcp-Param-Region": "us"}, {}:
        assert ok(post("tools/call", wrong, **routed), 400)["error"]["code"] == -32020
    assert ok(post("tools/call", {"Mcp-Param-Region": "us"}, name="routed"), 400)["error"]["code"] == -32020
    assert ok(post("tools/list", _meta={}), 400)["error"]["code"] == -32602
    assert ok(post("no/such"), 404)["error"]["code"] == -32601
    future = META | {"io.modelcontextprotocol/protocolVersion": "2099-01-01"}
    refused = ok(post("tools/list", {"MCP-Protocol-Version": "2099-01-01"}, _meta=future), 400)["error"]
    assert refused["code"] == -32022 and STATELESS in refused["data"]["supported"]

    mirror = {"MCP-Protocol-Version": STATELESS, "Mcp-Method": "tools/call", "Mcp-Name": "hang"}
    await hang_up(worker, rpc("tools/call", name="hang", _meta=META), BOTH | mirror)
    await eventually(lambda: state(worker)["cancelled"] == 1)

    listen = rpc("subscriptions/listen", _meta=META, notifications={"toolsListChanged": True})
    headers = BOTH | {"MCP-Protocol-Version": STATELESS, "Mcp-Method": "subscriptions/listen"}
    with worker.http.stream("POST", URL, json=listen, headers=headers) as listening:
        messages = data_of(listening)
        assert next(messages)["method"] == "notifications/subscriptions/acknowledged"
        call(worker, "talk", "grow")
        assert next(messages)["method"] == "notifications/tools/list_changed"


async def test_a_client_outlasts_an_idle_stop_and_bad_requests_are_named(start_worker, talkative):
    worker = start_worker(limits=Limits(idle_seconds=1, message_bytes=100_000))
    ok(worker.http.put(S, json=talkative))
    headers = connect(worker, sampling={})
    with worker.http.stream("GET", URL, headers=headers) as listening:
        await eventually(lambda: not ok(worker.http.get(S))["running"])
        with worker.http.stream("POST", URL, json=rpc("tools/call", name="ask"), headers=headers) as answer:
            messages = data_of(answer)
            question = next(it for it in messages if it["method"] == "sampling/createMessage")
            reply = {"jsonrpc": "2.0", "id": question["id"], "result": {"content": {"type": "text", "text": "again"}}}
            assert worker.http.post(URL, json=reply, headers=headers).status_code == 202
            assert text_of(list(messages)[-1]["result"]) == "again"

        for body in b"", b"{", b"[]", b"[1]", b'{"jsonrpc":"2.0","id":null,"method":"ping"}', b"\xff", b"[" * 50_000:
            refusal(worker.http.post(URL, content=body), 400, "invalid_input")
        assert (
            refusal(worker.http.post(URL, content=b" " * 100_001), 413, "file_too_large")["detail"]["max_bytes"]
            == 100_000
        )
        refusal(worker.http.post(URL, json=rpc("ping"), headers={"MCP-Protocol-Version": "1"}), 400, "invalid_input")
        refusal(worker.http.post(f"{S}/mcp/other", json=rpc("ping")), 404, "plugbox_server_not_found")
        refusal(worker.http.post(f"{SESSIONS}/t/mcp/talk", json=rpc("ping")), 404, "session_not_found")
        elsewhere = worker.http.post(f"{SESSIONS}/t/mcp/talk", json=rpc("ping"), headers=headers)
        refusal(elsewhere, 404, "plugbox_mcp_session_not_found")
        refusal(worker.http.get(URL), 405, "plugbox_method_not_allowed")

        worker.process.terminate()
        list(data_of(listening))  # It ends in good order, and does not hold the worker up.
    assert worker.process.wait(60) == 0


async def test_a_clients_subscription_and_log_level_outlast_an_idle_stop(start_worker, talkative):
    worker = start_worker(limits=Limits(idle_seconds=1))
    ok(worker.http.put(S, json=talkative))
    headers, asked = connect(worker), {"resources/subscribe": {"uri": "a:b"}, "logging/setLevel": {"level": "debug"}}
    for method, params in asked.items():
        assert ok(worker.http.post(URL, json=rpc(method, **params), headers=headers))["result"] == {}
    first = state(worker)
    await eventually(lambda: not ok(worker.http.get(S))["running"])
    assert "result" in ok(
        worker.http.post(URL, json=rpc("tools/call", name="echo"), headers=headers | {"Accept": "application/json"})
    )
    assert first.items() >= asked.items()
    await eventually(lambda: state(worker).items() >= asked.items())


async def test_one_endpoint_serves_every_plugin_of_any_layout_and_follows_a_change(worker, talkative):
    command = {"path": "commands/greet.md", "content": "Greet $ARGUMENTS."}
    claude = {"files": [{"path": ".claude-plugin/plugin.json", "content": '{"name": "polite"}'}, command]}
    refusal(worker.http.post("/v1/harnesses", json={"base": "codex", "plugins": [claude]}), 422, "plugin_invalid")
    report = ok(worker.http.put(S, json={"plugins": [claude, *talkative["plugins"]]}))
    assert [it["name"] for it in report["commands"]] == ["greet"]
    worker.stop()
    worker.start()
    async with httpx2.AsyncClient(headers=worker.headers, trust_env=False, verify=False, timeout=60) as http:
        for mode in "legacy", STATELESS:
            async with Client(streamable_http_client(f"{worker.url}{S}/mcp", http_client=http), mode=mode) as client:
                assert (await client.call_tool("talk__echo", {"text": "hi"})).content[0].text == "hi"
                assert (await client.get_prompt("greet", {"arguments": "Ann"})).messages[0].content.text == "Greet Ann."
    ok(worker.http.put(S, json=WITH_NOTES))
    listed = ok(worker.http.post(f"{S}/mcp", json=rpc("tools/list")))["result"]["tools"]
    assert {it["name"] for it in listed} == {"notes__add", "notes__list", "skill", "run_skill_command"}


def test_a_flood_to_a_client_that_does_not_read_costs_little_and_stalls_nobody(worker, talkative):
    def memory():
        return float(re.search(r"^process_resident_memory_bytes (.+)", worker.http.get("/metrics").text, re.M)[1])

    for session in S, f"{SESSIONS}/t":
        ok(worker.http.put(session, json=talkative))
    before = memory()
    with worker.http.stream("GET", URL, headers=connect(worker)), ThreadPoolExecutor() as pool:
        flood = pool.submit(call, worker, "talk", "flood")
        assert call(worker, "talk", "echo", f"{SESSIONS}/t", text="heard") == "heard"
        assert flood.result() == "done"
        assert memory() - before < 40e6, "the flood has 100 MB"
