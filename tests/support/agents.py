"""Real agent clients for tests. Use them only in sessions whose network policy is `none` or `allowlist`."""

import os

import pytest

from plugbox.agents.events import Finished, Text, ToolResult
from tests.support.needs import tool


class Events(list):
    def of(self, kind):
        return [event for event in self if isinstance(event, kind)]

    def one(self, kind):
        [event] = self.of(kind)
        return event

    @property
    def text(self):
        return "".join(event.text for event in self.of(Text))

    @property
    def outputs(self):
        return [event.output.strip() for event in self.of(ToolResult)]


async def take_turn(session, prompt, *, status="completed", **options):
    """The events of a whole turn, which must end with `status`."""
    async with session.turn(prompt, **options) as turn:
        events = Events([event async for event in turn])
    assert events[-1] is events.one(Finished)
    assert events[-1].status == status, events
    return events


def client_path():
    """A PATH on which bubblewrap finds Codex, Goose and Pi."""
    return os.pathsep.join(map(str, [tool("node/bin"), tool("agents/node_modules/.bin"), os.environ["PATH"]]))


@pytest.fixture
def clients_on_path(monkeypatch):
    monkeypatch.setenv("PATH", client_path())
