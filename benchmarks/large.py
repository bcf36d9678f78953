"""Ten times the usual size: 1,000 tools on a server, a result of 50 MB, and 100,000 events in a turn. Also the memory
of an agent client that is kept running between turns."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest.mock import patch

from benchmarks import relay, turns
from benchmarks.harness import BIN, Result, interleaved, put_clients_on_path
from benchmarks.load import pss_mb
from benchmarks.stdio import PYTHON, srt, time_to_tools
from plugbox import Configuration, Model, Network, Runner, Session, Settings
from plugbox.agents.events import Text
from tests.soak.census import descendants
from tests.support.model import MockModel

TOOLS, RESULT_BYTES, EVENTS = 1000, 50_000_000, 100_000
ONE_TOOL = '[{"name": "text", "inputSchema": {"type": "object"}}]'
MANY_TOOLS = f"""{ONE_TOOL} + [
    {{"name": f"tool{{n}}", "description": "Does a thing. " * 40, "inputSchema": {{"type": "object"}}}}
    for n in range({TOOLS - 1})]"""


def measure(rounds: int) -> list[Result]:
    with TemporaryDirectory() as folder, MockModel() as model:
        scratch = Path(folder)
        return asyncio.run(_servers(rounds, scratch)) + asyncio.run(_turns(scratch / "home", model))


def many_tools(folder: Path) -> Path:
    (relay.text_plugin(folder) / "server.py").write_text(relay.SERVER.replace(ONE_TOOL, MANY_TOOLS))
    return folder


async def _servers(rounds: int, scratch: Path) -> list[Result]:
    plugin, env = many_tools(scratch / "text"), os.environ | {"PLUGBOX_HOME": str(scratch / "home")}
    server, ours = [PYTHON, str(plugin / "server.py")], [str(BIN / "plugbox"), "mcp", "text", "-p", str(plugin)]

    async def listing(command: Sequence[str]) -> float:
        return time_to_tools(command, scratch, env)

    starts = {"ours": ours, "srt": [*srt(scratch), *server]}
    listed = await interleaved(rounds, {name: partial(listing, command) for name, command in starts.items()})
    with ExitStack() as stack:
        commands = {"ours": ours, "bare": server}
        callers = {name: relay.Caller(stack.enter_context(relay.running(it, env=env))) for name, it in commands.items()}
        ms = await interleaved(rounds, {name: partial(it.latency, RESULT_BYTES) for name, it in callers.items()})
    return [
        Result(f"Start to a list of {TOOLS:,} tools, `plugbox mcp`", "ms", listed["ours"], "srt", listed["srt"], 2),
        Result("50 MB result, `plugbox mcp`", "ms", ms["ours"], "bare pipes", ms["bare"]),
    ]


async def _turns(home: Path, model: MockModel) -> list[Result]:
    put_clients_on_path()
    network = Network(policy="allowlist", allow_hosts=(f"127.0.0.1:{model.server_port}",))

    async def turn(session: Session, agent: str) -> int:
        choice = Model("mock", key=model.key)
        async with session.turn("Hello.", agent=agent, model=choice, operator_base_url=model.url) as events:
            return sum([len(event.text) async for event in events if isinstance(event, Text)])

    results = []
    async with Runner(Settings(home=home, network=network)) as runner:
        for agent in "pi", "codex":
            session = await runner.open(agent, Configuration())
            before = pss_mb(descendants(os.getpid()))
            await turn(session, agent)
            await asyncio.sleep(1)
            after = pss_mb(descendants(os.getpid()))
            results.append(Result(f"An idle sandbox that keeps {agent} running", "MB", after, "without it", before))
            await session.stop()
        await turn(session, "codex")
        with patch("tests.support.model._pieces", lambda _: ["word "] * EVENTS):
            began = perf_counter()
            if (characters := await turn(session, "codex")) != 5 * EVENTS:
                raise RuntimeError(f"the turn gave {characters} characters")
            ours = perf_counter() - began
            command, _, files = turns.bare_codex("/dev/null", model.url)
            for path, text in files.items():
                config = text.partition("[mcp_servers")[0].encode()
                await session.exec(["install", "-D", "/dev/stdin", f"{turns.HOME}/{path}"], stdin=config)
            began = perf_counter()
            done = await session.exec(["sh", "-c", command], env={"OPENAI_API_KEY": model.key})
            bare = perf_counter() - began
            if done.status:
                raise RuntimeError(done.stderr)
    return [*results, Result(f"codex: a turn of {EVENTS:,} events", "s", ours, "bare client", bare)]
