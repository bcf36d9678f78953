import json
import random
from contextlib import suppress

import pytest

from plugbox.errors import PlugboxError, PluginInvalid
from plugbox.plugins.configuration.objects import plugin_object
from plugbox.plugins.formats.placeholders import Places, fill_remote, launch_server
from plugbox.plugins.installed.installation import with_preferences
from plugbox.plugins.loading import load, load_files
from plugbox.plugins.model import OAuthClient, Preferences, RemoteServer, StdioServer
from tests.support.packages import as_bytes, contents, listed, manifest, names, paths, skill, write, zipped

MANIFEST = ".claude-plugin/plugin.json"
SERVERS = {
    "local": {
        "command": "${CLAUDE_PLUGIN_ROOT}/run",
        "args": ["${CLAUDE_PLUGIN_DATA}/db"],
        "env": {"PLUGIN_ROOT": "${CLAUDE_PLUGIN_ROOT}", "K": "${KEY:-none}"},
        "cwd": ".",
    },
    "remote": {"type": "http", "url": "https://example.com", "timeout": 5},
    "bare": {"url": "https://example.com"},
}


@pytest.mark.parametrize(
    "files",
    [
        {MANIFEST: {"name": "demo"}, ".mcp.json": SERVERS},
        {MANIFEST: {"name": "demo"}, ".mcp.json": {"mcpServers": SERVERS}},
        {MANIFEST: {"name": "demo", "mcpServers": SERVERS}},
        {MANIFEST: {"name": "demo", "mcpServers": "./.mcp.json"}, ".mcp.json": SERVERS},
        {MANIFEST: {"name": "demo", "mcpServers": ["./a/b.json"]}, "a/b.json": SERVERS},
        {".plugin/plugin.json": {"name": "demo"}, ".mcp.json": SERVERS},
        {"plugin.json": {"name": "no"}, MANIFEST: {"name": "demo"}, ".plugin/plugin.json": {}, ".mcp.json": SERVERS},
    ],
)
def test_each_spelling_gives_the_same_plugin(loaded, files):
    plugin = loaded(files | {"run": "x"})
    assert (plugin.layout, plugin.manifest, plugin.skipped) == ("claude", manifest(), ())
    assert plugin.mcp_servers == (
        StdioServer(name="local", command="./run", args=("${PLUGIN_DATA}/db",), env={"K": "${KEY:-none}"}, cwd="./."),
        RemoteServer(name="remote", url="https://example.com"),
        RemoteServer(name="bare", url="https://example.com"),
    )
    converted, ignored = plugin.warnings
    assert "converted" in converted.reason and "timeout" in ignored.reason
    assert contents(plugin.package) == {path: as_bytes(it) for path, it in (files | {"run": "x"}).items()}


def test_strict_takes_agent_plugins_only(loaded):
    with pytest.raises(PluginInvalid, match="not Agent Plugins"):
        loaded({MANIFEST: {"name": "demo"}}, strict=True)


@pytest.mark.parametrize("root", [manifest(name="BAD"), "{"])
def test_a_broken_root_manifest_is_not_passed_over(loaded, root):
    with pytest.raises(PluginInvalid, match=r"^plugin\.json"):
        loaded({"plugin.json": root, MANIFEST: {"name": "demo"}})


def test_the_manifest_is_brought_within_agent_plugins(loaded):
    plugin = loaded({MANIFEST: {"name": "My_Tools", "author": "Ada", "version": "1", "category": "x"}})
    assert plugin.manifest == manifest(name="my-tools", version="1")
    assert (plugin.skipped, paths(plugin.warnings)[1:3]) == ((), [f"{MANIFEST}#/name", f"{MANIFEST}#/author"])


def test_the_manifest_can_name_more_skills(loaded):
    files = {f"{folder}/SKILL.md": skill(folder[-1]) for folder in ("skills/a", "more/b", "more/a", "c")}
    plugin = loaded({MANIFEST: {"name": "demo", "skills": ["./skills/a", "./more/", "./c", "../x"]}, **files})
    assert [it.folder for it in plugin.skills] == ["skills/a", "more/b", "c"]
    assert paths(plugin.skipped) == [f"{MANIFEST}#/skills", "more/a"]


