"""What only PostgreSQL brings: secrets that are encrypted, outages, and the move from SQLite."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import threading

import psycopg
import pytest
from msgspec.structs import replace

from plugbox.errors import PlugboxError
from plugbox.settings import Worker
from plugbox.worker.store.opening import open_database
from tests.api.conftest import WITH_NOTES, S, call, data_of
from tests.support.agents import client_path
from tests.support.model import Say
from tests.support.postgres import KEY, environment_for
from tests.support.sandboxes import eventually
from tests.support.sessions import PLUGBOX
from tests.support.worker import SESSIONS, ok, refusal
from tests.worker.conftest import KEPT

VAULT = {"name": "vault", "url": "https://a.example/mcp", "auth": "secret-a", "enabled": False}


async def opens(settings, url, key=KEY):
    async with open_database(replace(settings, worker=Worker(database_url=url, database_key=key))):
        return True


async def test_a_wrong_url_or_key_is_named(settings, database_url):
    assert await opens(settings, database_url)
    for url, key, cause in (
        (database_url, "", "DATABASE_KEY"),
        (database_url, KEY[::-1], "not the key"),
        ("mysql://a", KEY, "postgresql://"),
        (database_url.replace("@/", ":secret@/no"), KEY, "does not exist"),
    ):
        with pytest.raises(PlugboxError, match=cause) as refused:
            await opens(settings, url, key)
        assert "secret@" not in refused.value.message


def test_processes_that_start_together_migrate_once(settings, database_url):
    env = environment_for(database_url) | {"PLUGBOX_HOME": str(settings.home)}
    commands = [subprocess.Popen([PLUGBOX, "tokens", "create", "acme"], env=env) for _ in range(3)]
    assert [it.wait() for it in commands] == [0] * 3
    [principal] = json.loads(subprocess.check_output([PLUGBOX, "tokens", "list", "--json"], env=env))["principals"]
    assert len(principal["tokens"]) == 3


def test_a_worker_that_is_still_starting_handles_sigterm(settings):
    """As process 1 of a container it would otherwise ignore the signal, and stay for its whole grace period."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(120)
        env = environment_for(f"postgresql://127.0.0.1:{silent.getsockname()[1]}/a")
        command = [PLUGBOX, "serve", "--port", "0"]
        env |= {"PLUGBOX_HOME": str(settings.home), "PLUGBOX_POOL_SIZE": "0", "PATH": os.environ["PATH"]}
        with subprocess.Popen(command, env=env) as worker, silent.accept()[0]:
            worker.terminate()
            assert worker.wait(60) == 143


def test_what_sqlite_holds_moves_over_with_its_packages_and_its_secrets_encrypted(
    format_1, start_worker, postgres, database_url
):
    worker = start_worker()
    ok(worker.http.post("/v1/harnesses", json={"base": "pi", "mcpServers": [VAULT]}))
    upload = ok(worker.http.post("/v1/files", files={"file": b"uploaded"}))["id"]
    token = worker.tenant("acme").headers["authorization"].split()[1]
    reads = "/v1/harnesses", S, f"{S}/turns", f"{S}/turns/{KEPT}/events", f"/v1/files/{upload}/content"
    before = [worker.http.get(it).raise_for_status().content for it in reads]
    worker.env |= environment_for(database_url)
    for _ in range(2):
        worker.stop()
        worker.start()
        assert [worker.http.get(it).content for it in reads] == before
        shutil.rmtree(worker.home / "packages-v1")
    worker.stop()
    worker.start()
    assert call(worker, "notes", "list") == "Grüße"
    ok(worker.client(token).put(S, json={"mcpServers": [VAULT]}))
    dump = postgres.run("pg_dump", database_url)
    assert b"uploaded".hex().encode() in dump and b"secret-a".hex().encode() not in dump

    (worker.home / "worker.sqlite.moved").rename(worker.home / "worker.sqlite")
    refused = subprocess.run([PLUGBOX, "tokens", "list"], env=worker.env, capture_output=True, text=True)
    assert "Both PostgreSQL and" in refused.stderr


async def test_while_the_database_is_away_requests_get_503_and_a_turn_goes_on(
    start_worker, postgres, database_url, model
):
    env = {"PATH": client_path(), "OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": model.key}
    worker = start_worker(env | environment_for(database_url) | {"PLUGBOX_NETWORK__POLICY": "none"})
    model.script(Say("Half done.", pause=(pause := threading.Event())))
    url = worker.http.post(f"{S}/turns", json={"prompt": "Go.", "agent": "codex", "model": "mock"}).headers["location"]
    await eventually(lambda: model.requests)
    postgres.stop()
    try:
        pause.set()
        for answer in worker.http.get("/v1/harnesses"), worker.http.put(f"{SESSIONS}/t", json={}):
            assert refusal(answer, 503, "harness_unavailable") and answer.headers["retry-after"]
        await asyncio.sleep(1.5)
        assert ok(worker.http.get("/healthz")) and ok(worker.http.get(url))["status"] == "in_progress"
    finally:
        postgres.start()
    events = list(data_of(worker.http.get(f"{url}/events")))
    assert "".join(it.get("text", "") for it in events) == "Half done." and events[-1]["status"] == "completed"
    refusal(worker.http.get("/v1/harnesses/a%00b"), 404, "harness_not_found")


async def test_an_agent_does_nothing_until_its_turn_is_stored(start_agent_worker, database_url, model):
    worker, turn = start_agent_worker(database_url=database_url), {"prompt": "Go.", "agent": "codex", "model": "mock"}
    list(data_of(worker.http.post(f"{S}/turns", json=turn, headers={"Accept": "text/event-stream"})))
    with psycopg.connect(database_url) as blocker:
        blocker.execute("LOCK TABLE turns")
        starting = asyncio.create_task(asyncio.to_thread(worker.http.post, f"{S}/turns", json=turn))
        await asyncio.sleep(1.5)
        asked = len(model.requests)
    ok(await starting, 202)
    assert asked == 1
    await eventually(lambda: len(model.requests) == 2)


async def test_of_two_configurations_that_overlap_the_one_that_runs_is_the_one_stored(start_worker, database_url):
    worker = start_worker(environment_for(database_url))
    ok(worker.http.put(S, json={}))

    def put(configuration):
        return asyncio.create_task(asyncio.to_thread(worker.http.put, S, json=configuration))

    with psycopg.connect(database_url) as blocker:
        blocker.execute("LOCK TABLE sessions")
        first = put(WITH_NOTES)
        await eventually(lambda: ok(worker.http.get(S))["skills"])
        second = put({})
        await eventually(lambda: not ok(worker.http.get(S))["skills"])
    assert ok(await first) and ok(await second)
    worker.stop()
    worker.start()
    assert ok(worker.http.get(S))["skills"] == []
