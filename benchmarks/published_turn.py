"""A new session with many published plugins, to the first model request with all their tools, beside bare Codex."""

import asyncio
import os
import tomllib
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from shlex import split
from time import perf_counter

import tomli_w
from msgspec.structs import replace

from benchmarks import published_servers as shared
from benchmarks.harness import Result, interleaved, put_clients_on_path
from benchmarks.published_servers import Server
from benchmarks.turns import HOME, bare_codex
from plugbox import Configuration, Model, Runner, Session
from plugbox.agents.events import Finished
from plugbox.settings import Docker
from tests.support.model import Call, MockModel

BARE = "bare Codex"


def measure(rounds: int) -> list[Result]:
    servers, backends = shared.chosen_servers(), shared.chosen_backends()
    put_clients_on_path()
    with MockModel() as model:
        figures = asyncio.run(_measure(rounds, servers, backends, model))
    row, (first, *others) = f"{len(servers)} published plugins, first model request", backends
    return [
        Result(f"{row}, {first}", "ms", figures[first], BARE, figures[BARE], 10),
        Result(f"{row}, {first} with no spare", "ms", figures["no spare"], BARE, figures[BARE]),
        *(Result(f"{row}, {each}", "ms", figures[each], first, figures[first], 0.5) for each in others),
    ]


async def _measure(
    rounds: int, servers: Sequence[Server], backends: Sequence[str], model: MockModel
) -> dict[str, float]:
    async with AsyncExitStack() as stack:
        trials = {}
        for case, backend, size in (*((each, each, 1) for each in backends), ("no spare", backends[0], 0)):
            settings = shared.settings_for(backend, f"127.0.0.1:{model.server_port}", pool_size=size)
            runner = await stack.enter_async_context(Runner(replace(settings, docker=Docker(agents=True))))
            await shared.prepared(runner, servers)
            trials[case] = partial(_turn, runner, shared.configuration_of(servers, settings), servers, model)

        bare = await runner.open("launchers")
        command, _, files = bare_codex("", model.url)
        config = tomllib.loads(files["config.toml"]) | {"mcp_servers": {it.name: _entry(it, bare) for it in servers}}
        await bare.exec(["install", "-D", "/dev/stdin", f"{HOME}/config.toml"], stdin=tomli_w.dumps(config).encode())
        trials[BARE] = partial(_bare, bare, command, servers, model)
        return await interleaved(rounds, trials)


def _entry(server: Server, session: Session) -> dict[str, object]:
    """Codex passes on only the variables that it is told to, and the launchers need the gate's."""
    program, *arguments = split(server.command)
    env = session.live.sandbox.environment_of(None) | dict(server.env)
    return {"command": program, "args": arguments, "env": env, "startup_timeout_sec": 300}


def _elapsed(model: MockModel, began: float, servers: Sequence[Server]) -> float:
    for server in servers:
        model.requests[0].find(Call(server.tool, server=server.name))
    return (model.requests[0].arrived - began) * 1000


async def _turn(runner: Runner, configuration: Configuration, servers: Sequence[Server], model: MockModel) -> float:
    model.script()
    await runner.warmed()
    await shared.quiet(30)
    began = perf_counter()
    session = await runner.open(os.urandom(6).hex(), configuration, wait=False)
    choice = Model("mock", key=model.key)
    async with session.turn("Hello.", agent="codex", model=choice, operator_base_url=model.url) as turn:
        events = [event async for event in turn]
    await runner.remove(session.id)
    assert events[-1] == Finished("completed"), events
    return _elapsed(model, began, servers)


async def _bare(session: Session, command: str, servers: Sequence[Server], model: MockModel) -> float:
    model.script()
    await shared.quiet(30)
    began = perf_counter()
    done = await session.exec(["sh", "-c", command], env={"OPENAI_API_KEY": model.key})
    assert done.status == 0, done
    return _elapsed(model, began, servers)
