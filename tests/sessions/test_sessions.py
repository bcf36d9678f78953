"""Sessions, through the library."""

import asyncio
import gc
import json
import os
import shutil
import weakref

import pytest
from msgspec.structs import replace

from plugbox import Configuration, Runner, load
from plugbox.errors import AtCapacity, InvalidInput, PlugboxError, ServerNotFound, SessionBusy, SessionNotFound
from plugbox.plugins.loading import load_skill
from plugbox.sandbox import layout
from tests.sessions.archives import shell
from tests.support.sandboxes import eventually, every_backend, with_limits
from tests.support.sessions import NOTES, text_of


@pytest.fixture
def notes(settings):
    return Configuration(plugins=[load(NOTES, settings=settings)])


@pytest.fixture
def updated_notes(settings, tmp_path):
    (shutil.copytree(NOTES, tmp_path / "notes") / "new-file").write_text("new")
    return Configuration(plugins=[load(tmp_path / "notes", settings=settings)])


async def noted(session):
    return text_of(await session.call("notes", "list"))


@every_backend
async def test_plugin_data_survives_a_stop_an_update_and_an_absence(runner, notes, updated_notes):
    session = await runner.open("s", notes)
    await session.call("notes", "add", {"text": "héllo"})
    await session.stop()
    assert await noted(session) == "héllo"
    await runner.open("s", updated_notes)
    assert await noted(session) == "héllo"
    await runner.open("s")
    assert session.report().servers == []
    assert await noted(await runner.open("s", notes)) == "héllo"
    assert await noted(await runner.open("other", notes)) == "No notes yet."


