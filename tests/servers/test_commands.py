"""`plugbox mcp` and `plugbox logs`."""

import json
import os
import signal

import pytest

from tests.servers.conftest import MOCK, mock, shell
from tests.soak.census import children
from tests.support.messages import tool_call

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
