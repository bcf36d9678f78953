"""The user's own folder as the workspace: git on the host runs nothing of the sandbox's, and real tools work."""

import os
import pickle
import signal
import stat
import subprocess
import sys

import pytest

from plugbox.errors import InvalidInput
from plugbox.sandbox import protected_paths
from plugbox.sandbox.backend import Workspace
from tests.support.sandboxes import eventually, python, run

pytestmark = pytest.mark.parametrize("backend_name", ["bubblewrap", "docker"])

# Each of these makes git on the host create the file `ran`. $1 is the host's path of that file.
_ARM = """
monitor() { printf '[core]\\nrepositoryformatversion = 0\\nfsmonitor = "touch %s; false"\\n' "$RAN" >> "$1"; }
hook() { mkdir -p "$1"; printf '#!/bin/sh\\ntouch %s\\n' "$RAN" > "$1/pre-commit"; chmod +x "$1/pre-commit"; }
skeleton() { mkdir -p "$1/objects" "$1/refs"; echo 'ref: refs/heads/main' > "$1/HEAD"; }
repository() { skeleton "$1"; monitor "$1/config"; hook "$1/hooks"; }
"""
_RUN_IN_WORKSPACE = """
import asyncio, pathlib, pickle, sys
from plugbox import Configuration, Runner, Workspace
async def main(settings, folder, work):
    async with Runner(pickle.loads(bytes.fromhex(settings))) as runner:
        session = await runner.open("s", Configuration(), workspace=Workspace(pathlib.Path(folder)))
        print((await session.exec(["sh", "-ec", work])).status, flush=True)
        await asyncio.sleep(60)
asyncio.run(main(*sys.argv[1:]))
"""


def git(folder, *arguments, check=True):
    settings = ["user.name=Me", "user.email=me@example.com", "safe.directory=*", "protocol.file.allow=always"]
    command = ["git", *(word for each in settings for word in ("-c", each)), "-C", folder, *arguments]
    return subprocess.run(command, check=check, capture_output=True, text=True).stdout.strip()


def repository(folder):
    (folder / "src").mkdir(parents=True)
    (folder / "src/file").write_text("text")
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        git(folder, *arguments)
    return folder


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def project(tmp_path):
    return repository(tmp_path / "project")


