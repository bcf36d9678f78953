"""Ties a session's rows in the database to its folder, which a command or a cluster may remove without the worker.

A marker file in the folder says that the rows are this session's. Without it they belong to an earlier session of
the same id, and are never read. An earlier Plugbox refuses the marker, and so cannot take the session as unconfigured.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace
from sqlalchemy import Connection, select

from plugbox.errors import StateError
from plugbox.sessions.records import Registry, principal_of
from plugbox.settings import Settings
from plugbox.state import replacing
from plugbox.worker.logins import Owner
from plugbox.worker.store.database import FILE, Database, open_database
from plugbox.worker.store.tables import sessions

T = TypeVar("T")
_MARKER = "configuration.json"


class SessionRows:
    """Makes, checks and deletes the row on which all of a session's others hang."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self.database, self._settings, self._registry = database, settings, Registry(settings.home)
        #: Each is called with the id of a session whose rows start afresh.
        self.on_new: list[Callable[[str], None]] = []

    def exist(self, session_id: str) -> bool:
        return (self._registry.folder(session_id) / _MARKER).exists()

    async def write(self, session_id: str, work: Callable[[Connection], T]) -> T:
        """Run `work` in a transaction in which the session has its row."""
        row = sessions.c.id == session_id

        def start_afresh(connection: Connection) -> None:
            if not self.exist(session_id):
                connection.execute(sessions.delete().where(row))

        def run(connection: Connection) -> T:
            marked = self.exist(session_id)
            if not connection.scalar(select(sessions.c.id).where(row)):
                connection.execute(
                    sessions.insert(), {"id": session_id, "principal": principal_of(session_id), "lost": marked}
                )
            result = work(connection)
            if not marked:
                with replacing(self._registry.make_folder(session_id) / _MARKER) as marker:
                    marker.write(b'{"format": 2, "value": null}')
            return result

        if not self.exist(session_id):  # This is committed first, so that no failure leaves a marker on old rows.
            for forget in self.on_new:
                forget(session_id)
            await self.database.write(start_afresh)
        return await self.database.write(run)

    async def delete(self, session_id: str) -> None:
        """Delete its rows and logins. On a full disk the rows stay, out of reach, until `delete_orphans`."""
        (self._registry.folder(session_id) / _MARKER).unlink(missing_ok=True)
        with suppress(StateError):
            await self._delete_unmarked([session_id])

    async def delete_orphans(self) -> None:
        """Delete the rows of each session that was removed without this worker."""

        def find(connection: Connection) -> list[str]:
            return [name for name in connection.scalars(select(sessions.c.id)) if not self.exist(name)]

        await self._delete_unmarked(await self.database.read(find))

    async def _delete_unmarked(self, session_ids: list[str]) -> None:
        def delete(connection: Connection) -> int:
            gone = (sessions.delete().where(sessions.c.id == name) for name in session_ids if not self.exist(name))
            return sum(connection.execute(statement).rowcount for statement in gone)

        for name in (name for name in session_ids if not self.exist(name)):
            await Owner.of_session(name).logins(self._settings).delete_all()
        count = await self.database.write(delete) if session_ids else 0
        if count:
            await self.database.erase_deleted()


async def delete_removed(home: Path) -> None:
    """Delete what a worker keeps of the sessions that a command has just removed."""
    if (home / FILE).exists():
        async with open_database(home) as database:
            await SessionRows(database, replace(Settings.load(), home=home)).delete_orphans()
