"""A relay answers from a snapshot while its server starts."""

import json

import pytest

from tests.servers.conftest import LATEST, STATELESS, mock, shell
from tests.servers.scripted import patched
from tests.support.sandboxes import eventually, run
from tests.support.sessions import text_of

PROMPTS = """
CAPABILITIES["prompts"] = {}
listed = result_of
def result_of(request):
    return {"prompts": [{"name": os.environ["PROMPT"]}]} if request["method"] == "prompts/list" else listed(request)
if "BROKEN" in os.environ:
    sys.exit(5)
if "EXTRA" in os.environ:
    tools["extra"] = echo
"""


def relay_of(bench, name):
    return bench.servers._named(name).relay


async def recalled(bench, *, prompt="same", **env):
    """Start `slow`, which waits for /tmp/go, from the snapshot of a like server. Returns the snapshots it reports."""
    slow = shell("until [ -e /tmp/go ]; do sleep 0.02; done; exec python3 -IS mock.py 2025-11-25")
    servers = {"mock": mock(PROMPT="same"), "slow": slow | {"env": env | {"PROMPT": prompt}}}
    await bench.apply(bench.plugin(servers, patched(PROMPTS)), disabled_tools=["slow/die"])
    await bench.servers.call("mock", "echo", {})
    assert not bench.servers.is_listed("slow")
    reported = []
    relay_of(bench, "slow").recall(await relay_of(bench, "mock").full_snapshot(), reported.append)
    return reported


@pytest.mark.parametrize("revision", [LATEST, STATELESS])
async def test_handshake_and_lists_do_not_wait_for_the_start_and_a_call_does(bench, revision):
    reported = await recalled(bench)
    await bench.servers.listed()
    host, status = await bench.host(revision, "slow"), bench.servers.status("slow")
    assert await host.tools() == status.tools == [it for it in bench.servers.status("mock").tools if it != "die"]
    assert (await host.request("prompts/list"))["result"]["prompts"] == [{"name": "same"}]
    waiting = host.begin_call("echo", value="late")
    assert (status.state, bench.servers.status("slow").state, bench.servers.busy) == ("starting", "starting", True)
    await run(bench.sandbox, "touch", "/tmp/go")
    assert text_of((await host.answer(waiting))["result"]) == "late"
    await eventually(lambda: reported)
    await host.call("echo")
    assert (reported, host.inbox) == ([relay_of(bench, "mock").snapshot()], [])


async def test_a_list_that_the_server_does_not_offer_does_not_wait_either(bench):
    await recalled(bench)
    relay = relay_of(bench, "slow")
    snapshot = json.loads(await relay_of(bench, "mock").full_snapshot())
    del snapshot["greeting"]["capabilities"]["prompts"], snapshot["pages"]["prompts/list"]
    relay.recall(json.dumps(snapshot).encode())
    host = await bench.host(server="slow")
    assert (await host.request("prompts/list"))["error"]["code"] == -32601
    assert bench.servers.status("slow").state == "starting"


async def test_lists_that_turn_out_different_are_announced(bench):
    await recalled(bench, prompt="other", EXTRA="1")
    host = await bench.host(server="slow")
    assert "extra" not in await host.tools()
    await run(bench.sandbox, "touch", "/tmp/go")
    await host.heard("notifications/tools/list_changed")
    await host.heard("notifications/prompts/list_changed")
    assert "extra" in await host.tools()


async def test_a_start_that_fails_is_reported_and_its_remembered_tools_are_dropped(bench):
    await recalled(bench, BROKEN="1")
    host = await bench.host(server="slow")
    waiting = host.begin_call("echo")
    await run(bench.sandbox, "touch", "/tmp/go")
    assert "status 5" in (await host.answer(waiting))["error"]["message"]
    assert (bench.servers.status("slow").state, bench.servers.status("slow").tools) == ("failed", [])


@pytest.mark.parametrize("data", [b"", b"{", b'{"format":2}'])
async def test_a_value_that_cannot_be_read_counts_as_none(bench, data):
    await bench.apply(bench.plugin({"mock": shell("cat >/dev/null")}))
    relay_of(bench, "mock").recall(data)
    assert not bench.servers.is_listed("mock")
