"""One run of one stdio bridge against `benchmarks.bridge_server`. Every answer is checked. Linux only."""

import itertools
import json
import os
import re
import signal
from contextlib import ExitStack, suppress
from io import BufferedReader
from pathlib import Path
from statistics import median
from subprocess import PIPE, Popen
from time import perf_counter as now

from benchmarks.bridge_server import BLOB, INFO, REVISION

IN_FLIGHT, PHASE_LIMIT_S, TRIAL_LIMIT_S = 32, 0.6, 60
IDS = itertools.count(1)


def read_line(stream: BufferedReader) -> bytes:
    """Like readline, which scans a very long line byte by byte and would inflate blob_ms."""
    parts = []
    while (ahead := stream.peek()) and b"\n" not in ahead:
        parts.append(stream.read(len(ahead)))
    return b"".join([*parts, stream.readline()])


class Contender:
    """A bridge, spawned in a process session of its own and spoken to over stdio."""

    def __init__(self, command: list[str], env: dict[str, str], stack: ExitStack) -> None:
        child = stack.enter_context(Popen(command, 1 << 16, stdin=PIPE, stdout=PIPE, env=env, start_new_session=True))
        stack.callback(os.killpg, child.pid, signal.SIGKILL)
        self.pid, self.stdin, self.stdout = child.pid, child.stdin.fileno(), child.stdout

    def send(self, line: bytes) -> None:
        os.write(self.stdin, line + b"\n")

    def receive(self) -> bytes:
        return read_line(self.stdout)

    def peak_rss_mb(self) -> float:
        """Sum the high-water marks of the contender's live processes."""
        kib = 0
        for status in Path("/proc").glob("[0-9]*/status"):
            with suppress(OSError):
                if os.getsid(int(status.parent.name)) == self.pid:
                    kib += sum(map(int, re.findall(r"VmHWM:\s*(\d+)", status.read_text())))
        return kib * 1024 / 1e6


def correct(asked: str, key: int, result: dict) -> bool:
    if asked == "initialize":
        return "protocolVersion" in result and "tools" in result["capabilities"]
    if asked == "tools/list":
        return sorted(tool["name"] for tool in result.get("tools", [])) == ["blob", "echo"]
    texts = [part["text"] for part in result.get("content", [])]
    return texts == [BLOB if asked == "blob" else f"héllo {key}"] and not result.get("isError")


def exchange(link: Contender, method: str, params: dict, count: int = 1, width: int = 1) -> list[float]:
    """Make up to `count` requests, `width` at a time; check each answer; return each latency in ms."""
    pending: dict[int, float] = {}
    latencies: list[float] = []
    tool, deadline = params.get("name"), now() + PHASE_LIMIT_S
    while pending or (len(latencies) < count and now() < deadline):  # the trial's alarm bounds waiting
        if len(pending) < min(width, count - len(latencies)) and now() < deadline:
            key = next(IDS)
            sent = {**params, "arguments": {"text": f"héllo {key}"}} if tool else params
            line = json.dumps({"jsonrpc": "2.0", "id": key, "method": method, "params": sent}).encode()
            pending[key] = now()
            link.send(line)
        elif pending:
            line, arrived = link.receive(), now()
            if not line:
                raise EOFError("the bridge closed its output")
            if "method" not in (reply := json.loads(line)):
                latencies.append((arrived - pending.pop(reply["id"])) * 1000)
                if not correct(tool or method, reply["id"], reply.get("result") or {}):
                    raise ValueError(f"wrong answer to {tool or method}: {line[:200]!r}")
    return latencies


def on_alarm(*_: object) -> None:
    raise TimeoutError(f"not finished after {TRIAL_LIMIT_S} s")


def trial(command: list[str], env: dict[str, str]) -> dict[str, float]:
    """The figures of one fresh process."""
    echo = {"name": "echo"}
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, on_alarm))
        signal.alarm(TRIAL_LIMIT_S)
        stack.callback(signal.alarm, 0)
        began = now()
        link = Contender(command, env, stack)
        exchange(link, "initialize", {"protocolVersion": REVISION, "capabilities": {}, "clientInfo": INFO})
        link.send(b'{"jsonrpc":"2.0","method":"notifications/initialized"}')
        exchange(link, "tools/list", {})
        row = {"start-up": (now() - began) * 1000, "idle memory": link.peak_rss_mb()}
        exchange(link, "tools/call", echo, 3000, IN_FLIGHT)  # warm up connection pools and JIT compilers
        calls = sorted(exchange(link, "tools/call", echo, 1000))
        row["p50"], row["p99"] = median(calls), calls[int(len(calls) * 0.99)]
        began = now()
        row["calls"] = len(exchange(link, "tools/call", echo, 8000, IN_FLIGHT)) / (now() - began)
        row["5 MB result"] = median(exchange(link, "tools/call", {"name": "blob"}, 5))
    return row
