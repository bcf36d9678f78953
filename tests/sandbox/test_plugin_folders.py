"""Folders of the user's that one plugin was configured to have."""

import os
import subprocess
from pathlib import Path

import pytest

from plugbox.errors import InvalidInput
from plugbox.sandbox import layout
from plugbox.sandbox.backend import PluginFolder, Workspace
from plugbox.sandbox.identity import AGENT, PluginIdentity
from plugbox.sandbox.protected_paths import check_folder
from tests.support.sandboxes import run

local = pytest.mark.parametrize("backend_name", ["bubblewrap", "docker"])
A, B = (PluginIdentity(name, layout.plugin_data(name)) for name in "ab")


@pytest.fixture
def user(monkeypatch):
    """An ordinary user's home folder. Not below /tmp, which a container has anew."""
    folder = Path(f"/var/tmp/plugbox-test-{os.urandom(4).hex()}")
    for name in (".kube", "notes/drafts", "notes/project"):
        (folder / name).mkdir(0o700, parents=True)
    (folder / ".kube/config").write_text("key")
    subprocess.run(["git", "init", "-q", folder / "notes"], check=True)
    if not os.geteuid():
        subprocess.run(["chown", "-R", "4242:4243", folder], check=True)
    monkeypatch.setenv("HOME", str(folder))
    yield folder
    subprocess.run(["rm", "-rf", folder], check=True)


async def works(sandbox, identity, script):
    return (await run(sandbox, "sh", "-ec", script, identity=identity)).status == 0


@local
async def test_a_folder_is_at_its_path_and_in_the_home_of_its_plugin_alone(start_sandbox, user):
    folder = PluginFolder("a", user / ".kube", read_only=True)
    sandbox = await start_sandbox(folders=[folder])
    assert await run(sandbox, "sh", "-c", f"cat ~/.kube/config {user}/.kube/config", identity=A) == (0, "keykey", "")
    assert await works(sandbox, A, f"test $(realpath {folder.path}) = {folder.path}")
    assert not await works(sandbox, A, "touch ~/.kube/new")
    assert not await works(sandbox, A, f"ls {user}/notes")
    for other in (B, AGENT):
        for path in (folder.path, folder.target, f"{layout.plugin_home('a')}/.kube"):
            assert not await works(sandbox, other, f"cat {path}/config")


@local
async def test_a_writable_folder_is_protected_like_a_workspace(start_sandbox, user):
    folders = [PluginFolder("a", user / "notes"), PluginFolder("a", user / "notes/drafts", read_only=True)]
    sandbox = await start_sandbox(workspace=Workspace(user / "notes/project"), folders=folders)
    assert await works(sandbox, A, f"echo mine > {user}/notes/new; touch /workspace/file ~/notes/project/file")
    assert await works(sandbox, AGENT, f"cat {user}/notes/project/file; ! cat {user}/notes/new")
    assert (user / "notes/new").stat().st_uid == user.stat().st_uid
    for refused in (
        "touch ~/notes/.git/x",
        "touch ~/notes/drafts/x",
        f"touch {user}/notes/drafts/x",
        f"touch {user}/notes/.git/x",
        "chmod u+s ~/notes/new",
    ):
        assert not await works(sandbox, A, refused)


@local
async def test_two_plugins_have_one_folder_each_with_its_own_access(start_sandbox, user):
    path = user / ".kube"
    sandbox = await start_sandbox(folders=[PluginFolder("a", path, read_only=True), PluginFolder("b", path)])
    assert await works(sandbox, B, f"echo new > {path}/new")
    assert await works(sandbox, A, f"cat {path}/new ~/.kube/new")
    assert not await works(sandbox, A, f"touch {path}/other")
    assert await works(sandbox, B, f"chmod 600 {path}/new")
    for other in (A, AGENT):
        assert not await works(sandbox, other, f"chmod 666 {path}/new")


async def test_what_the_plugin_had_at_that_place_in_its_home_is_kept(start_sandbox, user):
    before = await start_sandbox()
    assert await works(before, A, "mkdir ~/.kube; echo own > ~/.kube/cache")
    sandbox = await start_sandbox(before.storage, folders=[PluginFolder("a", user / ".kube")])
    assert await run(sandbox, "sh", "-c", "cat ~/.kube/config ~/.kube.*/cache", identity=A) == (0, "keyown\n", "")


@local
async def test_a_folder_that_is_gone_or_has_become_a_link_is_left_out(start_sandbox, user):
    (user / "link").symlink_to(".kube")
    folders = [PluginFolder("a", user / name, read_only=True) for name in ("gone", "link")]
    assert not await works(await start_sandbox(folders=folders), A, f"cat {folders[1].target}/config")


def test_the_state_folder_and_the_systems_are_refused(home):
    for path in (home, home / "missing", *map(Path, ("/", "/proc/sys", "/dev"))):
        with pytest.raises(InvalidInput):
            check_folder(path, home)
