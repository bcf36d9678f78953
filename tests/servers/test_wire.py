"""Properties of the decoder and of the relay as a whole, on generated messages."""

import asyncio
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from plugbox.relay.audit import Audit
from plugbox.relay.intercept import AgentView
from plugbox.relay.peer import Peer
from plugbox.relay.relay import Relay
from plugbox_bridge import jsonrpc
from tests.servers.conftest import LATEST, META, STATELESS
from tests.support.logs import Recorded

quick = settings(max_examples=200)

KEYS = "name uri level cursor requestId requestState inputResponses inputRequests notifications progressToken task"
KEYS += " capabilities protocolVersion tools content messages structuredContent resultType _meta method params"
KEYS += " resourceSubscriptions toolsListChanged sampling elicitation code type"
METHODS = "initialize server/discover tools/list tools/call prompts/get ping logging/setLevel subscriptions/listen"
METHODS += " resources/subscribe resources/unsubscribe sampling/createMessage elicitation/create roots/list"
METHODS += " notifications/progress notifications/message notifications/resources/updated notifications/cancelled"

keys = st.sampled_from(KEYS.split())
leaves = st.sampled_from([None, True, 1, 2, 1.5, "", "echo", "off", "info", "input_required", "audio", "plugbox:1"])
values = st.recursive(leaves, lambda it: st.lists(it, max_size=2) | st.dictionaries(keys, it, max_size=3), max_leaves=5)
objects = st.dictionaries(keys, values, max_size=3)
calls = st.builds(lambda more, name: more | {"name": name}, objects, st.sampled_from(["echo", "off"]))
requests = st.tuples(st.sampled_from(METHODS.split()), objects, st.booleans())
requests |= st.tuples(st.just("tools/call"), calls, st.booleans())


@quick
@given(st.text(st.sampled_from(["\ud83d", "\ude00", "\\", "u", "d800", "é", '"', "\n"]).map(lambda it: it[0])))
def test_half_a_surrogate_pair_becomes_the_replacement_character_and_all_else_stays(text):
    message = jsonrpc.decode(json.dumps({"jsonrpc": "2.0", "id": 1, "result": text}).encode())
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert json.loads(bytes(message.result)) == expected


def test_a_large_object_is_taken_apart_only_if_it_has_few_members():
    assert list(jsonrpc.members(jsonrpc.raw({"a": list(range(300_000)), "b": 1}))) == ["a", "b"]
    with pytest.raises(jsonrpc.Malformed, match="more than 1024 members"):
        jsonrpc.members(jsonrpc.raw(dict.fromkeys(map(str, range(300_000)))))


class Babbler:
    """A server that makes a sound handshake, then answers with whatever it was given, and asks likewise."""

    backlog = 0

    def __init__(self, revision, results, asides):
        self.lines, self.revision, self.results, self.asides = asyncio.Queue(), revision, results, asides
        self.receive, self.called = self.lines.get, []

    def say(self, **message):
        self.lines.put_nowait(json.dumps({"jsonrpc": "2.0"} | message).encode())

    def send(self, line):
        message = json.loads(line)
        if message.get("method") == "tools/call":
            self.called.append(message.get("params", {}).get("name"))
        if "id" not in message or "method" not in message:
            return
        if message["method"] == "initialize" and self.revision == STATELESS:
            self.say(id=message["id"], error={"code": -32601})
        elif message["method"] in ("initialize", "server/discover"):
            offers = {"tools": {}, "resources": {"subscribe": True}, "logging": {}}
            result = {"protocolVersion": self.revision, "supportedVersions": [self.revision], "capabilities": offers}
            self.say(id=message["id"], result=result)
        else:
            if self.asides:
                method, params, asks = self.asides.pop()
                self.say(method=method, params=params, **({"id": 1} if asks else {}))
            self.say(id=message["id"], result=self.results.pop() if self.results else {})

    async def drain(self):
        pass


@quick
@given(
    st.sampled_from([LATEST, STATELESS]),
    st.lists(requests, max_size=6),
    st.lists(values.filter(lambda it: it is not None), max_size=6),
    st.lists(requests, max_size=6),
)
@example(LATEST, [("tools/call", {"name": "off"}, False), ("tools/call", {"name": "off"}, True)], [], [])
def test_whatever_both_sides_say_each_request_gets_one_answer(revision, sent, results, asides):
    server = Babbler(revision, results, asides)

    async def ignore(_):
        pass

    async def converse():
        relay = Relay("fuzz", 1 << 20, Audit(Recorded(), str), lambda: None)
        relay.disable(frozenset({"off"}))
        client = relay.connect(AgentView())
        client.send(b'{"jsonrpc":"2.0","id":"hello","method":"initialize","params":{"protocolVersion":"2024-11-05"}}')
        for number, (method, params, stateless) in enumerate(sent):
            meta = {META + "protocolVersion": STATELESS, META + "clientCapabilities": {"sampling": {}}}
            params = params | ({"_meta": meta} if stateless else {})
            client.send(json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}).encode())
        client.end_input()
        peer = Peer(server, 1 << 20, ignore)
        async with asyncio.timeout(30), asyncio.TaskGroup() as group:
            reading = group.create_task(peer.run(relay.room))
            serving = group.create_task(relay.serve(await relay.open(peer)))
            messages = []
            while line := await client.receive():
                messages.append(json.loads(line))
            reading.cancel()
            serving.cancel()
        return [message["id"] for message in messages if "method" not in message]

    assert sorted(asyncio.run(converse()), key=str) == [*range(len(sent)), "hello"]
    assert "off" not in server.called
