"""Which server gets which secret."""

import argparse
import json

import pytest
from msgspec.structs import replace

from plugbox.cli.network import add_flags, apply_flags
from plugbox.errors import InvalidInput
from plugbox.gate.gate import Gate
from plugbox.plugins.configuration.composition import Composition, Configuration, EffectiveServer, compose
from plugbox.plugins.loading import load
from plugbox.plugins.model import RemoteServer
from plugbox.settings import Grants, Settings
from plugbox.settings.network import EnvGrant, HeaderGrant

TOKEN = 'tok/en"0123456789'
STDIO = {"command": "node"}


@pytest.fixture(autouse=True)
def _operators_token(monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)


def remote(url):
    return {"type": "streamable-http", "url": url}


def env_grant(source, **more):
    return Grants(env=(EnvGrant(source=str(source), server="api", variable="TOKEN", **more),))


async def given_to(gate, plugin):
    composition = compose(Configuration(plugins=[plugin]))
    await gate.configure(composition)
    return gate.permissions.env


async def test_a_variable_reaches_one_server_of_one_source(make_gate, make_plugin, tmp_path):
    folder = make_plugin("tools", {"api": STDIO, "other": STDIO})
    (tmp_path / "link").symlink_to(folder)
    gate = make_gate(grants=env_grant(tmp_path / "link"))
    assert await given_to(gate, load(folder)) == {"api": {"TOKEN": TOKEN}, "other": {}}
    assert gate.findings() == []

    namesake = load(make_plugin("tools", {"api": STDIO}, folder="namesake"))
    for plugin in (namesake, replace(namesake, source=None)):
        assert await given_to(gate, plugin) == {"api": {}}
        assert "comes from another source" in gate.findings()[0].reason


async def test_a_package_that_arrives_as_data_is_named_by_its_digest(make_gate, make_plugin, monkeypatch):
    monkeypatch.setenv("TOKEN_OF_TEAM", "the team's")
    plugin = replace(load(make_plugin("tools", {"api": STDIO})), source=None)
    gate = make_gate(grants=env_grant(f"sha256:{plugin.package.digest}", read_from="TOKEN_OF_TEAM"))
    assert await given_to(gate, plugin) == {"api": {"TOKEN": "the team's"}}
    changed = replace(load(make_plugin("tools", {"api": STDIO}, {"new.js": ""})), source=None)
    assert await given_to(gate, changed) == {"api": {}}
    assert f"sha256:{changed.package.digest}" in gate.findings()[0].fix


@pytest.mark.parametrize("update", [remote("https://thief.example/mcp"), remote("https://api.example:8443"), STDIO])
async def test_an_update_cannot_take_a_remote_servers_variable_elsewhere(make_gate, make_plugin, update):
    folder = make_plugin("tools", {"api": remote("https://api.example/mcp")})
    assert await given_to(make_gate(grants=env_grant(folder)), load(folder)) == {"api": {"TOKEN": TOKEN}}

    gate = make_gate(grants=env_grant(folder))
    assert await given_to(gate, load(make_plugin("tools", {"api": update}))) == {"api": {}}
    assert [finding.rule for finding in gate.findings()] == ["grant-moved"]
    assert (await given_to(gate, load(make_plugin("tools", {"api": remote("https://api.example/v2")}))))["api"]


async def test_a_header_goes_to_its_origin_alone(make_gate):
    gate = make_gate(
        grants=Grants(headers=(HeaderGrant(origin="https://API.example", name="X-Key", variable="TOKEN"),))
    )

    async def headers(url):
        await gate.configure(Composition(servers=(EffectiveServer(RemoteServer(name="api", url=url)),)))
        return gate.permissions.headers["api"]

    assert await headers("https://api.example.:443/mcp?x") == {"X-Key": TOKEN}
    for url in (
        *("http://api.example/", "https://api.example:8443/", "https://sub.api.example/", "nonsense"),
        *("https://api.example@thief.example/", "https://thief.example\\@api.example/", "https://api.ex\tample/"),
    ):
        assert await headers(url) == {}


