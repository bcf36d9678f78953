"""A plugin's commands, and the skills and programs that go with them."""

import json
import re

import pytest

from plugbox.agents.events import Notice
from plugbox.errors import InvalidInput
from tests.agents.conftest import hooks
from tests.support.model import Shell

GREET = """---
description: Greets
---
Greet $0 as "$ARGUMENTS". Said: !`printf '<%s>' "$1"; echo $HOME`
"""
on_one_client = pytest.mark.parametrize("agent", ["codex"])


async def test_a_command_is_filled_in_and_an_argument_never_becomes_code(turn, session, kit, model):
    arguments = """Ada '$(touch ran); !`touch ran`'"""
    await turn(prompt=f"/kit:greet {arguments}", configuration=kit({"commands/greet.md": GREET}))
    said = f'Greet Ada as "{arguments}". Said: <$(touch ran); !`touch ran`>/plugbox/homes/kit'
    assert said in model.requests[0].text
    assert (await session.exec(["ls", "-A"])).stdout == b""


@on_one_client
async def test_only_a_command_at_the_start_of_a_prompt_is_run(turn, kit, model):
    for prompt in "Please /greet Ada", "/greeting Ada", "/greet/x":
        await turn(prompt=prompt, configuration=kit({"commands/greet.md": GREET}), resume=False)
        assert (prompt in model.requests[0].text, "Said:" in model.requests[0].text) == (True, False)


@on_one_client
async def test_a_command_gets_the_id_by_which_hooks_know_the_conversation(turn, session, kit, model):
    files = {"commands/id.md": "<${CLAUDE_SESSION_ID}>"} | hooks(Stop="cat > seen")
    await turn(prompt="/id", configuration=kit(files))
    assert f"<{json.loads(await session.files.read('seen'))['session_id']}>" in model.requests[0].text


@on_one_client
async def test_a_name_that_two_plugins_have_is_refused_with_both(turn, kit):
    with pytest.raises(InvalidInput, match="kit:greet or other:greet"):
        await turn(prompt="/greet", configuration=kit({"commands/greet.md": GREET}, other={"commands/greet.md": "Hi."}))


@on_one_client
async def test_a_commands_shell_part_that_fails_is_reported(turn, kit, model):
    events = await turn(prompt="/look", configuration=kit({"commands/look.md": "Seen: !`echo no luck >&2; exit 3`"}))
    assert events.one(Notice).message == "A shell command of /look failed: no luck"
    assert "Seen: no luck" in model.requests[0].text


@on_one_client
async def test_only_the_user_can_start_a_skill_that_says_so(turn, kit, model):
    text = "---\nname: deploy\ndescription: Ships the walrus.\ndisable-model-invocation: true\n---\nShip $ARGUMENTS."
    await turn(configuration=kit({"skills/deploy/SKILL.md": text}))
    assert "walrus" not in model.requests[0].text
    await turn(prompt="/deploy today")
    assert "Ship today." in model.requests[0].text


async def test_the_agent_can_run_what_a_skill_names(turn, kit):
    files = {
        "skills/tide/SKILL.md": "---\nname: tide\ndescription: Tides.\n---\n"
        "Run: ${CLAUDE_PLUGIN_ROOT}/scripts/a.sh; ${CLAUDE_SKILL_DIR}/b.sh; tide-table; ls -d /",
        "scripts/a.sh": "#!/bin/sh\necho root",
        "skills/tide/b.sh": "#!/bin/sh\necho skill",
        "bin/tide-table": "#!/bin/sh\necho bin",
        "bin/ls": "#!/bin/sh\necho replaced",
    }
    events = await turn(
        lambda request: Shell("cat " + re.search(r"- tide \((\S+)\)", request.text)[1]),
        lambda request: Shell(re.search(r"Run: (.*-d /)", request.text)[1]),
        configuration=kit(files),
    )
    assert events.outputs[1].split() == ["root", "skill", "bin", "/"]
