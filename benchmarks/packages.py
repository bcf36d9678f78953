"""Loading a package and writing it into a sandbox, beside `sha256sum` plus `cp -r` of its folder."""

import asyncio
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import Result, interleaved
from plugbox import Settings, load, parse_configuration
from plugbox.plugins.configuration.objects import plugin_object
from plugbox.plugins.formats.manifest import MANIFEST_SCHEMA
from plugbox.plugins.packages.store import Store
from plugbox.sandbox import layout
from plugbox.sandbox.backend import new_storage, open_backend
from plugbox.sandbox.packages import write_packages
from plugbox.sandbox.sandbox import Sandbox

#: How many files, their mean size, and the forms that the package is loaded from.
CASES = {
    "2,500 files": (2_500, 8_000, ("folder", "zip", "tar.gz")),
    "250 MB": (10, 25_000_000, ("folder", "tar")),
    "19,000 files": (19_000, 2_000, ("folder",)),
}
FLOOR = 'find "$0" -type f -exec sha256sum {} + > /dev/null && cp -r "$0" "$1"'
PACKERS = {"zip": "zip", "tar": "tar", "tar.gz": "gztar"}


def build(root: Path, count: int, mean_size: int) -> Path:
    """A tree shaped like `node_modules`, of text that compresses to about half."""
    chance = random.Random(count)
    for number in range(count):
        path = root / f"node_modules/package-{number // 40}/lib/{number // 10 % 4}/file-{number}.js"
        path.parent.mkdir(parents=True, exist_ok=True)
        size = chance.randrange(2 * mean_size) if count > 100 else mean_size
        path.write_text(chance.randbytes(size // 2).hex())
    (root / "plugin.json").write_text(json.dumps({"$schema": MANIFEST_SCHEMA, "name": "bench"}))
    return root


async def floor(folder: Path) -> float:
    copy = folder.with_name("copy")
    start = time.perf_counter()
    subprocess.run(["sh", "-c", FLOOR, folder, copy], check=True)
    elapsed = time.perf_counter() - start
    shutil.rmtree(copy)
    return 1000 * elapsed


async def load_and_write(source: Path, settings: Settings) -> float:
    backend = open_backend(settings)
    sandbox = await Sandbox.start(backend, new_storage())
    try:
        await write_packages(sandbox, {})  # The sandbox's own start is another benchmark's.
        start = time.perf_counter()
        package = load(source, settings=settings).package
        await write_packages(sandbox, {layout.plugin_root("bench", package.digest): package})
        return 1000 * (time.perf_counter() - start)
    finally:
        await sandbox.aclose()
        await backend.remove(sandbox.storage)
        await backend.aclose()


async def repeated_request(folder: Path, settings: Settings, rounds: int) -> Result:
    request = {"plugins": [plugin_object(load(folder, settings=settings), files=True)]}

    async def parse(store: Store | None) -> float:
        start = time.perf_counter()
        parse_configuration(request, limits=settings.limits, store=store)
        return 1000 * (time.perf_counter() - start)

    times = await interleaved(rounds, {"again": partial(parse, Store(settings)), "anew": partial(parse, None)})
    return Result("The same 2,500 files inline again", "ms", times["again"], "loading them anew", times["anew"])


async def run(scratch: Path, rounds: int) -> list[Result]:
    settings = Settings(home=scratch / "home")
    results = []
    for name, (count, mean_size, forms) in CASES.items():
        folder = build(scratch / "package", count, mean_size)
        sources = {
            form: Path(shutil.make_archive(str(folder), PACKERS[form], folder)) if form in PACKERS else folder
            for form in forms
        }
        os.sync()
        trials = {form: partial(load_and_write, source, settings) for form, source in sources.items()}
        times = await interleaved(rounds, {"floor": partial(floor, folder), **trials})
        results += (
            Result(f"Load and write {name} ({form})", "ms", times[form], "sha256sum + cp -r", times["floor"], 0.5)
            for form in forms
        )
        if name == "2,500 files":
            results.append(await repeated_request(folder, settings, rounds))
        shutil.rmtree(folder)
    return results


def measure(rounds: int) -> list[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        return asyncio.run(run(Path(scratch), rounds))
