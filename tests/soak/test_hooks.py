"""A guard hook, or its sandbox, is killed at a random moment of a turn with the real Codex."""

import asyncio
import json
import os
from uuid import uuid4

import pytest
from msgspec.structs import replace

from plugbox import RemoteServer
from plugbox.agents.events import Finished, Notice, ToolResult
from tests.agents.conftest import hooks, kit, remote, runner, session
from tests.soak.census import children, command_line, descendants, kill
from tests.soak.conftest import times
from tests.support.agents import Events
from tests.support.model import Call, Say, Shell
from tests.support.sandboxes import eventually

__all__ = ["kit", "remote", "runner", "session"]

REFUSAL = json.dumps({"hookSpecificOutput": {"permissionDecision": "deny", "permissionDecisionReason": "Not that."}})
#: It takes a while over each half of its answer, and leaves a program running.
GUARD = f"""sleep 600 & sleep 0.3; printf %s '{REFUSAL[:30]}'; sleep 0.3; printf %s '{REFUSAL[30:]}'; sleep 0.3"""


def own_processes(word):
    return [pid for pid in descendants(os.getpid()) if word in " ".join(command_line(pid))]


@pytest.mark.parametrize("victim", ["hook", "sandbox"])
async def test_a_call_passes_a_killed_guard_only_with_a_notice_and_the_next_is_guarded(
    session, kit, model, remote, victim, chance, counts
):
    """A remote server would outlast the sandbox, and so still get a call that was let through."""

    async def take_turn():
        model.script(Shell("touch done") if victim == "hook" else Call("echo", server="far"), Say("Over."))
        async with session.turn("Go.", agent="codex", model="mock", configuration=configuration) as turn:
            return Events([event async for event in turn])

    async def was_done():
        return remote.received("tools/call") or (await session.exec(["rm", "done"])).status == 0

    marker = uuid4().hex
    configuration = kit(hooks(PreToolUse={"matcher": "Bash|mcp__far__echo", "command": f": {marker}; {GUARD}"}))
    configuration = replace(configuration, mcp_servers=[RemoteServer(name="far", url=remote.url())])
    for pause in times([0.4], [chance.uniform(0, 1) for _ in range(times(1, 12))]):
        turn = asyncio.create_task(take_turn())
        hook = (await eventually(lambda: own_processes(marker), 90))[0]
        [sandbox] = [children(pid)[0] for pid in children(os.getpid()) if hook in descendants(pid)]
        await asyncio.sleep(pause)
        was_killed = await kill(hook if victim == "hook" else sandbox)
        counts[f"kills of the {victim}"] += was_killed
        events = await turn
        notices, finished = " ".join(it.message for it in events.of(Notice)), events.one(Finished)
        if await was_done():
            assert victim == "hook" and "PreToolUse hook of kit: It was killed by SIGKILL" in notices, events
            counts["calls that went on, with a notice"] += 1
        elif finished.status == "failed":
            assert victim == "sandbox" and "sandbox" in finished.error.message
            counts["turns that failed, and named the sandbox"] += 1
        else:
            assert "Not that." in events.one(ToolResult).output
            counts["calls that were refused all the same"] += 1
        assert not own_processes("sleep 600")
    assert "Not that." in (await take_turn()).one(ToolResult).output and not await was_done()
