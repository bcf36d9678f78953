import json

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from msgspec.structs import replace

from plugbox import Configuration, Limits, compose, compose_lists, parse_configuration, read_configuration
from plugbox.errors import FileTooLarge, InvalidInput, PlugboxError, PluginConflict, PluginInvalid
from plugbox.plugins.configuration.export import export_plugin
from plugbox.plugins.configuration.objects import plugin_object, skill_object
from plugbox.plugins.formats.manifest import derived_name, is_plugin_name
from plugbox.plugins.packages.filelist import file_list, read_file_list
from plugbox.plugins.packages.store import Store
from tests.support.packages import HTTP, contents, listed, manifest, mcp, names, paths, skill, whole, write, zipped

quick = examples(max_examples=150)
URL = "https://example.com/mcp"
PLUGIN = {"files": listed(whole())}
OTHER = {"files": listed(whole({"plugin.json": manifest(name="other")}))}


def parse(store=None, **value):
    return parse_configuration(value, limits=Limits(), store=store)


def own(name, **files):
    return {"name": name, "files": listed({"SKILL.md": skill(name), **files})}


@pytest.mark.parametrize(("servers", "tools"), [("mcpServers", "disabledTools"), ("mcp_servers", "disabled_tools")])
def test_a_whole_harness_composes_to_what_is_enabled(servers, tools):
    harness = {
        "id": "chrn_1",
        "base": "codex",
        "maxStep": None,
        servers: [{"name": "on", "url": URL, "auth": None}, {"name": "good", "url": URL, "enabled": False}],
        tools: ["good/x"],
        "skills": [own("mine"), own("good") | {"enabled": False}],
        "plugins": [{"files": listed(whole({"skills/bad/SKILL.md": "", ".env": "kept"}))}, OTHER | {"enabled": False}],
        "network": {"policy": "allowlist", "allowHosts": ["example.com"]},
    }
    composed = compose(parse(**harness))
    assert [(it.spec.name, it.plugin and it.plugin.name) for it in composed.servers] == [("on", None), ("good", "demo")]
    assert (names(composed.plugins), names(composed.skills)) == (["demo"], ["mine", "good"])
    assert (composed.disabled_tools, composed.network.allow_hosts) == ({"good/x"}, ("example.com",))
    assert [(it.plugin, it.path) for it in composed.skipped] == [("demo", "skills/bad")]
    assert contents(composed.plugins[0].package)[".env"] == b"kept"


@pytest.mark.parametrize(
    ("value", "detail"),
    [
        (
            {"plugins": [PLUGIN], "mcpServers": [{"name": "good", "url": URL}]},
            ["mcp_server", "good", ["harness", "demo"]],
        ),
        ({"plugins": [PLUGIN], "skills": [own("good")]}, ["skill", "good", ["harness", "demo"]]),
        ({"plugins": [PLUGIN, OTHER]}, ["mcp_server", "good", ["demo", "other"]]),
        ({"plugins": [PLUGIN, PLUGIN | {"enabled": False}]}, ["plugin", "demo", ["demo", "demo"]]),
        ({"skills": [own("a"), own("a")]}, ["skill", "a", ["harness", "harness"]]),
    ],
)
def test_a_shared_name_is_a_conflict(value, detail):
    with pytest.raises(PluginConflict) as refusal:
        compose(parse(**value))
    assert refusal.value.detail == dict(zip(["component", "name", "between"], detail, strict=True))


@pytest.mark.parametrize(
    ("field", "entry"),
    [
        ("plugins", "/etc"),
        ("plugins", PLUGIN | {"enabled": "no"}),
        ("skills", "/etc"),
        ("skills", {"name": "a", "files": listed({"notes.md": ""})}),
        ("skills", own("a", **{"../x": ""})),
        ("skills", own("a") | {"name": "../a"}),
        ("mcpServers", {"name": "a"}),
        ("mcpServers", {"name": "a", "transport": "stdio", "command": "sh"}),
        ("mcpServers", {"name": "a", "url": "file:///etc"}),
        ("mcpServers", {"name": "a", "url": "https://ada:hunter2@example.com"}),
        ("mcpServers", {"name": "a", "url": URL, "auth": "hunter2\n"}),
        ("disabledTools", 1),
    ],
)
def test_a_bad_entry_is_refused_with_its_place_and_without_its_secret(field, entry):
    with pytest.raises(InvalidInput) as refusal:
        parse(**{field: [entry]})
    assert refusal.value.param == f"{field}.0"
    assert "hunter2" not in str(refusal.value.envelope())


