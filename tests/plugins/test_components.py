"""Commands, agents and hooks load as their clients read them, and parts of one name work side by side."""

import pytest
from msgspec.structs import replace

from plugbox import Configuration, Limits, RemoteServer, compose
from plugbox.errors import InvalidInput, PluginConflict
from plugbox.plugins.configuration.invocation import find_agent, find_command
from plugbox.plugins.configuration.objects import plugin_object
from plugbox.plugins.formats.placeholders import Places, fill_text, hook_process
from plugbox.plugins.loading import load_files
from tests.support.packages import as_bytes, listed, manifest, names, paths, skill, whole

MANIFEST = ".claude-plugin/plugin.json"
GUARD = {"type": "command", "command": '"${CLAUDE_PLUGIN_ROOT}/guard"', "timeout": 5, "if": "Bash(rm *)"}
PARTS = {
    "commands/fix.md": "---\ndescription: Fix: now\nargument-hint: [file]\n"
    "allowed-tools: Read, Bash(git add:*)\n---\n\nDo.",
    "commands/git/push.md": "# Pushes\n\nPush.",
    "commands/README.md": "Not a command.",
    "agents/one.md": "---\nname: reviewer\ndescription: Reviews.\ntools: Read, Agent(a, b)\nmaxTurns: 3\n---\nReview.",
    "hooks/hooks.json": {"description": "x", "hooks": {"PreToolUse": [{"matcher": "Bash", "hooks": [GUARD]}]}},
}


def plugin_of(files, strict=False, **limits):
    return load_files(listed({MANIFEST: {"name": "demo"}} | files), strict=strict, limits=Limits(**limits))


@pytest.mark.parametrize("own", [{}, {"plugin.json": manifest()}])
def test_commands_agents_and_hooks_load(own):
    plugin = plugin_of(PARTS | own)
    (fix, push), [agent], [hook] = plugin.commands, plugin.agents, plugin.hooks
    assert (fix.description, fix.argument_hint, fix.prompt) == ("Fix: now", "[file]", "Do.")
    assert (push.name, push.description) == ("git:push", "Pushes")
    assert (agent.name, agent.tools, agent.max_turns) == ("reviewer", ("Read", "Agent(a, b)"), 3)
    assert (hook.event, hook.matcher, hook.timeout, hook.condition) == ("PreToolUse", "Bash", 5, "Bash(rm *)")
    assert [len(plugin_object(plugin)[kind]) for kind in ("commands", "agents", "hooks", "skipped")] == [2, 1, 1, 0]


def test_a_strict_load_uses_only_what_agent_plugins_defines():
    plugin = plugin_of(PARTS | {"plugin.json": manifest(), ".lsp.json": {}}, strict=True)
    assert plugin.commands + plugin.agents + plugin.hooks + plugin.skipped + plugin.warnings == ()


def test_prompts_saved_on_windows_load_like_clean_ones():
    saved = plugin_of({path: b"\xef\xbb\xbf" + as_bytes(it).replace(b"\n", b"\r\n") for path, it in PARTS.items()})
    clean = plugin_of(PARTS)
    assert (saved.commands, saved.agents, saved.hooks) == (clean.commands, clean.agents, clean.hooks)


def test_what_the_manifest_names_replaces_the_default_folder():
    fields = {"name": "demo", "commands": ["./more/a.md", "./gone"], "agents": [], "hooks": "./hooks/hooks.json"}
    plugin = plugin_of(PARTS | {MANIFEST: fields, "more/a.md": "A."})
    assert (names(plugin.commands), len(plugin.hooks), paths(plugin.skipped)) == (["a"], 1, [f"{MANIFEST}#/commands"])


@pytest.mark.parametrize(
    ("line", "tools"),
    [
        ("tools: ['read/readFile', 'runCommands', 'read/terminalSelection']", ("Read", "Bash")),
        ("tools:\n  - web/fetch\n  - github/*\n  - docs/find", ("WebFetch", "mcp__github", "mcp__docs__find")),
        ("tools: ['execute/getTerminalOutput']", ()),
        ("tools: []", ()),
        ("tools: {bash: false}", ()),
        ("tools: Read\nnote: not: yaml", ("Read",)),
        ("tools: ['*']", None),
        ("tools:", None),
        ("color: red", None),
    ],
)
def test_an_agents_tool_limit_holds_however_it_is_spelled(line, tools):
    [agent] = plugin_of({"agents/plan.agent.md": f"---\nname: The Planner\n{line}\n---\nPlan."}).agents
    assert (agent.name, agent.tools) == ("plan", tools)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"hooks/hooks.json": {"hooks": {"PreCompact": [{"hooks": [GUARD]}]}}}, "never fired"),
        ({"hooks.json": {"version": 1, "hooks": {"preToolUse": [{"bash": "x"}]}}}, "another client"),
        ({"hooks/hooks.json": {"hooks": {"Stop": [{"hooks": [{"type": "prompt", "prompt": "x"}]}]}}}, "'prompt'"),
        ({"hooks/hooks.json": {"hooks": {"Stop": [{"hooks": [{"command": "x ${user_config.a}"}]}]}}}, "shell command"),
        ({"hooks/hooks.json": {"hooks": {"Stop": [{"hooks": [{}]}]}}}, "`command`"),
        ({"hooks/hooks.json": "{"}, "not valid JSON"),
        ({"skills/a/SKILL.md": skill("a", more="hooks:\n  Stop: []\n")}, "frontmatter"),
        ({"agents/a.md": skill("a", more="hooks:\n  Stop: []\n")}, "frontmatter"),
    ],
)
def test_a_hook_that_cannot_fire_is_named(files, cause):
    plugin = plugin_of(files)
    assert (plugin.hooks, [cause in it.reason for it in plugin.skipped]) == ((), [True])


