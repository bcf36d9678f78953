"""Writes a backup, also while workers run."""

import asyncio
from collections.abc import AsyncIterable, Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import msgspec

from plugbox.errors import PlugboxError, SessionBusy, SessionNotFound
from plugbox.sessions.records import Record
from plugbox.sessions.runner import Runner
from plugbox.tasks import uninterrupted
from plugbox.worker.backup import archive
from plugbox.worker.backup.archive import Manifest, SavedSession
from plugbox.worker.store.copying import copy_rows
from plugbox.worker.store.engines import FILE
from plugbox.worker.store.opening import open_database, open_file

#: Gives the checkpoint of a session that a worker is running.
AskWorker = Callable[[str], AsyncIterable[bytes]]


class Saved(NamedTuple):
    """How many sessions a backup holds, and why it lacks each of the others."""

    sessions: int
    left_out: dict[str, str]


async def save(runner: Runner, output: IO[bytes], ask_worker: AskWorker) -> Saved:
    """The store is read first, and at one moment, so that the sessions' files have the effects of all its turns."""
    settings, home = runner.settings, runner.settings.home
    key = settings.worker.database_key if settings.worker.database_url else ""
    runner.registry.notes_use = False  # Else no session would ever reach the age at which it is deleted.
    async with archive.scratch_folder(home) as scratch:
        async with open_database(settings) as database, open_file(scratch, key) as copy:
            await copy.write(lambda target: database.read_snapshot(lambda source: copy_rows(source, target)))
        sessions = _Sessions(
            runner, ask_worker, ZipFile(output, "w", ZIP_DEFLATED, compresslevel=1, strict_timestamps=False)
        )
        records = await runner.sessions()
        with sessions.backup as backup:
            await asyncio.to_thread(_add_files, backup, scratch / FILE, home)
            await archive.for_each(records, sessions.add)
            backup.writestr(archive.MANIFEST, msgspec.json.encode(Manifest(sealed=bool(key), sessions=sessions.saved)))
    return Saved(len(sessions.saved), sessions.left_out)


def _add_files(backup: ZipFile, store: Path, home: Path) -> None:
    backup.write(store, archive.STORE)
    for path in archive.state_files(home):
        with suppress(FileNotFoundError):  # A worker has just deleted it.
            backup.write(path, archive.STATE + path.relative_to(home).as_posix())


class _Sessions:
    """Adds checkpoints to a backup. A session that gives none must not cost all the others their backup."""

    def __init__(self, runner: Runner, ask_worker: AskWorker, backup: ZipFile) -> None:
        self._runner, self._ask_worker, self.backup = runner, ask_worker, backup
        self._writing = asyncio.Lock()
        self.saved: list[SavedSession] = []
        self.left_out: dict[str, str] = {}

    async def add(self, record: Record) -> None:
        if self._runner.settings.sandbox not in record.backends:
            self.left_out[record.id] = f"Its data is on another back end: {', '.join(record.backends)}."
            return
        try:
            await self._checkpoint(record.id)
            self.saved.append(SavedSession(record.id, record.created, record.used))
        except SessionNotFound:
            pass  # It has been deleted since it was listed.
        except PlugboxError as error:
            self.left_out[record.id] = error.message

    async def _checkpoint(self, session_id: str) -> None:
        """A stopped session gets a sandbox of this command's, in which no plugin runs."""
        session = await self._runner.get(session_id)
        try:
            async with session.checkpoint() as checkpoint:
                await session.stop()
                await self._write(session_id, checkpoint)
        except SessionBusy:
            await self._write(session_id, self._ask_worker(session_id))
        finally:
            await session.stop()

    async def _write(self, session_id: str, checkpoint: AsyncIterable[bytes]) -> None:
        async with self._writing:
            with self.backup.open(ZipInfo(archive.member_of(session_id)), "w", force_zip64=True) as member:
                async for piece in checkpoint:
                    await uninterrupted(asyncio.to_thread(member.write, piece))
