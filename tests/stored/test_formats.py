"""What each earlier release stored opens whole."""

import json
import os
import subprocess
from pathlib import Path

import msgspec
import pytest

from plugbox import Runner
from plugbox.errors import PlugboxError
from plugbox.gate.credentials.trust import Trust, bundle_file
from tests.api.conftest import S, call, data_of
from tests.stored.make import EVENTS, TURN
from tests.support.sessions import PLUGBOX
from tests.support.worker import SESSIONS, ok


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*.tar.gz")), ids=lambda path: path.name)
def checkpoint(request, settings, tmp_path):
    """Fills the state folder, and gives the checkpoint that was made of its session."""
    subprocess.run(["tar", "xzf", request.param, "-C", tmp_path], check=True)
    (tmp_path / "home").rename(settings.home)
    if not os.geteuid():
        owner = f"{settings.sandbox_uid}:{settings.sandbox_uid}"
        subprocess.run(["chown", "-R", owner, *settings.home.glob("storage/*/*")], check=True)
    return (tmp_path / "checkpoint.tar.gz").read_bytes()


def test_a_worker_opens_its_sessions_turns_harnesses_and_checkpoints(checkpoint, start_worker):
    worker = start_worker()
    assert [entry["id"] for entry in ok(worker.http.get(SESSIONS))["sessions"]] == ["s"]
    assert call(worker, "notes", "list") == "Grüße"
    assert worker.http.get(f"{S}/files/a/b.txt").content == b"kept"
    with worker.http.stream("GET", f"{S}/turns/{TURN}/events") as stream:
        assert list(data_of(stream)) == json.loads(msgspec.json.encode(EVENTS))

    [harness] = ok(worker.http.get("/v1/harnesses"))["harnesses"]
    assert (harness["name"], harness["base"]) == ("Kept", "codex")
    other = f"{SESSIONS}/other"
    ok(worker.http.put(f"{other}/checkpoint", content=checkpoint))
    ok(worker.http.put(other, json={"harness": harness["id"]}))
    assert call(worker, "notes", "list", other) == "Grüße"
    assert worker.http.get(f"{other}/files/a/b.txt").content == b"kept"


def test_a_command_runs_the_installed_plugin_on_its_data(checkpoint, settings):
    env = os.environ | {"PLUGBOX_HOME": str(settings.home)}
    assert subprocess.check_output([PLUGBOX, "call", "notes", "list", "--session", "s"], env=env) == "Grüße\n".encode()


async def restore_nothing(settings):
    async with Runner(settings) as runner:
        with pytest.raises(PlugboxError, match="empty"):
            await runner.session("s").restore(b"")


async def write_authorities(settings):
    bundle_file(Trust(b"all", b"own"), settings.home)


@pytest.mark.parametrize("first_use", [restore_nothing, write_authorities])
async def test_the_state_folder_is_private_whatever_makes_it(settings, first_use):
    await first_use(settings)
    assert {path.stat().st_mode & 0o077 for path in (settings.home, *settings.home.rglob("*"))} == {0}
