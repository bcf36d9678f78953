"""All of a session's servers behind one endpoint."""

import json

import pytest

from plugbox.relay import hub
from tests.servers.conftest import LATEST, META, STATELESS, Host, mock, shell
from tests.servers.scripted import patched
from tests.support.sandboxes import run
from tests.support.sessions import text_of

MORE = """
CAPABILITIES.update(prompts={}, completions={})
ME, usual = os.environ.get("ME"), result_of
def result_of(request):
    params = request.get("params", {})
    more = {
        "prompts/list": {"prompts": [{"name": "hello"}]},
        "resources/list": {"resources": [{"name": "n", "uri": uri} for uri in ("same://x", f"{ME}://own")]},
        "resources/templates/list": {"resourceTemplates": [{"name": "t", "uriTemplate": f"{ME}://items/{{id}}"}]},
    }
    if request["method"] == "prompts/list" and "STUCK" in os.environ and not released.is_set():
        return threading.Thread(target=lambda: released.wait() and serve(request)).start()
    if request["method"] in ("prompts/get", "resources/read", "completion/complete"):
        return {"by": ME, "asked": params}
    return more.get(request["method"]) or usual(request)
"""
SLOW = "until [ -e /tmp/go ]; do sleep 0.02; done; exec python3 -IS mock.py 2025-11-25"


async def connect(bench, revision=LATEST, **capabilities):
    host = Host(bench.servers.connect_hub(lambda _: ([], [])), revision, capabilities)
    if revision != STATELESS:
        host.greeting = (await host.answer(host.begin_handshake()))["result"]
    return host


async def two(bench, second=LATEST, **rest):
    await bench.apply(bench.plugin({"a": mock(ME="a"), "b-2": mock(second, ME="b")}, patched(MORE)), **rest)
    await bench.servers.settled()


@pytest.mark.parametrize("revision", ["2024-11-05", LATEST, STATELESS])
async def test_tools_of_all_servers_are_listed_and_called_under_their_prefixes(bench, revision):
    await two(bench, STATELESS, disabled_tools=["b_2__forbidden"])
    host, (a, b) = await connect(bench, revision), bench.servers.statuses()
    assert await host.tools() == [f"a__{it}" for it in a.tools] + [f"b_2__{it}" for it in b.tools]
    assert [(await host.facts(it))["env"]["ME"] for it in ("a__about", "b_2__about")] == ["a", "b"]
    await host.call("b_2__progress", {"progressToken": "t"})
    assert (await host.heard("notifications/progress"))["params"]["progressToken"] == "t"
    assert "disabled" in (await host.answer(host.begin_call("b_2__forbidden")))["error"]["message"]
    assert (await host.answer(host.begin_call("c__echo")))["error"]["code"] == -32602


async def test_prompts_and_resources_go_to_the_server_that_has_them(bench):
    await two(bench)
    host = await connect(bench)

    async def result(method, **params):
        return (await host.request(method, params))["result"]

    assert await result("resources/read", uri="b://items/7") == {"by": "b", "asked": {"uri": "b://items/7"}}
    uris = [it["uri"] for it in (await result("resources/list"))["resources"]]
    assert uris == ["plugbox://a/same://x", "a://own", "plugbox://b_2/same://x", "b://own"]
    assert [(await result("resources/read", uri=uri))["by"] for uri in uris] == ["a", "a", "b", "b"]
    assert (await host.request("resources/read", {"uri": "link://1"}))["error"]["code"] == -32002
    await host.answer(host.begin_call("b_2__give", result={"content": [{"type": "resource_link", "uri": "link://1"}]}))
    assert (await result("resources/read", uri="link://1"))["by"] == "b"
    assert [it["name"] for it in (await result("prompts/list"))["prompts"]] == ["a__hello", "b_2__hello"]
    assert await result("prompts/get", name="b_2__hello") == {"by": "b", "asked": {"name": "hello"}}
    assert (await result("completion/complete", ref={"name": "a__hello"}))["asked"] == {"ref": {"name": "hello"}}
    await result("resources/subscribe", uri=uris[2])
    await host.call("b_2__notify", method="notifications/resources/updated", params={"uri": "same://x"})
    assert (await host.heard("notifications/resources/updated"))["params"] == {"uri": uris[2]}
    assert "For the tools b_2__*:\nHi." in host.greeting["instructions"]


