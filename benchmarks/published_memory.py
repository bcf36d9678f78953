"""The memory of 100 sessions in one worker, each with three published servers, beside the servers' own launchers.

Memory is PSS, without the kernel's. Every server has answered a call. PLUGBOX_BENCH_SESSIONS gives another count.
"""

import asyncio
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from shlex import split
from time import perf_counter

from msgspec.structs import replace

from benchmarks import published_servers as shared
from benchmarks.harness import BIN, Result, tool
from benchmarks.load import pss_mb
from benchmarks.published_servers import Server
from benchmarks.worker import SESSIONS, TOKEN, connect, serving
from plugbox import Runner, Settings
from tests.soak.census import children, descendants

SERVERS = [it for it in shared.SERVERS if it.name in ("memory", "filesystem", "time")]
#: How many times over the launchers run. A hundred would not fit in the machine.
PEERS = 10
IDLE_SECONDS = 20
#: Node gives back the heap of its start after about eight seconds.
SETTLE_SECONDS = 12


def measure(rounds: int) -> list[Result]:
    os.environ["PATH"] = f"{tool('node/bin')}:{BIN}:{os.environ['PATH']}"
    count, settings = int(os.environ.get("PLUGBOX_BENCH_SESSIONS", 100)), shared.settings_for("bubblewrap")
    launchers = asyncio.run(_launchers(settings, peers := min(PEERS, count)))
    env = shared.environment_for(settings) | {"PLUGBOX_TOKEN": TOKEN, "PLUGBOX_LIMITS__IDLE_SECONDS": str(IDLE_SECONDS)}
    others = children(os.getpid())
    with serving([BIN / "plugbox", "serve", "--port", "PORT"], env) as port:
        [pid] = set(children(os.getpid())).difference(others)
        mb = asyncio.run(_sessions(port, pid, count))
    row, own = f"Memory of each of {count} sessions with 3 published servers", mb["worker"] + mb["sandboxes"]
    whole, servers = own + mb["servers"], "its servers"
    return [
        Result(f"{row}: in all", "MB", whole, f"their launchers with no sandbox, {peers} of each", launchers, 1),
        Result(f"{row}: worker and sandbox", "MB", own, "the budget", 12, 1),
        Result(f"{row}: its share of the worker", "MB", mb["worker"], servers, mb["servers"]),
        Result(f"{row}: its sandbox", "MB", mb["sandboxes"], servers, mb["servers"]),
        Result(f"{row}: stopped as idle", "MB", mb["stopped"], "running", whole),
    ]


def _split(pid: int) -> tuple[list[int], list[int]]:
    """The processes of a process's sandboxes, and those of the programs in them. The guest is process 1 there."""
    everyone = descendants(pid)
    guests = [each for each in everyone if "\t1\nNSpgid" in Path(f"/proc/{each}/status").read_text()]
    programs = [each for guest in guests for each in descendants(guest)]
    return list(set(everyone).difference(programs)), programs


async def _launchers(settings: Settings, count: int) -> float:
    """The MB of one of each. They share one sandbox, which is not counted."""
    settings = replace(settings, limits=replace(settings.limits, memory_bytes=8 << 30))
    async with Runner(settings) as runner:
        await shared.prepared(runner, SERVERS)
        async with (await runner.open("launchers")).using() as live:
            with ExitStack() as stack:

                async def start(server: Server) -> None:
                    process = stack.enter_context(await live.sandbox.spawn(split(server.command), env=server.env))
                    await shared.converse(server, 0, process.stdio.write, process.stdio.read)

                for _ in range(count):
                    await asyncio.gather(*map(start, SERVERS))
                await asyncio.sleep(SETTLE_SECONDS)
                return pss_mb(_split(os.getpid())[1]) / count


async def _sessions(port: int, pid: int, count: int) -> dict[str, float]:
    plugins = [{"files": [{"path": path, "content": text} for path, text in it.documents.items()]} for it in SERVERS]
    body, opened = json.dumps({"plugins": plugins}).encode(), []

    async def call(urls: Sequence[str], servers: Sequence[Server]) -> None:
        http = await connect(port)
        for url in urls:
            for server in servers:
                answer = await http.ask("POST", f"{url}/mcp/{server.name}", json.dumps(server.call).encode())
                shared.check_answer(server, json.loads(answer))
        http.transport.close()

    async def ask(method: str, url: str, data: bytes, expect: bytes) -> None:
        await (http := await connect(port)).ask(method, url, data, expect=expect)
        http.transport.close()

    async def open_each(urls: Iterator[str]) -> None:
        for url in urls:
            await ask("PUT", url, body, b'"state":"ready"')
            opened.append(url)
            await call([url], SERVERS)

    async def keep_awake() -> None:
        while True:
            await asyncio.gather(call(opened[:], SERVERS[:1]), asyncio.sleep(IDLE_SECONDS / 4))

    try:
        async with asyncio.TaskGroup() as group:
            waking, urls = group.create_task(keep_awake()), (f"{SESSIONS}/{os.urandom(6).hex()}" for _ in range(count))
            await asyncio.gather(open_each(urls), open_each(urls))
            await asyncio.sleep(SETTLE_SECONDS)
            sandboxes, servers = _split(pid)
            if len(servers) != count * len(SERVERS):
                raise RuntimeError(f"{len(servers)} servers run in {count} sessions")
            mb = {"worker": pss_mb([pid]), "sandboxes": pss_mb(sandboxes), "servers": pss_mb(servers)}
            waking.cancel()
        deadline = perf_counter() + 4 * IDLE_SECONDS
        while descendants(pid):
            if perf_counter() > deadline:
                raise RuntimeError("the idle sessions did not stop")
            await asyncio.sleep(0.5)
        return {part: size / count for part, size in (mb | {"stopped": pss_mb([pid])}).items()}
    finally:
        for url in opened:
            await ask("DELETE", url, b"", b"deleted")
