"""Clients and servers of different revisions."""

import json

import pytest

from plugbox.relay import input_required, relay
from plugbox.relay.revisions import HANDSHAKE_REVISIONS
from tests.servers.conftest import LATEST, META, STATELESS, mock, shell
from tests.support.sandboxes import eventually
from tests.support.sessions import text_of

EVERY = (*HANDSHAKE_REVISIONS, STATELESS)
both_eras = pytest.mark.parametrize("server", [LATEST, STATELESS])
ELICIT = {"method": "elicitation/create", "params": {"message": "Name?", "requestedSchema": {"type": "object"}}}
ACCEPT = {"action": "accept", "content": {"name": "Ada"}}


@pytest.mark.parametrize("server", EVERY)
async def test_a_client_of_each_revision_uses_a_server_of_each(bench, server):
    status = await bench.run(mock(server))
    for revision in EVERY:
        host = await bench.host(revision)
        if revision == STATELESS:
            found = (await host.request("server/discover"))["result"]
            assert (found["supportedVersions"], found["instructions"]) == ([STATELESS], "Hi.")
            assert found["_meta"][META + "serverInfo"]["name"] == "mock"
            listing = (await host.request("tools/list"))["result"]
            assert (listing["resultType"], listing["ttlMs"], listing["cacheScope"]) == ("complete", 0, "private")
        else:
            assert host.greeting["protocolVersion"] == min(revision, server)
            assert (host.greeting["serverInfo"]["name"], host.greeting["instructions"]) == ("mock", "Hi.")
            assert (await host.request("ping"))["result"] == {}
        assert await host.tools() == status.tools
        assert await host.call("echo", value=revision) == revision
        await host.call("progress", {"progressToken": revision})
        assert (await host.heard("notifications/progress"))["params"]["progressToken"] == revision
        assert (await host.facts("ask", method="roots/list"))["roots"][0]["uri"] == "file:///workspace"


@both_eras
async def test_an_earlier_client_is_asked_by_a_request(bench, server):
    await bench.run(mock(server))
    host = await bench.host(elicitation={})
    request = host.begin_call("ask", **ELICIT)
    question = await host.heard("elicitation/create")
    assert question["params"] == ELICIT["params"]
    host.send(id=question["id"], result=ACCEPT)
    assert json.loads(text_of((await host.answer(request))["result"])) == ACCEPT


async def interrupted(host):
    """The parameters with which to retry a call that has asked for input."""
    params = {"name": "ask", "arguments": ELICIT}
    result = (await host.request("tools/call", params))["result"]
    assert result["resultType"] == "input_required"
    ((key, question),) = result["inputRequests"].items()
    assert question == ELICIT
    return params | {"requestState": result["requestState"], "inputResponses": {key: ACCEPT}}


@both_eras
async def test_a_stateless_client_is_asked_by_a_result_and_may_retry_on_another_connection(bench, server):
    await bench.run(mock(server))
    first = await bench.host(STATELESS, elicitation={})
    retry = await interrupted(first)
    first.client.close()
    second = await bench.host(STATELESS, elicitation={})
    assert json.loads(text_of((await second.request("tools/call", retry))["result"])) == ACCEPT
    assert not bench.servers.busy


async def test_a_retry_without_the_answer_is_asked_again_and_a_used_state_is_refused(bench):
    await bench.run()
    host = await bench.host(STATELESS, elicitation={})
    retry = await interrupted(host)
    again = (await host.request("tools/call", retry | {"inputResponses": {}}))["result"]
    assert again["inputRequests"].keys() == retry["inputResponses"].keys()
    assert "expired" in (await host.request("tools/call", retry))["error"]["message"]
    assert "content" in (await host.request("tools/call", retry | {"requestState": again["requestState"]}))["result"]


async def test_a_call_whose_client_never_retries_is_cancelled(bench, monkeypatch):
    monkeypatch.setattr(input_required, "RETRY_SECONDS", 0.05)
    await bench.run()
    host = await bench.host(STATELESS, elicitation={})
    await interrupted(host)
    await eventually(lambda: not bench.servers.busy)
    assert len(await host.sent("notifications/cancelled")) == 1


async def test_a_crash_during_a_question_is_reported_to_the_retry(bench):
    await bench.run()
    host = await bench.host(STATELESS, elicitation={})
    retry = await interrupted(host)
    await host.answer(host.begin_call("die"))
    assert "exited with status 3" in (await host.request("tools/call", retry))["error"]["message"]


