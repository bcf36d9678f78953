"""`plugbox run`"""

import base64
import json
import os
import select
import signal
import subprocess
import threading
from contextlib import contextmanager

import pytest

from tests.agents.test_clients import PNG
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


@contextmanager
def on_terminal(cli, *arguments):
    """The process, and a function that reads its terminal up to a text."""
    ours, theirs = os.openpty()

    def until(text):
        shown = b""
        while text.encode() not in shown:
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 4096)
        return shown.decode()

    with cli.start(*arguments, stdout=theirs) as process:
        yield process, until
    os.close(theirs)
    os.close(ours)


def test_the_answer_streams_to_a_terminal_and_ctrl_c_cancels(cli, run, model):
    model.script(Say("Half a thought", broken=True), Say("Early words", pause=(pause := threading.Event())))
    with on_terminal(cli, *run, "Talk.") as (process, until):
        assert until("Early") == "Half\r\x1b[JEarly"
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    pause.set()


def test_an_answer_that_is_retried_is_printed_once(cli, run, model):
    model.script(Say("Half a thought", broken=True), Say("A whole thought."))
    assert cli(*run, "Talk.").stdout == "A whole thought.\n"


def test_json_on_a_terminal_cannot_steer_it(cli, run, model):
    model.script(Say(text := "a\x9b2J\u202eb"))
    with on_terminal(cli, *run, "--json", "Talk.") as (_, until):
        shown = until('"finished"')
    assert shown.isascii()
    assert {"type": "text", "text": text} in map(json.loads, shown.splitlines()[:-1])


def test_a_file_of_the_project_is_replaced_only_on_request(cli, run, tmp_path):
    (project := tmp_path / "project").mkdir()
    (own := project / "README.md").write_text("mine")
    (other := tmp_path / "README.md").write_text("other")
    run = (*run, "--workspace", project)
    assert "--overwrite" in cli(*run, "--file", other, "Hi.", status=1).stderr
    cli(*run, "--file", own, "Hi.")
    assert own.read_text() == "mine"
    cli(*run, "--file", other, "--overwrite", "Hi.")
    assert own.read_text() == "other"


def test_an_endless_prompt_is_refused(cli, run):
    with open("/dev/zero") as endless, cli.start(*run, "-", stdin=endless, stderr=subprocess.PIPE) as process:
        assert ("--file" in process.stderr.read(), process.wait()) == (True, 1)


def test_an_images_type_is_that_of_its_content(cli, run, model, tmp_path):
    (image := tmp_path / "dot.jpg").write_bytes(base64.b64decode(PNG))
    cli(*run, "--image", image, "Look.")
    assert "data:image/png;" in model.requests[0].text
    image.write_text("<html>")
    assert "is not a PNG" in cli(*run, "--image", image, "Look.", status=1).stderr


def test_a_file_past_the_disk_limit_is_refused_unread(cli, run, tmp_path):
    with open(huge := tmp_path / "huge", "wb") as file:
        file.truncate(1 << 40)
    assert "disk_bytes" in cli(*run, "--file", huge, "Hi.", status=1).stderr
