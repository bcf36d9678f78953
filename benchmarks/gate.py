"""Traffic through the gate, beside `srt`'s proxy: a large download, many small requests, and calls meanwhile."""

import asyncio
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import trustme

from benchmarks.harness import BIN, Result, interleaved, tool
from benchmarks.stdio import NOTES, srt
from plugbox import Configuration, Runner, load
from plugbox.gate.credentials.authority import own_authority
from plugbox.settings import Grants, Network, Settings
from plugbox.settings.network import EnvGrant

BYTES = 200_000_000
REQUESTS = 200
_KEY = "sk-0123456789abcdef0123456789abcdef"
_SERVER = f"""
const body = Buffer.alloc({BYTES}, "plugbox");
const pem = process.argv[1] && require("fs").readFileSync(process.argv[1]);
const server = require(pem ? "https" : "http").createServer({{key: pem, cert: pem}}, (request, response) => {{
  if (pem && request.headers["x-key"] != "{_KEY}") response.statusCode = 401;
  response.end(request.url == "/big" ? body : "ok");
}});
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
"""
# Both sandboxes exempt loopback from their proxies, so `--noproxy` takes that back.
_CURL = ("curl", "-fsS", "--noproxy", "", "-w", "%{stderr}%{size_download} %{time_total}\n")


@contextmanager
def _web_server(*certificate: Path) -> Iterator[str]:
    with subprocess.Popen(
        [tool("node/bin/node"), "-e", _SERVER, *certificate], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield f"127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


async def _milliseconds(sandbox: list[str], arguments: list[str], size: int, scratch: Path) -> float:
    """The time that curl itself reports, so that no sandbox's start counts."""
    env = os.environ | {"PLUGBOX_HOME": str(scratch / "home")}
    command = [*sandbox, "sh", "-c", 'exec "$@" > /dev/null', "sh", *_CURL, *arguments]
    process = await asyncio.create_subprocess_exec(
        *command, cwd=scratch, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    report = (await process.communicate())[1].decode()
    if process.returncode or sum(int(line.split()[0]) for line in report.splitlines()) != size:
        raise RuntimeError(f"{command[0]} did not deliver {size} bytes: {report[-500:]}")
    return sum(float(line.split()[1]) for line in report.splitlines()) * 1000


async def _transfers(rounds: int, host: str, scratch: Path) -> list[Result]:
    sandboxes = {
        "ours": [str(BIN / "plugbox"), "exec", "--network", "allowlist", "--allow-host", host, "--"],
        "srt": [*srt(scratch, ["127.0.0.1"]), "--"],
    }
    big, small = f"http://{host}/big", f"http://{host}/[1-{REQUESTS}]"
    cases = {
        "200 MB download, tunnelled as HTTPS is": (["-p", big], BYTES, 1.0),
        "200 MB download, plain HTTP": ([big], BYTES, 1.0),
        f"{REQUESTS} requests, each in a new tunnel": (["-p", "-H", "Connection: close", small], 2 * REQUESTS, None),
        f"{REQUESTS} plain requests on one connection": ([small], 2 * REQUESTS, None),
    }
    results = []
    for name, (arguments, size, target) in cases.items():
        trials = {who: partial(_milliseconds, words, arguments, size, scratch) for who, words in sandboxes.items()}
        times = await interleaved(rounds, trials)
        results.append(Result(name, "ms", times["ours"], "srt", times["srt"], target))
    return results


async def _calls_meanwhile(rounds: int, host: str, scratch: Path) -> Result:
    settings = Settings(home=scratch / "home", network=Network(policy="allowlist", allow_hosts=(host,)))
    async with Runner(settings) as runner:
        session = await runner.open("calls", Configuration(plugins=[load(NOTES)]))

        async def call() -> float:
            began = perf_counter()
            await session.call("notes", "list", {})
            return (perf_counter() - began) * 1000

        async def idle() -> float:
            return median([await call() for _ in range(100)])

        async def busy() -> float:
            download = asyncio.create_task(session.exec([*_CURL, "-p", "-o", "/dev/null", f"http://{host}/big"]))
            times = []
            while not download.done():
                times.append(await call())
            if download.result().status:
                raise RuntimeError(f"the download failed: {download.result()}")
            return median(times)

        times = await interleaved(rounds, {"idle": idle, "busy": busy})
    return Result("tool call during that download", "ms", times["busy"], "with no download", times["idle"])


async def _held_key(rounds: int, scratch: Path) -> list[Result]:
    """The same requests to one TLS server, under a name that has a held key and under one that has none."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(scratch / "ca.pem")
    authority.issue_cert("held.localhost", "plain.localhost").private_key_and_cert_chain_pem.write_to_path(
        scratch / "site.pem"
    )
    os.environ["BENCHMARK_KEY"] = _KEY
    with _web_server(scratch / "site.pem") as host:
        port = host.partition(":")[2]
        grant = EnvGrant(source=str(NOTES), server="notes", variable="BENCHMARK_KEY", hosts=("held.localhost",))
        network = Network(policy="allowlist", allow_hosts=(f"*.localhost:{port}",), ca_bundle=str(scratch / "ca.pem"))
        async with Runner(Settings(home=scratch / "home", network=network, grants=Grants(env=(grant,)))) as runner:
            session = await runner.open("keys", Configuration(plugins=[load(NOTES)]))
            keys = {"held": session.servers.gate.permissions.env["notes"]["BENCHMARK_KEY"], "plain": _KEY}
            # One authority each, since reading a whole bundle for every connection would hide the gate's share.
            await session.files.write("held.pem", own_authority(scratch / "home").certificate)
            await session.files.write("plain.pem", authority.cert_pem.bytes())

            async def fetch(name: str, path: str, more: list[str]) -> float:
                words = [*_CURL, "--cacert", f"{name}.pem", "-H", f"X-Key: {keys[name]}", *more]
                url = f"https://{name}.localhost:{port}/{path}"
                done = await session.exec(["sh", "-c", 'exec "$@" >/dev/null', "sh", *words, url])
                if done.status:
                    raise RuntimeError(f"the request failed: {done.stderr[-500:]}")
                return sum(float(line.split()[1]) for line in done.stderr.splitlines()) * 1000

            cases = {
                f"{REQUESTS} requests, each on a new connection": (f"[1-{REQUESTS}]", ["-H", "Connection: close"]),
                f"{REQUESTS} requests on one connection": (f"[1-{REQUESTS}]", []),
                "200 MB download": ("big", []),
            }
            results = []
            for case, arguments in cases.items():
                times = await interleaved(rounds, {name: partial(fetch, name, *arguments) for name in keys})
                results.append(Result(f"Held key: {case}", "ms", times["held"], "a plain tunnel", times["plain"], 0.67))
    return results


def measure(rounds: int) -> list[Result]:
    with tempfile.TemporaryDirectory() as folder, _web_server() as host:
        transfers = asyncio.run(_transfers(rounds, host, Path(folder)))
        return [
            *transfers,
            asyncio.run(_calls_meanwhile(rounds, host, Path(folder))),
            *asyncio.run(_held_key(rounds, Path(folder))),
        ]
