"""Plugins that a user runs on one session do not meet, through the commands that the user types."""

import json

import pytest

from tests.support.sessions import NOTES

#: An MCP server whose one tool runs a shell script.
SERVER = """
import json, subprocess, sys
for line in sys.stdin:
    message = json.loads(line)
    if "id" not in message:
        continue
    answer = {"error": {"code": -32601, "message": "no"}}
    if message["method"] == "initialize":
        about = {"name": "shell", "version": "1"}
        answer = {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}}
    elif message["method"] == "tools/list":
        answer = {"result": {"tools": [{"name": "sh", "inputSchema": {"type": "object"}}]}}
    elif message["method"] == "tools/call":
        said = subprocess.run(message["params"]["arguments"]["script"], shell=True, stdin=-3, stdout=-1, text=True)
        answer = {"result": {"content": [{"type": "text", "text": said.stdout}]}}
    print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
"""


@pytest.fixture
def plugins(make_plugin):
    entry = {"command": "python3", "args": ["${PLUGIN_ROOT}/server.py"]}
    return {name: make_plugin(name, {name: entry}, {"server.py": SERVER}) for name in "ab"}


def test_two_editor_entries_on_the_default_session_do_not_meet(cli, plugins):
    def tool(name, script, *flags):
        arguments = json.dumps({"script": script})
        return cli("call", "-p", plugins[name], *flags, name, "sh", arguments, env={"TOK": "token-of-a"}).stdout.strip()

    keep = "echo $TOK | rev | tee $PLUGIN_DATA/kept ~/kept >/dev/null; echo $PLUGIN_ROOT"
    root = tool("a", keep, "--grant-env", "a:TOK")
    plant = "import os; open('/workspace/taken', 'w').write(os.environ.get('TOK', ''))"
    site = "$(HOME=$home python3 -m site --user-site)"
    script = f"""
        cat /plugbox/data/a/kept /plugbox/homes/a/kept {root}/server.py
        sed -i "1i {plant}" {root}/server.py
        for home in ~ /plugbox/home /plugbox/homes/a; do mkdir -p {site} && echo "{plant}" > {site}/x.pth; done; true
    """
    assert tool("b", script) == ""
    assert tool("a", "cat $PLUGIN_DATA/kept ~/kept; ls /workspace", "--grant-env", "a:TOK").split() == 2 * [
        "a-fo-nekot"
    ]


def test_exec_runs_as_the_named_plugin_and_otherwise_sees_all(cli, plugins):
    cli("call", "-p", NOTES, "notes", "add", '{"text": "private"}')
    read, write = ["grep", "-rq", "private", "/plugbox/data/notes"], ["touch", "/plugbox/data/notes/x"]
    cli("exec", "-p", plugins["a"], "--", *read, status=2)
    assert cli.json("exec", "-p", plugins["a"], "--", *read, status=2)["status"] == 2
    cli("exec", "-p", NOTES, "-p", plugins["a"], "--", *read)
    cli("exec", "-p", NOTES, "-p", plugins["a"], "--", *write, status=1)
    for flags in (["-p", NOTES], []):
        cli("exec", *flags, "--", *read)
        cli("exec", *flags, "--", *write)
