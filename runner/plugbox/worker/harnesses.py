"""Stores one principal's harnesses. Their packages are in that principal's package store."""

import asyncio
from typing import Any

import msgspec
from sqlalchemy import Row, select

from plugbox.errors import DamagedRecord, HarnessNotFound
from plugbox.log import log
from plugbox.settings import Settings
from plugbox.worker.harness import Harness, written
from plugbox.worker.logins import Owner
from plugbox.worker.packages import Packages
from plugbox.worker.store.database import Database
from plugbox.worker.store.tables import harnesses


class Harnesses:
    """The harnesses of one principal."""

    def __init__(self, database: Database, principal: str, settings: Settings, store: Packages) -> None:
        self._database, self._principal, self._settings, self._store = database, principal, settings, store
        #: How often one has been replaced by this process. A session that read its harness earlier reads it again.
        self.changes = 0

    async def all(self) -> list[Harness]:
        """Oldest first. A damaged one does not hide the others."""
        query = select(harnesses).filter_by(principal=self._principal).order_by(harnesses.c.created)
        return list(filter(None, map(_read, await self._database.rows(query))))

    async def find(self, harness_id: str) -> Harness | None:
        return _whole(row) if (row := await self._row(harness_id)) else None

    async def get(self, harness_id: str) -> Harness:
        if not (harness := await self.find(harness_id)):
            raise _missing()
        return harness

    async def create(self, value: dict[str, Any], harness_id: str | None = None) -> Harness:
        harness = await asyncio.to_thread(written, value, None, self._settings.limits, self._store, harness_id)
        await self._store.share(harness.configuration.digests)
        row = {"principal": self._principal, "id": harness.id, "created": harness.created / 1000}
        await self._database.change(harnesses.insert().values(document=msgspec.json.encode(harness), **row))
        return harness

    async def replace(self, harness_id: str, value: dict[str, Any]) -> Harness:
        while row := await self._row(harness_id):
            harness = await asyncio.to_thread(written, value, _whole(row), self._settings.limits, self._store)
            await self._store.share(harness.configuration.digests)
            # If another write came between, this starts again, so that it does not undo that one's credentials.
            update = harnesses.update().filter_by(principal=self._principal, id=harness_id, document=row.document)
            if await self._database.change(update.values(document=msgspec.json.encode(harness))):
                self.changes += 1
                await self._database.erase_deleted()
                return harness
        raise _missing()

    async def delete(self, harness_id: str) -> None:
        if not await self._database.change(harnesses.delete().filter_by(principal=self._principal, id=harness_id)):
            raise _missing()
        await Owner("harness", self._principal, harness_id).logins(self._settings).delete_all()
        await self._database.erase_deleted()

    async def _row(self, harness_id: str) -> Row[Any] | None:
        rows = await self._database.rows(select(harnesses).filter_by(principal=self._principal, id=harness_id))
        return rows[0] if rows else None


def _read(row: Row[Any]) -> Harness | None:
    try:
        return msgspec.json.decode(row.document, type=Harness)
    except (msgspec.DecodeError, UnicodeError):
        log.warning("record_damaged", harness=row.id)
        return None


def _missing() -> HarnessNotFound:
    return HarnessNotFound("There is no such harness.")


def _whole(row: Row[Any]) -> Harness:
    if not (harness := _read(row)):
        raise DamagedRecord(f"The stored harness `{row.id}` is damaged; delete it, and create it again.")
    return harness
