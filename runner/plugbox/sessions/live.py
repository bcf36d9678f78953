"""A sandbox while it runs for a session."""

from typing import Any

from plugbox.errors import SandboxError
from plugbox.log import Log
from plugbox.plugins.configuration.composition import Composition
from plugbox.sandbox import layout
from plugbox.sandbox.guest import packages
from plugbox.sandbox.packages import write_packages
from plugbox.sandbox.sandbox import Sandbox
from plugbox.servers.set import ServerSet
from plugbox.sessions import placement
from plugbox.sessions.lock import SessionLock


class Live:
    """A running sandbox and the packages in it, with the session's servers and gate, which outlast it."""

    #: Set as soon as the sandbox belongs to a session.
    session_lock: SessionLock

    def __init__(self, sandbox: Sandbox, servers: ServerSet, *, new_storage: bool) -> None:
        self.sandbox, self.servers, self.gate = sandbox, servers, servers.gate
        #: What turns keep for as long as this sandbox runs, such as the agent's client.
        self.slots: dict[str, Any] = {}
        self._written: set[str] = set()
        #: The roots that were written beside what may be an older version.
        self._newer: list[str] = []
        self._holds_no_package = new_storage

    async def write_packages(self, composition: Composition) -> None:
        """Write the packages that this sandbox has not been given yet."""
        roots = placement.roots(composition)
        if wanted := {root: package for root, package in roots.items() if root not in self._written}:
            data = [layout.plugin_data(plugin.name) for plugin in composition.plugins]
            had_none, self._holds_no_package = self._holds_no_package, False
            newer = await write_packages(self.sandbox, wanted, data)
            self._newer += [] if had_none else newer
        self._written = set(roots)

    async def remove_old_packages(self, log: Log) -> None:
        """Delete the versions that `write_packages` has replaced, unless another command may be running one."""
        newer, self._newer = self._newer, []
        if newer:
            async with self.session_lock.briefly_alone() as alone:
                try:
                    if alone:
                        await self.sandbox.ask(packages.prune, *placement.stale(list(self._written), newer))
                except SandboxError as error:
                    log.warning("old_packages_kept", reason=error.message)

    def forget_packages(self) -> None:
        """Make the next `write_packages` look for each package again, as it must after the storage has changed."""
        self._written = set()
