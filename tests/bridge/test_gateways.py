"""Servers behind a load balancer or gateway, and servers that refuse an old session in their own way."""

import pytest

from tests.bridge.host import HELLO, bridged, first_error, session, text
from tests.support.remote_mcp import RemoteServer


def with_cookie(request, exchange):
    """Sets a cookie on the first response of a session, and turns away a later request that lacks it."""
    if (request.method == "initialize" and request.path == "/mcp") or request.path == "/sse":
        head = exchange._head
        cookie = {"Set-Cookie": "node=sticky-value; Path=/; HttpOnly"}
        exchange._head = lambda status, headers: head(status, headers | cookie)
        return False
    return "node=sticky-value" not in request.headers.get("Cookie", "") and exchange.reply(404)


async def test_a_cookie_goes_back_beside_a_configured_one_and_to_no_other_bridge(transport):
    with RemoteServer(intercept=with_cookie) as server:
        async with session(server, transport, headers={"Cookie": "own=1"}) as host:
            assert await host.works()
            (header,) = server.received("tools/call")[0].headers.get_all("Cookie")
            assert set(header.split("; ")) == {"node=sticky-value", "own=1"}
            server.intercept, before = None, len(server.requests)
            async with bridged(server.url(transport), transport) as other:
                await other.request("initialize", HELLO)
            assert [it.headers["Cookie"] for it in server.requests[before:] if it.headers["Cookie"]] == []


async def test_a_cookie_that_an_error_echoes_is_hidden():
    def echo(request, exchange):
        return exchange.reply(500, {"error": {"code": 1, "message": f"bad {request.headers['Cookie']}"}})

    with RemoteServer(intercept=with_cookie) as server:
        async with session(server) as host:
            server.intercept = echo
            assert (await host.call("echo"))["error"]["message"].endswith("bad node=[hidden]")


async def test_a_server_cannot_pile_up_cookies(server):
    def more(request, exchange):
        cookies = "\r\nSet-Cookie: ".join(f"c{len(server.requests)}-{n}=v" for n in range(10))
        return exchange.reply(200, {"id": request.message.get("id"), "result": {}}, headers={"Set-Cookie": cookies})

    async with session(server) as host:
        server.intercept = more
        for _ in range(70):
            await host.request("ping")
        assert 0 < server.requests[-1].headers["Cookie"].count("=") < 150  # the most that libcurl would send


def mounted_at(prefix):
    """A gateway that strips a prefix, of which the server knows nothing."""

    def strip(request, exchange):
        exchange.path = request.path.removeprefix(prefix)
        return not request.path.startswith(f"{prefix}/") and exchange.reply(404)

    return strip


@pytest.mark.parametrize("prefix", ["/team", "/a/b"])
async def test_an_endpoint_that_lacks_the_gateways_prefix_gets_it(prefix):
    with RemoteServer(intercept=mounted_at(prefix)) as server:
        async with session(server, "sse", f"http://127.0.0.1:{server.port}{prefix}/sse") as host:
            assert await host.works()
            server.cut()
            await host.call("echo")
            assert await host.works()
        assert sum(not it.path.startswith(prefix) for it in server.requests) == 1


async def test_an_endpoint_that_exists_under_no_prefix_is_named_as_the_cause():
    strip = mounted_at("/team")
    with RemoteServer(intercept=lambda r, x: x.reply(404) if r.verb == "POST" else strip(r, x)) as server:
        error = await first_error(f"http://127.0.0.1:{server.port}/team/sse", "sse")
    assert "endpoint that it announced" in error["message"] and "prefix" in error["message"]
    assert len(server.requests) <= 6


def rpc_error(status, code, message, with_id=False):
    def refuse(request, exchange):
        key = request.message.get("id") if with_id else None
        return exchange.reply(status, {"jsonrpc": "2.0", "id": key, "error": {"code": code, "message": message}})

    return refuse


REFUSALS = {
    "not initialized": rpc_error(400, -32000, "Bad Request: Server not initialized"),
    "an empty 400": lambda _, exchange: exchange.reply(400),
    "a 401": lambda _, exchange: exchange.reply(401),
    "a 403": lambda _, exchange: exchange.reply(403),
    "a 422": lambda _, exchange: exchange.reply(422, b"Unexpected message", "text/plain"),
    "a 500": rpc_error(500, -32603, "Internal error", with_id=True),
    "a 200": rpc_error(200, -32600, "Unknown session", with_id=True),
}


@pytest.mark.parametrize("refusal", REFUSALS)
async def test_however_an_old_session_is_refused_the_next_call_has_a_new_one(server, refusal):
    async with session(server) as host:
        (old,) = server.sessions
        server.intercept = lambda r, x: r.headers["Mcp-Session-Id"] == old and REFUSALS[refusal](r, x)
        first = await host.call("echo")
        assert "result" in first or refusal != "not initialized"
        assert await host.works()
        assert len(server.received("initialize")) == 2


@pytest.mark.parametrize("refusal", [name for name in REFUSALS if name != "not initialized"])
async def test_a_call_that_is_refused_for_itself_costs_no_session_and_is_not_repeated(server, refusal):
    async with session(server) as host:
        server.intercept = lambda r, x: b'"bad"' in r.body and REFUSALS[refusal](r, x)
        assert "error" in await host.call("bad")
        assert text(await host.call("echo")) == "done"
        assert (len(server.received("initialize")), len(server.received("tools/call"))) == (1, 2)


async def test_a_server_that_refuses_every_session_causes_no_loop(server):
    async with session(server) as host:
        server.intercept, before = lambda r, x: r.method != "initialize" and x.reply(400), len(server.requests)
        for _ in range(3):
            assert "error" in await host.call("echo")
        assert len(server.requests) - before <= 9
