"""The loader beside the two official schemas, and on public packages."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from plugbox import Settings
from plugbox.errors import PluginInvalid, UnsupportedPluginSchema
from plugbox.plugins.formats.manifest import METADATA_FIELDS
from plugbox.plugins.loading import load, load_files
from tests.support.needs import shared
from tests.support.packages import HTTP, STDIO, listed, manifest, mcp, paths, whole

quick = settings(max_examples=300)
KEYS = st.sampled_from(["name", "url", "PLUGIN_ROOT", "other"])
ODD = st.sampled_from([None, 1, True, [], [1], ["a"], {}]) | st.dictionaries(KEYS, st.sampled_from(["a", 1, {}]))


@pytest.fixture(scope="module")
def schemas():
    files = {name: shared(f"spec/{name}.schema.json") for name in ("plugin", "mcp")}
    return {name: Draft202012Validator(json.loads(file.read_text())) for name, file in files.items()}


@quick
@given(
    st.dictionaries(st.sampled_from(["$schema", "name", *METADATA_FIELDS]), ODD | st.text("a1-.A_"), max_size=2),
    st.sampled_from([None, None, None, "name", "$schema"]),
)
def test_the_loader_accepts_the_manifests_that_the_schema_does(schemas, fields, dropped):
    document = {field: value for field, value in manifest(**fields).items() if field != dropped}
    try:
        accepted = bool(load_files(listed({"plugin.json": document})))
    except (PluginInvalid, UnsupportedPluginSchema):
        accepted = False
    assert accepted == schemas["plugin"].is_valid(document)


# Each text keeps the rules that only the specification's prose has, so here the two must agree.
TEXTS = {
    "type": ["stdio", "sse", "streamable-http", "http"],
    "command": ["node", "./a", ""],
    "cwd": ["./a", "a", ".", "${PLUGIN_ROOT}", "${PLUGIN_DATA}/a", "${PLUGIN_DATA}a"],
    "url": ["https://example.com", ""],
    **{field: ["a"] for field in ("args", "env", "headers", "other")},
}
MEMBERS = st.one_of(st.tuples(st.just(field), st.sampled_from(texts) | ODD) for field, texts in TEXTS.items())


@quick
@given(st.sampled_from([STDIO, HTTP, {}]), st.lists(MEMBERS, max_size=2))
def test_the_loader_accepts_the_servers_that_the_schema_does(schemas, base, members):
    document = mcp(one=base | dict(members))
    assert bool(load_files(listed(whole({"mcp.json": document}))).mcp_servers) == schemas["mcp"].is_valid(document)


def test_each_public_package_gives_what_it_declares(home):
    folder = shared("cases/real")
    rows = [[cell.strip() for cell in line.split("|")] for line in (folder / "README.md").read_text().splitlines()]
    rows = [row for row in rows if len(row) == 11 and (folder / row[1]).is_dir()]
    assert len(rows) == 25
    for _, name, _, _, _, _, layout, skills, servers, note, _ in rows:
        if note.startswith("INVALID") or layout == "claude":
            with pytest.raises(PluginInvalid):
                load(folder / name, strict=True, settings=Settings(home=home))
        plugin = load(folder / name, settings=Settings(home=home))
        assert (plugin.layout, len(plugin.skills)) == ("copilot" if note.startswith("INVALID") else layout, int(skills))
        # These copies lack the agents that one manifest names.
        assert paths(plugin.skipped) == ["plugin.json#/agents"] * ("`agents`" in note)
        assert [f"1 {server.transport}" for server in plugin.mcp_servers] == [servers] * (servers != "none")
