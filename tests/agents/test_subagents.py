"""A plugin's agents, with real clients."""

import re
from uuid import uuid4

import pytest

from plugbox.agents.events import Notice, SubagentEvent, ToolCall, ToolResult, Usage
from plugbox.errors import InvalidInput
from tests.agents.conftest import hooks, server, skill
from tests.agents.test_clients import tokens
from tests.support.agents import Events
from tests.support.model import SHELLS, Call, Fail, Patch, Say, Shell
from tests.support.sandboxes import eventually, host_processes

TASK = Call("task", {"subagent_type": "kit:scout", "prompt": "Find the tide."}, server="plugbox")
on_one_client = pytest.mark.parametrize("agent", ["codex"])


def scout(*fields):
    lines = "".join(f"{field}\n" for field in fields)
    body = "You scout ${CLAUDE_PLUGIN_ROOT}."
    return {"agents/scout.md": f"---\nname: scout\ndescription: Looks ahead.\n{lines}---\n{body}"}


def inner(events):
    return Events(each.event for each in events.of(SubagentEvent))


async def test_an_agent_works_in_its_own_conversation_with_its_own_prompt_and_tools(turn, kit, model):
    files = scout("tools: Read, mcp__plugin_kit_srv__ping") | server("srv", "ping", "drop")
    events = await turn(
        *(TASK, Call("ping"), Say("High at noon."), Call("drop"), Say("Noon it is.")),
        prompt="Remember the walrus.",
        configuration=kit(files),
    )
    first, task, _, back, _ = model.requests
    assert ("Looks ahead." in first.text, "You scout" in first.text) == (True, False)
    assert re.search(r"You scout /plugbox/plugins/kit/\w+\.", task.text)
    assert ("Find the tide." in task.text, "walrus" in task.text) == (True, False)
    assert [tool.description for tool in task.tools if tool.description.startswith("srv/")] == ["srv/ping"]
    assert not [
        tool.name for tool in task.tools if re.search("task|^write|^edit", tool.name, re.I) or tool.name in SHELLS
    ]
    assert ("High at noon." in back.text, "srv/ping #1" in back.text) == (True, False)

    assert [(call.server, call.name) for call in events.of(ToolCall)] == [(None, "task"), ("srv", "drop")]
    assert (events.outputs, events.text, events.one(Usage)) == (
        ["High at noon.", "srv/drop #2"],
        "Noon it is.",
        tokens(5),
    )
    assert {(each.agent, each.task) for each in events.of(SubagentEvent)} == {("kit:scout", 1)}
    assert (inner(events).outputs, inner(events).text) == (["srv/ping #1"], "High at noon.")

    await turn(TASK, Say("Low."))
    assert ("High at noon." in model.requests[0].text, "High at noon." in model.requests[1].text) == (True, False)


@pytest.mark.parametrize("agent", ["codex", "goose"])
async def test_an_agent_without_the_shell_can_still_find_read_and_search_files(turn, kit):
    calls = [
        Call("glob", {"pattern": "**/*.txt"}, "plugbox"),
        Call("grep", {"pattern": r"h\w+h"}, "plugbox"),
        Call("read", {"file_path": "sub/$(x).txt", "offset": 2}, "plugbox"),
        Call("read", {"file_path": "none"}, "plugbox"),
    ]
    configuration = kit(scout("tools: Read, Glob, Grep"))
    events = await turn(*calls, run_as="scout", files={"sub/$(x).txt": b"tide\nhigh\n"}, configuration=configuration)
    assert events.outputs[:3] == ["sub/$(x).txt", "/workspace/./sub/$(x).txt:2:high", "2\thigh"]
    assert [result.is_error for result in events.of(ToolResult)] == [False, False, False, True]


async def test_a_limit_on_some_commands_holds_or_takes_the_shell_away(turn, session, agent, kit, model):
    configuration = kit(scout("tools: Bash(echo:*)"))
    if agent in ("codex", "pi", "claude"):
        steps = map(Shell, ("echo a; touch ran", "echo $(touch ran)", "echo > ran", "echo fine"))
        events = await turn(*steps, run_as="kit:scout", configuration=configuration)
        assert (events.outputs[-1], await session.files.list()) == ("fine", [])
    else:
        events = await turn(run_as="kit:scout", configuration=configuration)
        assert "so it gets none" in events.of(Notice)[0].message
        assert not {tool.name for tool in model.requests[0].tools} & SHELLS.keys()
    assert "You scout" in model.requests[0].text


