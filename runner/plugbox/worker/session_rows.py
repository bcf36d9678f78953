"""Ties a session's rows in the database to its folder, which a command or a cluster may remove without the worker.

A marker file in the folder says that the rows are this session's. Without it they belong to an earlier session of
the same id, and are never read. An earlier Plugbox refuses the marker, and so cannot take the session as unconfigured.
A shared database needs no marker, since its rows must serve workers that have other folders.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from sqlalchemy import Connection, select

from plugbox.errors import StateError
from plugbox.sessions.records import Registry, principal_of
from plugbox.settings import Settings
from plugbox.state import replacing
from plugbox.worker.logins import Owner
from plugbox.worker.store.database import Database
from plugbox.worker.store.opening import open_database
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
        """False if any rows that the session has are those of an earlier one."""
        return self.database.shared or (self._registry.folder(session_id) / _MARKER).exists()

    async def write(self, session_id: str, work: Callable[[Connection], T]) -> T:
        """Run `work` in a transaction in which the session has its row."""
        row = sessions.c.id == session_id

        def start_afresh(connection: Connection) -> None:
            if not self.exist(session_id):
                connection.execute(sessions.delete().where(row))

        def run(connection: Connection) -> T:
            lost = (marked := self.exist(session_id)) and not self.database.shared
            if not connection.scalar(select(sessions.c.id).where(row)):
                connection.execute(
                    sessions.insert(), {"id": session_id, "principal": principal_of(session_id), "lost": lost}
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
            await self._delete(session_id)

    async def delete_orphans(self) -> None:
        """Delete the rows and logins of each session that was removed without this worker."""

        def find(connection: Connection) -> list[str]:
            return [name for name in connection.scalars(select(sessions.c.id)) if not self.exist(name)]

        for session_id in [] if self.database.shared else await self.database.read(find):
            await self._delete(session_id)

    async def _delete(self, session_id: str) -> None:
        def is_gone() -> bool:  # Else a new session has taken the id meanwhile.
            return self.database.shared or not self.exist(session_id)

        def delete(connection: Connection) -> int:
            return connection.execute(sessions.delete().filter_by(id=session_id)).rowcount if is_gone() else 0

        if is_gone():
            await Owner.of_session(session_id).logins(self._settings).delete_all()
        if await self.database.write(delete):
            await self.database.erase_deleted()


async def delete_sessions(settings: Settings, session_ids: Iterable[str]) -> None:
    """Delete what a worker keeps of the sessions that a command has just removed."""
    async with open_database(settings) as database:
        for session_id in session_ids:
            await SessionRows(database, settings).delete(session_id)
