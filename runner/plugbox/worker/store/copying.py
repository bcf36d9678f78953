"""Copies one store's content into another, of either kind."""

import asyncio
from pathlib import Path

from sqlalchemy import Connection, select

from plugbox.errors import StateError
from plugbox.settings import Settings
from plugbox.worker.store import tables
from plugbox.worker.store.blobs import put_file
from plugbox.worker.store.database import Database
from plugbox.worker.store.logins import LoginFiles


class NotEmpty(StateError):
    """The store that was to be filled has records of its own."""

    def __init__(self) -> None:
        super().__init__("The worker's database is not empty.")


def has_records(connection: Connection) -> bool:
    """Whether the store holds anything that a user made. Most other rows hang on these."""
    kinds = tables.harnesses, tables.sessions, tables.principals, tables.uploads
    return any(connection.execute(select(table).limit(1)).first() for table in kinds)


def copy_rows(source: Connection, target: Connection) -> None:
    """Secrets are decrypted with the source's key, and encrypted with the target's."""
    for table in tables.metadata.sorted_tables:
        if table is not tables.key_check:
            for rows in source.execute(select(table).execution_options(yield_per=32)).partitions():
                target.execute(table.insert(), [row._asdict() for row in rows])


async def fill(target: Database, source: Database, settings: Settings) -> None:
    """Copy every row in one transaction. A shared target also gets what SQLite leaves to the state folder."""
    logins = LoginFiles(str(settings.home / "logins")) if target.shared and not source.sealed else None
    if logins:
        for path in await asyncio.to_thread(_packages, settings.home):
            await put_file(target, path.relative_to(settings.home).as_posix(), path)

    def copy(origin: Connection, destination: Connection) -> None:
        target.kind.lock_schema(destination)
        if has_records(origin) and has_records(destination):
            raise NotEmpty
        copy_rows(origin, destination)
        if logins:
            logins.copy_to(destination)

    await target.write(lambda destination: source.read_now(lambda origin: copy(origin, destination)))
    if logins:
        await asyncio.to_thread(logins.delete)


def _packages(home: Path) -> list[Path]:
    return [*home.glob("packages-v1/*"), *home.glob("tenants/*/packages-v1/*")]