def test_the_rules_for_servers_still_hold(loaded):
    servers = {"up": {"command": "${CLAUDE_PLUGIN_ROOT}/../x"}, "ws": {"type": "ws"}, "odd": 1, "ok": {"command": "x"}}
    plugin = loaded({MANIFEST: {"name": "demo"}, ".mcp.json": servers})
    assert (names(plugin.mcp_servers), paths(plugin.skipped)) == (["ok"], [f".mcp.json#/{it}" for it in servers][:3])


PLACES = Places(root="/r", data="/d", project="/workspace", home="/h")
NAMED = {MANIFEST: {"name": "demo"}}


def launched(plugin, **secrets):
    return launch_server(plugin.mcp_servers[0], plugin, PLACES, secrets)


@pytest.mark.parametrize(
    ("path", "servers", "layout"),
    [
        (".codex-plugin/plugin.json", ".mcp.json", "codex"),
        (".cursor-plugin/plugin.json", "mcp.json", "cursor"),
        (".github/plugin/plugin.json", ".github/mcp.json", "copilot"),
        ("plugin.json", ".mcp.json", "copilot"),
    ],
)
def test_the_other_clients_layouts_load_unless_strict(loaded, path, servers, layout):
    fields = {"name": "demo", "skills": "./skills/", "agents": "team/*.agent.md", "interface": {}, "category": "x"}
    files = {path: fields, "skills/a/SKILL.md": skill("a"), "team/b.agent.md": "Be b."}
    plugin = loaded(files | {servers: {"mcpServers": {"s": {"type": "local", "command": "x", "tools": ["*"]}}}})
    assert (plugin.layout, plugin.skipped, paths(plugin.warnings)) == (layout, (), [path])
    assert names((*plugin.skills, *plugin.agents, *plugin.mcp_servers)) == ["a", "b", "s"]
    with pytest.raises(PluginInvalid):
        loaded({}, strict=True)


@pytest.mark.parametrize(
    ("text", "description", "warns"),
    [
        (skill("tidy", "Tidies files. Use for: notes, logs"), "Tidies files. Use for: notes, logs", True),
        (skill("tidy", ">\n  Tidies.", "argument-hint: [file] [mode]\n"), "Tidies.", True),
        ("---\ndescription: Tidies.\n---\n", "Tidies.", True),
        (skill("acme-tidy", "Tidies."), "Tidies.", True),
        (skill("Tidy Files", "Tidies."), "Tidies.", True),
        ("# Tidies\n\nThe steps.", "Tidies", True),
        (skill("tidy", "Tidies.", "user-invocable: true\n"), "Tidies.", False),
    ],
)
def test_a_skill_that_an_agent_could_use_loads(loaded, text, description, warns):
    plugin = loaded(NAMED | {"skills/tidy/SKILL.md": text})
    assert [(it.name, it.description, it.plugin) for it in plugin.skills] == [("tidy", description, "demo")]
    assert (plugin.skipped, len(plugin.warnings)) == ((), 1 + warns)


@pytest.mark.parametrize("files", [NAMED, {MANIFEST: {"name": "demo", "skills": ["./"]}}, {}])
def test_a_skill_at_the_root_is_the_plugins_one_skill(loaded, files):
    plugin = loaded(files | {"SKILL.md": skill("tidy")})
    assert (plugin.name, plugin.skipped) == ("demo" if files else "package", ())
    assert [(it.name, it.folder) for it in plugin.skills] == [("tidy", "")]


@pytest.mark.parametrize("files", [NAMED, {"plugin.json": manifest()}])
@pytest.mark.parametrize("value", ["true", "True # only by hand"])
def test_a_skill_can_be_for_the_user_alone(loaded, files, value):
    skills = {
        "skills/a/SKILL.md": skill("a", more=f"disable-model-invocation: {value}\n"),
        "skills/b/SKILL.md": skill("b"),
    }
    assert [it.disable_model_invocation for it in loaded(files | skills).skills] == [True, False]


def test_an_archive_without_a_manifest_keeps_its_folders(tmp_path, settings):
    for top, name in (("", "tools"), ("kit/", "kit")):
        plugin = load(zipped(tmp_path / "tools.zip", {f"{top}skills/a/SKILL.md": skill("a")}), settings=settings)
        assert (plugin.name, names(plugin.skills)) == (name, ["a"])


