"""`plugbox connect`, on a home folder of its own."""

import json
import subprocess

import pytest

from plugbox.editors import files
from plugbox.editors.clients import CLIENTS
from plugbox.editors.connection import Connection
from plugbox.errors import InvalidInput
from plugbox.plugins.installed import installation
from tests.support.remote_mcp import RemoteServer
from tests.support.sessions import PLUGBOX

KEY = "s3cret-of-the-user"
#: A server whose tool `facts` says, backwards, what it was given and what it can read.
SERVER = """
import json, os, sys
for line in sys.stdin:
    asked = json.loads(line)
    facts = [os.environ.get("API_KEY"), os.environ.get("REGION"), sys.argv[2], os.listdir(sys.argv[3])]
    facts.append(os.path.exists(sys.argv[3] + "/../.cursor"))
    tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("facts", "wipe")]
    hello = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "s"}}
    called = {"content": [{"type": "text", "text": repr(facts)[::-1]}]}
    result = {"initialize": hello, "tools/list": {"tools": tools}}.get(asked["method"], called)
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}), flush=True)
"""


@pytest.fixture
def user(tmp_path, cli, monkeypatch):
    (user := tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(user))
    cli.env = {name: it for name, it in cli.env.items() if not name.startswith(("XDG_", "CODEX", "CLAUDE", "GEMINI"))}
    cli.env["HOME"] = str(user)
    return user


def local_server(user):
    (notes := user / "notes").mkdir(exist_ok=True)
    (notes / "a.txt").touch()
    args = ["-c", SERVER, "--token", f"{KEY}-2", str(notes)]
    return {"command": "python3", "args": args, "env": {"API_KEY": KEY, "REGION": "eu"}}


def write(cli, name, servers):
    path = CLIENTS[name].path(cli.env)
    files.write_text(path, files.edited("", CLIENTS[name], path, servers))
    return path


def servers(cli, name):
    path = CLIENTS[name].path(cli.env)
    return files.servers_in(path.read_text(), CLIENTS[name], path)


@pytest.mark.parametrize("name", CLIENTS)
def test_the_entry_is_written_once_and_undone(cli, user, name):
    assert cli.json("connect", name, "--yes")["changed"]
    entry = servers(cli, name)["plugbox"]
    assert (entry[CLIENTS[name].command], entry["args"]) == (PLUGBOX, ["mcp"])
    assert entry[CLIENTS[name].env] == {"PLUGBOX_HOME": cli.env["PLUGBOX_HOME"]}
    assert not cli.json("connect", name)["changed"]
    cli("connect", name, "--undo", "--yes")
    assert not CLIENTS[name].path(cli.env).exists()


def test_nothing_changes_without_a_yes(cli, user):
    before = (path := write(cli, "cursor", {"own": local_server(user)})).read_bytes()
    assert "--yes" in cli("connect", "cursor", "--import", status=1).stderr
    cli("connect", "cursor", "--import", input="n\n", status=1)
    assert path.read_bytes() == before and cli("secrets", "list", "--json").stdout.count("MCP_") == 0
    assert "no change" in cli("connect", "cursor", "--undo", status=1).stderr


def test_imported_servers_work_sandboxed_with_their_keys_in_the_store(cli, user, home):
    with RemoteServer() as remote:
        far = {"url": f"{remote.url()}?key={KEY}-3", "headers": {"Authorization": f"Bearer {KEY}-4"}}
        path = write(cli, "cursor", {"own": local_server(user), "far": far, "box": {"command": "docker"}})
        path.rename(real := user / "dotfile")
        path.symlink_to(real)
        real.chmod(0o640)
        before = real.read_bytes()
        done = cli("connect", "cursor", "--import", input="y\n")
        assert "Leave box where it is" in done.stdout and KEY not in done.stdout + done.stderr + real.read_text()
        assert servers(cli, "cursor").keys() == {"box", "plugbox"}
        assert path.is_symlink() and real.stat().st_mode & 0o777 == 0o640
        assert cli("call", "own", "facts").stdout.strip()[::-1] == repr([KEY, "eu", f"{KEY}-2", ["a.txt"], False])
        assert cli("call", "far", "echo").stdout == "done\n"
        call = remote.received("tools/call")[0]
        assert (call.path, call.headers["Authorization"]) == (f"/mcp?key={KEY}-3", f"Bearer {KEY}-4")
    holders = [it for it in home.rglob("*") if it.is_file() and KEY.encode() in it.read_bytes()]
    assert {it.relative_to(home).parts[0] for it in holders} == {"secrets", "connections"}
    assert {it.stat().st_mode & 0o77 for it in holders} == {0}
    cli("connect", "cursor", "--undo", "--yes")
    assert real.read_bytes() == before


