import asyncio
import json
from itertools import count
from pathlib import Path

import pytest
from msgspec.structs import replace

from plugbox.plugins.configuration.composition import Configuration, compose
from plugbox.plugins.loading import load
from plugbox.sandbox import layout
from plugbox.sandbox.packages import write_packages
from plugbox.servers.set import ServerSet
from tests.support.logs import Recorded
from tests.support.sandboxes import with_limits
from tests.support.sessions import text_of

MOCK = Path(__file__).with_name("mock_server.py").read_text()
LATEST, STATELESS = "2025-11-25", "2026-07-28"
META = "io.modelcontextprotocol/"


def mock(revision=LATEST, *args, **env):
    """An entry of `mcp.json` for the mock server."""
    return {"command": "python3", "args": ["-IS", "${PLUGIN_ROOT}/mock.py", revision, *args], "env": env}


def shell(script):
    return {"command": "sh", "args": ["-c", script]}


class Host:
    """The other end of a relay's client: it speaks one revision, and keeps what it was not waiting for."""

    def __init__(self, client, revision, capabilities):
        self.client, self.revision, self.capabilities = client, revision, capabilities
        self.inbox, self._ids = [], count(1)

    def send(self, **message):
        self.client.send(json.dumps({"jsonrpc": "2.0", **message}).encode())

    def begin(self, method, params=None, meta=None):
        params, meta = dict(params or {}), dict(meta or {})
        if self.revision == STATELESS:
            meta |= {META + "protocolVersion": STATELESS, META + "clientCapabilities": self.capabilities}
        self.send(id=(request := next(self._ids)), method=method, params=params | ({"_meta": meta} if meta else {}))
        return request

    def begin_call(self, tool, meta=None, **arguments):
        return self.begin("tools/call", {"name": tool, "arguments": arguments}, meta)

    async def next(self, wanted):
        async with asyncio.timeout(60):
            while (found := next(filter(wanted, self.inbox), None)) is None:
                self.inbox.append(json.loads(await self.client.receive()))
        self.inbox.remove(found)
        return found

    async def answer(self, request):
        return await self.next(lambda it: isinstance(it, dict) and "method" not in it and it["id"] == request)

    async def heard(self, method):
        return await self.next(lambda it: it.get("method") == method)

    async def request(self, method, params=None, meta=None):
        return await self.answer(self.begin(method, params, meta))

    async def call(self, tool, meta=None, **arguments):
        return text_of((await self.answer(self.begin_call(tool, meta, **arguments)))["result"])

    async def facts(self, tool, **arguments):
        return json.loads(await self.call(tool, **arguments))

    async def sent(self, method):
        """The parameters of each such message that the server has had."""
        return [it.get("params") for it in await self.facts("history") if it.get("method") == method]

    async def tools(self):
        names, params = [], {}
        while True:
            page = (await self.request("tools/list", params))["result"]
            names += [tool["name"] for tool in page["tools"]]
            if "nextCursor" not in page:
                return names
            params = {"cursor": page["nextCursor"]}

    def begin_handshake(self):
        hello = {"protocolVersion": self.revision, "capabilities": self.capabilities, "clientInfo": {"name": "host"}}
        return self.begin("initialize", hello)


class Bench:
    """A real sandbox with its gate and servers."""

    def __init__(self, sandbox, settings, make_plugin, logs):
        self.sandbox, self.logs, self._make_plugin = sandbox, logs, make_plugin
        self.log = Recorded([])
        self.servers = ServerSet(settings, logs, self.log, lambda: None)
        self.gate = self.servers.gate
        self.servers.attach(sandbox)

    def plugin(self, servers, files=None, name="kit"):
        return load(self._make_plugin(name, servers, {"mock.py": MOCK} | (files or {})))

    async def apply(self, *plugins, **rest):
        composition = compose(Configuration(plugins=list(plugins), **rest))
        roots = {layout.plugin_root(it.name, it.package.digest): it.package for it in plugins}
        await write_packages(self.sandbox, roots, [layout.plugin_data(it.name) for it in plugins])
        await self.servers.commit(await self.servers.prepare(composition))

    async def run(self, entry=None, files=None, **rest):
        """Start one server, named `mock`, and return its status once it has settled."""
        await self.apply(self.plugin({"mock": entry or mock()}, files), **rest)
        await self.servers.settled()
        return self.servers.status("mock")

    def stranger(self, revision=LATEST, server="mock", **capabilities):
        return Host(self.servers.connect(server), revision, capabilities)

    async def host(self, revision=LATEST, server="mock", **capabilities):
        host = self.stranger(revision, server, **capabilities)
        if revision != STATELESS:
            host.greeting = (await host.answer(host.begin_handshake()))["result"]
            host.send(method="notifications/initialized")
        return host


@pytest.fixture
async def open_bench(start_sandbox, settings, make_plugin, tmp_path):
    opened = []

    async def open_one(network=None, grants=None, **limits):
        changed = with_limits(settings, **limits)
        changed = replace(changed, network=network or settings.network, grants=grants or settings.grants)
        opened.append(Bench(await start_sandbox(), changed, make_plugin, tmp_path / "logs"))
        return opened[-1]

    yield open_one
    for bench in opened:
        await bench.servers.aclose()
        assert [line for line in bench.log.lines if line["level"] == "error"] == []


@pytest.fixture
async def bench(open_bench):
    return await open_bench()
