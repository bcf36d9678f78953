"""What is particular to the bubblewrap back end."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from msgspec.structs import replace

from plugbox.errors import InvalidInput, SandboxError
from plugbox.sandbox import layout
from plugbox.sandbox.backend import Mounts, Workspace, open_backend
from plugbox.sandbox.bubblewrap import cgroups, toolchains
from plugbox.sandbox.bubblewrap.diagnosis import namespace_fix
from plugbox.sandbox.identity import PluginIdentity
from plugbox.sandbox.sandbox import Sandbox
from plugbox.settings import Limits
from tests.soak import census
from tests.support.needs import ROOT, lacking
from tests.support.sandboxes import eventually, host_processes, python, run, with_limits


def script(path, text="#!/bin/sh\necho ran\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


async def test_no_process_runs_as_the_hosts_root_or_in_its_namespaces(sandbox):
    marker = f"{os.getpid()}.7771"
    with await sandbox.spawn(["sleep", marker]):
        [pid] = await eventually(lambda: host_processes(marker))
        guest = Path(f"/proc/{pid}/stat").read_text().split()[3]
        for each in (pid, guest):
            status = dict(line.split(":\t") for line in Path(f"/proc/{each}/status").read_text().splitlines())
            assert "0" not in [*status["Uid"].split(), *status["Gid"].split()]
            assert int(status["CapEff"], 16) == 0
        for kind in ("user", "pid", "mnt", "ipc", "net", "uts"):
            assert os.readlink(f"/proc/{pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")


async def test_only_system_folders_are_shown(sandbox):
    top = set((await run(sandbox, "ls", "/")).stdout.split())
    assert not top & {"var", "run", "mnt", "boot"}
    assert not {"shadow", "ssh", "sudoers", "machine-id"} & set((await run(sandbox, "ls", "/etc")).stdout.split())


async def test_the_filter_refuses_risky_calls_and_passes_threads(sandbox):
    code = """
