"""Another program fills the worker's disk."""

import os
import re
import sys
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path

import pytest

from plugbox import Runner
from plugbox.settings import Limits, Network, Settings
from plugbox.settings.section import MIB
from tests.api.conftest import WITH_NOTES, call
from tests.api.test_logins import approved, is_logged_in
from tests.installs.conftest import registry
from tests.installs.test_installs import UVX
from tests.oauth.conftest import provider
from tests.soak.census import census
from tests.soak.conftest import times
from tests.soak.test_installs import Package
from tests.support.messages import tool_call
from tests.support.sandboxes import eventually
from tests.support.sessions import NOTES
from tests.support.worker import SESSIONS, inline, ok

__all__ = ["provider", "registry"]

LIST = tool_call("list")


@pytest.fixture
def start_on_small_disk(start_worker, launch_through):
    launch_through(sys.executable, "-I", str(Path(__file__).with_name("small_disk.py")))
    return partial(start_worker, limits=Limits(disk_reserve_bytes=MIB))


@pytest.fixture
def worker(start_on_small_disk):
    return start_on_small_disk()


def home_of(worker):
    return Path(f"/proc/{worker.process.pid}/root{worker.home}")


def fill(folder, what):
    status = os.statvfs(folder)
    assert status.f_blocks * status.f_frsize == 32 * MIB and status.f_files == 1000, "this is not the small disk"
    with suppress(OSError):
        for number in count():
            (folder / f"filler{number}").write_bytes(bytes(MIB if what == "bytes" else 0))


def test_a_full_disk_is_named_loses_nothing_and_can_be_cleared(worker, counts):
    http, home = worker.http, home_of(worker)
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


@contextmanager
def nearly_full(worker, what, room):
    """The disk has room for so many more files, or so many more times 64 KiB."""
    fill(home := home_of(worker), what)
    fillers = sorted(home.glob("filler*"), key=lambda path: -path.stat().st_size)
    if what == "bytes":
        for filler in fillers[: room // 16]:
            os.truncate(filler, 0)
        os.truncate(fillers[room // 16], MIB - room % 16 * MIB // 16)
    else:
        for _ in range(room):
            fillers.pop().unlink()
    try:
        yield
    finally:
        for filler in fillers:
            filler.unlink()


def names_the_disk(text):
    return re.search("No space left|no room left on the disk|disk is full|disk_reserve_bytes", text)


def rooms(chance, short, most):
    """From no room at all, to about enough."""
    every = [(what, room) for what, limit in most.items() for room in {0, *chance.sample(range(limit), times(1, 5))}]
    return times(short, sorted(every, key=lambda _: chance.random()))


def remove_sessions(worker):
    for session in ok(worker.http.get(SESSIONS))["sessions"]:
        ok(worker.http.delete(f"{SESSIONS}/{session['id']}"))


async def test_an_install_that_the_disk_cuts_off_is_named_never_used_and_made_again(
    start_on_small_disk, registry, make_plugin, chance, counts
):
    worker = start_on_small_disk(network=Network(policy="allowlist", **registry.indexes))
    package, url, home = Package(UVX, registry, make_plugin), f"{SESSIONS}/s", home_of(worker)
    for what, room in rooms(chance, [("inodes", 120)], {"bytes": 50, "inodes": 330}):
        package.publish()
        entry = {"command": "uvx", "args": [f"py-memo@{package.version}"]}
        configuration = {"plugins": [inline(make_plugin("p", {"memo": entry}, folder=package.version))]}
        with nearly_full(worker, what, room):
            response = worker.http.put(url, json=configuration)
        if cause := response.text if response.is_error else response.json()["servers"][0].get("error"):
            assert names_the_disk(cause), (what, room, cause)
        counts["starts that failed and named the disk" if cause else "starts that had room"] += 1
        ok(worker.http.put(url, json=configuration))
        assert package.whole(call(worker, "memo", "run", url, code=package.code)) == package.version
        remove_sessions(worker)
        await eventually(lambda: census(worker)["processes"] == 0 and not any(home.glob("installs-v1/*/drafts/*")), 120)
        kept = [mark.name for mark in home.glob("installs-v1/*/kept/*")]
        await eventually(lambda kept=kept: sorted(os.listdir(home / "storage")) == sorted(kept))
        async with Runner(Settings(home=home)) as runner:
            await runner.installs.collect_unused(at_once=True)


async def test_a_spare_that_a_full_disk_keeps_from_its_session_is_not_left_behind(start_on_small_disk, chance, counts):
    def is_pool_full():
        return re.search(r'plugbox_spares{kind="ready"} 1', worker.http.get("/metrics").text)

    worker = start_on_small_disk(pool_size=1)
    url, home = f"{SESSIONS}/s", home_of(worker)
    ok(worker.http.put(url, json=WITH_NOTES))
    for what, room in rooms(chance, [("inodes", 3), ("inodes", 4)], {"bytes": 20, "inodes": 12}):
        await eventually(is_pool_full)
        remove_sessions(worker)
        with nearly_full(worker, what, room):
            response = worker.http.put(url, json=WITH_NOTES)
        assert response.is_success or response.status_code == 507, response.text
        counts[f"new sessions that got {response.status_code}"] += 1
        remove_sessions(worker)
        ok(worker.http.put(url, json=WITH_NOTES))
        assert call(worker, "notes", "add", url, text="a") == "Saved note 1."
    remove_sessions(worker)
    await eventually(lambda: os.listdir(home / "storage") == os.listdir(home / "pool/bubblewrap"))


async def test_a_full_disk_fails_a_refresh_before_its_token_is_spent(start_on_small_disk, provider, chance, counts):
    worker = start_on_small_disk(network=Network(policy="allowlist", allow_hosts=provider.hosts))
    http, url = worker.http, f"{SESSIONS}/s"
    ok(http.put(url, json={"mcpServers": [{"name": "far", "url": provider.mcp.url()}]}))
    for what in times(["bytes"], ["bytes", "inodes"]):
        ok(http.post(f"{url}/logins/callback", json={"url": approved(http, url)}))
        await eventually(lambda: is_logged_in(http))
        provider.access.clear()
        refreshes = len(provider.refreshes)
        with nearly_full(worker, what, 0):
            refusals = [http.post(f"{url}/mcp/far", json=tool_call("whoami"))]
            refusals += [http.post(f"{url}/logins", json={"server": "far"})]
        assert all(names_the_disk(it.text) for it in refusals), [it.text for it in refusals]
        assert len(provider.refreshes) == refreshes
        counts["requests that named the disk"] += len(refusals)
        await eventually(lambda: is_logged_in(http))
