"""Faults that people report in other bridges."""

import asyncio
import json

import pytest

from plugbox_bridge import jsonrpc
from tests.bridge.host import HELLO, session, text, until
from tests.support.remote_mcp import RemoteServer
from tests.support.steps import calls_per_step

framings = pytest.mark.parametrize(("transport", "replies"), [("http", "json"), ("http", "sse"), ("sse", "sse")])
CHANGED = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}


@framings
async def test_a_message_of_many_mib_passes_both_ways(transport, replies):
    with RemoteServer(replies) as server:
        async with session(server, transport) as host:
            large = 'é"\n' * 1_500_000
            assert text(await host.call("echo", text=large)) == large


@framings
async def test_above_the_limit_only_that_call_fails(transport, replies):
    with RemoteServer(replies) as server:
        async with session(server, transport, max_message_bytes=100_000) as host:
            waiting = host.start("wait")
            for answer in await host.call("blob", size=2_000_000), await host.call("echo", text="x" * 100_000):
                assert "larger than the limit of 100,000 bytes" in answer["error"]["message"]
            server.release.set()
            assert text(await host.answer_to(waiting)) == "done"


async def test_an_oversized_response_of_the_client_reaches_the_server_as_an_error(server, transport):
    async with session(server, transport, max_message_bytes=10_000) as host:
        key = host.start("ask")
        host.send(id=(await host.next())["id"], result={"roots": "x" * 20_000})
        assert "larger than the limit" in json.loads(text(await host.answer_to(key)))["error"]["message"]


async def test_an_oversized_request_of_the_server_is_answered_with_an_error(server, transport):
    async with session(server, transport, max_message_bytes=10_000):
        server.push({"jsonrpc": "2.0", "method": "sampling/createMessage", "params": {"x": "x" * 20_000}, "id": 9})
        response = await asyncio.to_thread(server.responses.get, timeout=30)
        assert response["id"] == 9 and "larger than the limit" in response["error"]["message"]


async def test_a_quiet_stream_stays_open_because_no_timer_watches_it(server, transport, monkeypatch):
    monkeypatch.setattr("plugbox_bridge.http.dialing.CONNECT_TIMEOUT_S", 2)
    async with session(server, transport) as host:
        assert await host.works()
        await asyncio.sleep(2.5)  # libcurl lets the timer for connecting run out, even once it has connected
        assert [timer for timer in asyncio.get_running_loop()._scheduled if not timer.cancelled()] == []
        server.push(CHANGED)
        assert await host.next() == CHANGED
        assert sum(request.verb == "GET" for request in server.requests) == 1


async def test_a_cut_stream_is_opened_again_with_growing_waits(server, transport):
    loop, times = asyncio.get_running_loop(), []

    def unavailable(request, exchange):
        if request.verb == "GET" and len(times) < 3:
            times.append(loop.time())
            return exchange.reply(503)
        return False

    async with session(server, transport) as host:
        server.intercept = unavailable
        server.cut()
        await until(server, lambda: server.streams)
        assert times[1] - times[0] >= 0.19 and times[2] - times[1] >= 0.39
        server.push(CHANGED)
        assert await host.next() == CHANGED
        assert await host.works()


async def test_after_a_restart_the_handshake_and_settings_are_repeated_unseen(server, transport):
    async with session(server, transport) as host:
        await host.request("logging/setLevel", {"level": "debug"})
        for method, uri in ("subscribe", "a:1"), ("subscribe", "a:2"), ("unsubscribe", "a:1"):
            await host.request(f"resources/{method}", {"uri": uri})
        server.stop()
        with RemoteServer(port=server.port) as restarted:
            await until(restarted, lambda: restarted.received("resources/subscribe"))
            assert await host.works()
            await until(restarted, lambda: restarted.received("logging/setLevel"))
            assert [r.message["params"] for r in restarted.received("initialize")] == [HELLO]
            assert [r.message["params"] for r in restarted.received("resources/subscribe")] == [{"uri": "a:2"}]
            assert len(restarted.received("notifications/initialized")) == 1


async def test_calls_refused_for_an_expired_session_share_one_new_handshake(server, transport):
    async with session(server, transport) as host:
        server.sessions.clear()
        server.streams.clear()
        keys = {host.start("echo", text=str(n)): str(n) for n in range(20)}
        assert {(answer := await host.next())["id"]: text(answer) for _ in keys} == keys
        assert len(server.received("initialize")) == 2


async def test_a_call_that_every_session_refuses_is_tried_twice(server, transport):
    async with session(server, transport) as host:
        server.intercept = lambda request, exchange: request.method == "tools/call" and exchange.reply(404)
        assert (await host.call("echo"))["error"]["data"]["status"] == 404
        assert len(server.received("tools/call")) == 2
        server.intercept = None
        assert await host.works()


async def test_calls_fail_while_the_server_is_down_and_work_when_it_is_back(server, transport):
    async with session(server, transport) as host:
        server.stop()
        await host.call("echo")
        assert "cannot connect" in (await host.call("echo"))["error"]["message"]
        with RemoteServer(port=server.port):
            assert await host.works()


@framings
async def test_a_call_that_the_server_dies_in_fails_and_is_not_repeated(transport, replies):
    with RemoteServer(replies) as server:
        async with session(server, transport) as host:
            assert await host.works()  # so that the call goes on a reused connection, which libcurl would retry
            assert "was cut" in (await host.call("die"))["error"]["message"]
            assert await host.works()
            assert [r.message["params"]["name"] for r in server.received("tools/call")] == ["echo", "die", "echo"]


async def test_a_connection_that_the_server_closed_while_idle_costs_no_call(server, transport):
    def close_afterwards(request, exchange):
        exchange.close_connection = request.verb == "POST"

    async with session(server, transport) as host:
        server.intercept = close_afterwards
        for _ in range(3):
            assert await host.works()
            await asyncio.sleep(0.3)


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
async def test_every_line_ending_is_read(transport, newline):
    with RemoteServer("sse", newline) as server:
        async with session(server, transport) as host:
            assert await host.works()


async def test_notifications_and_requests_of_the_server_arrive_and_answers_go_back(server, transport):
    async with session(server, transport) as host:
        for message in CHANGED, {"jsonrpc": "2.0", "method": "notifications/message", "params": {"data": "hi"}}:
            server.push(message)
            assert await host.next() == message
        key = host.start("progress")
        assert (await host.next())["method"] == "notifications/progress"
        await host.answer_to(key)
        key = host.start("ask", method="not/yet/invented")
        asked = await host.next()
        assert asked["method"] == "not/yet/invented"
        host.send(id=asked["id"], result={"yes": True})
        assert json.loads(text(await host.answer_to(key)))["result"] == {"yes": True}


async def test_a_flood_of_events_arrives_in_order_before_the_streams_end_and_does_not_hold_the_loop():
    notes = [{"jsonrpc": "2.0", "method": "n", "params": [n]} for n in range(40_000)]

    def flood(request, exchange):
        if request.method == "tools/call":
            answer = {"jsonrpc": "2.0", "id": request.message["id"], "result": {}}
            events = b"".join(b"data: %b\n\n" % json.dumps(message).encode() for message in [*notes, answer])
            return exchange.reply(200, events, "text/event-stream")
        return False

    with RemoteServer(intercept=flood) as server:
        async with session(server) as host, calls_per_step(jsonrpc, "decode_all") as counts:
            key = host.start("echo")
            assert [json.loads(await host.bridge.receive()) for _ in notes] == notes
            assert (await host.answer_to(key))["result"] == {}
    assert max(counts) < 3000 < len(notes) < sum(counts)
