"""Each feature at ten times its usual size over HTTP and by the command, beside the library, which the others time
beside its peers. The command's figures include its own start and its sandbox's."""

import asyncio
import itertools
import json
import subprocess
from collections.abc import Awaitable, Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest.mock import patch

import msgspec

from benchmarks import large, packages, start
from benchmarks.checkpoints import pieces
from benchmarks.harness import BIN, Result, interleaved, put_clients_on_path
from plugbox import Configuration, Model, Network, Runner, Settings, load
from plugbox.agents.events import Text
from tests.support.messages import tool_call
from tests.support.model import MockModel
from tests.support.worker import SESSIONS, RunningWorker, inline, ok

PLUGINS, FILES, CHECKPOINT_MIB = 50, 19_000, 2048
FILL = f"head -c {CHECKPOINT_MIB // 2}M /dev/urandom > noise; yes 'Some text.' | head -c {CHECKPOINT_MIB // 2}M > text"


def measure(rounds: int) -> list[Result]:
    put_clients_on_path()
    with TemporaryDirectory() as folder, MockModel() as model:
        # Under this policy, the agent reaches nothing but the mock model.
        settings = Settings(home=Path(folder, "home"), network=Network(policy="allowlist"))
        worker = RunningWorker(settings, {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": model.key})
        try:
            return asyncio.run(_measure(min(rounds, 3), Path(folder), worker, model))
        finally:
            worker.stop()


async def _measure(rounds: int, scratch: Path, worker: RunningWorker, model: MockModel) -> list[Result]:
    async with Runner(worker.settings) as runner:
        ways = Ways(runner, worker, scratch)
        return [
            *await ways.opening(f"{PLUGINS} plugins", rounds, start.many_plugins(scratch, PLUGINS)),
            *await ways.opening(f"{FILES:,} files", rounds, [packages.build(scratch / "many", FILES, 2000)]),
            *await ways.opening(f"{large.TOOLS:,} tools", rounds, [tools := large.many_tools(scratch / "text")]),
            *await ways.result(rounds, tools),
            *await ways.events(model),
            *await ways.checkpoint(),
        ]


async def _compare(case: str, rounds: int, expected: object, **ways: Callable[[], Awaitable[object]]) -> list[Result]:
    def timed(way: Callable[[], Awaitable[object]]) -> Callable[[], Awaitable[float]]:
        async def trial() -> float:
            began = perf_counter()
            if (outcome := await way()) != expected:
                raise RuntimeError(f"{case}: {outcome} is not {expected}")
            return (perf_counter() - began) * 1000

        return trial

    ms = await interleaved(rounds, {name: timed(way) for name, way in ways.items()})
    library = ms.pop("library")
    return [Result(f"{case}, {name}", "ms", figure, "library", library) for name, figure in ms.items()]


class Ways:
    """Each way has sessions of its own in the one state folder."""

    def __init__(self, runner: Runner, worker: RunningWorker, scratch: Path) -> None:
        self._runner, self._worker, self._http, self._scratch = runner, worker, worker.http, scratch
        self._names = map(str, itertools.count())

    def _command(self, *words: object) -> bytes:
        command = [BIN / "plugbox", *map(str, words), "--json", "--session", next(self._names)]
        return subprocess.check_output(command, env=self._worker.env)

    async def opening(self, case: str, rounds: int, folders: list[Path]) -> list[Result]:
        """A new session, to its report. Over HTTP the worker has the packages from the first round."""
        body = json.dumps({"plugins": [inline(folder) for folder in folders]}).encode()

        def tools_in(report: dict) -> int:
            return sum(len(server["tools"]) for server in report["servers"])

        async def library() -> int:
            plugins = [load(folder, settings=self._runner.settings) for folder in folders]
            session = await self._runner.open(next(self._names), Configuration(plugins=plugins))
            return tools_in(msgspec.to_builtins(session.report()))

        async def http() -> int:
            return tools_in(ok(self._http.put(f"{SESSIONS}/{next(self._names)}", content=body)))

        async def command() -> int:
            return tools_in(json.loads(self._command("tools", *(f"--plugin={folder}" for folder in folders))))

        return await _compare(f"Open {case}", rounds, await library(), library=library, HTTP=http, command=command)

    async def result(self, rounds: int, plugin: Path) -> list[Result]:
        session = await self._runner.open("result", Configuration(plugins=[load(plugin)]))
        ok(self._http.put(url := f"{SESSIONS}/http-result", json={"plugins": [inline(plugin)]}))
        arguments = {"size": large.RESULT_BYTES}

        def size_of(result: dict) -> int:
            return len(result["content"][0]["text"])

        async def library() -> int:
            return size_of(await session.call("text", "text", arguments))

        async def http() -> int:
            call = tool_call("text", **arguments)
            return size_of(msgspec.json.decode(self._http.post(f"{url}/mcp/text", json=call).content)["result"])

        async def command() -> int:
            output = self._command("call", "-p", plugin, "text", "text", json.dumps(arguments))
            return size_of(msgspec.json.decode(output))

        async def fresh() -> int:
            """The command's whole job but Python's start and the printing."""
            new = await self._runner.open(next(self._names), Configuration(plugins=[load(plugin)]))
            size = size_of(await new.call("text", "text", arguments))
            await new.stop()
            return size

        size = large.RESULT_BYTES
        return [
            *await _compare("50 MB result", rounds, size, library=library, HTTP=http, command=command),
            *await _compare("50 MB result in a new session", rounds, size, library=fresh, command=command),
        ]

    async def events(self, model: MockModel) -> list[Result]:
        choice = {"agent": "codex", "model": Model("mock", key=model.key), "operator_base_url": model.url}

        async def library() -> int:
            async with self._runner.session(next(self._names)).turn("Hello.", **choice) as events:
                return sum([isinstance(event, Text) async for event in events])

        async def http() -> int:
            url, turn = f"{SESSIONS}/{next(self._names)}/turns", {"prompt": "Hello.", "agent": "codex", "model": "mock"}
            return self._http.post(url, json=turn, headers={"Accept": "text/event-stream"}).content.count(b"word ")

        async def command() -> int:
            return self._command("run", "--agent=codex", "--model=mock", "Hello.").count(b"word ")

        with patch("tests.support.model._pieces", lambda _: ["word "] * large.EVENTS):
            case = f"Turn of {large.EVENTS:,} events"
            return await _compare(case, 1, large.EVENTS, library=library, HTTP=http, command=command)

    async def checkpoint(self) -> list[Result]:
        """Out of a session, to a file, and back in. The command has no checkpoints."""
        session, url, path = self._runner.session("full"), f"{SESSIONS}/http-full", self._scratch / "checkpoint"
        await session.exec(["sh", "-c", FILL])
        ok(self._http.put(url, json={}))
        ok(self._http.post(f"{url}/exec", json={"command": ["sh", "-c", FILL]}))

        async def library() -> int:
            async with session.checkpoint() as archive:
                with path.open("wb") as file:
                    async for data in archive:
                        file.write(data)
            return (await session.restore(pieces(path))).files

        async def http() -> int:
            with self._http.stream("GET", f"{url}/checkpoint") as archive, path.open("wb") as file:
                file.writelines(archive.iter_raw())
            with path.open("rb") as file:
                return ok(self._http.put(f"{url}/checkpoint", content=file))["files"]

        return await _compare("Checkpoint and restore 2 GiB", 1, 2, library=library, HTTP=http)