async def test_the_report_names_servers_and_readable_skills(runner, settings, notes, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/SKILL.md").write_text("---\nname: own\ndescription: Mine.\n---\n")
    session = await runner.open("s", replace(notes, skills=[load_skill(tmp_path / "own", settings=settings)]))
    report = session.report()
    assert [(s.name, s.plugin, s.state, list(s.tools)) for s in report.servers] == [
        ("notes", "notes", "ready", ["add", "list"])
    ]
    assert sorted(skill.name for skill in report.skills) == ["keep-notes", "own"]
    for skill in report.skills:
        assert skill.path.endswith(f"/{skill.name}")
        assert f"name: {skill.name}" in await shell(session, f"cat {skill.path}/SKILL.md")


async def test_a_package_is_written_once_and_its_copy_is_the_sessions_own(runner, notes):
    session = await runner.open("s", notes)
    await shell(session, f"cd {layout.PLUGINS}/notes/* && mkdir .venv")
    activity = session.live.sandbox.activity
    await runner.open("s", notes)
    assert session.live.sandbox.activity == activity
    await session.stop()
    assert ".venv" in await shell(await runner.open("s", notes), f"ls -A {layout.PLUGINS}/notes/*")
    assert ".venv" not in await shell(await runner.open("t", notes), f"ls -A {layout.PLUGINS}/notes/*")
    assert not (NOTES / ".venv").exists()


async def test_an_old_version_goes_unless_another_command_may_run_it(runner, settings, notes, updated_notes):
    versions = f"ls {layout.PLUGINS}/notes | wc -l"
    session = await runner.open("s", notes)
    assert await shell(await runner.open("s", updated_notes), versions) == "1"
    async with Runner(settings) as second:
        assert await shell(await second.open("s", notes), versions) == "2"
        assert await noted(session) == "No notes yet."
    await session.stop()
    assert await shell(session, versions) == "1"


@every_backend
async def test_a_session_whose_sandbox_died_says_why_and_works_again(runner, notes):
    session = await runner.open("s", notes)
    await session.call("notes", "add", {"text": "kept"})
    session.live.sandbox.abort("a test ended it")
    await eventually(lambda: session.report().warnings)
    assert "a test ended it" in session.report().warnings[0].reason
    assert await noted(session) == "kept"
    assert session.report().warnings == []


async def test_an_idle_session_stops_but_not_a_busy_one(settings, notes):
    async with Runner(with_limits(settings, idle_seconds=0.2)) as runner:
        session = await runner.open("s", notes)
        assert (await session.exec(["sleep", "0.6"])).status == 0
        await session.call("notes", "add", {"text": "kept"})
        await eventually(lambda: runner.running == 0)
        assert await noted(session) == "kept"


async def test_a_stopped_session_that_nobody_holds_leaves_memory(runner, notes):
    handle = weakref.ref(await runner.open("s", notes))
    gc.collect()
    await handle().stop()
    gc.collect()
    assert handle() is None


async def test_at_capacity_the_longest_idle_session_makes_room(settings):
    async with Runner(replace(settings, max_sessions=2)) as runner:
        first, second, third = [await runner.open(name) for name in "abc"]
        assert [each.running for each in (first, second, third)] == [False, True, True]
        async with second.using(), third.using():
            with pytest.raises(AtCapacity):
                await runner.open("d")
        assert [record.id for record in await runner.sessions()] == ["a", "b", "c"]


async def test_many_openings_at_once_share_one_sandbox(runner, notes):
    sessions = await asyncio.gather(*(runner.open("s", notes) for _ in range(8)))
    assert (len(set(sessions)), runner.running) == (1, 1)


async def test_a_cancelled_opening_leaves_nothing_running(runner, notes):
    await (await runner.open("warm-up", notes)).stop()
    descriptors = len(os.listdir("/proc/self/fd"))
    for step in range(12):
        opening = asyncio.create_task(runner.open("s", notes))
        await asyncio.sleep(step * 0.008)
        opening.cancel()
        await asyncio.wait([opening])
        await runner.session("s").stop()
    assert (runner.running, len(os.listdir("/proc/self/fd"))) == (0, descriptors)
    assert await noted(await runner.open("s", notes)) == "No notes yet."


async def test_others_may_share_a_session_but_not_remove_it_or_take_a_second_turn(runner, settings):
    session = await runner.open("s")
    async with Runner(settings) as second, Runner(settings, exclusive=True) as worker:
        with pytest.raises(SessionBusy):
            await second.remove("s")
        with pytest.raises(SessionBusy):
            await worker.open("s")
        shared = await second.open("s")
        with pytest.raises(SessionBusy):
            await shared.clear_cache()
        with session.claim_turn(), pytest.raises(SessionBusy), shared.claim_turn():
            pass
        await worker.open("theirs")
        with pytest.raises(SessionBusy):
            await runner.open("theirs")


async def test_removal_deletes_the_data_but_never_a_workspace(runner, settings, notes, tmp_path):
    session = await runner.open("s", notes, workspace=tmp_path)
    await shell(session, f"touch made; mkdir -p {layout.DATA}/notes/a/b; chmod 0 {layout.DATA}/notes/a")
    await runner.remove("s")
    assert os.listdir(tmp_path) == ["made"]
    assert [path for folder in ("storage", "sessions", "trash") for path in os.listdir(settings.home / folder)] == []
    for gone in (noted(session), runner.remove("s"), runner.get("s")):
        with pytest.raises(SessionNotFound):
            await gone


async def test_a_removal_that_was_cut_off_is_finished_by_the_next_runner(runner, settings):
    await (await runner.open("s")).stop()
    await runner.registry.condemn(await runner.registry.find("s"))
    async with Runner(settings) as later:
        assert await later.sessions() == []
    assert os.listdir(settings.home / "storage") == []


async def test_clearing_the_cache_keeps_plugin_data(runner, notes):
    session = await runner.open("s", notes)
    await session.call("notes", "add", {"text": "kept"})
    await shell(session, 'mkdir -p "$npm_config_cache/broken" "$XDG_CACHE_HOME/uv"')
    await session.clear_cache()
    assert await shell(session, 'ls -A "$XDG_CACHE_HOME"') == ""
    assert await noted(session) == "kept"


async def test_one_plugins_data_can_be_removed_from_every_session(runner, notes):
    for name in "ab":
        session = await runner.open(name, notes)
        await session.call("notes", "add", {"text": "gone"})
        await shell(session, f"mkdir {layout.DATA}/notes.other")
    await session.stop()
    await runner.remove_plugin_data("notes")
    for name in "ab":
        session = await runner.open(name, notes)
        assert (await noted(session), await shell(session, f"ls {layout.DATA}")) == (
            "No notes yet.",
            "notes\nnotes.other",
        )


async def test_a_command_ends_with_what_it_left_running_or_at_its_time(runner):
    session = await runner.open("s")
    done = await session.exec(["sh", "-c", "cat; (setsid sleep 500 &); exit 3"], stdin=b"\xff\x00")
    assert (done.status, done.stdout, done.timed_out) == (3, b"\xff\x00", False)
    assert (await session.exec(["sleep", "500"], seconds=0.1)).timed_out
    with pytest.raises(InvalidInput):
        await session.exec("ls -l")


async def test_only_the_named_server_starts(runner, settings, make_plugin, notes):
    other = load(make_plugin("other", {"other": {"command": "false"}}), settings=settings)
    both = Configuration(plugins=[*notes.plugins, other])
    assert [server.name for server in (await runner.open("s", both, start=["notes"])).report().servers] == ["notes"]
    with pytest.raises(ServerNotFound, match="notes, other"):
        await runner.open("s", both, start=["typo"])


@pytest.mark.parametrize("session_id", ["", ".", "..", "../x", "a/b", "-x", "a\n", "é", "x" * 129])
async def test_a_session_id_cannot_name_a_path(runner, session_id):
    with pytest.raises(InvalidInput, match="session id"):
        await runner.open(session_id)


async def test_format_1_of_a_session_opens_and_a_later_one_is_refused(runner, settings, notes):
    record = {"format": 1, "id": "old", "storage": "0a1b", "backends": ["bubblewrap"], "created": 1.0, "used": 1.0}
    (settings.home / "sessions/old").mkdir(parents=True)
    (settings.home / "sessions/old/session.json").write_text(json.dumps(record))
    data = settings.home / "storage/0a1b/state/data/notes"
    data.mkdir(parents=True)
    (data / "notes.jsonl").write_text('"from before"\n')
    for path in (data.parent, data, data / "notes.jsonl"):
        path.chmod(0o777)
    assert await noted(await runner.open("old", notes)) == "from before"
    assert json.loads((settings.home / "sessions/old/session.json").read_text())["format"] == 2
    (settings.home / "sessions/later").mkdir()
    (later := settings.home / "sessions/later/session.json").write_text(json.dumps(record | {"format": 3}))
    with pytest.raises(PlugboxError, match="later Plugbox"):
        await runner.open("later")
    later.unlink()


@every_backend
async def test_a_warm_sandbox_serves_one_session_and_keeps_its_data(settings, notes):
    async with Runner(replace(settings, pool_size=1)) as runner:
        await runner.warmed()
        [warm] = os.listdir(settings.home / "pool" / settings.sandbox)
        first = await runner.open("a", notes)
        assert (await runner.registry.find("a")).storage == warm
        await first.call("notes", "add", {"text": "mine"})
        await first.stop()
        await runner.warmed()
        assert await noted(await runner.open("b", notes)) == "No notes yet."
        assert await noted(first) == "mine"
        for name in "ab":
            await runner.remove(name)
    assert os.listdir(settings.home / "pool" / settings.sandbox) == []


async def test_a_dead_runners_warm_storage_is_collected_and_a_live_ones_is_not(settings):
    async with Runner(replace(settings, pool_size=1)) as live:
        await live.warmed()
        kept = os.listdir(settings.home / "storage")
        (settings.home / "storage/dead").mkdir()
        (settings.home / "pool/bubblewrap/dead").touch()
        async with Runner(settings):
            pass
        assert os.listdir(settings.home / "storage") == kept
