"""OAuth logins over HTTP, for a session or a harness."""

import httpx
import pytest

from plugbox.settings import Network
from tests.api.conftest import S
from tests.oauth.mock import approve, running_provider
from tests.support.messages import tool_call
from tests.support.sandboxes import eventually
from tests.support.worker import SESSIONS, ok, refusal


@pytest.fixture
def provider():
    with running_provider() as provider:
        yield provider


@pytest.fixture
def worker(start_worker, provider):
    return start_worker(network=Network(policy="allowlist", allow_hosts=provider.hosts))


@pytest.fixture
def far(provider):
    return {"mcpServers": [{"name": "far", "url": provider.mcp.url()}]}


def is_logged_in(http, session=S):
    return "result" in ok(http.post(f"{session}/mcp/far", json=tool_call("whoami")))


def approved(http, owner, **fields):
    return approve(ok(http.post(f"{owner}/logins", json={"server": "far"} | fields))["url"])


def browse(url):
    return httpx.get(url, trust_env=False, verify=False)


async def test_a_sessions_login_serves_it_alone_and_ends_with_it(worker, far):
    acme, zeta = worker.tenant("acme"), worker.tenant("zeta")
    for http, session in (acme, S), (acme, f"{SESSIONS}/t"), (zeta, S):
        ok(http.put(session, json=far))
    assert not is_logged_in(acme)
    callback = approved(acme, S)
    refusal(zeta.post(f"{S}/logins/callback", json={"url": callback}), 400, "plugbox_login_failed")
    assert callback.startswith(worker.url) and "You are logged in" in browse(callback).text
    assert browse(callback.replace("state=", "state=0")).status_code == 400
    assert callback.partition("?")[2] not in worker.log
    await eventually(lambda: is_logged_in(acme))
    assert not is_logged_in(zeta) and not is_logged_in(acme, f"{SESSIONS}/t")

    late = approved(acme, S)
    ok(acme.delete(S))
    assert "has been deleted" in browse(late).text
    ok(acme.put(S, json=far))
    assert not is_logged_in(acme)


def test_a_harnesss_login_serves_its_sessions_and_a_gateway_can_take_the_callback(worker, far):
    http = worker.http
    harness = ok(http.post("/v1/harnesses", json={"base": "codex"} | far))["id"]
    owner = f"/runner/v1/harnesses/{harness}"
    callback = approved(http, owner, redirect_uri="https://gateway.example/{issuer_hash}/back")
    assert callback.startswith("https://gateway.example/")
    assert ok(http.post(f"{owner}/logins/callback", json={"url": callback}))["server"] == "far"
    ok(http.put(S, json={"harness": harness}))
    worker.stop()
    worker.start()
    http = worker.http
    assert is_logged_in(http)
    assert ok(http.delete(f"{owner}/logins/far")) == {"deleted": True, "revoked": True}
    assert not is_logged_in(http)
    refusal(http.post(f"{owner}/logins", json={"server": "near"}), 404, "plugbox_server_not_found")
