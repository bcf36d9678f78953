"""Callers open, use, stop, remove and give up on a few sessions at once, with too few sandboxes for all."""

import asyncio
import os
from contextlib import suppress

import pytest
from msgspec.structs import replace

from plugbox import Configuration, Runner, load
from plugbox.errors import PlugboxError
from tests.soak.census import cgroups, descendants
from tests.soak.conftest import times
from tests.support.sandboxes import with_limits
from tests.support.sessions import NOTES

CAPACITY, CALLERS, NAMES = 3, 6, "abcde"
HANG_SECONDS = 60


@pytest.mark.parametrize("exclusive", [False, True], ids=["library", "worker"])
async def test_racing_callers_get_an_answer_or_a_clear_error_and_leak_nothing(settings, exclusive, chance, counts):
    configuration = Configuration(plugins=[load(NOTES, settings=settings)])
    settings = replace(with_limits(settings, idle_seconds=0.1), max_sessions=CAPACITY, pool_size=int(exclusive))
    unhandled, loop = [], asyncio.get_running_loop()
    loop.set_exception_handler(lambda _, context: unhandled.append(context))
    processes, groups, tasks = set(descendants(os.getpid())), cgroups(os.getpid()), asyncio.all_tasks()

    async def call(name):
        await (await runner.open(name, configuration)).call("notes", "add", {"text": name})

    async def run(name):
        done = await runner.session(name).exec(["echo", name])
        assert done.stdout == f"{name}\n".encode() or done.status == -9  # A restore ends every program.

    async def write(name):
        await runner.session(name).files.write("file", b"text")

    async def restore(name):
        async with runner.session(name).checkpoint() as archive:
            await runner.session(name).restore(archive)

    async def clear(name):
        await runner.session(name).clear_cache()

    async def stop(name):
        await runner.session(name).stop()

    async def remove(name):
        await runner.remove(name)

    async def crash(name):
        if live := runner.session(name).live:
            live.sandbox.abort("it was killed")

    async def caller():
        for _ in range(times(15, 400)):
            act = chance.choice([call, call, run, write, restore, clear, stop, remove, crash])
            task = asyncio.create_task(act(chance.choice(NAMES)))
            if chance.random() < 0.4:
                loop.call_later(chance.expovariate(20), task.cancel)
            assert (await asyncio.wait([task], timeout=HANG_SECONDS))[0], f"{act.__name__} hangs"
            assert runner.running <= CAPACITY
            try:
                counts["cancelled" if task.cancelled() else task.result() or "done"] += 1
            except PlugboxError as error:
                counts[error.code] += 1
                await asyncio.sleep(chance.uniform(0, 0.05))

    async with Runner(settings, exclusive=exclusive) as runner:
        async with asyncio.TaskGroup() as group:
            for _ in range(CALLERS):
                group.create_task(caller())
        for name in NAMES:
            await call(name)
            await runner.remove(name)
        assert runner.running == 0
    assert asyncio.all_tasks() == tasks
    assert set(descendants(os.getpid())) <= processes
    assert cgroups(os.getpid()) == groups
    assert not unhandled
    async with Runner(settings):  # It finishes the removals that were cancelled.
        pass
    for folder in "sessions", "storage", "trash":
        with suppress(FileNotFoundError):
            assert os.listdir(settings.home / folder) == []
