import pytest

from plugbox.errors import FileTooLarge, PluginInvalid, UnsupportedPluginSchema
from plugbox.plugins.formats.manifest import MANIFEST_SCHEMA
from tests.support.packages import STDIO, Link, as_bytes, manifest, names, paths, skill, whole, write

BAD_NAMES = ["", 7, None, "a" * 65, "Demo", "my_demo", "-a", "a-", ".a", "a.", "a--b", "a..b", "a\n", "é"]
FATAL = [
    "not json",
    "",
    [manifest()],
    {"name": "demo"},
    {"$schema": MANIFEST_SCHEMA},
    manifest(**{"$schema": 1}),
    manifest(keywords="a"),
    manifest(keywords=["a", 1]),
    manifest(description=1),
    manifest(version=None),
    manifest(author="Ada"),
    manifest(author={"name": "Ada", "phone": "1"}),
    manifest(author={"name": 1}),
    *(manifest(name=name) for name in BAD_NAMES),
]


@pytest.mark.parametrize("document", FATAL, ids=str)
def test_an_invalid_manifest_rejects_the_plugin_with_its_place(loaded, document):
    with pytest.raises(PluginInvalid) as refusal:
        loaded(whole({"plugin.json": document}), strict=document == {"name": "demo"})
    assert refusal.value.detail["path"] == "plugin.json"
    assert all(refusal.value.detail[key] for key in ("reason", "line", "rule", "fix"))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"name": "a" * 64},
        {"name": "acme.tools-2"},
        {"version": "banana", "homepage": "?", "license": "mine", "author": {"email": "no", "url": "no"}},
        {"extensions": {"com.example": {"any": [1, None]}}},
        {"extensions": {"plain": {}}},
    ],
    ids=str,
)
def test_a_valid_manifest_alone_loads_with_nothing_reported(loaded, fields):
    plugin = loaded({"plugin.json": manifest(**fields)}, strict=True)
    assert (plugin.manifest, plugin.skipped, plugin.warnings) == (manifest(**fields), (), ())


@pytest.mark.parametrize("schema", [MANIFEST_SCHEMA.replace("1.0.0", "9.0.0"), MANIFEST_SCHEMA.replace("ps:", "p:")])
def test_another_schema_is_named_beside_the_supported_one(loaded, schema):
    with pytest.raises(UnsupportedPluginSchema) as refusal:
        loaded({"plugin.json": manifest(**{"$schema": schema})})
    assert schema in refusal.value.message
    assert refusal.value.detail["supported"] == [MANIFEST_SCHEMA]


@pytest.mark.parametrize(
    "files", [whole({"plugin.json": None}), {"inner/plugin.json": manifest()}, {"plugin.json/": ""}]
)
def test_a_package_needs_a_manifest_file_at_its_root(loaded, files):
    with pytest.raises(PluginInvalid, match=r"^plugin\.json"):
        loaded(files, strict="mcp.json" in files)


def test_a_manifest_outside_the_root_rejects_the_plugin(loaded, tmp_path):
    write(tmp_path, {"other.json": manifest()})
    with pytest.raises(PluginInvalid, match="outside"):
        loaded({"plugin.json": Link("../other.json"), ".claude-plugin/plugin.json": {"name": "other"}})


def test_unknown_fields_are_each_reported_and_mean_nothing(loaded):
    document = manifest(skills="./more", agents=[], mcpServers={"inline": STDIO}, **{"a/b": 1})
    plugin = loaded(whole({"plugin.json": document, "more/other/SKILL.md": skill("other")}))
    assert [(it.path, it.line) for it in plugin.skipped] == [
        ("plugin.json#/skills", 4),
        ("plugin.json#/agents", 5),
        ("plugin.json#/mcpServers", 6),
        ("plugin.json#/a~1b", 12),
    ]
    assert (plugin.manifest, names(plugin.skills), names(plugin.mcp_servers)) == (manifest(), ["good"], ["good"])


def test_extensions_that_are_no_object_are_reported(loaded):
    plugin = loaded({"plugin.json": manifest(extensions=[])})
    assert (paths(plugin.skipped), plugin.manifest) == (["plugin.json#/extensions"], manifest())


def test_a_namespace_that_is_no_object_loads_with_a_warning(loaded):
    assert paths(loaded(whole({"plugin.json": manifest(extensions={"a.b": 1})})).warnings) == [
        "plugin.json#/extensions/a.b"
    ]


def test_client_manifests_override_nothing(loaded):
    others = {f"{folder}/plugin.json": {"name": "other"} for folder in (".claude-plugin", ".codex-plugin", ".plugin")}
    plugin = loaded(whole(others))
    assert (plugin.name, plugin.layout, plugin.warnings) == ("demo", "agent-plugins", ())


def test_files_saved_on_windows_load_like_clean_ones(loaded):
    files = whole({"plugin.json": manifest(description="Заметки"), "skills/good/SKILL.md": skill("good", "メモ")})
    plugin = loaded({path: b"\xef\xbb\xbf" + as_bytes(it).replace(b"\n", b"\r\n") for path, it in files.items()})
    assert (plugin.manifest["description"], plugin.skills[0].description) == ("Заметки", "メモ")
    assert (names(plugin.mcp_servers), plugin.skipped, plugin.warnings) == (["good"], (), ())


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ('{\n"a": 1,\n"b": 2,\n}', 3, "trailing comma"),
        ('{\r\n"a": [1,\r\n]}', 2, "trailing comma"),
        ('{\n// why\n"a": 1}', 2, "comment"),
        ("{\n\n'a': 1}", 3, "double quotes"),
        ('{"NaN":\nNaN}', 2, "NaN"),
        ('{\n"a": "é"}'.encode("latin-1"), 2, "UTF-8"),
        ("{}".encode("utf-16"), 1, "UTF-8"),
        ("{}".encode("utf-16-le"), 1, "UTF-8"),
        ('{"a": "\\ud800"}', None, "surrogate"),
        ("[" * 65 + "]" * 65, None, "64 levels"),
        ("[" * 1_000_000, None, "64 levels"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_forbidden_form_is_refused_with_its_line_and_cause(loaded, text, line, cause):
    with pytest.raises(PluginInvalid, match=cause) as refusal:
        loaded({"plugin.json": text})
    assert refusal.value.detail.get("line") == line


def test_a_repeated_key_is_reported(loaded):
    plugin = loaded({"plugin.json": f'{{"$schema": "{MANIFEST_SCHEMA}",\n"name": "a",\n"name": "b"}}'}, strict=True)
    assert (plugin.name, [(it.path, it.line) for it in plugin.warnings]) == ("b", [("plugin.json#/name", 3)])


def test_an_oversized_manifest_is_refused_with_the_limit(loaded):
    with pytest.raises(FileTooLarge) as refusal:
        loaded({"plugin.json": manifest(description="x" * (1 << 20))})
    assert refusal.value.detail["max_bytes"] == 1 << 20
