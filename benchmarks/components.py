"""A plugin's hook, command and agent in a turn, with one plugin that has them and with ten, on an instant model.

The mock model notes when each request arrives. So a tool call is the time from one request to the next, and a
sub-agent's start the time from the request that asks for it to its own first one. The agent is Codex, unless a row says
otherwise. The peer is Claude Code, which loads the same folders itself, in a sandbox that reaches only the mock model.
"""

import asyncio
import shlex
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.growth import kit, rows
from benchmarks.harness import Result, interleaved, put_clients_on_path
from benchmarks.turns import HOME
from plugbox import Configuration, Model, Network, Runner, Settings, load
from tests.agents.conftest import hooks, says, server
from tests.support.agents import take_turn
from tests.support.model import Call, MockModel
from tests.support.sessions import Cli
from tests.support.worker import SESSIONS, RunningWorker, inline, ok

SIZES, CALLS = (1, 10), 5
PEER, PLAIN = "Claude Code by itself", "no hook, by the library"
#: It says that it ran, since a hook that does not run costs nothing.
HOOK = "cat > /dev/null; " + says(hookSpecificOutput={"hookEventName": "PreToolUse", "additionalContext": "seen-NAME"})
PROMPT, TASK = "/p0:go on", {"subagent_type": "p0:p0-0", "description": "Look", "prompt": "Find the tide."}
Turn = Callable[[], Awaitable[object]]


def measure(rounds: int) -> list[Result]:
    put_clients_on_path()
    put_clients_on_path("more-agents")
    with TemporaryDirectory() as folder, MockModel() as model:
        network = Network(policy="allowlist", allow_hosts=(f"127.0.0.1:{model.server_port}",))
        settings = Settings(home=Path(folder, "home"), network=network, pool_size=0)
        worker = RunningWorker(settings, {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": model.key})
        try:
            return asyncio.run(_measure(min(rounds, 3), Path(folder), worker, model))
        finally:
            worker.stop()


def _plugins(root: Path, count: int) -> list[Path]:
    """The first has a server, and a command with a script. With a count of 0 it has no hook."""
    own = server("srv", "ping") | {
        "commands/go.md": "---\ndescription: Goes.\nallowed-tools: Bash\n---\n!`echo $((123*45))`"
    }
    guard = [
        hooks(PreToolUse={"matcher": "mcp__.*ping", "command": HOOK.replace("NAME", str(number))})
        for number in range(count)
    ]
    return [kit(root / f"p{n}", 3, it | ({} if n else own)) for n, it in enumerate(guard or [hooks()])]


async def _measure(rounds: int, scratch: Path, worker: RunningWorker, model: MockModel) -> list[Result]:
    async with Runner(worker.settings) as runner:
        ways, figures = Ways(runner, worker, model), defaultdict(lambda: defaultdict(list))

        async def trial(key: tuple[int, str], turn: Turn) -> float:
            delegate = Call("Agent", TASK) if key[1] == PEER else Call("task", TASK, server="plugbox")
            model.script(*[Call("ping")] * CALLS, delegate)
            began = perf_counter()
            await turn()
            *own, task = model.requests[: CALLS + 2]
            said = ["5535", "srv/ping", *(f"seen-{number}" for number in range(0 if key[1] == PLAIN else key[0]))]
            if not all(it in own[1].text for it in said) or "Find the tide." not in task.text or "5535" in task.text:
                raise RuntimeError(f"{key}: the command, a hook, the tool or the agent did not run")
            figures["call"][key].append(median(b.arrived - a.arrived for a, b in pairwise(own)))
            figures["agent"][key].append(task.arrived - own[-1].arrived)
            figures["command"][key].append(own[0].arrived - began)
            return 0

        turns = {(SIZES[0], PLAIN): await ways.library("codex", _plugins(scratch / "0", 0))}
        for size in SIZES:
            folders = _plugins(scratch / str(size), size)
            turns[size, "library"] = await ways.library("codex", folders)
            turns[size, "HTTP"], turns[size, "command"] = ways.http(folders), ways.command(folders)
            turns[size, "on Claude Code"] = await ways.library("claude", folders)
            turns[size, PEER] = await ways.claude(folders)
        await interleaved(rounds, {key: partial(trial, key, turn) for key, turn in turns.items()})

    def ms(figure: str, *chosen: str) -> dict[tuple[int, str], float]:
        return {key: median(values[1:]) * 1000 for key, values in figures[figure].items() if key[1] in chosen}

    codex, claude = ("library", "HTTP", "command"), ("on Claude Code", PEER)
    return [
        *rows("A tool call, hooks: {}", ms("call", *codex, PLAIN), PLAIN),
        *rows("A tool call, hooks: {}", ms("call", *claude), PEER, 0.8),
        *rows("A command to the first request, plugins: {}", ms("command", *codex)),
        *rows("A command to the first request, plugins: {}", ms("command", *claude), PEER, 2),
        *rows("A sub-agent's start, plugins: {}", ms("agent", *codex)),
        *rows("A sub-agent's start, plugins: {}", ms("agent", *claude), PEER, 1),
    ]


class Ways:
    """Each gives a function that takes one more turn in a session of its own."""

    def __init__(self, runner: Runner, worker: RunningWorker, model: MockModel) -> None:
        self._runner, self._worker, self._model = runner, worker, model

    async def library(self, agent: str, folders: list[Path]) -> Turn:
        session = await self._runner.open(agent + folders[0].parent.name, Configuration(plugins=[*map(load, folders)]))
        choice = {"model": Model("mock", key=self._model.key), "operator_base_url": self._model.url}
        return partial(take_turn, session, PROMPT, agent=agent, **choice)

    def http(self, folders: list[Path]) -> Turn:
        url, http = f"{SESSIONS}/http{len(folders)}", self._worker.http
        ok(http.put(url, json={"plugins": [*map(inline, folders)]}))
        turn, stream = {"prompt": PROMPT, "agent": "codex", "model": "mock"}, {"Accept": "text/event-stream"}
        return partial(asyncio.to_thread, http.post, f"{url}/turns", json=turn, headers=stream)

    def command(self, folders: list[Path]) -> Turn:
        words = ["run", "--agent=codex", "--model=mock", f"--session=command{len(folders)}", PROMPT]
        cli, plugins = Cli(self._worker.home), [f"--plugin={folder}" for folder in folders]
        return partial(asyncio.to_thread, cli, *words, *plugins, env=self._worker.env)

    async def claude(self, folders: list[Path]) -> Turn:
        session = await self._runner.open(f"bare{len(folders)}", Configuration())
        files = [path for path in folders[0].parent.rglob("*") if path.is_file()]
        await session.files.write_all({str(it.relative_to(folders[0].parent)): it.read_bytes() for it in files})
        command = ["claude", "--model=mock", "--dangerously-skip-permissions", "--continue", "--print", PROMPT]
        command += [f"--plugin-dir=/workspace/{folder.name}" for folder in folders]
        env = {"CLAUDE_CONFIG_DIR": HOME, "ANTHROPIC_BASE_URL": self._model.url.removesuffix("/v1"), "IS_SANDBOX": "1"}
        env |= {"ANTHROPIC_API_KEY": self._model.key, "ENABLE_TOOL_SEARCH": "false"}
        env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1"}

        async def turn() -> None:
            if (done := await session.exec(command, env=env)).status:
                raise RuntimeError(f"{shlex.join(command)}: {done}")

        return turn
