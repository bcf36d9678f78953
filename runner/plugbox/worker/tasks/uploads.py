"""Keeps the files that a principal has uploaded for its tasks: their bytes in a folder, and the rest in a table."""

import asyncio
import os
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection, func, select

from plugbox.errors import FileNotFound
from plugbox.settings import Settings
from plugbox.state import private_folder, replacing, using_state
from plugbox.worker.store.database import Database
from plugbox.worker.store.tables import uploads
from plugbox.worker.tenant import QuotaExhausted, Tenant

_PIECE_BYTES = 1 << 20
_MOST_UPLOADS = 10_000
_GRACE_SECONDS = 3600


class Upload(Struct, frozen=True):
    """A file that tasks can name by its id."""

    id: str
    principal: str
    filename: str
    purpose: str
    size: int
    created: float


class Uploads:
    """The uploads of one principal. Together they may take `limits.disk_bytes`."""

    def __init__(self, tenant: Tenant) -> None:
        self._database, self._principal, self._settings = tenant.database, tenant.name, tenant.settings
        self._folder = _folder(tenant.settings)

    async def add(self, filename: str, purpose: str, content: IO[bytes], size: int) -> Upload:
        upload = Upload(f"file_{os.urandom(16).hex()}", self._principal, filename, purpose, size, time.time())
        limit, path = self._settings.limits.disk_bytes, self._folder / upload.id

        def copy() -> None:
            with using_state(), replacing(private_folder(self._folder) / upload.id) as file:
                shutil.copyfileobj(content, file)

        def insert(connection: Connection) -> None:
            held = select(func.count(), func.sum(uploads.c.size)).where(uploads.c.principal == self._principal)
            count, total = connection.execute(held).one()
            if count >= _MOST_UPLOADS or (total or 0) + size > limit:
                raise QuotaExhausted(f"A token may keep {_MOST_UPLOADS} uploads, and {limit} bytes; delete some first.")
            connection.execute(uploads.insert(), asdict(upload))

        await asyncio.to_thread(copy)
        try:
            await self._database.write(insert)
        except Exception:
            path.unlink()
            raise
        return upload

    async def all(self, **where: str) -> list[Upload]:
        """Newest first."""
        query = select(uploads).filter_by(principal=self._principal, **where).order_by(uploads.c.created.desc())
        return [Upload(**row._asdict()) for row in await self._database.rows(query)]

    async def get(self, file_id: str) -> Upload:
        if not (found := await self.all(id=file_id)):
            raise _missing()
        return found[0]

    async def content(self, upload: Upload) -> AsyncIterator[bytes]:
        try:
            file = await asyncio.to_thread((self._folder / upload.id).open, "rb")
        except FileNotFoundError:
            raise _missing() from None
        with file:
            while data := await asyncio.to_thread(file.read, _PIECE_BYTES):
                yield data

    async def delete(self, file_id: str) -> None:
        upload = await self.get(file_id)
        await asyncio.to_thread((self._folder / upload.id).unlink, missing_ok=True)
        await self._database.change(uploads.delete().filter_by(id=upload.id))


async def sweep_uploads(database: Database, settings: Settings, before: float) -> None:
    """Delete the uploads that are older than `before`, and the files that no row names."""
    await database.change(uploads.delete().where(uploads.c.created < before))
    kept, settled = {row.id for row in await database.rows(select(uploads.c.id))}, time.time() - _GRACE_SECONDS

    def remove() -> None:
        for path in _folder(settings).glob("*"):
            with suppress(FileNotFoundError):
                if path.name not in kept and path.stat().st_mtime < max(before, settled):
                    path.unlink()

    await asyncio.to_thread(remove)


def _folder(settings: Settings) -> Path:
    return settings.home / "uploads-v1"


def _missing() -> FileNotFound:
    return FileNotFound("There is no such file.")
