"""The database: its migrations, and what a damaged record costs."""

import sqlite3
import stat
import subprocess
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import text

from plugbox.errors import StateError
from plugbox.worker.store import engines, opening, tables
from tests.api.conftest import WITH_NOTES, S, call, data_of
from tests.support.messages import tool_call
from tests.support.sessions import PLUGBOX
from tests.support.worker import ok, refusal
from tests.worker.conftest import KEPT

EMPTY, CUT, UNSAVED = (f"turn{digit * 32}" for digit in "123")


def sql(home, statement):
    with closing(sqlite3.connect(home / engines.FILE)) as connection, connection:
        return connection.execute(statement).fetchall()


async def test_the_migrations_make_the_tables_that_the_code_uses(rows, tmp_path):
    assert await rows.database.read(lambda it: compare_metadata(MigrationContext.configure(it), tables.metadata)) == []
    assert await rows.database.rows(text("SELECT * FROM alembic_version")) == [(opening.REVISION,)]
    assert all(stat.S_IMODE(path.stat().st_mode) == 0o600 for path in tmp_path.glob("worker.sqlite*"))


async def test_a_database_of_a_later_version_is_refused_by_name(settings):
    async with opening.open_database(settings):
        sql(settings.home, "UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(StateError, match="later Plugbox"):
        async with opening.open_database(settings):
            pass


async def test_a_migration_that_fails_loses_nothing_and_runs_again(format_1, settings):
    (format_1.parent / "t/configuration.json").mkdir(parents=True)
    with pytest.raises(StateError):
        async with opening.open_database(settings):
            pass
    assert (format_1 / "turns" / f"{KEPT}.events").exists()
    (format_1.parent / "t/configuration.json").rmdir()
    async with opening.open_database(settings):
        assert sql(settings.home, "SELECT session, id FROM turns") == [("s", KEPT)]
    assert not (format_1 / "turns").exists() and not (settings.home / "harnesses.sqlite").exists()
    assert b"notes" not in (format_1 / "configuration.json").read_bytes()


def test_a_damaged_summary_or_configuration_costs_that_record_alone_and_is_reported(format_1, start_worker):
    turns = format_1 / "turns"
    summary, events = (turns / f"{KEPT}.json").read_text(), (turns / f"{KEPT}.events").read_bytes()
    running = summary.replace('"completed"', '"in_progress"').rpartition('"ended"')[0] + '"ended":null}}'
    for name, document, lines in (
        (EMPTY, "", events),
        (CUT, running, events[:-9] + bytes(99)),
        (UNSAVED, running, events),
    ):
        (turns / f"{name}.json").write_text(document.replace(KEPT, name))
        (turns / f"{name}.events").write_bytes(lines)
    (format_1 / "configuration.json").write_bytes((format_1 / "configuration.json").read_bytes()[:60])

    http = (worker := start_worker()).http
    listed = {
        it["id"]: it["error"]["code"] if it["error"] else it["status"] for it in ok(http.get(f"{S}/turns"))["turns"]
    }
    assert listed == {
        KEPT: "completed",
        EMPTY: "plugbox_record_damaged",
        CUT: "plugbox_turn_lost",
        UNSAVED: "completed",
    }
    assert [len(list(data_of(http.get(f"{S}/turns/{name}/events")))) for name in listed] == [11] * 4
    assert http.get(f"{S}/checkpoint").is_success and http.get(f"{S}/files/a/b.txt").content == b"kept"
    assert "damaged" in ok(http.get(S))["warnings"][-1]["reason"] and "record_damaged" in worker.log
    refusal(http.post(f"{S}/exec", json={"command": ["id"]}), 409, "plugbox_configuration_lost")
    refusal(http.post(f"{S}/mcp/notes", json=tool_call("list")), 409, "plugbox_configuration_lost")
    ok(http.put(S, json=WITH_NOTES))
    assert call(worker, "notes", "list") == "Grüße"

    sql(worker.home, "UPDATE harnesses SET document = x'7b'")
    whole = ok(http.post("/v1/harnesses", json={"base": "codex"}))
    assert ok(http.get("/v1/harnesses"))["harnesses"] == [whole]


def test_a_session_that_a_command_removed_leaves_nothing_to_the_next_of_its_id(format_1, start_worker):
    worker = start_worker()
    ok(worker.http.get(f"{S}/turns/{KEPT}"))
    worker.stop()
    subprocess.run([PLUGBOX, "sessions", "rm", "s"], env=worker.env, check=True)
    worker.start()
    ok(worker.http.put(f"{S}/files/new"))
    assert ok(worker.http.get(S))["blobs"]["plugins"] == []
    ok(worker.http.put(S, json={}))
    assert ok(worker.http.get(f"{S}/turns"))["turns"] == [] == sql(worker.home, "SELECT * FROM events")
