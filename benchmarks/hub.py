"""The one endpoint: its list with 20 published servers beside their launchers, and a call beside one to one server."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from shlex import split
from tempfile import TemporaryDirectory
from time import perf_counter

from msgspec.structs import replace

from benchmarks import published_servers as shared
from benchmarks.harness import BIN, Result, interleaved
from benchmarks.published_servers import Server
from benchmarks.relay import OPENING, Caller, running, text_plugin
from plugbox import Runner
from plugbox.sandbox.sandbox import Sandbox

#: Twenty launchers and their servers need more than a session's usual share.
MEMORY_BYTES = 8 << 30


def measure(rounds: int) -> list[Result]:
    chosen = shared.chosen_servers()
    servers = [*chosen, *(it._replace(name=f"{it.name}-again") for it in chosen)]
    lists, calls = asyncio.run(_lists(rounds, servers)), asyncio.run(_calls(rounds))
    name = f"One endpoint, {len(servers)} prepared servers: tool list"
    return [
        Result(name, "ms", lists["ours"], "their launchers at once, warm", lists["peer"], 10),
        Result("One endpoint: call, median", "ms", calls["ours"], "`plugbox mcp SERVER`", calls["peer"], 1 / 1.3),
    ]


async def _count_tools(write: Callable[[bytes], object], read: Callable[[], Awaitable[bytes]]) -> int:
    unread, answer = b"", {}
    for message in OPENING:
        write(json.dumps(message).encode() + b"\n")
        while "id" in message and ("method" in answer or answer.get("id") != message["id"]):
            while b"\n" not in unread:
                if not (data := await read()):
                    raise RuntimeError(f"a server ended before it answered {message['method']}")
                unread += data
            line, _, unread = unread.partition(b"\n")
            answer = json.loads(line)
    return len(answer["result"]["tools"])


async def _lists(rounds: int, servers: Sequence[Server]) -> dict[str, float]:
    settings = shared.settings_for("bubblewrap")
    settings = replace(settings, limits=replace(settings.limits, memory_bytes=MEMORY_BYTES))

    async def ours() -> float:
        name, pipe = os.urandom(6).hex(), asyncio.subprocess.PIPE
        command = [BIN / "plugbox", "mcp", "--session", name, *(word for it in servers for word in ("-p", it.folder()))]
        await shared.quiet()
        began, env = perf_counter(), shared.environment_for(settings)
        process = await asyncio.create_subprocess_exec(*command, env=env, stdin=pipe, stdout=pipe)
        try:
            if (count := await _count_tools(process.stdin.write, partial(process.stdout.read, 1 << 20))) != expected:
                raise RuntimeError(f"the endpoint listed {count} of {expected} tools")
            return (perf_counter() - began) * 1000
        finally:
            process.terminate()
            await process.communicate()
            await runner.remove(name)

    async def launchers(sandbox: Sandbox, these: Sequence[Server]) -> float:
        await shared.quiet()
        with ExitStack() as stack:
            began = perf_counter()
            processes = [stack.enter_context(await sandbox.spawn(split(it.command), env=it.env)) for it in these]
            await asyncio.gather(*(_count_tools(it.stdio.write, it.stdio.read) for it in processes))
            return (perf_counter() - began) * 1000

    async with Runner(settings) as runner:
        expected = await shared.prepared(runner, servers)
        async with (await runner.open("launchers")).using() as live:
            await launchers(live.sandbox, servers[: len(servers) // 2])  # Two cold runs of one package would collide.
            return await interleaved(rounds, {"ours": ours, "peer": partial(launchers, live.sandbox, servers)})


async def _calls(rounds: int) -> dict[str, float]:
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        command = [BIN / "plugbox", "mcp", "-p", text_plugin(Path(scratch, "text"))]
        env = os.environ | {"PLUGBOX_HOME": str(Path(scratch, "home"))}
        ours = Caller(stack.enter_context(running(command, env=env)), b"text__text")
        peer = Caller(stack.enter_context(running([*command, "text"], env=env)))
        return await interleaved(rounds, {"ours": partial(ours.latency, 20), "peer": partial(peer.latency, 20)})
