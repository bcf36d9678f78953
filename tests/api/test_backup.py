"""`plugbox backup`, beside real workers."""

import io
import json
import os
import subprocess
import zipfile

import pytest

from plugbox.settings import Limits
from tests.api.conftest import WITH_NOTES, S, call
from tests.api.test_tls import certified  # noqa: F401
from tests.support.messages import tool_call
from tests.support.postgres import KEY, environment_for
from tests.support.sessions import PLUGBOX, text_of
from tests.support.worker import SESSIONS, ok, refusal

VAULT = {"name": "vault", "url": "https://a.example/mcp", "auth": "secret-a", "enabled": False}


@pytest.fixture
def backend_name():
    """Docker's volumes are in `test_compose.py`, and a cluster's claims in `cluster/`."""
    return "bubblewrap"


def backup(worker, action, file="-", *, status=0, env=None, **options):
    port = ["--port", worker.url.rpartition(":")[2]] if action == "save" else []
    command = [PLUGBOX, "backup", action, file, *port]
    done = subprocess.run(command, env=worker.env | (env or {}), capture_output=True, **options)
    assert done.returncode == status, done.stderr
    return done.stderr.decode() if status else done.stdout


def rewritten(saved, changes):
    """The backup with these members in place of its own."""
    with zipfile.ZipFile(io.BytesIO(saved)) as old, zipfile.ZipFile(result := io.BytesIO(), "w") as new:
        for name, content in ({name: old.read(name) for name in old.namelist()} | changes).items():
            new.writestr(name, content)
    return result.getvalue()


@pytest.mark.parametrize(("source", "target"), [("sqlite", "postgres"), ("postgres", "postgres")])
def test_a_running_deployment_is_restored_whole_on_another(start_worker, postgres, tmp_path, source, target):
    old, new = (start_worker(environment_for(it == "postgres" and postgres.new_database())) for it in (source, target))
    ok(old.http.post("/v1/harnesses", json={"base": "pi", "mcpServers": [VAULT]}))
    upload = ok(old.http.post("/v1/files", files={"file": b"uploaded"}))["id"]
    ok(old.http.put(S, json=WITH_NOTES))
    call(old, "notes", "add", text="of a stopped session")
    old.stop()
    old.start()
    acme = old.tenant("acme")
    ok(acme.put(S, json=WITH_NOTES))
    ok(acme.post(f"{S}/mcp/notes", json=tool_call("add", text="of a running one")))
    assert acme.put(f"{S}/files/größe", content=b"file").is_success
    refusal(acme.get("/runner/v1/backup/s"), 404, "plugbox_route_not_found")
    reads = "/v1/harnesses", SESSIONS, f"/v1/files/{upload}/content"
    before = [old.http.get(it).raise_for_status().content for it in reads]

    backup(old, "save", file := tmp_path / "backup.zip")
    assert [old.http.get(it).content for it in reads] == before, "a backup is no use of a session"
    assert os.stat(file).st_mode & 0o777 == 0o600
    with zipfile.ZipFile(file) as saved:
        content = b"".join(map(saved.read, saved.namelist()))
    assert (b"secret-a" in content) == (source == "sqlite") and KEY.encode() not in content
    if source == "postgres":
        without = {"PLUGBOX_WORKER__DATABASE_URL": ""}
        assert "is of PostgreSQL" in backup(
            new, "restore", file, status=1, env=without | {"PLUGBOX_HOME": tmp_path / "a"}
        )
        other = environment_for(postgres.new_database()) | {"PLUGBOX_WORKER__DATABASE_KEY": KEY[::-1]}
        assert "not the key" in backup(new, "restore", file, status=1, env=other)

    backup(new, "restore", file)
    assert [new.http.get(it).content for it in reads] == before
    assert call(new, "notes", "list") == "of a stopped session"
    acme = new.client(acme.headers["authorization"].split()[1])
    assert text_of(ok(acme.post(f"{S}/mcp/notes", json=tool_call("list")))["result"]) == "of a running one"
    assert acme.get(f"{S}/files/größe").content == b"file"


def test_a_session_that_fails_costs_only_itself_and_a_bad_backup_changes_nothing(start_worker, certified):  # noqa: F811
    old, new = start_worker(limits=Limits(disk_bytes=1 << 24), worker=certified("plugbox.example")), start_worker()
    for name in "s", "t", "huge":
        ok(old.http.put(f"{SESSIONS}/{name}", json=WITH_NOTES))
    call(old, "notes", "add", text="kept")
    ok(old.http.post(f"{SESSIONS}/huge/exec", json={"command": ["sh", "-c", "truncate -s 9M a b"]}))
    port = old.url.rpartition(":")[2]
    done = subprocess.run([PLUGBOX, "backup", "save", "-", "--port", port], env=old.env, capture_output=True)
    assert done.returncode == 1 and b"lacks session `huge`" in done.stderr and b"disk_bytes" in done.stderr
    saved = done.stdout

    for bad, cause in (
        (saved[:-30], "cut off"),
        (saved[:200] + bytes(20) + saved[220:], "damaged"),
        (rewritten(saved, {"state/../escaped": "x"}), "state/../escaped"),
        (rewritten(saved, {"plugbox-backup.json": json.dumps({"format": 2})}), "later Plugbox"),
        (rewritten(saved, {"sessions/t.tar.gz": "no archive"}), "session `t` failed"),
    ):
        assert cause in backup(new, "restore", input=bad, status=1)
        assert ok(new.http.get(SESSIONS))["sessions"] == []
    backup(new, "restore", input=saved)
    assert [it["id"] for it in ok(new.http.get(SESSIONS))["sessions"]] == ["s", "t"]
    call(new, "notes", "add", text="later")
    assert "restore into an empty one" in backup(new, "restore", input=saved, status=1)
    assert call(new, "notes", "list").split() == ["kept", "later"]
