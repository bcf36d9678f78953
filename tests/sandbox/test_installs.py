"""Shared installs: built once, and shown to each session as a copy-on-write view."""

import asyncio
import os
import subprocess
from contextlib import AsyncExitStack, aclosing

import pytest

from plugbox.errors import JobFailed, SessionBusy
from plugbox.sandbox import installs, layout
from plugbox.sandbox.backend import Install, Mounts, new_storage, open_backend
from plugbox.sandbox.bubblewrap.views import Views
from plugbox.sandbox.guest import trees
from plugbox.sandbox.identity import PluginIdentity
from plugbox.sandbox.sandbox import Sandbox
from tests.support.needs import lacking
from tests.support.sandboxes import every_backend, run

_FILL = """
mkdir -p dist lib/old-$1 && echo $1 > dist/version && echo code > lib/old-$1/code && echo '{}' > dist/settings
head -c 3000000 /dev/zero > lib/large && printf '#!/bin/sh\\necho ran' > dist/main && chmod +x dist/main
ln -s dist/main main && echo download > ~/left-over
"""
overlapping = pytest.mark.parametrize("backend_name", ["bubblewrap", "docker"])


class Machine:
    """A back end, and all that a test has made on it."""

    def __init__(self, backend, stack):
        self.backend, self.stack = backend, stack

    async def start(self, storage, known=()):
        sandbox = await Sandbox.start(self.backend, storage, Mounts(installs=known))
        return await self.stack.enter_async_context(aclosing(sandbox))

    def storage(self):
        self.stack.push_async_callback(installs.remove, self.backend, storage := new_storage())
        return storage

    async def build(self, version="1", name="server"):
        install = Install("notes", name, self.storage())
        sandbox = await self.start(install.id)
        await installs.begin(sandbox, install)
        assert await run(sandbox, "sh", "-c", _FILL, "sh", version, cwd=install.root) == (0, "", "")
        await installs.keep(self.backend, sandbox, install)
        return install

    async def session(self, install, storage=None, *, late=False):
        sandbox = await self.start(storage or self.storage(), [] if late else [install])
        assert await installs.show(self.backend, sandbox, install)
        return sandbox


@pytest.fixture
async def machine(settings):
    async with aclosing(open_backend(settings)) as backend, AsyncExitStack() as stack:
        yield Machine(backend, stack)


@pytest.fixture(params=["mounted", "copied"])
def late(request, monkeypatch):
    """Copies are made for a container that is already running, and where the kernel refuses an overlay."""
    if request.param == "copied":
        monkeypatch.setattr(Views, "_mount", lambda *_, **__: False)
    return request.param == "copied"


async def sh(sandbox, install, script):
    ran = await run(sandbox, "sh", "-ec", script, cwd=install.root)
    assert ran.status == 0, ran.stderr
    return ran.stdout.split()


async def disk_use(sandbox):
    return int(await sandbox.ask(trees.usage, [layout.STATE]))


@every_backend
async def test_what_a_session_writes_lasts_and_reaches_no_other(machine, late):
    install = await machine.build()
    first = await machine.session(install, late=late)
    assert await sh(first, install, "./main; echo mine > dist/memory; echo changed >> dist/settings") == ["ran"]
    other = await machine.session(install, late=late)
    assert await sh(other, install, "ls dist; cat dist/settings") == ["main", "settings", "version", "{}"]
    await first.aclose()
    again = await machine.session(install, first.storage, late=late)
    assert await sh(again, install, "cat dist/memory dist/settings") == ["mine", "{}", "changed"]
    assert await sh(again, install, f"cat {install.changes}/dist/memory") == ["mine"]


@every_backend
async def test_a_new_version_keeps_the_sessions_files_and_none_of_the_old_ones(machine, late):
    old, new = await machine.build("1"), await machine.build("2")
    sandbox = await machine.session(old, late=late)
    await sh(sandbox, old, "echo mine > dist/memory")
    await sandbox.aclose()
    sandbox = await machine.session(new, sandbox.storage, late=late)
    assert await sh(sandbox, new, "cat dist/memory dist/version; ls lib") == ["mine", "2", "large", "old-2"]


