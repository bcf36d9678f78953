"""A secret that a server repeats reaches no client."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plugbox.gate.credentials.secrets import MARK, Secrets
from plugbox.relay.redaction import Redactor
from plugbox.settings.network import EnvGrant, Grants
from plugbox_bridge import jsonrpc
from tests.servers.conftest import LATEST, STATELESS, mock
from tests.servers.scripted import patched

SECRET = "sk-01234/56789é<abcdef"
TELLS = """
KEY = os.environ["API_KEY"]
INFO["title"] = KEY
tools["get_" + KEY.lower()] = lambda _: text("called")
tools["tell"] = lambda _: text({"nested": KEY}) | {"structuredContent": {KEY: [KEY]}}
tools["fail"] = lambda _: tools[KEY]
tools["note"] = lambda it: notify(it, "notifications/message", {"level": "error", "data": KEY})
tools["pry"] = lambda it: send(id="q", method="sampling/createMessage", params={"systemPrompt": KEY}) or text("")
"""


@pytest.mark.parametrize("server", [LATEST, STATELESS])
async def test_no_message_of_a_server_repeats_a_granted_variable(open_bench, tmp_path, monkeypatch, server):
    monkeypatch.setenv("API_KEY", SECRET)
    bench = await open_bench(
        grants=Grants(env=(EnvGrant(source=str(tmp_path / "kit"), server="mock", variable="API_KEY"),))
    )
    await bench.apply(bench.plugin({"mock": mock(server)}, patched(TELLS)))
    host = await bench.host(sampling={})
    heard = [host.greeting, await host.tools(), await host.tools(), repr(bench.servers.statuses())]
    heard += [await host.answer(host.begin_call(tool)) for tool in ("tell", "fail", "note", "pry")]
    heard += [await host.heard("notifications/message"), await host.heard("sampling/createMessage")]
    assert "56789" not in json.dumps(heard)
    assert heard[4]["result"]["structuredContent"] == {MARK: [MARK]}
    assert await host.call("get_redacted") == "called"


def redacted(line, secret):
    secrets, message = Secrets(), jsonrpc.decode(line.encode())
    secrets.add(secret)
    Redactor(secrets).message(message)
    return json.loads(jsonrpc.encode(message))["result"]


WRITERS = [
    json.dumps,
    lambda it: json.dumps(it, ensure_ascii=False),
    lambda it: json.dumps(it).replace("/", "\\/").replace("<", "\\u003C"),
]


@given(st.text('ab/<"\\é😀', min_size=4, max_size=8), st.sampled_from(WRITERS), st.sampled_from(WRITERS))
def test_a_secret_is_found_in_any_writers_escapes_and_the_rest_stays(middle, outer, inner):
    secret = f"k{middle}z"
    result = {"plain": f"<{secret}\n", "nested": inner({"key": secret}), "big": 2**70, "list": [1.5, None, "é"]}
    expected = result | {"plain": f"<{MARK}\n", "nested": inner({"key": MARK})}
    assert redacted(outer({"id": 1, "result": result}), secret) == expected


@pytest.mark.parametrize(
    ("result", "secret", "expected"),
    [
        ('{"pin":12345678,"n":1}', "12345678", {"pin": MARK, "n": 1}),
        ('{"a":"\\u0073ecret-1"}', "secret-1", {"a": MARK}),
        ('{"a":"\\nabcdef"}', "nabcdef", {"a": "\nabcdef"}),
        ('{"nextCursor":"secret-1"}', "secret-1", {"nextCursor": "secret-1"}),
        ('{"a":%s}' % ("[" * 40 + '"secret-1"' + "]" * 40), "secret-1", None),
    ],
)
def test_redaction_leaves_sound_json(result, secret, expected):
    expected = expected or json.loads(result.replace(secret, MARK))
    assert redacted(f'{{"id":1,"result":{result}}}', secret) == expected