async def test_questions_of_two_servers_get_their_own_answers(bench):
    await bench.apply(bench.plugin({"a": mock(), "b": mock()}))
    host = await connect(bench, sampling={})
    calls = [host.begin_call(f"{it}__ask", method="sampling/createMessage", params={"from": it}) for it in "ab"]
    for question in [await host.heard("sampling/createMessage") for _ in calls]:
        host.send(id=question["id"], result=question["params"])
    assert [json.loads(text_of((await host.answer(it))["result"])) for it in calls] == [{"from": "a"}, {"from": "b"}]
    assert (await host.facts("a__about"))["starts"] == 2, "one for each, since they share PLUGIN_DATA"


async def test_a_slow_or_failed_server_holds_up_no_other_and_joins_later(bench, monkeypatch):
    monkeypatch.setattr(hub, "LIST_SECONDS", 0.05)
    await bench.apply(bench.plugin({"slow": shell(SLOW), "bad": shell("exit 3"), "a": mock()}))
    host = await connect(bench)
    early = host.begin_call("slow__echo", value="late")
    assert await host.call("a__echo", value="now") == "now"
    assert {name.partition("__")[0] for name in await host.tools()} == {"a"}
    assert "status 3" in (await host.answer(host.begin_call("bad__echo")))["error"]["message"]
    await run(bench.sandbox, "touch", "/tmp/go")
    await host.heard("notifications/tools/list_changed")
    assert "slow__echo" in await host.tools()
    assert text_of((await host.answer(early))["result"]) == "late"


async def test_a_list_that_one_server_is_slow_to_give_is_announced_when_it_comes(bench, monkeypatch):
    monkeypatch.setattr(hub, "LIST_SECONDS", 1)
    await bench.apply(bench.plugin({"a": mock(), "b": mock(STUCK="1")}, patched(MORE)))
    await bench.servers.settled()
    host = await connect(bench)
    assert (await host.request("prompts/list"))["result"] == {"prompts": [{"name": "a__hello"}]}
    await host.call("b__release")
    await host.heard("notifications/prompts/list_changed")
    assert len((await host.request("prompts/list"))["result"]["prompts"]) == 2


async def test_a_change_of_configuration_reaches_a_stateless_listener(bench):
    first = bench.plugin({"a": mock()})
    await bench.apply(first)
    host = await connect(bench, STATELESS)
    assert (await host.request("server/discover"))["result"]["supportedVersions"] == [STATELESS]
    listen = host.begin("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
    await bench.servers.settled()
    await host.tools()
    waiting = host.begin_call("a__wait")
    await bench.apply(bench.plugin({"b": mock()}, name="other"))
    assert "stopped" in (await host.answer(waiting))["error"]["message"]
    assert (await host.heard("notifications/tools/list_changed"))["params"]["_meta"][META + "subscriptionId"] == listen
    await bench.servers.settled()
    assert {name.partition("__")[0] for name in await host.tools()} == {"b"}


async def test_cancelling_and_leaving_reach_the_server(bench):
    await two(bench)
    host, witness = await connect(bench), await bench.host(server="a")
    first, _ = host.begin_call("a__wait"), host.begin_call("a__wait")
    host.send(method="notifications/cancelled", params={"requestId": first})
    assert len(await witness.sent("notifications/cancelled")) == 1
    host.client.close()
    assert (len(await witness.sent("notifications/cancelled")), bench.servers.busy) == (2, False)


async def test_a_lone_slow_client_slows_the_server_and_loses_nothing(open_bench):
    bench = await open_bench(message_bytes=2 << 20)
    await bench.run()
    host = await connect(bench)
    requests = [host.begin_call("mock__blob", size=1 << 20) for _ in range(12)]
    await run(bench.sandbox, "sleep", "0.5")
    assert [len(text_of((await host.answer(request))["result"])) for request in requests] == [1 << 20] * 12
