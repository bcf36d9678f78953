"""A new session with a published server, through the worker and through `plugbox mcp`, beside the server's launcher."""

import asyncio
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from shlex import split
from statistics import median
from time import perf_counter

from benchmarks import published_servers as shared
from benchmarks.harness import BIN, Result, interleaved
from benchmarks.published_servers import FLOOR, PEER, Server
from benchmarks.stdio import HELLO
from benchmarks.worker import SESSIONS, TOKEN, Connection, connect, serving
from plugbox import Configuration, Runner, Session, compose
from plugbox.errors import ServerFailed
from plugbox.servers.installs.server import PreparedServer
from plugbox.servers.plans import plan

#: Each case: its row, whether it ends at the tool list, and its target.
CASES = {
    "spare": ("Worker, a configuration seen before: first result", False, 20),
    "no spare": ("Worker with no spare: first result", False, 2),
    "mcp list": ("`plugbox mcp`: tool list", True, 4),
    "mcp": ("`plugbox mcp`: first result", False, 2),
}


def measure(rounds: int) -> list[Result]:
    servers, backends = shared.chosen_servers(), shared.chosen_backends()
    figures = shared.means(asyncio.run(_measure(rounds, servers, backends)))
    results = [Result("Published server, its entry point alone", "ms", figures[FLOOR], PEER, figures[PEER])]
    for case, (row, is_list, target) in CASES.items():
        peer = figures[f"{PEER} list" if is_list else PEER]
        for backend in backends:
            ours = figures[f"{backend} {case}"]
            results.append(
                Result(f"{row}, {backend}", "ms", ours, PEER, peer, target if backend == backends[0] else None)
            )
            if backend != backends[0]:
                results.append(
                    Result(f"{row}, {backend}", "ms", ours, backends[0], figures[f"{backends[0]} {case}"], 0.5)
                )
    for backend in backends:
        results.append(Result(f"Disk for each session, {backend}", "MB", figures[f"{backend} MB"], "the aim", 1, 1))
    return results


async def _measure(rounds: int, servers: Sequence[Server], backends: Sequence[str]) -> dict[str, dict[str, float]]:
    async with AsyncExitStack() as stack:
        runners, workers = {}, {}
        for backend in backends:
            runners[backend] = runner = await stack.enter_async_context(Runner(shared.settings_for(backend)))
            await shared.prepared(runner, servers)
            for case, size in (("spare", 2), ("no spare", 0)):
                env = shared.environment_for(shared.settings_for(backend, pool_size=size)) | {"PLUGBOX_TOKEN": TOKEN}
                workers[f"{backend} {case}"] = stack.enter_context(
                    serving([BIN / "plugbox", "serve", "--port", "PORT"], env)
                )
        peer = await runners[backends[0]].open("launchers")
        return {server.name: await _measure_server(rounds, server, runners, workers, peer) for server in servers}


async def _measure_server(
    rounds: int, server: Server, runners: dict[str, Runner], workers: dict[str, int], peer: Session
) -> dict[str, float]:
    besides: dict[str, list[float]] = defaultdict(list)

    async def with_list(case: str, trial) -> float:
        await shared.quiet()
        listed, answered = await trial()
        besides[f"{case} list"].append(listed)
        return answered

    async with peer.using() as live:
        runner = next(iter(runners.values()))
        [source] = compose(shared.configuration_of([server], runner.settings)).servers
        ready = PreparedServer(runner.installs, server.name, plan(source, live.gate.permissions), source.plugin, None)
        entry = await ready.prepared(live.sandbox)
        stdio = {
            PEER: partial(shared.run_bare, live.sandbox, server, split(server.command), server.env),
            FLOOR: partial(shared.run_bare, live.sandbox, server, entry.argv, entry.env),
            **{f"{backend} mcp": partial(_by_command, each, server) for backend, each in runners.items()},
        }
        trials = {case: partial(with_list, case, trial) for case, trial in stdio.items()}
        trials |= {case: partial(_by_worker, port, server) for case, port in workers.items()}
        figures = await interleaved(rounds, trials)
    figures |= {case: median(values[1:]) for case, values in besides.items()}
    return figures | {f"{backend} MB": await _disk(each, server) for backend, each in runners.items()}


async def _by_command(runner: Runner, server: Server) -> tuple[float, float]:
    name, env, pipe = os.urandom(6).hex(), shared.environment_for(runner.settings), asyncio.subprocess.PIPE
    command = [BIN / "plugbox", "mcp", server.name, "-p", server.folder(), "--session", name]
    began = perf_counter()
    process = await asyncio.create_subprocess_exec(*command, env=env, stdin=pipe, stdout=pipe)
    try:
        return await shared.converse(server, began, process.stdin.write, partial(process.stdout.read, 1 << 20))
    finally:
        process.terminate()
        await process.communicate()
        await runner.remove(name)


async def _by_worker(port: int, server: Server) -> float:
    """The session is configured, an MCP client connects to it, and that calls a tool."""
    http: Connection = await connect(port)
    session = f"{SESSIONS}/{os.urandom(6).hex()}"
    files = [{"path": path, "content": text} for path, text in server.documents.items()]
    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}
    route = f"{session}/mcp/{server.name}"
    await shared.quiet()
    began = perf_counter()
    await http.ask("PUT", session, json.dumps({"plugins": [{"files": files}]}).encode(), expect=b'"state":"ready"')
    await http.ask("POST", route, json.dumps(hello).encode(), expect=b"serverInfo")
    named = http.headers[b"mcp-session-id"].decode()
    headers = f"Mcp-Session-Id: {named}\r\nMCP-Protocol-Version: {HELLO['protocolVersion']}\r\n"
    await http.ask("POST", route, b'{"jsonrpc":"2.0","method":"notifications/initialized"}', headers)
    answer = await http.ask("POST", route, json.dumps(server.call).encode(), headers)
    elapsed = perf_counter() - began
    shared.check_answer(server, json.loads(answer.rpartition(b"data: ")[2]))
    await http.ask("DELETE", session, b"", expect=b"deleted")
    http.transport.close()
    return elapsed * 1000


async def _disk(runner: Runner, server: Server) -> float:
    session = await runner.open(os.urandom(6).hex(), shared.configuration_of([server], runner.settings))
    with suppress(ServerFailed):  # Its refusal of the arguments.
        await session.call(server.name, server.tool, server.arguments)
    await session.configure(Configuration())  # A server may write as it ends.
    done = await session.exec(["du", "--summarize", "--total", "--block-size=1", "/plugbox", "/workspace"])
    await runner.remove(session.id)
    return int(done.stdout.split()[-2]) / 1e6