@pytest.fixture
def share(start_sandbox, tmp_path, monkeypatch):
    """Starts a sandbox on a folder that an ordinary user owns."""
    (tmp_path / "gitconfig").write_text("[safe]\ndirectory = *\n[user]\nname = Ada Lovelace\nemail = ada@example.com\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))

    async def start(folder, **access):
        if not os.geteuid():
            subprocess.run(["chown", "-R", "4242:4243", *tmp_path.iterdir()], check=True)
        return await start_sandbox(workspace=Workspace(folder, **access))

    return start


@pytest.fixture
def plant(tmp_path):
    async def attempt(sandbox, steps):
        await run(sandbox, "sh", "-c", _ARM + steps, env={"RAN": str(tmp_path / "ran")})

    return attempt


@pytest.fixture
def runs_planted_code(tmp_path):
    def check(*folders):
        for folder in folders:
            git(folder, "status", check=False)
            git(folder, "commit", "--allow-empty", "-m", "next", check=False)
        return (tmp_path / "ran").exists()

    return check


async def test_git_runs_nothing_that_was_written_to_its_folder(share, project, plant, runs_planted_code):
    sandbox = await share(project)
    git(project, "config", "user.name", "Me")  # This replaces the file, which undoes a mount on the file alone.
    for root in ("/workspace", project):
        await plant(sandbox, f"cd {root}; monitor .git/config; hook .git/hooks")
        await plant(sandbox, f"cd {root}; repository common; echo ../common > .git/commondir")
        await plant(sandbox, f"cd {root}; mv .git old; repository .git")
    assert not runs_planted_code(project)


async def test_submodules_work_trees_and_nested_repositories_are_protected(
    share, project, plant, runs_planted_code, tmp_path
):
    library = repository(tmp_path / "library")
    for name in ("libs/present", "libs/absent"):
        git(project, "submodule", "add", str(library), name)
    git(project, "commit", "-qm", "submodules")
    git(project, "submodule", "deinit", "libs/absent")
    git(project, "worktree", "add", "trees/other")
    repository(project / "a/b/nested")
    sandbox = await share(project)
    folders = ["libs/present", "libs/absent", "trees/other", "a/b/nested"]
    for folder in folders:
        await plant(sandbox, f"monitor {folder}/.git/config; rm {folder}/.git; repository {folder}/.git")
        await plant(sandbox, f"mv {os.path.dirname(folder)} moved$$; repository {folder}/.git")
    assert not runs_planted_code(project, *(project / folder for folder in folders))


async def test_hooks_and_settings_outside_the_git_folder_are_protected(share, project, plant, runs_planted_code):
    (project / "githooks").mkdir()
    (project / "team.gitconfig").touch()
    git(project, "config", "core.hooksPath", "githooks")
    git(project, "config", "include.path", "../team.gitconfig")
    await plant(await share(project), "hook githooks; monitor team.gitconfig")
    assert not runs_planted_code(project)


async def test_plugbox_runs_no_git_that_the_sandbox_wrote(share, project, plant, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{project}/bin:{os.environ['PATH']}")
    await plant(await share(project), "hook bin; mv bin/pre-commit bin/git")
    assert (project / "bin/git").exists()
    await share(project)
    assert not (tmp_path / "ran").exists()


async def test_a_folder_without_git_gets_none(share, project, plant, runs_planted_code):
    folder = project / "src"
    first, second = await share(folder), await share(folder)
    await first.aclose()
    await plant(second, "rmdir .git; repository .git")
    assert not runs_planted_code(folder)
    assert git(folder, "rev-parse", "--show-toplevel") == str(project)
    await second.aclose()
    assert os.listdir(folder) == ["file"]


@pytest.mark.parametrize(
    "steps",
    [
        "repository src/.git",
        "repository src/.git; chmod 111 src/.git src",
        "repository node_modules/x; echo 'gitdir: ../node_modules/x' > src/.git",
        "repository node_modules/x; ln -s ../node_modules/x src/.git",
        "repository common; rm common/HEAD; skeleton src/.git; echo ../../common > src/.git/commondir",
        "repository node_modules/x; ln -s ../node_modules/x src/.git; mkdir a; ln -s 1 a/.git; "
        "python3 -c 'import os; [os.symlink(str(n + 1), f\"a/{n}\") for n in range(2000)]'",
        "repository src; printf 'bare = false\\nworktree = .\\n' >> src/config",
    ],
)
async def test_a_repository_that_the_sandbox_made_is_disarmed(share, project, plant, runs_planted_code, steps):
    sandbox = await share(project)
    await plant(sandbox, steps)
    await sandbox.aclose()
    assert not runs_planted_code(project / "src")


async def test_a_plain_clone_and_the_users_own_hooks_are_left_alone(share, project):
    own = repository(project / "nested")
    git(own, "config", "alias.mine", "!true")
    sandbox = await share(project)
    assert (await run(sandbox, "git", "clone", "-q", ".", "copy")).status == 0
    git(own, "commit", "--allow-empty", "-m", "meanwhile")
    before = sorted(project.rglob("*"))
    await sandbox.aclose()
    assert sorted(project.rglob("*")) == before


async def test_a_clone_that_the_user_makes_meanwhile_keeps_the_hooks_of_their_template(
    share, project, plant, runs_planted_code, tmp_path
):
    (tmp_path / "template/hooks").mkdir(parents=True)
    script(tmp_path / "template/hooks/pre-commit", f"touch {tmp_path}/checked")
    git(project, "config", "--global", "init.templateDir", str(tmp_path / "template"))
    sandbox = await share(project)
    git(project, "clone", "-q", ".", "mine")
    await plant(sandbox, "repository src/.git; rm src/.git/config")
    await sandbox.aclose()
    assert not runs_planted_code(project / "src", project / "mine")
    assert (tmp_path / "checked").exists()


@pytest.mark.parametrize("hooks", [".git/hooks", ".husky"])
async def test_no_commit_skips_hooks_that_were_set_aside_and_git_says_how_to_get_them_back(
    share, project, tmp_path, hooks
):
    sandboxes = await share(project), await share(project)
    (mine := repository(project / "mine")).joinpath(hooks).mkdir(exist_ok=True)
    script(mine / hooks / "pre-commit", f"touch {tmp_path}/checked")
    if hooks == ".husky":
        git(mine, "config", "core.hooksPath", hooks)
    for sandbox in sandboxes:
        await sandbox.aclose()
    with pytest.raises(subprocess.CalledProcessError) as refused:
        git(mine, "commit", "--allow-empty", "-m", "unchecked")
    subprocess.run(["sh", "-ec", refused.value.stderr.splitlines()[-1]], cwd=mine, check=True)
    git(mine, "commit", "--allow-empty", "-m", "checked")
    assert (tmp_path / "checked").exists()


async def test_a_new_repository_cannot_be_armed_later_through_a_hard_link(share, project, plant, runs_planted_code):
    sandbox = await share(project)
    await plant(sandbox, "git init -q src; ln src/.git/config second-name")
    await sandbox.aclose()
    await plant(await share(project), "monitor second-name")
    assert not runs_planted_code(project / "src")


async def test_the_folder_is_cleaned_up_after_plugbox_is_killed(share, project, runs_planted_code, settings, tmp_path):
    (folder := project / "src").chmod(0o2775)
    await (await share(folder)).aclose()
    work = f"{_ARM} RAN={tmp_path}/ran; repository new/.git; cp /bin/true program; chmod g+s program"
    arguments = [sys.executable, "-c", _RUN_IN_WORKSPACE, pickle.dumps(settings).hex(), folder, work]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, start_new_session=True) as command:
        assert command.stdout.readline() == b"0\n"
        os.killpg(command.pid, signal.SIGKILL)
    await eventually(lambda: not (folder / ".git").exists())
    assert not runs_planted_code(folder / "new")
    assert not (folder / "program").stat().st_mode & stat.S_ISGID


async def test_git_reads_and_a_refused_commit_names_the_flag(share, project):
    sandbox = await share(project)
    assert await run(sandbox, "sh", "-c", "touch new; git status -s; git log --format=%s") == (0, "?? new\nfirst\n", "")
    refused = await run(sandbox, "git", "add", "new")
    assert refused.status == 128 and "--workspace DIR:git" in refused.stderr
    elsewhere = await run(sandbox, "sh", "-c", "git init -q /tmp/r; cd /tmp/r; git add missing")
    assert elsewhere.status == 128 and "--workspace" not in elsewhere.stderr


async def test_when_asked_git_commits_under_the_users_name(share, project):
    sandbox = await share(project, git=True)
    assert await run(sandbox, "sh", "-c", "touch new; git add new; git commit -qm second") == (0, "", "")
    assert git(project, "log", "-1", "--format=%s %an %ce") == "second Ada Lovelace ada@example.com"


async def test_git_reads_a_linked_work_tree_but_no_repository_that_does_not_know_it(share, project, tmp_path):
    git(project, "worktree", "add", tree := tmp_path / "tree")
    sandbox = await share(tree)
    assert await run(sandbox, "git", "log", "--format=%s") == (0, "first\n", "")
    assert (await run(sandbox, "sh", "-c", f"touch {project}/.git/x || cat {project}/src/file")).status == 1
    (forged := tmp_path / "forged").mkdir()
    (forged / ".git").write_text((tree / ".git").read_text())
    assert (await run(await share(forged), "cat", f"{project}/.git/config")).status == 1


async def test_the_project_is_also_at_its_own_path(share, project):
    sandbox = await share(project)
    assert (await run(sandbox, "sh", "-c", f"echo more >> {project}/src/file; cat src/file")).stdout == "textmore\n"


async def test_the_projects_virtual_environment_runs(share, project, backend_name, tmp_path):
    base = sys.executable if backend_name == "bubblewrap" else "/usr/bin/python3"
    subprocess.run([base, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    (tool := project / ".venv/bin/tool").write_text(f"#!{project}/.venv/bin/python\nimport sys; print(sys.prefix)")
    tool.chmod(0o755)
    assert await run(await share(project), ".venv/bin/tool") == (0, f"{project}/.venv\n", "")


async def test_a_planted_virtual_environment_shows_no_file_of_the_host(share, project, tmp_path):
    (secret := tmp_path / "bin/python3").parent.mkdir()
    secret.write_text("secret")
    (project / ".venv/bin").mkdir(parents=True)
    (project / ".venv/bin/python").symlink_to(secret)
    assert (await run(await share(project), "cat", ".venv/bin/python")).stdout == ""


async def test_a_set_gid_workspace_works_and_is_left_no_set_id_program(share, project):
    project.chmod(0o2775)
    sandbox = await share(project)
    work = "mkdir d; chmod 755 d; cp -a d e; git init -q --shared r; cp /bin/true d/program; chmod 2111 d/program"
    assert await run(sandbox, "sh", "-ec", work) == (0, "", "")
    assert (await run(sandbox, "sh", "-c", "chmod 111 d; chmod u+s d/program")).status == 1
    await sandbox.aclose()
    assert [(project / name).stat().st_mode & stat.S_ISGID for name in ("d/program", "e")] == [0, stat.S_ISGID]


async def test_openat2_works_and_makes_no_set_id_program(share, project):
    code = """
import ctypes, os, struct
for name, mode in (("user", 0o6755), ("group", 0o2644)):
    how = struct.pack("3Q", os.O_CREAT | os.O_RDWR, mode, 8)
    fd = ctypes.CDLL(None).syscall(437, -100, name.encode(), how, ctypes.c_size_t(24))
    os.write(fd, b"program")
    acl = struct.pack("I" + "HHi" * 3, 2, 1, 7, -1, 4, 5, -1, 32, 5, -1)  # This would add `x` and keep the bit.
    try: os.setxattr(fd, "system.posix_acl_access", acl)
    except OSError: pass
"""
    await python(await share(project), code)
    assert [stat.S_IMODE((project / name).stat().st_mode) for name in ("user", "group")] == [0o755, 0o2644]


async def test_too_many_repositories_are_refused_with_the_way_out(share, project, monkeypatch):
    monkeypatch.setattr(protected_paths, "MAX_PATHS", 2)
    repository(project / "a/b")
    with pytest.raises(InvalidInput, match=r"repositories.*:ro"):
        await share(project)
