"""Principals: their tokens, their limits, and that nothing of one exists for another."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.api.conftest import WITH_NOTES, S, data_of
from tests.api.test_mcp import URL, connect
from tests.support.messages import tool_call
from tests.support.model import Say, Shell
from tests.support.sessions import PLUGBOX
from tests.support.worker import SESSIONS, ok, refusal

TURN = {"prompt": "Go.", "agent": "codex", "model": "mock"}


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


def test_on_every_route_one_principals_objects_do_not_exist_for_another(start_agent_worker, model, any_database_url):
    worker = start_agent_worker(database_url=any_database_url)
    acme = worker.tenant("acme")
    skill = {"name": "notes", "content": "---\nname: notes\ndescription: d\n---\n"}
    harness = ok(acme.post("/v1/harnesses", json={"base": "codex", "name": "private", "skills": [skill], **WITH_NOTES}))
    upload = ok(acme.post("/v1/files", files={"file": ("private", b"private")}))["id"]
    model.script(Shell("echo private > made"), Say("private"))
    asked = {"input": "private", "model": "mock", "metadata": {"harness_id": harness["id"]}}
    response = ok(acme.post("/v1/responses", json=asked, headers={"Idempotency-Key": "k"}))
    session, [file] = response["metadata"]["session_id"], response["output"][-1]["content"][0]["annotations"]
    [turn] = ok(acme.get(f"{SESSIONS}/{session}/turns"))["turns"]
    ids = {"harnesses": harness["id"], "responses": response["id"], "files": upload, "containers": file["file_id"]}
    named = {"turn": turn["id"], "turn_id": turn["id"], "container": file["container_id"], "path": "made"}
    named |= {"name": "notes", "server": "notes", "issuer_hash": "0", "kind": "sessions"}
    query = {"identifier": session, "path": "made", "to": "moved"}
    bodies = {
        "exec": {"command": ["cat", "made"]},
        "mcp": tool_call("list"),
        "logins": {"server": "far"},
        "callback": {"url": "http://localhost/"},
    }
    # These make the caller a session of its own under the same id. They are tried last, each on a new one.
    making = [("put", SESSIONS + it) for it in ("/{id}", "/{id}/files/{path}", "/{id}/checkpoint")] + [("put", "/file")]
    making += [("post", it) for it in (SESSIONS + "/{id}/turns", "/turn", "/hydrate", "/file/mkdir")]
    routes = [(verb, path) for path, verbs in ok(acme.get("/openapi.json"))["paths"].items() for verb in verbs]

    def send(http, verb, path):
        url = path.format(id=ids.get(path.split("/")[2] if path.startswith("/v1/") else "", session), **named)
        body = next((body for word, body in reversed(bodies.items()) if word in path), {})
        return http.request(verb, url, params=query, json=body if verb in ("post", "put") else None)

    def reads():
        return [
            send(acme, verb, path).content
            for verb, path in routes
            if verb == "get" and "archive" not in path and "checkpoint" not in path and "turn_id" not in path
        ]

    before = reads()
    for other in worker.tenant("zeta"), worker.http:
        for verb, path in sorted(routes, key=making.__contains__):
            answer = send(other, verb, path)
            assert b"private" not in answer.content and answer.status_code < 500, (verb, path, answer.text)
            if (verb, path) in making:
                other.delete(f"{SESSIONS}/{session}")
            elif "{" in path and "oauth" not in path:
                assert answer.status_code == (405 if "/mcp" in path and verb != "post" else 404), (verb, path)
        for borrowed in (
            asked,
            {"input": "x", "previous_response_id": response["id"]},
            {"input": [{"type": "input_file", "file_id": upload}]},
        ):
            assert other.post("/v1/responses", json=borrowed, headers={"Idempotency-Key": "k"}).status_code == 404
        refusal(other.put(S, json={"harness": harness["id"]}), 404, "harness_not_found")
    assert reads() == before and sum(b"private" in it for it in before) > 10
