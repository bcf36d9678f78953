"""A runner's prepared installs: finds them, makes each once, shows them to sandboxes and keeps them fresh."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from plugbox.errors import PlugboxError, SessionBusy
from plugbox.locks import FileLock
from plugbox.log import log
from plugbox.plugins.configuration.composition import NetworkRequest
from plugbox.sandbox import installs
from plugbox.sandbox.backend import Backend, Install
from plugbox.sandbox.sandbox import Sandbox
from plugbox.servers.installs.store import DAY, InstallRecord, InstallStore, key_of
from plugbox.state import using_state
from plugbox.tasks import Tasks
from plugbox.tracing import span

if TYPE_CHECKING:
    from plugbox.servers.installs.clean import CleanSandboxes
    from plugbox.servers.installs.request import InstallRequest

#: Background work waits this long, so that it takes no CPU from a start, and a short command never begins it.
BACKGROUND_SECONDS = 3.0
#: An install may take this many times `server_start_seconds`.
_PATIENCE = 5


class Reviewed(Struct, frozen=True):
    """What a lock file allows one server."""

    #: As `Recipe.pins`.
    pins: str | None
    #: The definition of each tool by name. None while the lock file is being made.
    tools: dict[str, Any] | None = None

    def approves(self, definition: Raw) -> bool:
        tool = msgspec.json.decode(definition)
        return bool((self.tools or {}).get(tool["name"]) == tool)


class Installs:
    """Finds, makes and shows one runner's installs. Runners on the same state folder share what it makes."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.settings = backend, backend.settings
        self.store = InstallStore(self.settings.home, self.settings.sandbox)
        #: By server name, for a runner that is held to a lock file.
        self.reviewed: dict[str, Reviewed] = {}
        self._tasks = Tasks()
        #: The installs in the making, and the background work that waits or runs.
        self._making: dict[str, asyncio.Task[InstallRecord | PlugboxError]] = {}
        self._background: set[str] = set()
        #: Background work leaves most clean sandboxes to the installs that sessions wait for.
        self._background_room = asyncio.Semaphore(2)
        #: By install: the lock that keeps it from collection, and the sandboxes that have it.
        self._held: dict[str, tuple[FileLock, set[Sandbox]]] = {}
        #: What each sandbox has, by key. It keeps that for life, whatever a refresh brings.
        self._shown: dict[Sandbox, dict[str, InstallRecord]] = {}

    @cached_property
    def clean(self) -> CleanSandboxes:
        from plugbox.servers.installs.clean import CleanSandboxes

        return CleanSandboxes(self.backend, self.store)

    def approver(self, server: str) -> Callable[[Raw], bool] | None:
        """The test that each of a server's tools must pass, if there is one."""
        return reviewed.approves if (reviewed := self.reviewed.get(server)) and reviewed.tools is not None else None

    def is_offline(self, network: NetworkRequest | None) -> bool:
        return "none" in (self.settings.network.policy, network and network.policy)

    async def find(self, request: InstallRequest, network: NetworkRequest | None) -> InstallRecord | None:
        """The record for a request, if there is one. This starts nothing."""
        with using_state():
            return self._find(await self._keys(request, network))

    async def make(
        self, request: InstallRequest, network: NetworkRequest | None, outdated: InstallRecord | None = None
    ) -> InstallRecord:
        """Install, unless another has by now replaced `outdated`. All who ask meanwhile get the same outcome."""
        keys = await self._keys(request, network)
        if not (task := self._making.get(keys[-1])) or task.done():
            task = self._making[keys[-1]] = self._tasks.start(self._make(request, network, keys, outdated))
            task.add_done_callback(lambda done: self._making.get(keys[-1]) is done and self._making.pop(keys[-1]))
        if isinstance(outcome := await asyncio.shield(task), PlugboxError):
            raise outcome
        return outcome

    async def shown(self, sandbox: Sandbox, request: InstallRequest) -> InstallRecord | None:
        """The install that this sandbox has already had for the request."""
        return self._shown.get(sandbox, {}).get((await self._keys(request, None))[0])

    async def show(self, sandbox: Sandbox, request: InstallRequest, record: InstallRecord) -> Install | None:
        """Give a sandbox its view of an install. None if that is gone.

        Where another command of the session still runs an earlier install, this sandbox gets that one too. If it
        runs a different version, this raises `SessionBusy`.
        """
        busy = None
        for install in (request.install(each) for each in (record.id, *record.earlier) if each):
            try:
                if self._hold(sandbox, install.id) and await installs.show(self.backend, sandbox, install):
                    self._shown[sandbox][(await self._keys(request, None))[0]] = replace(record, id=install.id)
                    return install
            except SessionBusy as error:
                busy = error
            if not busy:
                return None
        raise busy or AssertionError("the record has no install")

    def is_stale(self, request: InstallRequest, record: InstallRecord) -> bool:
        return not (request.recipe.pinned and record.id) and time.time() - record.checked > DAY

    def in_background(self, work: str, start: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """Do some work soon, unless any runner has begun the work of that name within a day."""

        async def run() -> None:
            try:
                await asyncio.sleep(BACKGROUND_SECONDS)
                async with self._background_room:
                    if self.store.is_due(work):
                        self.store.note_try(work)
                        await start()
            except (PlugboxError, OSError) as error:
                log.info("background_work_failed", reason=str(error))
            finally:
                self._background.discard(work)

        if work not in self._background and self.store.is_due(work):
            self._background.add(work)
            self._tasks.start(run())

    async def collect(self) -> None:
        """Clear up after killed installs, and soon, if a day has passed, remove those that are unused."""
        with suppress(OSError):
            if self.store.drafts.is_dir():
                self.in_background("collection", self.collect_unused)
                if any(self.store.drafts.iterdir()):
                    from plugbox.servers.installs.collection import collect_drafts

                    await collect_drafts(self.backend, self.store)

    async def collect_unused(self, *, at_once: bool = False) -> int:
        """With `at_once`, remove every install that no sandbox has now. This returns how many went."""
        from plugbox.servers.installs.collection import UNUSED_SECONDS, collect_unused

        return await collect_unused(self.backend, self.store, 0 if at_once else UNUSED_SECONDS)

    async def aclose(self) -> None:
        await self._tasks.aclose()
        for sandbox in list(self._shown):
            self._release(sandbox)
        if "clean" in vars(self):
            await self.clean.aclose()

    @asynccontextmanager
    async def time_limit(self) -> AsyncIterator[None]:
        from plugbox.errors import InstallFailed

        try:
            async with asyncio.timeout(seconds := _PATIENCE * self.settings.limits.server_start_seconds):
                yield
        except TimeoutError:
            limit = f"{seconds:g} s ({_PATIENCE} x server_start_seconds)"
            raise InstallFailed(f"its install was not done within {limit}.") from None

    async def _keys(self, request: InstallRequest, network: NetworkRequest | None) -> list[str]:
        """The key under which all sessions find an install, then any for those with this narrower network alone."""
        indexes = self.settings.network.npm_registry, self.settings.network.python_index
        key = key_of(request.plugin.name, request.name, request.recipe, indexes, await self.backend.toolchain())
        return [key, key_of(key, network)] if network else [key]

    def _find(self, keys: list[str]) -> InstallRecord | None:
        records = filter(None, map(self.store.record, keys))
        usable = [record for record in records if not record.id or self.store.touch(record.id)]
        return max(usable, key=lambda record: record.checked, default=None)

    async def _make(
        self, request: InstallRequest, network: NetworkRequest | None, keys: list[str], outdated: InstallRecord | None
    ) -> InstallRecord | PlugboxError:
        """A failure is returned, since nobody may be left to take it."""
        from plugbox.errors import InstallFailed
        from plugbox.servers.installs.building import Build

        try:
            async with self.time_limit(), self.store.alone(keys[0]):
                if (found := self._find(keys)) and found != outdated:
                    return found
                if self.is_offline(network):
                    raise InstallFailed(
                        "it is not installed, and the network policy is none. Run `plugbox prepare` with a network.",
                        refused=True,
                    )
                async with self.clean.open(network) as clean:
                    with span(
                        "install", {"plugbox.plugin": request.plugin.name, "plugbox.installer": request.recipe.kind}
                    ):
                        record = await (build := Build(clean, request)).run()
                    # A configuration could cripple an install through its own policy, and must not do that for others.
                    key = keys[-1] if build.was_refused else keys[0]
                    if (old := self.store.record(key)) and old.id and self.store.touch(old.id):
                        if old.fingerprint == record.fingerprint:
                            record = replace(old, checked=record.checked)
                        else:
                            record = replace(record, earlier=(old.id, *old.earlier)[:8])
                    if record.id == build.install.id:
                        await installs.keep(self.backend, clean.sandbox, build.install)
                    self.store.publish(key, record)
        except OSError as error:
            return InstallFailed(f"its install cannot be recorded in the state folder: {error.strerror}.")
        except PlugboxError as error:
            return error
        log.info("install_prepared", plugin=request.plugin.name, name=request.name, not_shared=record.reason)
        self.in_background("collection", self.collect_unused)
        return record

    def _hold(self, sandbox: Sandbox, install: str) -> bool:
        if install not in self._held:
            if not (lock := FileLock.take(self.store.kept / install, shared=True, create=False)):
                return False
            self._held[install] = lock, set()
        self._held[install][1].add(sandbox)
        if sandbox not in self._shown:
            self._shown[sandbox] = {}
            self._tasks.start(self._release_at_end(sandbox))
        return True

    async def _release_at_end(self, sandbox: Sandbox) -> None:
        await sandbox.ended()
        self._release(sandbox)

    def _release(self, sandbox: Sandbox) -> None:
        del self._shown[sandbox]
        for install, (lock, sandboxes) in list(self._held.items()):
            sandboxes.discard(sandbox)
            if not sandboxes:
                del self._held[install]
                lock.release()
