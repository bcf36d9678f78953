"""`plugbox mcp` and `plugbox logs`."""

import json
import os
import signal

import pytest

from plugbox.cli.mcp import name_for
from tests.servers.conftest import LATEST, MOCK, mock, shell
from tests.soak.census import children
from tests.support.messages import tool_call
from tests.support.sessions import text_of

HELLO = {"protocolVersion": "2025-06-18", "capabilities": {"sampling": {}}, "clientInfo": {"name": "t", "version": "1"}}


def lines(*messages, ending="\n"):
    return "".join(json.dumps({"jsonrpc": "2.0"} | message) + ending for message in messages)


@pytest.fixture
def kit(make_plugin):
    servers = {"mock": mock(BANNER="Welcome\n"), "bad": shell("echo no key >&2; exit 4")}
    return make_plugin("kit", servers, {"mock.py": MOCK})


def test_mcp_answers_all_that_came_before_the_end_of_its_input(cli, kit):
    hello = {"id": 0, "method": "initialize", "params": HELLO}
    script = (
        "\ufeff"
        + lines(hello, tool_call("wait", 1), tool_call("about", 2), tool_call("release", 3), ending="\r\n").rstrip()
    )
    done = cli("mcp", "-p", kit, "mock", input=script)
    answers = {answer["id"]: answer["result"] for answer in map(json.loads, done.stdout.splitlines())}
    assert (sorted(answers), done.stderr) == ([0, 1, 2, 3], "")
    assert json.loads(answers[2]["content"][0]["text"])["starts"] == 1
    assert cli("logs", "mock").stdout == "Welcome\n"
    assert cli.json("logs", "bad", status=1)["error"]["code"] == "plugbox_server_not_found"


def test_mcp_tells_its_client_and_its_user_why_the_server_failed_and_ends(cli, kit):
    with cli.start("mcp", "-p", kit, "bad", stderr=-1) as process:
        process.stdin.write(lines({"id": 0, "method": "initialize", "params": HELLO}))
        process.stdin.flush()
        assert process.wait(60) == 1
        assert "no key" in json.loads(process.stdout.read())["error"]["message"]
        assert "exited with status 4" in process.stderr.read()
    assert "no key" in cli.json("logs", "bad")["log"]


def test_mcp_ends_when_its_client_stops_listening(cli, kit):
    with cli.start("mcp", "-p", kit, "mock") as process:
        process.stdout.close()
        process.stdin.write(lines(tool_call("wait", 1), tool_call("echo", 2)))
        process.stdin.flush()
        assert process.wait(60) == 0


def test_mcp_does_not_outlive_a_client_that_dies_during_a_call(cli, kit):
    with cli.start("mcp", "-p", kit, "mock") as process:
        process.stdin.write(lines(tool_call("wait", 1), tool_call("echo", 2)))
        process.stdin.close()
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(60) == 0


def test_mcp_ends_with_the_cause_when_its_sandbox_does(cli, kit):
    with cli.start("mcp", "-p", kit, "mock", stderr=-1) as process:
        process.stdin.write(lines(tool_call("wait", 1), tool_call("echo", 2)))
        process.stdin.flush()
        process.stdout.readline()
        (guest,) = [pid for child in children(process.pid) for pid in children(child)]
        os.kill(guest, signal.SIGKILL)
        assert process.wait(60) == 1
        assert json.loads(process.stdout.read())["error"]["code"] == -32000
        assert "sandbox" in process.stderr.read()


def test_mcp_names_the_servers_there_are(cli, kit):
    assert "mock, bad" in cli("mcp", "-p", kit, "other", status=1).stderr


class Editor:
    """Speaks to a running `plugbox mcp`."""

    def __init__(self, process):
        self.process = process
        self.ask("initialize", **HELLO)

    def read(self, wanted):
        return next(filter(wanted, map(json.loads, self.process.stdout)))

    def ask(self, method, **params):
        self.process.stdin.write(lines({"id": 1, "method": method, "params": params}))
        self.process.stdin.flush()
        return self.read(lambda it: "id" in it)["result"]

    def call(self, tool, **arguments):
        return text_of(self.ask("tools/call", name=tool, arguments=arguments))


SKILLFUL = {
    "mock.py": MOCK,
    "skills/count/SKILL.md": "---\nname: count\ndescription: Counts words.\n---\nRun ${CLAUDE_SKILL_DIR}/count.sh.",
    "skills/count/count.sh": "echo $#",
    "skills/ship/SKILL.md": "---\nname: ship\ndescription: Ships.\ndisable-model-invocation: true\n---\nShip it.",
    "commands/greet.md": "---\ndescription: Greets.\n---\nGreet $ARGUMENTS from !`echo here`.",
}