def test_a_marketplaces_one_entry_serves_as_the_manifest(loaded):
    entry = {"name": "kit", "source": "./", "strict": False, "skills": ["./skills/a"], "version": "2"}
    skills = {f"skills/{name}/SKILL.md": skill(name) for name in "ab"}
    plugin = loaded({".claude-plugin/marketplace.json": {"plugins": [entry]}, **skills})
    assert (plugin.manifest, names(plugin.skills)) == (manifest(name="kit", version="2"), ["a"])
    with pytest.raises(PluginInvalid, match="marketplace of 2 plugins"):
        loaded({".claude-plugin/marketplace.json": {"plugins": [entry, entry | {"name": "other"}]}})


def test_a_folder_gets_its_entry_from_the_marketplace_around_it(tmp_path, settings):
    entry = {"name": "go-lsp", "source": "./plugins/go", "strict": False, "lspServers": {"go": {"command": "gopls"}}}
    root = write(tmp_path / "m", {".claude-plugin/marketplace.json": {"plugins": [entry]}, "plugins/go/README.md": ""})
    plugin = load(root / "plugins/go", settings=settings)
    assert plugin.name == "go-lsp" and "LSP" in plugin.skipped[0].reason
    root.chmod(0o777)
    with pytest.raises(PluginInvalid, match=r"no plugin\.json"):
        load(root / "plugins/go", settings=settings)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("${SERVICE_URL:-http://127.0.0.1:8000/mcp}", "http://127.0.0.1:8000/mcp"),
        ("https://example.com/${AREA:-eu}/mcp?key=${KEY}", "https://example.com/eu/mcp?key=a%26b%2F"),
        ("http://intranet.example/mcp", "http://intranet.example/mcp"),
    ],
)
def test_a_url_gets_its_defaults_and_secrets_but_not_the_hosts_variables(loaded, monkeypatch, url, expected):
    monkeypatch.setenv("SERVICE_URL", "https://host.example")
    plugin = loaded(NAMED | {".mcp.json": {"s": {"url": url}}})
    assert fill_remote(plugin.mcp_servers[0], plugin, {"KEY": "a&b/"}).url == expected


@pytest.mark.parametrize("url", ["${URL}", "https://${TEAM}.example.com/mcp", "https://example.com${REST}"])
def test_no_secret_decides_a_servers_origin(loaded, url):
    plugin = loaded(NAMED | {".mcp.json": {"s": {"url": url}}})
    assert not plugin.mcp_servers and "--env" in plugin.skipped[0].fix


def test_a_server_starts_in_the_project_and_can_name_it(loaded):
    entry = {"command": "php", "args": ["artisan", "${CLAUDE_PROJECT_DIR}/a"], "env": {"P": "${CLAUDE_PROJECT_DIR:-.}"}}
    server, within = launched(loaded(NAMED | {".mcp.json": {"s": entry}}))
    assert (server.args, server.env["P"]) == (("artisan", "/workspace/a"), "/workspace")
    assert server.cwd == within == "/workspace"
    plugin = loaded({})
    assert launch_server(plugin.mcp_servers[0], plugin, PLACES, {}, shares_project=False)[0].cwd == "/r"
    server, within = launched(loaded({"artisan": "The package's own script."}))
    assert server.cwd == within == "/r"


def test_a_secret_reaches_the_command_line_only_when_asked(loaded, settings):
    plugin = loaded(NAMED | {".mcp.json": {"s": {"command": "x", "args": ["${DIR:-x}", "${KEY}"]}}})
    assert launched(plugin, DIR="secret", KEY="secret")[0].args == ("x", "${KEY}")
    assert all("--env" in it.fix and "--grant-env" not in it.fix for it in plugin.warnings[1:])
    configured = with_preferences(plugin, Preferences(env={"DIR": "d", "KEY": "k"}), settings)
    assert (launched(configured)[0].args, configured.warnings[1:]) == (("d", "k"), ())
    allowed = with_preferences(plugin, Preferences(secrets_in_args=True), settings)
    assert launched(allowed, KEY="secret")[0].args == ("x", "secret")


def test_a_remote_server_keeps_its_login_settings(loaded):
    oauth = {"clientId": "1.2", "callbackPort": 3118, "scopes": "a b"}
    [server] = loaded(NAMED | {".mcp.json": {"s": {"url": "https://example.com", "oauth": oauth}}}).mcp_servers
    assert server.oauth == OAuthClient(client_id="1.2", callback_port=3118, scopes=("a", "b"))


