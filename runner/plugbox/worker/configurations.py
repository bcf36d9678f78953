"""Stores each session's configuration, so that it outlasts a stop and a restart.

Packages are named by digest. The credentials of the configuration's own remote servers are stored with it, where no
sandbox and no checkpoint reaches.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import msgspec
from sqlalchemy import select

from plugbox.errors import ConfigurationLost, DamagedRecord, InvalidInput, PlugboxError, PluginInvalid
from plugbox.plugins.configuration.composition import Composition, compose
from plugbox.plugins.configuration.parsing import parse_configuration
from plugbox.sessions.session import Session
from plugbox.settings import Limits
from plugbox.tasks import uninterrupted
from plugbox.worker.harnesses import Harnesses
from plugbox.worker.logins import Owner
from plugbox.worker.packages import Packages
from plugbox.worker.session_rows import SessionRows
from plugbox.worker.store.tables import sessions
from plugbox.worker.stored import Stored


class Effective(NamedTuple):
    """A configuration in the form that is stored, and in the form that a session runs."""

    stored: Stored
    composition: Composition


@dataclass
class Known:
    """What the worker has in memory of a session's configuration."""

    effective: Effective
    #: Why the configuration that the session had cannot be read. It runs no server and no command until it gets one.
    lost: ConfigurationLost | None = None
    #: Whether the database has it.
    saved: bool = False
    #: `Harnesses.changes` when its harness was last read.
    harness_changes: int = -1


class Configurations:
    """Loads, applies and stores the configurations of one principal's sessions."""

    def __init__(self, rows: SessionRows, harnesses: Harnesses, limits: Limits, store: Packages) -> None:
        self._rows, self._harnesses, self._limits, self._store = rows, harnesses, limits, store
        self._known: WeakKeyDictionary[Session, Known] = WeakKeyDictionary()
        self._saving: WeakKeyDictionary[Session, asyncio.Lock] = WeakKeyDictionary()

    async def parse(self, value: dict[str, object]) -> Effective:
        """A request's configuration, or that of the harness which it names."""

        def parse() -> Effective:
            configuration = parse_configuration(value, limits=self._limits, store=self._store, strict=False)
            return Effective(Stored.of(configuration), compose(configuration))

        if (harness := value.get("harness")) is None:
            return await asyncio.to_thread(parse)
        if len(value) > 1:
            raise InvalidInput("Give a harness's id alone, or a configuration without one.", param="harness")
        return await self.load((await self._harnesses.get(str(harness))).configuration)

    async def load(self, stored: Stored, session: Session | None = None) -> Effective:
        """Load its packages, unless `session` has just this configuration."""
        if session and (known := self._known.get(session)) and known.effective.stored == stored:
            return known.effective
        return Effective(stored, await asyncio.to_thread(lambda: compose(stored.load(self._limits, self._store))))

    async def recall(self, session: Session) -> Known:
        """Give a session that the runner had forgotten its last configuration again. This starts no sandbox."""
        if session not in self._known:
            known = await self._read(session)
            first = self._known.setdefault(session, known) is known
            if first and known.saved and not session.plan:
                session.login_owners = login_owners(session, known.effective.stored)
                session.recall(known.effective.composition)
        return self._known[session]

    async def enforce(self, session: Session) -> None:
        """Make sure that the session runs with all its restrictions, before a tool call or a command.

        It takes over a change of its harness. A turn keeps its configuration, so until that ends this may refuse.
        """
        known, changes = await self.recall(session), self._harnesses.changes
        if known.lost:
            raise known.lost.with_traceback(None)
        if (old := known.effective.stored).harness and (known.harness_changes != changes or self._rows.database.shared):
            harness = await self._harnesses.find(old.harness)
            if harness and (new := harness.configuration) != old:
                if session.claimed and {*new.disabled_tools} <= {*old.disabled_tools} and new.network == old.network:
                    return
                effective = await self.load(new)
                if self._known[session] is not known:  # Another request has configured it meanwhile.
                    await self.enforce(session)
                    return
                await self.apply(session, effective)
            known.harness_changes = changes

    async def forget(self, session: Session, *, lost: bool) -> None:
        """Drop the configuration of a stopped session that has been with another worker."""
        if lost:
            update = sessions.update().filter_by(id=session.id).values(configuration=None, lost=True)
            await self._rows.write(session.id, lambda connection: connection.execute(update))
        self._known.pop(session, None)
        session.recall(None)

    async def apply(self, session: Session, effective: Effective) -> None:
        """During a turn, only the configuration that the session has already is accepted."""
        async with self.applying(session, effective) as composition:
            if not session.claimed:
                await session.configure(composition)
            elif composition is not session.composition:
                raise session.turn_is_running()

    @asynccontextmanager
    async def applying(self, session: Session, effective: Effective) -> AsyncIterator[Composition]:
        """Store the configuration if the block gives the session what this yields, even if it then fails."""
        if (known := self._known.get(session)) and known.effective.stored == effective.stored:
            effective = known.effective
        earlier_owners = session.login_owners
        if not session.claimed:
            session.login_owners = login_owners(session, effective.stored)
        try:
            yield effective.composition
        finally:
            if session.composition is not effective.composition or session.retired:
                session.login_owners = earlier_owners
            else:
                await uninterrupted(self._save(session, effective))

    async def _save(self, session: Session, effective: Effective) -> None:
        document = msgspec.json.encode(effective.stored)
        update = sessions.update().filter_by(id=session.id).values(configuration=document, lost=False)
        async with self._saving.setdefault(session, asyncio.Lock()):  # So that the last one applied is the one kept.
            known = self._known.get(session)
            if known and known.effective is effective and known.saved and self._rows.exist(session.id):
                return
            await self._store.share(effective.stored.digests)
            await self._rows.write(session.id, lambda connection: connection.execute(update))
            self._known[session] = Known(effective, saved=True)
        if known and known.effective.stored.mcp_servers:  # They may have had credentials.
            await self._rows.database.erase_deleted()

    async def _read(self, session: Session) -> Known:
        empty = Effective(Stored(), Composition())
        if not self._rows.exist(session.id):
            return Known(empty)
        rows = await self._rows.database.rows(select(sessions).filter_by(id=session.id))
        try:
            if rows[0].lost if rows else not self._rows.database.shared:
                raise DamagedRecord("It stayed with another worker.")
            if not rows or rows[0].configuration is None:
                return Known(empty)
            stored = msgspec.json.decode(rows[0].configuration, type=Stored)
            harness = await self._harnesses.find(stored.harness) if stored.harness else None
            return Known(await self.load(harness.configuration if harness else stored), saved=True)
        except (msgspec.DecodeError, UnicodeError, DamagedRecord, PluginInvalid, InvalidInput) as error:
            cause = error.message if isinstance(error, PlugboxError) else "Its record is damaged."
        session.log.warning("configuration_lost", cause=cause)
        message = f"Session `{session.id}` has its data, but not its configuration. {cause}"
        return Known(empty, ConfigurationLost(f"{message} Send the configuration again, with PUT or in a turn."))


def login_owners(session: Session, stored: Stored) -> tuple[str, ...]:
    """Whose logins the session's remote servers use: its own, and else those of its harness."""
    harness = [Owner("harness", session.principal, stored.harness)] if stored.harness else []
    return tuple(map(str, [Owner.of_session(session.id), *harness]))
