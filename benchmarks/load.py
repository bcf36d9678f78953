"""500 live sessions in `plugbox serve`, each with one server: their memory and idle CPU beside `srt`'s, and the p99 of
a call in one of them while another misbehaves.

Memory is PSS, without the servers' own. Calls are due at a fixed pace, and a slow one also counts for those that
fell due meanwhile, so that a stall weighs as much as it lasts.
"""

import asyncio
import base64
import itertools
import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import quantiles
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.harness import BIN, ROOT, Result, interleaved
from benchmarks.stdio import notes_server, srt
from benchmarks.worker import ANSWER, CALL, SESSIONS, TOKEN, connect, serving
from tests.soak.census import children, command_line, descendants
from tests.support.messages import tool_call

LIVE, PEERS = 500, 10
IDLE_SECONDS, TRIAL_SECONDS, PACE_SECONDS = 5, 1.5, 0.004
NOTES = (ROOT / "examples" / "notes.json").read_bytes()
#: The pool fills, and the watchdog measures what the new sessions wrote.
SETTLE_SECONDS = 10
#: The least that holding a disk limit costs where there is no quota.
BARE_WATCH = """
import asyncio, os, sys, uvloop
async def watch():
    print(flush=True)
    while os.statvfs(sys.argv[1]):
        await asyncio.sleep(0.5)
uvloop.run(watch())
"""
NONCE = b"0" * 32