import ctypes, json, socket, threading
libc = ctypes.CDLL(None, use_errno=True)
def error(result): return ctypes.get_errno() if result < 0 else 0
thread = threading.Thread(); thread.start(); thread.join()
print(json.dumps({
    "ptrace": error(libc.ptrace(0, 0, 0, 0)),
    "user namespace": error(libc.unshare(0x10000000)),
    "own files": error(libc.unshare(0x400)),
    "vsock": error(libc.socket(socket.AF_VSOCK, 1, 0)),
    "inet": error(libc.socket(socket.AF_INET, 1, 0)),
    "io_uring": error(libc.syscall(425, 0, 0)),
    "terminal input": error(libc.ioctl(0, ctypes.c_ulong(0x100005412), b"x")),
}))
"""
    assert json.loads(await python(sandbox, code)) == {
        "ptrace": errno.EPERM,
        "user namespace": errno.EPERM,
        "own files": 0,
        "vsock": errno.EAFNOSUPPORT,
        "inet": 0,
        "io_uring": errno.ENOSYS,
        "terminal input": errno.EPERM,
    }


async def test_one_sandbox_cannot_take_every_inotify_instance_of_its_uid(sandbox):
    code = "import ctypes; libc = ctypes.CDLL(None); print(sum(libc.inotify_init() >= 0 for _ in range(40)))"
    assert await python(sandbox, code) == "32"


async def test_a_toolchain_under_the_home_folder_is_shown_and_the_rest_is_not(start_sandbox, tmp_path, monkeypatch):
    nvm, local = tmp_path / ".nvm/versions/node/v99", tmp_path / ".local"
    script(nvm / "bin/node", f"#!/bin/sh\ncat {nvm}/lib/part\n")
    script(nvm / "lib/part", "node ran")
    script(local / "bin/uv")
    private = [script(tmp_path / ".ssh/id"), script(local / "bin/private"), script(nvm / "etc/npmrc")]
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{nvm}/bin:{local}/bin:{os.environ['PATH']}")
    sandbox = await start_sandbox()
    assert [(await run(sandbox, name)).stdout for name in ("node", "uv")] == ["node ran", "ran\n"]
    assert "Read-only" in (await run(sandbox, "touch", f"{nvm}/lib/new")).stderr
    assert (await run(sandbox, "ls", *map(str, private))).stdout == ""


async def test_a_named_command_brings_its_virtual_environment(settings, tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "tool"], check=True)
    script(tmp_path / "tool/bin/mytool", f"#!{tmp_path}/tool/bin/python\nimport sys; print(sys.prefix)\n")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/mytool").symlink_to(tmp_path / "tool/bin/mytool")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    sandbox = await Sandbox.start(open_backend(replace(settings, toolchains=("mytool",))), "s")
    try:
        assert (await run(sandbox, "mytool")).stdout == f"{tmp_path}/tool\n"
    finally:
        await sandbox.aclose()


def test_a_shim_stands_for_the_newest_version_behind_it(tmp_path):
    script(tmp_path / "shims/node")
    versions = [script(tmp_path / f"installs/nodejs/{version}/bin/node") for version in ("9.1.0", "22.3.0")]
    assert toolchains.discover(str(tmp_path / "shims")).commands["node"] == str(versions[1])


def test_relative_entries_of_path_are_not_searched(tmp_path, monkeypatch):
    script(tmp_path / "node")
    monkeypatch.chdir(tmp_path)
    assert "node" not in toolchains.discover(".::").commands


async def test_the_toolchains_setting_adds_a_folder_but_never_the_state_folder(settings, tmp_path):
    script(tmp_path / "bin/mytool")
    script(tmp_path / "state/settings.toml")
    backend = open_backend(replace(settings, home=tmp_path / "state", toolchains=(str(tmp_path),)))
    tmp_path.chmod(0o755)
    sandbox = await Sandbox.start(backend, "s")
    try:
        assert (await run(sandbox, "mytool")).stdout == "ran\n"
        assert await run(sandbox, "ls", str(tmp_path / "state")) == (0, "", "")
    finally:
        await sandbox.aclose()


async def test_files_made_in_a_workspace_belong_to_the_user(start_sandbox, tmp_path):
    (tmp_path / "theirs").write_text("old")
    sandbox = await start_sandbox(workspace=Workspace(tmp_path))
    assert (await run(sandbox, "sh", "-c", "mkdir d && echo new > d/f && echo new > theirs")).status == 0
    assert {(tmp_path / name).stat().st_uid for name in ("d", "d/f", "theirs")} == {os.getuid()}
    assert (tmp_path / "theirs").read_text() == "new\n"
    assert (await run(sandbox, "chmod", "u+s", "d/f")).status == 1
    assert (await run(sandbox, sandbox.python, "-c", "import os; os.open('s', os.O_CREAT, 0o4755)")).status == 1
    assert not (tmp_path / "d/f").stat().st_mode & stat.S_ISUID


async def test_a_read_only_workspace_takes_no_write(start_sandbox, tmp_path):
    (tmp_path / "f").write_text("seen")
    sandbox = await start_sandbox(workspace=Workspace(tmp_path, read_only=True))
    ran = await run(sandbox, "sh", "-c", "cat f; touch g")
    assert (ran.stdout, "Read-only" in ran.stderr) == ("seen", True)


async def test_a_link_planted_in_a_workspace_is_not_followed(start_sandbox, tmp_path):
    project, outside = tmp_path / "project", script(tmp_path / "outside/secret").parent
    script(project / ".git/config")
    (project / ".git/hooks").symlink_to(outside)
    sandbox = await start_sandbox(workspace=Workspace(project))
    assert (await run(sandbox, "cat", ".git/hooks/secret", str(outside / "secret"))).stdout == ""
    assert (await run(sandbox, "rm", ".git/hooks")).status == 1


async def test_a_workspace_that_holds_the_state_folder_does_not_show_it(settings, tmp_path):
    home = script(tmp_path / "a/b/state/settings.toml").parent
    backend = open_backend(replace(settings, home=home))
    sandbox = await Sandbox.start(backend, "s", Mounts(Workspace(tmp_path)))
    try:
        assert await run(sandbox, "ls", "a/b/state") == (0, "", "")
        for change in ("mv a z", "mv a/b a/z", "touch a/b/state/settings.toml"):
            assert (await run(sandbox, "sh", "-c", change)).status == 1, change
    finally:
        await sandbox.aclose()
    with pytest.raises(InvalidInput, match="state folder"):
        await Sandbox.start(backend, "s", Mounts(Workspace(home / "storage")))


@pytest.mark.parametrize("with_cgroups", [True, False])
async def test_processes_and_cpu_are_limited(settings, with_cgroups):
    backend = open_backend(with_limits(settings, processes=20, cpus=1))
    if not with_cgroups:
        backend.hierarchy.parents.clear()
    elif "cpu" not in backend.hierarchy.parents:
        lacking("a cgroup of its own, which needs root or a delegation")
    sandbox = await Sandbox.start(backend, "s")
    code = """
import os, time
made = 0
try:
    for made in range(100):
        if not os.fork(): os.close(1); os.close(2); time.sleep(60); os._exit(0)