def test_options_reach_text_and_hooks_unless_they_are_sensitive():
    options = {"tone": {"type": "string", "default": "$(id)"}, "key": {"sensitive": True, "default": "secret"}}
    plugin = plugin_of(PARTS | {MANIFEST: {"name": "demo", "userConfig": options}, "bin/tool": "#!/bin/sh"})
    places = Places(root="/r", data="/d", project="/p")
    text = "${user_config.tone} ${user_config.key} ${CLAUDE_SKILL_DIR} ${CLAUDE_PLUGIN_ROOT}"
    assert fill_text(text, plugin, places, path="skills/a/SKILL.md") == "$(id) ${user_config.key} /r/skills/a /r"
    argv, env = hook_process(plugin.hooks[0], plugin, places)
    assert (argv, env["CLAUDE_PLUGIN_OPTION_TONE"], plugin.bin) == (("sh", "-c", GUARD["command"]), "$(id)", "bin")
    assert "secret" not in env.values()


def test_a_blank_first_line_costs_no_tool_limit_and_an_empty_file_is_skipped():
    plugin = plugin_of({"agents/a.md": "\n---\ntools: Read\n---\nLook.", "agents/b.md": ""})
    assert ([(it.tools, it.prompt) for it in plugin.agents], paths(plugin.skipped)) == (
        [(("Read",), "Look.")],
        ["agents/b.md"],
    )


def test_the_prompts_in_memory_are_bounded():
    plugin = plugin_of({f"commands/{number:02}.md": "x" * 100 for number in range(20)}, document_bytes=100)
    assert (len(plugin.commands), len(plugin.skipped)) == (16, 4)


def twins():
    return [plugin_of(whole(PARTS | {"plugin.json": manifest(name=name)})) for name in "ab"]


def test_parts_of_one_name_work_under_their_plugins_names():
    own = RemoteServer(name="good", url="https://example.com")
    composition = compose(Configuration(plugins=twins(), mcp_servers=[own], disabled_tools=["good/drop"]))
    assert [(it.spec.name, it.declared_name) for it in composition.servers][1:] == [
        ("a-good", "good"),
        ("b-good", "good"),
    ]
    assert (composition.servers[0].spec, names(composition.skills)) == (own, ["a-good", "b-good"])
    assert composition.disabled_tools == {"good/drop"}
    assert sum(it.rule == "Name clash" for it in composition.warnings) == 4
    for prompt in ("/b:good x", "/b-good x", "/b:fix x"):
        command, arguments = find_command(composition, prompt)
        assert (command.plugin, arguments) == ("b", "x")
    assert find_agent(composition, "a:reviewer").plugin == "a"
    with pytest.raises(InvalidInput, match="a:fix or b:fix"):
        find_command(composition, "/fix")
    assert find_command(composition, "/etc/hosts is wrong") is find_command(composition, "see /fix") is None


def test_a_strict_configuration_refuses_a_clash():
    with pytest.raises(PluginConflict):
        compose(replace(Configuration(plugins=twins()), strict=True))


@pytest.mark.parametrize(("default", "uses"), [("x" * 2000, 1), ("x" * 1000, 2000), ([""] * 300, 4000)])
def test_options_cannot_multiply_a_packages_size(default, uses):
    server = {"command": "x", "args": ["${user_config.a}"] * uses}
    options = {"a": {"default": default, "multiple": True}}
    plugin = plugin_of({MANIFEST: {"name": "demo", "userConfig": options, "mcpServers": {"s": server}}})
    assert any("limit" in it.reason for it in plugin.skipped)
    assert sum(len(arg) + 1 for it in plugin.mcp_servers for arg in it.args) < 100


def test_the_number_of_hooks_is_bounded():
    plugin = plugin_of({"hooks.json": {"Stop": [{"command": "x"}] * 1500}})
    assert (len(plugin.hooks), len(plugin.skipped)) == (1000, 1)
