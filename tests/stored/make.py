"""Packs a state folder that holds one of each stored thing, and a checkpoint, for `test_formats.py`.

Before a stored format changes, run `python -m tests.stored.make tests/stored/format-N.tar.gz`. Earlier files stay.
"""

import asyncio
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from plugbox import Settings, load
from plugbox.agents import events
from plugbox.plugins.installed import installation
from plugbox.worker.session_rows import SessionRows
from plugbox.worker.store.opening import open_database
from plugbox.worker.transcript import Transcript, TurnSummary
from tests.api.conftest import WITH_NOTES, S, call
from tests.support.sessions import NOTES
from tests.support.worker import RunningWorker, ok

TURN = "turn" + "0" * 32
EVENTS = [
    events.Started("codex", "mock"),
    events.ServerStatus("notes", "ready"),
    events.DisabledTools(("unused",), ("other",)),
    events.Conversation("c1"),
    events.Reasoning("Hm."),
    events.ToolCall("1", "add", {"text": "Grüße"}, "notes"),
    events.ToolResult("1", "Saved note 1."),
    events.Notice("Trying again."),
    events.Text("Done."),
    events.Usage(1, 2, 3, 4),
    events.Finished("completed"),
]


def fill(root):
    settings = Settings(home=root / "home")
    installation.install([replace(load(NOTES), source="/plugins/notes")], settings)
    worker = RunningWorker(settings)
    ok(worker.http.post("/v1/harnesses", json={"name": "Kept", "base": "codex", **WITH_NOTES}))
    ok(worker.http.put(S, json=WITH_NOTES | {"disabledTools": ["unused"]}))
    call(worker, "notes", "add", text="Grüße")
    ok(worker.http.put(f"{S}/files/a/b.txt", content=b"kept"))
    (root / "checkpoint.tar.gz").write_bytes(worker.http.get(f"{S}/checkpoint").content)
    worker.stop()
    (settings.home / "settings.toml").unlink()
    asyncio.run(store_turn(settings))


async def store_turn(settings):
    async with open_database(settings) as database:
        transcript = Transcript(database, "s", TurnSummary(id=TURN, session="s", created=1))
        await SessionRows(database, settings).write("s", lambda it: transcript.insert(it, "gone"))
        await transcript.append(*EVENTS)


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, tarfile.open(sys.argv[1], "w:gz") as archive:
        fill(Path(scratch))
        archive.add(scratch, ".", filter=anonymous)
