"""All that is particular to SQLite or to PostgreSQL."""

import sqlite3
from contextlib import suppress
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, create_engine, event, func, make_url, select
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError

from plugbox.errors import DatabaseAway, InvalidInput, PlugboxError, StateError
from plugbox.log import log
from plugbox.state import private_folder, using_state
from plugbox.worker.store.columns import seal_with

FILE = "worker.sqlite"
_KEY_CHARACTERS = 32
#: The number of the advisory lock under which PostgreSQL's schema changes.
_SCHEMA_LOCK = int.from_bytes(b"plugbox")


class Sqlite:
    """A file of the state folder. It has one writer at a time. Only a backup's has a key."""

    shared, writers = False, 1

    def __init__(self, home: Path, key: str = "") -> None:
        with using_state():
            if not (path := private_folder(home) / FILE).exists():
                path.touch(0o600)  # It holds credentials. SQLite gives its other files the same mode.
        self.reader = self._engine(path, "BEGIN", "FULL")
        self.synced = self._engine(path, "BEGIN IMMEDIATE", "FULL")
        self.unsynced = self._engine(path, "BEGIN IMMEDIATE", "NORMAL")
        self.snapshot, self.sealed = self.reader, bool(key)
        for engine in (self.reader, self.synced, self.unsynced) if key else ():
            seal_with(engine, key.strip())

    def lock_schema(self, connection: Connection) -> None:
        """Each write has the whole file to itself already."""

    def erase_deleted(self) -> None:
        with suppress(sqlite3.Error), self.synced.connect() as connection:
            connection.connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def explain(self, error: DBAPIError) -> PlugboxError:
        return StateError(f"The worker's database, {FILE}, cannot be used: {error.orig}.")

    @staticmethod
    def _engine(path: Path, begin: str, synchronous: str) -> Engine:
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


class Postgres:
    """A server that several workers share. Every write is synced, since a crash of it does not stop their turns."""

    shared, sealed, writers = True, True, 6

    def __init__(self, url: str, key: str) -> None:
        try:
            address = make_url(url.strip())
        except (ArgumentError, ValueError):
            address = URL.create("")
        if address.drivername not in ("postgres", "postgresql"):
            raise InvalidInput("worker.database_url must be a URL that starts with postgresql://.")
        if len(key := key.strip()) < _KEY_CHARACTERS:
            raise InvalidInput(
                f"PostgreSQL needs PLUGBOX_WORKER__DATABASE_KEY, of {_KEY_CHARACTERS} random characters or more, to "
                "encrypt the secrets in it. Make one with `openssl rand -hex 32`, and give every worker the same."
            )
        # Without these, a server that is cut off would hold a request for minutes.
        patience = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "10"}
        address = address.set(drivername="postgresql+psycopg", query=patience | dict(address.query))
        try:
            engine = create_engine(address, pool_size=8, max_overflow=12, pool_pre_ping=True, hide_parameters=True)
        except ImportError:
            raise PlugboxError("PostgreSQL needs the extra: pip install 'plugbox[postgres]'.") from None
        seal_with(engine, key)
        self.reader = self.synced = self.unsynced = engine
        self.snapshot = engine.execution_options(isolation_level="REPEATABLE READ")

    def lock_schema(self, connection: Connection) -> None:
        connection.execute(select(func.pg_advisory_xact_lock(_SCHEMA_LOCK)))

    def erase_deleted(self) -> None:
        """The server does that when it vacuums, and the secrets are encrypted meanwhile."""

    def explain(self, error: DBAPIError) -> PlugboxError:
        cause = str(error.orig).partition("\n")[0]
        if isinstance(error, OperationalError) or error.connection_invalidated:
            log.warning("database_away", cause=cause)
            return DatabaseAway()
        return StateError(f"The worker's database cannot be used: {cause}.")
