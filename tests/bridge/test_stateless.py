"""Revision 2026-07-28."""

import asyncio

import pytest

from plugbox_bridge import metadata
from tests.bridge.host import bridged, until

META = {"_meta": {metadata.REVISION_KEY: "2026-07-28"}}


def marked(name, kind="string"):
    return {"type": kind, "x-mcp-header": name}


def tool(name, **properties):
    return {"name": name, "inputSchema": {"type": "object", "properties": properties}}


@pytest.mark.parametrize(
    ("text", "sent"),
    [
        ("us-west1", "us-west1"),
        ("Hello, 世界", "=?base64?SGVsbG8sIOS4lueVjA==?="),
        (" padded ", "=?base64?IHBhZGRlZCA=?="),
        ("line1\nline2", "=?base64?bGluZTEKbGluZTI=?="),
        ("=?base64?literal?=", "=?base64?PT9iYXNlNjQ/bGl0ZXJhbD89?="),
    ],
)
def test_a_value_that_a_header_cannot_carry_is_wrapped(text, sent):
    assert metadata.header_value(text) == sent


@pytest.mark.parametrize(
    "properties",
    [
        {"a": marked("")},
        {"a": marked("A\r\nB")},
        {"a": marked("A", "number")},
        {"a": marked("A"), "b": marked("a")},
        {"a": {"items": marked("A")}},
        {"a": {"anyOf": [{"properties": {"b": marked("A")}}]}},
    ],
)
def test_a_misplaced_or_malformed_mark_makes_a_tool_invalid(properties):
    with pytest.raises(ValueError, match="x-mcp-header"):
        metadata.marks_of({"properties": properties})


def test_headers_are_derived_from_nested_arguments_and_leave_out_nulls():
    inner = {"properties": {"n": marked("N", "integer")}, "default": marked("only data")}
    marks = metadata.marks_of({"properties": {"a": inner, "b": marked("B", "boolean"), "c": marked("C")}})
    params = {"name": "t", "arguments": {"a": {"n": 42.0}, "b": False, "c": None}}
    headers = metadata.headers_for("2026-07-28", "tools/call", params, {"t": marks})
    assert set(headers[1:]) == {b"Mcp-Method: tools/call", b"Mcp-Name: t", b"Mcp-Param-N: 42", b"Mcp-Param-B: false"}
    assert metadata.headers_for("2026-07-28", "tasks/get", {"taskId": "7"}, {})[-1] == b"Mcp-Name: 7"


async def test_a_mismatch_makes_the_bridge_list_the_tools_unseen_and_retry_once(server):
    pages = {
        None: {"tools": [tool("plain"), tool("invalid", a=marked("a b"))], "nextCursor": "2"},
        "2": {"tools": [tool("sql", region=marked("Region"))]},
    }

    def serve(request, exchange):
        reply = {"jsonrpc": "2.0", "id": request.message["id"]}
        if request.method == "tools/list":
            return exchange.reply(200, reply | {"result": pages[request.message["params"].get("cursor")]})
        if request.headers["Mcp-Param-Region"] == "west":
            return exchange.reply(200, reply | {"result": {}})
        return exchange.reply(400, reply | {"error": {"code": -32020, "message": "mismatch"}})

    server.intercept = serve
    async with bridged(server.url()) as host:
        assert (await host.request("tools/list", META))["result"] == {"tools": [tool("plain")], "nextCursor": "2"}
        assert "result" in await host.request("tools/call", META | {"name": "sql", "arguments": {"region": "west"}})
        assert (await host.request("tools/call", META | {"name": "plain"}))["error"]["code"] == -32020
    assert len(server.received("tools/call")) == 4
    assert {request.verb for request in server.requests} == {"POST"}


async def test_a_cancellation_closes_the_stream_and_is_not_posted(server):
    server.intercept = lambda _, x: x.open_stream() or (x.wait_for_hangup() and not server.release.set())
    async with bridged(server.url()) as host:
        host.send(id=1, method="subscriptions/listen", params=META)
        await until(server, lambda: server.requests)
        for key in 1, "unknown":
            host.send(method="notifications/cancelled", params={"requestId": key})
        assert await asyncio.to_thread(server.release.wait, 30)
    assert [request.method for request in server.requests] == ["subscriptions/listen"]
    assert await host.bridge.receive() is None


async def test_half_an_emoji_in_the_arguments_does_not_cost_the_headers(server):
    async with bridged(server.url()) as host:
        await host.request("tools/call", META | {"name": "echo", "arguments": {"text": "\ud83d"}})
    assert server.requests[0].headers["Mcp-Name"] == "echo"
