"""What sessions of one runner share, and must not take from each other."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from plugbox import Configuration, Runner, load
from plugbox.agents.process import ClientProcess
from plugbox.errors import SandboxError
from plugbox.sandbox import layout
from plugbox.sandbox.backend import new_storage, open_backend
from plugbox.sandbox.guest import files, trees, wire
from plugbox.sandbox.sandbox import Sandbox
from plugbox.sessions import commands
from plugbox.settings.section import MIB
from tests.support.sandboxes import eventually, every_backend, python, read_all, with_limits
from tests.support.sessions import NOTES
from tests.support.steps import calls_per_step

PIPE_SIZES = "import fcntl, sys; sys.stdin.read(); print(*(fcntl.fcntl(fd, 1032) for fd in range(3)))"


async def test_slow_configurations_do_not_hold_up_another_session(runner):
    waiting, released = [], threading.Event()

    def slow():
        waiting.append(None)
        released.wait(60)
        return Configuration()

    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
    opening = asyncio.gather(*(runner.open(f"slow{n}", slow) for n in range(2)))
    try:
        await eventually(lambda: len(waiting) == 2)
        await runner.open("quick", Configuration(plugins=[load(NOTES, settings=runner.settings)]))
        assert not any(runner.session(f"slow{n}").plan for n in range(2))
    finally:
        released.set()
        await opening


async def test_a_newcomer_waits_for_the_place_of_a_session_that_is_stopping(settings):
    async with Runner(replace(settings, max_sessions=1)) as runner:
        first = await runner.open("first")
        _, second = await asyncio.gather(first.stop(), runner.open("second"))
        assert second.running and runner.running == 1


async def test_a_session_that_is_removed_as_it_starts_does_not_run_on(runner):
    session = runner.session("s")
    starting = asyncio.create_task(session.configure(Configuration()))
    await asyncio.sleep(0)
    removing = asyncio.create_task(runner.remove("s"))
    await asyncio.sleep(0)
    removing.cancel()
    await asyncio.gather(starting, removing, return_exceptions=True)
    assert runner.running == 0


async def test_a_command_ends_although_another_program_holds_its_output_open(runner, monkeypatch):
    monkeypatch.setattr(commands, "_LAST_OUTPUT_SECONDS", 0.5)
    escape = (
        "(ulimit -x 5; touch /tmp/out; exec setsid sleep 100) & until [ -e /tmp/out ]; do sleep 0.01; done; echo hi"
    )
    done = await asyncio.wait_for((await runner.open("s")).exec(["bash", "-c", escape]), 60)
    assert (done.status, done.stdout, done.truncated) == (0, b"hi\n", True)


async def test_a_pipe_is_small_until_it_carries_much(sandbox):
    small = max(8192, os.sysconf("SC_PAGESIZE"))
    assert (await python(sandbox, PIPE_SIZES)).split() == [str(small)] * 3
    assert int((await python(sandbox, PIPE_SIZES, stdin=bytes(MIB))).split()[0]) >= 128 << 10


async def test_a_sandbox_starts_although_the_watchdog_looks_at_it_meanwhile(settings):
    sandbox = await Sandbox.launch(open_backend(settings), new_storage())
    try:
        looks = asyncio.gather(sandbox.pulse(), sandbox.ask(trees.usage, [layout.WORKSPACE]), sandbox.ready())
        assert int((await asyncio.wait_for(looks, 50))[1]) > 0
    finally:
        await sandbox.aclose()


@every_backend
async def test_the_pulse_stands_still_only_while_no_program_runs(sandbox):
    async def is_still():
        before = await sandbox.pulse()
        await asyncio.sleep(0.05)
        return before == await sandbox.pulse() > 0

    with await sandbox.spawn(["cat"]) as process:
        await eventually(is_still)
        before = await sandbox.pulse()
        process.stdio.write(b".")
        await process.stdio.read()
        assert await sandbox.pulse() > before


async def test_the_watchdog_measures_an_idle_sandbox_once_however_much_others_write(settings):
    async with Runner(with_limits(settings, disk_bytes=2 * MIB)) as runner:
        sandbox = (await runner.open("idle")).live.sandbox
        with (settings.home / "other").open("wb", 0) as other:
            # The first look takes the pulse and measures, in six frames. Each later look is one more.
            frames = sandbox.activity + 8
            await eventually(lambda: other.write(bytes(MIB // 8)) and sandbox.activity >= frames)
        assert sandbox.starts == 1


async def test_a_stop_does_not_hang_however_soon_it_follows_the_sandboxs_end(runner):
    for turns in range(4):
        session = await runner.open("s")
        sandbox = session.live.sandbox
        sandbox.abort("it was killed")
        await sandbox.ended()
        for _ in range(turns):
            await asyncio.sleep(0)
        await session.stop()
        assert not session.running


async def test_a_job_whose_output_was_cut_off_with_its_sandbox_has_not_succeeded(sandbox):
    await python(sandbox, f"open('file', 'wb').write(bytes({wire.WINDOW + 1000}))")
    with await sandbox.job(files.read, layout.WORKSPACE, "file") as job:
        assert await job.wait() == 0  # The last bytes are still in its pipe.
        sandbox.abort("it was killed")
        assert len(await read_all(job.stdio)) <= wire.WINDOW
        with pytest.raises(SandboxError, match="it was killed"):
            await job.succeeded()


async def test_an_agent_that_floods_its_output_does_not_hold_the_loop(sandbox):
    with await sandbox.spawn(["sh", "-c", "yes {} | head -n 200000"]) as process:
        async with calls_per_step(ClientProcess, "__anext__") as counts:
            assert len([line async for line in ClientProcess(process, MIB)]) == 200_000
    assert max(counts) < 5000


async def test_a_burst_of_new_sessions_starts_a_few_at_a_time(runner, monkeypatch):
    monkeypatch.setattr("plugbox.sessions.capacity._START_SECONDS", 60)
    notes = Configuration(plugins=[load(NOTES, settings=runner.settings)])
    sessions = [runner.session(f"s{number}") for number in range(max(2, os.cpu_count()) + 6)]
    opening, most = asyncio.gather(*(runner.open(session.id, notes) for session in sessions)), 0
    while not opening.done():
        starting = [it for it in sessions if it.running and [s.state for s in it.report().servers] != ["ready"]]
        most = max(most, len(starting))
        await asyncio.sleep(0.001)
    assert len(await opening) == runner.running
    assert 0 < most <= max(2, os.cpu_count())
