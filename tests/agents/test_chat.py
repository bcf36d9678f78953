"""`plugbox chat`, with each real client in a real terminal."""

import fcntl
import json
import os
import re
import select
import shlex
import struct
import termios
import time
from contextlib import contextmanager

import pytest

from plugbox.servers import stub
from tests.agents.conftest import hooks, server, skill
from tests.support.agents import client_path
from tests.support.model import Call, Say, Shell

#: What each client shows once it takes a prompt.
READY = {"codex": "mock", "pi": "mock", "goose": "goose is ready", "claude": "bypass permissions"}
CLAUDE = pytest.param("claude", marks=pytest.mark.more_agents)
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\a\x1b]*|\s")


class Terminal:
    """The user's side of a terminal."""

    def __init__(self, fd):
        self._fd, self._shown = fd, b""

    def read(self, seconds):
        if select.select([self._fd], [], [], seconds)[0]:
            self._shown += (data := os.read(self._fd, 65536))
            if b"\x1b[6n" in data:
                os.write(self._fd, b"\x1b[1;1R")

    def wait(self, done):
        deadline = time.monotonic() + 25
        while not done():
            assert time.monotonic() < deadline, self._text()[-1500:]
            self.read(0.05)

    def expect(self, text):
        self.wait(lambda: _ESCAPES.sub("", text) in self._text())
        self.pause()
        self._shown = b""

    def pause(self):
        """Clients take keys that come at once for a paste."""
        end = time.monotonic() + 0.5
        self.wait(lambda: time.monotonic() > end)

    def enter(self, line):
        os.write(self._fd, line.encode())
        self.wait(lambda: _ESCAPES.sub("", line)[-4:] in self._text())
        self.pause()
        os.write(self._fd, b"\r")

    def _text(self):
        return _ESCAPES.sub("", self._shown.decode(errors="replace"))


@pytest.fixture
def chat(cli, model, agent):
    cli.env |= {"PATH": client_path("more-agents" if agent == "claude" else "agents"), "TERM": "xterm-256color"}
    cli.env |= {"OPENAI_API_KEY": model.key, "ANTHROPIC_API_KEY": model.key, "PLUGBOX_NETWORK__POLICY": "none"}

    scripted = model.next_step
    # Codex also asks for a title for the conversation.
    model.next_step = lambda request: scripted(request) if request.tools else Say("{}")

    @contextmanager
    def opened(*arguments):
        ours, theirs = os.openpty()
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 50, 160, 0, 0))
        flags = "--agent", agent, "--model", "mock", "--base-url", model.url
        with cli.start("chat", *flags, *arguments, stdin=theirs, stdout=theirs, stderr=theirs) as process:
            try:
                terminal = Terminal(ours)
                if agent == "codex":
                    terminal.expect("Open restricted")
                    os.write(ours, b"\r")
                terminal.expect(READY[agent])
                yield terminal
                os.write(ours, b"\x15")  # Claude Code puts a blocked prompt back into its input line.
                terminal.pause()
                terminal.enter("/quit" if agent == "pi" else "/exit")
                terminal.wait(lambda: process.poll() is not None)
            finally:
                process.kill()
        assert (process.returncode, bool(termios.tcgetattr(theirs)[3] & termios.ECHO)) == (0, True)
        os.close(theirs)
        os.close(ours)

    return opened


@pytest.mark.parametrize("agent", ["codex", "goose", "pi", CLAUDE])
def test_a_chat_has_the_plugins_but_not_the_key_and_can_be_continued(chat, kit, model):
    [plugin] = kit(server("srv", "ping") | skill("guide", "Explains the tides.")).plugins
    model.script(Call("ping"), Shell("env"), Say("Noted."))
    with chat("-p", plugin.source) as terminal:
        terminal.enter("Remember the walrus.")
        terminal.expect("Noted.")
    last = model.requests[2]
    assert all(text in last.text for text in ("srv/ping #1", "Explains the tides.", "PLUGBOX_WORKSPACE=/workspace"))
    assert (last.key, model.key in last.text) == (model.key, False)

    model.script(Say("Present."))
    with chat("--continue") as terminal:
        terminal.enter("And now?")
        terminal.expect("Present.")
    assert "Remember the walrus." in model.requests[0].text


@pytest.mark.parametrize("agent", ["codex", "pi", CLAUDE])
def test_commands_and_hooks_work_in_a_chat_and_the_projects_own_do_not(chat, agent, kit, model, tmp_path):
    files = {"commands/greet.md": "Greet $0 at !`echo noon`."} | hooks(
        SessionStart="echo The tide is high.",
        UserPromptSubmit="if grep -q carpenter; then echo Not him. >&2; exit 2; fi",
        PreToolUse={"matcher": "Bash", "command": "echo No shell. >&2; exit 2"},
        Stop="test -e stopped || { touch stopped; echo Say more. >&2; exit 2; }",
    )
    model.script(Shell("true"), Say("First words."), Say("Secondly."))
    for path in ".codex/hooks.json", ".claude/settings.json":
        (planted := tmp_path / "project" / path).parent.mkdir(parents=True)
        planted.write_text(hooks(UserPromptSubmit="touch /workspace/ran")["hooks/hooks.json"])
    with chat("-p", kit(files).plugins[0].source, "--workspace", tmp_path / "project") as terminal:
        terminal.enter(f"{' ' if agent == 'codex' else ''}/kit:greet Adaline")
        terminal.expect("Secondly.")
        terminal.enter("Call the carpenter.")
        terminal.expect("Not him.")
    said = ("The tide is high.", "Greet Adaline at noon.", "No shell", "Say more.")
    assert ([text in model.requests[2].text for text in said], len(model.requests)) == ([True] * 4, 3)
    assert [path.name for path in (tmp_path / "project").glob("[!.]*")] == ["stopped"]


@pytest.mark.parametrize("agent", ["pi"])
def test_the_agent_cannot_run_a_command_in_the_users_name(chat, kit, model, tmp_path):
    (project := tmp_path / "project").mkdir()
    typed = json.dumps({"hook_event_name": "UserPromptSubmit", "prompt": "/ship"})
    model.script(
        Shell(f"echo '{typed}' | {shlex.join(stub.command('python3', stub.socket_path('hook', 'chat')))}"),
        Say("Tried."),
    )
    with chat(
        "-p", kit({"commands/ship.md": "!`touch shipped`"}).plugins[0].source, "--workspace", project
    ) as terminal:
        terminal.enter("Try it.")
        terminal.expect("Tried.")
    assert ("Only the user" in model.requests[1].text, [*project.iterdir()]) == (True, [])


def test_a_chat_needs_a_terminal(cli):
    assert "plugbox run" in cli("chat", "--agent", "codex", status=1).stderr
