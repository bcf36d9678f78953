"""Which commands are recognised, and what of them reaches an install."""

import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plugbox import load_files
from plugbox.sandbox import layout
from plugbox.sandbox.identity import PluginIdentity
from plugbox.servers.installs.launchers import recognise_launcher
from plugbox.servers.installs.request import request_for
from plugbox.servers.plans import Launch
from tests.support.packages import manifest, mcp

COMMIT = "0123456789abcdef0123456789abcdef01234567"
NODE = {"package.json": '{"dependencies": {"left-pad": "1"}}', "server.js": ""}
PYTHON = {"pyproject.toml": "", "server.py": ""}


def request(command, files=None, env=None, secrets=(), cwd="ROOT", servers=None):
    documents = {
        "plugin.json": manifest(name="p"),
        **({"mcp.json": mcp(**servers)} if servers else {}),
        **(files or {}),
    }
    texts = {path: it if isinstance(it, str) else json.dumps(it) for path, it in documents.items()}
    plugin = load_files([{"path": path, "content": text} for path, text in texts.items()])
    root = layout.plugin_root("p", plugin.package.digest)
    argv = tuple(shlex.split(command.replace("ROOT", root)))
    launch = Launch(argv, env or {}, cwd.replace("ROOT", root), root, PluginIdentity.of(plugin), frozenset(secrets))
    return request_for(launch, plugin)


def with_scripts(**scripts):
    return NODE | {"package.json": {"dependencies": {"left-pad": "1"}, "scripts": scripts}}


@pytest.mark.parametrize(
    ("command", "packages", "program", "arguments", "pinned"),
    [
        ("npx -y @a/b /workspace", "@a/b", "", "/workspace", False),
        ("npx @a/b@latest --yes -p x", "@a/b@latest", "", "--yes -p x", False),
        ("npx --yes --quiet a@1.7.0", "a@1.7.0", "", "", True),
        ("npx -y a@^1.7.0", "a@^1.7.0", "", "", False),
        ("npx -y a@1.7", "a@1.7", "", "", False),
        ("npx -y -- a@1.0.0-rc.1 x", "a@1.0.0-rc.1", "", "x", True),
        ("npx -y -p a@1.0.0 --package=b tool x", "a@1.0.0 b", "tool", "x", False),
        ("npx -y github:o/r", "github:o/r", "", "", False),
        (f"npx -y git+https://example.test/r#{COMMIT}", f"git+https://example.test/r#{COMMIT}", "", "", True),
        ("npm exec --yes -- a --flag", "a", "", "--flag", False),
        ("npm exec -y a -- --flag", "a", "", "--flag", False),
        ("bunx --bun a@1.0.0 x", "a@1.0.0", "", "x", True),
        ("bun x -p a tool", "a", "tool", "", False),
        ("uvx a --from x", "a", "a", "--from x", False),
        ("uvx a@1.2", "a@1.2", "a", "", True),
        ("uvx a@latest", "a@latest", "a", "", False),
        ("uvx 'a[x]==1.2' y", "a[x]==1.2", "a", "y", True),
        ("uvx 'a==1.*'", "a==1.*", "a", "", False),
        ("uvx --with b a==1", "a==1", "a", "", False),
        ("uvx --python 3.12 --from=a==1 tool --url u", "a==1", "tool", "--url u", True),
        ("uvx --from a python -m a.server x", "a", "python -m a.server", "x", False),
        ("uvx --from git+https://example.test/r tool start", "git+https://example.test/r", "tool", "start", False),
        ("uv tool run -q a", "a", "a", "", False),
        ("pipx run --spec a==1 tool x", "a==1", "tool", "x", True),
    ],
)
def test_a_launchers_usual_spellings_are_split_into_install_and_run(command, packages, program, arguments, pinned):
    found = request(command).command
    recipe = found.recipe
    assert (list(recipe.packages), list(recipe.program)) == (packages.split(), program.split())
    assert (list(found.arguments), recipe.pinned) == (arguments.split(), pinned)


@pytest.mark.parametrize(
    "command",
    [
        *("npx", "npx -y", "npx -p", "npx -p a", "npx -c 'a b'", "npx --no-install a", "npx --cache /x a", "npx ."),
        *(
            "npx ./a",
            "npx /workspace/a",
            "npx a.tgz",
            "npx file:a",
            "npx a@file:../b",
            "npx owner/repo",
            "npx -p a ./x",
        ),
        *("npx git+ssh://git@example.test/r", "npx https://u:secret@example.test/a.tgz", "npm exec a --flag"),
        *("npx --registry https://u:secret@example.test a", "npx --registry file:///workspace a", "npm install"),
        *("uvx", "uvx python", "uvx python@3.12", "uvx --from . a", "uvx --from /workspace a", "uvx a-1.whl"),
        *("uvx --with /workspace a", "uvx --with-editable . a", "uvx --refresh a", "uvx --python /workspace/python a"),
        *("uvx --from ROOT/../other a", "uvx --from 'a @ file:///workspace' a", "pipx run a.py", "pipx install a"),
        *("./npx a", "sh -c 'npx a'", "node server.js", "uv run server.py", "bun run start"),
    ],
)
def test_anything_else_runs_as_it_is_written(command):
    assert request(command) is None


@pytest.mark.parametrize("files", [{".npmrc": "registry=https://example.test"}, {"node_modules/a/index.js": ""}])
def test_a_package_that_the_plugin_gets_elsewhere_is_not_taken_from_the_public_registry(files):
    assert request("npx a", files) is None
    assert request("npx a", {".npmrc": "fund=false", "node_modules/b/index.js": ""})


