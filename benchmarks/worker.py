"""`plugbox serve` on bubblewrap: new and unchanged sessions beside `srt` and `docker run`, and tool calls over the
MCP route beside mcp-proxy and supergateway serving the same stdio server."""

import asyncio
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from shlex import join
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import httptools

from benchmarks.harness import BIN, ROOT, Result, interleaved, tool
from benchmarks.stdio import HELLO, NOTES, notes_server, srt, time_to_tools

TOKEN = "benchmark"
FLOOR = "the floor"
#: Every contender's server runs on the distribution's Python, as that of `docker run` does. Builds differ in their
#: start by more than a warm session takes.
SYSTEM_PYTHON = "/usr/bin/python3"
SESSIONS = "/runner/v1/sessions"
IN_FLIGHT, SECONDS = 32, 0.5
#: The pool refills in the background, and should not do so during another's trial.
QUIET_SECONDS = 0.4
#: `notes` answers this without touching its file, so that the server is not what is measured.
CALL = b'{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":{"name":"add","arguments":{"text":0,"pad":"%b"}}}'
ANSWER = b"must be a string"
#: supergateway has no option for its address, and would listen on every interface.
LOOPBACK_ONLY = """
const server = require("net").Server.prototype, listen = server.listen;
server.listen = function (port, ...rest) { return listen.call(this, port, "127.0.0.1", ...rest); };
"""


class Connection(asyncio.Protocol):
    """A kept-alive HTTP client that costs far less than any of the servers."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self.headers: dict[bytes, bytes] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_body(self, data: bytes) -> None:
        self._body.append(data)

    def on_message_complete(self) -> None:
        self._answer.set_result(b"".join(self._body))

    async def ask(self, method: str, path: str, body: bytes, headers: str = "", expect: bytes = b"") -> bytes:
        self._body, self._answer = [], asyncio.get_running_loop().create_future()
        head = (
            f"{method} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {TOKEN}\r\n{headers}"
            "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"
            f"Content-Length: {len(body)}\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        if expect not in (answer := await self._answer):
            raise RuntimeError(f"{path} answered {answer[:300]!r}")
        return answer


async def connect(port: int) -> Connection:
    for _ in range(600):
        try:
            return (await asyncio.get_running_loop().create_connection(Connection, "127.0.0.1", port))[1]
        except ConnectionRefusedError:
            await asyncio.sleep(0.05)
    raise RuntimeError(f"nothing listens on port {port}")


@contextmanager
def serving(command: Sequence[object], env: dict[str, str]) -> Iterator[int]:
    """Runs a command with a free port for its word `PORT`. Its log goes to a file, as in production."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [str(port if word == "PORT" else word) for word in command]
    with (
        open(Path(env["PLUGBOX_HOME"]).with_name(f"{port}.log"), "w") as log,
        subprocess.Popen(
            words, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0, cwd=ROOT
        ) as process,
    ):
        try:
            yield port
        finally:
            os.killpg(process.pid, signal.SIGTERM)


class McpClient:
    def __init__(self, port: int, path: str) -> None:
        self._port, self._path, self._ids = port, path, itertools.count(1)
        self._headers = ""

    async def open(self) -> None:
        http = await connect(self._port)
        hello = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": HELLO}
        await http.ask("POST", self._path, json.dumps(hello).encode(), expect=b"serverInfo")
        named = http.headers[b"mcp-session-id"].decode()
        self._headers = f"Mcp-Session-Id: {named}\r\nMCP-Protocol-Version: {HELLO['protocolVersion']}\r\n"
        await http.ask("POST", self._path, b'{"jsonrpc":"2.0","method":"notifications/initialized"}', self._headers)
        http.transport.close()
        await self.throughput()  # Lets Node's compiler warm up.

    async def _calls(self, pad: bytes) -> list[float]:
        http, times, end = await connect(self._port), [], perf_counter() + SECONDS
        while (began := perf_counter()) < end:
            await http.ask("POST", self._path, CALL % (next(self._ids), pad), self._headers, ANSWER)
            times.append(perf_counter() - began)
        http.transport.close()
        return times

    async def latency(self, pad: bytes = b"") -> float:
        return median(await self._calls(pad)) * 1000

    async def throughput(self) -> float:
        began = perf_counter()
        done = await asyncio.gather(*(self._calls(b"") for _ in range(IN_FLIGHT)))
        return sum(map(len, done)) / (perf_counter() - began)


