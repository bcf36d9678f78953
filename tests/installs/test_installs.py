"""Prepared installs, with the real npm and uv against a registry on loopback."""

import asyncio
import json
import os
import signal
import time

import pytest
from msgspec.structs import replace

from plugbox import Configuration, NetworkRequest, Runner, load
from plugbox.servers.installs import building
from plugbox.servers.installs.store import DAY, InstallStore
from tests.soak.census import descendants
from tests.support.needs import tool
from tests.support.sandboxes import eventually, every_backend
from tests.support.sessions import text_of

NPX, UVX = "npx -y memo", "uvx py-memo"
WRITE = {NPX: "fs.writeFileSync(memory, 'kept')", UVX: "memory.write_text('kept')"}
READ = {
    NPX: "fs.existsSync(memory) ? fs.readFileSync(memory) : ''",
    UVX: "memory.read_text() if memory.exists() else ''",
}
PYPROJECT = '[project]\nname = "own"\nversion = "1"\ndependencies = ["py-memo"]\n'
SERVE = "import py_memo\npy_memo.main()\n"

both_launchers = pytest.mark.parametrize("command", [NPX, UVX])


@pytest.fixture
def store(settings):
    return InstallStore(settings.home, settings.sandbox)


@pytest.fixture
def configured(make_plugin, settings):
    def configure(command, files=None, network=None, **entry):
        program, *arguments = command.split()
        folder = make_plugin("p", {"memo": {"command": program, "args": arguments} | entry}, files, os.urandom(4).hex())
        return Configuration(plugins=[load(folder, settings=settings)], network=network)

    return configure


async def run(session, code):
    return text_of(await session.call("memo", "run", {"code": code}))


def offline(settings):
    return replace(settings, network=replace(settings.network, policy="none"))


def make_old(store, days):
    """As if all had been installed, checked and used that long ago."""
    then = time.time() - days * DAY
    for file in store.records.iterdir():
        file.write_text(json.dumps(json.loads(file.read_text()) | {"checked": then}))
    for file in store.records.parent.glob("*/*"):
        os.utime(file, (then, then))


@every_backend
@both_launchers
async def test_a_new_session_needs_no_network_and_keeps_its_own_writes(runner, settings, configured, registry, command):
    first = await runner.open("first", configuration := configured(command))
    await run(first, WRITE[command])
    await first.stop()
    registry.web.seen.clear()
    async with Runner(offline(settings)) as other:
        assert await run(await other.open("second", configuration), READ[command]) == ""
        assert await run(await other.open("first", configuration), READ[command]) == "kept"
    assert not registry.web.seen


async def test_what_a_server_wrote_beside_its_code_is_in_the_checkpoint(runner, configured):
    session = await runner.open("first", configuration := configured(NPX))
    await run(session, WRITE[NPX])
    async with session.checkpoint() as checkpoint:
        archive = b"".join([piece async for piece in checkpoint])
    other = await runner.open("second", configuration)
    await other.restore(archive)
    assert await run(other, READ[NPX]) == "kept"


async def test_a_session_cannot_change_the_code_that_another_runs(runner, configured):
    await run(await runner.open("first", configured(NPX)), "fs.writeFileSync(__filename, 'broken')")
    assert await run(await runner.open("second", configured(NPX)), "version") == "1.0.0"


async def test_the_trial_run_leaves_compiled_code_and_nothing_else(runner, configured, home):
    assert await run(await runner.open("s", configured(NPX)), "fs.readFileSync(__dirname + '/starts')") == "."
    python = await runner.open("t", configured(UVX))
    await run(python, "1")
    for session, pattern in (("s", ".compile-cache/*/*"), ("t", "venv/**/py_memo/__pycache__/*")):
        own = home / "storage" / (await runner.registry.find(session)).storage
        found = list(home.glob(f"storage/*/state/installs/p/*/{pattern}"))
        assert any(not path.is_relative_to(own) for path in found)


@pytest.mark.parametrize(
    ("delay", "is_compiled"), [("while time.process_time() < 1.5: pass", True), ("time.sleep(30)", False)]
)
async def test_the_trial_run_lasts_as_long_as_the_server_works(
    runner, configured, registry, home, monkeypatch, delay, is_compiled
):
    monkeypatch.setattr(building, "_RESTING_SECONDS", 0.5)
    in_trial = "import os, time\nif 'trial' in os.getenv('NODE_OPTIONS', ''):"
    registry.publish_python("1.1", first=f"{in_trial}\n    {delay}\n    import py_memo.late")
    assert await run(await runner.open("s", configured(UVX)), "version") == "1.1"
    assert any(home.glob("storage/*/state/installs/p/*/venv/**/py_memo/__pycache__/late.*")) == is_compiled


async def test_the_trial_run_ends_node_in_one_way_only(runner, configured, registry, home):
    # A server that leaves at the end of its input no longer catches the signal, and dies of it half-way.
    dying = "process.stdin.on('end', () => process.kill(process.pid, 'SIGKILL'));"
    orderly = "process.on('exit', () => fs.writeFileSync(process.env.NODE_COMPILE_CACHE + '/whole', ''));"
    registry.publish_npm("1.1.0", last=dying + orderly)
    assert await run(await runner.open("s", configured(NPX)), "version") == "1.1.0"
    assert any(home.glob("storage/*/state/installs/p/*/.compile-cache/whole"))


