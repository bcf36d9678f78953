import asyncio
import os
import posixpath

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from plugbox.errors import FileConflict, FileNotFound, FileTooLarge, InvalidInput, OutsideWorkspace
from plugbox.sandbox.backend import Workspace
from plugbox.sessions.data.files import Files, checked_path
from tests.sessions.archives import shell
from tests.support.sandboxes import every_backend


async def paths(files, *arguments, **options):
    return [entry.path for entry in await files.list(*arguments, **options)]


@pytest.fixture
def session(runner):
    return runner.session("files")


@pytest.fixture
def files(session):
    return Files(session)


@every_backend
async def test_a_streamed_file_comes_back_whole_with_its_size_first(files):
    data = os.urandom(5 << 20)

    async def source():
        for piece in (data[:1], b"", data[1 : 3 << 20], data[3 << 20 :]):
            yield piece

    assert await files.write("./a//b/отчёт 1.bin", source()) == len(data)
    async with files.open("a/b/отчёт 1.bin") as file:
        assert file.size == len(data)
        assert b"".join([piece async for piece in file]) == data
    await files.write_all({"empty": b"", "a/line\nbreak": b"0\n"})
    assert [await files.read("empty"), await files.read("a/line\nbreak")] == [b"", b"0\n"]


async def test_a_replaced_file_keeps_its_mode(session, files):
    await shell(session, "echo old > run; chmod 755 run")
    await files.write("run", b"#!/bin/sh\necho new")
    assert await shell(session, "./run") == "new"


@pytest.mark.parametrize("path", ["kept", "new/folder/file"])
async def test_an_upload_that_is_cut_off_too_large_or_cancelled_changes_nothing(files, path):
    await files.write("kept", b"old")
    sent = asyncio.Event()

    async def source(then):
        yield b"x" * (2 << 20)
        sent.set()
        await then()

    async def drop():
        raise ConnectionResetError

    upload = asyncio.create_task(files.write(path, source(asyncio.Event().wait)))
    await sent.wait()
    assert await files.read("kept") == b"old"
    upload.cancel()
    await asyncio.wait([upload])
    with pytest.raises(ConnectionResetError):
        await files.write(path, source(drop))
    with pytest.raises(FileTooLarge) as refusal:
        await files.write(path, b"x" * 11, max_bytes=10)
    assert refusal.value.detail == {"max_bytes": 10}
    assert (await paths(files), await files.read("kept")) == (["kept"], b"old")


async def test_symlinks_are_followed_inside_the_workspace_only(session, files):
    await shell(session, "echo s > $HOME/s; mkdir d; ln -s $HOME out; ln -s $HOME/s leak; ln -s /workspace/d in")
    await files.write("in/x", b"1")
    assert await files.read("d/x") == await files.read("in/x") == b"1"
    for attempt in (
        *(files.read("leak"), files.read("out/s"), files.list("out"), files.delete("out/s")),
        *(files.write("leak", b""), files.write("out/new/x", b""), files.make_folder("out/new")),
        *(files.move("d", "out/d"), files.move("out/s", "s")),
    ):
        with pytest.raises(OutsideWorkspace):
            await attempt
    assert await paths(files) == ["d", "d/x", "in", "leak", "out"]
    await files.delete("out")
    assert await shell(session, "ls $HOME; cat $HOME/s") == "s\ns"


async def test_only_regular_files_are_read(session, files):
    await shell(session, "mkfifo pipe; mkdir folder; ln -s loop loop; touch file")
    for path in ("pipe", "folder", "loop", "missing", "file/below"):
        with pytest.raises(FileNotFound, match=path):
            await files.read(path)
    assert [entry.kind for entry in await files.list()] == ["file", "folder", "symlink", "other"]


async def test_a_file_that_shrinks_while_it_is_read_is_an_error(session, files):
    await files.write("log", bytes(8 << 20))
    async with files.open("log") as file:
        await shell(session, ": > log")
        with pytest.raises(FileConflict, match="shrank"):
            _ = [piece async for piece in file]


async def test_many_files_are_read_in_turn_without_those_that_are_no_files_of_the_workspace(session, files):
    contents = {"empty": b"", "a/large": os.urandom(3 << 20), "odd": b"!2\0"} | {
        f"n/{n}": b"\0" * n for n in range(300)
    }
    await files.write_all(contents | {"unread": bytes(1 << 20)})
    await shell(session, "ln -s /etc/passwd out; mkfifo pipe")
    wanted, read = ["unread", "out", "pipe", "a", *["a/lost/x"] * 2000, *contents, "lost"], {}
    async for file in files.open_each(wanted):
        if file.path != "unread":
            read[file.path] = b"".join([data async for data in file])
    assert read == contents


async def test_a_file_that_shrinks_is_not_filled_from_the_next(session, files):
    await files.write_all({"log": bytes(8 << 20), "next": bytes(9 << 20)})
    with pytest.raises(FileConflict, match="`log` shrank"):
        async for _ in files.open_each(["log", "next"]):
            await shell(session, ": > log")


async def test_what_is_in_the_way_is_named_and_kept(files):
    await files.write_all({"folder/a": b"a", "file": b"f"})
    for path in ("folder", "file/below"):
        with pytest.raises(FileConflict, match=f"`{path}`"):
            await files.write_all({"first": b"", path: bytes(3 << 20)})
    with pytest.raises(FileConflict):
        await files.move("file", "folder/a")
    assert [await files.read("folder/a"), await files.read("file")] == [b"a", b"f"]


async def test_folders_are_made_moved_listed_and_deleted(files):
    assert [await files.make_folder("a/b"), await files.make_folder("a/b")] == [True, False]
    await files.write("a/b/c", b"123")
    await files.move("a", "x/y")
    assert await paths(files, "x", recursive=False) == ["x/y"]
    assert [(it.path, it.size) for it in await files.list("x/y")] == [("x/y/b", 0), ("x/y/b/c", 3)]
    await files.delete("x")
    assert await paths(files) == []
    for attempt in (files.delete("x"), files.list("x"), files.move("x", "y")):
        with pytest.raises(FileNotFound):
            await attempt


async def test_a_read_only_workspace_says_so(runner, tmp_path):
    tmp_path.chmod(0o755)
    files = Files(await runner.open("shared", workspace=Workspace(tmp_path, read_only=True)))
    with pytest.raises(FileConflict, match="read-only"):
        await files.write("a", b"")


async def test_produced_lists_what_changed_since_the_last_acknowledgement(session, files):
    await shell(session, "mkdir -p .git tmp a/node_modules; touch .git/x tmp/x a/node_modules/x .env same gone edited")
    assert {it.path for it in await files.produced()} == {"same", "gone", "edited"}
    await files.acknowledge()
    await session.stop()
    await shell(session, "rm gone; echo 1 > edited; touch -d 2020-01-01 edited; echo 2 > a/report")
    assert [(it.path, it.new) for it in await files.produced()] == [("a/report", True), ("edited", False)]


@hypothesis_settings(max_examples=300)
@given(st.lists(st.sampled_from(["/", ".", "..", "a", "é", "\0", "\udc80", "\\", " "])).map("".join))
def test_a_checked_path_is_normal_and_below_the_workspace(path):
    try:
        checked = checked_path(path)
    except InvalidInput:
        return
    assert posixpath.normpath(posixpath.join("/w", path)) == f"/w/{checked}"
