"""Records an adapter's dialogues with its real client, and plays them back. `scripts/test-agents --record` renews them.

A recording has one JSON object a line. `setup` begins a dialogue; `sent` is what the adapter wrote, and `line` what
the client printed, with the `calls` that the gate had heard by then.
"""

import json
import re
from contextlib import aclosing
from pathlib import Path

import msgspec

from plugbox.agents.adapter import ConversationLost, Setup
from plugbox.agents.events import Finished
from tests.support.agents import Events

FOLDER = Path(__file__).parent / "recordings"
VERSION = 1
#: The clients' own prompts, catalogues and help, which are not ours to keep.
_DROPPED = {
    *("systemPrompt", "dumpTools", "tools", "availableCommands", "configOptions", "modes"),
    *("models", "authMethods", "agentCapabilities", "plugins", "agents", "partial", "messages", "stream", "header"),
    *("modelUsage", "replayState", "contextSnapshot", "compat", "cost"),
}
_DROPPED |= {"usage", "uuid", "session_id", "timestamp", "time", "subagent_stats", "capabilities", "tool_result_meta"}
#: A longer text goes too, unless it is about what the test did.
_LONGEST = 100
_KEPT = re.compile("kit/fail|Command: echo hi|Invalid session identifier")
#: A path that is not the sandbox's own.
_HOST_PATH = re.compile(r"(?<![\w.:/])/(?!workspace\b|plugbox/|tmp/\.plugbox/)[\w.@-]+/[\w./@-]+")


def scrub(value):
    match value:
        case dict():
            if value.get("type") == "available_commands_update":
                return {"type": value["type"]}
            return {key: scrub(member) for key, member in value.items() if key not in _DROPPED}
        case list():
            return [scrub(member) for member in value]
        case str():
            return _HOST_PATH.sub("/host/path", value) if len(value) <= _LONGEST or _KEPT.search(value) else "…"
    return value


class Tap:
    """A client that writes down all that passes."""

    def __init__(self, client, entries):
        self._client, self._entries = client, entries

    def __getattr__(self, name):
        return getattr(self._client, name)

    def send(self, message):
        self._entries.append({"sent": message})
        self._client.send(message)

    def __aiter__(self):
        return self

    async def __anext__(self):
        line = await anext(self._client)
        calls = {"calls": list(self.model_calls)} if self.model_calls else {}
        self._entries.append({"line": line} | calls)
        return line


def record(adapter, monkeypatch):
    """The list that will hold the adapter's dialogues from now on."""
    entries, converse = [{"version": VERSION, "install": adapter.install}], adapter.converse

    def tapped(setup, prompt, client):
        entries.append({"setup": msgspec.to_builtins(setup), "prompt": prompt, "warm": client.warm})
        return converse(setup, prompt, Tap(client, entries))

    monkeypatch.setattr(adapter, "converse", tapped)
    return entries


def dump(entries):
    plain = json.loads(json.dumps(entries))
    for entry in plain:
        if "setup" in entry:
            entry["setup"] |= {"program": "client", "model": entry["setup"]["model"] | {"key": "placeholder"}}
            entry["setup"]["servers"] = [server | {"argv": ["stub"]} for server in entry["setup"]["servers"]]
        elif "line" in entry:
            entry["line"] = scrub(entry["line"])
    return "".join(json.dumps(entry, ensure_ascii=False, separators=(",", ":")) + "\n" for entry in plain)


class Playback:
    """A client that prints what was recorded, and insists on being told what it was told then."""

    def __init__(self, warm, entries):
        self.warm, self.images, self.model_calls, self._entries = warm, (), [], entries

    def send(self, message):
        assert {"sent": json.loads(json.dumps(message))} == self._entries.pop(0)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self._entries:
            raise StopAsyncIteration
        entry = self._entries.pop(0)
        assert "line" in entry, f"the adapter did not send {entry}"
        self.model_calls = entry.get("calls", [])
        return entry["line"]


async def play(adapter, text):
    """Each dialogue's events, or `ConversationLost`."""
    head, *entries = map(json.loads, text.splitlines())
    assert head == {"version": VERSION, "install": adapter.install}, "record again, with scripts/test-agents --record"
    starts = [index for index, entry in enumerate(entries) if "setup" in entry]
    return [
        await _dialogue(adapter, *entries[start:end]) for start, end in zip(starts, [*starts[1:], None], strict=True)
    ]


async def _dialogue(adapter, first, *rest):
    setup, events = msgspec.convert(first["setup"], Setup), Events()
    try:
        async with aclosing(adapter.converse(setup, first["prompt"], Playback(first["warm"], list(rest)))) as told:
            async for event in told:
                events.append(event)
                if isinstance(event, Finished):
                    break
    except ConversationLost:
        return ConversationLost
    return events
