"""Sessions, order, resumption, back-pressure and closing."""

import asyncio
import gc
import os
import threading

import pytest
import uvloop

from plugbox_bridge.outbox import MAX_REQUESTS
from tests.bridge.host import HELLO, bridged, session, text, until


async def test_nothing_connects_before_the_first_message(server, transport):
    async with bridged(server.url(transport), transport):
        await asyncio.sleep(0.1)
    assert server.connections == []


async def test_messages_sent_at_once_wait_for_the_handshake(server, transport):
    async with bridged(server.url(transport), transport) as host:
        host.send(id="hello", method="initialize", params=HELLO)
        host.send(method="notifications/initialized")
        key = host.start("echo", text="hi")
        await host.answer_to("hello")
        assert text(await host.answer_to(key)) == "hi"
    assert [r.method for r in server.requests if r.method] == ["initialize", "notifications/initialized", "tools/call"]


async def test_the_session_and_revision_go_on_every_request_and_closing_deletes_it(server):
    async with session(server):
        (key,) = server.sessions
    first, *later = server.requests
    assert "Mcp-Session-Id" not in first.headers
    assert {(r.headers["Mcp-Session-Id"], r.headers["MCP-Protocol-Version"]) for r in later} == {(key, "2025-11-25")}
    assert later[-1].verb == "DELETE"


@pytest.mark.parametrize("status", [400, 404, 405])
async def test_a_server_without_a_get_stream_is_asked_once(server, status):
    server.intercept = lambda request, exchange: request.verb == "GET" and exchange.reply(status)
    async with bridged(server.url()) as host:
        await host.request("initialize", HELLO)
        host.send(method="notifications/initialized")
        await until(server, lambda: any(request.verb == "GET" for request in server.requests))
        await asyncio.sleep(0.3)
        assert await host.works()
    assert [r.method or r.verb for r in server.requests if r.verb == "GET" or r.method == "initialize"] == [
        "initialize",
        "GET",
    ]


async def test_a_stream_that_the_server_hangs_up_is_resumed_after_its_retry_time(server):
    loop, times = asyncio.get_running_loop(), []

    def poll(request, exchange):
        times.append(loop.time())
        exchange.open_stream()
        if request.verb == "POST":
            exchange.chunk(b"id: e1\nretry: 300\ndata:\n\n")
            return exchange.end_stream()
        exchange.event({"jsonrpc": "2.0", "id": key, "result": {"after": request.headers["Last-Event-ID"]}})
        exchange.wait_for_hangup()
        server.release.set()
        return True

    async with session(server) as host:
        server.intercept, key = poll, host.start("echo")
        assert (await host.answer_to(key))["result"] == {"after": "e1"}
        assert len(times) == 2 and times[1] - times[0] >= 0.3
        assert await asyncio.to_thread(server.release.wait, 30), "the finished stream was left open"
        server.intercept = None


async def test_a_cancellation_is_posted_and_the_late_answer_dropped(server, transport):
    async with session(server, transport) as host:
        key = host.start("wait")
        await until(server, lambda: server.received("tools/call"))
        host.send(method="notifications/cancelled", params={"requestId": key})
        await until(server, lambda: server.received("notifications/cancelled"))
        server.release.set()
        assert await host.works()


async def test_calls_past_the_limit_wait_while_responses_still_go(server, transport):
    async with session(server, transport) as host:
        asking = host.start("ask")
        asked = await host.next()
        keys = {host.start("wait", text="x" * 40_000) for _ in range(MAX_REQUESTS + 40)}
        await until(server, lambda: len(server.received("tools/call")) >= MAX_REQUESTS)
        drained = asyncio.create_task(host.bridge.drain())
        assert not (await asyncio.wait([drained], timeout=0.2))[0]
        host.send(id=asked["id"], result={})
        await host.answer_to(asking)
        server.release.set()
        assert {(await host.next())["id"] for _ in keys} == keys
        await drained


async def test_a_client_that_does_not_read_holds_the_server_back(server, transport):
    count, filler = 600, "x" * 100_000

    def flood():
        for n in range(count):
            server.push({"jsonrpc": "2.0", "method": "n", "params": [n, filler]})

    async with session(server, transport) as host:
        flooding = threading.Thread(target=flood, daemon=True)
        flooding.start()
        await asyncio.to_thread(flooding.join, 1)
        assert flooding.is_alive()
        assert [(await host.next())["params"][0] for _ in range(count)] == list(range(count))


async def test_closing_fails_the_calls_in_flight_even_if_the_server_is_stuck(server, transport):
    async with session(server, transport) as host:
        server.intercept = lambda _, exchange: exchange.wait_for_hangup()
        key = host.start("echo")
    assert "closed" in (await host.answer_to(key))["error"]["message"]
    assert await host.bridge.receive() is None


def test_a_hundred_bridges_on_uvloop_leave_nothing_open(server, transport):
    async def one():
        async with bridged(server.url(transport), transport) as host:
            await host.request("initialize", HELLO)
            host.send(method="notifications/initialized")
            return await host.works(), host

    async def many():
        await one()
        gc.collect()
        before = len(os.listdir("/dev/fd"))
        results = await asyncio.gather(*(one() for _ in range(100)))
        assert all(worked for worked, _ in results)
        async with asyncio.timeout(30):
            while len(os.listdir("/dev/fd")) > before:  # the mock's ends close a little later
                await asyncio.sleep(0.05)

    uvloop.run(many())
