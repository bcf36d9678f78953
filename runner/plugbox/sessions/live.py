"""A session while its sandbox runs."""

from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from plugbox.errors import SandboxError, ServerNotFound
from plugbox.gate.gate import Gate
from plugbox.log import Log
from plugbox.plugins.configuration.composition import Composition
from plugbox.sandbox import layout
from plugbox.sandbox.guest import packages
from plugbox.sandbox.packages import write_packages
from plugbox.servers.set import ServerSet
from plugbox.sessions import placement
from plugbox.sessions.provisioner import Lease
from plugbox.sessions.records import LOGS
from plugbox.settings import Settings


class Live:
    def __init__(self, lease: Lease, settings: Settings, folder: Path, log: Log) -> None:
        self.sandbox, self.session_lock = lease.sandbox, lease.session_lock
        self.gate = Gate(settings, log)
        self.servers = ServerSet(self.sandbox, limits=settings.limits, gate=self.gate, logs=folder / LOGS, log=log)
        self._log = log
        self._placed: set[str] = set()
        #: Whether the storage is known to hold no package, and so none that is outdated.
        self._bare = lease.new

    async def begin(self) -> None:
        await self.sandbox.ready()
        if self.sandbox.unsettled:
            from plugbox.sessions.data.checkpoints import settle

            await settle(self.sandbox)
            self.sandbox.unsettled = False
        await self.gate.attach(self.sandbox)

    async def apply(self, composition: Composition, start: Collection[str] | None) -> None:
        """Write what is new of `composition`, and run the servers in `start`, or all of them."""
        running = _narrowed(composition, start)
        await self.gate.configure(composition)
        roots = placement.roots(composition)
        newer: list[str] = []
        if wanted := {root: package for root, package in roots.items() if root not in self._placed}:
            data = [layout.plugin_data(plugin.name) for plugin in composition.plugins]
            newer = await write_packages(self.sandbox, wanted, data)
        self._placed = set(roots)
        await self.servers.apply(running)
        if newer:
            if not self._bare:
                await self._prune(list(roots), newer)
            self._bare = False

    async def halt(self) -> None:
        """Stop the servers. The next `apply` takes nothing in the storage for granted."""
        await self.servers.apply(Composition())
        self._placed = set()

    async def aclose(self) -> None:
        try:
            await self.servers.aclose()
        finally:
            await self.gate.aclose()

    async def _prune(self, current: list[str], newer: list[str]) -> None:
        async with self.session_lock.briefly_alone() as alone:
            try:
                if alone:  # Another command may be running an older version.
                    await self.sandbox.ask(packages.prune, *placement.stale(current, newer))
            except SandboxError as error:
                self._log.warning("old_packages_kept", reason=error.message)


def _narrowed(composition: Composition, start: Collection[str] | None) -> Composition:
    if start is None:
        return composition
    known = [server.spec.name for server in composition.servers]
    for name in start:
        if name not in known:
            others = f"there are {', '.join(known)}" if known else "name a plugin with -p"
            skipped = "".join(f" {each.path} was skipped: {each.reason}" for each in composition.skipped[:3])
            raise ServerNotFound(f"The session has no server `{name}`; {others}.{skipped}", servers=known)
    return replace(composition, servers=tuple(server for server in composition.servers if server.spec.name in start))
