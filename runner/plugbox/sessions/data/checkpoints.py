"""A session's data as one archive, and back. docs/checkpoints.md describes the format."""

import asyncio
import errno
import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

from isal import igzip
from msgspec import Struct

from plugbox.errors import (
    BadCheckpoint,
    FileTooLarge,
    InvalidInput,
    JobFailed,
    PlugboxError,
    SandboxError,
    SessionBusy,
    StorageFull,
)
from plugbox.sandbox import layout
from plugbox.sandbox.guest import journal, packing, tar, unpacking
from plugbox.sandbox.process import Process
from plugbox.sandbox.sandbox import PASS_SECONDS, Sandbox
from plugbox.sessions.data.compression import Checkpoint, Deflater, Inflater, require_gzip
from plugbox.sessions.data.transfer import Content, feeding, pieces, send, unless_stalled
from plugbox.sessions.interface import SessionInterface
from plugbox.settings import Limits
from plugbox.state import nameless_file
from plugbox.tasks import uninterrupted, within

#: Restoring this empties a session.
EMPTY = igzip.compress(tar.END, mtime=0)

_KILL_SECONDS = 5


class Restored(Struct, frozen=True):
    """What a restore brought in."""

    #: Files and links, of the workspace and the state.
    files: int
    #: The archive's size.
    bytes: int
    sha256: str


@asynccontextmanager
async def checkpoint(session: SessionInterface) -> AsyncIterator[Checkpoint]:
    """The session is frozen while the archive is made, and runs again before the block begins."""
    async with AsyncExitStack() as spool:
        async with session.using() as live, live.sandbox.snapshot_lock:
            if live.sandbox.restoring:
                raise SessionBusy(f"Session `{session.id}` is being restored; try again when that ends.")
            file = await spool.enter_async_context(nameless_file(session.folder))
            deflater = Deflater(file, session.settings.limits.disk_reserve_bytes)
            async with live.session_lock.alone():
                await _pack(live.sandbox, deflater)
                archive = await asyncio.to_thread(deflater.finish)
                _remember(session, archive.sha256)
        session.log.info("checkpoint_made", bytes=archive.size)
        yield archive


async def _pack(sandbox: Sandbox, deflater: Deflater) -> None:
    limit, size = sandbox.limits.disk_bytes, 0
    with await unless_stalled(sandbox.job(packing.pack, limit)) as job, _explaining(limit):
        try:
            job.stdio.write(b".")
            async with asyncio.timeout(PASS_SECONDS):
                while data := await unless_stalled(job.stdio.read()):
                    _check_size(size := size + len(data), sandbox.limits)
                    await asyncio.to_thread(deflater.add, data)
                await job.succeeded()
        except TimeoutError:
            raise JobFailed(f"The checkpoint was not done within {PASS_SECONDS} s.") from None
        finally:
            await uninterrupted(_thaw(sandbox, job))


async def _thaw(sandbox: Sandbox, job: Process) -> None:
    if job.status is None:  # A job that still ran could freeze the others again.
        await within(_KILL_SECONDS, job.finish())
    sandbox.signal_all(signal.SIGCONT)


async def restore(session: SessionInterface, archive: Content) -> Restored:
    """Replace the session's data. Its servers run on until the whole archive has proved sound, and then restart."""
    if session.workspace:
        raise InvalidInput(
            f"Session `{session.id}` uses your folder {session.workspace.path}, which is never restored."
        )
    with session.claim_turn():
        archive = await require_gzip(pieces(archive))  # Before a session is made or a sandbox started for it.
        async with session.using() as live, _restoring(live.sandbox), live.session_lock.alone():
            try:
                restored = await _unpack(live.sandbox, archive)
                _record(session).unlink(missing_ok=True)
                async with session.halted() as halted:
                    halted.sandbox.migrating = True
                    await halted.sandbox.ask(journal.commit, layout.JOURNAL, layout.WORKSPACE, seconds=PASS_SECONDS)
                    _remember(session, restored.sha256)
            except BaseException:
                with suppress(SandboxError):  # Then the next start does it.
                    await uninterrupted(live.sandbox.recover())
                raise
    session.log.info("checkpoint_restored", bytes=restored.bytes, files=restored.files)
    return restored


@asynccontextmanager
async def _restoring(sandbox: Sandbox) -> AsyncIterator[None]:
    async with sandbox.snapshot_lock:  # A checkpoint that has begun ends first.
        sandbox.restoring = True
    try:
        yield
    finally:
        sandbox.restoring = False


async def _unpack(sandbox: Sandbox, archive: Content) -> Restored:
    limit, inflater = sandbox.limits.disk_bytes, Inflater()
    try:
        with _explaining(limit):
            async with feeding(sandbox, unpacking.unpack, limit) as job:
                async for data in pieces(archive):
                    steps, more = inflater.feed(data), True
                    while more:
                        piece, more = await asyncio.to_thread(next, steps)
                        _check_size(max(inflater.received, inflater.inflated), sandbox.limits)
                        await send(job, piece)
                inflater.finish()
                await send(job)
                job.stdio.write_eof()
                count = await unless_stalled(job.stdio.read())
    except JobFailed as failure:
        if failure.errno == errno.EBADMSG:
            raise BadCheckpoint(failure.message.partition("] ")[2].removesuffix(".")) from None
        raise
    return Restored(int(count[:19]) if count.isdigit() else 0, inflater.received, inflater.hash.hexdigest())


def holds(session: SessionInterface, sha256: str) -> bool:
    """Whether this is the checkpoint that the session last made or was restored from. It starts no sandbox."""
    try:
        return bool(sha256) and _record(session).read_text() == sha256.lower()
    except FileNotFoundError:
        return False


def _remember(session: SessionInterface, sha256: str) -> None:
    with suppress(OSError):  # Without it `holds` says no, which costs only a restore.
        _record(session).write_text(sha256)


def _record(session: SessionInterface) -> Path:
    """Each back end has storage of its own."""
    return session.folder / f"checkpoint.{session.settings.sandbox}.sha256"


def max_archive_bytes(limits: Limits) -> int:
    """The job counts the files exactly. This bound, with room for tar's headers, holds whatever the job does."""
    return 2 * limits.disk_bytes + (1 << 20)


def _check_size(size: int, limits: Limits) -> None:
    if size > max_archive_bytes(limits):
        raise _too_large(limits.disk_bytes)


def _too_large(limit: int) -> PlugboxError:
    return FileTooLarge(f"The checkpoint's files pass limits.disk_bytes ({limit >> 20} MiB).", max_bytes=limit)


@contextmanager
def _explaining(limit: int) -> Iterator[None]:
    try:
        yield
    except JobFailed as failure:
        if failure.errno == errno.EFBIG:
            raise _too_large(limit) from None
        if failure.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageFull("The session's storage has no room for the checkpoint beside its data.") from None
        raise