async def test_the_trial_run_has_one_time_limit_for_the_answer_and_the_exit(
    runner, configured, registry, home, monkeypatch
):
    monkeypatch.setattr(building, "_TRIAL_SECONDS", 3)
    # It is busy for 4.5 s, and then leaves a mark.
    busy = "while (process.uptime() < 4.5); fs.mkdirSync(process.env.NODE_COMPILE_CACHE + '/late', {recursive: true});"
    registry.publish_npm("1.1.0", last=f"if (/trial/.test(process.env.NODE_OPTIONS)) {{ {busy} }}")
    assert await run(await runner.open("s", configured(NPX)), "version") == "1.1.0"
    assert not any(home.glob("storage/*/state/installs/p/*/.compile-cache/late"))


async def test_the_installer_gets_nothing_of_the_session_or_the_servers_entry(runner, configured, registry):
    script = "(env; ls /workspace /plugbox/data/p) > seen 2>&1; true"
    registry.publish_npm("1.1.0", scripts={"postinstall": script})
    session = await runner.open("s")
    await session.exec(["touch", "/workspace/private"])
    await session.configure(configured(NPX, env={"KEY": "private"}))
    seen = await run(session, "fs.readFileSync(__dirname + '/seen')")
    assert "npm_package_name=memo" in seen and "private" not in seen


def test_commands_that_want_one_install_wait_for_one_download(cli, make_plugin, registry):
    plugin = make_plugin("p", {"memo": {"command": "npx", "args": ["-y", "memo"]}})
    call = ("-p", plugin, "memo", "run", '{"code": "version"}')
    commands = [cli.start("call", "--session", f"s{number}", *call) for number in range(3)]
    assert [command.communicate()[0].strip() for command in commands] == ["1.0.0"] * 3
    assert len(registry.downloads) == 1


async def test_a_sandbox_that_ends_in_the_trial_run_is_named(cli, make_plugin, registry, home):
    registry.publish_npm("1.1.0", last="for (;;);")
    with cli.start("prepare", "-p", make_plugin("p", {"memo": {"command": "npx", "args": ["-y", "memo"]}})) as command:
        await eventually(lambda: list(home.glob("storage/*/state/installs/p/*/node_modules/memo/starts")))
        os.kill(descendants(command.pid)[1], signal.SIGKILL)
        said = command.communicate()[0]
    assert command.returncode == 1 and "failed" in said and "it was killed" in said


async def test_a_killed_install_leaves_nothing_half_made(cli, make_plugin, registry, store, home):
    registry.publish_npm("1.1.0", scripts={"postinstall": "touch begun; sleep 100"})
    plugin = make_plugin("p", {"memo": {"command": "npx", "args": ["-y", "memo"]}})
    with cli.start("prepare", "-p", plugin) as command:
        await eventually(lambda: list(home.glob("storage/*/state/installs/p/*/node_modules/memo/begun")))
        command.kill()
    registry.publish_npm("1.2.0")
    assert cli("call", "-p", plugin, "memo", "run", '{"code": "version"}').stdout.strip() == "1.2.0"
    assert not list(home.glob("storage/**/begun")) and not list(store.drafts.iterdir())


@both_launchers
async def test_a_session_that_has_its_own_download_keeps_what_it_stored(
    runner, configured, make_plugin, settings, command
):
    hidden = make_plugin("p", {"memo": {"command": "sh", "args": ["-c", command]}})
    session = await runner.open("old", Configuration(plugins=[load(hidden, settings=settings)]))
    await run(session, WRITE[command])
    assert await run(await runner.open("new", configured(command)), READ[command]) == ""
    await session.configure(configured(command))
    assert await run(session, READ[command]) == "kept"


async def test_a_projects_own_copy_of_a_command_wins_as_it_does_under_npx(runner, configured, registry):
    session = await runner.open("s")
    script = b"#!/bin/sh\necho the local one >&2"
    await session.exec(["install", "-D", "/dev/stdin", "/plugbox/data/p/node_modules/.bin/memo"], stdin=script)
    await runner.open("s", configured(NPX, cwd="${PLUGIN_DATA}"))
    assert "the local one" in session.report().servers[0].error and not registry.downloads


async def test_an_unpinned_package_is_refreshed_daily_and_never_under_a_running_session(
    runner, configured, registry, store
):
    configuration = configured(NPX)
    running = await runner.open("running", configuration)
    await run(running, WRITE[NPX])
    registry.publish_npm("2.0.0")
    assert await run(await runner.open("same-day", configuration), "version") == "1.0.0"
    assert len(registry.downloads) == 1

    make_old(store, 2)
    assert await run(await runner.open("next-day", configuration), "version") == "1.0.0"
    await eventually(lambda: any("earlier" in file.read_text() for file in store.records.glob("?" * 32)))
    assert await run(await runner.open("later", configuration), "version") == "2.0.0"
    pid = await run(running, "setTimeout(() => process.exit(1), 0), process.pid")
    await eventually(lambda: running.report().servers[0].state != "ready")
    assert await run(running, f"[process.pid != {pid}, version]") == "true,1.0.0"
    await running.stop()
    assert await run(running, f"[version, {READ[NPX]}]") == "2.0.0,kept"


