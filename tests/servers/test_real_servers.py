"""Servers that others wrote, through the `plugbox` command and the official client."""

import json
import os
import sysconfig

import pytest
from mcp import Client, StdioServerParameters, types

from tests.servers.conftest import LATEST, META, STATELESS
from tests.support.needs import tool
from tests.support.sessions import PLUGBOX

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

ENVELOPE = {META + "protocolVersion": STATELESS, META + "clientCapabilities": {}}
PROBE = json.dumps({"jsonrpc": "2.0", "id": "probe", "method": "server/discover", "params": {"_meta": ENVELOPE}}) + "\n"
SDK_SERVER = """
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("sdk")

@server.tool()
async def revision(ctx: Context) -> str:
    await ctx.report_progress(1, 2)
    return ctx.request_context.protocol_version

server.run()
"""


@pytest.fixture
def cli(cli):
    """The installed servers are shown to the sandbox as toolchains."""
    shown = tool("servers").resolve(), sysconfig.get_path("purelib")
    cli.env["PLUGBOX_TOOLCHAINS"] = json.dumps([os.path.realpath(folder) for folder in shown])
    cli.env["PATH"] = f"{tool('node/bin').resolve()}:{cli.env['PATH']}"
    return cli


def npm_server(name, **env):
    program = tool(f"servers/node_modules/@modelcontextprotocol/{name}/dist/index.js").resolve()
    return {"command": "node", "args": [str(program)], "env": env}


def official(cli, plugin, server, **options):
    command = StdioServerParameters(command=PLUGBOX, args=["mcp", "-p", str(plugin), server], env=cli.env)
    return Client(command, read_timeout_seconds=90, **options)


@pytest.mark.parametrize("mode", ["auto", STATELESS])
async def test_the_official_client_uses_all_of_server_everything(cli, make_plugin, mode):
    progress = []

    async def sample(_, params):
        answer = types.TextContent(type="text", text=f"sampled {params.max_tokens}")
        return types.CreateMessageResult(role="assistant", model="mock", content=answer)

    async def elicit(*_):
        return types.ElicitResult(action="accept", content={"name": "Ada"})

    async def note(done, *_):
        progress.append(done)

    async def said(name, **arguments):
        result = await client.call_tool(name, arguments, progress_callback=note)
        assert not result.is_error
        return "".join(part.text for part in result.content)

    plugin = make_plugin("everything", {"everything": npm_server("server-everything")})
    options = {"mode": mode, "sampling_callback": sample, "elicitation_callback": elicit}
    async with official(cli, plugin, "everything", **options) as client:
        assert {"echo", "trigger-sampling-request"} <= {it.name for it in (await client.list_tools()).tools}
        assert await said("echo", message="héllo") == "Echo: héllo"
        resource = (await client.list_resources()).resources[0]
        assert (await client.read_resource(str(resource.uri))).contents[0].text
        assert "args-prompt" in {it.name for it in (await client.list_prompts()).prompts}
        assert "Oslo" in (await client.get_prompt("args-prompt", {"city": "Oslo"})).messages[0].content.text
        await said("trigger-long-running-operation", duration=0.3, steps=3)
        assert progress[:2] == [1, 2]
        assert "sampled 17" in await said("trigger-sampling-request", prompt="hi", maxTokens=17)
        assert "Ada" in await said("trigger-elicitation-request")
        assert "file:///workspace" in await said("get-roots-list")


async def test_the_official_client_uses_mcp_server_time(cli, make_plugin):
    (packages,) = tool("servers/python").resolve().glob("lib/*/site-packages")
    entry = {"command": "python3", "args": ["-S", "-m", "mcp_server_time"], "env": {"PYTHONPATH": str(packages)}}
    async with official(cli, make_plugin("time", {"time": entry}), "time") as client:
        arguments = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
        result = await client.call_tool("convert_time", arguments)
    assert "T21:00:00+09:00" in json.loads(result.content[0].text)["target"]["datetime"]


@pytest.mark.parametrize(("mode", "opening"), [(STATELESS, ""), ("legacy", PROBE)], ids=["new-to-old", "old-to-new"])
async def test_the_official_client_and_server_work_across_eras(cli, make_plugin, mode, opening):
    """The official server keeps to the era of its first request, so after a probe it speaks 2026-07-28 alone."""
    progress = []

    async def note(done, *_):
        progress.append(done)

    env = {"PYTHONPATH": os.path.realpath(sysconfig.get_path("purelib"))}
    entry = {"command": "sh", "args": ["-c", "cat opening - | python3 -S server.py"], "env": env}
    plugin = make_plugin("sdk", {"sdk": entry}, {"server.py": SDK_SERVER, "opening": opening})
    async with official(cli, plugin, "sdk", mode=mode) as client:
        result = await client.call_tool("revision", progress_callback=note)
        assert {client.protocol_version, result.structured_content["result"]} == {LATEST, STATELESS}
    assert progress == [1]


def test_what_server_memory_stored_outlasts_the_command_and_an_update_within_its_session(cli, make_plugin):
    servers = {"memory": npm_server("server-memory", MEMORY_FILE_PATH="${PLUGIN_DATA}/memory.jsonl")}
    plugin = make_plugin("memory", servers)

    def remembered(*flags):
        graph = cli.json("call", "-p", plugin, *flags, "memory", "read_graph")["structuredContent"]
        return [entity["name"] for entity in graph["entities"]]

    entities = [{"name": "Ada", "entityType": "person", "observations": []}]
    cli("call", "-p", plugin, "memory", "create_entities", json.dumps({"entities": entities}))
    assert remembered() == ["Ada"]
    make_plugin("memory", servers, {"CHANGES.md": "A new version."})
    assert remembered() == ["Ada"]
    assert remembered("--session", "other") == []


@pytest.mark.parametrize("mode", ["legacy", STATELESS])
async def test_the_official_client_uses_two_published_servers_through_the_one_endpoint(cli, make_plugin, mode):
    async def sample(*_):
        return types.CreateMessageResult(
            role="assistant", model="m", content=types.TextContent(type="text", text="Ada")
        )

    memory = npm_server("server-memory", MEMORY_FILE_PATH="${PLUGIN_DATA}/memory.json")
    plugin = make_plugin("both", {"everything": npm_server("server-everything"), "memory": memory})
    command = StdioServerParameters(command=PLUGBOX, args=["mcp", "-p", str(plugin)], env=cli.env)
    async with Client(command, read_timeout_seconds=90, mode=mode, sampling_callback=sample) as client:
        assert (
            "Ada" in (await client.call_tool("everything__trigger_sampling_request", {"prompt": "p"})).content[0].text
        )
        assert "entities" in (await client.call_tool("memory__read_graph", {})).content[0].text
        assert {"everything__get_sum", "memory__read_graph"} <= {it.name for it in (await client.list_tools()).tools}
        first = (await client.list_resources()).resources[0]
        assert (await client.read_resource(first.uri)).contents[0].uri == first.uri
        link = (await client.call_tool("everything__get_resource_links", {"count": 1})).content[-1]
        assert (await client.read_resource(link.uri)).contents
        assert (await client.get_prompt((await client.list_prompts()).prompts[0].name)).messages
