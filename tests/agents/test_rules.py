"""The pure rules of a turn: names, the model's whereabouts, options and redaction."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plugbox.agents.events import Finished, Text, ToolCall
from plugbox.agents.model import Model, resolve
from plugbox.errors import InvalidInput, UnsupportedBase
from plugbox.gate.credentials.secrets import Secrets
from plugbox.relay.names import server_names, tool_names
from plugbox.sessions.turns.options import check
from plugbox.sessions.turns.secrets import Redaction

ALL = ("chat", "responses", "anthropic", "gemini")
OPERATOR = {"OPENAI_API_KEY": "operator-key", "OPENAI_BASE_URL": "https://operator.example/v1"}
NAMES = st.sets(st.text("ab-_. Aé検", max_size=4) | st.text(max_size=80), max_size=12)


@given(NAMES, NAMES)
def test_full_tool_names_are_distinct_and_fit_every_api(servers, tools):
    shown = server_names(servers, reserved={"a"})
    full = [f"mcp__{server}__{tool}" for server in shown.values() for tool in tool_names(server, tools).values()]
    assert len(set(full)) == len(servers) * len(tools)
    assert all(len(name) <= 63 and len(name.split("__")) == 3 and re.fullmatch(r"\w+", name, re.A) for name in full)
    assert "a" not in shown.values()
    assert shown == server_names(sorted(servers, reverse=True), reserved={"a"})


@given(NAMES, NAMES | st.sets(st.text("aA_", max_size=5)))
def test_folded_names_survive_a_client_that_joins_lowers_and_shortens_them(servers, tools):
    shown = server_names(servers, folded=True).values()
    pairs = [(server, tool) for server in shown for tool in tool_names(server, tools, folded=True).values()]
    full = [f"{server}_{tool.lower().removeprefix(f'{server}_')}" for server, tool in pairs]
    assert len(set(pairs)) == len(servers) * len(tools)
    assert [tuple(name.split("_", 1)) for name in full] == pairs


def test_a_name_changes_no_more_than_it_must():
    assert tool_names("s", ["get-sum", "readFile", "café"]) == {
        "get-sum": "get_sum",
        "readFile": "readFile",
        "café": "cafe",
    }
    shown = tool_names("s", ["a-b", "a_b"])
    assert shown["a_b"] == "a_b"
    assert tool_names("s", ["a-b", "a_b", shown["a-b"]])["a-b"] != shown["a-b"]


def test_the_operators_key_goes_only_to_the_operators_url():
    own = resolve(Model("m"), ALL, OPERATOR)
    assert (own.base_url, own.key, own.trusted) == ("https://operator.example/v1", "operator-key", True)
    with pytest.raises(InvalidInput, match="needs its own key"):
        resolve(Model("m", base_url="https://other.example"), ALL, OPERATOR)
    other = resolve(Model("m", base_url="https://other.example", key="theirs"), ALL, OPERATOR)
    assert (other.key, other.trusted) == ("theirs", False)
    assert "theirs" not in repr(other) + repr(Model(key="theirs"))


@pytest.mark.parametrize(
    ("api", "given_url", "url"),
    [
        ("chat", "https://h.example", "https://h.example/v1"),
        ("chat", "https://h.example/v1/", "https://h.example/v1"),
        ("chat", "https://h.example/v1beta/openai", "https://h.example/v1beta/openai"),
        ("responses", "https://h.example/openai?api-version=1", "https://h.example/openai?api-version=1"),
        ("anthropic", "https://h.example/anthropic", "https://h.example/anthropic/v1"),
        ("anthropic", "https://h.example/v1/llm", "https://h.example/v1/llm"),
        ("gemini", "https://h.example/google", "https://h.example/google/v1beta"),
        ("gemini", "https://h.example/v1alpha/", "https://h.example/v1alpha"),
    ],
)
def test_a_base_url_may_lack_its_version(api, given_url, url):
    assert resolve(Model("m", api, given_url, "key"), ALL, {}).base_url == url


def test_the_api_follows_the_model_or_the_key_at_hand():
    keys = {"OPENAI_API_KEY": "o", "ANTHROPIC_API_KEY": "a"}
    assert resolve(Model("claude-x"), ALL, keys).key == "a"
    assert resolve(Model("claude-x"), ("responses",), keys).key == "o"
    assert resolve(Model(), ALL, {"ANTHROPIC_API_KEY": "a"}).api == "anthropic"
    with pytest.raises(UnsupportedBase, match="does not speak the chat API"):
        resolve(Model(api="chat"), ("responses",), keys)
    with pytest.raises(InvalidInput, match="set OPENAI_API_KEY"):
        resolve(Model(), ALL, {})


@pytest.mark.parametrize(
    ("apis", "environ", "url", "sent"),
    [
        (ALL, {"ANTHROPIC_AUTH_TOKEN": "t"}, None, ("anthropic-bearer", "t")),
        (ALL, {"ANTHROPIC_AUTH_TOKEN": "t", "ANTHROPIC_API_KEY": ""}, "http://h", ("anthropic-bearer", "t")),
        (ALL, {"OPENAI_API_KEY": "o"}, "http://h", ("openai", "o")),
        (ALL, OPERATOR, None, ("openai", "operator-key")),
        (("anthropic",), {"OPENAI_API_KEY": "o"}, "http://h", ("anthropic-bearer", "o")),
        (("anthropic",), {"OPENAI_API_KEY": "o", "ANTHROPIC_BASE_URL": "http://h"}, None, ("anthropic", "")),
        (("responses",), {"OPENAI_API_KEY": "o"}, None, ("openai", "o")),
        (("responses",), {}, "http://localhost:11434", ("openai-flat", "")),
    ],
)
def test_the_credential_that_the_operator_gave_is_sent(apis, environ, url, sent):
    resolved = resolve(Model("claude-x"), apis, environ, url)
    assert (resolved.dialect, resolved.key) == sent


@pytest.mark.parametrize(
    ("prompt", "options", "param"),
    [
        (" \n", {}, "prompt"),
        ("caf\udce9", {}, "prompt"),
        ("hi", {"max_steps": 0}, "max_steps"),
        ("hi", {"timeout_seconds": float("nan")}, "timeout_seconds"),
        ("hi", {"env": {"A=B": "c"}}, "env"),
        ("hi", {"system_prompt": "a\0b"}, "system_prompt"),
        ("hi", {"modle": "m"}, "modle"),
    ],
)
def test_a_bad_option_is_named(prompt, options, param):
    with pytest.raises(InvalidInput) as raised:
        check(prompt, {"agent": "pi"} | options)
    assert raised.value.param == param


def redaction(secret):
    secrets = Secrets()
    secrets.add(secret)
    return Redaction(secrets)


@given(st.lists(st.sampled_from(["ab", "abab", "c", "abc", "a", "b", " "])))
def test_a_secret_is_hidden_however_the_text_is_cut(pieces):
    rule = redaction("abababc")
    shown = [each for event in (*map(Text, pieces), Finished("completed")) for each in rule.apply(event)]
    assert "".join(event.text for event in shown[:-1]) == "".join(pieces).replace("abababc", "[redacted]")


def test_a_secret_is_hidden_in_arguments_and_errors_but_states_stay():
    rule = redaction("failed")
    assert rule.apply(ToolCall("1", "t", {"a": [{"b": "failed"}]})) == [
        ToolCall("1", "t", {"a": [{"b": "[redacted]"}]})
    ]
    assert rule.apply(Finished.failed("it failed")) == [Finished.failed("it [redacted]")]
