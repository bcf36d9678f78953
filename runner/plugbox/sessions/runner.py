"""The library's entry point."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self
from weakref import WeakValueDictionary

from msgspec.structs import replace

from plugbox.errors import PlugboxError, SessionNotFound
from plugbox.log import configure
from plugbox.sandbox.backend import Backend, Workspace, open_backend
from plugbox.sessions.capacity import Capacity
from plugbox.sessions.plan import Plan, checked_workspace
from plugbox.sessions.provisioner import Provisioner
from plugbox.sessions.records import Record, Registry, principal_of
from plugbox.sessions.session import Session
from plugbox.settings import Settings
from plugbox.tasks import Tasks, uninterrupted

if TYPE_CHECKING:
    from plugbox.servers.installs.installs import Installs
    from plugbox.sessions.plan import Configurable


class Runner:
    """Opens sessions. Use it with `async with`: leaving the block stops every sandbox, and keeps all data.

    With `exclusive`, as in a worker, no other process may use a session while its sandbox runs here.
    Without `keep_plans`, a stopped session's plan goes with its handle: the caller stores it, for `Session.recall`.
    """

    def __init__(self, settings: Settings | None = None, *, exclusive: bool = False, keep_plans: bool = True) -> None:
        self.settings = settings or Settings.load()
        if self.settings.log_level:
            configure(self.settings.log_level)
        backend = open_backend(self.settings)
        self.registry = _registry_of(backend)
        self._provisioner = Provisioner(backend, self.registry, exclusive=exclusive)
        self._capacity = Capacity(self.settings.max_sessions)
        self._plans: dict[str, Plan] | None = {} if keep_plans else None
        # Of a stopped session that nobody holds, only the plan stays in memory.
        self._sessions: WeakValueDictionary[str, Session] = WeakValueDictionary()
        self._tasks = Tasks()
        self._collecting: asyncio.Task[None] | None = None
        self._open = False

    async def __aenter__(self) -> Self:
        self._open = True
        self._collecting = self._tasks.start(self._provisioner.collect())
        self._provisioner.pool.refill()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False
        await uninterrupted(self._close())

    async def _close(self) -> None:
        try:
            await asyncio.gather(*(s.retire("was closed with its runner") for s in self._sessions.values()))
            if self._collecting:
                await asyncio.wait([self._collecting], timeout=10)
        finally:
            await self._tasks.aclose()
            await self._provisioner.aclose()

    @property
    def running(self) -> int:
        """How many sessions have a sandbox now."""
        return len(self._capacity.members)

    @property
    def starts_quickly(self) -> bool:
        """Whether a sandbox is up about as soon as a configuration has loaded."""
        return self._provisioner.starts_without_plan and not self._provisioner.backend.clustered

    @property
    def running_ids(self) -> set[str]:
        return {session.id for session in self._sessions.values() if session.running}

    @property
    def installs(self) -> Installs:
        """The prepared installs that this runner's sessions share."""
        return self._provisioner.installs

    @property
    def spares(self) -> tuple[int, int]:
        """How many spare sandboxes are empty, and how many have a plan's servers running."""
        return self._provisioner.pool.spares

    async def warmed(self) -> None:
        """Wait until the warm pool is full, or has failed to fill."""
        await self._provisioner.pool.warmed()

    async def open(
        self,
        session_id: str,
        configuration: Configurable | None = None,
        *,
        workspace: Workspace | Path | str | None = None,
        start: Collection[str] | None = None,
        wait: bool = True,
        login_owners: Sequence[str] | None = None,
    ) -> Session:
        """Make or continue a session, and give it this configuration and workspace in place of any earlier ones.

        `start` names the only servers to start. With `wait`, each is ready or has failed on return.
        `login_owners` says whose stored logins the remote servers may use; unset, that stays as it was.
        """
        if configuration is None:
            from plugbox.plugins.configuration.composition import Composition

            configuration = Composition()
        session = self.session(session_id)
        if session.claimed:
            raise session.turn_is_running()
        await session.replan(configuration, checked_workspace(workspace), start, login_owners)
        if wait:
            await session.settled()
        return session

    def session(self, session_id: str) -> Session:
        """A handle, with nothing started or stored yet. Its first use makes the session if it is new."""
        if not self._open:
            raise PlugboxError("The runner is not open; use it with `async with Runner() as runner`.")
        if not (session := self._sessions.get(session_id)):
            session = self._sessions[session_id] = Session(session_id, self._provisioner, self._capacity, self._plans)
        return session

    async def get(self, session_id: str) -> Session:
        """A session that exists, as it is. Raises `SessionNotFound`."""
        session = self._sessions.get(session_id)
        if not (session and session.running) and not await self.registry.find(session_id):
            raise SessionNotFound(f"There is no session `{session_id}`.")
        return self.session(session_id)

    async def sessions(self, principal: str | None = None) -> list[Record]:
        """Return the record of every session, or of one tenant's."""
        records = await (
            self.registry.of_tenant(principal)
            if principal and not self._provisioner.backend.clustered
            else self.registry.all()
        )
        return [it for it in records if principal is None or principal_of(it.id) == principal]

    async def remove(self, session_id: str) -> None:
        """End a session, and delete all its data. A folder given as its workspace is not touched."""
        if session := self._sessions.pop(session_id, None):
            await session.retire("was removed")
        if self._plans:
            self._plans.pop(session_id, None)
        await self._provisioner.remove(session_id)

    async def remove_plugin_data(self, name: str, source: str | None = None) -> list[str]:
        """Delete one plugin's PLUGIN_DATA in every session, on every back end that holds some of it.

        With `source`, a session is left alone if the name belongs to another source there. Those are returned.
        """
        from plugbox.sessions.bindings import Bindings

        others = []
        for record in await self.sessions():
            if other := Bindings.read(self.registry.folder(record.id)).other_owner(name, source, self.settings.home):
                others.append(other)
                continue
            for backend in record.backends:
                if backend == self.settings.sandbox:
                    await self._remove_plugin_data(record.id, name)
                else:
                    async with Runner(replace(self.settings, sandbox=backend, pool_size=0)) as elsewhere:
                        await elsewhere._remove_plugin_data(record.id, name)
        return sorted(set(others))

    async def _remove_plugin_data(self, session_id: str, name: str) -> None:
        session = self.session(session_id)
        was_running = session.running
        await session.remove_plugin_data(name)
        if not was_running:
            await session.stop()


def _registry_of(backend: Backend) -> Registry:
    """Storage that other machines can reach is recorded where they can read it."""
    if not backend.clustered:
        return Registry(backend.settings.home)
    from plugbox.sandbox.kubernetes.backend import KubernetesBackend
    from plugbox.sessions.cluster.registry import ClusterRegistry

    assert isinstance(backend, KubernetesBackend)
    return ClusterRegistry(backend)
