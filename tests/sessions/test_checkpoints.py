import asyncio
import gzip
import hashlib
import io
import os
import subprocess
import tarfile

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from plugbox import Configuration, Runner, load
from plugbox.errors import BadCheckpoint, FileTooLarge, InvalidInput, SessionBusy
from plugbox.sandbox.guest import tar
from plugbox.sessions.data.checkpoints import EMPTY, holds
from plugbox.sessions.data.compression import Inflater
from plugbox.settings import Settings
from tests.sessions.archives import archive_of, entries_of, entry, saved, shell
from tests.support.sandboxes import eventually, every_backend, with_limits
from tests.support.sessions import NOTES, text_of

ODD_TREE = r"""
long=$(printf 'n%.0s' $(seq 200))
for top in /workspace $HOME /plugbox/data/some.plugin /plugbox/homes/some.plugin /plugbox/installs/some.plugin; do
  mkdir -p $top; cd $top
  mkdir -p empty node_modules/.bin tmp .git "$long/$long" sealed
  echo 1 > "$long/$long/отчёт"; echo 2 > "$(printf 'latin\351\nline')"; echo 3 > ' -x\'; : > nothing
  echo 4 > node_modules/tool; chmod 751 node_modules/tool; ln node_modules/tool node_modules/twin
  ln -s ../tool node_modules/.bin/tool; ln -s /etc/passwd absolute; ln -s "$long/$long/gone" dangling
  seq 100000 > tmp/large; touch -d 1960-01-01 tmp/large; echo 5 > sealed/file; chmod 444 sealed/file; chmod 1770 tmp
done
mkdir -p /workspace/.harness/home /workspace/.harness/own; echo mine > /workspace/.harness/home/file
"""
DESCRIBE = r"""
cd /; places="workspace plugbox/home plugbox/data plugbox/homes plugbox/installs"
find $places -mindepth 1 -printf '%p %y %m %n %Ts %l\n' | LC_ALL=C sort
find $places -type f -exec cksum {} + | LC_ALL=C sort
"""
WRITER = """
import sqlite3, sys
database = sqlite3.connect("/plugbox/data/db", isolation_level=None)
database.executescript(f'''PRAGMA journal_mode = {sys.argv[1]}; PRAGMA synchronous = OFF; PRAGMA cache_size = 5;
    PRAGMA wal_autocheckpoint = 50; CREATE TABLE t (round, filling); CREATE INDEX i ON t (filling);
    WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 1000) INSERT INTO t SELECT 0, 0 FROM n''')
print(flush=True)
while True:
    database.execute("UPDATE t SET round = round + 1, filling = randomblob(900)")
"""
CHECKER = """
import sqlite3
database = sqlite3.connect("/plugbox/data/db")
print(*database.execute("PRAGMA integrity_check").fetchone())
print(*database.execute("SELECT count(*), count(DISTINCT round), max(round) FROM t").fetchone())
"""


@pytest.fixture
def session(runner):
    return runner.session("one")


@pytest.fixture
def other(runner):
    return runner.session("two")


@every_backend
async def test_everything_comes_back_on_another_worker_and_back_end(session, tmp_path_factory):
    await shell(session, ODD_TREE)
    before, data = await shell(session, DESCRIBE), await saved(session)
    async with Runner(Settings(home=tmp_path_factory.mktemp("second"))) as second:
        copy = second.session("copy")
        await shell(copy, "echo stale | tee stale $HOME/stale /plugbox/data/stale")
        restored = await copy.restore(data)
        assert (restored.bytes, restored.sha256) == (len(data), hashlib.sha256(data).hexdigest())
        assert await shell(copy, DESCRIBE) == before
        await shell(session, "rm -r empty; touch later")
        await session.restore(await saved(copy))
        await second.remove("copy")
    assert await shell(session, DESCRIBE) == before