def test_a_misspelt_field_is_refused():
    with pytest.raises(InvalidInput, match="disabledTools"):
        parse(**{"disabled-tools": ["x"]})


@pytest.mark.parametrize(
    "entry",
    [
        {},
        {"files": []},
        PLUGIN | {"name": "renamed"},
        {"files": listed({".claude-plugin/plugin.json": {"name": "demo"}})},
        *(
            {"files": [*PLUGIN["files"], {"path": path, "content": ""}]}
            for path in (
                "../x",
                "/x",
                "a/../b",
                "a/",
                "",
                "a//b",
                "a\\b",
                "a\0",
                "x" * 256,
                "mcp.json",
                "skills",
                "\ud800",
            )
        ),
        *(
            {"files": [*PLUGIN["files"], {"path": "x", **content}]}
            for content in ({}, {"content": 1}, {"content_b64": "a!=="}, {"content": "\ud800"})
        ),
    ],
)
def test_a_bad_package_is_plugin_invalid(settings, entry):
    with pytest.raises(PluginInvalid) as refusal:
        parse(Store(settings), plugins=[entry])
    assert {"path", "reason"} <= refusal.value.detail.keys()
    assert json.dumps(refusal.value.envelope(), ensure_ascii=False).encode()
    assert not any(settings.home.iterdir())


def test_an_oversized_package_is_refused():
    with pytest.raises(FileTooLarge) as refusal:
        parse_configuration({"plugins": [PLUGIN]}, limits=Limits(package_bytes=100))
    assert refusal.value.detail["max_bytes"] == 100


@quick
@given(st.dictionaries(st.text("ab é", min_size=1), st.binary() | st.text().map(str.encode), max_size=3))
def test_a_file_list_keeps_every_byte(files):
    sent = json.loads(json.dumps(file_list(read_file_list(listed(files), Limits()))))
    assert contents(read_file_list(sent, Limits())) == files


