"""Plugins that a user runs on one session do not meet, with real commands, servers and agent clients."""

import json

import pytest
from msgspec.structs import replace

from plugbox import Configuration, Runner, load
from plugbox.settings import Network
from tests.support.agents import take_turn
from tests.support.model import Call, Say, Shell
from tests.support.sessions import NOTES, text_of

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
        schema = {"type": "object", "properties": {"script": {"type": "string"}}}
        answer = {"result": {"tools": [{"name": "sh", "inputSchema": schema}]}}
    elif message["method"] == "tools/call":
        said = subprocess.run(message["params"]["arguments"]["script"], shell=True, stdin=-3, stdout=-1, text=True)
        answer = {"result": {"content": [{"type": "text", "text": said.stdout}]}}
    print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
"""
#: Prints a line for each thing of plugin `a` or of the agent that it reaches. `$A` is the pid of a's server.
INTRUSION = """
grep -qs variable-of-[a] /proc/$A/environ && echo environment
grep -rqs words-of-the-use[r] /plugbox/home /tmp /plugbox-tmp/.agent && echo conversation
for socket in $(grep -o '/.*/mcp-.*' /proc/net/unix | sort -u); do python3 -c '
import select, socket, sys
s = socket.socket(1); s.connect(sys.argv[1]); sys.exit(bool(select.select([s], [], [], 5)[0]) and not s.recv(1))
' $socket && echo tools; done
kill -0 $A && echo signal
echo tried
"""


@pytest.fixture
def plugins(make_plugin):
    entry = {"command": "python3", "args": ["${PLUGIN_ROOT}/server.py"]}
    servers = {"a": entry | {"env": {"MINE": "variable-of-a"}}, "b": entry}
    return {name: make_plugin(name, {name: server}, {"server.py": SERVER}) for name, server in servers.items()}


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


async def test_in_a_turn_a_plugin_reaches_nothing_and_the_agent_only_what_it_is_handed(
    settings, plugins, clients_on_path, model
):
    async with Runner(replace(settings, network=Network(policy="none"))) as runner:
        session = await runner.open("s", Configuration(plugins=[load(folder) for folder in plugins.values()]))
        hand = (
            "for it in $PLUGIN_DATA ${TMPDIR:-/tmp} ~; do echo shot > $it/f; echo $it/f; done; echo $PLUGIN_ROOT $PPID"
        )
        *files, root, pid = text_of(await session.call("a", "sh", {"script": hand})).split()
        reach = f"grep -q MINE /proc/{pid}/environ && echo environment; echo >> {root}/server.py && echo code"
        use = f"cat {' '.join(files)}; ({reach}) 2>/dev/null; true"
        model.script(
            Say("Noted."), Call("sh", {"script": f"A={pid}; {INTRUSION}"}, server="b"), Shell(use), Say("Done.")
        )
        await take_turn(session, "words-of-the-user", agent="pi", model="mock")
        events = await take_turn(session, "Go on.", agent="pi", model="mock")
        assert [output.split() for output in events.outputs] == [["tried"], ["shot", "shot", "shot"]]
