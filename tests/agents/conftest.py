import json
import shlex
import tempfile
from pathlib import Path

import pytest
from msgspec.structs import replace

from plugbox import Configuration, Runner, load
from plugbox.settings import Network
from tests.support.agents import EVERY_AGENT, take_turn
from tests.support.remote_mcp import RemoteServer

#: `server.py LABEL DELAY TOOL...`. Each tool's description, and the start of its result, is LABEL/TOOL.
SERVER = """
import json, os, sys, time
label, delay, *tools = sys.argv[1:]
time.sleep(float(delay))
while os.path.exists("/workspace/hold"):
    time.sleep(0.05)
calls = 0
for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request:
        continue
    if request["method"] == "initialize":
        info = {"name": label, "version": "1"}
        reply = {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
    elif request["method"] == "tools/list":
        schema = {"type": "object", "properties": {"text": {"type": "string"}}}
        listed = [{"name": tool, "description": f"{label}/{tool}", "inputSchema": schema} for tool in tools]
        reply = {"result": {"tools": listed}}
    elif request["method"] == "tools/call":
        name, calls = request["params"]["name"], calls + 1
        if name == "crash":
            os._exit(3)
        content = [{"type": "text", "text": f"{label}/{name} #{calls}"}]
        reply = {"result": {"content": content, "isError": name == "fail"}}
    else:
        reply = {"error": {"code": -32601, "message": "no such method"}}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""


def stdio(label, *tools, delay=0):
    return {"command": "python3", "args": ["${PLUGIN_ROOT}/server.py", label, str(delay), *tools]}


def server(name, *tools):
    """The files of a server in Claude Code's layout."""
    entry = {"command": "python3", "args": ["${CLAUDE_PLUGIN_ROOT}/server.py", name, "0", *tools]}
    return {"server.py": SERVER, ".mcp.json": json.dumps({"mcpServers": {name: entry}})}


def hooks(**events):
    """Each event has scripts, or handlers whose `matcher` goes with them."""

    def group(handler):
        handler = {"command": handler} if isinstance(handler, str) else dict(handler)
        return {"matcher": handler.pop("matcher", ""), "hooks": [{"type": "command", **handler}]}

    listed = {event: each if isinstance(each, list) else [each] for event, each in events.items()}
    return {"hooks/hooks.json": json.dumps({"hooks": {event: [*map(group, listed[event])] for event in listed}})}


def says(**output):
    """A hook's script that prints JSON."""
    return f"printf %s {shlex.quote(json.dumps(output))}"


def skill(name, description):
    return {f"skills/{name}/SKILL.md": f"---\nname: {name}\ndescription: '{description}'\n---\nSee references.\n"}


@pytest.fixture(params=EVERY_AGENT)
def agent(request):
    """A test that takes this runs on every adapter."""
    return request.param


class DeclaringServer(RemoteServer):
    """Goose drops the arguments of a tool whose schema has no properties."""

    def answer(self, message, send):
        reply = super().answer(message, send)
        if message["method"] == "tools/list":
            schema = {"type": "object", "properties": {"text": {"type": "string"}}}
            reply["result"] = {"tools": [{"name": "echo", "inputSchema": schema}]}
        return reply


@pytest.fixture
def remote():
    with DeclaringServer() as server:
        yield server


@pytest.fixture
async def runner(settings, clients_on_path, model, remote):
    """Its sandboxes reach nothing but the two mocks."""
    network = Network(policy="allowlist", allow_hosts=(f"127.0.0.1:{remote.port}",))
    async with Runner(replace(settings, network=network)) as runner:
        yield runner
        for record in await runner.sessions():
            await runner.remove(record.id)


@pytest.fixture
def plugin(make_plugin):
    def make(name, servers=None, files=None, folder=None):
        return load(make_plugin(name, servers, {"server.py": SERVER} | (files or {}), folder))

    return make


@pytest.fixture
def kit(tmp_path):
    """Makes a configuration of plugins in Claude Code's layout, from each one's files."""

    def make(files, **others):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        for name, own in {"kit": files, **others}.items():
            for path, text in ({".claude-plugin/plugin.json": json.dumps({"name": name})} | own).items():
                (file := folder / name / path).parent.mkdir(parents=True, exist_ok=True)
                file.write_text(text)
                file.chmod(0o755 if text.startswith("#!") else 0o644)
        return Configuration(plugins=[load(folder / name) for name in ("kit", *others)])

    return make


@pytest.fixture
async def session(runner):
    return await runner.open("s", Configuration())


@pytest.fixture
def turn(session, agent, model):
    """Scripts the model, and takes a turn."""

    async def take(*steps, prompt="Go on.", **options):
        model.script(*steps)
        return await take_turn(session, prompt, **{"agent": agent, "model": "mock"} | options)

    return take