BUNDLE = {
    "manifest_version": "0.3",
    "name": "My Files",
    "server": {
        "type": "node",
        "mcp_config": {
            "command": "win.exe",
            "args": ["${__dirname}${/}a.js", "${user_config.folders}", "--max=${user_config.max}"],
            "env": {"KEY": "${user_config.api_key}"},
            "platform_overrides": {"linux": {"command": "server/run", "env": {"MODE": "linux"}}},
        },
    },
    "user_config": {
        "folders": {"type": "directory", "multiple": True, "default": ["${HOME}/a", "${DOCUMENTS}"]},
        "max": {"type": "number", "default": 10},
        "api_key": {"type": "string", "sensitive": True},
    },
}


def test_a_signed_bundle_starts_with_its_options(tmp_path, settings):
    archive = zipped(tmp_path / "files.mcpb", {"manifest.json": BUNDLE, "server/run": "x"})
    archive.write_bytes(archive.read_bytes() + b"MCPB_SIG_V1" + bytes(2000) + b"MCPB_SIG_END")
    plugin = load(archive, settings=settings)
    server, _ = launched(plugin, API_KEY="secret")
    assert (plugin.name, plugin.layout, server.command, server.cwd) == ("my-files", "mcpb", "/r/server/run", "/r")
    assert server.args == ("/r/a.js", "/h/a", "/h/Documents", "--max=10")
    assert (server.env["KEY"], server.env["MODE"], launched(plugin)[0].env["KEY"]) == ("secret", "linux", "")
    assert "api_key" not in plugin.option_values and plugin.package.by_path["server/run"].executable


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"plugin.json": manifest()}, "has no server, skill"),
        ({"plugin.json": manifest(), "extensions/board/extension.mjs": ""}, "UI extension"),
        (NAMED | {".lsp.json": {}}, "LSP"),
        ({"plugin.json": {"name": "a", "lspServers": "./lsp.json"}, "lsp.json": {}}, "LSP"),
        (NAMED | {".mcp.json": {"s": {"command": "docker", "args": ["run", "image"]}}}, "container"),
        ({"manifest.json": BUNDLE | {"compatibility": {"platforms": ["darwin"]}}}, "not for Linux"),
    ],
)
def test_nothing_is_empty_in_silence(loaded, files, cause):
    plugin = loaded(files)
    assert not plugin.is_usable
    assert sum(cause in it.reason for it in (*plugin.skipped, *plugin.warnings)) == 1


def test_a_web_apps_manifest_is_no_bundle(loaded):
    with pytest.raises(PluginInvalid, match=r"no plugin\.json"):
        loaded({"manifest.json": {"name": "site", "icons": []}})


ODD = [None, True, 7, "", "x", "${A", "../x", "*", "\0", [], [[]], [None], {}, {"a": None}, {"a": {"b": []}}]


def mutated(value, chance):
    if not isinstance(value, dict | list) or not value or chance.random() < 0.1:
        return chance.choice(ODD)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = value.copy()
    value[key] = mutated(value[key], chance)
    return value


def test_an_odd_manifest_is_loaded_or_refused_and_never_crashes():
    remote = {"url": "https://example.com", "headers": {"a": "b"}, "oauth": {"scopes": "a"}, "type": "http"}
    hooks = {"Stop": [{"matcher": "a", "hooks": [{"type": "command", "command": "x", "timeout": 1, "args": []}]}]}
    fields = {"name": "a", "skills": ["./"], "commands": "./", "agents": "./", "hooks": hooks, "lspServers": "x"}
    fields |= {"userConfig": BUNDLE["user_config"], "mcpServers": SERVERS | {"r": remote}}
    package = {"registryType": "npm", "identifier": "a", "packageArguments": [{"value": "{a}", "variables": {"a": {}}}]}
    documents = [
        (MANIFEST, fields),
        ("manifest.json", BUNDLE),
        ("server.json", {"name": "a/b", "packages": [package], "remotes": [{"type": "sse", "url": "https://a"}]}),
        (".claude-plugin/marketplace.json", {"metadata": {"pluginRoot": "."}, "plugins": [fields | {"source": "./"}]}),
    ]
    chance, loads = random.Random(1), 0
    for path, value in documents * 300:
        with suppress(PlugboxError):
            plugin = load_files(listed({path: json.dumps(mutated(value, chance))}), strict=False)
            loads += bool(json.dumps(plugin_object(plugin)))
    assert loads > 600
