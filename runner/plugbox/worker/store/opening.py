"""Opens the store that the settings name, brings it to this version, and moves SQLite's content to PostgreSQL."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

from sqlalchemy import Connection, inspect, select, text

from plugbox.errors import DatabaseAway, StateError
from plugbox.gate.oauth.stored import shared_stores
from plugbox.log import log
from plugbox.settings import Settings
from plugbox.worker.store import tables
from plugbox.worker.store.copying import NotEmpty, fill
from plugbox.worker.store.database import Database
from plugbox.worker.store.engines import FILE, Postgres, Sqlite
from plugbox.worker.store.logins import SharedTokenStore

#: The newest of `versions/`. Knowing it spares most starts the import of Alembic.
REVISION = "5"
_KEY_CHECK = b"plugbox"


@asynccontextmanager
async def open_database(settings: Settings) -> AsyncIterator[Database]:
    """Workers that start together migrate once."""
    home, url = settings.home, settings.worker.database_url
    with closing(Database(Postgres(url, settings.worker.database_key) if url else Sqlite(home))) as database:
        try:
            await _upgrade(database, None if url else home)
        except DatabaseAway as error:
            raise StateError(f"PostgreSQL cannot be reached: {str(error.__cause__).splitlines()[0]}") from None
        if not url:
            yield database
            return
        await database.write(_check_key)
        if await asyncio.to_thread(_has_own_store, home):
            await _move(settings, database)
        shared_stores[home] = SharedTokenStore(database)
        try:
            yield database
        finally:
            shared_stores.pop(home, None)


@asynccontextmanager
async def open_file(folder: Path, key: str) -> AsyncIterator[Database]:
    """A store that no worker uses, such as a backup's. With a `key`, its secrets are encrypted."""
    with closing(Database(Sqlite(folder, key))) as database:
        await _upgrade(database, None)
        if key:
            await database.write(_check_key)
        yield database


async def _upgrade(database: Database, home: Path | None) -> None:
    """`home` has the files of format 1, if they are to be read."""

    def step(connection: Connection) -> bool:
        from plugbox.worker.store.migration import migrate

        database.kind.lock_schema(connection)
        return migrate(connection, home)

    if await database.read(_revision) != REVISION:
        while await database.write(step):
            pass


def _revision(connection: Connection) -> str | None:
    exists = inspect(connection).has_table("alembic_version")
    return connection.scalar(text("SELECT version_num FROM alembic_version")) if exists else None


def _check_key(connection: Connection) -> None:
    """With another key every sealed record would read as damaged."""
    if (found := connection.scalar(select(tables.key_check.c.sealed))) is None:
        connection.execute(tables.key_check.insert(), {"id": "", "sealed": _KEY_CHECK})
    elif found != _KEY_CHECK:
        raise StateError("PLUGBOX_WORKER__DATABASE_KEY is not the key that this database was first used with.")


def _has_own_store(home: Path) -> bool:
    if any(any(home.glob(name)) for name in (FILE, "harnesses.sqlite", "sessions/*/turns")):
        return True
    return any(path.read_bytes().startswith(b'{"format":1') for path in home.glob("sessions/*/configuration.json"))


async def _move(settings: Settings, target: Database) -> None:
    """The file stays, under another name."""
    home = settings.home
    with closing(Database(Sqlite(home))) as own:
        await _upgrade(own, home)
        try:
            await fill(target, own, settings)
        except NotEmpty:
            raise StateError(
                f"Both PostgreSQL and {home / FILE} hold records. Name an empty database to move the file's "
                "content there, or move the file away to go on without it."
            ) from None
    (home / FILE).rename(home / f"{FILE}.moved")
    log.info("store_moved", kept=str(home / f"{FILE}.moved"))
