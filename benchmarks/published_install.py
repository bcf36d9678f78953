"""The first use of a published server, to its first result, beside its launcher with a cold cache."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from shlex import split
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks import published_servers as shared
from benchmarks.harness import Result
from benchmarks.published_servers import Server
from plugbox import Runner
from plugbox.errors import ServerFailed

COLD = "its launcher, cold"


def measure(rounds: int) -> list[Result]:
    servers, backends = shared.chosen_servers(), shared.chosen_backends()
    with TemporaryDirectory() as home:
        figures = shared.means(asyncio.run(_measure(max(1, rounds // 3), servers, backends, Path(home))))
    first, *others = backends
    return [
        Result(f"A first install, {first}", "ms", figures[first], COLD, figures[COLD], 0.7),
        *(Result(f"A first install, {each}", "ms", figures[each], first, figures[first], 0.5) for each in others),
    ]


async def _measure(
    rounds: int, servers: Sequence[Server], backends: Sequence[str], home: Path
) -> dict[str, dict[str, float]]:
    """No round warms up, since each is a whole download. The order turns with each round and server."""
    figures, cases = {}, [COLD, *backends]
    for server in servers:
        times = {case: [] for case in cases}
        for _ in range(rounds):
            for case in (cases := [*cases[1:], cases[0]]):
                async with Runner(shared.settings_for(backends[0] if case == COLD else case, home=home)) as runner:
                    await shared.quiet()
                    times[case].append(await (_launcher if case == COLD else _first_use)(runner, server))
                    await runner.remove("first")
                    await runner.installs.collect_unused(at_once=True)
        figures[server.name] = {case: median(values) for case, values in times.items()}
    return figures


async def _launcher(runner: Runner, server: Server) -> float:
    async with (await runner.open("first")).using() as live:
        return (await shared.run_bare(live.sandbox, server, split(server.command), server.env))[1]


async def _first_use(runner: Runner, server: Server) -> float:
    configuration, began = shared.configuration_of([server], runner.settings), perf_counter()
    session = await runner.open("first", configuration)
    with suppress(ServerFailed):  # Its refusal of the arguments.
        await session.call(server.name, server.tool, server.arguments)
    elapsed = perf_counter() - began
    if (report := session.report().servers[0]).state != "ready" or not os.listdir(runner.installs.store.kept):
        raise RuntimeError(f"not started from an install: {report}")
    return elapsed * 1000