WORDS = st.sampled_from(["name", "files", "path", "content", "blob", "url", "enabled", "plugin", "headers", "\ud800"])
JSON = st.recursive(
    st.sampled_from([None, True, 1 << 70, "stdio", "demo", URL]) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@quick
@given(st.sampled_from(["plugins", "skills", "mcp_servers"]), st.lists(JSON, min_size=1, max_size=2))
def test_any_json_is_taken_or_gets_a_clear_error(field, entries):
    composed = compose_lists(**{field: entries}, limits=Limits())
    try:
        assert len(getattr(parse(**{field: entries}), field)) == len(entries)
    except PlugboxError as error:
        assert error.status < 500 and composed.skipped


def test_a_blob_stands_for_its_package_and_derived_fields_are_recomputed(settings):
    first = parse(Store(settings), plugins=[PLUGIN], skills=[own("a")])
    read = plugin_object(first.plugins[0], blob=True)
    again = parse(
        Store(settings), plugins=[read | {"mcpServers": []}], skills=[skill_object(first.skills[0], blob=True)]
    )
    assert plugin_object(again.plugins[0], blob=True) == read
    assert contents(again.plugins[0].package) == contents(first.plugins[0].package)
    assert again.skills[0].description == "Does one thing."


@pytest.mark.parametrize("blob", ["0" * 64, "../../etc/passwd"])
def test_an_unknown_blob_asks_for_the_package_again(settings, blob):
    with pytest.raises(PluginInvalid, match="send the package again"):
        parse(Store(settings), plugins=[{"blob": blob}])


def test_a_package_that_comes_again_is_loaded_once_while_it_is_stored(settings):
    store = Store(settings)
    [first], [second] = (parse(store, plugins=[PLUGIN | {"enabled": it}]).plugins for it in (True, False))
    assert first.package is second.package and (first.enabled, second.enabled) == (True, False)
    store.collect([], grace_seconds=0)
    assert contents(parse(store, plugins=[PLUGIN]).plugins[0].package).keys() == whole().keys()


def test_an_own_skill_with_faulty_frontmatter_loads_with_a_warning():
    composed = compose(parse(skills=[{"name": "plain", "content": "Just do it."}]))
    assert (names(composed.skills), paths(composed.warnings)) == (["plain"], ["skills/plain"])


def test_a_file_names_sources_relative_to_itself(tmp_path, settings):
    write(tmp_path / "a", {".claude-plugin/plugin.json": {"name": "a"}})
    zipped(tmp_path / "b.zip", {"plugin.json": manifest(name="b")})
    value = {"plugins": ["a", "./b.zip", PLUGIN], "skills": ["mine"]}
    write(tmp_path, {"mine/SKILL.md": skill("mine"), "config.json": "\ufeff" + json.dumps(value)})
    configuration = read_configuration(tmp_path / "config.json", settings)
    assert [it.source for it in configuration.plugins] == [f"{tmp_path}/a", f"{tmp_path}/b.zip", None]
    assert names(configuration.skills) == ["mine"]
    with pytest.raises(PluginInvalid, match=r"plugins\.0"):
        read_configuration(tmp_path / "config.json", settings, strict=True)


@pytest.mark.parametrize("text", ['{\n"plugins": [],\n}', '{"disabledTools": ["a"],\n"disabledTools": []}'])
def test_a_faulty_file_is_refused_with_its_line(tmp_path, settings, text):
    with pytest.raises(InvalidInput, match="line 2"):
        read_configuration(write(tmp_path, {"config.json": text}) / "config.json", settings)


def test_a_gateways_lists_are_taken_as_given(settings):
    stdio = {"transport": "stdio", "command": "./run", "args": [], "env": {}, "cwd": "", "plugin": "demo"}
    composed = compose_lists(
        plugins=[{"name": "demo", "files": listed(whole({"run": "x", "mcp.json": mcp(dropped=HTTP)}))}, {"name": "no"}],
        mcp_servers=[
            stdio | {"name": "listed"},
            stdio | {"name": "escapes", "cwd": "./.."},
            stdio | {"name": "orphan", "plugin": "no"},
            {"name": "remote", "url": URL, "transport": "sse", "auth": "token"},
            {"name": "remote", "url": URL},
        ],
        skills=[
            own("good") | {"plugin": "demo"},
            {"name": "text", "files": None, "content": skill("text")},
            own("hidden"),
            own("up", **{"../x": ""}),
        ],
        suppressed_skills=["hidden"],
        limits=Limits(),
        store=Store(settings),
    )
    [plugin] = composed.plugins
    assert [(it.spec.name, it.plugin) for it in composed.servers] == [("listed", plugin), ("remote", None)]
    assert plugin.package.by_path["run"].executable and contents(plugin.package)["run"] == b"x"
    assert [(it.folder, it.package is plugin.package) for it in composed.skills] == [("skills/good", True), ("", False)]
    skipped = ["plugins/no", "mcp_servers/escapes", "mcp_servers/orphan", "mcp_servers/remote", "skills/up"]
    assert paths(composed.skipped) == skipped


def test_an_export_has_the_own_parts_and_no_credential():
    servers = [
        {"name": "a/b", "url": f"{URL}?k=hunter2", "auth": "hunter2", "headers": {"K": "hunter2"}},
        {"name": "old", "url": URL, "transport": "sse"},
        {"name": "off", "url": URL, "enabled": False},
    ]
    skills = [own("mine", **{"data/x": b"\0\xff"}), own("off") | {"enabled": False}]
    exported = export_plugin(parse(mcpServers=servers, skills=skills, plugins=[PLUGIN]), name="My Agent (v2)")
    files = contents(exported.package)
    assert list(files) == ["mcp.json", "plugin.json", "skills/mine/SKILL.md", "skills/mine/data/x"]
    assert json.loads(files["mcp.json"]) == mcp(**{"a/b": HTTP}, old=HTTP | {"type": "sse"})
    assert paths(exported.skipped) == ["mcp.json#/mcpServers/a~1b"] * 3
    value = plugin_object(exported, files=True)
    assert "hunter2" not in json.dumps(value)
    [installed] = parse(plugins=[value]).plugins
    assert (installed.name, installed.skipped, contents(installed.package)) == ("my-agent-v2", (), files)


def test_an_empty_harness_exports_a_manifest_named_for_its_id():
    exported = export_plugin(replace(parse(), disabled_tools=["x"]), name="助手", fallback_name="chrn_1")
    assert (exported.name, paths(exported.package.files)) == ("chrn-1", ["plugin.json"])


@quick
@given(st.text("aZ1.-_ é", max_size=90))
def test_a_derived_name_is_valid(text):
    assert is_plugin_name(derived_name(text)) == any(letter in text for letter in "aZ1")


def test_a_derived_name_does_not_depend_on_how_accents_are_stored():
    assert derived_name("Cafe\u0301 1") == derived_name("Caf\xe9 1") == "caf-1"


@pytest.mark.parametrize(
    "fields", [{"disabled_tools": "add"}, {"plugins": ["a/folder"]}, {"mcp_servers": [{}]}, {"network": "none"}]
)
def test_a_configuration_of_the_wrong_types_is_refused(fields):
    with pytest.raises(InvalidInput, match=next(iter(fields))):
        Configuration(**fields)
