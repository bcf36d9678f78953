"""The token, the checks on Host and Origin, and the error envelope."""

import json
import socket
import stat
from urllib.parse import urlsplit

import httpx

from plugbox.api.http.problems import public
from plugbox.api.http.protocol import HEAD_BYTES
from plugbox.errors import SandboxError
from plugbox.log import log
from tests.support.worker import TOKEN, ok, refusal


def test_every_route_but_health_discovery_and_links_needs_the_token(worker):
    with httpx.Client(base_url=worker.url, trust_env=False, verify=False) as stranger:
        assert ok(stranger.get("/healthz"))["ok"] is True
        for path, methods in ok(worker.http.get("/openapi.json"))["paths"].items():
            is_open = path in ("/healthz", "/v1/uhp", "/v1/shares/{id}", "/runner/v1/oauth/{issuer_hash}/callback")
            assert all(("security" in it) != is_open for it in methods.values())
            for method in () if is_open else methods:
                refusal(stranger.request(method, path), 401, "missing_credential")
        refusal(stranger.get("/openapi.json"), 401, "missing_credential")
        for headers in {"Authorization": "Bearer no"}, {"X-Harness-Internal": "no"}, {"Authorization": b"Bearer \xff"}:
            refusal(stranger.get("/metrics", headers=headers), 401, "invalid_credential")
        for headers in {"Authorization": f"bearer {TOKEN}"}, {"X-Harness-Internal": TOKEN}:
            assert stranger.get("/metrics", headers=headers).status_code == 200

    refusal(worker.http.get("/nowhere"), 404, "plugbox_route_not_found")
    wrong = worker.http.post("/metrics")
    refusal(wrong, 405, "plugbox_method_not_allowed")
    assert "GET" in wrong.headers["allow"]
    for headers in {"Origin": "https://page.example"}, {"Origin": "null"}, {"Host": "page.example:8080"}:
        refusal(worker.http.get("/metrics", headers=headers), 403, "plugbox_origin_refused")
    assert worker.http.get("/metrics", headers={"Origin": "http://localhost:6274", "Host": "[::1]:1"}).is_success

    with socket.create_connection(("127.0.0.1", urlsplit(worker.url).port), 30) as sender:
        sender.sendall(b"PUT /runner/v1/sessions/s HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n")
        assert sender.recv(100).startswith(b"HTTP/1.1 401"), "it must not wait for the body"
    assert TOKEN not in worker.log


def test_without_a_token_it_makes_one_for_its_owner_alone_and_keeps_it(start_worker):
    worker = start_worker(env={"PLUGBOX_TOKEN": "", "PLUGBOX_WORKER__ALLOWED_HOSTS": '["Runner.Example"]'})
    file = worker.home / "token"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert worker.url.startswith("http://127.0.0.1:")
    token = file.read_text().strip()
    refusal(worker.http.get("/metrics"), 401, "missing_credential")
    assert worker.stop() == 0

    file.write_bytes(b"\xef\xbb\xbf" + token.encode() + b"\r\n")
    worker.start()
    assert worker.http.get(
        "/metrics", headers={"Authorization": f"Bearer {token}", "Host": "runner.example"}
    ).is_success
    assert len(token) > 40 and token not in worker.log


def test_a_head_that_is_malformed_or_endless_gets_the_envelope(worker):
    for head in b"HELLO\r\n\r\n", b"GET /healthz HTTP/1.1\r\nX-Long: " + b"x" * HEAD_BYTES:
        with socket.create_connection(("127.0.0.1", urlsplit(worker.url).port), 30) as sender:
            sender.sendall(head)
            status, _, body = sender.makefile("rb").read().partition(b"\r\n\r\n")
        assert status.startswith(b"HTTP/1.1 400") and json.loads(body)["error"]["code"] == "invalid_input"
    assert worker.http.head("/healthz").status_code == 200


def test_a_failure_of_the_workers_own_names_no_place_on_the_host():
    error = SandboxError(
        "No engine runs at unix:///run/user/7/docker.sock; see `/home/ann/log` (and/or retry).", a="/b"
    )
    shown = public(error, log).envelope()["error"]
    assert shown["message"] == "No engine runs at [withheld]; see `[withheld]` (and/or retry)."
    assert (shown["code"], list(shown["detail"])) == ("plugbox_sandbox_failed", ["correlation_id"])
