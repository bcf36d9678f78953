"""Damaged packages in every layout, followed from their files to what a session would launch."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plugbox import Configuration, compose
from plugbox.agents.tool_rules import Rule, ToolLimits, listed_names
from plugbox.gate.gate import Permissions
from plugbox.lockfile.entries import plugin_entry
from plugbox.plugins.configuration.invocation import expand_command
from plugbox.plugins.formats.detection import read_plugin
from plugbox.plugins.formats.documents import Document
from plugbox.plugins.formats.marketplace import read_catalogue
from plugbox.plugins.formats.placeholders import Places, hook_process
from plugbox.plugins.marketplaces import fetching
from plugbox.plugins.packages.tree import Tree, hashed_file, pieces_of
from plugbox.servers.installs.installers import install_steps, resolve_steps
from plugbox.servers.installs.request import request_for
from plugbox.servers.plans import Launch, plan
from plugbox.settings import Limits
from tests.soak.damage import damaged, damaged_json, damaged_text, taken_or_refused
from tests.support.packages import as_bytes, manifest, mcp, skill

seeded = settings(max_examples=60)
LIMITS = Limits()
PLACES = Places(root="/root", data="/data", project="/workspace")
OPTIONS = {
    "dir": {"type": "directory", "title": "Folder", "multiple": True, "default": ["a", "${HOME}/b"]},
    "key": {"type": "string", "sensitive": True, "required": True},
}
LOCAL = {
    "command": "npx",
    "args": ["-y", "memo@1", "${user_config.dir}", "${MODE:-fast}"],
    "env": {"KEY": "${user_config.key}", "npm_config_registry": "https://npm.test/"},
    "cwd": "${CLAUDE_PLUGIN_ROOT}/skills",
}
REMOTE = {
    "type": "http",
    "url": "https://mcp.test:8443/${TEAM:-a}?k=${KEY}",
    "headers": {"X-Key": "${input:key}"},
    "bearer_token_env_var": "TOKEN",
    "oauth": {"clientId": "id", "callbackPort": 3118, "scopes": "a b"},
}
SERVERS = {"mcpServers": {"local": LOCAL, "remote": REMOTE}}
HANDLERS = [
    {"type": "command", "command": "guard", "timeout": 5, "if": "Bash(rm:*)", "async": False},
    {"command": "${CLAUDE_PLUGIN_ROOT}/guard", "args": ["${user_config.dir}"]},
]
HOOKS = {"description": "Guards", "hooks": {"PreToolUse": [{"matcher": "Bash|Edit", "hooks": HANDLERS}]}}
MANIFEST = {
    "name": "demo",
    "version": "1.0.0",
    "author": {"name": "Ada"},
    "repository": {"url": "https://git.test/demo"},
    "keywords": ["a"],
    "skills": "./skills/",
    "commands": ["./commands/go.md", "./commands/*.md"],
    "agents": "${CLAUDE_PLUGIN_ROOT}/agents",
    "hooks": "./hooks/hooks.json",
    "mcpServers": ["./.mcp.json", {"own": {"command": "./guard"}}],
    "userConfig": OPTIONS,
    "lspServers": {"go": {}},
}
COMMAND = """---
description: Ship it
argument-hint: [branch] [note]
arguments: [branch, note]
allowed-tools: Bash(git add:*), Read
---
Ship $branch, $1 and $ARGUMENTS[0] from ${CLAUDE_PLUGIN_ROOT}: !`git log "$(echo '$ARGUMENTS')" # $0`
```!
cat <<'E'
$note
E
```
"""
AGENT = """---
name: reviewer
description: >
  Reviews: "all"
