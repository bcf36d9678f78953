"""Sessions over HTTP: their configuration, commands, files, checkpoints and lifetime."""

import asyncio
import gzip
import hashlib
import json
import os
import signal
import socket
import stat
from urllib.parse import urlsplit

import httpx
from jsonschema import Draft202012Validator

from plugbox.settings import Network, Worker
from tests.api.conftest import WITH_NOTES, S, call
from tests.support.needs import ROOT
from tests.support.remote_mcp import RemoteServer
from tests.support.sandboxes import eventually, every_backend, host_processes
from tests.support.sessions import NOTES
from tests.support.worker import SESSIONS, TOKEN, inline, ok, refusal


def shell(worker, script, session=S, **fields):
    return ok(worker.http.post(f"{session}/exec", json={"command": ["sh", "-c", script], **fields}))


def running(worker):
    return {entry["id"]: entry["running"] for entry in ok(worker.http.get(SESSIONS))["sessions"]}


@every_backend
def test_a_session_keeps_its_configuration_and_data_through_a_kill(worker):
    report = ok(worker.http.put(S, json=WITH_NOTES))
    assert [(it["name"], it["state"], it["tools"]) for it in report["servers"]] == [("notes", "ready", ["add", "list"])]
    assert call(worker, "notes", "add", text="first") == "Saved note 1."
    assert ok(worker.http.put(S, json=report["blobs"])) == report == ok(worker.http.get(S))

    worker.stop(signal.SIGKILL)
    worker.start()
    assert running(worker) == {"s": False}
    assert ok(worker.http.get(S)) == report | {"servers": [], "running": False}
    assert call(worker, "notes", "list") == "first"

    assert ok(worker.http.delete(S)) == {"id": "s", "deleted": True}
    for answer in worker.http.get(S), worker.http.delete(S), worker.http.post(f"{S}/exec", json={"command": ["id"]}):
        refusal(answer, 404, "session_not_found")
    ok(worker.http.put(S, json=report["blobs"]))
    assert call(worker, "notes", "list") == "No notes yet."


def test_a_remote_servers_token_is_kept_privately_and_shown_nowhere(start_worker):
    with RemoteServer() as remote:
        worker = start_worker(network=Network(policy="allowlist", allow_hosts=(f"127.0.0.1:{remote.port}",)))
        server = {"name": "far", "url": remote.url("http"), "auth": "secret-a1", "headers": {"X-Team": "secret-b2"}}
        shown = worker.http.put(S, json={"mcpServers": [server]}).text
        worker.stop()
        worker.start()
        assert call(worker, "far", "echo", text="hi") == "hi"
        assert "Bearer secret-a1" in remote.received("tools/call")[-1].headers.values()
        shown += worker.http.get(S).text + worker.log
        assert b"secret-" not in shown.encode() + gzip.decompress(worker.http.get(f"{S}/checkpoint").content)
    holders = [path for path in worker.home.rglob("*") if path.is_file() and b"secret-a1" in path.read_bytes()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in holders} == {0o600}


def test_a_refused_request_names_its_cause_and_changes_nothing(start_worker):
    worker = start_worker(worker=Worker(body_bytes=3_000_000))
    saved = b"\xef\xbb\xbf" + json.dumps(WITH_NOTES, indent=1).replace("\n", "\r\n").encode()
    report = ok(worker.http.put(S, content=saved + b" " * 2_500_000))
    for body in (
        b"{",
        b"[]",
        b"\xff\xfe{\0}\0",
        b'{"plugins":' + b"[" * 100_000,
        b'{"plugin":[]}',
        b'{"harness":1}',
        b"",
    ):
        refusal(worker.http.put(S, content=body), 400, "invalid_input")
    refusal(worker.http.put(S, json={"plugins": [{"blob": "0" * 64}]}), 422, "plugin_invalid")
    refusal(worker.http.put(S, json={"plugins": [str(NOTES)]}), 400, "invalid_input")
    refusal(worker.http.put(S, json={"plugins": WITH_NOTES["plugins"] * 2}), 409, "plugin_conflict")
    for content in b" " * 3_000_001, iter([b" " * 1_000_000] * 4):
        assert refusal(worker.http.put(S, content=content), 413, "file_too_large")["detail"]["max_bytes"] == 3_000_000
    refusal(worker.http.put(S, content=b"[" * 2_100_000), 413, "file_too_large")
    for name in "%2e%2e", ".hidden", "a%00b", "x" * 129, "caf%C3%A9", "a%0A", "%ff":
        for method, tail in ("PUT", ""), ("GET", ""), ("DELETE", ""), ("GET", "/turns"), ("PUT", "/files/a"):
            refusal(worker.http.request(method, f"{SESSIONS}/{name}{tail}", json={}), 400, "invalid_input")
    assert refusal(worker.http.post(f"{S}/exec", json={"command": "ls"}), 400, "invalid_input")["param"] == "command"
    refusal(worker.http.post(f"{S}/exec", json={"command": []}), 400, "invalid_input")
    refusal(worker.http.post(f"{S}/exec", json={"command": ["no-such-program"]}), 422, "plugbox_spawn_failed")
    assert refusal(worker.http.get(f"{S}/files?recursive=maybe"), 400, "invalid_input")["param"] == "recursive"
    assert ok(worker.http.get(S)) == report and running(worker) == {"s": True}

    (worker.home / "sessions" / "broken" / "session.json").mkdir(parents=True)
    failure = worker.http.get(f"{SESSIONS}/broken")
    correlation_id = refusal(failure, 500, "plugbox_error")["detail"]["correlation_id"]
    asyncio.run(eventually(lambda: correlation_id in worker.log))  # A long line is written by a thread.
    assert str(worker.home) not in failure.text and "IsADirectoryError" in worker.log
    assert all(json.loads(line)["level"] for line in worker.log.splitlines())


