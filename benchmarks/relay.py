"""Tool calls through `plugbox mcp` and the library, and an agent's way to a warm server.

The floor is the same server on bare pipes. The peer is the quickest pair of bridges that also shares one running
server among clients: mcp-proxy in front of it, and supergateway back to stdio. Neither has a sandbox.
"""

import asyncio
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.harness import BIN, Result, interleaved, tool
from benchmarks.stdio import HELLO, PYTHON
from plugbox import Configuration, Runner, Settings, load

PEER = "mcp-proxy + supergateway"
SECONDS = 0.5
IN_FLIGHT = 32
LARGE = 5_000_000
SCHEMAS = "https://agent-plugins.org/schemas/1.0.0"
SERVER = """
import json, sys
for line in sys.stdin.buffer:
    request = json.loads(line)
    if request["method"] == "initialize":
        result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
        result["serverInfo"] = {"name": "text", "version": "1"}
    elif request["method"] == "tools/list":
        result = {"tools": [{"name": "text", "inputSchema": {"type": "object"}}]}
    elif request["method"] == "tools/call":
        result = {"content": [{"type": "text", "text": "x" * request["params"]["arguments"]["size"]}]}
    else:
        continue
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""
OPENING = [
    {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": HELLO},
    {"jsonrpc": "2.0", "method": "notifications/initialized"},
    {"jsonrpc": "2.0", "id": 1, "method": "tools/list"},
]


class Caller:
    """A blocking client that checks every answer."""

    def __init__(self, process: subprocess.Popen[bytes], tool: bytes = b"text") -> None:
        self._tool = tool
        self._in, self._out, self._last = process.stdin, process.stdout, 1
        for message in OPENING:
            self._in.write(json.dumps(message).encode() + b"\n")
            self._in.flush()
            if "id" in message:
                self._out.readline()

    def _send(self, size: int) -> None:
        self._last += 1
        line = b'{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":{"name":"%b","arguments":{"size":%d}}}\n'
        self._in.write(line % (self._last, self._tool, size))
        self._in.flush()

    def _receive(self, size: int) -> float:
        line, arrived = self._out.readline(), perf_counter()
        if len(json.loads(line)["result"]["content"][0]["text"]) != size:
            raise RuntimeError("a wrong answer")
        return arrived

    async def latency(self, size: int) -> float:
        times, end = [], perf_counter() + SECONDS
        while (began := perf_counter()) < end:
            self._send(size)
            times.append(self._receive(size) - began)
        return median(times) * 1000

    async def rate(self) -> float:
        began, first = perf_counter(), self._last
        for _ in range(IN_FLIGHT):
            self._send(20)
        while self._receive(20) < began + SECONDS:
            self._send(20)
        for _ in range(IN_FLIGHT - 1):
            self._receive(20)
        return (self._last - first) / (perf_counter() - began)


@contextmanager
def running(command: Sequence[object], **options: object) -> Iterator[subprocess.Popen[bytes]]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "bufsize": 1 << 20}
    with subprocess.Popen([str(word) for word in command], **pipes, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def _shared_by_peers(stack: ExitStack, server: Sequence[str]) -> list[object]:
    """Start the serving half, and return the command of the other."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    stack.enter_context(running([tool("peers/python/bin/mcp-proxy"), "--port", port, "--log-level", "ERROR", *server]))
    for _ in range(600):
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            break
        time.sleep(0.05)
    gateway = [tool("node/bin/node"), tool("peers/node_modules/.bin/supergateway"), "--logLevel", "none"]
    return [*gateway, "--sse", f"http://127.0.0.1:{port}/sse"]


def text_plugin(folder: Path) -> Path:
    folder.mkdir()
    servers = {"text": {"type": "stdio", "command": "python3", "args": ["server.py"]}}
    (folder / "plugin.json").write_text(json.dumps({"$schema": f"{SCHEMAS}/plugin.schema.json", "name": "text"}))
    (folder / "mcp.json").write_text(json.dumps({"$schema": f"{SCHEMAS}/mcp.schema.json", "mcpServers": servers}))
    (folder / "server.py").write_text(SERVER)
    return folder


def measure(rounds: int) -> list[Result]:
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        plugin, home = text_plugin(Path(scratch, "text")), Path(scratch, "home")
        server = [PYTHON, str(plugin / "server.py")]
        commands = {
            "ours": [BIN / "plugbox", "mcp", "text", "-p", plugin, "--disable", "other"],
            "bare pipes": server,
            PEER: _shared_by_peers(stack, server),
        }
        env = os.environ | {"PLUGBOX_HOME": str(home)}
        callers = {name: Caller(stack.enter_context(running(words, env=env))) for name, words in commands.items()}
        results = asyncio.run(_command(rounds, callers))
        return results + asyncio.run(_library(rounds, Settings(home=home), plugin, commands[PEER]))


async def _command(rounds: int, callers: dict[str, Caller]) -> list[Result]:
    cases = {
        "Call, median": ("ms", partial(Caller.latency, size=20)),
        f"Calls, {IN_FLIGHT} in flight": ("/s", Caller.rate),
        "5 MB result": ("ms", partial(Caller.latency, size=LARGE)),
    }
    results = []
    for case, (unit, trial) in cases.items():
        figures = await interleaved(rounds, {name: partial(trial, caller) for name, caller in callers.items()})
        for other, target in (PEER, 2), ("bare pipes", None):
            name = f"{case}, `plugbox mcp`"
            results.append(Result(name, unit, figures["ours"], other, figures[other], target, unit == "/s"))
    return results


async def _library(rounds: int, settings: Settings, plugin: Path, peer: Sequence[object]) -> list[Result]:
    from mcp import Client, StdioServerParameters

    async def latency(call: partial) -> float:
        times, end = [], perf_counter() + SECONDS
        while (began := perf_counter()) < end:
            await call("text", {"size": 20})
            times.append(perf_counter() - began)
        return median(times) * 1000

    async def through_stub() -> float:
        began, heard = perf_counter(), b""
        with await live.sandbox.spawn(await live.servers.expose("text")) as stub:
            stub.stdio.write(b"".join(json.dumps(message).encode() + b"\n" for message in OPENING))
            while b"inputSchema" not in heard:
                if not (data := await stub.stdio.read()):
                    raise RuntimeError("the stub listed no tools")
                heard += data
            return (perf_counter() - began) * 1000

    async def through_peer() -> float:
        began = perf_counter()
        with running(peer) as process:
            Caller(process)
            return (perf_counter() - began) * 1000

    bare = StdioServerParameters(command=PYTHON, args=[str(plugin / "server.py")])
    async with Runner(settings) as runner, Client(bare, mode="legacy") as client:
        session = await runner.open("library", Configuration(plugins=[load(plugin, settings=settings)]))
        ways = {"ours": partial(session.call, "text"), "sdk": partial(client.call_tool)}
        calls = await interleaved(rounds, {name: partial(latency, call) for name, call in ways.items()})
        async with session.using() as live:
            joins = await interleaved(rounds, {"ours": through_stub, PEER: through_peer})
    return [
        Result("Call, median, library", "ms", calls["ours"], "the mcp SDK's client on bare pipes", calls["sdk"]),
        Result("A new client's first `tools/list`, warm server", "ms", joins["ours"], PEER, joins[PEER], 2),
    ]
