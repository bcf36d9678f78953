"""The adapters whose clients the default tests lack, on output that was recorded from those clients."""

import json
import os
import re
from uuid import uuid4

import pytest
from msgspec.structs import replace

from plugbox import Configuration
from plugbox.agents import catalogue
from plugbox.agents.adapter import ConversationLost, ExposedServer, ModelEndpoint, Setup
from plugbox.agents.events import Conversation, Finished, Reasoning, ToolCall, ToolResult
from tests.agents import recording
from tests.agents.conftest import stdio
from tests.support.agents import MORE
from tests.support.model import SHELLS, Call, Fail, Say, Shell
from tests.support.needs import ROOT

pytestmark = pytest.mark.parametrize("agent", MORE)


async def check(agent, text):
    first, failed, resumed, lost, fresh = await recording.play(catalogue.find(agent), text)
    ping, fail, shell = first.of(ToolCall)
    assert replace(ping, id="") == ToolCall("", "ping", {"text": "hello"}, "kit")
    assert (fail.name, shell.name in SHELLS, shell.server, "echo hi" in str(shell.arguments)) == (
        "fail",
        True,
        None,
        True,
    )
    results = [(result.id, result.is_error) for result in first.of(ToolResult)]
    assert results == [(ping.id, False), (fail.id, True), (shell.id, False)]
    assert first.outputs == ["kit/ping #1", "kit/fail #2", "hi"]
    assert (first.text, first.of(Reasoning), first[-1]) == ("All done.", [Reasoning("Hm.")], Finished("completed"))

    assert (failed.text, failed[-1].status) == ("", "failed")
    assert (resumed.text, resumed.of(ToolCall), resumed[-1]) == ("Back again.", [], Finished("completed"))
    assert first.one(Conversation) == failed.one(Conversation) == resumed.one(Conversation) != fresh.one(Conversation)
    assert (lost, fresh.text) == (ConversationLost, "OK")


async def test_the_adapter_understands_its_clients_recorded_output(agent):
    await check(agent, (recording.FOLDER / f"{agent}.jsonl").read_text(encoding="utf-8"))


@pytest.mark.more_agents
async def test_the_real_client_can_be_recorded(agent, turn, plugin, monkeypatch):
    entries = recording.record(catalogue.find(agent), monkeypatch)
    await turn(
        *(Call("ping", {"text": "hello"}), Call("fail"), Shell("echo hi"), Say("All done.", reasoning="Hm.")),
        configuration=Configuration(plugins=[plugin("kit", {"kit": stdio("kit", "ping", "fail")})]),
    )
    await turn(Fail(400), status="failed")
    await turn(Say("Back again."))
    await turn(resume=str(uuid4()))
    monkeypatch.undo()
    await check(agent, text := recording.dump(entries))
    if os.environ.get("PLUGBOX_TEST_RECORD"):
        (recording.FOLDER / f"{agent}.jsonl").write_text(text, encoding="utf-8")


def test_the_install_command_names_the_versions_that_are_tested(agent):
    pins = ROOT / "scripts/tools/more-agents"
    tested = {f"{name}@{pin}" for name, pin in json.loads((pins / "package.json").read_text())["dependencies"].items()}
    tested.update((pins / "requirements.txt").read_text().split())
    named = re.findall(r"\S+(?:@|==)\d\S*", catalogue.find(agent).install)
    assert named
    assert tested.issuperset(named)
    assert all(f"`{package}`" in (ROOT / "docs/agents.md").read_text(encoding="utf-8") for package in named)


def test_a_launch_has_every_server_and_the_instructions_and_keeps_to_its_folders(agent):
    adapter = catalogue.find(agent)
    for api in adapter.apis:
        setup = Setup(
            program="/bin/client",
            state="/state",
            scratch="/scratch",
            cache="/cache",
            model=ModelEndpoint("mock", api, "http://127.0.0.1:1/v1", "the-placeholder"),
            servers=(ExposedServer("one", ("/stub", "first")), ExposedServer("two", ("/stub", "second"))),
            instructions='Say "$HOME" {{x}}\n!!js y',
            conversation="c1",
            max_steps=1,
        )
        launch = adapter.launch(setup)
        texts = [*launch.argv, *launch.files.values()]
        assert all(any(part in text for text in texts) for part in ('"first"', '"second"', setup.instructions))
        assert all(path.startswith("/scratch/") for path in (*launch.files, *launch.links))
        assert any("/state/" in text for text in (*texts, *launch.links.values()))
        assert not any("the-placeholder" in argument for argument in launch.argv)