def measure(rounds: int) -> list[Result]:
    with TemporaryDirectory() as folder, ExitStack() as stack:
        scratch, node = Path(folder), tool("node/bin/node")
        env = os.environ | {"PLUGBOX_HOME": str(scratch / "home"), "PLUGBOX_TOKEN": TOKEN}
        env["PATH"] = f"{os.path.dirname(SYSTEM_PYTHON)}:{env['PATH']}"
        proxy = [tool("peers/python/bin/mcp-proxy"), "--log-level", "ERROR", "--port", "PORT", "--"]
        (preload := scratch / "loopback.cjs").write_text(LOOPBACK_ONLY)
        gateway = [node, "-r", preload, tool("peers/node_modules/.bin/supergateway")]
        gateway += ["--outputTransport", "streamableHttp"]
        gateway += [
            "--stateful",
            "--logLevel",
            "none",
            "--port",
            "PORT",
            "--stdio",
            join(notes_server(scratch, SYSTEM_PYTHON)),
        ]
        commands = {
            "plugbox": [BIN / "plugbox", "serve", "--sandbox", "bubblewrap", "--port", "PORT"],
            "mcp-proxy": [*proxy, *notes_server(scratch, SYSTEM_PYTHON)],
            "supergateway": gateway,
            FLOOR: [sys.executable, "-m", "benchmarks.worker_floor", "PORT", *notes_server(scratch, SYSTEM_PYTHON)],
        }
        ports = {name: stack.enter_context(serving(command, env)) for name, command in commands.items()}

        async def both() -> list[Result]:
            return await _sessions(3 * rounds, ports["plugbox"], scratch) + await _calls(rounds, ports)

        return asyncio.run(both())


def _docker_run() -> list[str] | None:
    image = "localhost/plugbox-sandbox"
    if not shutil.which("docker") or subprocess.run(["docker", "inspect", image], capture_output=True).returncode:
        return None
    source = (NOTES / "server.py").read_text()
    return ["docker", "run", "-i", "--rm", "--network", "none", image, "python3", "-c", source, "/tmp/notes.jsonl"]


async def _sessions(rounds: int, port: int, scratch: Path) -> list[Result]:
    http, names = await connect(port), itertools.count()
    small = (ROOT / "examples" / "notes.json").read_bytes()
    large = json.loads(small)
    large["plugins"][0]["files"] += [{"path": f"data/{n}.txt", "content": os.urandom(2500).hex()} for n in range(200)]
    large = json.dumps(large).encode()

    async def put(name: object, body: bytes) -> float:
        began = perf_counter()
        await http.ask("PUT", f"{SESSIONS}/{name}", body, expect=b'"state":"ready"')
        return (perf_counter() - began) * 1000

    async def new() -> float:
        elapsed = await put(name := next(names), small)
        await http.ask("DELETE", f"{SESSIONS}/{name}", b"", expect=b"deleted")
        await asyncio.sleep(QUIET_SECONDS)
        return elapsed

    async def peer(command: list[str]) -> float:
        return time_to_tools(command, scratch)

    peers = {"srt": [*srt(scratch), *notes_server(scratch, SYSTEM_PYTHON)], "docker run": _docker_run()}
    trials = {name: partial(peer, command) for name, command in peers.items() if command}
    own = {"new": new, "small": partial(put, "s", small), "large": partial(put, "large", large)}
    ms = await interleaved(rounds, trials | own)
    http.transport.close()
    best = min(trials, key=ms.__getitem__)
    return [
        Result("New session over HTTP", "ms", ms["new"], best, ms[best], target=5),
        Result("Unchanged configuration over HTTP", "ms", ms["small"], best, ms[best], target=50),
        Result("Unchanged, 1 MB in 205 files inline", "ms", ms["large"], best, ms[best]),
    ]


async def _calls(rounds: int, ports: dict[str, int]) -> list[Result]:
    clients = {
        name: McpClient(port, f"{SESSIONS}/s/mcp/notes" if name == "plugbox" else "/mcp")
        for name, port in ports.items()
    }
    for client in clients.values():
        await client.open()
    results = []
    for name, unit, trial, target in (
        ("MCP route, one call", "ms", McpClient.latency, 2),
        (f"MCP route, {IN_FLIGHT} calls in flight", "calls/s", McpClient.throughput, 2),
        ("MCP route, a call of 90 kB", "ms", partial(McpClient.latency, pad=b"x" * 90_000), None),
    ):
        figures = await interleaved(rounds, {each: partial(trial, client) for each, client in clients.items()})
        ours, floor, higher = figures.pop("plugbox"), figures.pop(FLOOR), unit == "calls/s"
        best = (max if higher else min)(figures, key=figures.__getitem__)
        results.append(Result(name, unit, ours, best, figures[best], target, higher))
        results.append(Result(name, unit, ours, FLOOR, floor, None, higher))
    return results
