"""A checkpoint and a restore of a session, beside `tar` and `gzip` on the same files."""

import asyncio
import os
import random
import sysconfig
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.harness import Result, interleaved
from plugbox import Runner, Settings

MIB = 1 << 20
TEXT = b"".join(file.read_bytes() for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


def measure(rounds: int) -> list[Result]:
    trees = {
        "100 files": (rounds, lambda root: _sources(root, 100)),
        "20,000 files": (min(rounds, 3), lambda root: _sources(root, 20_000)),
        "128 MiB in 4 files": (min(rounds, 2), lambda root: large_files(root, 128)),
    }
    results = []
    for name, (count, fill) in trees.items():
        with TemporaryDirectory() as scratch:
            fill(Path(scratch, "tree"))
            results += asyncio.run(compare(name, count, Path(scratch)))
    return results


def _sources(root: Path, count: int) -> None:
    """Like `node_modules`: ten files to a folder, most of them under 4 KiB."""
    chance = random.Random(0)
    for number in range(count):
        file = root / f"package{number // 100}" / f"lib{number // 10}" / f"module{number}.js"
        file.parent.mkdir(parents=True, exist_ok=True)
        start = chance.randrange(len(TEXT))
        file.write_bytes(TEXT[start : start + int(chance.lognormvariate(7.5, 1.2))])


def large_files(root: Path, mebibytes: int) -> None:
    """Half is text, and half does not compress."""
    root.mkdir()
    for number in range(4):
        with (root / str(number)).open("wb") as file:
            for _ in range(mebibytes // 4):
                file.write(os.urandom(MIB) if number % 2 else TEXT[:MIB])


async def _shell(script: str, cwd: Path) -> None:
    process = await asyncio.create_subprocess_exec("bash", "-euo", "pipefail", "-c", script, cwd=cwd)
    if await process.wait():
        raise RuntimeError(f"`{script}` failed")


async def pieces(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while data := file.read(MIB):
            yield data


def _timed(work: Callable[[], Awaitable[object]]) -> Callable[[], Awaitable[float]]:
    async def trial() -> float:
        began = perf_counter()
        await work()
        return (perf_counter() - began) * 1000

    return trial


async def compare(name: str, rounds: int, scratch: Path) -> list[Result]:
    """Both restores replace the files that are there, once the new ones are whole."""
    count = sum(len(files) for _, _, files in os.walk(scratch / "tree"))
    ours, theirs = scratch / "ours.tgz", scratch / "theirs.tgz"
    pack = "tar -cf - -C tree . | gzip > theirs.tgz"
    unpack = "mkdir new; gzip -dc theirs.tgz | tar -xf - -C new; mv tree old; mv new tree; rm -r old"
    await _shell(pack, scratch)
    async with Runner(Settings(home=scratch / "home")) as runner:
        session = runner.session("measured")
        await session.restore(pieces(theirs))

        async def checkpoint() -> None:
            async with session.checkpoint() as archive:
                with ours.open("wb") as file:
                    async for data in archive:
                        file.write(data)

        async def restore() -> None:
            if (await session.restore(pieces(ours))).files != count:
                raise RuntimeError("files were lost")

        out = await interleaved(rounds, {"ours": _timed(checkpoint), "tar": _timed(lambda: _shell(pack, scratch))})
        back = await interleaved(rounds, {"ours": _timed(restore), "tar": _timed(lambda: _shell(unpack, scratch))})
    return [
        Result(f"Checkpoint, {name}", "ms", out["ours"], "tar and gzip", out["tar"]),
        Result(f"Restore, {name}", "ms", back["ours"], "gzip and tar", back["tar"]),
        Result(f"Archive, {name}", "KiB", ours.stat().st_size / 1024, "tar and gzip", theirs.stat().st_size / 1024),
    ]
