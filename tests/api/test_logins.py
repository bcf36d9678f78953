"""OAuth logins over HTTP, for a session or a harness."""

import httpx
import pytest

from plugbox.settings import Network
from tests.api.conftest import S
from tests.oauth.mock import approve, running_provider
from tests.support.messages import tool_call
from tests.support.postgres import environment_for
from tests.support.sandboxes import eventually
from tests.support.worker import SESSIONS, ok, refusal


@pytest.fixture
def provider():
    with running_provider() as provider:
        yield provider


@pytest.fixture
def worker(start_worker, provider, any_database_url):
    return start_worker(
        environment_for(any_database_url), network=Network(policy="allowlist", allow_hosts=provider.hosts)
    )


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


async def test_a_login_moves_from_sqlite_to_postgresql_and_leaves_no_file(start_worker, provider, far, database_url):
    worker = start_worker(network=Network(policy="allowlist", allow_hosts=provider.hosts))
    ok(worker.http.put(S, json=far))
    assert "You are logged in" in browse(approved(worker.http, S)).text
    worker.stop()
    worker.env |= environment_for(database_url)
    worker.start()
    assert is_logged_in(worker.http) and not list(worker.home.glob("logins/v1/*/*"))


async def test_with_postgresql_a_login_at_one_worker_serves_at_another(
    start_worker, provider, far, postgres, database_url
):
    network = Network(policy="allowlist", allow_hosts=provider.hosts)
    first, second = (start_worker(environment_for(database_url), network=network) for _ in range(2))
    harness = ok(first.http.post("/v1/harnesses", json={"base": "codex"} | far))["id"]
    owner = f"/runner/v1/harnesses/{harness}"
    assert ok(second.http.put(S, json={"harness": harness}))["servers"][0]["state"] == "needs_login"
    ok(second.http.post(f"{owner}/logins/callback", json={"url": approved(first.http, owner)}))
    assert ok(first.http.put(f"{SESSIONS}/t", json={"harness": harness}))["servers"][0]["state"] == "ready"
    await eventually(lambda: is_logged_in(second.http))
    provider.access.clear()
    assert is_logged_in(first.http, f"{SESSIONS}/t") and is_logged_in(second.http)
    assert len(provider.refreshes) == 1, "the second worker took the token that the first had refreshed"
    dump = postgres.run("pg_dump", database_url)
    assert not any(token.encode().hex().encode() in dump for token in provider.access)
    ok(first.http.delete(f"{owner}/logins/far"))
    await eventually(lambda: not is_logged_in(second.http))
