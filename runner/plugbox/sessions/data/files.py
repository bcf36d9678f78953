"""The files of a session's workspace. All the work is done in the sandbox, so no symlink leads to the host."""

import asyncio
import errno
import os
import re
import stat
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Literal

from msgspec import Struct

from plugbox.errors import (
    FileConflict,
    FileNotFound,
    FileTooLarge,
    InvalidInput,
    JobFailed,
    OutsideWorkspace,
    PlugboxError,
    StorageFull,
)
from plugbox.pacing import Share
from plugbox.sandbox import layout
from plugbox.sandbox.guest import files, produced
from plugbox.sandbox.process import Process
from plugbox.sandbox.sandbox import Job
from plugbox.sessions.data.transfer import Content, feeding, pieces, send, unless_stalled
from plugbox.sessions.interface import SessionInterface

_LISTING_BYTES, _HEAD_BYTES = 32 << 20, 100
_DESCRIPTION = re.compile(rb"([+~]?)(\d{1,6}) (\d{1,19}) (-?\d{1,28}) (.*)", re.DOTALL)

Kind = Literal["file", "folder", "symlink", "other"]
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "symlink"}


class Entry(Struct, frozen=True):
    """A file, folder or link of the workspace."""

    #: Relative to the workspace. Bytes of a name that are not UTF-8 show as U+FFFD.
    path: str
    kind: Kind
    size: int
    #: Unix seconds.
    modified: float


class Produced(Entry, frozen=True):
    """A file that is new or has changed."""

    #: False for a file that was acknowledged, and has changed since.
    new: bool


class _Output:
    """What the job `files.read` prints: file after file."""

    def __init__(self, job: Process) -> None:
        self._job, self._unread, self._share = job, memoryview(b""), Share()

    async def next_file(self, path: str) -> "Download":
        """The file before it must have been read to its end."""
        if self._share.spent:
            await self._share.renew()
        head = b""
        while b"\0" not in head and len(head) < _HEAD_BYTES and await self._fill():
            start = bytes(self._unread[:_HEAD_BYTES])
            head += await self.take(start.find(b"\0") + 1 or len(start))
        if failure := re.fullmatch(rb"!(\d{1,4})\0", head):
            raise _explained(JobFailed(os.strerror(number := int(failure[1])), number), path, writing=False)
        return Download(_entry(head.removesuffix(b"\0") + path.encode()), self)

    async def take(self, most: int) -> bytes:
        """Nothing at the end."""
        await self._fill()
        data, self._unread = self._unread[:most], self._unread[most:]
        return bytes(data)

    async def _fill(self) -> bool:
        if not self._unread:
            self._unread = memoryview(await unless_stalled(self._job.stdio.read()))
        if not self._unread:
            await unless_stalled(self._job.succeeded())
        return bool(self._unread)


class Download:
    """An open file. Iterating yields exactly `size` bytes, or raises."""

    def __init__(self, entry: Entry, output: _Output) -> None:
        self.path, self.size, self.modified = entry.path, entry.size, entry.modified
        self._left, self._output = entry.size, output

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._left:
            if not (data := await self._output.take(self._left)):
                raise FileConflict(f"`{self.path}` shrank while it was read; read it again.")
            self._left -= len(data)
            yield data


