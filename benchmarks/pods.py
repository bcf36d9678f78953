"""A new session on Kubernetes, to its server's `tools/list` answer, beside making a bare pod and waiting for it."""

import asyncio
import itertools
import json
import subprocess
from contextlib import aclosing
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from time import perf_counter

from msgspec.structs import replace

from benchmarks.harness import ROOT, Result, Unavailable, interleaved
from benchmarks.sessions import time_new_session
from plugbox import Runner, Settings
from plugbox.sandbox.kubernetes import objects, reasons
from plugbox.sandbox.kubernetes.cluster import PODS, Cluster
from tests.support.kubernetes import named_cluster


def measure(rounds: int) -> list[Result]:
    if not (administrator := named_cluster()):
        return _in_a_throwaway_cluster(rounds)
    with TemporaryDirectory() as scratch:
        table = administrator.set_up(Path(scratch, "kubeconfig"))
        administrator.stock_volumes()
        settings = Settings(home=Path(scratch, "home"), sandbox="kubernetes", kubernetes=table)
        return asyncio.run(_measure(min(rounds, 7), settings))


def _in_a_throwaway_cluster(rounds: int) -> list[Result]:
    """The script starts one, and runs this benchmark in its network namespace."""
    with NamedTemporaryFile() as results:
        command = [ROOT / "scripts/test-kubernetes", "--benchmark", f"--rounds={rounds}", f"--json={results.name}"]
        subprocess.run(command, stdout=subprocess.DEVNULL)
        if not (text := results.read()):
            raise Unavailable("no throwaway cluster started; run scripts/test-kubernetes --kubeconfig FILE --benchmark")
    return [Result(**fields) for fields in json.loads(text)["pods"]]


async def _bare_pod(cluster: Cluster, settings: Settings, name: str) -> float:
    """One container, no volume, and no server: the least that a pod for each session can cost."""
    pod = objects.pod(settings, name, "benchmark", prepared=True)
    pod["metadata"]["labels"].pop(objects.RUNNER)
    pod["spec"] |= {"containers": [pod["spec"]["containers"][1] | {"command": ["sleep", "600"]}], "volumes": []}
    began = perf_counter()
    await cluster.create(PODS, pod)
    async with aclosing(cluster.watch(PODS, fieldSelector=f"metadata.name={objects.name_of(name)}")) as events:
        async for _, seen in events:
            if reasons.is_running(seen):
                break
    elapsed = perf_counter() - began
    await cluster.delete(PODS, objects.name_of(name))
    return elapsed * 1000


async def _measure(rounds: int, settings: Settings) -> list[Result]:
    names = map(str, itertools.count())

    async with (
        aclosing(Cluster(settings.kubernetes)) as cluster,
        Runner(settings) as cold,
        Runner(replace(settings, pool_size=1)) as warm,
    ):
        await warm.warmed()
        trials = {
            "pod": lambda: _bare_pod(cluster, settings, next(names)),
            "cold": lambda: time_new_session(cold),
            "warm": lambda: time_new_session(warm),
        }
        times = await interleaved(rounds, trials)
    return [
        Result("Start on Kubernetes, from the pool", "ms", times["warm"], "a bare pod", times["pod"], target=5),
        Result("Start on Kubernetes, with no pool", "ms", times["cold"], "a bare pod", times["pod"]),
    ]
