"""What confining a plugin costs: the same program in one sandbox, as a plugin and as the operator."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.harness import Result, interleaved, put_clients_on_path, tool
from benchmarks.stdio import NOTES
from plugbox import Settings, load
from plugbox.sandbox import layout
from plugbox.sandbox.backend import new_storage, open_backend
from plugbox.sandbox.identity import PluginIdentity
from plugbox.sandbox.packages import write_packages
from plugbox.sandbox.sandbox import Sandbox

_ABOUT = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "benchmark", "version": "1"}}
_INITIALIZE = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": _ABOUT}).encode() + b"\n"
#: The guest decides each of these calls, so this is the slowest kind of work.
_CHMOD = "chmod -R 700 /workspace && echo '\"result\"'"


def measure(rounds: int) -> list[Result]:
    put_clients_on_path()
    with TemporaryDirectory() as scratch:
        return asyncio.run(_measure(rounds, Path(scratch)))


async def _first_answer(sandbox: Sandbox, plugin: PluginIdentity, argv: Sequence[str], confined: bool) -> float:
    began = perf_counter()
    env = sandbox.environment_of(plugin)
    with await sandbox.spawn(argv, env=env, identity=plugin if confined else None) as process:
        process.stdio.write(_INITIALIZE)
        answer = await process.stdio.read()
        elapsed = perf_counter() - began
        await process.finish()
    if b'"result"' not in answer:
        raise RuntimeError(f"{argv} answered {answer!r}")
    return elapsed * 1000


async def _measure(rounds: int, scratch: Path) -> list[Result]:
    modules, notes = tool("servers/node_modules"), load(NOTES)
    settings, plugin = Settings(home=scratch, toolchains=(str(modules),)), PluginIdentity.of(notes)
    memory = f"{modules}/@modelcontextprotocol/server-memory/dist/index.js"
    cases = [
        ("Confined start, server-memory", ["node", memory], 3 * rounds, 1 / 1.1),
        (
            "Confined start, the example server",
            ["python3", f"{plugin.root}/server.py", "notes.jsonl"],
            10 * rounds,
            1 / 1.1,
        ),
        ("Confined `chmod -R` of 2,000 files", ["sh", "-c", _CHMOD], rounds, None),
    ]
    results = []
    async with aclosing(open_backend(settings)) as backend:
        async with aclosing(await Sandbox.start(backend, storage := new_storage())) as sandbox:
            await write_packages(sandbox, {plugin.root: notes.package}, [layout.plugin_data(plugin.name)])
            with await sandbox.spawn(["sh", "-c", "touch $(seq 2000)"]) as touch:
                await touch.wait()
            for name, argv, count, target in cases:
                trial = partial(_first_answer, sandbox, plugin, argv)
                times = await interleaved(count, {"confined": partial(trial, True), "free": partial(trial, False)})
                results.append(Result(name, "ms", times["confined"], "not confined", times["free"], target=target))
        await backend.remove(storage)
    return results
