"""A session that passes a limit harms only itself. Each program here stops by itself, a little past the limit."""

import os

import pytest

from plugbox import Runner
from plugbox.errors import SandboxError
from plugbox.settings.section import MIB
from tests.support.sandboxes import every_backend, with_limits

HOG = "import time; held = b'x' * (400 << 20); time.sleep(20)"
FILL = "for n in $(seq 300); do head -c 1M /dev/zero > $n; sleep 0.02; done; sleep 20"


@every_backend
async def test_a_program_that_takes_too_much_memory_is_ended_with_the_cause(settings):
    async with Runner(with_limits(settings, memory_bytes=128 * MIB)) as runner:
        session, other = await runner.open("hog"), await runner.open("other")
        async with session.using() as live:
            with await live.sandbox.spawn([live.sandbox.python, "-c", HOG]) as process:
                assert "out of memory" in await live.sandbox.explain_exit(await process.wait())
        assert [(await each.exec(["true"])).status for each in (other, session)] == [0, 0]
        for name in ("hog", "other"):
            await runner.remove(name)


@pytest.mark.parametrize("command", [["python3", "-c", HOG], ["sh", "-c", "head -c 400M /dev/zero > /tmp/f; sleep 20"]])
async def test_without_a_cgroup_the_watchdog_holds_memory(settings, command):
    async with Runner(with_limits(settings, memory_bytes=128 * MIB)) as runner:
        runner._provisioner.backend.hierarchy.parents.clear()
        session, other = await runner.open("hog"), await runner.open("other")
        with pytest.raises(SandboxError, match="out of memory"):
            await session.exec(command)
        assert other.running


async def test_a_session_that_fills_its_disk_is_stopped_and_can_be_tidied(settings):
    async with Runner(with_limits(settings, disk_bytes=20 * MIB)) as runner:
        session, other = await runner.open("filler"), await runner.open("other")
        with pytest.raises(SandboxError, match="disk limit"):
            await session.exec(["sh", "-c", FILL])
        assert other.running
        assert (await session.exec(["sh", "-c", "rm *"])).status == 0
        assert (await session.exec(["fallocate", "-l", "30M", "one-file"])).status != 0


async def test_below_the_reserve_only_a_session_that_keeps_writing_is_stopped(settings):
    status = os.statvfs(settings.home)
    reserve = 2 * status.f_blocks * status.f_frsize
    async with Runner(with_limits(settings, disk_reserve_bytes=reserve)) as runner:
        session, other = await runner.open("filler"), await runner.open("other")
        with pytest.raises(SandboxError, match="of disk left"):
            await session.exec(["sh", "-c", FILL])
        assert other.running
