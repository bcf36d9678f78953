"""Principals: their tokens, their limits, and that nothing of one exists for another."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.api.conftest import WITH_NOTES, S, data_of
from tests.api.test_mcp import URL, connect
from tests.support.model import Say
from tests.support.sessions import PLUGBOX
from tests.support.worker import SESSIONS, ok, refusal

TURN = {"prompt": "Go.", "agent": "codex", "model": "mock"}
STREAM = {"Accept": "text/event-stream"}


def tokens(worker, *words, env=None):
    command = [PLUGBOX, "tokens", *words, "--json"]
    return json.loads(subprocess.run(command, env=worker.env | (env or {}), capture_output=True).stdout)


def test_a_token_is_stored_hashed_and_stops_working_at_once_when_rotated_or_revoked(worker, talkative):
    first = tokens(worker, "create", "acme")
    http = worker.client(first["token"])
    ok(http.put(S, json=talkative))
    second = tokens(worker, "create", "acme", "--rotate")
    refusal(http.get(S), 401, "invalid_credential")
    worker.http = worker.client(second["token"])
    [listed] = tokens(worker, "list")["principals"]
    assert [it["id"] for it in listed["tokens"]] == [second["id"]]
    stored = b"".join(path.read_bytes() for path in worker.home.glob("worker.sqlite*"))
    assert second["token"].encode() not in stored + json.dumps(listed).encode() + worker.log.encode()

    headers = connect(worker)
    with worker.http.stream("GET", URL, headers=headers) as listening:
        other = worker.client(tokens(worker, "create", "acme")["token"])
        assert tokens(worker, "revoke", second["id"]) == {"revoked": 1}
        time.sleep(1)
        ok(other.post(URL, json={"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "grow"}}))
        with pytest.raises(httpx.RemoteProtocolError):
            next(data_of(listening))
    assert '"access_refused"' in worker.log
    for words in ("revoke", "nobody"), ("create", "Not@AName"), ("set", "nobody", "--max-sessions", "1"):
        assert tokens(worker, *words)["error"]["code"] == "invalid_input"


def test_two_principals_can_use_one_id_and_neither_gets_the_others_packages(worker):
    acme, zeta = worker.tenant("acme"), worker.tenant("zeta")
    blobs = ok(acme.put(S, json=WITH_NOTES))["blobs"]
    ok(acme.put(f"{S}/files/plan", content=b"acme's"))
    for other in zeta, worker.http:
        assert ok(other.get(SESSIONS))["sessions"] == []
        refusal(other.put(S, json=blobs), 422, "plugin_invalid")
        refusal(other.get(f"{S}@acme/files/plan"), 400, "invalid_input")
        assert ok(other.put(S, json={}))["id"] == "s"
        assert ok(other.get(f"{S}/files"))["files"] == []
        ok(other.delete(S))
    assert acme.get(f"{S}/files/plan").content == b"acme's"
    assert [it["id"] for it in ok(acme.get(SESSIONS))["sessions"]] == ["s"]
    refusal(acme.get("/metrics"), 404, "plugbox_route_not_found")


def test_limits_on_sessions_and_requests_hold_for_that_principal_alone(worker):
    acme = worker.client(tokens(worker, "create", "acme", "--max-sessions", "2")["token"])
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda name: acme.put(f"{SESSIONS}/{name}/files/a"), "abcdef"))
    assert sorted(it.status_code for it in answers) == [200] * 2 + [429] * 4
    refusal(acme.post("/hydrate?identifier=g"), 429, "quota_exhausted")
    kept = [it["id"] for it in ok(acme.get(SESSIONS))["sessions"]]
    ok(acme.delete(f"{SESSIONS}/{kept[0]}"))
    ok(acme.put(S, json={}))

    tokens(worker, "set", "acme", "--requests-per-minute", "2")
    assert ok(acme.get("/runner/v1/usage"))["limits"]["max_sessions"] == 2 and ok(acme.get(S))
    refusal(limited := acme.get(S), 429, "rate_limited")
    assert 0 < int(limited.headers["retry-after"]) <= 30 and ok(worker.http.get(SESSIONS))
    tokens(worker, "set", "acme", "--requests-per-minute", "none")
    ok(acme.get(S))


def test_a_principals_turns_use_its_own_key_within_its_limits_and_are_counted(start_agent_worker, model, pause):
    worker = start_agent_worker()
    limits = "--max-running-turns", "1", "--tokens-per-month", "100", "--model-key", "OPENAI_API_KEY"
    worker.stop()
    worker.env["OPENAI_API_KEY"] = "the-operators"
    worker.start()
    acme = worker.client(tokens(worker, "create", "acme", *limits, env={"OPENAI_API_KEY": model.key})["token"])
    model.script(Say("Half done.", pause=pause))
    url = acme.post(f"{S}/turns", json=TURN).headers["location"]
    refusal(acme.post(f"{SESSIONS}/t/turns", json=TURN), 429, "rate_limited")
    pause.set()
    assert list(data_of(acme.get(f"{url}/events")))[-1]["status"] == "completed"
    assert [request.key for request in model.requests] == [model.key]
    ok(acme.delete(S))
    [used] = ok(acme.get("/runner/v1/usage"))["usage"]
    assert (used["model"], used["turns"], used["input_tokens"], used["output_tokens"]) == ("mock", 1, 70, 9)
    refusal(acme.post(f"{S}/turns", json=TURN), 429, "quota_exhausted")
    assert ok(worker.http.get("/runner/v1/usage"))["usage"] == []
    assert model.key not in json.dumps(tokens(worker, "list"))
