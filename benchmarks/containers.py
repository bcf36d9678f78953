"""A new session on Docker, to its server's `tools/list` answer, beside `docker run` of the same server."""

import asyncio
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from benchmarks.harness import Result, Unavailable, interleaved
from benchmarks.sessions import time_new_session
from benchmarks.stdio import NOTES, time_to_tools
from plugbox import Runner, Settings
from plugbox.sandbox.docker import recipes


def measure(rounds: int) -> list[Result]:
    image = recipes.sandbox().tag
    try:
        subprocess.run(["docker", "image", "inspect", image], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        raise Unavailable("no Docker engine with the sandbox image answers; run scripts/prepare-docker") from None
    with TemporaryDirectory() as scratch:
        return asyncio.run(_measure(3 * rounds, Path(scratch), image))


async def _measure(rounds: int, scratch: Path, image: str) -> list[Result]:
    settings = Settings(home=scratch / "home", sandbox="docker")
    server = ["python3", "-c", (NOTES / "server.py").read_text(), "/tmp/notes.jsonl"]

    async def peer() -> float:
        return time_to_tools(["docker", "run", "-i", "--rm", "--network", "none", image, *server], scratch)

    async with Runner(settings) as cold, Runner(replace(settings, pool_size=1)) as warm:
        await warm.warmed()
        times = await interleaved(
            rounds, {"peer": peer, "cold": lambda: time_new_session(cold), "warm": lambda: time_new_session(warm)}
        )
    return [
        Result("Start on Docker, from the pool", "ms", times["warm"], "docker run", times["peer"], target=5),
        Result("Start on Docker, with no pool", "ms", times["cold"], "docker run", times["peer"], target=1 / 1.3),
    ]
