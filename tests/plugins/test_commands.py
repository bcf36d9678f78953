import json
import os
import pty
import shlex
import shutil

import pytest

from plugbox import load
from plugbox.plugins.installed.installation import enabled_plugins
from tests.support.packages import HTTP, STDIO, committed, manifest, mcp, names, skill, whole, write, zipped
from tests.support.sessions import NOTES, text_of


def installed(cli):
    plugins = cli.json("plugins", "list")["plugins"]
    return {it["name"]: (it["manifest"].get("version"), it["enabled"]) for it in plugins}


def answering(cli, answer, *arguments):
    """The exit status of a command on a terminal at which the user types `answer`."""
    user, terminal = pty.openpty()
    try:
        os.write(user, f"{answer}\n".encode())
        with cli.start(*arguments, stdin=terminal) as process:
            process.stdout.read()
        return process.returncode
    finally:
        os.close(user)
        os.close(terminal)


def notes(cli, *flags):
    return text_of(cli.json("call", *flags, "notes", "list"))


def test_check_gives_each_finding_its_file_line_rule_and_fix(cli, tmp_path):
    root = write(tmp_path, whole({"mcp.json": mcp(bad=HTTP | {"type": "http"})}))
    output = cli("check", root).stdout
    assert f"{root}/mcp.json:5: skipped mcpServers/bad: The type 'http' is unknown. [Agent Plugins §7.2.1]" in output
    assert 'fix: Write "type": "streamable-http"' in output
    value = cli.json("check", root, "--strict", status=1)
    assert "files" not in value and value["skipped"][0].keys() == {"path", "reason", "file", "line", "rule", "fix"}


@pytest.mark.parametrize(
    ("words", "cwd", "missing"),
    [
        ("node ${PLUGIN_ROOT}/dist/index.js", None, "dist/index.js"),
        ("python3 -u sever.py", None, "sever.py"),
        ("uv run ./server.py", "./lib", "lib/server.py"),
        ("npx -y tsx ${PLUGIN_ROOT}/a.ts", "${PLUGIN_DATA}", "a.ts"),
        ("python3 ../server.py --out log.py", "${PLUGIN_ROOT}/lib", None),
        ("python3 ${PLUGIN_ROOT}/server.py ${PLUGIN_ROOT}/made-later.py", None, None),
        ("uv run --directory=lib inner.py", None, None),
        ("node made-later.js", "${PLUGIN_DATA}", None),
        ("node ${PLUGIN_DATA}/made-later.js", None, None),
        ("node node_modules/installed/index.js", None, None),
        ("npx three.js", None, None),
    ],
)
def test_a_servers_missing_script_is_named(make_plugin, settings, words, cwd, missing):
    command, *args = words.split()
    entry = {"command": command, "args": args} | ({"cwd": cwd} if cwd else {})
    root = make_plugin("p", {"s": entry}, {"server.py": "", "lib/inner.py": ""})
    reasons = [it.reason for it in load(root, strict=True, settings=settings).warnings]
    assert reasons == [f"The package has no file '{missing}', so this server cannot start."] * bool(missing)


def test_a_missing_script_fails_a_strict_check(cli, make_plugin):
    root = make_plugin("p", {"s": {"command": "python3", "args": ["${PLUGIN_ROOT}/server.py"]}})
    assert "no file 'server.py'" in cli("check", "--strict", root, status=1).stdout


def test_check_goes_on_after_a_broken_package(cli, tmp_path):
    broken = write(tmp_path, {"plugin.json": '{\n"name": "a",\n}'})
    output = cli("check", broken, NOTES, status=1).stdout
    assert "[plugin_invalid]" in output and "plugin.json:2: error" in output and "notes 1.0.0 loads" in output
    first, second = cli.json("check", "--strict", broken, NOTES, status=1)
    assert (first["source"], first["error"]["code"], second["name"]) == (str(broken), "plugin_invalid", "notes")
    assert cli.json("check", broken, status=1) == {"error": first["error"]}


