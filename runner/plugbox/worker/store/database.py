"""Runs the store's reads and writes off the event loop, each as one transaction."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, Executable, Row
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from plugbox.errors import DatabaseAway
from plugbox.state import using_state
from plugbox.worker.store.engines import Postgres, Sqlite

T = TypeVar("T")


class Database:
    """The worker's store. `open_database` gives one that has this version's tables."""

    def __init__(self, kind: Sqlite | Postgres) -> None:
        #: `shared` says whether workers on other machines use it too, and `sealed` whether secrets are encrypted.
        self.kind, self.shared, self.sealed = kind, kind.shared, kind.sealed
        # Threads of their own, so that a database which is slow or away holds up nothing else.
        self._readers = ThreadPoolExecutor(8, "plugbox-store")
        self._writers = ThreadPoolExecutor(kind.writers, "plugbox-store")

    async def read(self, work: Callable[[Connection], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._readers, self.read_now, work)

    def read_now(self, work: Callable[[Connection], T]) -> T:
        """As `read`, for a caller that is on a thread already."""
        return self._transact(self.kind.reader, work)

    def read_snapshot(self, work: Callable[[Connection], T]) -> T:
        """As `read_now`, and all its queries see the same moment."""
        return self._transact(self.kind.snapshot, work)

    async def rows(self, query: Executable) -> list[Row[Any]]:
        return await self.read(lambda connection: list(connection.execute(query)))

    async def write(self, work: Callable[[Connection], T], *, synced: bool = True) -> T:
        """A write that is not `synced` outlasts a kill, but a power cut only once a synced one has followed it.

        `work` runs once more if it inserted a row that another transaction has just inserted.
        """

        def run_twice(connection: Connection) -> T:
            with suppress(IntegrityError):
                return work(connection)
            connection.rollback()
            return work(connection)

        engine = self.kind.synced if synced else self.kind.unsynced
        return await asyncio.get_running_loop().run_in_executor(self._writers, self._transact, engine, run_twice)

    async def change(self, statement: Executable) -> int:
        """Run one statement, and return how many rows it changed."""
        return await self.write(lambda connection: connection.execute(statement).rowcount)

    async def erase_deleted(self) -> None:
        """Leave nothing in the database's files of what was deleted or replaced."""
        await asyncio.get_running_loop().run_in_executor(self._writers, self.kind.erase_deleted)

    def close(self) -> None:
        for threads in self._readers, self._writers:
            threads.shutdown()
        for engine in self.kind.reader, self.kind.synced, self.kind.unsynced:
            engine.dispose()

    def _transact(self, engine: Engine, work: Callable[[Connection], T]) -> T:
        try:
            with using_state(), engine.connect() as connection:
                result = work(connection)
                connection.commit()
                return result
        except DBAPIError as error:
            raise self.kind.explain(error) from error.orig
        except PoolTimeout:
            raise DatabaseAway from None