@both_eras
async def test_changes_reach_both_eras_each_in_its_own_form(bench, server):
    await bench.run(mock(server))
    earlier, stateless = await bench.host(), await bench.host(STATELESS)
    await earlier.request("resources/subscribe", {"uri": "a://1"})
    wanted = {"toolsListChanged": True, "resourceSubscriptions": ["a://2"]}
    listen = stateless.begin("subscriptions/listen", {"notifications": wanted | {"promptsListChanged": True}})
    tag = {"_meta": {META + "subscriptionId": listen}}
    acknowledged = await stateless.heard("notifications/subscriptions/acknowledged")
    assert acknowledged["params"] == tag | {"notifications": wanted}
    for uri in "a://1", "a://2":
        await earlier.call("notify", method="notifications/resources/updated", params={"uri": uri})
    await earlier.call("add_tool", name="new")
    assert [it["params"] for it in earlier.inbox] == [{"uri": "a://1"}, {}]
    assert (await stateless.heard("notifications/tools/list_changed"))["params"] == tag
    assert [it["params"] for it in stateless.inbox] == [tag | {"uri": "a://2"}]
    stateless.client.end_input()
    assert (await stateless.answer(listen))["result"]["resultType"] == "complete"


async def test_a_subscription_that_the_server_ends_is_opened_again(bench):
    await bench.run(mock(STATELESS))
    host = await bench.host()
    await host.call("end_listens")

    async def reopened():
        return len(await host.sent("subscriptions/listen")) == 2

    await eventually(reopened)


@both_eras
async def test_a_stateless_client_gets_log_lines_only_for_a_request_that_asks(bench, server):
    await bench.run(mock(server))
    host = await bench.host(STATELESS)
    for meta, level in (None, "error"), ({META + "logLevel": "error"}, "info"), ({META + "logLevel": "info"}, "alert"):
        await host.call("notify", meta, method="notifications/message", params={"level": level})
    assert [it["params"]["level"] for it in host.inbox] == ["alert"]


async def test_a_log_level_set_by_an_earlier_client_goes_with_each_stateless_request(bench):
    await bench.run(mock(STATELESS))
    host = await bench.host()
    assert (await host.request("logging/setLevel", {"level": "notice"}))["result"] == {}
    assert (await host.sent("tools/call"))[-1]["_meta"][META + "logLevel"] == "notice"


async def test_results_are_put_in_the_words_of_the_clients_revision(bench):
    await bench.run(mock(STATELESS))
    link, sound = {"type": "resource_link", "uri": "a://1", "name": "n"}, {"type": "audio", "data": ""}

    async def seen_by(revision, result):
        host = await bench.host(revision)
        return (await host.answer(host.begin_call("give", result=result)))["result"]

    both = {"content": [link, sound]}
    assert (await seen_by("2025-06-18", both))["content"] == [link, sound]
    assert (await seen_by("2025-03-26", both))["content"] == [{"type": "text", "text": "a://1"}, sound]
    assert [it["type"] for it in (await seen_by("2024-11-05", both))["content"]] == ["text", "text"]
    array = {"content": [], "structuredContent": [1]}
    assert (await seen_by(STATELESS, array))["structuredContent"] == [1]
    assert await seen_by(LATEST, array) == {"resultType": "complete", "content": [{"type": "text", "text": "[1]"}]}


async def test_a_missing_resource_has_each_eras_code(bench):
    await bench.run()
    for revision, code in (LATEST, -32002), (STATELESS, -32602):
        host = await bench.host(revision)
        assert (await host.request("resources/read", {"uri": "a://0"}))["error"]["code"] == code


async def test_an_unknown_revision_is_told_which_there_are(bench):
    await bench.run()
    host = bench.stranger("2031-01-01")
    assert (await host.answer(host.begin_handshake()))["result"]["protocolVersion"] == LATEST
    error = (await host.request("tools/list", meta={META + "protocolVersion": "2031-01-01"}))["error"]
    assert (error["code"], set(error["data"]["supported"])) == (-32022, set(EVERY))
    assert "'1999-01-01'" in (await bench.run(mock("1999-01-01"))).error


async def test_a_probe_is_refused_where_the_translation_would_lose_the_servers_tasks(bench):
    await bench.run(mock(CAPABILITIES='{"tasks": {}}'))
    host = await bench.host(STATELESS)
    assert "tasks" in (await host.request("server/discover"))["error"]["message"]
    assert await host.call("echo", value="works") == "works"
    assert "tasks" not in (await host.request("server/discover"))["result"]["capabilities"]


async def test_a_probe_does_not_wait_long_for_a_slow_start(bench, monkeypatch):
    monkeypatch.setattr(relay, "PATIENCE_SECONDS", 0.05)
    await bench.apply(bench.plugin({"mock": shell("cat >/dev/null")}))
    error = (await bench.stranger(STATELESS).request("server/discover"))["error"]
    assert (error["code"], "still starting" in error["message"]) == (-32601, True)