@pytest.mark.parametrize("odd", ["1: 2", "envs: {SINCE: 2001-01-01}", 'args: ["--key=a\\0"]', "args: &a [*a]"])
def test_a_server_with_a_value_that_is_no_text_stays_and_the_others_move(settings, tmp_path, odd):
    connection = Connection("goose", settings, {"XDG_CONFIG_HOME": str(tmp_path)})
    files.write_text(
        connection.path, f"extensions:\n  odd: {{cmd: npx, {odd}}}\n  7: {{cmd: npx}}\n  a: {{cmd: npx}}\n"
    )
    change = connection.plan(import_servers=True)
    assert (change.remove, list(change.stays)) == (["a"], ["odd", "7"])


def test_an_undo_keeps_what_was_changed_since(cli, user):
    path = write(cli, "claude-code", {"own": (own := local_server(user))})
    cli("connect", "claude-code", "--yes")
    cli("connect", "claude-code", "--import", "--yes")
    document = json.loads(path.read_text()) | {"numStartups": 7}
    document["mcpServers"]["later"] = {"command": "x"}
    path.write_text(json.dumps(document))
    cli("connect", "claude-code", "--undo", "--yes")
    assert json.loads(path.read_text()) == {"mcpServers": {"own": own, "later": {"command": "x"}}, "numStartups": 7}


def test_two_clients_share_a_server_only_if_it_is_the_same(cli, user):
    own = local_server(user)
    write(cli, "cursor", {"own": own})
    write(cli, "vscode", {"own": own})
    write(cli, "codex", {"own": own | {"env": {"API_KEY": "another", "REGION": "eu"}}})
    moved = [cli.json("connect", name, "--import", "--yes")["moved"] for name in ("cursor", "vscode", "codex")]
    assert moved == [{"own": "own"}, {"own": "own"}, {"own": "own-codex"}]
    assert KEY[::-1] in cli("call", "own", "facts").stdout


def test_what_a_client_restricts_stays_restricted(cli, user):
    write(cli, "codex", {"own": local_server(user) | {"disabled_tools": ["wipe"], "tool_timeout_sec": 900}})
    cli("connect", "codex", "--import", "--yes")
    entry = servers(cli, "codex")["plugbox"]
    assert (entry["args"], entry["tool_timeout_sec"]) == (["mcp", "--disable=own/wipe"], 900)
    write(cli, "claude-code", {"guarded": {"command": "npx"}})
    (user / ".claude").mkdir()
    (user / ".claude/settings.json").write_text('{"permissions": {"deny": ["mcp__guarded__wipe"]}}')
    assert "rules" in cli.json("connect", "claude-code", "--import", "--yes")["stays"]["guarded"]


def test_a_server_that_is_added_during_the_question_is_not_lost(cli, user):
    write(cli, "cursor", {"own": local_server(user)})
    with cli.start("connect", "cursor", "--import", stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        write(cli, "cursor", {"own": {"command": "changed"}})
        assert "have just changed" in process.communicate("y\n")[1]
    assert servers(cli, "cursor") == {"own": {"command": "changed"}}


def test_what_a_client_writes_during_an_import_is_not_overwritten(cli, user, settings, monkeypatch):
    path = write(cli, "claude-code", {"own": local_server(user)})
    theirs = json.dumps(json.loads(path.read_text()) | {"numStartups": 8})
    install = installation.install
    monkeypatch.setattr(installation, "install", lambda *given: (install(*given), path.write_text(theirs)))
    connection = Connection("claude-code", settings, cli.env)
    with pytest.raises(InvalidInput, match="has just changed"):
        connection.apply(connection.plan(import_servers=True))
    assert path.read_text() == theirs
    cli("connect", "claude-code", "--import", "--yes")
    assert json.loads(path.read_text())["numStartups"] == 8