def test_a_package_cannot_write_lines_or_codes_to_the_terminal(cli, tmp_path):
    root = write(tmp_path, whole({"mcp.json": mcp(a=STDIO | {"args": ["\x1b[2J\nInstalled"]})}))
    output = cli("check", root).stdout
    assert "\x1b" not in output and len(output.splitlines()) == 3


def test_an_installed_plugin_keeps_its_data_through_updates_and_disabling(cli, tmp_path):
    source = shutil.copytree(NOTES, tmp_path / "source")
    assert "runs python3" in cli("plugins", "install", source).stdout
    cli("call", "notes", "add", '{"text": "milk"}')
    servers = json.loads((source / "mcp.json").read_text())["mcpServers"]
    write(source, {"plugin.json": manifest(name="notes", version="2"), "mcp.json": mcp(**servers, more=HTTP)})
    assert installed(cli) == {"notes": ("1.0.0", True)}
    cli("plugins", "disable", "notes")
    assert "+ server more contacts https://example.com/mcp" in cli("plugins", "update").stdout
    assert installed(cli) == {"notes": ("2", False)}
    cli("call", "notes", "list", status=1)
    shutil.rmtree(source)
    assert notes(cli, "-p", "notes") == "milk"
    cli("plugins", "enable", "notes")
    assert notes(cli) == "milk"


@pytest.mark.parametrize(("answer", "left"), [("y", "No notes yet."), ("", "milk"), (None, "milk")])
def test_uninstall_deletes_data_only_when_told_to(cli, answer, left):
    cli("plugins", "install", NOTES)
    cli("call", "notes", "add", '{"text": "milk"}')
    if answer is None:
        cli("plugins", "uninstall", "notes")
    else:
        assert answering(cli, answer, "plugins", "uninstall", "notes") == 0
    assert (installed(cli), notes(cli, "-p", NOTES)) == ({}, left)


def test_install_asks_on_a_terminal(cli):
    assert (answering(cli, "n", "plugins", "install", NOTES), installed(cli)) == (1, {})
    assert (answering(cli, "y", "plugins", "install", NOTES), list(installed(cli))) == (0, ["notes"])


def test_a_refused_change_changes_nothing(cli, tmp_path):
    def refusal(*arguments):
        return cli.json("plugins", *arguments, status=1)["error"]["code"]

    url = committed(tmp_path / "demo", whole({"plugin.json": manifest(version="1")}))
    other = write(tmp_path / "other", whole({"plugin.json": manifest(name="other", version="1")}))
    namesake = zipped(tmp_path / "demo.zip", whole({"plugin.json": manifest(version="3")}))
    cli("plugins", "install", url, other)
    assert refusal("install", NOTES, namesake) == refusal("install", namesake) == "plugin_conflict"
    committed(tmp_path / "demo", {"plugin.json": manifest(version="2")})
    write(other, {"plugin.json": manifest(name="renamed")})
    assert refusal("update") == "plugin_invalid"
    assert refusal("enable", "missing") == "plugin_not_found"
    assert installed(cli) == {"demo": ("1", True), "other": ("1", True)}
    cli("plugins", "update", "demo", namesake)
    assert installed(cli)["demo"] == ("3", True)


def test_installs_at_once_all_count(cli, tmp_path, settings):
    assert enabled_plugins(settings) == [] and not any(settings.home.iterdir())
    folders = [write(tmp_path / name, whole({"plugin.json": manifest(name=name)})) for name in "abc"]
    for process in [cli.start("plugins", "install", folder) for folder in folders]:
        process.communicate()
    assert [plugin.source for plugin in enabled_plugins(settings)] == list(map(str, folders))


def test_a_lost_copy_is_named_and_an_update_mends_it(cli, settings):
    cli("plugins", "install", NOTES)
    shutil.rmtree(next(settings.home.glob("installed-packages-*")))
    assert "plugbox plugins update notes" in cli("plugins", "list").stdout
    cli("plugins", "update", "notes")
    assert names(enabled_plugins(settings)) == ["notes"]


