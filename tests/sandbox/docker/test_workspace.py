"""The user's own folder as /workspace."""

import os
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace

from plugbox.errors import InvalidInput, SandboxError
from plugbox.sandbox.backend import Workspace
from plugbox.sandbox.docker import backend
from plugbox.sandbox.docker.container import User
from plugbox.sandbox.docker.workspace import check_engine, choose_user, share
from tests.support.docker import started
from tests.support.sandboxes import python, run

ROOT, ME, OTHER, SPARE = User(0, 0), User(1001, 100), User(1002, 100), User(65123, 65123)
WRITABLE, READ_ONLY = Workspace(Path("/project")), Workspace(Path("/project"), read_only=True)


@pytest.fixture
def project(tmp_path):
    """A git repository that an ordinary user owns, under a name that needs quoting."""
    folder = tmp_path / "my: pro,ject é"
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    (folder / ".git/hooks").mkdir(exist_ok=True)
    (folder / "a b").mkdir()
    if not os.geteuid():
        subprocess.run(["chown", "-R", "4242:4243", folder], check=True)
    return folder


async def test_files_belong_to_the_user(start_sandbox, project):
    sandbox = await start_sandbox(workspace=Workspace(project))
    assert (await run(sandbox, "sh", "-c", "touch made ~/kept")) == (0, "", "")
    made, folder = (project / "made").stat(), project.stat()
    assert (made.st_uid, made.st_gid) == (folder.st_uid, folder.st_gid)
    assert (await run(sandbox, "chmod", "u+s", "made")).status != 0
    alone = await start_sandbox(sandbox.storage)
    assert (await run(alone, "sh", "-c", "rm ~/kept && touch own && ls")).stdout == "own\n"


async def test_a_read_only_workspace_takes_no_write(start_sandbox, tmp_path):
    (tmp_path / "file").write_text("text")
    tmp_path.chmod(0o777)
    sandbox = await start_sandbox(workspace=Workspace(tmp_path, read_only=True))
    ran = await run(sandbox, "sh", "-c", "cat file; touch new")
    assert ran.stdout == "text" and "Read-only" in ran.stderr


async def test_a_state_folder_in_the_workspace_is_hidden_and_pinned(settings, project, start_sandbox):
    inner = replace(settings, home=project / "a b" / "state")
    inner.home.mkdir(0o755)
    storage = (await start_sandbox(workspace=Workspace(project))).storage  # The fixture removes it.
    async with started(inner, storage, Workspace(project)) as sandbox:
        assert any(inner.home.iterdir())
        assert await python(sandbox, "import os; print(os.listdir('a b/state'))") == "[]"
        assert "busy" in (await run(sandbox, "mv", "a b", "moved")).stderr


async def test_a_link_in_git_leads_nowhere(start_sandbox, project, tmp_path):
    (tmp_path / "secret").write_text("secret")
    (project / ".git/config").unlink()
    (project / ".git/config").symlink_to(tmp_path / "secret")
    sandbox = await start_sandbox(workspace=Workspace(project))
    ran = await run(sandbox, "sh", "-c", "cat .git/config; rm .git/config")
    assert ran.stdout == "" and "Read-only" in ran.stderr


async def test_a_link_planted_during_the_start_is_caught(settings, project, tmp_path, monkeypatch):
    def share_then_swap(*arguments):
        shared = share(*arguments)
        (project / ".git").rename(project / "moved")
        (project / ".git").symlink_to(tmp_path)
        return shared

    monkeypatch.setattr(backend, "share", share_then_swap)
    with pytest.raises(SandboxError, match=r"mounted other files at /workspace/\.git"):
        async with started(settings, workspace=Workspace(project)):
            pass


def test_a_workspace_with_the_engines_socket_is_refused(tmp_path, home):
    with pytest.raises(InvalidInput, match="engine's socket"):
        share(Workspace(tmp_path, read_only=True), [], home, f"{tmp_path}/.docker/run/docker.sock")


@pytest.mark.parametrize("option", ["name=rootless", "name=userns"])
def test_an_engine_that_remaps_users_shares_only_to_read(option):
    info = {"SecurityOptions": ["name=seccomp,profile=default", option]}
    check_engine(info, READ_ONLY)
    with pytest.raises(InvalidInput, match="would not belong to you"):
        check_engine(info, WRITABLE)


@pytest.mark.parametrize(
    ("worker", "stored", "workspace", "owner", "expected"),
    [
        (ME, None, None, None, ME),
        (ROOT, None, None, None, SPARE),
        (User(200_000, 100), None, None, None, SPARE),
        (ROOT, ME, None, None, ME),
        (ME, ME, WRITABLE, ME, ME),
        (ME, None, WRITABLE, OTHER, ME),
        (ME, None, WRITABLE, ROOT, ME),
        (ROOT, None, WRITABLE, ME, ME),
        (ROOT, None, WRITABLE, User(1001, 0), User(1001, SPARE.gid)),
        (ROOT, None, READ_ONLY, ROOT, SPARE),
        (ROOT, SPARE, READ_ONLY, ME, SPARE),
        (ROOT, None, WRITABLE, ROOT, "belongs to root"),
        (ROOT, SPARE, WRITABLE, ME, "another --session"),
    ],
)
def test_a_sandbox_is_never_root_and_acts_only_for_its_user(worker, stored, workspace, owner, expected):
    if isinstance(expected, User):
        assert choose_user(worker, SPARE, stored, workspace, owner) == expected
    else:
        with pytest.raises(InvalidInput, match=expected):
            choose_user(worker, SPARE, stored, workspace, owner)
