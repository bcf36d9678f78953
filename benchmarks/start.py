"""From nothing to a server's `tools/list` answer, on a new session, beside `srt`."""

import asyncio
import itertools
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.harness import BIN, Result, interleaved, tool
from benchmarks.stdio import NOTES, notes_server, srt, time_to_tools
from plugbox import Configuration, Runner, Settings, load


def measure(rounds: int) -> list[Result]:
    with TemporaryDirectory() as scratch:
        return asyncio.run(_measure(3 * rounds, Path(scratch)))


def many_plugins(scratch: Path, count: int) -> list[Path]:
    folders = []
    for name in (f"notes{number}" for number in range(count)):
        folders.append(folder := shutil.copytree(NOTES, scratch / name, ignore=shutil.ignore_patterns("skills")))
        for file in ("plugin.json", "mcp.json"):
            (folder / file).write_text((folder / file).read_text().replace('"notes"', f'"{name}"'))
    return folders


async def _measure(rounds: int, scratch: Path) -> list[Result]:
    tool("peers")
    settings, names = Settings(home=scratch / "home"), map(str, itertools.count())
    env = os.environ | {"PLUGBOX_HOME": str(settings.home)}
    many = many_plugins(scratch, 50)

    async def peer() -> float:
        return time_to_tools([*srt(scratch), *notes_server(scratch)], scratch)

    async def command() -> float:
        return time_to_tools([BIN / "plugbox", "mcp", "notes", "-p", NOTES, "--session", next(names)], scratch, env)

    async def library(folders: list[Path]) -> float:
        began = perf_counter()
        async with Runner(settings) as runner:
            configuration = Configuration(plugins=[load(folder, settings=settings) for folder in folders])
            servers = (await runner.open(next(names), configuration)).report().servers
            elapsed = perf_counter() - began
        if [list(server.tools) for server in servers] != [["add", "list"]] * len(folders):
            raise RuntimeError(f"wrong report: {servers}")
        return elapsed * 1000

    async def many_peers() -> float:
        # Each has a folder of its own, since they fail on each other's mount points in a shared one.
        began, words = perf_counter(), {folder: [*srt(folder), *notes_server(folder)] for folder in many}
        await asyncio.gather(*(asyncio.to_thread(time_to_tools, words[folder], folder) for folder in many))
        return (perf_counter() - began) * 1000

    one = await interleaved(rounds, {"srt": peer, "command": command, "library": lambda: library([NOTES])})
    fifty = await interleaved(1, {"srt": many_peers, "library": lambda: library(many)})
    return [
        Result("Start, `plugbox mcp`", "ms", one["command"], "srt", one["srt"], target=2),
        Result("Start, library", "ms", one["library"], "srt", one["srt"], target=4),
        Result("Start 50 plugins, library", "ms", fifty["library"], "50 of srt", fifty["srt"], target=4),
    ]
