"""Clean sandboxes: each has new storage and a gate of its own, and holds no session's data or secret."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, NamedTuple

from plugbox.gate.gate import Gate
from plugbox.locks import FileLock
from plugbox.log import Level, Log, log
from plugbox.plugins.configuration.composition import Composition, NetworkRequest
from plugbox.sandbox import installs
from plugbox.sandbox.backend import Backend, Install, Mounts, new_storage
from plugbox.sandbox.sandbox import Sandbox
from plugbox.sandbox.watchdog import Watchdog
from plugbox.servers.installs.store import InstallStore
from plugbox.state import private_folder
from plugbox.tasks import uninterrupted

#: How many one runner has at once. They do not count as sessions, so this bounds their memory.
_AT_ONCE = 6


class _GateLog(Log):
    """Passes a gate's lines on, unless it is muted."""

    muted = False

    def several(self, level: Level, event: str, rows: list[dict[str, Any]]) -> None:
        if not self.muted:
            super().several(level, event, rows)


class CleanSandbox(NamedTuple):
    """A running sandbox that holds no session's data, and its gate."""

    sandbox: Sandbox
    gate: Gate
    gate_log: _GateLog

    async def go_offline(self) -> None:
        """Refuse all from now on, in silence: many servers look for updates, and no user's policy has refused them."""
        self.gate_log.muted = True
        await self.gate.configure(Composition(network=NetworkRequest("none")))


class CleanSandboxes:
    """Starts clean sandboxes, under the same limits as a session's."""

    def __init__(self, backend: Backend, store: InstallStore) -> None:
        self.backend, self._store = backend, store
        self._watchdog = Watchdog(backend.settings)
        self._room = asyncio.Semaphore(_AT_ONCE)

    @asynccontextmanager
    async def open(self, network: NetworkRequest | None, shown: Sequence[Install] = ()) -> AsyncIterator[CleanSandbox]:
        """`network` narrows the operator's policy. The storage is removed afterwards, unless it has been published."""
        async with self._room, AsyncExitStack() as stack:
            # Shared, since sessions may take the install before this block has ended.
            while not (lock := FileLock.take(draft := private_folder(self._store.drafts) / new_storage(), shared=True)):
                pass  # A collection took the new file first.
            stack.enter_context(lock)

            async def discard() -> None:
                if draft.exists():
                    await installs.remove(self.backend, draft.name)
                    draft.unlink()

            stack.push_async_callback(lambda: uninterrupted(discard()))
            gate = Gate(self.backend.settings, gate_log := _GateLog(log))
            await gate.configure(Composition(network=network))
            sandbox = await Sandbox.start(self.backend, draft.name, Mounts(installs=shown))
            stack.push_async_callback(sandbox.aclose)
            self._watchdog.watch(sandbox)
            stack.callback(self._watchdog.forget, sandbox)
            stack.callback(gate.detach)
            await gate.attach(sandbox)
            yield CleanSandbox(sandbox, gate, gate_log)

    async def aclose(self) -> None:
        await self._watchdog.aclose()
