"""On a later turn, the time from the call to the first model request, beside the bare client's.

The bare client has server-everything configured directly, and resumes a conversation as its makers document. It runs
in a sandbox that is already up, so that it can reach nothing but the mock model.
"""

import asyncio
import json
import time
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import tomli_w

from benchmarks.harness import Result, interleaved, put_clients_on_path, tool
from plugbox import Configuration, Model, Network, Runner, Session, Settings, load_files
from plugbox.agents.events import Finished
from plugbox.plugins.formats.manifest import PLUGIN_SCHEMAS
from tests.support.model import Call, MockModel

HOME = "/plugbox/home/bare"


def measure(rounds: int) -> list[Result]:
    return compare(rounds, "agents", {"codex": bare_codex, "goose": _goose, "pi": _pi})


def compare(rounds: int, group: str, clients: dict) -> list[Result]:
    """Each of `clients` gives a first command, a later one and their files, for a server and a model's URL."""
    with TemporaryDirectory() as home, MockModel() as model:
        return asyncio.run(_measure(rounds, Path(home), model, group, clients))


async def _measure(rounds: int, home: Path, model: MockModel, group: str, clients: dict) -> list[Result]:
    modules = tool("servers/node_modules").resolve()
    server = f"{modules}/@modelcontextprotocol/server-everything/dist/index.js"
    put_clients_on_path(group)
    network = Network(policy="allowlist", allow_hosts=(f"127.0.0.1:{model.server_port}",))
    results = []
    async with Runner(Settings(home=home, network=network, toolchains=(str(modules),))) as runner:
        for agent, bare_client in clients.items():
            kept, changing = [await runner.open(f"{agent}-{n}", _configuration(server)) for n in range(2)]
            bare = await runner.open(f"{agent}-bare", Configuration())
            first, later, files = bare_client(server, model.url)
            for path, text in files.items():
                await bare.exec(["install", "-D", "/dev/stdin", f"{HOME}/{path}"], stdin=text.encode())
            await _bare(bare, model, first)
            prompts = (f"Rule {n}." for n in count())
            figures = await interleaved(
                rounds,
                {
                    "same": partial(_turn, kept, model, agent, lambda: None),
                    "changed": partial(_turn, changing, model, agent, partial(next, prompts)),
                    "bare": partial(_bare, bare, model, later),
                },
            )
            results += [
                Result(f"{agent}: later turn", "ms", figures["same"], "bare client", figures["bare"], target=2),
                Result(f"{agent}: later turn, setup changed", "ms", figures["changed"], "bare client", figures["bare"]),
            ]
            for session in kept, changing, bare:
                await runner.remove(session.id)
    return results


def _configuration(server: str) -> Configuration:
    schema = PLUGIN_SCHEMAS[-1]
    servers = {"everything": {"type": "stdio", "command": "node", "args": [server]}}
    documents = {
        "plugin.json": {"$schema": schema, "name": "everything"},
        "mcp.json": {"$schema": schema.replace("plugin.schema", "mcp.schema"), "mcpServers": servers},
    }
    return Configuration(plugins=[load_files([{"path": p, "content": json.dumps(d)} for p, d in documents.items()])])


def _elapsed(model: MockModel, started: float) -> float:
    return (model.requests[0].arrived - started) * 1000


async def _turn(session: Session, model: MockModel, agent: str, system_prompt) -> float:
    model.script()
    choice = Model("mock", key=model.key)
    started = time.perf_counter()
    async with session.turn(
        "Hello.", agent=agent, model=choice, operator_base_url=model.url, system_prompt=system_prompt()
    ) as turn:
        events = [event async for event in turn]
    assert events[-1] == Finished("completed"), events
    model.requests[0].find(Call("echo", server="everything"))  # Without the server's tools, the time means nothing.
    return _elapsed(model, started)


async def _bare(session: Session, model: MockModel, command: str) -> float:
    model.script()
    started = time.perf_counter()
    done = await session.exec(["sh", "-c", command], env={"OPENAI_API_KEY": model.key})
    assert done.status == 0, done
    if " omp " not in command:  # It waits only 250 ms for its servers, and so has a head start.
        model.requests[0].find(Call("echo", server="everything"))
    return _elapsed(model, started)


def bare_codex(server: str, url: str) -> tuple[str, str, dict[str, str]]:
    config = {
        "model": "mock",
        "model_provider": "mock",
        "model_providers": {"mock": {"name": "mock", "base_url": url, "env_key": "OPENAI_API_KEY"}},
        "features": {"plugins": False, "apps": False},
        "analytics": {"enabled": False},
        "mcp_optional_startup_grace_ms": 0,
        "mcp_servers": {"everything": {"command": "node", "args": [server]}},
    }
    command = f"CODEX_HOME={HOME} codex exec --json --skip-git-repo-check"
    return f"{command} Hello.", f"{command} resume --last Hello.", {"config.toml": tomli_w.dumps(config)}


def _goose(server: str, url: str) -> tuple[str, str, dict[str, str]]:
    extension = {"name": "everything", "type": "stdio", "enabled": True, "cmd": "node", "args": [server]}
    program = next(tool("agents/node_modules/.bin").glob("goose*")).name
    command = (
        f"GOOSE_PATH_ROOT={HOME} GOOSE_DISABLE_KEYRING=1 OPENAI_BASE_URL={url} {program} run --quiet "
        "--output-format stream-json --provider openai --model mock --name bare --text Hello."
    )
    return command, f"{command} --resume", {"config/config.yaml": json.dumps({"extensions": {"everything": extension}})}


def _pi(server: str, url: str) -> tuple[str, str, dict[str, str]]:
    provider = {"baseUrl": url, "api": "openai-completions", "apiKey": "key", "models": [{"id": "mock"}]}
    servers = {"everything": {"command": "node", "args": [server], "exposure": "direct"}}
    command = f"pi --agent-dir {HOME} --offline --mode json --provider mock --model mock --session-id bare Hello."
    files = {"models.json": {"providers": {"mock": provider}}, "mcp.json": {"mcpServers": servers}}
    return command, command, {path: json.dumps(value) for path, value in files.items()}