except BlockingIOError: pass
os.sched_setaffinity(0, range(os.cpu_count()))
print(made, len(os.sched_getaffinity(0)))
"""
    try:
        made, cores = map(int, (await python(sandbox, code)).split())
        files = [group / name for group in census.cgroups(os.getpid()) for name in ("cpu.max", "cpu.cfs_quota_us")]
        quotas = [file.read_text().split()[0] for file in files if file.exists()]
    finally:
        await sandbox.aclose()
    assert 10 < made < 20
    assert (quotas == ["100000"]) if with_cgroups else (cores == 1)


async def test_a_sandbox_leaves_no_descriptor_or_cgroup(settings):
    backend = open_backend(settings)

    def held():
        groups = [name for parent in backend.hierarchy.parents.values() for name in os.listdir(parent)]
        return len(os.listdir("/proc/self/fd")), [name for name in groups if f"-{os.getpid()}-" in name]

    before = held()
    for _ in range(5):
        sandbox = await Sandbox.start(backend, "s")
        await sandbox.spawn(["sleep", "100"])
        assert len(held()[1]) == len(backend.hierarchy.parents)
        await sandbox.aclose()
    assert held() == before


def test_a_worker_alone_in_its_v2_cgroup_steps_aside_and_sets_limits(tmp_path):
    own = tmp_path / "app.scope"
    own.mkdir()
    (tmp_path / "cgroup.controllers").touch()
    (own / "cgroup.controllers").write_text("cpu io memory pids\n")
    (own / "cgroup.procs").write_text(f"{os.getpid()}\n")
    (tmp_path / "membership").write_text("0::/app.scope\n")
    cgroups.Cgroup(cgroups.Hierarchy(tmp_path, tmp_path / "membership")).create(Limits(cpus=0.5))
    assert (own / "plugbox-worker/cgroup.procs").read_text() == "0"
    assert (own / "cgroup.subtree_control").read_text() == "+cpu +memory +pids"
    [group] = own.glob("plugbox-[0-9]*")
    limits = [(group / name).read_text() for name in ("memory.max", "pids.max", "cpu.max")]
    assert limits == [str(2 << 30), "512", "50000 100000"]


async def test_a_denied_namespace_is_named_and_nothing_runs(settings, tmp_path, monkeypatch):
    script(tmp_path / "bwrap", "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1\n")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(SandboxError, match=r"uid map: Permission denied.*plugbox doctor"):
        await Sandbox.start(open_backend(settings), "s")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    assert not shutil.which("bwrap")
    with pytest.raises(SandboxError, match="apt-get install bubblewrap"):
        await Sandbox.start(open_backend(settings), "s")


@pytest.mark.parametrize(
    ("setting", "value", "fix"),
    [
        ("user/max_user_namespaces", "0", "user.max_user_namespaces="),
        ("kernel/unprivileged_userns_clone", "0", "kernel.unprivileged_userns_clone=1"),
        ("kernel/apparmor_restrict_unprivileged_userns", "1", 'profile bwrap "/usr/bin/bwrap"'),
        ("kernel/apparmor_restrict_unprivileged_userns", "0", "--sandbox docker"),
    ],
)
def test_each_way_of_denying_namespaces_has_its_own_fix(tmp_path, setting, value, fix):
    script(tmp_path / setting, f"{value}\n")
    assert fix in namespace_fix("/usr/bin/bwrap", tmp_path)


async def test_runtimes_learn_the_name_of_the_time_zone(start_sandbox, tmp_path, monkeypatch):
    (link := tmp_path / "localtime").symlink_to("/usr/share/zoneinfo/Europe/Berlin")
    monkeypatch.setattr("plugbox.sandbox.backend.LOCALTIME", str(link))
    asks = "readlink /etc/localtime; date -d @0 +%Z; node -p 'Intl.DateTimeFormat().resolvedOptions().timeZone'"
    zone, offset, nodes = (await run(await start_sandbox(), "sh", "-c", asks)).stdout.split()
    assert (zone.endswith("zoneinfo/Europe/Berlin"), offset, nodes) == (True, "CET", "Europe/Berlin")


@pytest.mark.parametrize("runtime", ["node", "java"])
async def test_runtimes_size_their_heaps_within_the_memory_limit(start_sandbox, runtime):
    if not shutil.which(runtime):
        lacking(runtime)
    asks = {
        "node": "node -p 'v8.getHeapStatistics().heap_size_limit'",
        "java": "java -XX:+PrintFlagsFinal -version | grep ' MaxHeapSize' | grep -o '[0-9][0-9]*'",
    }
    assert 700 << 20 < int((await run(await start_sandbox(), "sh", "-c", asks[runtime])).stdout) < 1500 << 20


async def test_pip_belongs_to_the_sandboxs_python(sandbox):
    assert await run(sandbox, "pip", "--version") == await run(sandbox, "python3", "-m", "pip", "--version")


async def test_a_bubblewrap_that_cannot_share_a_workspace_fails_the_check(settings, tmp_path, monkeypatch):
    script(tmp_path / "bwrap", "#!/bin/sh\necho bubblewrap 0.8.0\n")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    check, *_ = await open_backend(settings).diagnose()
    assert not check.ok and "0.10" in check.fix


def test_a_copy_under_tmp_shares_a_workspace_on_a_python_without_memfd(home, tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as installed:
        shutil.copytree(ROOT / "runner/plugbox", f"{installed}/plugbox")
        code = "import os, runpy; vars(os).pop('memfd_create', 0); runpy.run_module('plugbox', run_name='__main__')"
        command = [sys.executable, "-c", code, "exec", "--workspace", tmp_path, "--", "touch", "made"]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": installed, "PLUGBOX_HOME": str(home)}, check=True)
    assert os.listdir(tmp_path) == ["made"]


async def test_chromium_starts_where_its_drivers_look_for_chrome(sandbox):
    if not shutil.which("chromium"):
        lacking("Debian's chromium")
    identity = PluginIdentity("browser", layout.plugin_data("browser"))
    page = "data:text/html,<script>document.write(6 * 7)</script>"
    assert "42" in (await run(sandbox, "/opt/google/chrome/chrome", "--dump-dom", page, identity=identity)).stdout
