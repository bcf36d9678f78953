"""The commands that open a session, run as a user runs them."""

import asyncio
import json
import os
import pty
import random
import signal
import subprocess
import sys
import time

import pytest

from tests.support.sandboxes import eventually, host_processes
from tests.support.sessions import NOTES, PLUGBOX


def test_tools_prints_the_report(cli):
    report = cli.json("tools", "-p", NOTES, "--disable", "notes/add")
    server = {"name": "notes", "plugin": "notes", "transport": "stdio", "state": "ready", "tools": ["list"]}
    assert report["servers"] == [server | {"error": None, "warnings": [], "activity": None}]
    assert [list(skill) for skill in report["skills"]] == [["name", "description", "path"]]
    assert (report["skipped"], report["warnings"]) == ([], [])
    assert "server notes (stdio, from notes): ready\n  add, list\nskill keep-notes" in cli("tools", "-p", NOTES).stdout


def test_data_lasts_from_one_command_to_the_next_but_the_configuration_does_not(cli):
    assert cli("call", "-p", NOTES, "notes", "add", '{"text": "日本語"}').stdout == "Saved note 1.\n"
    assert cli("call", "-p", NOTES, "notes", "add", "-", input='\ufeff{"text":\r\n"two"}').stdout == "Saved note 2.\n"
    assert cli.json("call", "-p", NOTES, "notes", "list")["content"] == [{"type": "text", "text": "日本語\ntwo"}]
    assert "\\u65e5" in cli("call", "-p", NOTES, "notes", "list", env={"PYTHONIOENCODING": "ascii"}).stdout
    assert cli.json("call", "notes", "list", status=1)["error"]["code"] == "plugbox_server_not_found"
    assert "must be a string" in cli("call", "-p", NOTES, "notes", "add", status=1).stdout


@pytest.mark.parametrize("arguments", [[], ["nope"], ["call", "a"], ["call", "a", "b", "[]"], ["exec"], ["sessions"]])
def test_wrong_usage_exits_with_2(cli, arguments):
    assert cli(*arguments, status=2).stderr.startswith("usage: plugbox")
    assert json.loads(cli(*arguments, "--json", status=2).stdout)["error"]["code"] == "invalid_input"


def test_a_broken_package_gets_its_code_and_one_sentence(cli, tmp_path):
    (tmp_path / "plugin.json").write_text("{")
    [line] = cli("tools", "-p", tmp_path, status=1).stderr.splitlines()
    assert "plugin.json" in line and "plugin_invalid" in line


def test_a_servers_text_cannot_steer_the_terminal(cli, make_plugin):
    plugin = make_plugin("p", {"s": {"command": "sh", "args": ["-c", r"printf '\033]0;title\007boom' >&2; exit 3"]}})
    done = cli("tools", "-p", plugin)
    assert "status 3" in done.stdout and "boom" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr


def test_exec_passes_streams_and_status_on(cli, tmp_path):
    done = cli("exec", "--", "sh", "-c", "pwd; cat; echo --json >&2; exit 9", input="in\n", status=9)
    assert (done.stdout, done.stderr) == ("/workspace\nin\n", "--json\n")
    cli("exec", "--", "sh", "-c", "kill -TERM $$", status=128 + signal.SIGTERM)
    assert cli.json("exec", "--", "cat", input="é")["stdout"] == "é"
    assert "no such program" in cli("exec", "--", "nonesuch", status=1).stderr
    data = random.Random(1).randbytes(5_000_000)
    (tmp_path / "in").write_bytes(data)
    with open(tmp_path / "in") as source:
        assert subprocess.run([PLUGBOX, "exec", "cat"], env=cli.env, stdin=source, capture_output=True).stdout == data


@pytest.mark.parametrize("arguments", [["exec", "echo", "hi"], ["call", "-p", NOTES, "notes", "list", "--json"]])
def test_output_that_cannot_be_written_is_a_failure(cli, arguments):
    with open("/dev/full", "w") as full, cli.start(*arguments, stdout=full, stderr=subprocess.PIPE) as process:
        [line] = process.communicate()[1].splitlines()
    assert (process.returncode, "No space left" in line) == (1, True)


def test_a_guard_that_a_typo_leaves_off_is_named(cli, tmp_path):
    [warning] = cli.json("tools", "-p", NOTES, "--disable", "ad", "--disable", "list")["warnings"]
    assert "'ad'" in warning["reason"]
    for typo, meant in (("netwrok", "network"), ("disableTools", "disabledTools")):
        (tmp_path / "c.json").write_text(json.dumps({typo: None, "systemPrompt": "", "defaultModel": ""}))
        assert f"write {meant}" in cli("tools", "--config", tmp_path / "c.json", status=1).stderr
    assert "-p" in cli("tools", "--config", NOTES / "plugin.json", status=1).stderr


