"""Real agent clients for tests. Use them only in sessions whose network policy is `none` or `allowlist`."""

import os
import re

import pytest

from plugbox.agents.catalogue import BUILT_IN
from plugbox.agents.events import Finished, Retracted, Text, ToolResult
from tests.support.needs import tool

#: The clients that the default tests run. The others are run by scripts/test-agents.
USUAL = ("codex", "goose", "pi")
MORE = tuple(name for name in BUILT_IN if name not in USUAL)
EVERY_AGENT = (*USUAL, *(pytest.param(name, marks=pytest.mark.more_agents) for name in MORE))
#: What Qwen Code, Oh My Pi and DeepSeek Harness put around a tool's output.
_FRAME = re.compile(r"\ACommand: .*?\nOutput: |\nError: \(none\)\nExit Code: .*|\n\nWall time: .*|\AError: ", re.S)


class Events(list):
    def of(self, kind):
        return [event for event in self if isinstance(event, kind)]

    def one(self, kind):
        [event] = self.of(kind)
        return event

    @property
    def text(self):
        text = ""
        for event in self.of(Text | Retracted):
            text = text + event.text if isinstance(event, Text) else text[: -event.characters]
        return text

    @property
    def outputs(self):
        return [_FRAME.sub("", event.output).strip() for event in self.of(ToolResult)]


async def take_turn(session, prompt, *, status="completed", **options):
    """The events of a whole turn, which must end with `status`."""
    async with session.turn(prompt, **options) as turn:
        events = Events([event async for event in turn])
    assert events[-1] is events.one(Finished)
    assert events[-1].status == status, events
    return events


def client_path(group="agents"):
    """A PATH on which bubblewrap finds Codex, Goose and Pi, or the clients of another group of tools."""
    return os.pathsep.join(map(str, [tool("node/bin"), tool(f"{group}/node_modules/.bin"), os.environ["PATH"]]))


@pytest.fixture
def clients_on_path(request, monkeypatch):
    monkeypatch.setenv(
        "PATH", client_path("more-agents" if request.node.get_closest_marker("more_agents") else "agents")
    )
