"""The route that lends a model's API to the sandbox, and keeps the key."""

import json
import threading
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plugbox.errors import EgressRefused, InvalidInput, Refused
from plugbox.gate.model.endpoints import recognise, upstream_target
from plugbox.gate.model.flat_tools import FlatTools
from tests.gate.servers import Web, company_tls
from tests.support.sandboxes import eventually, every_backend, python, run

KEY = "sk-real-0123456789abcdef"


class Budget:
    def __init__(self, steps=9):
        self.steps, self.answers = steps, []

    async def admit(self):
        self.steps -= 1
        return "The step budget is spent." if self.steps < 0 else None

    def answered(self, status, error):
        self.answers.append((status, error))


@pytest.fixture
def lend(open_gate, sandbox, web):
    @asynccontextmanager
    async def route(url=None, key=KEY, api="openai", trusted=True, network=None, **options):
        gate = await open_gate(**network or {"policy": "none"})
        url = url or f"http://127.0.0.1:{web.port}/base/"
        async with gate.credential_route(sandbox, url, key, api=api, trusted=trusted, **options) as lent:
            yield lent

    return route


def post(route, path="/responses", header="Authorization: Bearer"):
    return ["curl", "-sS", "--path-as-is", "-H", f"{header} {route.placeholder}", "-d", "{}", route.base_url + path]


async def ask(sandbox, command, *more):
    body, _, status = (await run(sandbox, *command, *more, "-w", "\n%{http_code}")).stdout.rpartition("\n")
    return int(status), body


@every_backend
async def test_the_key_is_added_outside_and_only_during_the_block(lend, sandbox, web):
    async with lend() as route:
        assert await ask(sandbox, post(route), "-H", "X-HTTP-Method-Override: DELETE") == (200, "hello")
        assert (await run(sandbox, "curl", "-fs", "--noproxy", "", f"http://127.0.0.1:{web.port}/")).status
    assert (await run(sandbox, *post(route))).status == 7
    [seen] = web.seen
    assert (seen.target, seen.body, seen.headers["authorization"]) == ("/base/responses", b"{}", f"Bearer {KEY}")
    assert "x-http-method-override" not in seen.headers and route.placeholder not in str(seen)


@pytest.mark.parametrize(
    ("api", "path", "header"),
    [
        ("openai", "/chat/completions", "api-key"),
        ("anthropic", "/messages?beta=true", "x-api-key"),
        ("anthropic", "/messages/count_tokens", "x-api-key"),
        ("gemini", "/v1beta/models/gemini-2.5-pro:streamGenerateContent?alt=sse", "x-goog-api-key"),
    ],
)
async def test_each_api_gets_the_key_where_its_client_put_the_placeholder(lend, sandbox, web, api, path, header):
    async with lend(api=api) as route:
        assert await ask(sandbox, post(route, path, f"{header}:")) == (200, "hello")
    assert [(seen.target, seen.headers[header]) for seen in web.seen] == [(f"/base{path}", KEY)]


@pytest.mark.parametrize(
    "request_line",
    [
        "POST /v1/files",
        "GET /v1/responses",
        "GET /v1/responses/resp_1",
        "DELETE /v1/models/ft",
        "GET /v1/models/..",
        "GET /v1/models/a/../../files",
        "GET /v1/models/%2e%2e%2ffiles",
        "GET /v1/models/a;/files",
        "POST /v1/responses/../files",
        "POST /v1//responses",
        "POST /v1/responses#",
        "POST /responses",
        "POST http://elsewhere.example/v1/responses",
        "POST /v1/messages/batches",
        "POST /v1/models/a:batchGenerateContent",
    ],
)
def test_other_requests_are_not_recognised(request_line):
    assert [recognise(api, *request_line.split()) for api in ("openai", "anthropic", "gemini")] == [None] * 3


