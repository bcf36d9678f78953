"""A session: lasting data, and a sandbox that runs while it is needed."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from plugbox.errors import InvalidInput, SessionBusy
from plugbox.locks import FileLock
from plugbox.log import log
from plugbox.sandbox import layout
from plugbox.sandbox.backend import Workspace
from plugbox.sessions.capacity import Capacity
from plugbox.sessions.lifecycle import Lifecycle
from plugbox.sessions.provisioner import Provisioner
from plugbox.state import private_folder

if TYPE_CHECKING:
    from plugbox.plugins.configuration.composition import Composition, Configuration
    from plugbox.sessions.commands import Completed
    from plugbox.sessions.data.checkpoints import Restored
    from plugbox.sessions.data.compression import Checkpoint
    from plugbox.sessions.data.files import Files
    from plugbox.sessions.live import Live
    from plugbox.sessions.report import Report
    from plugbox.sessions.turns.options import TurnOptions
    from plugbox.sessions.turns.turn import Turn

    #: A function is called on a thread, while the sandbox starts.
    Configurable = Configuration | Composition | Callable[[], Configuration | Composition]


class Session:
    """Get one from `Runner.open`. A session that was stopped starts again on its next use, with its data."""

    def __init__(
        self, session_id: str, workspace: Workspace | None, folder: Path, provisioner: Provisioner, capacity: Capacity
    ) -> None:
        self.id, self.workspace, self.settings = session_id, workspace, provisioner.settings
        #: A folder of the host for this session's records. No sandbox sees it.
        self.folder = folder
        self.log = log.bind(session=session_id)
        #: Whether this process has claimed the session for a turn or a restore.
        self.claimed = False
        self.lifecycle = Lifecycle(session_id, workspace, folder, provisioner, capacity, self.log)
        self.lifecycle.owner = self

    @property
    def running(self) -> bool:
        return self.lifecycle.live is not None

    @property
    def configured(self) -> bool:
        """False for a session that this runner has not yet been given a configuration for."""
        return self.lifecycle.composition is not None

    @property
    def composition(self) -> Composition:
        """The effective configuration."""
        from plugbox.plugins.configuration.composition import Composition

        return self.lifecycle.composition or Composition()

    async def configure(self, configuration: Configurable, *, start: Collection[str] | None = None) -> None:
        """Write what is new, and start the servers, or those in `start`, without waiting for them."""
        if callable(configuration):
            await self.lifecycle.configure(lambda: composed(configuration()), start)
        else:
            await self.lifecycle.configure(composed(configuration), start)

    async def settled(self) -> Report:
        """The report, once each server is ready or has failed."""
        async with self.using() as live:
            await live.servers.settled()
            live.sandbox.check()
            return self.report()

    def report(self) -> Report:
        """A session that is stopped lists no servers."""
        from plugbox.sessions.report import build_report

        return build_report(self.composition, self.lifecycle.live, self.lifecycle.failure)

    @asynccontextmanager
    async def using(self) -> AsyncIterator[Live]:
        """The running sandbox, with its servers and gate. It is not stopped as idle during the block."""
        with self.lifecycle.in_use():
            yield await self.lifecycle.running()

    @contextmanager
    def claim_turn(self) -> Iterator[None]:
        """Raises `SessionBusy` while a turn or a restore runs, in this process or another."""
        if not (lock := FileLock.take(private_folder(self.folder) / "turn.lock")):
            raise SessionBusy(f"Session `{self.id}` is running a turn; wait for it to end, or cancel it.")
        with lock, self.lifecycle.in_use():
            self.claimed = True
            try:
                yield
            finally:
                self.claimed = False

    @asynccontextmanager
    async def halted(self) -> AsyncIterator[Live]:
        """The sandbox with nothing running in it, and nobody else in the session. The servers restart after."""
        with self.claim_turn():
            async with self.lifecycle.halted() as live:
                yield live

    @property
    def files(self) -> Files:
        """The workspace's files."""
        from plugbox.sessions.data.files import Files

        return Files(self)

    def turn(self, prompt: str, **options: Unpack[TurnOptions]) -> Turn:
        """One agent turn. Enter it with `async with`, and iterate over its events."""
        from plugbox.sessions.turns.turn import Turn

        return Turn(self, prompt, **options)

    async def call(self, server: str, tool: str, arguments: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Call a tool, and return the MCP result. A tool's own failure is a result, with `isError`."""
        async with self.using() as live:
            return await live.servers.call(server, tool, dict(arguments or {}))

    async def exec(
        self,
        command: Sequence[str],
        *,
        stdin: bytes | AsyncIterable[bytes] = b"",
        env: Mapping[str, str] | None = None,
        cwd: str = layout.WORKSPACE,
        seconds: float | None = None,
    ) -> Completed:
        """Run a command to its end, without a shell. What it leaves running is ended with it."""
        from plugbox.sessions.commands import run_command

        async with self.using() as live:
            return await run_command(live.sandbox, command, stdin, env, cwd, seconds)

    def checkpoint(self) -> AbstractAsyncContextManager[Checkpoint]:
        """The workspace, conversations and PLUGIN_DATA as one archive: `async with session.checkpoint() as it`."""
        from plugbox.sessions.data.checkpoints import checkpoint

        return checkpoint(self)

    async def restore(self, archive: bytes | AsyncIterable[bytes]) -> Restored:
        """Replace the session's data with a checkpoint's. A bad or cut-off one changes nothing."""
        from plugbox.sessions.data.checkpoints import restore

        return await restore(self, archive)

    async def clear_cache(self) -> None:
        """Empty the download caches of npm, uv, pip and the like. PLUGIN_DATA stays."""
        await self._delete([layout.CACHE], remake=[layout.CACHE])

    async def remove_plugin_data(self, name: str) -> None:
        """Delete one plugin's PLUGIN_DATA, and the session's copies of its package."""
        from plugbox.plugins.formats.manifest import is_plugin_name

        if not is_plugin_name(name):
            raise InvalidInput(f"`{name}` is not a plugin's name.")
        await self._delete([layout.plugin_data(name), f"{layout.PLUGINS}/{name}"])

    async def stop(self) -> None:
        """Stop the sandbox, and keep the data."""
        await self.lifecycle.stop()

    async def _delete(self, paths: list[str], remake: Sequence[str] = ()) -> None:
        from plugbox.sandbox.guest import trees

        async with self.halted() as live:
            await live.sandbox.ask(trees.delete, paths, list(remake), seconds=1800)


def composed(configuration: Configuration | Composition) -> Composition:
    from plugbox.plugins.configuration.composition import Composition, Configuration, compose

    if not isinstance(configuration, Configuration | Composition):
        raise InvalidInput(
            f"Give a `plugbox.Configuration`, not {type(configuration).__name__}.", param="configuration"
        )
    return configuration if isinstance(configuration, Composition) else compose(configuration)
