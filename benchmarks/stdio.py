"""Drives an MCP server over stdio, by itself or inside a peer's sandbox."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import perf_counter

from benchmarks.harness import ROOT, tool

NOTES = ROOT / "examples" / "notes"
#: The interpreter that a sandbox's `python3` is, without a virtual environment or a shim in front.
PYTHON = os.path.realpath(sys.executable)
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "benchmark", "version": "1"}}


def notes_server(scratch: Path, python: str = PYTHON) -> list[str]:
    return [python, str(NOTES / "server.py"), str(scratch / "notes.jsonl")]


def srt(scratch: Path, allowed_hosts: Sequence[str] = ()) -> list[str]:
    """The words that put a command in `srt`'s sandbox, where it may write to `scratch`."""
    network = {"allowedDomains": list(allowed_hosts), "deniedDomains": []}
    files = {"denyRead": [], "allowWrite": [str(scratch)], "denyWrite": []}
    (scratch / "srt.json").write_text(json.dumps({"network": network, "filesystem": files}))
    program = tool("peers/node_modules/.bin/srt")
    return [str(tool("node/bin/node")), str(program), "--settings", str(scratch / "srt.json")]


def time_to_tools(command: Sequence[str], cwd: Path, env: Mapping[str, str] | None = None) -> float:
    """Milliseconds from spawn to a `tools/list` answer that lists a tool."""
    began = perf_counter()
    with subprocess.Popen(command, cwd=cwd, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def send(**message: object) -> None:
            process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
            process.stdin.flush()

        send(id=1, method="initialize", params=HELLO)
        process.stdout.readline()
        send(method="notifications/initialized")
        send(id=2, method="tools/list")
        answer = json.loads(process.stdout.readline())
        elapsed = perf_counter() - began
    if not answer["result"]["tools"]:
        raise RuntimeError(f"{command} listed no tools")
    return elapsed * 1000
