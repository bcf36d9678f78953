"""An agent's way to a server, from inside the sandbox."""

import asyncio
from collections import deque

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from plugbox import tracing
from plugbox.errors import InvalidInput
from plugbox.relay.local import LocalServer, LocalTool, text_result
from plugbox_bridge.lines import LineSplitter
from tests.servers.conftest import LATEST, STATELESS, Host, mock, shell
from tests.support.sandboxes import eventually, every_backend, run


class Stub:
    """The stub's process, with the methods of a relay's client."""

    def __init__(self, process):
        self.process, self._splitter, self._lines = process, LineSplitter(1 << 30), deque()

    def send(self, message):
        self.process.stdio.write(message + b"\n")

    async def receive(self):
        while not self._lines and (data := await self.process.stdio.read()):
            self._lines.extend(self._splitter.feed(data))
        return self._lines.popleft() if self._lines else None


async def agent(bench, revision=LATEST, rename=None, command=None, **capabilities):
    host = Host(
        Stub(await bench.sandbox.spawn(command or await bench.servers.expose("mock", rename))), revision, capabilities
    )
    if revision != STATELESS:
        await host.answer(host.begin_handshake())
    return host


@every_backend
async def test_an_agent_uses_the_warm_server_whatever_it_declares(bench):
    status = await bench.run()
    host = await agent(bench, sampling={}, elicitation={})
    assert await host.tools() == status.tools
    assert await host.call("echo", value="x" * 3_000_000) == "x" * 3_000_000
    assert (await host.facts("about"))["starts"] == 1
    host.client.process.stdio.write_eof()
    assert await host.client.process.wait() == 0


async def test_its_probe_is_refused_while_the_server_is_still_starting(bench, monkeypatch):
    monkeypatch.setattr("plugbox.relay.relay.PATIENCE_SECONDS", 600)
    await bench.apply(bench.plugin({"mock": shell("cat >/dev/null")}))
    assert (await (await agent(bench, STATELESS)).request("server/discover"))["error"]["code"] == -32601


async def test_its_connection_outlasts_a_crash(bench):
    await bench.run()
    host = await agent(bench)
    await host.answer(host.begin_call("die"))
    assert (await host.facts("about"))["starts"] == 2


async def test_the_calls_of_a_killed_agent_are_cancelled(bench, monkeypatch):
    monkeypatch.setattr("plugbox.servers.stub.LINGER_SECONDS", 0.01)
    await bench.run()
    host = await agent(bench)
    host.begin_call("wait", {"progressToken": 1})
    await host.heard("notifications/progress")
    host.client.process.kill()
    await eventually(lambda: not bench.servers.busy)


@pytest.mark.parametrize("server", [LATEST, STATELESS])
async def test_renamed_tools_are_mapped_back_and_disabled_by_their_real_names(bench, server):
    status = await bench.run(mock(server), disabled_tools=["forbidden"])
    host = await agent(bench, rename=lambda names: {name: f"shown_{name}" for name in names})
    assert await host.call("shown_echo", value="before listing") == "before listing"
    assert await host.tools() == await host.tools() == [f"shown_{name}" for name in status.tools]
    for name in "shown_forbidden", "forbidden":
        assert "error" in await host.answer(host.begin_call(name))
    await host.call("shown_add_tool", name="late")
    assert "shown_late" in await host.tools()
    assert await host.call("shown_late") == "late"
    assert "echo" in await (await bench.host()).tools()


async def test_the_stub_of_a_server_that_has_gone_says_so(bench):
    await bench.run()
    command = await bench.servers.expose("mock")
    await bench.apply()
    ran = await run(bench.sandbox, *command)
    assert (ran.status, "not part of" in ran.stderr) == (1, True)


async def test_each_label_has_its_own_tools_and_a_change_holds_for_open_connections(bench):
    status = await bench.run()
    main = await agent(bench)
    narrow = await agent(bench, command=await bench.servers.expose("mock", label="sub", only=frozenset({"echo"})))
    assert (await main.tools(), await narrow.tools(), await narrow.tools()) == (status.tools, ["echo"], ["echo"])
    for params in {"name": "forbidden"}, {"name": "echo", "NAME": "forbidden"}:
        assert (await narrow.request("tools/call", params))["error"]["code"] == -32602
    await bench.servers.expose("mock", label="sub")
    await narrow.heard("notifications/tools/list_changed")
    assert await narrow.call("forbidden") == "ran"


class Hooks:
    def __init__(self):
        self.cancelled = asyncio.Event()

    def wants(self, tool):
        return tool != "about"

    async def __call__(self, tool, arguments, proceed):
        if tool == "forbidden":
            return text_result("blocked", is_error=True)
        try:
            result = await proceed({"value": arguments["value"] + " before"} if tool == "echo" else arguments)
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return text_result(result["content"][0]["text"] + " after")


async def test_an_interceptor_can_block_and_change_calls_and_ends_with_them(bench):
    await bench.run()
    host = await agent(bench, command=await bench.servers.expose("mock", interceptor=(hooks := Hooks())))
    assert (await host.call("echo", value="x"), await host.call("forbidden")) == ("x before after", "blocked")
    assert not (await host.facts("about"))["forbidden"]
    assert (await host.answer(host.begin_call("absent")))["error"]["code"] == -32601
    waiting = host.begin_call("wait", {"progressToken": 1})
    await host.heard("notifications/progress")
    host.send(method="notifications/cancelled", params={"requestId": waiting})
    await hooks.cancelled.wait()
    assert len(await (await bench.host()).sent("notifications/cancelled")) == 1


async def test_an_agent_can_be_given_tools_of_plugboxs_own(bench):
    async def greet(arguments):
        if "name" not in arguments:
            raise InvalidInput("Give a name.")
        return text_result(f"Hello, {arguments['name']}")

    def server(name):
        return LocalServer([LocalTool(name, "Greets.", {"type": "object"}, greet)])

    host = await agent(bench, command=await bench.servers.expose_local("own", server("greet")))
    assert (await host.tools(), await host.call("greet", name="Ada")) == (["greet"], "Hello, Ada")
    assert (await host.answer(host.begin_call("greet")))["result"] == text_result("Give a name.", is_error=True)
    await bench.servers.expose_local("own", server("hail"))
    await host.heard("notifications/tools/list_changed")
    assert (await host.tools(), bench.servers.statuses()) == (["hail"], [])


async def test_a_calls_span_is_a_child_of_its_callers_or_of_its_agents_turn(bench, monkeypatch):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    await bench.run()
    await bench.servers.expose("mock")
    monkeypatch.setattr(tracing, "_tracer", provider.get_tracer("test"))
    with tracing.span("turn"):
        host = await agent(bench)
    with tracing.span("request"):
        await host.call("echo")
        await bench.servers.call("mock", "give", {"result": {"isError": True}})
    turn, echo, give, request = spans.get_finished_spans()
    assert (echo.name, echo.parent, give.parent) == ("tools/call echo", turn.context, request.context)
    assert give.attributes == {"server": "mock", "error.type": "tool_error"}
