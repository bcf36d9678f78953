"""Public MCP servers on the image's own Node and Python. They travel as a package: no host folder is shared."""

import shutil

from msgspec.structs import replace

from plugbox import Configuration, Runner, load
from plugbox.settings import Docker
from tests.support.needs import lacking, tool
from tests.support.sessions import text_of


def node_server(name, **entry):
    return {
        "command": "node",
        "args": [f"${{PLUGIN_ROOT}}/node_modules/@modelcontextprotocol/{name}/dist/index.js"],
    } | entry


async def test_real_servers_run_from_the_pool_and_keep_their_data(docker_settings, make_plugin):
    libraries = tool("servers/python") / "lib/python3.11/site-packages"
    if not libraries.exists():
        lacking("mcp-server-time installed for Python 3.11, which the sandbox image has")
    servers = {
        "everything": node_server("server-everything"),
        "memory": node_server("server-memory", env={"MEMORY_FILE_PATH": "${PLUGIN_DATA}/memory.jsonl"}),
        "time": {
            "command": "python3",
            "args": ["-m", "mcp_server_time", "--local-timezone", "UTC"],
            "env": {"PYTHONPATH": "${PLUGIN_ROOT}/python"},
        },
    }
    root = make_plugin("real", servers)
    unneeded = shutil.ignore_patterns(".bin", "*.map", "*.ts", "*.md", "__pycache__", "@octokit")
    shutil.copytree(tool("servers/node_modules"), root / "node_modules", ignore=unneeded)
    shutil.copytree(libraries, root / "python", ignore=unneeded)
    configuration = Configuration(plugins=[load(root, settings=docker_settings)])

    async with Runner(replace(docker_settings, docker=Docker(), pool_size=1)) as runner:
        await runner.warmed()
        session = await runner.open("real", configuration)
        assert [(server.state, server.error) for server in session.report().servers] == [("ready", None)] * 3
        assert "42" in text_of(await session.call("everything", "get-sum", {"a": 40, "b": 2}))
        assert "+09:00" in text_of(await session.call("time", "get_current_time", {"timezone": "Asia/Tokyo"}))
        entity = {"name": "Ada", "entityType": "person", "observations": ["wrote the first program"]}
        await session.call("memory", "create_entities", {"entities": [entity]})
    async with Runner(docker_settings) as runner:
        session = await runner.open("real", configuration, start=["memory"])
        assert "wrote the first program" in text_of(await session.call("memory", "read_graph", {}))