def test_a_bundled_program_without_its_dot_slash_gets_the_fix(cli, make_plugin):
    report = cli.json("tools", "-p", make_plugin("p", {"s": {"command": "srv.py"}}, {"srv.py": "#!/bin/sh\n"}))
    assert "write ./srv.py" in report["servers"][0]["error"]
    assert report["warnings"][0]["fix"] == "Write ./srv.py."


def test_mcp_fails_with_the_cause_also_when_its_input_has_ended(cli, make_plugin):
    plugin = make_plugin("p", {"s": {"command": "sh", "args": ["-c", "exit 3"]}})
    request = '{"jsonrpc": "2.0", "id": 1, "method": "tools/list"}\n'
    assert "status 3" in cli("mcp", "s", "-p", plugin, input=request, status=1).stderr


def test_exec_says_when_its_command_ran_out_of_memory(cli):
    hog = "import time; held = b'x' * (400 << 20); time.sleep(20)"
    env = {"PLUGBOX_LIMITS__MEMORY_BYTES": str(100 << 20)}
    with cli.start("exec", "--", "python3", "-c", hog, env=env, stderr=subprocess.PIPE) as process:
        assert "ran out of memory" in process.communicate()[1]


@pytest.mark.parametrize("text", ["", "{", '{"format": 1}', "\0\0\0"])
def test_a_damaged_record_is_named_and_rebuilt_and_no_data_is_orphaned(cli, home, text):
    record = home / "sessions/default/session.json"
    cli("exec", "touch", "kept")
    record.write_text(text)
    done = cli("exec", "ls")
    assert (done.stdout, str(record) in done.stderr) == ("kept\n", True)
    record.write_text(text)
    cli("sessions", "rm", "default")
    assert list((home / "storage").iterdir()) == []


def test_a_record_that_cannot_be_rebuilt_hides_no_other_session_and_can_be_removed(cli, home):
    cli("exec", "--session", "good", "true")
    (home / "sessions/damaged").mkdir()
    (home / "sessions/damaged/session.json").touch()
    listed = cli("sessions", "list")
    assert (listed.stdout.split()[0], len(listed.stdout.splitlines()), "damaged" in listed.stderr) == ("good", 1, True)
    assert "sessions rm damaged" in cli("exec", "--session", "damaged", "true", status=1).stderr
    cli("sessions", "rm", "damaged")
    assert cli("sessions", "list").stderr == ""


@pytest.mark.parametrize("words", [("notes", "list"), ("-p", "no-such-folder", "notes", "list")])
def test_a_refused_command_leaves_no_new_session_and_keeps_an_old_one(cli, home, words):
    cli("call", "--session", "typo", *words, status=1)
    assert [path for folder in ("sessions", "storage") for path in (home / folder).iterdir()] == []
    cli("exec", "touch", "kept")
    cli("call", *words, status=1)
    assert cli("exec", "ls").stdout == "kept\n"


def test_an_engine_that_was_never_reached_does_not_hold_up_a_removal(cli, tmp_path):
    env = {"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"}
    cli("exec", "true")
    assert "No Docker engine" in cli("exec", "--sandbox", "docker", "true", env=env, status=1).stderr
    cli("sessions", "rm", "default", env=env)


def test_data_that_an_uninstall_kept_can_still_be_deleted(cli):
    cli("call", "-p", NOTES, "notes", "add", '{"text": "old"}')
    cli("plugins", "uninstall", "notes", "--yes")
    assert cli("call", "-p", NOTES, "notes", "list").stdout == "No notes yet.\n"


def test_exec_ends_when_its_reader_goes_away(cli):
    with cli.start("exec", "--", "yes") as process:
        assert process.stdout.readline() == "y\n"
        process.stdout.close()
        assert process.wait(30) == 128 + signal.SIGPIPE


def on_terminal(cli, *arguments):
    ours, theirs = pty.openpty()
    with cli.start(*arguments, stdin=theirs, stdout=theirs, stderr=theirs, env={"TERM": "xterm", "COLUMNS": "80"}):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError), open(ours, "rb", 0) as terminal:
            while True:
                shown += terminal.read(4096)
    return shown.decode()


def test_on_a_terminal_exec_gives_one_and_slow_servers_show_progress(cli, make_plugin):
    assert "/dev/pts/" in on_terminal(cli, "exec", "--", "tty")
    slow = make_plugin("p", {"slow": {"command": "sh", "args": ["-c", "sleep 5"]}})
    assert "starting" in on_terminal(cli, "tools", "-p", slow)


