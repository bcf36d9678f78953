import pytest

from plugbox.errors import PluginInvalid
from plugbox.plugins.model import RemoteServer, StdioServer
from tests.support.packages import as_bytes, contents, manifest, names, paths, skill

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


def test_commands_agents_and_hooks_are_carried_and_reported(loaded):
    others = {"commands/a.md": "", "agents/b.md": "", "hooks/hooks.json": "{}"}
    plugin = loaded({MANIFEST: {"name": "demo", "hooks": {}}, **others})
    assert paths(plugin.skipped) == [f"{MANIFEST}#/hooks", "commands", "agents", "hooks"]
    assert all("not run" in found.reason for found in plugin.skipped)
    assert others.keys() <= contents(plugin.package).keys()


def test_the_manifest_is_brought_within_agent_plugins(loaded):
    plugin = loaded({MANIFEST: {"name": "My_Tools", "author": "Ada", "version": "1", "category": "x"}})
    assert plugin.manifest == manifest(name="my-tools", version="1")
    assert paths(plugin.skipped) == [f"{MANIFEST}#/author", f"{MANIFEST}#/category"]


def test_the_manifest_can_name_more_skills(loaded):
    files = {f"{folder}/SKILL.md": skill(folder[-1]) for folder in ("skills/a", "more/b", "more/a", "c")}
    plugin = loaded({MANIFEST: {"name": "demo", "skills": ["./skills/a", "./more/", "./c", "../x"]}, **files})
    assert [it.folder for it in plugin.skills] == ["skills/a", "more/b", "c"]
    assert paths(plugin.skipped) == [f"{MANIFEST}#/skills", "more/a"]


def test_the_rules_for_servers_still_hold(loaded):
    servers = {"up": {"command": "${CLAUDE_PLUGIN_ROOT}/../x"}, "ws": {"type": "ws"}, "odd": 1, "ok": {"command": "x"}}
    plugin = loaded({MANIFEST: {"name": "demo"}, ".mcp.json": servers})
    assert (names(plugin.mcp_servers), paths(plugin.skipped)) == (["ok"], [f".mcp.json#/{it}" for it in servers][:3])
