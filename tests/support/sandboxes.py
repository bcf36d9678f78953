"""Fixtures that start real sandboxes. `tests/conftest.py` makes them available everywhere."""

import asyncio
import os
import time
from pathlib import Path
from typing import NamedTuple

import msgspec
import pytest

from plugbox.sandbox.backend import Mounts, new_storage, open_backend
from plugbox.sandbox.guest.trees import remove
from plugbox.sandbox.sandbox import Sandbox
from plugbox.settings import Settings

#: For a test that every back end must pass: it makes the `settings` fixture, and all built on it, use each.
#: A back end other than bubblewrap brings a fixture `NAME_settings`.
every_backend = pytest.mark.parametrize(
    "backend_name", ["bubblewrap", "docker", pytest.param("kubernetes", marks=pytest.mark.kubernetes)]
)


class Ran(NamedTuple):
    status: int
    stdout: str
    stderr: str


async def read_all(channel):
    return b"".join([data async for data in channel])


async def run(sandbox, *argv, stdin=b"", **options):
    with await sandbox.spawn(argv, **options) as process:
        process.stdio.write(stdin)
        process.stdio.write_eof()
        stdout, stderr = await asyncio.gather(read_all(process.stdio), read_all(process.stderr))
        return Ran(await process.wait(), stdout.decode(), stderr.decode())


async def python(sandbox, code, *arguments, **options):
    """The output of Python code that must succeed in the sandbox."""
    ran = await run(sandbox, sandbox.python, "-c", code, *arguments, **options)
    assert ran.status == 0, ran.stderr
    return ran.stdout.strip()


async def eventually(condition, seconds=30):
    """Wait for what announces itself by no event, such as a process's end."""
    deadline = time.monotonic() + seconds
    while not (result := await outcome if asyncio.iscoroutine(outcome := condition()) else outcome):
        assert time.monotonic() < deadline, "it never came true"
        await asyncio.sleep(0.02)
    return result


def host_processes(marker):
    """The pids of this machine's live processes that have `marker` in their command line."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            if marker.encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
                found.append(int(pid))
        except OSError:
            continue
    return found


def with_limits(settings, **limits):
    return msgspec.structs.replace(settings, limits=msgspec.structs.replace(settings.limits, **limits))


@pytest.fixture
def backend_name():
    return "bubblewrap"


@pytest.fixture
def home(tmp_path_factory):
    """A state folder of the test's own, outside its `tmp_path`."""
    folder = tmp_path_factory.mktemp("home")
    yield folder
    remove(str(folder))


@pytest.fixture
def settings(request, backend_name, home):
    if backend_name == "bubblewrap":
        return Settings(home=home)
    return request.getfixturevalue(f"{backend_name}_settings")


@pytest.fixture
async def start_sandbox(settings):
    """Starts sandboxes, by default on new storage, and removes all of them afterwards."""
    started = []

    async def start(storage=None, workspace=None, folders=(), **limits):
        backend = open_backend(with_limits(settings, **limits))
        sandbox = await Sandbox.start(backend, storage or new_storage(), Mounts(workspace, folders))
        started.append((backend, sandbox))
        return sandbox

    yield start
    await asyncio.gather(*(sandbox.aclose() for _, sandbox in started))
    for backend, sandbox in started:
        await backend.remove(sandbox.storage)
        await backend.aclose()


@pytest.fixture
async def sandbox(start_sandbox):
    return await start_sandbox()
