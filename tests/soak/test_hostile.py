"""A plugin or a guest that misbehaves harms only its own session."""

import asyncio
import gc
import os
from contextlib import suppress
from pathlib import Path

import pytest

from plugbox import Configuration, Runner, load
from plugbox.errors import PlugboxError, SessionNotFound
from plugbox.sandbox import bundle
from plugbox.sandbox.guest import wire
from plugbox.settings.section import MIB
from tests.soak.census import descendants, resident_kib
from tests.soak.conftest import times
from tests.support.sandboxes import eventually, with_limits
from tests.support.sessions import NOTES, text_of

PROCESSES, MEMORY, DISK = 32, 192 * MIB, 16 * MIB
#: Each goes a little past one limit, in a way that would do no harm if the limit did not hold.
PROBES = {
    "forks": f"import os, time\nfor _ in range({PROCESSES + 4}): os.fork() or (time.sleep(5), os._exit(0))",
    "memory": f"import time; held = b'x' * {MEMORY + 32 * MIB}; time.sleep(20)",
    "disk": f"import os; os.posix_fallocate(os.open('probe', os.O_CREAT | os.O_WRONLY), 0, {DISK + MIB})",
}


@pytest.fixture
async def runner(settings):
    """With a bystander, whose server must neither stall nor restart."""
    limits = {"processes": PROCESSES, "memory_bytes": MEMORY, "disk_bytes": DISK, "cpus": 1}
    async with Runner(with_limits(settings, **limits)) as runner:
        bystander = await runner.open("bystander", Configuration(plugins=[load(NOTES, settings=settings)]))
        processes = set(descendants(os.getpid()))
        yield runner
        await is_unharmed(runner)
        for record in await runner.sessions():
            if record.id != bystander.id:
                await runner.remove(record.id)
        # The watchdog's job may be running in the bystander's sandbox.
        await eventually(lambda: set(descendants(os.getpid())) <= processes)


@pytest.fixture
def open_hostile(runner, make_plugin):
    server = {"server.py": Path(__file__).with_name("hostile_server.py").read_text()}
    folder = make_plugin("hostile", {"hostile": {"command": "python3", "args": ["server.py"]}}, server)

    async def open_once_seen_to_hold(limit=None):
        session = await runner.open("hostile", Configuration(plugins=[load(folder, settings=runner.settings)]))
        if limit:
            try:
                assert (await session.exec(["python3", "-c", PROBES[limit]])).status, f"no limit holds {limit}"
            except PlugboxError as error:
                assert "out of memory" in error.message
        return session

    return open_once_seen_to_hold


async def is_unharmed(runner):
    bystander = runner.session("bystander")
    assert "Saved note" in text_of(await bystander.call("notes", "add", {"text": "here"}))
    assert (await bystander.exec(["true"])).status == 0


async def test_a_plugin_that_forks_without_end(runner, open_hostile, counts):
    for _ in range(times(1, 5)):
        session, before = await open_hostile("forks"), set(descendants(os.getpid()))
        call = asyncio.create_task(session.call("hostile", "forks", {"limit": PROCESSES}))
        await eventually(lambda: any((runner.settings.home / "storage").glob("*/workspace/refused")))
        assert len(set(descendants(os.getpid())) - before) <= PROCESSES
        await is_unharmed(runner)
        await runner.remove("hostile")
        with pytest.raises(PlugboxError):
            await call
        counts["held"] += 1


@pytest.mark.parametrize(
    ("tool", "limit", "cause"), [("memory", MEMORY, "out of memory"), ("disk", DISK, "disk limit")]
)
async def test_a_plugin_that_takes_all_there_is(runner, open_hostile, tool, limit, cause, counts):
    for _ in range(times(1, 5)):
        session = await open_hostile(tool)
        with pytest.raises(PlugboxError, match=cause):
            await asyncio.gather(session.call("hostile", tool, {"limit": limit}), is_unharmed(runner))
        assert (await session.exec(["sh", "-c", "rm -f fill*"])).status == 0
        await runner.remove("hostile")
        counts["held"] += 1


async def test_a_plugin_that_never_reads_its_stdin(runner, open_hostile, counts):
    session, pad = await open_hostile(), "x" * MIB
    first = asyncio.create_task(session.call("hostile", "deaf", {"limit": 100}))
    await eventually(lambda: any((runner.settings.home / "storage").glob("*/workspace/deaf")))
    before = resident_kib(os.getpid())
    for _ in range(times(150, 2000)):  # Callers that give up must leave nothing behind.
        call = asyncio.create_task(session.call("hostile", "deaf", {"limit": 0, "pad": pad}))
        await asyncio.sleep(0.001)
        call.cancel()
        await asyncio.gather(call, return_exceptions=True)
        counts["MiB sent"] += 1
    counts["MiB held"] = (resident_kib(os.getpid()) - before) >> 10
    assert counts["MiB held"] < 100
    with pytest.raises(PlugboxError, match="does not read its input"):
        await session.call("hostile", "deaf", {"limit": 0})
    await is_unharmed(runner)
    await runner.remove("hostile")
    with pytest.raises(PlugboxError):
        await first


def nonsense(chance):
    """Mostly frames that are well formed, since noise is refused at its first header."""
    frames = []
    for _ in range(chance.randrange(1, 30)):
        kind = chance.choice([wire.DATA, wire.END, wire.DONE, wire.FAILED, wire.EXITED, chance.randrange(12)])
        value = chance.choice([0, 1, -9, 255, wire.FIRST_ACCEPTED + 1, chance.randrange(1 << 62)])
        payload = wire.NUMBER.pack(value) if chance.random() < 0.9 else chance.randbytes(chance.randrange(40))
        frames.append(wire.frame(kind, chance.randrange(24), payload))
    return frames


#: A guest that is honest until its frame number `honest`, and then adds one of `lies` to each frame. It ends after
#: the last of them, or after a moment of quiet.
LIAR = """
import os, sys
r = sys.stdin.buffer
boot = r.read(int(r.readline()))
write, honest, lies = os.write, %d, %r
def lying(fd, data):
    global honest
    if fd == 1 and os.getpid() == 1 and (honest := honest - 1) < 0:
        import _signal
        _signal.signal(_signal.SIGALRM, lambda *_: os._exit(3))
        _signal.setitimer(0, 0.3)
        write(1, lies.pop()) if lies else os._exit(3)
    return write(fd, data)
os.write = lying
exec(boot)
"""


async def test_a_guest_that_sends_nonsense(runner, chance, counts, monkeypatch, capsys):
    program, configuration = bundle.program(), Configuration(plugins=[load(NOTES, settings=runner.settings)])

    async def use(name):
        session = await runner.open(name, configuration)
        await session.call("notes", "list")
        await session.exec(["echo"])
        await session.files.write("file", b"text")
        await session.files.list()
        await session.files.read("file")
        async with session.checkpoint() as archive:
            await session.restore(archive)

    unhandled = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: unhandled.append(context))
    for number in range(times(8, 300)):
        liar = LIAR % (chance.randrange(45), nonsense(chance))
        monkeypatch.setattr(bundle, "program", lambda liar=liar: bundle.counted(liar.encode()) + program)
        try:
            async with asyncio.timeout(50):
                await use(f"liar{number}")
            counts["did no harm"] += 1
        except PlugboxError as error:
            counts[error.code] += 1
        with suppress(SessionNotFound):  # A start that fails leaves none.
            await runner.remove(f"liar{number}")
    gc.collect()
    assert set(counts) - {"did no harm"}, "no lie was noticed"
    assert not unhandled and "Traceback" not in capsys.readouterr().err
