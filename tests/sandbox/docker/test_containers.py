"""The life of a sandbox's container."""

import asyncio
import shutil
import struct
import sys
import threading
from contextlib import aclosing

import pytest
from hypothesis import given, strategies
from hypothesis import settings as hypothesis_settings
from msgspec.structs import replace

from plugbox import Configuration, load
from plugbox.errors import SandboxError
from plugbox.sandbox.backend import new_storage, open_backend
from plugbox.sandbox.docker.instance import Frames
from plugbox.sandbox.sandbox import Sandbox
from tests.sandbox.docker.conftest import with_docker
from tests.support.docker import containers, started, volumes
from tests.support.sandboxes import eventually, python, run
from tests.support.sessions import NOTES, text_of

WORKER = """
import asyncio, pathlib, sys
from plugbox.sandbox.backend import open_backend
from plugbox.sandbox.sandbox import Sandbox
from plugbox.settings import Docker, Settings

async def main():
    backend = open_backend(Settings(home=pathlib.Path(sys.argv[1]), sandbox="docker", docker=Docker(agents=True)))
    sandbox = await Sandbox.start(backend, sys.argv[2])
    await sandbox.spawn(["sleep", "1000"])
    print(sandbox.instance.name, flush=True)
    await sandbox.ended()

asyncio.run(main())
"""


@pytest.fixture
async def worker(settings):
    """Another process with a sandbox in the same state folder."""
    storage = new_storage()
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", WORKER, settings.home, storage, stdout=-1)
    process.container, process.storage = (await process.stdout.readline()).decode().strip(), storage
    yield process
    if process.returncode is None:
        process.kill()
    await process.communicate()


async def test_a_container_shares_no_host_path_and_logs_nothing(start_sandbox, docker_client):
    sandbox = await start_sandbox(cpus=1000, memory_bytes=1 << 28)
    details = docker_client.inspect_container(sandbox.instance.name)
    assert {(m["Type"], m["Destination"]) for m in details["Mounts"]} == {
        ("volume", "/plugbox-views"),
        ("volume", "/workspace"),
        ("volume", "/plugbox"),
    }
    assert (details["HostConfig"]["LogConfig"]["Type"], details["LogPath"]) == ("none", "")
    assert (await run(sandbox, "ls", "/sys/class/net/lo", "/sys/class/net/eth0")).stderr.count("No such") == 1
    assert "search" not in (await run(sandbox, "cat", "/etc/resolv.conf")).stdout.replace("search .", "")


async def test_the_default_image_has_its_tools(sandbox):
    script = """
    set -e; cp /bin/true /tmp/t; /tmp/t
    uv --version; uvx --version; npx --version; git --version; curl --version; python -m venv --without-pip /tmp/v
    test -s /etc/ssl/certs/ca-certificates.crt; getent hosts "$(hostname)"
    node -p 'os.userInfo().homedir + " " + (parseInt(process.versions.node) >= 22)'
    """
    ran = await run(sandbox, "sh", "-c", script)
    assert (ran.status, ran.stdout.splitlines()[-1]) == (0, "/plugbox/home true"), ran.stderr


async def test_the_kernel_holds_the_limits(start_sandbox):
    sandbox = await start_sandbox(memory_bytes=100 << 20, processes=20, cpus=0.5)
    for _ in range(2):
        hog = await run(sandbox, sandbox.python, "-c", "b'x' * (300 << 20)")
        assert "ran out of memory (100 MiB, limits.memory_bytes)" in await sandbox.explain_exit(hog.status)
    killed = await run(sandbox, "sh", "-c", "kill -KILL $$")
    assert await sandbox.explain_exit(killed.status) == "was killed by SIGKILL"
    quota = await run(sandbox, "cat", "/sys/fs/cgroup/cpu.max", "/sys/fs/cgroup/cpu/cpu.cfs_quota_us")
    assert quota.stdout.split()[0] == "50000"
    assert "fork" in (await run(sandbox, "sh", "-c", "for n in $(seq 30); do sleep 1 >&- 2>&- & done")).stderr


async def test_the_seccomp_filter_adds_to_the_engines(sandbox):
    code = "import ctypes; c = ctypes.CDLL(None, use_errno=True); print(c.ptrace(0, 0, 0, 0), ctypes.get_errno())"
    assert await python(sandbox, code) == "-1 1"


async def test_a_guest_that_runs_out_of_memory_says_so(start_sandbox):
    sandbox = await start_sandbox(memory_bytes=64 << 20)
    await run(sandbox, "sh", "-c", "read _; echo 0 >/proc/self/oom_score_adj; exec cat /dev/zero >/tmp/full")
    await sandbox.ended()
    assert sandbox.cause == "it ran out of memory (64 MiB, limits.memory_bytes)"


async def test_a_killed_container_names_the_cause_and_keeps_its_data(start_sandbox, docker_client):
    sandbox = await start_sandbox()
    await run(sandbox, "touch", "kept")
    docker_client.kill(sandbox.instance.name)
    await sandbox.ended()
    assert "killed through Docker" in sandbox.cause
    assert (await run(await start_sandbox(sandbox.storage), "ls")).stdout == "kept\n"


