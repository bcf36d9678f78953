"""The bridge between other people's clients and servers."""

import asyncio
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import pytest
import uvicorn
from mcp import Client, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.server.mcpserver import Context, MCPServer
from pydantic import Field

from tests.bridge.host import COMMAND, HELLO, bridged, text
from tests.support.needs import tool

#: These programs listen on every interface, and have no option against it. `listen` with a host binds
#: later than they expect, so the address is put in one level further down.
LOOPBACK_ONLY = """
import { Server } from "node:net";
const listen = Server.prototype._listen2;
Server.prototype._listen2 = function (_address, port, _family, ...rest) {
  this.once("listening", () => console.log(`port ${this.address().port}`));
  return listen.call(this, "127.0.0.1", port, 4, ...rest);
};
"""
CALLS = {
    "echo": {"message": "héllo\n世界"},
    "get-tiny-image": {},
    "get-structured-content": {"location": "Chicago"},
    "get-annotated-message": {"messageType": "error", "includeImage": True},
    "get-sum": {"a": "not a number"},
    "get-roots-list": {},
    "trigger-sampling-request": {"prompt": "hi"},
    "trigger-elicitation-request": {},
    "trigger-long-running-operation": {"duration": 0.3, "steps": 3},
}


def node(program):
    preload = "data:text/javascript," + quote(LOOPBACK_ONLY)
    return [tool("node/bin/node"), "--import", preload, tool(f"servers/node_modules/.bin/{program}")]


@contextmanager
def everything(transport, port=0):
    command = [*node("mcp-server-everything"), "sse" if transport == "sse" else "streamableHttp"]
    with subprocess.Popen(command, env={"PORT": str(port)}, stdout=subprocess.PIPE, text=True) as child:
        try:
            yield int(next(line for line in child.stdout if line.startswith("port ")).split()[1])
        finally:
            child.kill()


def url_of(port, transport):
    return f"http://127.0.0.1:{port}/{'sse' if transport == 'sse' else 'mcp'}"


def through_bridge(url, transport="http"):
    return StdioServerParameters(command=COMMAND, args=["--transport", transport, url])


async def tour(server):
    seen = {"progress": []}

    async def sample(_context, _params):
        return types.CreateMessageResult(role="assistant", model="m", content=types.TextContent(text="sampled"))

    async def elicit(_context, _params):
        return types.ElicitResult(action="decline")

    async def roots(_context):
        return types.ListRootsResult(roots=[types.Root(uri="file:///work")])

    async def on_progress(done, *_):
        seen["progress"].append(done)

    callbacks = {"sampling_callback": sample, "elicitation_callback": elicit, "list_roots_callback": roots}
    async with Client(server, **callbacks) as client:
        for name, arguments in CALLS.items():
            seen[name] = await client.call_tool(name, arguments, progress_callback=on_progress)
        seen["tools"], seen["prompts"] = await client.list_tools(), await client.list_prompts()
        seen["resources"], seen["templates"] = await client.list_resources(), await client.list_resource_templates()
        seen["resource"] = await client.read_resource(seen["resources"].resources[0].uri)
        seen["prompt"] = await client.get_prompt("args-prompt", {"city": "Oslo"})
    return seen


async def test_the_official_client_gets_the_same_from_server_everything_as_directly(transport):
    with everything(transport) as port:
        url = url_of(port, transport)
        direct = await tour(sse_client(url) if transport == "sse" else url)
        assert await tour(through_bridge(url, transport)) == direct
    assert direct["progress"] == [1, 2, 3]
    assert [name for name in CALLS if direct[name].is_error] == ["get-sum"]


async def test_a_restart_of_server_everything_goes_unseen(transport):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    async with bridged(url_of(port, transport), transport) as host:
        for life in range(2):
            with everything(transport, port):
                if life == 0:
                    await host.request("initialize", HELLO)
                    host.send(method="notifications/initialized")
                host.start("echo", message="hi")
                while "method" in (answer := await host.next()):
                    pass
                assert text(answer) == "Echo: hi"
            await asyncio.sleep(0.2)


@pytest.fixture
async def sdk_server():
    server = MCPServer("stateless")

    @server.tool(name="where")
    async def where(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})], ctx: Context) -> str:
        await ctx.report_progress(1)
        return region

    @server.resource("note://{name}")
    def note(name: str) -> str:
        return name

    with socket.create_server(("127.0.0.1", 0)) as listener:
        web = uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_config=None, ws="none"))
        serving = asyncio.create_task(web.serve([listener]))
        yield url_of(listener.getsockname()[1], "http")
        web.should_exit = True
        await serving


@pytest.mark.parametrize(("mode", "revision"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
async def test_a_server_made_with_the_python_sdk_works(sdk_server, mode, revision):
    progress = []

    async def on_progress(done, *_):
        progress.append(done)

    async with Client(through_bridge(sdk_server), mode=mode) as client:
        assert client.protocol_version == revision
        result = await client.call_tool("where", {"region": " 東京\n"}, progress_callback=on_progress)
        assert (result.content[0].text, progress) == (" 東京\n", [1])
        assert (await client.read_resource("note://a")).contents[0].text == "a"


@pytest.mark.parametrize("scenario", ["initialize", "tools_call", "elicitation-sep1034-client-defaults", "sse-retry"])
def test_a_conformance_scenario_passes(scenario, tmp_path):
    host = f"{sys.executable} {Path(__file__).with_name('conformance_host.py')}"
    command = [*node("conformance"), "client", "--command", host, "--scenario", scenario]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0 and "OVERALL: PASSED" in done.stdout, done.stdout