@on_one_client
async def test_codexs_patch_tool_is_refused_to_an_agent_that_may_only_read(turn, session, kit):
    patch = Patch("*** Begin Patch\n*** Add File: a\n+a\n*** End Patch\n")
    await turn(TASK, patch, model="gpt-5.5", configuration=kit(scout("tools: Read")))
    assert await session.files.list() == []
    await turn(patch, model="gpt-5.5")
    assert await session.files.read("a") == b"a\n"


@on_one_client
async def test_an_agent_spends_the_turns_steps_and_its_own(turn, kit, model):
    steps = TASK, *[Shell("true")] * 9
    events = await turn(*steps, configuration=kit(scout()), max_steps=3, status="incomplete")
    assert (events[-1].reason, len(model.requests), events.one(Usage)) == ("max_steps", 3, tokens(3))
    events = await turn(TASK, Shell("true"), Say("On my own."), configuration=kit(scout("maxTurns: 1")))
    assert (events.outputs, events.text) == (["The agent did not finish: max_steps"], "On my own.")


@on_one_client
async def test_a_task_that_fails_or_names_no_agent_is_only_a_tools_error(turn, kit):
    nobody = Call("task", {"subagent_type": "nobody", "prompt": "Go."})
    events = await turn(TASK, Fail(404, "gone"), nobody, Say("Alone."), configuration=kit(scout()))
    assert [result.is_error for result in events.of(ToolResult)] == [True, True]
    assert ("answered 404: gone" in events.outputs[0], events.text) == (True, "Alone.")
    with pytest.raises(InvalidInput, match="they have kit:scout"):
        await turn(run_as="nobody")


@on_one_client
@pytest.mark.parametrize(
    "limit", ["tools: Agent(scout)", "disallowedTools: Agent(boss)", "disallowedTools: Agent(kit:boss)"]
)
async def test_a_limit_on_agents_holds_under_both_of_their_names(turn, kit, model, limit):
    files = scout() | {"agents/boss.md": f"---\nname: boss\ndescription: Leads.\n{limit}\n---\nYou lead."}
    boss, full, short = (
        Call("task", {"subagent_type": name, "prompt": "Go."}) for name in ("boss", "kit:boss", "scout")
    )
    events = await turn(boss, full, short, Say("Done."), run_as="boss", configuration=kit(files))
    assert [result.is_error for result in events.of(ToolResult)] == [True, True, False]
    assert ("Leads." in model.requests[0].text, "Looks ahead." in model.requests[0].text) == (False, True)


@on_one_client
async def test_an_agent_starts_with_its_skills_and_is_under_the_hooks(turn, kit, model):
    files = scout("skills: [guide]") | skill("guide", "Guides.")
    files |= hooks(
        SubagentStart={
            "matcher": "scout",
            "command": """echo '{"hookSpecificOutput": {"additionalContext": "Hurry."}}'""",
        },
        PreToolUse={"matcher": "Bash", "command": "grep -q kit:scout && echo No shell. >&2 && exit 2"},
        SubagentStop="test -e once || { touch once; exit 2; }",
    )
    events = await turn(TASK, Shell("true"), Say("First."), Say("Second."), configuration=kit(files))
    assert all(text in model.requests[2].text for text in ("See references.", "Hurry.", "No shell"))
    assert (events.outputs, inner(events).text) == (["Second."], "First.\n\nSecond.")


@on_one_client
async def test_cancelling_the_turn_ends_its_agents(session, agent, kit, model):
    marker = f"sleep-{uuid4()}"
    model.script(TASK, Shell(f"sleep 600; : {marker}"))
    async with session.turn("Go.", agent=agent, model="mock", configuration=kit(scout())):
        await eventually(lambda: host_processes(marker), seconds=60)
    await eventually(lambda: not host_processes(marker))