async def test_the_layout_is_what_a_gateway_reads(runner, tmp_path):
    session = await runner.open("one", Configuration(plugins=[load(NOTES)]))
    await shell(session, "echo a > a; ln a b; mkfifo pipe; echo mine > .harness; echo d > /plugbox/data/notes/d")
    await shell(session, "mkdir $HOME/.cache; touch $HOME/talk $HOME/.cache/c $XDG_CACHE_HOME/c")
    script = "mkdir $HOME/.cache; touch $HOME/own $HOME/.cache/c $XDG_CACHE_HOME/c $TMPDIR/t"
    assert (await session.exec(["sh", "-ec", script], plugin="notes")).status == 0
    async with session.checkpoint() as archive:
        data = b"".join([piece async for piece in archive])
    assert (archive.size, archive.sha256) == (len(data), hashlib.sha256(data).hexdigest())
    assert {name: content for name, (info, content) in entries_of(data).items() if info.isreg()} == {
        "./.harness/plugbox/format": b"2\n",
        "./.harness/plugbox/unacknowledged": b"a\0b\0",
        "./.harness/own": b"mine\n",
        "./.harness/home/talk": b"",
        "./.harness/plugin-data/notes/d": b"d\n",
        "./.harness/plugin-homes/notes/own": b"",
        "./a": b"a\n",
        "./b": b"a\n",
    }
    subprocess.run(["tar", "-xzf", "-", "-C", tmp_path], input=data, check=True)
    assert (tmp_path / "b").read_text() == "a\n"


async def test_files_and_folders_that_their_owner_locked_come_back_locked(session, other):
    await shell(session, "mkdir -p shut/in; echo s > shut/in/f; chmod 0 shut/in/f shut/in; chmod 500 shut")
    await other.restore(data := await saved(session))
    await other.restore(data)
    for each in (session, other):
        look = "stat -c %a shut shut/in; chmod 700 shut/in; stat -c %a shut/in/f; chmod 600 shut/in/f; cat shut/in/f"
        assert (await shell(each, look)).split() == ["500", "0", "0", "s"]


async def test_servers_go_on_after_a_checkpoint_and_restart_on_restored_data(runner):
    session = await runner.open("one", Configuration(plugins=[load(NOTES)]))
    await session.call("notes", "add", {"text": "early"})
    async with session.checkpoint() as archive:
        await session.call("notes", "add", {"text": "late"})  # Nobody has read the archive yet.
        await session.restore(archive)
    notes = text_of(await session.call("notes", "list"))
    assert "early" in notes and "late" not in notes


@every_backend
@pytest.mark.parametrize("mode", ["WAL", "DELETE"])
async def test_a_database_that_is_being_written_comes_back_sound(session, other, mode):
    rounds = set()
    async with session.using() as live:
        with await live.sandbox.spawn([live.sandbox.python, "-c", WRITER, mode]) as writer:
            assert await writer.stdio.read() == b"\n"
            while len(rounds) < 4:
                for data in await asyncio.gather(saved(session), saved(session)):
                    await other.restore(data)
                    *verdict, latest = (await other.exec([live.sandbox.python, "-c", CHECKER])).stdout.split()
                    assert verdict == [b"ok", b"1000", b"1"]
                    rounds.add(latest)


async def test_a_checkpoint_that_fails_or_is_cancelled_thaws(settings):
    async with Runner(with_limits(settings, disk_bytes=64 << 20)) as runner, runner.session("one").using() as live:
        session = runner.session("one")
        await shell(session, "truncate -s 40M a")
        with await live.sandbox.spawn(["cat"]) as cat:

            async def answers():
                cat.stdio.write(b"?")
                return await asyncio.wait_for(cat.stdio.read(), 30) == b"?"

            for delay in (0, 0.001, 0.003, 0.01, 0.03):
                attempt = asyncio.create_task(saved(session))
                await asyncio.sleep(delay)
                attempt.cancel()
                await asyncio.wait([attempt])
                assert await answers()
            await shell(session, "truncate -s 40M b")
            with pytest.raises(FileTooLarge):
                await saved(session)
            assert await answers()


async def test_another_command_in_the_session_makes_both_busy(session, settings):
    await session.files.write("a", b"a")
    async with Runner(settings) as second, second.session("one").using():
        for attempt in (saved(session), session.restore(EMPTY)):
            with pytest.raises(SessionBusy):
                await attempt
    assert await session.files.read("a") == b"a"