@given(st.lists(st.sampled_from(["/", ".", "..", "a", "%2f", "\\", "?", "&", "key=x", "#", ":", "alt=sse"])))
def test_no_target_leaves_the_models_method(pieces):
    text = "".join(pieces)
    targets = f"/v1/models/a{text}:generateContent", f"/v1/models/a:generateContent?{text}"
    for call in filter(None, (recognise("gemini", "POST", target) for target in targets)):
        path, _, query = upstream_target("/base", "api-version=1", call).partition("?")
        assert path.split("/")[:-1] == ["", "base", "models"] and path.endswith(":generateContent")
        assert not set(path) & set("%\\#") and "&key=" not in query and query.startswith("api-version=1")


async def test_what_is_refused_never_reaches_the_api(lend, sandbox, web):
    async with lend(watcher=Budget(0)) as route:
        assert (await ask(sandbox, post(route, "/files")))[0] == 404
        assert (await ask(sandbox, ["curl", "-s", f"{route.base_url}/models"]))[0] == 404
        assert (await ask(sandbox, post(route, header="X-Other:")))[0] == 401
        status, body = await ask(sandbox, post(route))
        assert (status, json.loads(body)["error"]["message"]) == (400, "The step budget is spent.")
    assert web.connections == 0


async def test_an_answer_streams_and_ends_with_the_block(lend, sandbox, web):
    closed = threading.Event()

    def stream(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n")
        handler.rfile.read(1)
        closed.set()

    web.default = stream
    async with lend() as route:
        with await sandbox.spawn([*post(route), "-N"]) as abandoned:
            assert await abandoned.stdio.read() == b"first"
        await eventually(closed.is_set)  # Nobody pays for an answer that nobody reads.
        process = await sandbox.spawn([*post(route), "-N"])
        assert await process.stdio.read() == b"first"
    with process:
        assert await process.wait() != 0


async def test_an_error_is_redacted_and_shown_to_the_watcher(lend, sandbox, web):
    web.default = lambda handler: handler.answer(f"bad key {KEY}".encode(), 529, X_Echo=KEY, Retry_After=3)
    async with lend(watcher=(budget := Budget())) as route:
        status, shown = await ask(sandbox, post(route), "-i", "--compressed")
    assert (status, budget.answers) == (529, [(529, "bad key [redacted]")])
    assert KEY not in shown and "Retry-After: 3" in shown
    assert web.seen[0].headers["accept-encoding"] == "identity"


async def test_an_error_that_comes_before_the_upload_ends_is_delivered(lend, sandbox, web):
    code = """
import http.client, sys
link = http.client.HTTPConnection(sys.argv[1])
link.request("POST", "/v1/responses", bytes(20_000_000), {"Authorization": "Bearer " + sys.argv[2]})
print(link.getresponse().status)"""

    class Impatient(web.RequestHandlerClass):
        def do_POST(self):
            self.answer(b"too large", 413)
            self.rfile.read(int(self.headers["Content-Length"]))

    web.RequestHandlerClass = Impatient
    async with lend() as route:
        assert await python(sandbox, code, urlsplit(route.base_url).netloc, route.placeholder) == "413"


async def test_a_redirect_is_not_followed_or_passed_on(lend, sandbox, web):
    web.default = lambda handler: handler.answer(status=307, Location="/elsewhere")
    async with lend() as route:
        status, body = await ask(sandbox, post(route), "-L")
    assert (status, len(web.seen)) == (400, 1) and "redirects" in body


async def test_an_api_that_is_down_is_reported(lend, sandbox, web):
    async with lend(f"http://127.0.0.2:{web.port}", watcher=(budget := Budget())) as route:
        assert (await ask(sandbox, post(route)))[0] == 502
    assert budget.answers == [(None, f"Cannot reach 127.0.0.2:{web.port}: Connection refused.")]


async def test_a_tls_connection_is_kept_and_replaced_once_it_is_stale(lend, sandbox, tmp_path, audit):
    def answer_and_leave(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhelloHTTP/1.1 408 Timeout\r\n\r\n")

    context, file = company_tls(tmp_path, "api.test")
    with Web(context) as api:
        async with lend(f"https://api.test:{api.port}/v1?api-version=7", network={"ca_bundle": file}) as route:
            for _ in range(3):
                assert await ask(sandbox, post(route, "/responses?api-version=1&key=x")) == (200, "hello")
            assert (api.connections, api.seen[0].target) == (1, "/v1/responses?api-version=7")
            api.default = answer_and_leave
            for _ in range(2):
                assert await ask(sandbox, post(route)) == (200, "hello")
    assert [line["via"] for line in audit.lines] == ["model"] * api.connections


async def test_a_local_model_gets_no_key(lend, sandbox, web):
    async with lend(key="") as route:
        assert (await ask(sandbox, post(route, header="X-Other:")))[0] == 401
        assert await ask(sandbox, post(route)) == (200, "hello")
    assert "authorization" not in web.seen[0].headers


async def test_a_token_for_anthropics_api_is_sent_as_a_bearer(lend, sandbox, web):
    async with lend(api="anthropic-bearer") as route:
        await ask(sandbox, post(route, "/messages", "x-api-key:"))
    assert (web.seen[0].headers["authorization"], web.seen[0].headers.get("x-api-key")) == (f"Bearer {KEY}", None)


async def test_a_held_routes_port_serves_nothing_and_cannot_be_taken_until_it_is_reused(make_gate, sandbox, web):
    def lend(**options):
        url = f"http://127.0.0.1:{web.port}"
        return make_gate().credential_route(sandbox, url, KEY, api="openai", trusted=True, **options)

    async with lend() as first:
        first.hold()
    assert (await run(sandbox, *post(first))).status
    with pytest.raises(Refused):
        await sandbox.listen(("127.0.0.1", urlsplit(first.base_url).port), None)
    async with lend(reuse=first):
        assert (await ask(sandbox, post(first)))[0] == 200
    assert len(web.seen) == 1


@given(st.integers(1, 200))
def test_namespaced_tools_go_out_as_functions_and_their_calls_come_back_namespaced(size):
    tool, call = {"type": "function", "name": "a__b"}, {"type": "function_call", "name": "a__b", "namespace": "mcp__s"}
    said = {"role": "user", "content": "a namespace"}
    tools = FlatTools()
    body = {"tools": [{"type": "namespace", "name": "mcp__s", "tools": [tool]}, tool], "input": [said, call]}
    flat = {"type": "function_call", "name": "mcp__s__a__b"}
    assert json.loads(tools.request(json.dumps(body).encode())) == {
        "tools": [tool | {"name": flat["name"]}, tool],
        "input": [said, flat],
    }
    events = [{"item": flat}, {"delta": "function_call"}, {"response": {"output": [flat | {"name": "own"}, flat]}}]
    stream = "".join(f"event: e\r\ndata: {json.dumps(event)}\r\n\r\n" for event in events).encode()
    pieces = [stream[start : start + size] for start in range(0, len(stream), size)]
    lines = b"".join(map(tools.answer, [*pieces, b""])).splitlines()
    assert [json.loads(line[5:]) for line in lines if line.startswith(b"data:")] == [
        {"item": call},
        events[1],
        {"response": {"output": [flat | {"name": "own"}, call]}},
    ]


@pytest.mark.parametrize("body", [b"", b"[]", b'{"tools": 1}', b'{"tools": [{"type": "namespace"}], "input": "hi"}'])
def test_a_request_without_namespaced_tools_is_sent_as_it_came(body):
    assert FlatTools().request(body) == body


async def test_only_a_reused_route_accepts_the_last_placeholder(make_gate, sandbox, web):
    def lend(**options):
        return make_gate().credential_route(
            sandbox, f"http://127.0.0.1:{web.port}", KEY, api="openai", trusted=True, **options
        )

    async with lend() as first:
        pass
    async with lend(reuse=first):
        assert (await ask(sandbox, post(first)))[0] == 200
    async with lend() as fresh, lend() as overlapping:
        assert fresh.base_url == first.base_url != overlapping.base_url
        assert (await ask(sandbox, post(first)))[0] == 401


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"trusted": False, "network": {"policy": "public"}}, EgressRefused),
        ({"url": "file:///etc"}, InvalidInput),
        ({"url": "http://me:word@api.test"}, InvalidInput),
        ({"key": "two\nlines"}, InvalidInput),
    ],
)
async def test_a_bad_route_is_refused_at_once(lend, options, error):
    with pytest.raises(error):
        async with lend(**options):
            pass