class Files:
    """Reads and changes the workspace. Paths are relative to it, and a symlink is followed while it stays inside."""

    def __init__(self, session: SessionInterface) -> None:
        self._session = session

    async def write(self, path: str, content: Content, *, max_bytes: int | None = None) -> int:
        """Make or replace a file, whole or not at all, and return its size. The limit is `limits.disk_bytes`."""
        return await self.write_all({path: content}, max_bytes=max_bytes)

    async def write_all(self, contents: Mapping[str, Content], *, max_bytes: int | None = None) -> int:
        """As `write`, for each in turn. The limit holds for their sum."""
        paths, total = [checked_path(path) for path in contents], 0
        limit = min(filter(None, (max_bytes, self._session.settings.limits.disk_bytes)))
        if not paths:
            return 0
        async with self._session.using() as live:
            try:
                async with feeding(live.sandbox, files.write, layout.WORKSPACE, paths) as job:
                    for path, content in zip(paths, contents.values(), strict=True):
                        async for piece in pieces(content):
                            if (total := total + len(piece)) > limit:
                                raise FileTooLarge(f"`{path}` passes the limit of {limit} bytes.", max_bytes=limit)
                            await send(job, b"%d\n" % len(piece), piece)
                        await send(job, b"0\n")
            except JobFailed as failure:
                index = int(found[1]) if (found := re.search(r"file (\d{1,9}): ", failure.message)) else 0
                raise _explained(failure, paths[index % len(paths)], writing=True) from None
        return total

    @asynccontextmanager
    async def open(self, path: str) -> AsyncIterator[Download]:
        """A regular file, to stream."""
        async with self._reading([path := checked_path(path)]) as output:
            yield await output.next_file(path)

    async def open_each(self, paths: Sequence[str]) -> AsyncGenerator[Download, None]:
        """In turn, those of the paths that are regular files of the workspace. One job reads them all."""
        async with self._reading(paths := [checked_path(path) for path in paths]) as output:
            for path in paths:
                try:
                    file = await output.next_file(path)
                except (FileNotFound, OutsideWorkspace):
                    continue
                yield file
                async for _ in file:  # What the caller has left unread.
                    pass

    @asynccontextmanager
    async def _reading(self, paths: Sequence[str]) -> AsyncIterator[_Output]:
        async with self._session.using() as live:
            with await unless_stalled(live.sandbox.job(files.read, layout.WORKSPACE, paths)) as job:
                yield _Output(job)

    async def read(self, path: str) -> bytes:
        """A whole file, of at most `limits.message_bytes`. Use `open` for a larger one."""
        limit = self._session.settings.limits.message_bytes
        async with self.open(path) as file:
            if file.size > limit:
                raise FileTooLarge(f"`{path}` has over {limit} bytes; stream it with `open`.", max_bytes=limit)
            return b"".join([data async for data in file])

    async def list(self, folder: str = "", *, recursive: bool = True) -> Sequence[Entry]:
        """What is in a folder, by name, each folder before its content. Symlinks are listed, and not entered."""
        folder = checked_path(folder, root=True)
        with _explaining(folder):
            return await self._entries(files.listing, folder, recursive)

    async def delete(self, path: str) -> None:
        """Delete a file, a symlink itself, or a folder with all that is in it."""
        with _explaining(path := checked_path(path)):
            await self._ask(files.delete, path)

    async def make_folder(self, path: str) -> bool:
        """Returns False if it was there already."""
        with _explaining(path := checked_path(path), writing=True):
            return bool(await self._ask(files.make_folder, path))

    async def move(self, path: str, to: str) -> None:
        """Rename a file or folder. Nothing at `to` is replaced."""
        path, to = checked_path(path), checked_path(to)
        if to.startswith(f"{path}/"):
            raise InvalidInput(f"`{path}` cannot move into itself.", param="to")
        try:
            await self._ask(files.move, path, to)
        except JobFailed as failure:
            blocked = failure.errno in (errno.EEXIST, errno.ENOTDIR)
            raise _explained(failure, to if blocked else path, writing=blocked) from None

    async def produced(self) -> Sequence[Produced]:
        """Files that are new or changed since `acknowledge`, newest first, without hidden ones and by-products."""
        found = await self._entries(produced.produced, layout.ACKNOWLEDGED)
        return sorted((it for it in found if isinstance(it, Produced)), key=lambda it: -it.modified)

    async def acknowledge(self) -> None:
        """From now on, `produced` lists only what changes."""
        await self._ask(produced.acknowledge, layout.ACKNOWLEDGED)

    async def _entries(self, job: Job, *arguments: object) -> Sequence[Entry]:
        output = await self._ask(job, *arguments)
        return await asyncio.to_thread(lambda: [_entry(each) for each in output.split(b"\0")[:-1]])

    async def _ask(self, job: Job, *arguments: object) -> bytes:
        async with self._session.using() as live:
            output = bytearray()
            with await unless_stalled(live.sandbox.job(job, layout.WORKSPACE, *arguments)) as process:
                await unless_stalled(_collect(process, output))
            return bytes(output)


async def _collect(process: Process, output: bytearray) -> None:
    async for data in process.stdio:
        output += data
        if len(output) > _LISTING_BYTES:
            raise FileTooLarge("There are too many files to list; name a folder.", max_bytes=_LISTING_BYTES)
    await process.succeeded()


def checked_path(path: str, *, root: bool = False) -> str:
    """The path without `.` and empty parts. Only with `root` may it name the workspace itself."""
    names = [name for name in path.split("/") if name not in ("", ".")]
    if re.search("[\0\ud800-\udfff]", path):
        raise InvalidInput("A path must be valid Unicode, without NUL.", param="path")
    if len(path.encode()) > 4000 or any(len(name.encode()) > 255 for name in names):
        raise InvalidInput("A path has at most 4000 bytes, and each name in it at most 255.", param="path")
    if path.startswith("/") or ".." in names:
        raise OutsideWorkspace(f"`{path}` must be relative to the workspace, without `..`.", param="path")
    if not names and not root:
        raise InvalidInput("The path names no file.", param="path")
    return "/".join(names)


def _entry(description: bytes) -> Entry:
    if not (match := _DESCRIPTION.fullmatch(description)):
        raise JobFailed("The sandbox described a file in a way that makes no sense.")
    change, mode, size, modified, path = match.groups()
    kind = _KINDS.get(int(mode) & 0o170000, "other")
    fields = path.decode(errors="replace"), kind, int(size) if kind == "file" else 0, int(modified) / 1e9
    return Produced(*fields, change == b"+") if change else Entry(*fields)


@contextmanager
def _explaining(path: str, *, writing: bool = False) -> Iterator[None]:
    try:
        yield
    except JobFailed as failure:
        raise _explained(failure, path, writing=writing) from None


def _explained(failure: JobFailed, path: str, *, writing: bool) -> PlugboxError:
    match failure.errno:
        case errno.EXDEV:
            return OutsideWorkspace(f"`{path}` leads outside the workspace, by a symlink.", param="path")
        case errno.EEXIST | errno.EISDIR | errno.ENOTDIR | errno.ELOOP if writing:
            return FileConflict(f"`{path}` cannot be made: a file or folder is in its way.", param="path")
        case errno.ENOENT | errno.ENOTDIR | errno.ELOOP:
            return FileNotFound(f"The workspace has no `{path}`.", param="path")
        case errno.ENXIO:
            return FileNotFound(f"`{path}` is not a regular file.", param="path")
        case errno.EACCES | errno.EPERM | errno.EROFS | errno.EBUSY:
            return FileConflict(f"`{path}` is protected: {os.strerror(failure.errno).lower()}.", param="path")
        case errno.ENOSPC | errno.EDQUOT | errno.EFBIG:
            return StorageFull(f"There is no room for `{path}` in the session's storage.")
    return failure