def test_the_host_and_other_sessions_cannot_be_read(cli, home, tmp_path):
    (tmp_path / "planted").write_text("planted-file")
    cli("call", "-p", NOTES, "--session", "other", "notes", "add", '{"text": "planted-note"}')
    look = f"cat {tmp_path}/planted /proc/*/environ; env; grep -r planted {home} /plugbox /workspace; true"
    seen = cli("exec", "-p", NOTES, "--", "sh", "-c", look, env={"SECRET": "planted-variable"}).stdout
    assert "HOME=/plugbox/home" in seen and "planted-" not in seen


def test_a_workspace_is_the_users_own_folder(cli, tmp_path):
    cli("exec", "--workspace", ".", "--", "touch", "made", cwd=tmp_path)
    assert (tmp_path / "made").stat().st_uid == os.getuid()
    cli("exec", "--workspace", f"{tmp_path}:ro", "--", "rm", "made", status=1)
    assert "not a folder" in cli("exec", "--workspace", tmp_path / "made", "--", "true", status=1).stderr


def test_commands_overlap_on_a_new_session_and_keep_it_from_removal(cli):
    adding = [cli.start("call", "-p", NOTES, "notes", "add", json.dumps({"text": str(n)})) for n in range(4)]
    assert [process.communicate()[0][:5] for process in adding] == ["Saved"] * 4
    with cli.start("exec", "--", "sh", "-c", "echo in; cat") as held:
        assert held.stdout.readline() == "in\n"
        assert sorted(cli("call", "-p", NOTES, "notes", "list").stdout.split()) == list("0123")
        assert cli.json("sessions", "rm", "default", status=1)["error"]["code"] == "session_busy"
    cli("sessions", "rm", "default", "typo", status=1)
    cli("sessions", "clear-cache")
    assert [each["id"] for each in cli.json("sessions", "list")["sessions"]] == ["default"]
    cli("sessions", "rm", "default")
    assert cli("sessions", "list").stdout == ""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_process_outlives_a_command(cli, number):
    marker = f"{os.getpid()}.{int(number)}555"
    with cli.start("exec", "--", "sh", "-c", f"(setsid sleep {marker} &); echo in; sleep {marker}") as process:
        assert process.stdout.readline() == "in\n"
        process.send_signal(number)
        assert process.wait(30) in (-number, 128 + number)
    assert asyncio.run(eventually(lambda: not host_processes(marker)))


def test_a_kill_at_any_moment_leaves_no_half_written_package(cli, home, make_plugin):
    files = {f"lib/{n}": bytes([n % 256]) * 20_000 for n in range(1000)}
    plugin, rng = make_plugin("big", files=files), random.Random(7)
    for attempt in range(6):
        before = set(home.glob("storage/*/state/plugins/big"))
        with cli.start("exec", "-p", plugin, "--session", f"s{attempt}", "--", "cat") as process:
            deadline = time.monotonic() + 60
            while set(home.glob("storage/*/state/plugins/big")) == before:
                assert time.monotonic() < deadline
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.03 * attempt))
            process.kill()
    for attempt in range(6):
        count = "cat /plugbox/plugins/big/????????????????/lib/* | wc -c"
        assert cli("exec", "-p", plugin, "--session", f"s{attempt}", "--", "sh", "-c", count).stdout == "20000000\n"
    assert list(home.glob("storage/*/state/plugins/big/*.draft")) == []


def test_doctor_starts_a_sandbox_and_names_what_holds_each_limit(cli, home):
    checks = {check["name"]: check for check in cli.json("doctor")["checks"]}
    assert checks["sandbox"]["ok"] and checks["python3"]["detail"].startswith("Python 3")
    assert all("held by" in checks[f"{name} limit"]["detail"] for name in ("memory", "process", "CPU", "disk"))
    assert os.listdir(home / "storage") == []


def test_doctor_names_a_denied_namespace_and_a_fix(cli, tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    [failed] = [check for check in cli.json("doctor", env=env, status=1)["checks"] if check["name"] == "namespaces"]
    assert "No permissions" in failed["detail"] and failed["fix"] and not failed["ok"]
    assert cli("exec", "--", "echo", "ran", env=env, status=1).stdout == ""


def test_a_call_imports_nothing_heavy(cli):
    command = [sys.executable, "-X", "importtime", "-m", "plugbox", "call", "-p", NOTES, "notes", "list"]
    lines = subprocess.run(command, env=cli.env, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "asyncio" in imported
    assert not imported & {"pydantic", "structlog", "rich", "mcp", "docker", "fastapi", "httpx", "pycurl", "dns"}


def test_tools_can_show_descriptions_and_schemas(cli):
    assert "  add\n    Save a note.\n    - text (string, required)\n  list\n" in cli("tools", "-l", "-p", NOTES).stdout
    [add, _] = cli.json("tools", "--long", "-p", NOTES)["servers"][0]["definitions"]
    assert add["inputSchema"]["required"] == ["text"]