async def test_a_restore_keeps_turns_and_checkpoints_out_and_a_turn_keeps_it_out(session):
    async def source():
        yield EMPTY[:5]
        for attempt in (saved(session), session.restore(EMPTY)):
            with pytest.raises(SessionBusy):
                await attempt
        yield EMPTY[5:]

    await session.restore(source())
    with session.claim_turn(), pytest.raises(SessionBusy):
        await session.restore(EMPTY)


async def test_a_wide_tree_is_replaced_without_following_its_symlinks(session):
    await shell(session, "mkdir -p /tmp/kept/in; for n in $(seq 50); do mkdir -p $n/in; ln -s /tmp/kept $n/out; done")
    await session.restore(EMPTY)
    assert await shell(session, "ls -A; ls /tmp/kept") == "in"


async def test_a_users_own_folder_is_never_restored(runner, tmp_path):
    (tmp_path / "mine").write_text("mine")
    with pytest.raises(InvalidInput, match="never restored"):
        await (await runner.open("one", workspace=tmp_path)).restore(EMPTY)
    assert [name for name in os.listdir(tmp_path) if name != ".git"] == ["mine"]


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
async def test_an_archive_that_a_gateway_rewrote_restores(session, other, format):
    await session.files.write_all({"old": b"old", "edited": b"1"})
    await session.files.acknowledge()
    await session.files.write("fresh", b"new")
    deep = "/".join(["папка" * 5] * 3)
    kept = reversed(entries_of(await saved(session)).values())
    await other.restore(archive_of(*kept, entry("edited", b"2"), entry(deep, b"3"), format=format))
    assert [await other.files.read(path) for path in ("old", "edited", deep)] == [b"old", b"2", b"3"]
    assert [it.path for it in await other.files.produced()] == ["fresh"]


async def test_an_archive_of_harnessrouters_runner_restores(session, tmp_path):
    script = """mkdir -p .harness/home/.codex .harness/plugin-data/p .harness/other; echo talk > .harness/home/.codex/t
        echo data > .harness/plugin-data/p/d; echo more > .harness/other/o
        ln .harness/home/.codex/t shared; tar -cz ."""
    data = subprocess.run(["sh", "-ec", script], cwd=tmp_path, capture_output=True, check=True).stdout
    await session.restore(data)
    found = await shell(session, "cat $HOME/.codex/t shared /plugbox/data/p/d .harness/other/o; ls .harness")
    assert found.split() == ["talk", "talk", "data", "more", "other"]


