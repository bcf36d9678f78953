"""Pods on a real cluster, with no more rights than the workers' Role."""

import asyncio
import json
import signal

import pytest
from msgspec.structs import replace

from plugbox import Runner
from plugbox.errors import SessionBusy
from plugbox.sandbox.checkup import check_up
from plugbox.settings.section import GIB, MIB
from tests.support.docker import refusal, started
from tests.support.kubernetes import SESSIONS, until, with_kubernetes
from tests.support.sandboxes import python, run, with_limits

pytestmark = pytest.mark.kubernetes
SANDBOXES = "plugbox/role=sandbox"


async def test_a_pod_that_is_not_cut_off_runs_nothing(settings, own_cluster):
    with own_cluster.enforcing("ACCEPT"):
        assert "is not cut off" in await refusal(settings)
        assert not own_cluster.names("pods", SANDBOXES)
        async with started(with_kubernetes(settings, check_isolation=False)) as sandbox:
            assert (await run(sandbox, "true")).status == 0


async def test_a_rule_that_rejects_is_told_from_a_witness_that_does_not_listen(settings, own_cluster, monkeypatch):
    with own_cluster.enforcing("REJECT"):
        async with started(settings) as sandbox:
            assert (await run(sandbox, "true")).status == 0
    monkeypatch.setattr("plugbox.sandbox.kubernetes.isolation.PORT", 8081)
    with own_cluster.enforcing("ACCEPT"):
        assert "no witness listens" in await refusal(settings)


async def test_a_pod_has_no_credential_and_owns_its_folders(start_sandbox):
    sandbox = await start_sandbox(processes=40)
    assert "KUBERNETES" not in (await run(sandbox, "env")).stdout
    assert (await run(sandbox, "test", "-e", "/var/run/secrets")).status == 1
    assert (await run(sandbox, "sh", "-c", "echo x >> /root/termination-log || echo x > /proc/1/fd/2")).status != 0
    script = "id -un; stat -c %U /workspace /plugbox; git init -q && git status --short; cp /bin/true /tmp && /tmp/true"
    assert await run(sandbox, "sh", "-c", script) == (0, "plugbox\n" * 3, "")
    code = """
import subprocess
held, silent = [], dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
try:
    while len(held) < 60: held.append(subprocess.Popen(["sleep", "60"], **silent))
except OSError:
    pass
print(len(held))
"""
    assert 20 < int(await python(sandbox, code)) < 40


async def test_the_stream_is_not_logged_on_the_node(sandbox, own_cluster):
    assert (await run(sandbox, "cat", stdin=b"a private word")).stdout == "a private word"
    logs = list((own_cluster.folder / "logs").glob(f"*_{sandbox.instance.name}_*/*/*.log"))
    assert [file.read_bytes() for file in logs] == [b""] * 3


async def test_a_pod_that_cannot_start_gives_kubernetes_reason(settings, cluster):
    brief = with_kubernetes(settings, start_seconds=8)
    too_large = with_limits(with_kubernetes(brief, request_memory_bytes=9000 * GIB), memory_bytes=9000 * GIB)
    said = await asyncio.gather(
        refusal(with_kubernetes(brief, image="localhost:1/absent")),
        refusal(too_large),
        refusal(with_kubernetes(brief, storage_class="absent")),
        refusal(with_kubernetes(settings, runtime_class="absent")),
    )
    assert "ErrImagePull" in said[0] and "localhost:1/absent" in said[0]
    assert "Unschedulable" in said[1] and "Insufficient memory" in said[1]
    assert 'storageclass.storage.k8s.io "absent" not found' in said[2]
    assert 'RuntimeClass "absent" not found' in said[3]
    assert not cluster.names("pods", SANDBOXES)


async def test_an_evicted_pod_gives_the_reason_and_its_data_comes_back(runner, cluster):
    session = await runner.open("s")
    await session.exec(["sh", "-c", "echo kept > f"])
    async with session.using() as live:
        name = live.sandbox.instance.name
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
        cluster("create", "--raw", f"/api/v1/namespaces/{SESSIONS}/pods/{name}/eviction", "-f", "-", input=eviction)
        await live.sandbox.ended()
        assert "evicted (EvictionByEvictionAPI" in live.sandbox.cause
    assert (await session.exec(["cat", "f"])).stdout == b"kept\n"


async def test_a_pod_that_runs_out_of_memory_as_a_whole_says_so(start_sandbox):
    sandbox = await start_sandbox(memory_bytes=48 * MIB)
    # A file in /tmp is no process's memory, so the kernel ends the largest process, which is the guest.
    await sandbox.spawn(["sh", "-c", "exec head -c 100M /dev/zero > /tmp/f"])
    await asyncio.wait_for(sandbox.ended(), 60)
    assert sandbox.cause == "it ran out of memory (OOMKilled)"


async def test_another_machine_finds_a_session_and_is_never_a_second_writer(settings, cluster, tmp_path):
    async with Runner(settings) as first, Runner(replace(settings, home=tmp_path)) as second:
        await (await first.open("Shared.1")).exec(["sh", "-c", "echo kept > f"])
        assert [it.id for it in await second.sessions()] == ["Shared.1"]
        for attempt in second.open, second.remove:
            with pytest.raises(SessionBusy):
                await attempt("Shared.1")
        await first.session("Shared.1").stop()
        assert (await (await second.open("Shared.1")).exec(["cat", "f"])).stdout == b"kept\n"
        await second.session("Shared.1").stop()
        await first.remove("Shared.1")
    assert not cluster.names("persistentvolumeclaims") | cluster.names("leases") | cluster.names("pods", SANDBOXES)


def test_a_killed_worker_leaves_no_running_pod_and_only_its_sessions_claims(start_worker, settings, cluster):
    table = with_kubernetes(settings, lease_seconds=8).kubernetes
    worker = start_worker(kubernetes=table, pool_size=1)
    assert worker.http.put("/runner/v1/sessions/s/files/f", content=b"kept").is_success
    until(lambda: [it["status"]["phase"] for it in cluster.list("pods", SANDBOXES)] == ["Running"] * 2)
    until(lambda: all("plugbox/prepared" in it["metadata"].get("annotations", {}) for it in cluster.list("pvc")))
    owned = cluster.names("pvc", "plugbox/session")
    assert len(owned) == 1 and len(cluster.names("pvc")) == 2

    worker.stop(signal.SIGKILL)
    until(lambda: [it["status"]["phase"] for it in cluster.list("pods", SANDBOXES)] == ["Succeeded"] * 2)
    heir = start_worker(kubernetes=table)
    until(lambda: not cluster.names("pods", SANDBOXES) and cluster.names("pvc") == owned)
    assert heir.http.get("/runner/v1/sessions/s/files/f").content == b"kept"


async def test_doctor_tries_a_real_pod(settings):
    checks = await check_up(settings)
    assert all(check.ok for check in checks), checks
    assert {"cluster", "image", "witness", "sandbox", "gate"} <= {check.name for check in checks}
