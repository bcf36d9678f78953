"""Opens the database, brings it to this version, and runs reads and writes off the event loop."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Engine, Executable, Row, create_engine, event, inspect, text
from sqlalchemy.exc import DBAPIError

from plugbox.errors import StateError
from plugbox.state import private_folder, using_state

T = TypeVar("T")
FILE = "worker.sqlite"
#: The newest of `versions/`. Knowing it spares most starts the import of Alembic.
REVISION = "3"


class Database:
    """Each call is one transaction. Writes run one at a time, in the order of their calls. See `open_database`."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._reader = _engine(home / FILE, "BEGIN", "FULL")
        self._synced = _engine(home / FILE, "BEGIN IMMEDIATE", "FULL")
        self._unsynced = _engine(home / FILE, "BEGIN IMMEDIATE", "NORMAL")
        self._writer = ThreadPoolExecutor(1, "plugbox-store")

    async def read(self, work: Callable[[Connection], T]) -> T:
        return await asyncio.to_thread(_transact, self._reader, work)

    async def rows(self, query: Executable) -> list[Row[Any]]:
        return await self.read(lambda connection: list(connection.execute(query)))

    async def write(self, work: Callable[[Connection], T], *, synced: bool = True) -> T:
        """A write that is not `synced` outlasts a kill, but a power cut only once a synced one has followed it."""
        return await self._on_writer(_transact, self._synced if synced else self._unsynced, work)

    async def change(self, statement: Executable) -> int:
        """Run one statement, and return how many rows it changed."""
        return await self.write(lambda connection: connection.execute(statement).rowcount)

    async def erase_deleted(self) -> None:
        """Empty SQLite's write-ahead log, which still holds what was deleted or replaced."""

        def checkpoint() -> None:
            with suppress(sqlite3.Error), self._synced.connect() as connection:
                connection.connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)")

        await self._on_writer(checkpoint)

    async def upgrade(self) -> None:
        with using_state():
            if not (path := private_folder(self._home) / FILE).exists():
                path.touch(0o600)  # It holds credentials. SQLite gives its other files the same mode.
        if await self.read(_revision) != REVISION:
            from plugbox.worker.store.migration import migrate

            while await self.write(lambda connection: migrate(connection, self._home)):
                pass

    def close(self) -> None:
        self._writer.shutdown()
        for engine in self._reader, self._synced, self._unsynced:
            engine.dispose()

    async def _on_writer(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._writer, work, *arguments)


@asynccontextmanager
async def open_database(home: Path) -> AsyncIterator[Database]:
    """The database of a state folder. It is made or migrated first, if need be."""
    database = Database(home)
    try:
        await database.upgrade()
        yield database
    finally:
        database.close()


def _revision(connection: Connection) -> str | None:
    exists = inspect(connection).has_table("alembic_version")
    return connection.scalar(text("SELECT version_num FROM alembic_version")) if exists else None


def _transact(engine: Engine, work: Callable[[Connection], T]) -> T:
    with _explaining(), engine.begin() as connection:
        return work(connection)


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        with using_state():
            yield
    except DBAPIError as error:
        raise StateError(f"The worker's database, {FILE}, cannot be used: {error.orig}.") from error.orig


def _engine(path: Path, begin: str, synchronous: str) -> Engine:
    """All that is particular to SQLite."""
    url = URL.create("sqlite", database=str(path))
    engine = create_engine(url, connect_args={"timeout": 30, "isolation_level": None}, hide_parameters=True)
    pragmas = "journal_mode = WAL", f"synchronous = {synchronous}", "foreign_keys = ON", "secure_delete = ON"

    @event.listens_for(engine, "connect")
    def set_up(connection: sqlite3.Connection, _: object) -> None:
        if not connection.execute("PRAGMA page_count").fetchone()[0]:
            connection.execute("PRAGMA auto_vacuum = FULL")  # So that deleting gives the space back.
        for pragma in pragmas:
            connection.execute(f"PRAGMA {pragma}")

    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(begin))
    return engine
