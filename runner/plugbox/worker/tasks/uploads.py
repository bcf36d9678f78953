"""Keeps the files that a principal has uploaded for its tasks."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from typing import IO

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection, func, select

from plugbox.errors import FileNotFound, QuotaExhausted
from plugbox.worker.store import blobs
from plugbox.worker.store.tables import uploads
from plugbox.worker.tenant import Tenant

_MOST_UPLOADS = 10_000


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

    async def add(self, filename: str, purpose: str, content: IO[bytes], size: int) -> Upload:
        upload = Upload(f"file_{os.urandom(16).hex()}", self._principal, filename, purpose, size, time.time())
        limit = self._settings.limits.disk_bytes

        def insert(connection: Connection) -> None:
            held = select(func.count(), func.sum(uploads.c.size)).where(uploads.c.principal == self._principal)
            count, total = connection.execute(held).one()
            if count >= _MOST_UPLOADS or (total or 0) + size > limit:
                raise QuotaExhausted(f"A token may keep {_MOST_UPLOADS} uploads, and {limit} bytes; delete some first.")
            connection.execute(uploads.insert(), asdict(upload))

        await blobs.put(self._database, upload.id, content)
        try:
            await self._database.write(insert)
        except QuotaExhausted:
            await blobs.delete(self._database, upload.id)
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
        parts = blobs.parts(self._database, upload.id, _missing)
        while data := await asyncio.to_thread(next, parts, b""):
            yield data

    async def delete(self, file_id: str) -> None:
        upload = await self.get(file_id)
        await self._database.change(uploads.delete().filter_by(id=upload.id))
        await blobs.delete(self._database, upload.id)
        await self._database.erase_deleted()


def _missing() -> FileNotFound:
    return FileNotFound("There is no such file.")
