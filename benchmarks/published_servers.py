"""The published servers that the `published*` benchmarks start, and what those benchmarks share.

PLUGBOX_BENCH_SERVERS picks servers: a count, or names with commas between them. PLUGBOX_BENCH_BACKENDS picks back ends.
Installs and the launchers' caches stay in `.tools/published` between runs.

The peer is the same command with a warm cache. It is third-party code, so it runs unconfined in a sandbox that is
already up, and reaches only the registries.
"""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from shlex import split
from statistics import geometric_mean
from time import perf_counter
from typing import NamedTuple

from benchmarks.harness import BIN, TOOLS, Unavailable, tool
from benchmarks.stdio import HELLO
from plugbox import Configuration, Network, Runner, Settings, load
from plugbox.plugins.configuration.composition import compose
from plugbox.plugins.formats.manifest import PLUGIN_SCHEMAS
from plugbox.sandbox.docker import recipes
from plugbox.sandbox.sandbox import Sandbox
from plugbox.servers.installs.ahead import prepare
from plugbox.settings import Limits

KEPT = TOOLS / "published"
REGISTRIES = ("registry.npmjs.org", "pypi.org", "files.pythonhosted.org")
PEER, FLOOR = "its launcher, warm", "the floor: its entry point"


class Server(NamedTuple):
    """`tool` is one that the server answers by itself, with a result or with its own refusal of the arguments."""

    name: str
    command: str
    tool: str
    arguments: Mapping[str, str] = {}
    env: Mapping[str, str] = {}

    @property
    def documents(self) -> dict[str, str]:
        program, *arguments = split(self.command)
        schema, entry = PLUGIN_SCHEMAS[-1], {"type": "stdio", "command": program, "args": arguments, "env": self.env}
        servers = {"$schema": schema.replace("plugin.schema", "mcp.schema"), "mcpServers": {self.name: entry}}
        return {"plugin.json": json.dumps({"$schema": schema, "name": self.name}), "mcp.json": json.dumps(servers)}

    @property
    def call(self) -> dict[str, object]:
        params = {"name": self.tool, "arguments": self.arguments}
        return {"jsonrpc": "2.0", "id": 3, "method": "tools/call", "params": params}

    def folder(self) -> Path:
        (folder := KEPT / "plugins" / self.name).mkdir(parents=True, exist_ok=True)
        for name, text in self.documents.items():
            (folder / name).write_text(text)
        return folder


SERVERS = (
    Server("memory", "npx -y @modelcontextprotocol/server-memory", "read_graph"),
    Server("time", "uvx mcp-server-time", "get_current_time", {"timezone": "UTC"}),
    Server("playwright", "npx @playwright/mcp@latest", "browser_navigate"),
    Server("context7", "npx -y @upstash/context7-mcp@4.0.0", "resolve-library-id"),
    Server("git", "uvx mcp-server-git", "git_status", {"repo_path": "/workspace"}),
    Server("filesystem", "npx -y @modelcontextprotocol/server-filesystem /workspace", "list_allowed_directories"),
    Server("devtools", "npx -y chrome-devtools-mcp@1.7.0", "click"),
    Server("firecrawl", "npx -y firecrawl-mcp@3.26.0", "firecrawl_scrape", env={"FIRECRAWL_API_KEY": "none"}),
    Server(
        "postgrest",
        "npx -y @supabase/mcp-server-postgrest@0.1.1 --apiUrl http://127.0.0.1:9 --schema public",
        "postgrestRequest",
    ),
    Server("redis", "uvx --from redis-mcp-server==0.5.1 redis-mcp-server --url redis://127.0.0.1:9/0", "get"),
)


def chosen_servers() -> Sequence[Server]:
    choice = os.environ.get("PLUGBOX_BENCH_SERVERS", str(len(SERVERS)))
    chosen = SERVERS[: int(choice)] if choice.isdigit() else [it for it in SERVERS if it.name in choice.split(",")]
    if not chosen:
        raise Unavailable(f"PLUGBOX_BENCH_SERVERS names none of {', '.join(it.name for it in SERVERS)}")
    os.environ["PATH"] = f"{tool('node/bin')}:{BIN}:{os.environ['PATH']}"
    return chosen