def test_nothing_in_the_shared_workspace_can_bring_the_launcher_back():
    assert "/workspace" not in str(request("npx a", cwd="/workspace").signs_of_own_setup("/workspace", "/usr/bin"))


def test_of_a_servers_variables_only_the_installers_reach_the_install():
    env = {"API_KEY": "x", "NODE_OPTIONS": "--require ./x", "npm_config_registry": "https://example.test/npm/"}
    assert request("npx a", env=env).recipe.env == {"npm_config_registry": "https://example.test/npm/"}


@pytest.mark.parametrize(
    ("env", "secrets"),
    [
        ({"UV_INDEX": "https://example.test"}, ["UV_INDEX"]),
        ({"UV_INDEX": "https://u:secret@example.test"}, []),
        ({"npm_config__authToken": "abc"}, []),
        ({"UV_CACHE_DIR": "/plugbox/data/p"}, []),
        ({"PATH": "bin"}, []),
    ],
)
def test_an_install_that_needs_a_secret_or_a_sessions_files_is_not_shared(env, secrets):
    assert request("uvx a", env=env, secrets=secrets) is None


def test_a_view_keeps_its_name_across_versions_unless_a_plugin_runs_two():
    assert request("npx a@1.0.0").name == request("npx -y a@2.0.0 x").name != request("npx b").name
    servers = {name: {"type": "stdio", "command": "npx", "args": [f"a@{name}"]} for name in ("old", "new")}
    assert request("npx a@old", servers=servers).name != request("npx a@new", servers=servers).name


@pytest.mark.parametrize(
    ("command", "files", "kind", "arguments"),
    [
        ("uv run server.py x", PYTHON, "uv-project", "python server.py x"),
        ("uv --directory ROOT/s run --frozen tool", {"s/pyproject.toml": ""}, "uv-project", "tool"),
        ("uv run server.py", PYTHON | {"server.py": "# /// script\r\n# ///\r\n"}, "uv-script", "python server.py"),
        ("uv run --with mcp server.py", {"server.py": ""}, "uvx", "python server.py"),
        ("uvx --from ROOT tool x", PYTHON, "uvx", "x"),
        ("node server.js x", NODE | {"package-lock.json": ""}, "node-project", "node server.js x"),
        ("bun run server.js", NODE, "node-project", "bun run server.js"),
        ("npm start", with_scripts(start="node server.js") | {"bun.lock": ""}, "node-project", "npm start"),
    ],
)
def test_a_plugin_that_installs_in_its_root_is_recognised(command, files, kind, arguments):
    found = request(command, files)
    assert (found.recipe.kind, list(found.command.arguments)) == (kind, arguments.split())


def test_a_scripts_own_install_step_becomes_the_recipe():
    files = with_scripts(start="bun install --no-summary && bun server.js")
    found = request("bun run --cwd ROOT --shell=bun --silent start x", files, cwd="/workspace")
    assert found.recipe.options == ("bun", "install", "--no-summary")
    assert found.command.arguments[-3:] == ('bun server.js "$@"', "sh", "x")
    assert found.command.cwd == found.plugin_root


@pytest.mark.parametrize(
    ("command", "files", "cwd"),
    [
        ("uv run tool", PYTHON, "/workspace"),
        ("uv run --with x server.py", PYTHON, "ROOT"),
        ("uv run --no-sync tool", PYTHON, "ROOT"),
        ("uv run --with x ROOT/server.py", {"server.py": ""}, "/workspace"),
        ("node server.js", NODE, "ROOT"),
        ("bun server.js", NODE | {"node_modules/left-pad/index.js": ""}, "ROOT"),
        ("bun server.js", NODE | {"package.json": "{"}, "ROOT"),
        ("bun server.js", NODE | {"package.json": '{"workspaces": ["a"], "dependencies": {"a": "1"}}'}, "ROOT"),
        ("bun run start", with_scripts(start="cd x && bun install && bun server.js"), "ROOT"),
        ("npm start", with_scripts(start="npm install left-pad && node server.js"), "ROOT"),
    ],
)
def test_a_project_that_is_not_plainly_the_plugins_own_runs_as_it_is_written(command, files, cwd):
    assert request(command, files, cwd=cwd) is None


WORDS = st.sampled_from(
    [
        *("-y", "--", "-p", "--package", "--from", "--with", "--registry", "--python", "--spec", "-m", "python", "run"),
        *("a", "a@1.0.0", "@a/b", "a==1", "/workspace/x", "../x", ".", "~/x", "https://u:secret@example.test/x", ""),
    ]
) | st.text("a-=@/.: #", max_size=6)
LAUNCHERS = st.sampled_from([["npx"], ["bunx"], ["uvx"], ["pipx", "run"], ["npm", "exec"], ["uv", "tool", "run"]])


@given(LAUNCHERS, st.lists(WORDS, max_size=6))
def test_no_recipe_names_a_sessions_files_or_a_login(launcher, words):
    if found := recognise_launcher([*launcher, *words], "/root"):
        recipe = found.recipe
        values = [*recipe.packages, *recipe.program[:1], *(option.partition("=")[2] for option in recipe.options)]
        assert not any(value.startswith(("/", ".", "~", "-")) or "secret" in value for value in values)


@given(st.sampled_from([["npx", "-y", "a"], ["bunx", "-p", "a", "b"], ["uvx", "--from", "a", "b"]]), st.lists(WORDS))
def test_a_servers_arguments_pass_unchanged_and_never_shape_the_install(command, arguments):
    found = recognise_launcher([*command, *arguments], "/root")
    assert list(found.arguments) == arguments
    assert found.recipe == recognise_launcher(command, "/root").recipe
