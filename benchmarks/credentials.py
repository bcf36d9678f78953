"""A call to a remote server with a stored OAuth login, and a result that is searched for stored secrets."""

import asyncio
import json
import os
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from benchmarks.growth import Trial, compare, rows, timed
from benchmarks.harness import BIN, Result
from benchmarks.relay import OPENING, running, text_plugin
from plugbox import Logins, Network, Runner, Settings, load, parse_configuration
from plugbox.gate.credentials.store import SecretStore
from plugbox.settings import Limits
from plugbox.settings.network import EnvGrant, Grants
from tests.oauth.mock import approve, running_provider
from tests.support.messages import tool_call
from tests.support.sessions import text_of
from tests.support.worker import SESSIONS, RunningWorker, inline, ok

CALLS, RESULT_BYTES = 40, 100_000
HEADER, NONE = "a fixed header, by the library", "no secret, by the library"


def measure(rounds: int) -> list[Result]:
    with TemporaryDirectory() as folder, ExitStack() as stack:
        return asyncio.run(_logins(rounds, Path(folder), stack)) + asyncio.run(_secrets(rounds, Path(folder), stack))


def _typical(call: Callable[[], object], expected: object) -> Trial:
    async def trial() -> float:
        return median([await timed(call, expected)() for _ in range(CALLS)])

    return trial


async def _ways(
    runner: Runner, worker: RunningWorker, stack: ExitStack, config: dict, call: tuple[str, str, dict], expected: str
) -> dict[str, Trial]:
    """The worker's session `http` must have the configuration."""
    server, tool, arguments = call
    (file := worker.home / "config.json").write_text(json.dumps(config))
    command = [BIN / "plugbox", "mcp", server, "--config", file, "--session=command"]
    process, message = stack.enter_context(running(command, env=worker.env)), tool_call(tool, **arguments)

    def exchange(message: dict) -> dict:
        process.stdin.write(json.dumps(message).encode() + b"\n")
        process.stdin.flush()
        return json.loads(process.stdout.readline())["result"] if "id" in message else {}

    for each in OPENING:
        exchange(each)
    url = f"{SESSIONS}/http/mcp/{server}"
    return {
        "library": await _library(runner, "library", config, call, expected),
        "HTTP": _typical(lambda: text_of(ok(worker.http.post(url, json=message))["result"]), expected),
        "command": _typical(lambda: text_of(exchange(message)), expected),
    }


async def _library(runner: Runner, name: str, config: dict, call: tuple[str, str, dict], expected: str) -> Trial:
    session = await runner.open(name, parse_configuration(config, limits=Limits()), login_owners=["local"])

    async def text() -> str:
        return text_of(await session.call(*call))

    return _typical(text, expected)


def _worker(settings: Settings, stack: ExitStack) -> RunningWorker:
    stack.callback((worker := RunningWorker(settings)).stop)
    return worker


async def _logins(rounds: int, scratch: Path, stack: ExitStack) -> list[Result]:
    """The size is the number of the owner's logins, each to a server of its own."""
    providers, trials = [stack.enter_context(running_provider()) for _ in range(10)], {}
    network = Network(policy="allowlist", allow_hosts=tuple(host for it in providers for host in it.hosts))
    async with AsyncExitStack() as runners:
        for size in 1, 10:
            settings = Settings(home=scratch / f"logins{size}", network=network, pool_size=0)
            worker, logins = _worker(settings, stack), Logins(settings)
            servers = [{"name": f"s{n}", "url": it.mcp.url()} for n, it in enumerate(providers[:size])]
            ok(worker.http.put(url := f"{SESSIONS}/http", json=(config := {"mcpServers": servers})))
            for name in (it["name"] for it in servers):
                await logins.finish(
                    approve((await logins.start(parse_configuration(config, limits=Limits()), name)).url)
                )
                callback = approve(ok(worker.http.post(f"{url}/logins", json={"server": name}))["url"])
                ok(worker.http.post(f"{url}/logins/callback", json={"url": callback}))
            runner, call = await runners.enter_async_context(Runner(settings)), ("s0", "echo", {})
            trials[size] = await _ways(runner, worker, stack, config, call, said := "done")
            fixed = {"mcpServers": [servers[0] | {"auth": next(iter(providers[0].access))}]}
            trials[size][HEADER] = await _library(runner, "fixed", fixed, call, said)
        return rows("A call with OAuth, logins: {}", await compare(rounds, trials), HEADER)


async def _secrets(rounds: int, scratch: Path, stack: ExitStack) -> list[Result]:
    folder, trials = text_plugin(scratch / "text"), {}
    config, source = {"plugins": [inline(folder)]}, f"sha256:{load(folder).package.digest}"
    call, said = ("text", "text", {"size": RESULT_BYTES}), "x" * RESULT_BYTES
    async with AsyncExitStack() as runners:
        for size in 5, 50:
            plain = Settings(home=scratch / f"secrets{size}", network=Network(policy="none"), pool_size=0)
            grants = tuple(EnvGrant(source=source, server="text", variable=f"KEY_{n}") for n in range(size))
            worker = _worker(settings := replace(plain, grants=Grants(env=grants)), stack)
            for grant in grants:
                SecretStore(settings).set(grant.variable, f"Key_{os.urandom(16).hex()}")
            if warnings := ok(worker.http.put(f"{SESSIONS}/http", json=config))["warnings"]:
                raise RuntimeError(f"the secrets were not granted: {warnings}")
            runner, other = [await runners.enter_async_context(Runner(each)) for each in (settings, plain)]
            trials[size] = await _ways(runner, worker, stack, config, call, said)
            trials[size][NONE] = await _library(other, "plain", config, call, said)
        return rows("A result of 100 kB, with {} secrets to hide", await compare(rounds, trials), NONE)