async def test_a_pinned_package_is_not_asked_for_again(runner, configured, registry, store):
    await runner.open("first", configured("npx memo@1.0.0"))
    make_old(store, 2)
    registry.web.seen.clear()
    await runner.open("second", configured("npx memo@1.0.0"))
    await asyncio.sleep(1)
    assert not registry.web.seen


async def test_a_new_pin_keeps_what_the_server_stored(runner, configured, registry):
    registry.publish_npm("2.0.0")
    await run(session := await runner.open("s", configured("npx memo@1.0.0")), WRITE[NPX])
    await session.configure(configured("npx memo@2.0.0"))
    assert await run(session, f"[version, {READ[NPX]}]") == "2.0.0,kept"


async def test_an_unused_install_is_collected_and_one_in_use_is_not(runner, configured, store, home):
    running, stopped = await runner.open("running", configured(NPX)), await runner.open("stopped", configured(UVX))
    await run(stopped, WRITE[UVX])
    await eventually(lambda: len(list(store.lists.glob("?" * 32))) == 2 and not list(store.drafts.iterdir()))
    await stopped.stop()
    assert await runner.installs.collect_unused() == 0
    make_old(store, 31)
    assert await runner.installs.collect_unused() == 1
    assert len(list((home / "storage").iterdir())) == 3
    assert await run(running, "fs.readFileSync(__filename).length > 0") == "true"
    assert await run(stopped, READ[UVX]) == "kept"


async def test_an_install_has_no_more_network_than_its_configuration(runner, configured, registry):
    for network in NetworkRequest("none"), NetworkRequest("allowlist", ("other.localhost",)):
        [server] = (await runner.open(network.policy, configured(NPX, network=network))).report().servers
        assert server.state == "failed" and "network" in server.error
    assert not registry.web.seen


async def test_an_install_that_a_configurations_policy_hindered_reaches_no_other(
    runner, settings, configured, registry
):
    url = f"http://extra.localhost:{registry.web.port}/npm/memo"
    registry.publish_npm("1.1.0", scripts={"postinstall": f"curl --silent --fail {url} > extra; true"})
    narrow = NetworkRequest("allowlist", (registry.url.removeprefix("http://"),))
    size = "fs.statSync(__dirname + '/extra').size > 0"
    network = replace(settings.network, allow_hosts=(f"extra.localhost:{registry.web.port}",))
    async with Runner(replace(settings, network=network)) as wider:
        assert await run(await wider.open("narrow", configured(NPX, network=narrow)), size) == "false"
        assert await run(await wider.open("wide", configured(NPX)), size) == "true"


async def test_a_package_that_installs_into_the_home_folder_runs_from_its_launcher(runner, configured, registry):
    registry.publish_npm("1.1.0", scripts={"postinstall": "echo browser > ~/download"})
    assert (
        await run(await runner.open("s", configured(NPX)), "fs.readFileSync(process.env.HOME + '/download')")
        == "browser\n"
    )


async def test_an_install_that_was_deleted_by_hand_is_made_again(runner, configured, store, home):
    await (await runner.open("first", configured(NPX))).stop()
    [mark] = store.kept.iterdir()
    (home / "storage" / mark.name).rename(home / "moved")
    assert await run(await runner.open("second", configured(NPX)), "version") == "1.0.0"


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("bunx memo", {}),
        ("bunx --bun memo@1.0.0", {}),
        ("npx -y -p memo memo-server", {}),
        ("pipx run --spec py-memo==1.0 py-memo", {}),
        ("uv run server.py", {"pyproject.toml": PYPROJECT, "server.py": SERVE}),
        ("uv run server.py", {"server.py": f'# /// script\n# dependencies = ["py-memo"]\n# ///\n{SERVE}'}),
        ("uv run --with py-memo ${PLUGIN_ROOT}/server.py", {"server.py": SERVE}),
        ("bun run --cwd ${PLUGIN_ROOT} --silent start", {"start": "bun install --no-summary && bun server.js"}),
        ("npm start", {"prestart": "npm install --silent", "start": "node server.js"}),
        ("bun server.js", {"test": "true"}),
    ],
)
async def test_other_spellings_and_own_projects_are_prepared_too(
    runner, settings, configured, monkeypatch, command, files
):
    if command.startswith("bun"):
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{tool('bun/node_modules/.bin')}")
    if files and "server.py" not in files:
        manifest = {"dependencies": {"memo": "1"}, "scripts": files}
        files = {"package.json": manifest, "server.js": "require('memo/index.js')"}
    async with Runner(settings) as online:
        assert await run(await online.open("first", configured(command, files)), "6 * 7") == "42"
    async with Runner(offline(settings)) as other:
        assert await run(await other.open("second", configured(command, files)), "6 * 7") == "42"
