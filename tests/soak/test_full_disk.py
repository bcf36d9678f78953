"""Another program fills the worker's disk."""

import os
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

from plugbox.settings import Limits
from plugbox.settings.section import MIB
from tests.support.messages import tool_call
from tests.support.sessions import NOTES, PLUGBOX
from tests.support.worker import SESSIONS, inline, ok

LIST = tool_call("list")


@pytest.fixture
def worker(start_worker, tmp_path, monkeypatch):
    (command := tmp_path / "plugbox").write_text(
        f'#!/bin/sh\nexec "{sys.executable}" -I "{Path(__file__).with_name("small_disk.py")}" "{PLUGBOX}" "$@"\n'
    )
    command.chmod(0o755)
    monkeypatch.setattr("tests.support.worker.PLUGBOX", str(command))
    return start_worker(limits=Limits(disk_reserve_bytes=MIB))


def fill(folder, what):
    status = os.statvfs(folder)
    assert status.f_blocks * status.f_frsize == 32 * MIB and status.f_files == 1000, "this is not the small disk"
    with suppress(OSError):
        for number in count():
            (folder / f"filler{number}").write_bytes(bytes(MIB if what == "bytes" else 0))


def test_a_full_disk_is_named_loses_nothing_and_can_be_cleared(worker, counts):
    http, home = worker.http, Path(f"/proc/{worker.process.pid}/root{worker.home}")
    notes, kept = {"plugins": [inline(NOTES)]}, f"{SESSIONS}/kept"
    ok(http.put(kept, json=notes))
    ok(http.put(f"{kept}/files/file", content=b"old"))
    ok(http.post(f"{kept}/mcp/notes", json=LIST))
    archive = http.get(f"{kept}/checkpoint").content
    for what in "bytes", "inodes":
        ok(http.put(f"{SESSIONS}/spare", json={}))
        fill(home, what)
        other = inline(NOTES)
        other["files"].append({"path": "new", "content": what * 5000})
        refusals = {
            "write": http.put(f"{kept}/files/file", content=b"new" * 5000),
            "restore": http.put(f"{kept}/checkpoint", content=archive),
            "checkpoint": http.get(f"{kept}/checkpoint"),
            "package": http.put(kept, json={"plugins": [other]}),
            "large request": http.put(kept, json={"plugins": [other], "pad": "x" * 2 * MIB}),
            "session": http.put(f"{SESSIONS}/new-{what}", json=notes),
            "second session": http.put(f"{SESSIONS}/newer-{what}", json=notes),
        }
        if what == "bytes":  # For a lack of inodes, SQLite says only that it cannot open its file.
            refusals["harness"] = http.post("/v1/harnesses", json={"name": what, "base": "codex"})
        others = [f"{name}: {it.text}" for name, it in refusals.items() if it.status_code != 507]
        assert not others, "\n".join(others)
        counts["requests refused with 507"] += len(refusals)
        assert http.get(f"{kept}/files/file").content == b"old"
        assert "result" in ok(http.post(f"{kept}/mcp/notes", json=LIST))
        assert [session["id"] for session in ok(http.get(SESSIONS))["sessions"]] == ["kept", "spare"]
        ok(http.delete(f"{SESSIONS}/spare"))
        for filler in home.glob("filler*"):
            filler.unlink()
        ok(http.put(f"{SESSIONS}/new-{what}", json=notes))
        ok(http.delete(f"{SESSIONS}/new-{what}"))
        ok(http.put(f"{kept}/checkpoint", content=archive))
