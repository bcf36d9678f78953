"""All that a service keeps between requests."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from sqlalchemy import select

from plugbox.errors import SessionNotFound
from plugbox.gate.oauth.stored import shared_stores
from plugbox.sessions.records import principal_of
from plugbox.sessions.runner import Runner
from plugbox.worker.background import Start, background
from plugbox.worker.installed_agents import InstalledAgents
from plugbox.worker.logins import Owner
from plugbox.worker.principals import Principal, Principals
from plugbox.worker.recorder import Recorder
from plugbox.worker.session_rows import SessionRows
from plugbox.worker.store.database import Database
from plugbox.worker.store.logins import SharedTokenStore
from plugbox.worker.store.opening import open_database
from plugbox.worker.store.tables import harnesses
from plugbox.worker.tasks.sessions import TaskSessions
from plugbox.worker.tenant import Tenant, session_id_of


class Worker:
    """The database, the running turns, and each principal's part. `open_worker` makes one."""

    def __init__(self, runner: Runner, database: Database, start: Start) -> None:
        self.runner, self.settings, self.database, self.start = runner, runner.settings, database, start
        self.rows = SessionRows(database, self.settings)
        self.principals = Principals(database)
        self.turns = Recorder(self.settings, self.rows, start)
        self.task_sessions = TaskSessions(self.rows, self.turns)
        self.agents = InstalledAgents(runner)
        #: Each is called with the id of a session that is about to be removed or replaced.
        self.on_leaving: list[Callable[[str], None]] = []
        self._tenants: dict[str, Tenant] = {}

    def tenant(self, principal: Principal) -> Tenant:
        """The principal's part, with the limits that it has now."""
        if not (tenant := self._tenants.get(principal.name)):
            tenant = self._tenants[principal.name] = Tenant(principal, self.runner, self.rows, self.turns)
        tenant.principal = principal
        return tenant

    def tenant_named(self, name: str) -> Tenant:
        """A principal's part, for work that none of its limits bears on."""
        return self._tenants.get(name) or self.tenant(Principal(name))

    async def take_over(self, session_id: str) -> None:
        """Drop what is in memory of a stopped session that has been with a worker of another state folder."""
        session, principal = self.runner.session(session_id), principal_of(session_id)
        lost = not self.database.shared and await self.runner.registry.find(session_id) is not None
        if not self.database.shared:
            await self.rows.delete(session_id)
        await self.tenant_named(principal).configurations.forget(session, lost=lost)

    async def has(self, owner: Owner) -> bool:
        """Whether the session or harness still exists."""
        if owner.kind == "session":
            return await self.runner.registry.find(session_id_of(owner.principal, owner.id)) is not None
        return bool(await self.database.rows(select(harnesses.c.id).filter_by(principal=owner.principal, id=owner.id)))

    async def leave(self, session_id: str) -> None:
        """End the session's turn, and disconnect its clients."""
        await self.turns.cancel_all(session_id)
        for disconnect in self.on_leaving:
            disconnect(session_id)

    async def remove(self, session_id: str) -> None:
        """Cancel the session's turn, and delete all its data. Raises `SessionNotFound`."""
        await self.leave(session_id)
        try:
            await self.runner.remove(session_id)
        except SessionNotFound:  # It may have had only turns that were refused.
            await self.rows.delete(session_id)
            raise
        await self.rows.delete(session_id)


@asynccontextmanager
async def open_worker(runner: Runner) -> AsyncIterator[Worker]:
    async with open_database(runner.settings) as database, background() as start:
        worker = Worker(runner, database, start)
        if isinstance(logins := shared_stores.get(runner.settings.home), SharedTokenStore):
            start(logins.follow)
        try:
            yield worker
        finally:
            await worker.turns.aclose()