async def test_a_bad_archive_leaves_the_session_as_it_was(settings):
    good = entry("first", os.urandom(1 << 20))
    whole, raw = archive_of(good), archive_of(good, entry("second"), mode="w")
    link = entry("link", kind=tarfile.SYMTYPE, link="/plugbox/home")
    second = (1 << 20) + 512
    bad = [
        ("empty", b""),
        ("no gzip", raw),
        ("cut off", whole[: len(whole) // 2]),
        ("cut off", whole[:-1]),
        ("damaged", whole[:-6] + bytes([whole[-6] ^ 1]) + whole[-5:]),
        ("damaged", whole + b"junk after the end"),
        ("too many gzip members", gzip.compress(b"") * 2000),
        ("no tar", gzip.compress(b"text " * 500)),
        ("cut off", gzip.compress(raw[:second])),
        ("damaged header", gzip.compress(raw[:second] + b"X" + raw[second + 1 :])),
        ("goes on after", whole + whole),
        ("outside", archive_of(good, entry("a/../../plugbox/home/x"))),
        ("outside", archive_of(entry("/plugbox/home/x"))),
        ("outside", archive_of(entry("x", kind=tarfile.LNKTYPE, link="../../../kept"))),
        ("does not fit", archive_of(link, entry("link/x"))),
        ("does not fit", archive_of(link, entry("x", kind=tarfile.LNKTYPE, link="link/kept"))),
        ("must be a folder", archive_of(entry(".harness/home", kind=tarfile.SYMTYPE, link="/tmp"))),
        ("special", archive_of(entry("pipe", kind=tarfile.FIFOTYPE))),
        ("special", archive_of(entry("device", kind=tarfile.CHRTYPE))),
        ("later Plugbox", archive_of(good, entry(".harness/plugbox/format", b"3\n"))),
        ("disk_bytes", archive_of(entry("a", bytes(5 << 20)), entry("b", bytes(5 << 20)))),
        ("disk_bytes", archive_of(*(entry(f"{n}/a/b/c/d/e/f/g/h") for n in range(300)))),
        ("disk_bytes", gzip.compress(bytes(20 << 20))),
    ]

    async def dropped():
        yield whole[:-100]
        raise ConnectionResetError

    async with Runner(with_limits(settings, disk_bytes=8 << 20)) as runner, runner.session("one").using() as live:
        session = runner.session("one")
        await shell(session, "echo old | tee kept $HOME/kept")
        before, sha256 = await shell(session, DESCRIBE), hashlib.sha256(await saved(session)).hexdigest()
        with await live.sandbox.spawn(["cat"]) as program:
            for cause, data in bad:
                with pytest.raises(FileTooLarge if cause == "disk_bytes" else BadCheckpoint, match=cause):
                    await session.restore(data)
            with pytest.raises(ConnectionResetError):
                await session.restore(dropped())
            assert program.status is None
        assert await shell(session, f"test ! -e /plugbox/restore; {DESCRIBE}") == before
        assert holds(session, sha256)


async def test_a_session_that_is_nearly_full_restores_its_own_checkpoint(settings):
    async with Runner(with_limits(settings, disk_bytes=32 << 20)) as runner:
        session = runner.session("one")
        await session.files.write("large", bytes(30 << 20))
        data = await saved(session)

        async def slowly():
            yield data[:-8]
            await asyncio.sleep(2)  # Long enough for the watchdog to see both copies.
            yield data[-8:]

        assert (await session.restore(slowly())).files == 1


async def test_a_sandbox_that_dies_in_a_restore_starts_again_without_leftovers(session):
    await session.files.write("kept", b"old")

    async def source():
        yield archive_of(entry("new", os.urandom(1 << 20)))[:-100]
        await eventually(lambda: shell(session, "find . -type f -name new"))
        session.live.sandbox.abort("the worker died")
        raise ConnectionResetError

    with pytest.raises(ConnectionResetError):
        await session.restore(source())
    assert await shell(session, "test ! -e /plugbox/restore; ls -A") == "kept"


names = st.binary(min_size=1, max_size=600).filter(lambda name: b"\0" not in name and not name.endswith(b"/"))


@hypothesis_settings(max_examples=200)
@given(names, names, st.integers(-(1 << 40), 1 << 40), st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]))
def test_headers_agree_with_the_standard_library(name, link, mtime, format):
    fields = (name, tar.SYMLINK, 0o755, mtime, 0, link)
    with tarfile.open(fileobj=io.BytesIO(tar.header(*fields) + tar.END)) as archive:
        info = archive.next()
    assert (os.fsencode(info.name), info.type, info.mode, info.mtime, info.size, os.fsencode(info.linkname)) == fields
    assert list(tar.entries(io.BytesIO(info.tobuf(format) + tar.END))) == [fields]


def test_a_file_of_over_8_gib_has_its_size():
    assert tarfile.TarInfo.frombuf(tar.header(b"a", tar.REGULAR, 0, 0, 9 << 30), "utf-8", "strict").size == 9 << 30


@hypothesis_settings(max_examples=40)
@given(st.lists(st.sampled_from([0, 1, 1 << 20, (2 << 20) + 1]), min_size=1, max_size=3), st.integers(1, 5000))
def test_gzip_members_inflate_however_they_arrive(sizes, step):
    members = [bytes([index + 1]) * size for index, size in enumerate(sizes)]
    data, inflater = b"".join(gzip.compress(member, 1) for member in members) + bytes(9), Inflater()
    pieces = [piece for at in range(0, len(data), step) for piece, _ in inflater.feed(data[at : at + step])]
    inflater.finish()
    assert b"".join(pieces) == b"".join(members)
    assert max(map(len, pieces)) <= 2 << 20
