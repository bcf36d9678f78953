"""Requests that are large or odd get the answer that they would if they were small or plain."""

import base64
import os
from pathlib import Path

from tests.support.sessions import NOTES
from tests.support.worker import SESSIONS, inline, ok, refusal


def test_a_large_package_is_stored_as_a_small_one_is(worker):
    data, plugin = os.urandom(7 << 20), inline(NOTES)
    small = ok(worker.http.put(f"{SESSIONS}/s", json={"plugins": [plugin]}))
    assert ok(worker.http.put(f"{SESSIONS}/s", json={"plugins": [plugin], "pad": " " * (9 << 20)})) == small
    plugin["files"].append({"path": "data", "content_b64": base64.b64encode(data).decode()})
    for _ in range(2):
        assert ok(worker.http.put(f"{SESSIONS}/s", json={"plugins": [plugin]}))["servers"][0]["state"] == "ready"
    command = ["sh", "-c", "cp /plugbox/plugins/notes/*/data ."]
    ok(worker.http.post(f"{SESSIONS}/s/exec", json={"command": command}))
    assert worker.http.get(f"{SESSIONS}/s/files/data").content == data
    plugin["files"].append({"path": "../out", "content": ""})
    error = refusal(worker.http.put(f"{SESSIONS}/s", json={"plugins": [plugin]}), 422, "plugin_invalid")
    assert (error["param"], error["detail"]["path"]) == ("plugins.0", "../out")


def test_a_large_package_never_passes_through_the_workers_own_memory(worker):
    def peak_bytes():
        return int(Path(f"/proc/{worker.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10

    plugin, size = inline(NOTES), 48 << 20
    ok(worker.http.post("/v1/harnesses", json={"base": "codex", "plugins": [plugin]}))
    before = peak_bytes()
    plugin["files"].append({"path": "data", "content_b64": base64.b64encode(bytes(size)).decode()})
    ok(worker.http.post("/v1/harnesses", json={"base": "codex", "plugins": [plugin]}))
    assert peak_bytes() - before < size


def test_odd_requests_are_understood_or_refused_with_their_cause(worker):
    http = worker.http
    assert "no gzip file" in ok(http.put(f"{SESSIONS}/new/checkpoint", content=b"junk"), 400)["error"]["message"]
    assert ok(http.get(SESSIONS))["sessions"] == []
    assert http.post(f"{SESSIONS}/s").headers["allow"] == "GET, PUT, DELETE"
    assert [ok(http.put(f"{SESSIONS}/s/files/{path}"))["path"] for path in ("a%0Ab", "c%0A")] == ["a\nb", "c\n"]
    turn = {"prompt": "Hello.", "agent": "codex", "files": {"good": "YQ==", "bad": "!"}}
    assert "`bad`" in ok(http.post(f"{SESSIONS}/s/turns", json=turn), 400)["error"]["message"]
    harness = ok(http.post("/v1/harnesses", json={"name": "h", "base": "codex"}))["id"]
    ok(http.put(f"{SESSIONS}/s", json={"harness": harness}))
    ok(http.delete(f"/v1/harnesses/{harness}"))
    assert "has been deleted" in ok(http.post(f"{SESSIONS}/s/turns", json={"prompt": "Hi."}), 404)["error"]["message"]
