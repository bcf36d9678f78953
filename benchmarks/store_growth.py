"""Requests to a worker whose store holds 1,000,000 turns, beside one that holds 1,000, on SQLite and on PostgreSQL."""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import httpx
import psycopg

from benchmarks.harness import BIN, Result, interleaved, put_clients_on_path, tool
from benchmarks.worker import QUIET_SECONDS, TOKEN, connect, serving
from tests.support.model import MockModel
from tests.support.postgres import Postgres, environment_for

FEW, MANY = 1000, 1_000_000
#: Each makes rows like those of the one real task, which are then in sessions of ten turns, of another harness.
_COPIES = {
    "sessions (id, principal, lost)": "'s' || i, '', false FROM n WHERE i % 10 = 0",
    "task_sessions (id, principal, harness, title, created, turn)": (
        "'s' || i, '', 'other', '', i, 't' || i FROM n WHERE i % 10 = 0"
    ),
    "turns (session, id, created, document)": "'s' || (i - i % 10), 't' || i, i, document FROM n, turns",
    "events (session, turn, until, lines)": (
        "'s' || (i - i % 10), 't' || i, 1, lines FROM n, (SELECT lines FROM events ORDER BY until LIMIT 1) AS first"
    ),
    "responses (id, principal, session, created, request_digest, document)": (
        "'r' || i, '', 's' || (i - i % 10), i, '', document FROM n, responses"
    ),
}


def measure(rounds: int) -> list[Result]:
    put_clients_on_path()
    tool("postgres")
    with TemporaryDirectory() as data, MockModel() as model, ExitStack() as stack:
        env = os.environ | {"PLUGBOX_TOKEN": TOKEN, "PLUGBOX_NETWORK__POLICY": "none"}
        env |= {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": model.key}
        (postgres := Postgres(Path(data))).start()
        stack.callback(postgres.stop)
        stores = {"SQLite": str, "PostgreSQL": postgres.new_database}
        return [it for name, new_url in stores.items() for it in asyncio.run(_compare(3 * rounds, name, new_url, env))]


def _fill(url: str, home: Path, turns: int) -> None:
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i + 1 < {turns})"
    with closing(psycopg.connect(url) if url else sqlite3.connect(home / "worker.sqlite")) as database:
        for table, rows in _COPIES.items():
            database.execute(f"{numbers} INSERT INTO {table} SELECT {rows}")
        database.commit()
        if url:  # As autovacuum would have, while the tables grew.
            database.autocommit = True
            database.execute("VACUUM ANALYZE")
            database.execute("CHECKPOINT")


async def _compare(rounds: int, store: str, new_url: Callable[[], str], env: dict[str, str]) -> list[Result]:
    origins, latest, results = {}, {}, []

    async def ask(turns: int, path: str) -> float:
        await asyncio.sleep(QUIET_SECONDS)
        began = perf_counter()
        if path:
            (await http.get(origins[turns] + path.format(latest[turns]))).raise_for_status()
        else:
            body = {"input": "Hello.", "model": "mock", "previous_response_id": latest.get(turns)}
            response = (await http.post(f"{origins[turns]}/v1/responses", json=body)).raise_for_status().json()
            if response["status"] != "completed":
                raise RuntimeError(f"the task failed: {response}")
            latest[turns] = response["id"]
        return (perf_counter() - began) * 1000

    async with httpx.AsyncClient(headers={"Authorization": f"Bearer {TOKEN}"}, timeout=120, trust_env=False) as http:
        with TemporaryDirectory() as folder, ExitStack() as stack:
            for turns in MANY, FEW:
                command = [BIN / "plugbox", "serve", "--sandbox", "bubblewrap", "--port", "PORT"]
                url, home = new_url(), Path(folder, str(turns))
                port = stack.enter_context(serving(command, env | {"PLUGBOX_HOME": str(home)} | environment_for(url)))
                (await connect(port)).transport.close()
                origins[turns] = f"http://127.0.0.1:{port}"
                await ask(turns, "")
                await asyncio.to_thread(_fill, url, home, turns)
            for name, path in {
                "Later task": "",
                "Read a response": "/v1/responses/{}",
                "List sessions": "/v1/sessions",
                "List a harness's sessions": "/v1/sessions?harness=chrn_default",
            }.items():
                ms = await interleaved(rounds, {str(turns): partial(ask, turns, path) for turns in (FEW, MANY)})
                case = f"{name}, among {MANY:,} turns in {store}"
                results.append(Result(case, "ms", ms[str(MANY)], f"{FEW:,} turns", ms[str(FEW)], target=0.8))
    return results
