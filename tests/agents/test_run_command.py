"""`plugbox run`"""

import json
import signal
import threading

import pytest

from tests.support.agents import client_path
from tests.support.model import Call, Fail, Say, Shell
from tests.support.sessions import NOTES


@pytest.fixture
def run(cli, model):
    cli.env |= {"PATH": client_path(), "OPENAI_API_KEY": model.key, "PLUGBOX_NETWORK__POLICY": "none"}
    return ("run", "--agent", "codex", "--model", "mock", "--base-url", model.url.removesuffix("/v1"))


def test_the_answer_goes_to_stdout_and_the_next_command_continues(cli, run, model, tmp_path):
    (tmp_path / "todo.txt").write_text("milk")
    model.script(Call("add", {"text": "hello"}), Shell("cat todo.txt"), Say("Noted\x1b[2J, café."))
    done = cli(
        *run, "-p", NOTES, "--file", tmp_path / "todo.txt", "Remember the walrus.", env={"PYTHONIOENCODING": "ascii"}
    )
    assert done.stdout == "Noted, café.\n"
    assert done.stderr.startswith('> notes/add {"text":"hello"}\n')
    assert done.stderr.endswith("\n  milk\n")

    model.script()
    events = [json.loads(line) for line in cli(*run, "--json", "-", input="\ufeffAnd now?").stdout.splitlines()]
    assert [event["type"] for event in events] == ["started", "conversation", "text", "usage", "finished"]
    assert "Remember the walrus." in model.requests[0].text
    assert "And now?" in model.requests[0].text.splitlines()


def test_a_turn_that_fails_exits_with_1(cli, run, model):
    model.script(Fail(401, "wrong key"))
    assert "answered 401: wrong key [provider_error]" in cli(*run, "Hi.", status=1).stderr


def test_the_answer_streams_and_ctrl_c_cancels(cli, run, model):
    model.script(Say("Early words", pause=(pause := threading.Event())))
    with cli.start(*run, "Talk.") as process:
        assert process.stdout.read(5) == "Early"
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stdout.read()) == (130, "\n")
    pause.set()