def test_a_folder_cannot_pose_as_an_installed_plugin(cli, tmp_path):
    cli("plugins", "install", NOTES)
    write(tmp_path / "notes", whole())
    assert [cli.json("check", source, cwd=tmp_path)["name"] for source in ("notes", "./notes")] == ["notes", "demo"]


def test_a_claude_layout_plugin_with_a_bundled_server_answers(cli, tmp_path):
    script = '#!/bin/sh\ntest "$KEY $MODE" = "granted fast" && exec python3 "$CLAUDE_PLUGIN_ROOT/server.py" "$1"\n'
    server = {
        "command": "${CLAUDE_PLUGIN_ROOT}/my run",
        "args": ["${CLAUDE_PLUGIN_DATA}/notes"],
        "env": {"KEY": "${TOKEN}", "MODE": "${SPEED:-fast}"},
    }
    files = {".claude-plugin/plugin.json": {"name": "notes"}, ".mcp.json": {"notes": server}, "my run": script}
    archive = zipped(tmp_path / "notes.zip", files | {"server.py": (NOTES / "server.py").read_text()})
    env = {"TOKEN": "granted", "SPEED": "from the host"}
    result = cli.json("call", "-p", archive, "--grant-env", "notes:TOKEN", "notes", "list", env=env)
    assert text_of(result) == "No notes yet."


def test_an_exported_harness_installs_again_with_no_credential(cli, tmp_path):
    server = {"name": "docs", "url": "https://example.com/mcp", "auth": "hunter2", "headers": {"K": "hunter2"}}
    harness = {"name": "My Agent", "mcpServers": [server], "skills": ["mine"], "plugins": ["not/loaded"]}
    write(tmp_path, {"harness.json": harness, "mine/SKILL.md": skill("mine"), "mine/.env": "hunter2"})
    assert "auth field" in cli("export", tmp_path / "harness.json", "-o", tmp_path / "out").stdout
    assert not any(b"hunter2" in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    [plugin] = cli.json("plugins", "install", "--strict", tmp_path / "out")["plugins"]
    assert (plugin["name"], len(plugin["mcpServers"]), len(plugin["skills"]), plugin["skipped"]) == (
        "my-agent",
        1,
        1,
        [],
    )
    assert "not empty" in cli("export", tmp_path / "harness.json", "-o", tmp_path / "mine", status=1).stderr


def test_a_new_package_passes_the_strict_check_and_runs_as_it_says(cli, tmp_path):
    advice = cli("init", "My Plugin", cwd=tmp_path).stdout.splitlines()[-1]
    assert cli.json("check", "--strict", tmp_path / "My Plugin")["name"] == "my-plugin"
    assert cli(*shlex.split(advice)[1:], cwd=tmp_path).stdout == "Hello, Ada!\n"
    assert "not empty" in cli("init", tmp_path / "My Plugin", status=1).stderr


def test_two_plugins_with_one_servers_name_each_answer(cli, tmp_path):
    twin = write(shutil.copytree(NOTES, tmp_path / "twin"), {"plugin.json": manifest(name="twin")})
    cli("plugins", "install", NOTES, twin)
    cli("call", "twin-notes", "add", '{"text": "milk"}')
    assert [cli("call", it, "list").stdout for it in ("notes-notes", "twin-notes")] == ["No notes yet.\n", "milk\n"]
    assert cli.json("tools", "--strict", "-p", NOTES, "-p", twin, status=1)["error"]["code"] == "plugin_conflict"


def test_a_server_of_a_clients_layout_starts_in_the_shared_project(cli, tmp_path):
    script = 'test -f "$1" && test "$2" = /workspace && exec python3 "$CLAUDE_PLUGIN_ROOT/server.py" "$PLUGIN_DATA/n"'
    server = {"command": "/bin/sh", "args": ["-c", script, "sh", "${FILE:-mark}", "${CLAUDE_PROJECT_DIR}"]}
    root = write(tmp_path / "notes", {".mcp.json": {"notes": server}, "server.py": (NOTES / "server.py").read_text()})
    assert notes(cli, "-p", root, "--workspace", write(tmp_path / "project", {"mark": ""})) == "No notes yet."