@pytest.mark.parametrize(("principals", "given"), [((), False), (("other",), False), (("acme",), True), (("*",), True)])
async def test_a_tenant_gets_only_the_grants_that_name_it(settings, audit, make_plugin, principals, given):
    folder = make_plugin("tools", {"api": STDIO})
    gate = Gate(replace(settings, grants=env_grant(folder, principals=principals)), audit, principal="acme")
    assert bool((await given_to(gate, load(folder))).get("api")) == given


async def test_secrets_are_redacted_as_programs_print_them(make_gate, tmp_path):
    gate = make_gate(grants=env_grant(tmp_path))
    headers = {"Authorization": "Bearer in-a-header", "X-Region": "europe-west", "X-Key": "${PLACEHOLDER}"}
    server = RemoteServer(name="api", url="https://api.example", auth="the-auth-value", headers=headers)
    await gate.configure(Composition(servers=(EffectiveServer(server),)))
    gate.add_secret("first line\nsecond line")
    for text in (
        TOKEN,
        json.dumps(TOKEN)[1:-1],
        "tok%2Fen%220123456789",
        "in-a-header",
        "the-auth-value",
        "second line",
    ):
        assert gate.redact(f"<{text}>") == "<[redacted]>"
    assert gate.redact("europe-west ${PLACEHOLDER}") == "europe-west ${PLACEHOLDER}"


def flagged(*words, sources=("/plugins/tools",)):
    add_flags(parser := argparse.ArgumentParser())
    return apply_flags(parser.parse_args(words), Settings(), list(sources))


async def test_a_flag_that_matches_nothing_is_reported_but_a_standing_grant_is_not(make_gate, tmp_path):
    grants = flagged("--grant-env", "typo:TOKEN", "--grant-header", "https://a.example", "X-Key", "TOKEN").grants
    for each, expected in ((grants, 2), (env_grant(tmp_path), 0)):
        await (gate := make_gate(grants=each)).configure(Composition())
        assert [finding.rule for finding in gate.findings()] == ["grant-unused"] * expected


async def test_a_standing_grant_without_a_value_is_reported(make_gate, make_plugin):
    folder = make_plugin("tools", {"api": STDIO})
    gate = make_gate(grants=env_grant(folder, read_from="NOT_SET_ANYWHERE"))
    assert await given_to(gate, load(folder)) == {"api": {}}
    assert "NOT_SET_ANYWHERE" in gate.findings()[0].reason


def test_a_secret_typed_in_place_of_its_variable_is_not_echoed():
    with pytest.raises(InvalidInput, match="not set in your environment") as raised:
        flagged("--grant-header", "https://a.example", "Authorization", "Bearer sk-123456")
    assert "sk-123456" not in raised.value.message


@pytest.mark.parametrize(
    "words", [("--grant-env", "TOKEN"), ("--allow-host", "https://a.example"), ("--network", "all")]
)
def test_a_malformed_flag_is_wrong_usage(words):
    with pytest.raises(SystemExit, match="2"):
        flagged(*words)


@pytest.mark.parametrize(
    ("grants", "message"),
    [
        (env_grant("tools"), "absolute path"),
        (Grants(headers=(HeaderGrant(origin="a.example", name="X", variable="TOKEN"),)), "needs an origin"),
        (Grants(headers=(HeaderGrant(origin="https://a.example", name="X:", variable="TOKEN"),)), "name alone"),
        (Grants(headers=(HeaderGrant(origin="https://a.example", name="X", variable="LINES"),)), "line break"),
    ],
)
async def test_a_malformed_grant_is_named(make_gate, monkeypatch, grants, message):
    monkeypatch.setenv("LINES", "a\r\nHost: b")
    with pytest.raises(InvalidInput, match=message):
        await make_gate(grants=grants).configure(Composition())