async def test_commands_run_within_their_time_and_end_with_their_caller(worker):
    ok(worker.http.put(S, json={}))
    done = shell(worker, r'cat; printf "$WHO\377" >&2; pwd; exit 3', stdin="née ", env={"WHO": "me"})
    assert done == {
        "status": 3,
        "stdout": "née /workspace\n",
        "stderr": "me\ufffd",
        "timed_out": False,
        "truncated": False,
    }
    assert shell(worker, "sleep 60", timeout_seconds=0.1)["timed_out"]
    marker = f"600.{worker.process.pid}"
    async with httpx.AsyncClient(headers=worker.headers, trust_env=False, verify=False, timeout=60) as http:
        asking = asyncio.create_task(http.post(f"{worker.url}{S}/exec", json={"command": ["sleep", marker]}))
        await eventually(lambda: host_processes(marker))
        asking.cancel()
        await asyncio.wait([asking])
    await eventually(lambda: not host_processes(marker))


def send_half(worker, path, body):
    with socket.create_connection(("127.0.0.1", urlsplit(worker.url).port), 30) as sender:
        head = f"PUT {path} HTTP/1.1\r\nHost: localhost\r\nX-Harness-Internal: {TOKEN}\r\nContent-Length: {len(body)}"
        sender.sendall(f"{head}\r\n\r\n".encode() + body[: len(body) // 2])


async def test_files_and_checkpoints_stream_and_move_to_another_worker(start_worker):
    worker, other = start_worker(), start_worker()
    ok(worker.http.put(S, json=WITH_NOTES))
    call(worker, "notes", "add", text="kept")
    content, path = os.urandom(5_000_000), f"{S}/files/a dir/页%3F.html"
    assert ok(worker.http.put(path, content=content)) == {"path": "a dir/页?.html", "size": len(content)}
    send_half(worker, f"{S}/files/cut", content)
    download = worker.http.get(path)
    assert download.content == content
    assert (download.headers["content-type"], download.headers["x-content-type-options"]) == ("text/html", "nosniff")

    shell(worker, "ln -s /etc/passwd link")
    for outside in "link", "%2e%2e/x", "%2Fetc/passwd":
        refusal(worker.http.get(f"{S}/files/{outside}"), 400, "invalid_input")
    refusal(worker.http.get(f"{S}/files/cut"), 404, "file_not_found")
    ok(worker.http.delete(f"{S}/files/link"))
    assert [it["path"] for it in ok(worker.http.get(f"{S}/files?folder=a dir"))["files"]] == ["a dir/页?.html"]

    checkpoint = worker.http.get(f"{S}/checkpoint")
    assert checkpoint.headers["etag"] == f'"{hashlib.sha256(checkpoint.content).hexdigest()}"'
    ok(other.http.put(f"{S}/checkpoint", content=checkpoint.content))
    ok(other.http.put(S, json=WITH_NOTES))
    call(other, "notes", "add", text="later")
    assert other.http.put(f"{S}/checkpoint", content=checkpoint.content[:-100]).status_code == 400
    send_half(other, f"{S}/checkpoint", checkpoint.content)
    await eventually(
        lambda: (
            'method="PUT",route="/runner/v1/sessions/{id}/checkpoint",status="400"} 2'
            in other.http.get("/metrics").text
        )
    )
    assert call(other, "notes", "list") == "kept\nlater"
    assert other.http.get(path).content == content


async def test_at_capacity_an_idle_session_makes_room_and_a_busy_one_does_not(start_worker):
    worker = start_worker(max_sessions=1)
    ok(worker.http.put(S, json=WITH_NOTES))
    call(worker, "notes", "add", text="evicted")
    ok(worker.http.put(f"{SESSIONS}/t", json={}))
    assert running(worker) == {"s": False, "t": True}
    assert call(worker, "notes", "list") == "evicted"

    busy = asyncio.create_task(asyncio.to_thread(shell, worker, "touch on; until [ -e off ]; do sleep 0.05; done"))
    await eventually(lambda: worker.http.get(f"{S}/files/on").is_success)
    full = worker.http.put(f"{SESSIONS}/t", json={})
    refusal(full, 503, "harness_unavailable")
    assert full.headers["retry-after"] == "1"
    ok(worker.http.put(f"{S}/files/off"))
    assert (await busy)["status"] == 0


async def test_packages_that_nothing_uses_are_collected_and_sessions_only_under_a_retention(worker, make_plugin):
    def blob(answer):
        return (answer.get("blobs") or answer)["plugins"][0]["blob"]

    unused = blob(ok(worker.http.put(S, json={"plugins": [inline(make_plugin("unused"))]})))
    used = blob(ok(worker.http.put(S, json=WITH_NOTES)))
    harness = blob(ok(worker.http.post("/v1/harnesses", json={"base": "codex", "plugins": [inline(make_plugin("h"))]})))
    worker.stop()
    [store] = worker.home.glob("packages-*")
    for path in *store.iterdir(), worker.home / "sessions/s/session.json":
        os.utime(path, (1, 1))
    worker.start()
    await eventually(lambda: not (store / unused).exists())
    assert {path.name for path in store.iterdir()} == {used, harness}
    assert running(worker) == {"s": False}

    worker.stop()
    worker.env["PLUGBOX_WORKER__RETENTION_SECONDS"] = "0.5"
    worker.start()
    ok(worker.http.put(f"{SESSIONS}/live", json={}))
    os.utime(worker.home / "sessions/live/session.json", (1, 1))
    (worker.home / "sessions/marker").mkdir()
    record = (worker.home / "sessions/live/session.json").read_text()
    (worker.home / "sessions/marker/session.json").write_text(
        json.dumps(json.loads(record) | {"id": "marker", "storage": "0" * 32})
    )
    await eventually(lambda: running(worker) == {"live": True})


def test_answers_fit_the_openapi_document_and_the_example_request_is_the_example_plugin(worker):
    document = ok(worker.http.get("/openapi.json"))

    def check(method, route, url, body=None):
        operation = document["paths"][route][method]
        answer = worker.http.request(method, url, json=body)
        described = operation["responses"].get(str(answer.status_code), operation["responses"]["default"])
        for value, part in [(answer.json(), described)] + [(body, operation.get("requestBody"))] * (body is not None):
            Draft202012Validator(document | part["content"]["application/json"]["schema"]).validate(value)
        return answer.json()

    one = SESSIONS + "/{id}"
    example = check("put", one, S, json.loads((ROOT / "examples/notes.json").read_text()))
    assert check("put", one, S, WITH_NOTES)["blobs"] == example["blobs"]
    check("get", SESSIONS, SESSIONS)
    check("post", f"{one}/exec", f"{S}/exec", {"command": ["touch", "a"]})
    check("get", f"{one}/files", f"{S}/files")
    turn = {"prompt": "hi", "agent": "nobody", "configuration": WITH_NOTES}
    assert check("post", f"{one}/turns", f"{S}/turns", turn)["error"]["code"] == "unsupported_base"
    harness = check("post", "/v1/harnesses", "/v1/harnesses", WITH_NOTES | {"base": "codex"})
    check("get", "/v1/harnesses/{id}/plugin", f"/v1/harnesses/{harness['id']}/plugin")
    check("delete", one, S)
    names = [operation["operationId"] for methods in document["paths"].values() for operation in methods.values()]
    assert len(names) == len(set(names))


async def test_a_request_that_outlasts_the_workers_stop_gets_503(worker):
    ok(worker.http.put(S, json={}))
    body = {"command": ["sh", "-c", "touch on; sleep 100"]}
    asking = asyncio.create_task(asyncio.to_thread(worker.http.post, f"{S}/exec", json=body))
    await eventually(lambda: worker.http.get(f"{S}/files/on").is_success)
    worker.process.terminate()
    refusal(await asking, 503, "harness_unavailable")
    assert worker.process.wait(60) == 0 and "Traceback" not in worker.log
