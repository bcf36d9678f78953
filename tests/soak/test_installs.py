"""Installs and their refreshes are killed at random moments, or their registry fails half-way."""

import asyncio
import os
import subprocess
import sys
from itertools import count
from time import monotonic

import pytest

from plugbox import Configuration, Runner, load
from plugbox.servers.installs.store import InstallStore
from tests.api.conftest import call
from tests.installs.conftest import cli, registry, settings
from tests.installs.test_installs import NPX, READ, UVX, WRITE, make_old, offline, run
from tests.soak.census import census, children, descendants, kill, kill_and_restart, sandboxes_on
from tests.soak.conftest import times
from tests.support.sandboxes import eventually
from tests.support.worker import SESSIONS, inline, ok

__all__ = ["cli", "registry", "settings"]

PARTS, PART_BYTES = 100, 4000
#: Code for the server. It gives its version, that of each of its other files, and their size.
DESCRIBE = {
    NPX: """(texts => [version, ...new Set(texts.map(it => it.trim())), texts.join("").length].join(" "))(
        fs.readdirSync(__dirname + "/parts").map(it => fs.readFileSync(`${__dirname}/parts/${it}`, "utf8")))""",
    UVX: """(lambda texts: " ".join([version, *set(map(str.strip, texts)), str(len("".join(texts)))]))(
        [it.read_text() for it in memory.with_name("parts").iterdir()])""",
}
AT_ONCE = (
    "import runpy, sys; from plugbox.servers.installs import installs; installs.BACKGROUND_SECONDS = 0; "
    "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)


class Package:
    """A published server with many files, each of which holds its version."""

    def __init__(self, command, registry, make_plugin):
        self.command, self._registry, self._numbers = command, registry, count(2)
        program, *arguments = command.split()
        self.folder = make_plugin("p", {"memo": {"command": program, "args": arguments}})
        self.code = DESCRIBE[command]
        self.publish()

    def publish(self):
        self.version = f"{next(self._numbers)}.0.0"
        self._registry.files = {f"parts/{number}": self.version.ljust(PART_BYTES) for number in range(PARTS)}
        (self._registry.publish_npm if self.command == NPX else self._registry.publish_python)(self.version)

    def whole(self, described):
        """Return the version of an install, which must be all there."""
        version, *rest = described.split()
        assert rest == [version, str(PARTS * PART_BYTES)], f"a half-made install was used: {described}"
        return version

    async def installed(self, settings):
        """The version that a new session gets without a network, if any."""
        async with Runner(offline(settings)) as runner:
            session = await runner.open("new", Configuration(plugins=[load(self.folder, settings=settings)]))
            error = session.report().servers[0].error
            assert not error or "it is not installed" in error
            version = None if error else self.whole(await run(session, self.code))
            await runner.remove("new")
        return version


@pytest.fixture(params=times([UVX], [NPX, UVX]))
def package(request, registry, make_plugin):
    return Package(request.param, registry, make_plugin)


@pytest.fixture
def store(settings):
    return InstallStore(settings.home, settings.sandbox)


def assert_nothing_is_left(cli, store, home):
    cli("prepare", "--clear")
    left = [*home.glob("storage/*"), *home.rglob("*.partial"), *store.drafts.glob("*"), *store.kept.glob("*")]
    assert left == []


async def test_a_killed_install_is_never_used_and_the_next_one_succeeds(cli, package, settings, store, chance, counts):
    prepare = ("prepare", "--refresh", "-p", package.folder)
    began = monotonic()
    cli(*prepare)
    seconds = monotonic() - began
    for victim in times([chance.choice(["command", "sandbox"])], ["command", "sandbox", "program"] * times(1, 4)):
        before = package.version
        package.publish()
        if chance.random() < 0.4:
            before = cli("prepare", "--clear") and None
        with cli.start(*prepare, stderr=subprocess.STDOUT) as command:
            await eventually(lambda: children(command.pid) or command.poll() is not None)
            await asyncio.sleep(chance.uniform(0, 0.7 * seconds))
            below = descendants(command.pid)
            doomed = {"command": [command.pid], "sandbox": below[1:2], "program": below[2:][-1:]}[victim]
            if command.poll() is None and doomed and await kill(doomed[0]):
                counts[f"kills of the {victim}"] += 1
            said = command.communicate(timeout=120)[0]
        assert "Traceback" not in said
        if command.returncode > 0:
            # An installer whose helper was killed says so in its own words.
            assert "killed" in said or "sandbox" in said or (victim == "program" and "last output" in said), said
            counts["failures that named the kill"] += 1
        found = await package.installed(settings)
        assert found in ([package.version] if command.returncode == 0 else [before, package.version]), said
        counts[f"times that a session then got {'the new version' if found == package.version else 'what it had'}"] += 1
        cli(*prepare)
        assert await package.installed(settings) == package.version
    assert_nothing_is_left(cli, store, settings.home)


def cut(handler, body):
    handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body[: len(body) // 2]))
    handler.close_connection = True


FAULTS = {
    "half an answer": cut,
    "no answer": lambda handler, body: setattr(handler, "close_connection", True),
    "an error": lambda handler, body: handler.answer(b"Later.", 503),
    "half a file": lambda handler, body: handler.answer(body[: len(body) // 2]),
    "a login page": lambda handler, body: handler.answer(b"<html>Log in.</html>", Content_Type="text/html"),
}


async def test_a_registry_that_fails_half_way_costs_no_install_and_is_named(
    cli, package, registry, settings, store, chance, counts
):
    plans = [(fault, stage) for fault in FAULTS for stage in ("index", "file")]
    prepare, before = ("prepare", "--refresh", "-p", package.folder), None
    for fault, stage in times([("half a file", "file")], chance.sample(plans, times(1, len(plans)))):

        def fail(handler, body, fault=fault, stage=stage):
            if is_hit := handler.path.startswith("/files/") == (stage == "file"):
                FAULTS[fault](handler, body)
                counts["answers that failed"] += 1
            return is_hit

        package.publish()
        registry.intercept = fail
        [server] = cli.json(*prepare, status=1)["servers"]
        assert server["state"] == "failed" and "Its last output:\n" in server["reason"], server
        counts["installs that failed"] += 1
        assert await package.installed(settings) == before
        registry.intercept = lambda handler, body: False
        cli(*prepare)
        assert await package.installed(settings) == (before := package.version)
    assert_nothing_is_left(cli, store, settings.home)


async def test_a_refresh_that_is_cut_off_leaves_every_session_a_whole_install_and_its_data(
    start_worker, launch_through, package, registry, store, chance, counts
):
    def is_idle():
        return not any(store.drafts.iterdir())

    def version_in(session):
        return package.whole(call(worker, "memo", "run", f"{SESSIONS}/{session}", code=package.code))

    async def start_refresh():
        """Open a session a day later. This returns the version that it got, once the registry has been asked."""
        await eventually(is_idle, 120)
        make_old(store, 2)
        registry.web.seen.clear()
        ok(worker.http.put(f"{SESSIONS}/new", json=configuration))
        version = version_in("new")
        await eventually(lambda: registry.web.seen, 120)
        return version

    def newest():
        worker.http.delete(f"{SESSIONS}/new")
        ok(worker.http.put(f"{SESSIONS}/new", json=configuration))
        version = version_in("new")
        ok(worker.http.delete(f"{SESSIONS}/new"))
        return version

    launch_through(sys.executable, "-c", AT_ONCE)
    worker, configuration = start_worker(), {"plugins": [inline(package.folder)]}
    ok(worker.http.put(kept := f"{SESSIONS}/kept", json=configuration))
    call(worker, "memo", "run", kept, code=WRITE[package.command])
    for victim in times(["worker"], ["worker", "sandbox", "registry"] * times(1, 3)):
        running, before = version_in("kept"), package.version
        package.publish()
        if victim == "registry":
            registry.intercept = lambda it, body: "/files/" in it.path and not FAULTS["half a file"](it, body)
        assert await start_refresh() == before
        await asyncio.sleep(chance.uniform(0, 0.6))
        if victim == "worker":
            await kill_and_restart(worker)
        elif victim == "sandbox":
            for pid in sandboxes_on(worker, os.listdir(store.drafts)):
                await kill(pid)
        counts[f"refreshes that lost their {victim}"] += 1
        await eventually(is_idle, 120)
        registry.intercept = lambda handler, body: False
        assert version_in("kept") in ([before, package.version] if victim == "worker" else [running])
        assert call(worker, "memo", "run", kept, code=READ[package.command]) == "kept"
        if newest() == before:
            counts["of them cut off in time"] += 1
            await start_refresh()
            await eventually(is_idle, 120)
            assert newest() == package.version
    ok(worker.http.delete(kept))
    await eventually(lambda: census(worker)["processes"] == census(worker)["cgroups"] == 0, 120)
    assert census(worker)["mounts"] == 0 and "Traceback" not in worker.log
    await eventually(lambda: sorted(os.listdir(worker.home / "storage")) == sorted(os.listdir(store.kept)), 120)
