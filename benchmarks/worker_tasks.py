"""UHP's tasks with Codex and an instant model: the time to the first text, beside the worker's own turns route,
and on PostgreSQL beside SQLite."""

import asyncio
import json
import os
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import httpx

from benchmarks.harness import BIN, Result, interleaved, put_clients_on_path, tool
from benchmarks.worker import QUIET_SECONDS, SESSIONS, TOKEN, connect, serving
from tests.support.model import MockModel
from tests.support.postgres import Postgres, environment_for


def measure(rounds: int) -> list[Result]:
    put_clients_on_path()
    tool("postgres")
    with TemporaryDirectory() as folder, TemporaryDirectory() as data, MockModel() as model, ExitStack() as stack:
        env = os.environ | {"PLUGBOX_TOKEN": TOKEN, "PLUGBOX_NETWORK__POLICY": "none"}
        env |= {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": model.key}
        (postgres := Postgres(Path(data))).start()
        stack.callback(postgres.stop)
        command = [BIN / "plugbox", "serve", "--sandbox", "bubblewrap", "--port", "PORT"]
        ports = [
            stack.enter_context(serving(command, env | {"PLUGBOX_HOME": f"{folder}/{name}"} | environment_for(url)))
            for name, url in (("sqlite", ""), ("postgres", postgres.new_database()))
        ]
        return asyncio.run(_compare(3 * rounds, *ports))


async def _compare(rounds: int, port: int, postgres_port: int) -> list[Result]:
    for each in port, postgres_port:
        (await connect(each)).transport.close()
    headers = {"Authorization": f"Bearer {TOKEN}", "Accept": "text/event-stream"}
    http = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60, trust_env=False)
    names, latest = count(), {}

    async def first_text(path: str, body: dict, kind: str) -> tuple[float, dict]:
        """The milliseconds to the first event of that kind, and the last event."""
        await asyncio.sleep(QUIET_SECONDS)
        began, times = perf_counter(), {}
        async with http.stream("POST", path, json=body | {"model": "mock"}) as answer:
            async for line in answer.raise_for_status().aiter_lines():
                if line.startswith("data:"):
                    times.setdefault((event := json.loads(line[5:]))["type"], perf_counter())
        return (times[kind] - began) * 1000, event

    async def task(later: bool, at: int = port) -> float:
        body = {"input": "Hello.", "stream": True, "previous_response_id": latest.get(at) if later else None}
        elapsed, end = await first_text(f"http://127.0.0.1:{at}/v1/responses", body, "response.output_text.delta")
        if later:
            latest[at] = end["response"]["id"]
        else:
            await http.delete(f"/v1/sessions/{end['response']['metadata']['session_id']}")
        return elapsed

    async def turn(later: bool) -> float:
        session = f"{SESSIONS}/{'kept' if later else next(names)}"
        elapsed, _ = await first_text(f"{session}/turns", {"prompt": "Hello.", "agent": "codex"}, "text")
        if not later:
            await http.delete(session)
        return elapsed

    results = []
    async with http:
        for name, later in ("First task, to its first text", False), ("Later task, to its first text", True):
            ms = await interleaved(rounds, {"task": partial(task, later), "turn": partial(turn, later)})
            results.append(Result(name, "ms", ms["task"], "the turns route", ms["turn"], target=0.8))
        ms = await interleaved(rounds, {"sqlite": partial(task, True), "postgres": partial(task, True, postgres_port)})
    return [*results, Result("Later task on PostgreSQL", "ms", ms["postgres"], "SQLite", ms["sqlite"], target=1 / 1.3)]