def test_mcp_with_no_server_serves_tools_skills_and_commands(cli, make_plugin):
    kit = make_plugin("kit", {"mock": mock(), "bad": shell("echo no key >&2; exit 4")}, SKILLFUL)
    with cli.start("mcp", "-p", kit, stderr=-1) as process:
        editor = Editor(process)
        assert editor.call("mock__echo", value="hi") == "hi"
        tools = {it["name"]: it.get("description") for it in editor.ask("tools/list")["tools"]}
        assert tools["skill"].endswith("Skills:\n- count: Counts words.") and "mock__echo" in tools
        script = editor.call("skill", name="count").rpartition("Run ")[2].rstrip(".")
        assert editor.call("run_skill_command", skill="count", command=f"sh {script} a b") == "2\n"
        assert editor.call("skill", name="count", file="count.sh") == "echo $#"
        assert "no file" in editor.call("skill", name="count", file="../../../../etc/passwd")
        assert "Only the user" in editor.call("skill", name="ship")
        assert "status 1" in editor.call("run_skill_command", skill="count", command="echo >> $PLUGIN_ROOT/mock.py")
        assert [it["name"] for it in editor.ask("prompts/list")["prompts"]] == ["greet", "ship"]
        (message,) = editor.ask("prompts/get", name="greet", arguments={"arguments": "`id`"})["messages"]
        assert message["content"]["text"] == "Greet `id` from here."
        process.stdin.close()
        assert (process.wait(60), "no key" in process.stderr.read()) == (0, True)


def test_an_install_shows_in_a_running_mcp(cli, make_plugin):
    with cli.start("mcp") as process:
        editor = Editor(process)
        assert editor.ask("tools/list") == {"tools": []}
        cli("plugins", "install", "--yes", make_plugin("kit", {"mock": mock()}, {"mock.py": MOCK}))
        editor.read(lambda it: it.get("method") == "notifications/tools/list_changed")
        assert editor.call("mock__echo", value="new") == "new"


def test_mcp_runs_a_bare_command_with_its_grants_and_keeps_its_data(cli):
    cli.env["API_KEY"] = "sk-0123456789"
    for starts, flags in (1, []), (2, ["--grant-env", "any:API_KEY"]):
        done = cli("mcp", *flags, "--", "python3", "-IS", "-c", MOCK, LATEST, "-p", input=lines(tool_call("about", 1)))
        facts = json.loads(text_of(json.loads(done.stdout)["result"]))
        assert (facts["starts"], facts["argv"], "API_KEY" in facts["env"]) == (starts, ["-p"], bool(flags))
    assert "after --" in cli("mcp", "--", status=1).stderr


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("npx -y @modelcontextprotocol/server-memory@1.2 /data", "server-memory"),
        ("uvx mcp-server-time==0.6", "mcp-server-time"),
        ("/usr/bin/python3.12 ./tools/notes.py", "notes"),
        ("node", "server"),
    ],
)
def test_a_bare_server_is_named_for_its_package_or_program(command, name):
    assert name_for(command.split()) == name


def test_a_plugins_configured_folder_is_among_its_roots(cli, kit, tmp_path):
    (folder := tmp_path / "my notes").mkdir()
    cli("plugins", "install", "--yes", kit, "--folder", f"{folder}:ro")
    roots = json.loads(cli("call", "mock", "ask", '{"method": "roots/list"}').stdout)["roots"]
    assert [it["uri"] for it in roots] == ["file:///workspace", folder.as_uri()]


def test_a_server_saves_when_mcp_ends(cli, make_plugin):
    script = f'python3 -IS mock.py {LATEST}; sleep 1.2; echo saved > "$PLUGIN_DATA/last"'
    kit = make_plugin("kit", {"mock": shell(script)}, {"mock.py": MOCK})
    cli("mcp", "-p", kit, "mock", input=lines(tool_call("echo", 1)))
    assert cli("exec", "--", "cat", "/plugbox/data/kit/last").stdout == "saved\n"


@pytest.mark.parametrize("server", [["mock"], []])
def test_mcp_tells_a_waiting_client_why_its_sandbox_cannot_start(cli, kit, tmp_path, server):
    env = {"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"}
    call = lines(tool_call("echo" if server else "mock__echo", 1))
    done = cli("mcp", "--sandbox", "docker", "-p", kit, *server, input=call, env=env, status=1)
    assert "No Docker engine" in done.stderr and "No Docker engine" in json.loads(done.stdout)["error"]["message"]


def test_mcp_on_docker_serves_tools_and_skills_that_are_asked_for_before_its_sandbox_is_up(
    cli, make_plugin, docker_client
):
    kit = make_plugin("kit", {"mock": mock()}, SKILLFUL)
    with cli.start("mcp", "--sandbox", "docker", "-p", kit) as process:
        editor = Editor(process)
        assert editor.call("run_skill_command", skill="count", command="sh $SKILL_DIR/count.sh a") == "1\n"
        assert editor.call("mock__echo", value="hi") == "hi"
    with cli.start("mcp", "--sandbox", "docker", "-p", kit, "mock") as process:
        editor = Editor(process)
        assert "echo" in [it["name"] for it in editor.ask("tools/list")["tools"]]
        assert json.loads(editor.call("about"))["starts"] == 2
    cli("sessions", "rm", "default")


def test_a_plugin_with_a_folder_leaves_a_running_mcp_when_it_is_disabled(cli, make_plugin, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    cli("plugins", "install", "--yes", make_plugin("kit", {"mock": mock()}, {"mock.py": MOCK}), "--folder", folder)
    with cli.start("mcp") as process:
        editor = Editor(process)
        assert editor.call("mock__echo", value="in") == "in" and editor.ask("tools/list")["tools"]
        cli("plugins", "disable", "kit")
        editor.read(lambda it: it.get("method") == "notifications/tools/list_changed")
        assert editor.ask("tools/list") == {"tools": []}
