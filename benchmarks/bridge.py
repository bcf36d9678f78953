"""`plugbox-bridge` beside the best of mcp-proxy, supergateway and mcp-remote on each figure."""

import os
import sys
from collections import deque
from pathlib import Path
from statistics import median
from subprocess import PIPE, Popen
from tempfile import TemporaryDirectory

from benchmarks.bridge_trial import trial
from benchmarks.harness import BIN, ROOT, Result, tool

OURS = "plugbox-bridge"
#: Each figure's unit and target.
FIGURES = {
    "start-up": ("ms", 4),
    "calls": ("per s", 4),
    "p50": ("ms", 2),
    "p99": ("ms", 2),
    "5 MB result": ("ms", 2),
    "idle memory": ("MB", 2),
}
TRANSPORTS = {"Streamable HTTP": ("http", "/mcp"), "SSE": ("sse", "/sse")}


def commands(transport: str, url: str) -> dict[str, list[str]]:
    sse = transport == "sse"
    node, scripts = tool("node/bin/node"), tool("peers/node_modules/.bin")
    proxy = tool("peers/python/bin/mcp-proxy")
    words = {
        OURS: [BIN / OURS, "--transport", transport, url],
        "mcp-proxy": [proxy, "--log-level", "ERROR", "--transport", "sse" if sse else "streamablehttp", url],
        "supergateway": [
            node,
            scripts / "supergateway",
            "--sse" if sse else "--streamableHttp",
            url,
            "--logLevel",
            "none",
        ],
        "mcp-remote": [
            node,
            scripts / "mcp-remote",
            url,
            "--allow-http",
            "--transport",
            f"{transport}-only",
            "--silent",
        ],
    }
    return {name: list(map(str, command)) for name, command in words.items()}


def compare(
    case: str, contenders: dict[str, list[str]], env: dict[str, str], rounds: int, targets: bool
) -> list[Result]:
    rows: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
    order = deque(contenders)
    for _ in range(rounds):
        for name in order:
            rows[name].append(trial(contenders[name], env))
        order.rotate()
    results = []
    for figure, (unit, target) in FIGURES.items():
        medians = {name: median(row[figure] for row in rows[name]) for name in rows}
        ours, higher = medians.pop(OURS), figure == "calls"
        peer = (max if higher else min)(medians, key=medians.__getitem__)
        name = f"Bridge, {case}: {figure}"
        results.append(Result(name, unit, ours, peer, medians[peer], target if targets else None, higher))
    return results


def certify(folder: Path) -> tuple[Path, dict[str, str]]:
    """A server's PEM file, and the variables that make each bridge trust it besides the public authorities."""
    import certifi
    import trustme

    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    (folder / "bundle.pem").write_bytes(Path(certifi.where()).read_bytes() + authority.cert_pem.bytes())
    trust = {"SSL_CERT_FILE": str(folder / "bundle.pem"), "NODE_EXTRA_CA_CERTS": str(folder / "ca.pem")}
    return folder / "server.pem", trust


def measure_over(scheme: str, rounds: int) -> list[Result]:
    results = []
    with TemporaryDirectory() as folder:
        server = [sys.executable, "-m", "benchmarks.bridge_server"]
        env = {**os.environ, "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1", "MCP_REMOTE_CONFIG_DIR": folder}
        if tls := scheme == "https":
            pem, trust = certify(Path(folder))
            server.append(str(pem))
            env |= trust
        with Popen(server, stdin=PIPE, stdout=PIPE, cwd=ROOT) as mock:
            port = int(mock.stdout.readline())
            for case, (transport, path) in TRANSPORTS.items():
                contenders = commands(transport, f"{scheme}://127.0.0.1:{port}{path}")
                results += compare(f"{case} over TLS" if tls else case, contenders, env, rounds, targets=not tls)
    return results


def measure(rounds: int) -> list[Result]:
    return measure_over("http", rounds)
