"""Fills an empty deployment from a backup."""

import asyncio
import shutil
import zlib
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipFile

import msgspec
from msgspec.structs import replace
from sqlalchemy import select

from plugbox.errors import InvalidInput, PlugboxError, StateError
from plugbox.sessions.data.transfer import PIECE
from plugbox.sessions.runner import Runner
from plugbox.state import private_folder, replacing, using_state
from plugbox.tasks import uninterrupted
from plugbox.worker.backup import archive
from plugbox.worker.backup.archive import Manifest, SavedSession
from plugbox.worker.store import tables
from plugbox.worker.store.copying import fill, has_records
from plugbox.worker.store.database import Database
from plugbox.worker.store.engines import FILE
from plugbox.worker.store.opening import open_database, open_file


async def restore(runner: Runner, file: IO[bytes]) -> int:
    """Return how many sessions there now are. The store comes last, in one transaction, and a failure leaves none."""
    settings, home = runner.settings, runner.settings.home
    backup, manifest = await asyncio.to_thread(_open, file)
    if manifest.sealed and not settings.worker.database_url:
        raise InvalidInput("The backup is of PostgreSQL; set worker.database_url, and the same worker.database_key.")
    runner.registry.notes_use = False
    async with archive.scratch_folder(home) as scratch, open_database(settings) as database:
        is_used = await database.read(has_records)
        if is_used or await runner.sessions():
            raise StateError("This deployment has sessions or records already; restore into an empty one.")
        await asyncio.to_thread(_extract, backup, archive.STORE, scratch / FILE)
        async with open_file(scratch, settings.worker.database_key if manifest.sealed else "") as store:
            saved = {it.id for it in manifest.sessions}
            await _drop_other_sessions(store, saved)
            try:
                await archive.for_each(manifest.sessions, lambda it: _restore_session(runner, backup, it))
                await asyncio.to_thread(_restore_state, backup, home, saved)
                await fill(database, store, settings)
            except BaseException:
                await uninterrupted(_remove(runner, saved))
                raise
    return len(saved)


def _open(file: IO[bytes]) -> tuple[ZipFile, Manifest]:
    try:
        backup = ZipFile(file)
        fields = msgspec.json.decode(backup.read(archive.MANIFEST), type=dict)
        if fields["format"] != archive.FORMAT:
            raise InvalidInput("The backup was saved by a later Plugbox; upgrade to restore it.")
        manifest = msgspec.convert(fields, Manifest)
        for name in archive.STORE, *(archive.member_of(it.id) for it in manifest.sessions):
            backup.getinfo(name)
        leaving = (name for name in backup.namelist() if {"", ".."} & {*name.split("/")})
        if name_at_fault := next(leaving, None) or backup.testzip():
            raise BadZipFile(f"its member {name_at_fault} is bad")
    except (BadZipFile, KeyError, EOFError, ValueError, RuntimeError, zlib.error, msgspec.DecodeError) as error:
        raise InvalidInput(f"The file is no backup, or it is damaged or cut off: {error}.") from None
    return backup, manifest


def _extract(backup: ZipFile, name: str, path: Path) -> None:
    with using_state(), backup.open(name) as member, replacing(private_folder(path.parent) / path.name) as file:
        shutil.copyfileobj(member, file)


async def _drop_other_sessions(store: Database, saved: set[str]) -> None:
    """A task that continued a session whose files are not here would start from nothing, and not say so."""
    for row in await store.rows(select(tables.sessions.c.id)):
        if row.id not in saved:
            await store.change(tables.sessions.delete().filter_by(id=row.id))


async def _restore_session(runner: Runner, backup: ZipFile, saved: SavedSession) -> None:
    async def checkpoint() -> AsyncIterator[bytes]:
        with backup.open(archive.member_of(saved.id)) as member:
            while piece := await asyncio.to_thread(member.read, PIECE):
                yield piece

    session = runner.session(saved.id)
    try:
        await session.restore(checkpoint())
    except PlugboxError as error:
        raise StateError(f"Nothing was restored, since session `{saved.id}` failed: {error.message}") from None
    await session.stop()
    if record := await runner.registry.find(saved.id):
        await runner.registry.save(replace(record, created=saved.created, used=saved.used))


def _restore_state(backup: ZipFile, home: Path, saved: set[str]) -> None:
    for name in backup.namelist():
        if name.startswith(archive.STATE):
            parts = name.split("/")[1:]
            if parts[0] != "sessions" or saved.intersection(parts[1:2]):
                _extract(backup, name, home.joinpath(*parts))


async def _remove(runner: Runner, session_ids: set[str]) -> None:
    for session_id in session_ids:
        with suppress(PlugboxError):
            await runner.remove(session_id)