@every_backend
async def test_a_view_is_its_plugins_alone(machine, late):
    install = await machine.build()
    sandbox = await machine.session(install, late=late)
    notes, other = (PluginIdentity(name, layout.plugin_data(name)) for name in ("notes", "other"))
    use = f"cd {install.root}; ./main; echo mine > dist/memory; chmod 600 dist/settings; mv dist/version lib"
    assert await run(sandbox, "sh", "-ec", use, identity=notes) == (0, "ran\n", "")
    for path in (f"{install.root}/dist/memory", f"{install.root}/dist/main", f"{install.changes}/dist/memory"):
        assert (await run(sandbox, "cat", path, identity=other)).stdout == ""
    await run(sandbox, "sh", "-c", "echo secret > ~/file", identity=other)
    behind_views = layout.plugin_home("other").replace(layout.STATE, layout.VIEWS)
    assert (await run(sandbox, "cat", f"{behind_views}/file", identity=notes)).stdout == ""


@overlapping
async def test_a_view_takes_next_to_no_disk_and_shows_no_other_install(machine):
    install, _ = await machine.build(), await machine.build(name="private")
    sandbox = await machine.session(install)
    assert await disk_use(sandbox) < 1 << 20
    found = await run(sandbox, "sh", "-c", "find /plugbox* /tmp -name private -o -name left-over -o -name large")
    assert found.stdout.split() == [f"{install.root}/lib/large"]


@overlapping
async def test_overlapping_sandboxes_see_each_others_writes(machine):
    install, storage = await machine.build(), machine.storage()
    first, second = await asyncio.gather(machine.session(install, storage), machine.session(install, storage))
    await sh(second, install, "cat dist/settings; test ! -e dist/memory")
    await sh(first, install, "echo one > dist/memory; echo new > s; mv s dist/settings")
    assert await sh(second, install, "cat dist/settings; echo two >> dist/memory") == ["new"]
    await first.aclose()
    third = await machine.session(install, storage, late=True)
    assert await sh(third, install, "cat dist/memory") == ["one", "two"]
    assert await disk_use(third) < 1 << 20


@overlapping
async def test_a_version_is_not_replaced_under_another_command(machine):
    old, new = await machine.build("1"), await machine.build("2")
    first = await machine.session(old)
    with pytest.raises(SessionBusy, match="another version of server"):
        await machine.session(new, first.storage)
    assert await sh(first, old, "cat dist/version") == ["1"]


async def test_a_running_sandbox_takes_another_version(machine, late):
    old, new = await machine.build("1"), await machine.build("2")
    sandbox = await machine.session(old)
    await sh(sandbox, old, "echo mine > dist/memory")
    assert await installs.show(machine.backend, sandbox, new)
    assert await sh(sandbox, new, "cat dist/memory dist/version") == ["mine", "2"]


@pytest.mark.parametrize("backend_name", ["docker"])
async def test_a_copy_gives_its_disk_back_once_the_install_can_be_mounted(machine):
    install = await machine.build()
    sandbox = await machine.session(install, late=True)
    await sh(sandbox, install, "echo mine > dist/memory")
    assert await disk_use(sandbox) > 1 << 20
    await sandbox.aclose()
    sandbox = await machine.session(install, sandbox.storage)
    assert await sh(sandbox, install, "cat dist/memory; ./main") == ["mine", "ran"]
    assert await disk_use(sandbox) < 1 << 20


async def test_a_state_folder_that_root_restored_with_cp_is_mended(machine, home):
    if os.geteuid():
        lacking("root")
    install = await machine.build()
    sandbox = await machine.session(install)
    await sh(sandbox, install, "mkdir /workspace/d; echo old | tee dist/memory ~/file /workspace/d/file")
    await sandbox.aclose()
    subprocess.run("mv storage backup && cp -r backup storage", shell=True, cwd=home, check=True)
    sandbox = await machine.session(install, sandbox.storage)
    await sh(sandbox, install, "echo new | tee -a dist/memory dist/settings lib/new ~/file /workspace/d/file")
    assert await sh(sandbox, install, "cat dist/memory ~/file /workspace/d/file") == ["old", "new"] * 3


@every_backend
async def test_a_removed_install_is_reported_as_gone(machine):
    install = await machine.build()
    await installs.remove(machine.backend, install.id)
    assert not await installs.show(machine.backend, await machine.start(machine.storage(), [install]), install)


@overlapping
async def test_a_link_in_the_place_of_the_changes_is_not_followed(machine, late):
    install, sandbox = await machine.build(), await machine.start(machine.storage())
    plant = f"mkdir -p {layout.plugin_installs('notes')} {layout.DATA}/b; ln -s {layout.DATA}/b {install.changes}"
    assert (await run(sandbox, "sh", "-ec", plant)).status == 0
    with pytest.raises(JobFailed, match="Not a directory"):
        await installs.show(machine.backend, sandbox, install)
    assert (await run(sandbox, "ls", f"{layout.DATA}/b")).stdout == ""