async def test_sandboxes_may_overlap_on_a_storage_that_then_cannot_be_removed(settings, docker_client):
    storage = new_storage()
    async with aclosing(open_backend(settings)) as backend:
        first, second = await asyncio.gather(*(Sandbox.start(backend, storage) for _ in range(2)))
        await run(first, "touch", "shared")
        await first.aclose()
        with pytest.raises(SandboxError, match="in use"):
            await backend.remove(storage)
        assert (await run(second, "ls")).stdout == "shared\n"
        await second.aclose()
        await backend.remove(storage)
    assert containers(docker_client, settings.home) == volumes(docker_client, settings.home) == []
    assert not any(settings.home.glob("docker/*/*"))


async def test_a_dead_worker_leaves_no_container(worker, settings, docker_client):
    assert len(containers(docker_client, settings.home)) == 1
    worker.kill()
    await eventually(lambda: not containers(docker_client, settings.home))


async def test_only_the_orphans_of_this_state_folder_are_collected(worker, settings, docker_client, tmp_path):
    async def collect(home):
        async with aclosing(open_backend(replace(settings, home=home))) as backend:
            await backend.collect()
        return {found["Names"][0][1:] for found in containers(docker_client, settings.home)}

    async with started(settings) as own:
        both = {own.instance.name, worker.container}
        assert await collect(settings.home) == both
        assert await collect(shutil.copytree(settings.home, tmp_path / "copy")) == both
        docker_client.pause(worker.container)  # So it cannot end by itself.
        worker.kill()
        await worker.wait()
        assert await collect(tmp_path / "other") == both
        assert await collect(settings.home) == {own.instance.name}
    assert len(volumes(docker_client, settings.home)) == 4


async def test_a_cancelled_start_leaves_no_container(settings, docker_client):
    async with aclosing(open_backend(settings)) as backend:
        for delay in (0, 0.02, 0.05, 0.15):
            starting = asyncio.create_task(Sandbox.start(backend, new_storage()))
            await asyncio.sleep(delay)
            starting.cancel()
            await asyncio.wait([starting])
            if not starting.cancelled():
                await starting.result().aclose()
            assert containers(docker_client, settings.home) == []


async def test_threads_do_not_grow_with_the_number_of_sandboxes(settings):
    before = threading.active_count()
    async with aclosing(open_backend(settings)) as backend:
        sandboxes = await asyncio.gather(*(Sandbox.start(backend, new_storage()) for _ in range(12)))
        assert {(await run(sandbox, "echo", "up")).stdout for sandbox in sandboxes} == {"up\n"}
        assert threading.active_count() - before <= 8
        await asyncio.gather(*(sandbox.aclose() for sandbox in sandboxes))


async def test_the_runtime_setting_reaches_the_engine(settings, docker_client):
    async with started(with_docker(settings, runtime="io.containerd.runc.v2")) as sandbox:
        details = docker_client.inspect_container(sandbox.instance.name)
        assert details["HostConfig"]["Runtime"] == "io.containerd.runc.v2"
    unknown = with_docker(settings, runtime="nonesuch")
    with pytest.raises(SandboxError, match=r"runtime.*nonesuch"):
        async with started(unknown):
            pass
    async with aclosing(open_backend(unknown)) as backend:
        assert [check.name for check in await backend.diagnose() if not check.ok] == ["runtime"]


@hypothesis_settings(max_examples=100)
@given(
    strategies.lists(strategies.tuples(strategies.sampled_from([1, 2]), strategies.binary(max_size=40))),
    strategies.integers(1, 50),
)
def test_frames_are_split_wherever_the_reads_fall(sent, size):
    data, frames = b"".join(struct.pack(">B3xI", kind, len(part)) + part for kind, part in sent), Frames()
    stdout = b"".join(frames.feed(data[start : start + size]) for start in range(0, len(data), size))
    assert stdout == b"".join(part for kind, part in sent if kind == 1)
    assert frames.stderr == b"".join(part for kind, part in sent if kind == 2)[-500:]


async def test_a_session_whose_container_was_killed_works_at_its_next_use(runner, docker_client):
    session = await runner.open("s", Configuration(plugins=[load(NOTES, settings=runner.settings)]))
    await session.call("notes", "add", {"text": "kept"})
    [container] = containers(docker_client, runner.settings.home)
    docker_client.kill(container["Id"])
    await eventually(lambda: not session.running)
    assert "kept" in text_of(await session.call("notes", "list", {}))


async def test_a_container_has_the_machines_time_zone(start_sandbox, tmp_path, monkeypatch):
    (tmp_path / "localtime").symlink_to("/var/db/timezone/zoneinfo/Europe/Berlin")
    monkeypatch.setattr("plugbox.sandbox.backend.LOCALTIME", str(tmp_path / "localtime"))
    ran = await run(await start_sandbox(), "node", "-p", "Intl.DateTimeFormat().resolvedOptions().timeZone")
    assert ran.stdout == "Europe/Berlin\n"