tools: ['search/codebase', Bash(git diff:*), srv/*]
disallowedTools:
  - Read(./.env)
maxTurns: 3
readonly: true
metadata: {since: 2001-01-01, weight: 1.5}
---
Review.
"""
CLIENT = {
    ".mcp.json": SERVERS,
    "hooks/hooks.json": HOOKS,
    "commands/go.md": COMMAND,
    "agents/reviewer.agent.md": AGENT,
    "skills/one/SKILL.md": skill("one", more="allowed-tools: Read\nmetadata:\n  a: b\n"),
    "guard": "#!/bin/sh\n",
}
CLAUDE = CLIENT | {".claude-plugin/plugin.json": MANIFEST}
BUNDLE = {
    "manifest_version": "0.3",
    "name": "demo",
    "compatibility": {"platforms": ["linux"]},
    "user_config": OPTIONS,
    "server": {
        "type": "uv",
        "entry_point": "server.py",
        "mcp_config": {"env": {"A": "${__dirname}${/}a"}, "platform_overrides": {"linux": {"env": {"B": "b"}}}},
    },
}
PORT = {"type": "named", "name": "--port", "value": "{port}", "variables": {"port": {"default": "80"}}}
PACKAGE = {
    "registryType": "pypi",
    "identifier": "py-memo",
    "version": "1.0",
    "transport": {"type": "stdio"},
    "runtimeArguments": [{"type": "named", "name": "--python", "default": "3.12"}],
    "packageArguments": [PORT, {"valueHint": "dir", "format": "filepath", "isRequired": True}],
    "environmentVariables": [{"name": "KEY", "isSecret": True, "isRequired": True}],
}
ENDPOINT = {
    "type": "streamable-http",
    "url": "https://{team}.mcp.test/mcp",
    "variables": {"team": {"default": "a"}},
    "headers": [{"name": "Authorization", "value": "Bearer {key}", "variables": {"key": {"isSecret": True}}}],
}
SOURCES = [
    "./plugins/a",
    {"source": "github", "repo": "ada/b", "ref": "v1", "sha": "a" * 40},
    {"source": "git-subdir", "url": "https://git.test:8443/c.git", "path": "c"},
]
CATALOGUE = {
    "name": "market",
    "metadata": {"pluginRoot": "./plugins"},
    "renames": {"old": "demo"},
    "plugins": [
        {"name": "demo", "source": "./", "description": "Own", "skills": ["./skills/one"], "hooks": HOOKS},
        *({"name": f"p{number}", "source": source} for number, source in enumerate(SOURCES)),
    ],
}
PROJECT = {
    "package.json": {"name": "a", "dependencies": {"memo": "1"}, "scripts": {"start": "bun install && bun server.js"}},
    "package-lock.json": {},
    "pyproject.toml": "",
    "server.js": "",
    "server.py": "",
    "script.py": "# /// script\n",
}
COMMAND_LINES = [
    "npx -y --registry=https://npm.test/ -p @ada/memo@^1.0 memo-server --port 1",
    "npm exec --yes -- github:ada/memo#main a",
    "bunx --bun memo@1.0.0",
    "uvx --with a[b]>=1 --python 3.12 --from git+https://git.test/a@v1 python -m a",
    "uvx --from ${PLUGIN_ROOT} a",
    "pipx run --spec py-memo==1.0 py-memo",
    "uv --directory ${PLUGIN_ROOT} run --extra a --frozen server.py a",
    "uv run --script script.py",
    "uv run --no-project --with a --with b a",
    "bun run --cwd ${PLUGIN_ROOT} --silent start -- a",
    "npm start",
    "node --no-warnings server.js",
]


def launching(argv):
    command, *args = argv if isinstance(argv, list) and argv else [argv]
    return PROJECT | {"plugin.json": manifest(), "mcp.json": mcp(s={"type": "stdio", "command": command, "args": args})}


#: For each kind of file: its path, and a sound package that has it.
KINDS = {
    **{name: (f".{name}-plugin/plugin.json", MANIFEST, CLIENT) for name in ("claude", "codex", "cursor")},
    "copilot": (".github/plugin/plugin.json", MANIFEST, CLIENT),
    "servers": (".mcp.json", SERVERS, CLAUDE),
    "hooks": ("hooks/hooks.json", HOOKS, CLAUDE),
    "command": ("commands/go.md", COMMAND, CLAUDE),
    "agent": ("agents/reviewer.agent.md", AGENT, CLAUDE),
    "skill": ("skills/one/SKILL.md", CLIENT["skills/one/SKILL.md"], CLAUDE),
    "mcpb": ("manifest.json", BUNDLE, PROJECT),
    "registry package": ("server.json", {"name": "io.github.ada/mcp", "packages": [PACKAGE]}, {}),
    "registry remote": ("server.json", {"server": {"name": "com.acme/a", "remotes": [ENDPOINT]}}, {}),
    "marketplace": (".claude-plugin/marketplace.json", CATALOGUE, CLIENT),
    "package.json": ("package.json", PROJECT["package.json"], launching(["npm", "start"])),
}


def tree_of(files):
    contents = {path: as_bytes(content) for path, content in files.items()}
    hashed = [hashed_file(path, pieces_of(data)) for path, data in contents.items()]
    return Tree(hashed, lambda file: pieces_of(contents[file.path]))


def use(tree):
    """Do with a package all that needs no sandbox. This returns the plugin, and the installs that it wants."""
    plugin = read_plugin(tree, LIMITS, strict=False, name="demo")
    assert all(found.reason and found.fix for found in (*plugin.skipped, *plugin.warnings))
    msgspec.json.encode((plugin.skipped, plugin.warnings, plugin_entry(plugin)))
    requests = []
    for source in compose(Configuration(plugins=[plugin])).servers:
        if isinstance(launch := plan(source, Permissions(None)), Launch):
            assert "\0" not in "".join((*launch.argv, *launch.env, *launch.env.values(), launch.cwd))
            requests += filter(None, [request_for(launch, plugin)])
    for request in requests:
        assert install_steps(request, "/install", ["bun"]).commands and resolve_steps(request, "/install")
    for hook in plugin.hooks:
        argv, env = hook_process(hook, plugin, PLACES)
        assert "\0" not in "".join((*argv, *env, *env.values())), "the hook could not start, and would guard nothing"
        listed_names(hook.matcher)
        Rule.parse(hook.condition).touches(["Bash"], {"command": "rm a"})
    for agent in plugin.agents:
        ToolLimits(agent.tools, agent.disallowed_tools).permits(["Grep"], {"path": "a"})
    for command in plugin.commands:
        expand_command(command, "main 'a b'", plugin, PLACES)
    return plugin, requests


@pytest.mark.parametrize("kind", KINDS)
def test_the_packages_are_sound_before_their_damage(kind):
    path, content, others = KINDS[kind]
    plugin, _ = use(tree_of(others | {path: content}))
    assert plugin.mcp_servers and {found.rule for found in plugin.skipped} <= {"Not run here"}


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_the_command_lines_are_recognised_before_their_damage(line):
    assert use(tree_of(launching(line.split())))[1]


@pytest.mark.parametrize("kind", KINDS)
@seeded
@given(st.data())
def test_a_package_with_a_damaged_file_is_usable_or_refused(kind, data):
    path, sound, others = KINDS[kind]
    text = data.draw(damaged_text(sound) if isinstance(sound, str) else damaged_json(sound))
    with taken_or_refused():
        use(tree_of(others | {path: text}))


@settings(max_examples=150)
@given(st.one_of([damaged(line.split()) for line in COMMAND_LINES]))
def test_a_damaged_command_line_is_prepared_or_runs_as_written(argv):
    with taken_or_refused():
        use(tree_of(launching(argv)))


@seeded
@given(damaged_json(CATALOGUE))
def test_each_entry_of_a_damaged_marketplace_stays_inside_it_or_is_pinned_or_refused(text):
    entries = {}
    with taken_or_refused():
        entries = read_catalogue(Document("marketplace.json", text.encode(), LIMITS)).entries
    for entry in entries.values():
        assert not (entry.folder or "").startswith("/") and ".." not in (entry.folder or "").split("/")
        assert json.loads(entry.as_manifest())["name"] == entry.name
        try:
            place = msgspec.convert(entry.fields.get("source"), fetching._Elsewhere)
        except msgspec.ValidationError:
            continue
        with taken_or_refused():
            git = fetching._pinned(place, "https://git.test/market", entry.name)
            assert "\0" not in git.url + git.ref + git.folder and not git.ref.startswith("-")
