"""In format 1 all programs had one home and one cache. What a plugin wrote there is still there for it."""

import pytest

from plugbox import Configuration, Workspace, load
from plugbox.sandbox import layout
from plugbox.sandbox.identity import AGENT
from tests.sessions.archives import archive_of, entry, saved, shell
from tests.support.sandboxes import every_backend, run

OLD_SESSION = """
mkdir -p ~/.config/a ~/.plugbox/codex ~/python /plugbox/cache/npm/_npx/1 /plugbox/data/a/venv /plugbox/data/b
echo login > ~/.config/a/token; chmod 400 ~/.config/a/token; chmod 500 ~/.config/a; mkfifo ~/pipe
echo talk > ~/.plugbox/codex/conversation; echo memory > /plugbox/cache/npm/_npx/1/memory; echo runs > ~/python/bin
ln -s /plugbox/cache/npm/_npx/1 /plugbox/cache/current; ln -s ~/python/bin /plugbox/data/a/venv/python
echo "home = $HOME/python" > /plugbox/data/a/venv/pyvenv.cfg
rm -r /plugbox/homes
"""


@pytest.fixture
def plugins(make_plugin):
    return Configuration(plugins=[load(make_plugin(name)) for name in ("a", "b", "new")])


async def seen_by(session, plugin, script):
    return (await session.exec(["sh", "-c", script], plugin=plugin)).stdout.decode().split()


async def old_session(runner):
    await shell(session := runner.session("old"), OLD_SESSION)
    await session.stop()
    return session


@every_backend
async def test_each_plugin_of_the_session_gets_a_copy_of_its_own(runner, plugins):
    await old_session(runner)
    session = await runner.open("old", plugins)
    look = "cat ~/.config/a/token $XDG_CACHE_HOME/current/memory ~/.plugbox/codex/conversation"
    assert await seen_by(session, "a", f"{look}; stat -c %a ~/.config/a/token") == ["login", "memory", "400"]
    assert await seen_by(session, "a", "cd $PLUGIN_DATA/venv; cat python pyvenv.cfg") == [
        *("runs", "home", "="),
        f"{layout.plugin_home('a')}/python",
    ]
    await seen_by(session, "a", "echo later | tee ~/python/bin $XDG_CACHE_HOME/current/memory")
    await shell(session, "echo agent > ~/python/bin")
    await session.stop()
    assert await seen_by(session, "b", f"{look} ~/python/bin") == ["login", "memory", "runs"]
    assert await seen_by(session, "a", look) == ["login", "later"]
    assert await seen_by(session, "new", look) == []
    assert await shell(session, "cat ~/.plugbox/codex/conversation ~/.config/a/token") == "talk\nlogin"
    assert await shell(session, f"find {layout.STATE} -name {layout.FORMAT_1}") == ""


@pytest.mark.parametrize("is_restored", [False, True])
async def test_its_conversations_are_open_to_the_agent_only_in_the_sessions_own_workspace(
    runner, tmp_path, is_restored
):
    session = await old_session(runner)
    if is_restored:
        await session.restore(await saved(session))
    for workspace, seen in ((Workspace(tmp_path), "login\n"), (None, "talk\nlogin\n")):
        await session.stop()
        async with (await runner.open("old", Configuration(), workspace=workspace)).using() as live:
            look = "cat ~/.plugbox/codex/conversation ~/.config/a/token"
            assert (await run(live.sandbox, "sh", "-c", look, identity=AGENT)).stdout == seen


async def test_a_download_that_one_plugin_names_is_copied_for_no_other(runner, plugins):
    script = """
        mkdir -p /plugbox/plugins/a/0 /plugbox/plugins/b/0; cd /plugbox/cache; mkdir -p npm/_npx/2 npm/_npx/3 uv
        echo npx memory > /plugbox/plugins/a/0/mcp.json; echo uvx time > /plugbox/plugins/b/0/mcp.json
        echo '{"dependencies": {"memory": "^1"}}' > npm/_npx/2/package.json; touch uv/wheel; ln uv/wheel uv/linked
        echo '{"dependencies": {"unnamed": "^1"}}' > npm/_npx/3/package.json
    """
    await shell(session := runner.session("old"), OLD_SESSION + script)
    await session.stop()
    session, look = await runner.open("old", plugins), "cd $XDG_CACHE_HOME; ls npm/_npx; stat -c links=%h uv/wheel"
    assert await seen_by(session, "a", look) == ["1", "2", "3"]
    assert await seen_by(session, "b", look) == ["1", "3", "links=2"]


async def test_a_copy_that_was_cut_off_goes_on(runner, plugins):
    session, home = await old_session(runner), layout.plugin_home("a")
    cut_off = f"mkdir -p {home}/python; echo ru > {home}/python/bin; cp -a ~/.config {home}; chmod 700 {home}/.config/a"
    await shell(session, f"{cut_off}; ln {home}/.config/a/token {layout.DATA}/a/same-file")
    look = "cat ~/python/bin; stat -c %h ~/.config/a/token; stat -c %a ~/.config/a"
    assert await seen_by(await runner.open("old", plugins), "a", look) == ["runs", "2", "500"]


async def test_a_plugin_that_has_not_run_yet_keeps_its_claim_through_a_checkpoint(runner, plugins):
    archive = await saved(await old_session(runner))
    session = await runner.open("copy", plugins)
    await session.restore(archive)
    assert await seen_by(session, "b", "cat ~/.config/a/token") == ["login"]


async def test_an_uninstalled_plugin_leaves_no_claim_to_its_successor(runner, plugins):
    session = await old_session(runner)
    await session.remove_plugin_data("b")
    assert await seen_by(await runner.open("old", plugins), "b", "cat ~/.config/a/token") == []


@pytest.mark.parametrize("note", [[entry("./.harness/plugbox/format", b"1\n")], []], ids=["format 1", "a gateway's"])
async def test_the_home_of_an_earlier_checkpoint_is_there_for_its_plugins(runner, plugins, note):
    session = await runner.open("s", plugins)
    await seen_by(session, "a", "echo stale > ~/stale")
    files = {"home/token": b"login", "home/.plugbox/codex/talk": b"talk", "plugin-data/a/x": b""}
    await session.restore(archive_of(*note, *(entry(f"./.harness/{path}", text) for path, text in files.items())))
    look = "cat ~/token ~/stale ~/.plugbox/codex/talk"
    assert (await seen_by(session, "a", look), await seen_by(session, "new", look)) == (["login"], [])
    assert await shell(session, "cat ~/.plugbox/codex/talk") == "talk"