def chosen_backends() -> list[str]:
    if named := os.environ.get("PLUGBOX_BENCH_BACKENDS"):
        return named.split(",")
    try:
        subprocess.run(["docker", "image", "inspect", recipes.sandbox().tag], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        print("no Docker engine with the sandbox image answers; run scripts/prepare-docker", file=sys.stderr)
        return ["bubblewrap"]
    return ["bubblewrap", "docker"]


def settings_for(backend: str, *more_hosts: str, home: Path = KEPT / "home", pool_size: int = 0) -> Settings:
    network = Network(policy="allowlist", allow_hosts=(*REGISTRIES, *more_hosts))
    limits = Limits(memory_bytes=4 << 30, processes=2048)  # Ten launchers and their servers.
    return Settings(home=home, sandbox=backend, network=network, limits=limits, pool_size=pool_size)


def environment_for(settings: Settings) -> dict[str, str]:
    """The same settings, for the `plugbox` command."""
    return os.environ | {
        "PLUGBOX_HOME": str(settings.home),
        "PLUGBOX_SANDBOX": settings.sandbox,
        "PLUGBOX_POOL_SIZE": str(settings.pool_size),
        "PLUGBOX_NETWORK__POLICY": "allowlist",
        "PLUGBOX_NETWORK__ALLOW_HOSTS": json.dumps(settings.network.allow_hosts),
        "PLUGBOX_LIMITS__MEMORY_BYTES": str(settings.limits.memory_bytes),
    }


def configuration_of(servers: Sequence[Server], settings: Settings) -> Configuration:
    return Configuration(plugins=[load(server.folder(), settings=settings) for server in servers])


async def prepared(runner: Runner, servers: Sequence[Server]) -> int:
    """Install and list the servers, and return the number of their tools."""
    await prepare(runner.installs, compose(configuration_of(servers, runner.settings)), report := [])
    if unready := [each for each in report if not (each.installed and each.tools)]:
        raise RuntimeError(f"not prepared: {unready}")
    return sum(len(each.tools) for each in report)


def check_answer(server: Server, answer: Mapping[str, object]) -> None:
    """The server itself must have answered: any failure of Plugbox's has another code."""
    if "result" not in answer and answer["error"]["code"] != -32602 and '"path"' not in answer["error"]["message"]:
        raise RuntimeError(f"{server.name} answered {answer}")


async def converse(
    server: Server, began: float, write: Callable[[bytes], object], read: Callable[[], Awaitable[bytes]]
) -> tuple[float, float]:
    """The milliseconds from `began` to the tool list, and to the first result."""
    unread = b""

    async def ask(message: Mapping[str, object]) -> dict:
        nonlocal unread
        write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        while "id" in message:
            while b"\n" not in unread:
                if not (data := await read()):
                    raise RuntimeError(f"{server.name} ended before it answered {message['method']}")
                unread += data
            line, _, unread = unread.partition(b"\n")
            if "method" not in (answer := json.loads(line)):
                return answer
        return {}

    await ask({"id": 1, "method": "initialize", "params": HELLO})
    await ask({"method": "notifications/initialized"})
    tools = (await ask({"id": 2, "method": "tools/list"}))["result"]["tools"]
    listed = perf_counter()
    check_answer(server, await ask(server.call))
    if server.tool not in [each["name"] for each in tools]:
        raise RuntimeError(f"{server.name} does not list {server.tool}")
    return (listed - began) * 1000, (perf_counter() - began) * 1000


async def run_bare(
    sandbox: Sandbox, server: Server, argv: Sequence[str], env: Mapping[str, str]
) -> tuple[float, float]:
    """As `converse`, for a command with no relay and no confinement."""
    began = perf_counter()
    with await sandbox.spawn(argv, env=env) as process:
        times = await converse(server, began, process.stdio.write, process.stdio.read)
        await process.finish()
    return times


async def quiet(longest: float = 8) -> None:
    """Wait until the machine is idle, so that no trial shares it with a spare's start or a session's removal."""

    def busy_ticks() -> int:
        user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
        return user + nice + system

    end = perf_counter() + longest
    while perf_counter() < end:
        before = busy_ticks()
        await asyncio.sleep(0.15)
        if busy_ticks() - before <= 2:
            return


def means(by_server: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Each figure's geometric mean over the servers. Each server's own figures go to stderr."""
    for name, figures in by_server.items():
        print(f"{name}:", ", ".join(f"{case} {value:.4g}" for case, value in figures.items()), file=sys.stderr)
    return {case: geometric_mean(each[case] for each in by_server.values()) for case in figures}
