"""No request hangs, whatever the server replies."""

import json

import pytest

from tests.bridge.host import first_error, session, text
from tests.support.remote_mcp import RemoteServer


def on_calls(respond):
    return lambda request, exchange: request.method == "tools/call" and respond(exchange, request.message["id"])


def answer(key, **members):
    return {"jsonrpc": "2.0", "id": key, **(members or {"result": {}})}


def cut_short(exchange, _):
    exchange.wfile.write(b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"jsonrpc"')
    exchange.close_connection = True
    return True


def streamed(*events):
    def respond(exchange, _):
        exchange.open_stream()
        for event in events:
            exchange.event(event)
        return exchange.end_stream()

    return respond


BAD_REPLIES = {
    "an HTML page": lambda x, _: x.reply(200, b"<html>Sign in</html>", "text/html; charset=utf-8"),
    "502 Bad Gateway with an HTML page": lambda x, _: x.reply(502, b"<html>", "text/html"),
    "202 Accepted with an empty body": lambda x, _: x.reply(202),
    "not JSON-RPC": lambda x, _: x.reply(200, b'{"jsonrpc":'),
    "no method, result or error": lambda x, key: x.reply(200, {"id": key}),
    "can't decode byte": lambda x, key: x.reply(200, b'{"id":%d,"result":"\xff"}' % key),
    "recursion": lambda x, key: x.reply(200, b'{"id":%d,"result":%b}' % (key, b"[" * 200_000)),
    "not the answer to this request": lambda x, _: x.reply(200, answer("another")),
    "400 Bad Request: no good": lambda x, _: x.reply(400, answer(None, error={"code": -32600, "message": "no good"})),
    "200 OK: no good": lambda x, _: x.reply(200, answer(None, error={"code": -32600, "message": "no good"})),
    "401 Unauthorized": lambda x, key: x.reply(401, answer(key, error={"code": 1, "message": "who?"})),
    "was cut": cut_short,
    "ended early": streamed(),
    "sent a message that is not JSON-RPC": streamed(b"<oops>"),
}


async def test_each_bad_reply_fails_its_call_with_the_cause(server):
    async with session(server) as host:
        for cause, respond in BAD_REPLIES.items():
            server.intercept = on_calls(respond)
            error = (await host.call("echo"))["error"]
            assert cause in error["message"]
            assert error["data"]["status"] == (int(cause[:3]) if cause[0].isdigit() else 200)
        server.intercept = None
        assert await host.works()


async def test_a_refused_handshake_has_the_status_and_no_secret(transport):
    def echo_secrets(request, exchange):
        said = f"bad {request.headers['Authorization'].split()[1]} at {request.path}"
        return exchange.reply(status, answer(None, error={"code": -1, "message": said}))

    with RemoteServer(intercept=echo_secrets) as server:
        for status in 401, 403, 400, 500:
            url = server.url(transport) + "?key=s3cret-query"
            error = await first_error(url, transport, headers={"Authorization": "Bearer s3cret-header"})
            assert error["data"]["status"] == status
            assert "s3cret" not in json.dumps(error)


@pytest.mark.parametrize(("status", "code"), [(404, -32601), (404, -32002), (400, -32602), (500, -32603)])
async def test_the_servers_own_error_is_passed_on_and_is_no_lost_session(server, status, code):
    error = {"code": code, "message": "no", "data": [1]}
    async with session(server) as host:
        server.intercept = on_calls(lambda x, key: x.reply(status, answer(key, error=error)))
        assert (await host.call("echo"))["error"] == error
        assert len(server.received("tools/call")) == 1


async def test_garbage_on_the_shared_stream_fails_only_calls_that_get_no_answer(server, monkeypatch):
    monkeypatch.setattr("plugbox_bridge.link._DOUBT_S", 0.2)
    async with session(server, "sse") as host:
        server.intercept = on_calls(lambda x, key: server.push(b'{"id":%d,"result":{,}' % key) or x.reply(202))
        assert "not JSON-RPC" in (await host.call("echo"))["error"]["message"]
        server.intercept = on_calls(lambda x, _: server.push(b"<oops>") or x.reply(202))
        assert "not JSON-RPC" in (await host.call("echo"))["error"]["message"]
        server.intercept = None
        assert await host.works()


async def test_a_stream_without_an_endpoint_fails_what_waits(server, monkeypatch):
    monkeypatch.setattr("plugbox_bridge.transports.legacy._ENDPOINT_S", 0.2)
    server.intercept = lambda _, exchange: exchange.open_stream() or exchange.wait_for_hangup()
    assert "no endpoint event" in (await first_error(server.url("sse"), "sse"))["message"]


async def test_a_message_is_forwarded_byte_for_byte_but_on_one_line(server):
    result = rb'{"n": 1.50, "big": 123456789012345678901234567890, "half": "\ud83d"}'
    body = b'\xef\xbb\xbf{\r\n "id": "k",\r\n "result": %b, "new": 1\r\n}\r\n' % result
    request = b'{"id":"k", "method":"tools/call","params":{"x":1e2,"half":"\\udc00"},"jsonrpc":"2.0","new":1}'
    async with session(server) as host:
        server.intercept = on_calls(lambda x, _: x.reply(200, body))
        host.bridge.send(request)
        assert await host.bridge.receive() == b'{ "id": "k", "result": %b, "new": 1}' % result
        assert server.received("tools/call")[0].body == request


async def test_a_batch_passes_whole_and_what_it_leaves_unanswered_fails(server):
    batch = [{"jsonrpc": "2.0", "id": key, "method": "ping"} for key in "abc"]
    async with session(server) as host:
        server.intercept = lambda r, x: r.message == batch and x.reply(200, [answer("a"), answer("b")])
        host.bridge.send(json.dumps(batch).encode())
        assert await host.next() == [answer("a"), answer("b")]
        assert "error" in await host.answer_to("c")


async def test_a_bad_message_of_the_client_is_answered_and_not_sent(server):
    async with session(server) as host:
        for line, key in (b"hello", None), (b"[]", None), (b'{"id":5,"method":"ping",', 5), (b'{"id":6}', 6):
            host.bridge.send(line)
            assert (await host.answer_to(key))["error"]["code"] == -32700
        key = host.start("wait")
        host.send(id=key, method="ping")
        assert "in flight already" in (await host.answer_to(key))["error"]["message"]
        server.release.set()
        assert text(await host.answer_to(key)) == "done"