def pss_mb(pids: Iterable[int]) -> float:
    sizes = (re.search(r"Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1] for pid in pids)
    return sum(map(int, sizes)) * 1024 / 1e6


def _beyond_servers(pid: int) -> list[int]:
    return [each for each in (pid, *descendants(pid)) if not "".join(command_line(each)[1:2]).endswith("server.py")]


async def _cpu_ms_per_second(pids: list[int]) -> float:
    def used() -> int:
        total = 0
        for file in (file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat")):
            with suppress(OSError):
                total += int(file.read_text().split()[0])
        return total

    before, began = used(), perf_counter()
    await asyncio.sleep(IDLE_SECONDS)
    return (used() - before) / 1e6 / (perf_counter() - began)


def measure(rounds: int) -> list[Result]:
    with TemporaryDirectory() as folder:
        scratch, others = Path(folder), children(os.getpid())
        env = os.environ | {"PLUGBOX_HOME": str(scratch / "home"), "PLUGBOX_TOKEN": TOKEN}
        with serving([BIN / "plugbox", "serve", "--sandbox", "bubblewrap", "--port", "PORT"], env) as port:
            [pid] = set(children(os.getpid())).difference(others)

            async def both() -> list[Result]:
                return await _at_rest(port, pid, scratch) + await _disturbed(min(rounds, 3), port, scratch)

            return asyncio.run(both())


async def _at_rest(port: int, pid: int, scratch: Path) -> list[Result]:
    async def opener(names: Iterable[int]) -> None:
        http = await connect(port)
        for name in names:
            await http.ask("PUT", f"{SESSIONS}/{name}", NOTES, expect=b'"state":"ready"')
        http.transport.close()

    names = iter(range(LIVE))
    await asyncio.gather(*(opener(names) for _ in range(4)))
    await asyncio.sleep(SETTLE_SECONDS)
    memory = pss_mb(_beyond_servers(pid)) / LIVE
    with subprocess.Popen([sys.executable, "-c", BARE_WATCH, scratch], stdout=subprocess.PIPE) as watch:
        watch.stdout.readline()
        cpu, worker_cpu, floor = await asyncio.gather(*map(_cpu_ms_per_second, (descendants(pid), [pid], [watch.pid])))
        watch.kill()
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0, "cwd": scratch}
        command = [*srt(scratch), *notes_server(scratch)]
        peers = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(PEERS)]
        for peer in peers:
            peer.stdin.write(b'{"jsonrpc":"2.0","id":1,"method":"ping"}\n')
            json.loads(peer.stdout.readline())
        await asyncio.sleep(1)
        theirs = [each for peer in peers for each in _beyond_servers(peer.pid)]
        their_cpu, their_memory = await _cpu_ms_per_second(theirs), pss_mb(theirs) / PEERS
    return [
        Result(f"Memory of each of {LIVE} sessions, worker included", "MB", memory, "srt", their_memory, 2),
        Result(f"Memory of each of {LIVE} sessions, worker included", "MB", memory, "the budget", 12, 1),
        Result(f"CPU of {LIVE} idle sandboxes and their servers", "ms/s", cpu, f"srt, {PEERS} sessions", their_cpu),
        Result("CPU of their worker", "ms/s", worker_cpu, "a loop that only reads the free disk", floor),
    ]


def _package(files: dict[str, bytes]) -> bytes:
    configuration = json.loads(NOTES)
    listed = [{"path": path, "content_b64": base64.b64encode(data).decode()} for path, data in files.items()]
    configuration["plugins"][0]["files"][:0] = [{"path": "nonce", "content": NONCE.decode()}, *listed]
    return json.dumps(configuration).encode()


def _upload(port: int, body: Path) -> None:
    """A package that the worker has not seen. This holds the GIL for next to no time."""
    with body.open("r+b") as file, socket.create_connection(("127.0.0.1", port)) as http:
        place = re.search(rb'"nonce", "content": "', file.read(1000)).end()
        os.pwrite(file.fileno(), os.urandom(16).hex().encode(), place)
        head = f"PUT {SESSIONS}/upload HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {TOKEN}\r\n"
        http.sendall(f"{head}Content-Length: {body.stat().st_size}\r\n\r\n".encode())
        file.seek(0)
        http.sendfile(file)
        if b" 200 " not in (answer := http.recv(1000)):
            raise RuntimeError(f"the upload got {answer!r}")


async def _disturbed(rounds: int, port: int, scratch: Path) -> list[Result]:
    caller, neighbour, ids = await connect(port), await connect(port), itertools.count()
    flooder = json.loads(NOTES)
    for file in flooder["plugins"][0]["files"]:
        if file["path"] == "server.py":
            file["content"] = Path(__file__).with_name("load_server.py").read_text()
    await neighbour.ask("PUT", f"{SESSIONS}/flood", json.dumps(flooder).encode(), expect=b'"state":"ready"')
    (scratch / "large").write_bytes(_package({f"data/{n}": os.urandom(10_000_000) for n in range(10)}))
    (scratch / "many").write_bytes(_package({f"data/{n // 100}/{n}": os.urandom(2000) for n in range(10_000)}))

    async def flood(tool: str) -> None:
        call = tool_call(tool, seconds=TRIAL_SECONDS)
        await neighbour.ask("POST", f"{SESSIONS}/flood/mcp/notes", json.dumps(call).encode(), expect=b'"content"')

    async def p99(disturb: Callable[[], Awaitable[object]]) -> float:
        disturbing, times = asyncio.ensure_future(disturb()), []
        while not disturbing.done():
            began = perf_counter()
            await caller.ask("POST", f"{SESSIONS}/0/mcp/notes", CALL % (next(ids), b""), expect=ANSWER)
            took = perf_counter() - began
            times += [took - missed * PACE_SECONDS for missed in range(max(1, int(took / PACE_SECONDS)))]
            await asyncio.sleep(PACE_SECONDS - took)
        disturbing.result()
        return quantiles(times, n=100)[98] * 1000

    cases = {
        "quiet": partial(asyncio.sleep, TRIAL_SECONDS),
        "only keeps a core busy": partial(flood, "spin"),
        "floods messages": partial(flood, "messages"),
        "floods stdout with text": partial(flood, "text"),
        "floods stderr": partial(flood, "stderr"),
        "uploads 100 MB": partial(asyncio.to_thread, _upload, port, scratch / "large"),
        "uploads 10,000 files": partial(asyncio.to_thread, _upload, port, scratch / "many"),
    }
    ms = await interleaved(rounds, {name: partial(p99, disturb) for name, disturb in cases.items()})
    quiet = ms.pop("quiet")
    return [
        Result(f"p99 of a call while another session {name}", "ms", figure, "quiet", quiet, target)
        for name, figure in ms.items()
        for target in [None if "busy" in name else 1 / 3]
    ]
