"""A session: lasting data, and a sandbox that runs while it is needed."""

from __future__ import annotations

import asyncio
import signal
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

from plugbox.errors import InvalidInput, PlugboxError, PluginNotFound, SessionBusy, SessionNotFound
from plugbox.locks import FileLock
from plugbox.log import Log
from plugbox.sandbox import layout
from plugbox.sandbox.backend import Mounts, Workspace
from plugbox.sessions.activity import ActivityLog
from plugbox.sessions.capacity import Capacity
from plugbox.sessions.plan import Plan, composed
from plugbox.sessions.pool import Demand
from plugbox.sessions.provisioner import Lease, Provisioner
from plugbox.sessions.records import LOGS, principal_of
from plugbox.state import private_folder
from plugbox.tasks import Tasks, in_spare_thread, uninterrupted, within
from plugbox.tracing import span

# Importing these takes as long as a sandbox's start, so they load once that has been launched.
if TYPE_CHECKING:
    from plugbox.plugins.configuration.composition import Composition
    from plugbox.servers.set import Change, ServerSet
    from plugbox.sessions.commands import Completed
    from plugbox.sessions.data.checkpoints import Restored
    from plugbox.sessions.data.compression import Checkpoint
    from plugbox.sessions.data.files import Files
    from plugbox.sessions.live import Live
    from plugbox.sessions.plan import Configurable as Configurable
    from plugbox.sessions.report import Report
    from plugbox.sessions.turns.options import TurnOptions
    from plugbox.sessions.turns.turn import Turn


class Session:
    """A plan, the servers and gate that carry it out, lasting data, and a sandbox that runs while it is needed.

    Get one from `Runner.open`. A session that was stopped starts again on its next use. One lock orders every start,
    stop and change of plan. `plans` is where the runner keeps each plan for longer than the handle lives.
    """

    def __init__(
        self, session_id: str, provisioner: Provisioner, capacity: Capacity, plans: dict[str, Plan] | None
    ) -> None:
        self.id, self.settings = session_id, provisioner.settings
        #: A folder of the host for this session's records. No sandbox sees it.
        self.folder = provisioner.registry.folder(session_id)
        self._activity = ActivityLog(session_id, self.folder)
        self.log: Log = self._activity
        self.principal = principal_of(session_id)
        #: None until this runner has been given a configuration for the session.
        self.plan = plans.get(session_id) if plans else None
        #: Whose stored logins go into the next plan. A worker's session never has the local user's unasked.
        self.login_owners = (
            self.plan.login_owners if self.plan else () if provisioner.exclusive or self.principal else ("local",)
        )
        self.live: Live | None = None
        #: Whether this process has claimed the session for a turn or a restore.
        self.claimed = False
        #: Why the session can no longer be used, once that is so.
        self.retired: str | None = None
        #: Whether to refuse a plugin whose name, and so whose data, belongs to another source.
        self.checks_sources = False
        self._provisioner, self._capacity, self._plans = provisioner, capacity, plans
        self._lease: Lease | None = None
        #: Why the last sandbox ended, if it was not asked to.
        self._failure: str | None = None
        self._lock = asyncio.Lock()
        self._tasks = Tasks()
        self._watching: asyncio.Task[None] | None = None
        self._waking: asyncio.Task[None] | None = None
        self._users = 0
        self._last_used = time.monotonic()

    @cached_property
    def servers(self) -> ServerSet:
        """The MCP servers, and their gate. Clients stay connected while the sandbox is stopped."""
        from plugbox.servers.set import ServerSet

        return ServerSet(
            self.settings, self.folder / LOGS, self.log, self._wake, self.principal, self._provisioner.installs
        )

    @property
    def running(self) -> bool:
        return self.live is not None

    @property
    def ready(self) -> Live | None:
        """The running sandbox, if it can be used without waiting."""
        live = self.live
        return live if live and not self._lock.locked() and live.sandbox.cause is None else None

    @property
    def idle_since(self) -> float | None:
        """When the sandbox was last used, by `time.monotonic`; None if it is in use, or stopped."""
        if self._users or not self.live or self.servers.busy:
            return None
        return max(self._last_used, self.servers.last_used)

    @property
    def stopping(self) -> bool:
        """Whether the sandbox is being stopped, with nobody waiting to start it again."""
        return not self._users and not self.live

    @property
    def workspace(self) -> Workspace | None:
        return self.plan.workspace if self.plan else None

    @property
    def composition(self) -> Composition:
        """The effective configuration."""
        from plugbox.plugins.configuration.composition import Composition

        return self.plan.composition if self.plan else Composition()

    async def configure(self, configuration: Configurable) -> None:
        """Replace the configuration, and keep the workspace. This does not wait for the servers to be ready."""
        await self.replan(configuration, self.workspace, None, None)

    async def replan(
        self,
        configuration: Configurable,
        workspace: Workspace | None,
        start: Collection[str] | None,
        login_owners: Sequence[str] | None,
    ) -> None:
        """Replace the whole plan, and start its servers. If this fails, the earlier plan stays in force."""
        if isinstance(login_owners, str):
            raise InvalidInput("Give `login_owners` as a list of names.", param="login_owners")
        names = None if start is None else frozenset(start)

        def make_plan() -> Plan:
            composition = composed(configuration() if callable(configuration) else configuration)
            owners = self.login_owners if login_owners is None else tuple(login_owners)
            return Plan(composition, workspace, names, owners)

        plan = None if callable(configuration) else make_plan()
        with self.in_use():
            async with self._lock:
                self._check_not_retired()
                if not (plan or self.live) and self._provisioner.starts_without_plan:
                    await self._start(workspace, make_plan)
                    return
                plan = plan or await in_spare_thread(make_plan)
                if self.live and self.plan and (self.workspace, self.plan.folders) != (workspace, plan.folders):
                    if self._users > 1 or self.servers.busy:
                        raise SessionBusy(f"Session `{self.id}` is in use with another workspace, or other folders.")
                    await self._stop()
                live = await self._still_running()
                await (self._apply(plan, live) if live else self._start(workspace, plan))

    async def preload(self, plan: Plan) -> None:
        """Give a stopped session its plan, so that clients get remembered lists while its next use starts a sandbox."""
        async with self._lock:
            if self.live:
                raise SessionBusy(f"Session `{self.id}` is running.")
            await self.servers.commit(await self._prepare(plan))
            self.plan = plan

    def recall(self, composition: Composition | None) -> None:
        """Give a stopped session the configuration that its caller has stored for it. This starts nothing."""
        self.plan = None if composition is None else Plan(composition, login_owners=self.login_owners)

    async def settled(self) -> Report:
        """Return the report, once each server is ready or has failed."""
        async with self.using() as live:
            await self.servers.settled()
            live.sandbox.check()
            return self.report()

    def report(self) -> Report:
        """Return the state of each server and skill, without starting anything. A stopped session lists no servers."""
        from plugbox.sessions.report import build_report

        return build_report(self.composition, self.live, self._failure)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the sandbox from being stopped as idle during the block."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self._last_used = time.monotonic()

    @asynccontextmanager
    async def using(self) -> AsyncIterator[Live]:
        """Yield the running sandbox, with the servers and the gate. It is not stopped as idle during the block."""
        with self.in_use():
            if not (live := self.ready):
                async with self._lock:
                    live = await self._running()
            yield live

    def turn_is_running(self) -> SessionBusy:
        """Return the error for all that has to wait while the session is claimed."""
        return SessionBusy(f"Session `{self.id}` is running a turn; wait for it to end, or cancel it.")

    @contextmanager
    def claim_turn(self) -> Iterator[None]:
        """Hold the session for one turn or restore. Raises `SessionBusy` while another runs, in any process."""
        if not (lock := FileLock.take(private_folder(self.folder) / "turn.lock")):
            raise self.turn_is_running()
        with lock, self.in_use():
            self.claimed = True
            try:
                yield
            finally:
                self.claimed = False

    @asynccontextmanager
    async def halted(self) -> AsyncIterator[Live]:
        """Yield the sandbox with nothing running in it, and nobody else in the session. The servers restart after."""
        with self.in_use():
            async with self._lock:
                live = await self._running()
                try:
                    async with live.session_lock.alone():
                        await self.servers.detach()
                        live.sandbox.signal_all(signal.SIGKILL)
                        live.forget_packages()
                        yield live
                    if live.sandbox.instance.views:  # They still show the folders that the block has replaced.
                        await self._stop()
                        live = await self._running()
                    await live.write_packages(self.composition)
                except BaseException:
                    if not self.servers.sandbox:
                        await self._stop()  # The next use starts afresh.
                    raise
                self.servers.attach(live.sandbox)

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
        async with self.using():
            return await self.servers.call(server, tool, dict(arguments or {}))

    async def exec(
        self,
        command: Sequence[str],
        *,
        stdin: bytes | AsyncIterable[bytes] = b"",
        env: Mapping[str, str] | None = None,
        cwd: str = layout.WORKSPACE,
        seconds: float | None = None,
        plugin: str | None = None,
    ) -> Completed:
        """Run a command to its end, without a shell. What it leaves running is ended with it.

        With `plugin` it is confined as that plugin's programs are. Without, it sees all of the session.
        """
        from plugbox.sandbox.identity import PluginIdentity
        from plugbox.sessions.commands import run_command

        if not (found := self.composition.plugin_named(plugin)) and plugin is not None:
            raise PluginNotFound(f"Session `{self.id}` has no enabled plugin `{plugin}`.", param="plugin")
        identity = PluginIdentity.of(found) if found else None
        async with self.using() as live:
            return await run_command(live.sandbox, command, stdin, env, cwd, seconds, identity)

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
        await self._delete([layout.CACHE, layout.CACHES], remake=[layout.CACHE, layout.CACHES])

    async def remove_plugin_data(self, name: str) -> None:
        """Delete one plugin's PLUGIN_DATA, and the session's copies of its package."""
        from plugbox.plugins.formats.manifest import is_plugin_name
        from plugbox.sessions.bindings import Bindings

        if not is_plugin_name(name):
            raise InvalidInput(f"`{name}` is not a plugin's name.")
        await self._delete(layout.plugin_folders(name))
        if name in (bindings := Bindings.read(self.folder)).sources:
            bindings.without(name).write(self.folder)

    async def stop(self) -> None:
        """Stop the sandbox, and keep the data and the plan."""
        async with self._lock:
            await self._stop()

    async def stop_if_idle(self) -> None:
        async with self._lock:
            if self.idle_since is not None:
                await self._stop()

    async def retire(self, reason: str) -> None:
        """Stop for good, even while a start or a long write holds the lock."""
        self.retired = reason
        if self._lock.locked() and self._lease:
            self._lease.sandbox.abort("it was stopped")  # So that it ends even if this call is cancelled.
        await self.stop()
        await self._tasks.aclose()
        if "servers" in vars(self):
            await self.servers.aclose()

    async def _delete(self, paths: list[str], remake: Sequence[str] = ()) -> None:
        from plugbox.sandbox.guest import trees

        with self.claim_turn():
            async with self.halted() as live:
                await live.sandbox.ask(trees.delete, paths, list(remake), seconds=1800)

    def _check_not_retired(self) -> None:
        if self.retired:
            raise SessionNotFound(f"Session `{self.id}` {self.retired}; open it again.")

    async def _still_running(self) -> Live | None:
        if self.live and self.live.sandbox.cause is not None:
            await self._stop()
        return self.live

    async def _running(self) -> Live:
        self._check_not_retired()
        return await self._still_running() or await self._start(self.workspace, self._present_plan())

    def _present_plan(self) -> Plan:
        """Without a plan the session runs no server, and its network stays as narrow as it last was."""
        from plugbox.plugins.configuration.composition import Composition
        from plugbox.sessions.bindings import Bindings

        return self.plan or Plan(
            Composition(network=Bindings.read(self.folder).network), login_owners=self.login_owners
        )

    async def _start(self, workspace: Workspace | None, wanted: Plan | Callable[[], Plan]) -> Live:
        with span("sandbox start", {"plugbox.session": self.id, "plugbox.sandbox": self.settings.sandbox}):
            return await self._launch(workspace, wanted)

    async def _launch(self, workspace: Workspace | None, wanted: Plan | Callable[[], Plan]) -> Live:
        """Start a sandbox, or take a spare. A function makes the plan on a thread, while the sandbox starts."""
        provisioner, plan = self._provisioner, None if callable(wanted) else wanted
        await self._capacity.admit(self)
        started = None
        try:
            started = await self._capacity.turn_to_start()
            self._check_not_retired()
            installs = []
            if plan and not provisioner.backend.mounts_late:
                installs = await self.servers.installs_of(await self._prepare(plan))
            mounts = Mounts(workspace, plan.folders if plan else [], installs)
            shares = mounts.workspace or mounts.folders
            demand = Demand(plan, self.principal) if plan and provisioner.pool.size and not shares else None
            self._lease = lease = await provisioner.lease(self.id, mounts, demand)
            if lease.spare and (live := lease.spare.live):
                self.live, self.servers, live.session_lock = live, live.servers, lease.lock
                self.servers.adopt(self.folder / LOGS, self._wake)
                lease.spare.log.parent = self.log
            self._check_not_retired()  # `retire` had no sandbox to end until now.
            from plugbox.sessions.live import Live

            live = self.live = self.live or Live(lease.sandbox, self.servers, new_storage=lease.new)
            live.session_lock = lease.lock
            plan = await in_spare_thread(wanted) if callable(wanted) else wanted
            if plan.folders != mounts.folders:  # They can be mounted only at a start.
                await self._stop(unused=True)
                started()
                return await self._launch(workspace, plan)
            if not self.servers.sandbox:
                await live.sandbox.ready()
                await live.gate.attach(live.sandbox)
            await self._apply(plan, live)
        except BaseException as error:
            if started:
                started()
            await self._stop(unused=isinstance(error, PlugboxError) and not self.servers.sandbox)
            raise
        self._tasks.start(self.servers.settled()).add_done_callback(lambda _: started())
        if demand and lease.new:
            provisioner.pool.expect(demand, self.servers.settled)
        self._failure = None
        self._watching = self._tasks.start(self._watch(live))
        self.log.info("session_started", new=lease.new, spare=bool(lease.spare))
        return live

    async def _prepare(self, plan: Plan) -> Change:
        return await self.servers.prepare(plan.composition, plan.start, plan.login_owners, bool(plan.workspace))

    async def _apply(self, plan: Plan, live: Live) -> None:
        """Do all that can fail first, and then switch the network, the servers and the plan in one step."""
        self._activity.plugins |= {it.spec.name: it.plugin.name for it in plan.composition.servers if it.plugin}
        change = await self._prepare(plan)
        await live.write_packages(plan.composition)
        if self._plans is not None or not live.sandbox.landlock:
            await self._bind(plan.composition, live)
        try:
            await self.servers.commit(change)
        finally:  # A cancellation takes effect only after the commit.
            self.plan, self.login_owners = plan, plan.login_owners
            if self._plans is not None and not self.retired:
                self._plans[self.id] = plan
        self.servers.attach(live.sandbox)
        await live.remove_old_packages(self.log)

    async def _bind(self, composition: Composition, live: Live) -> None:
        from plugbox.sessions.bindings import Bindings

        async with live.session_lock.changing_records():
            before = Bindings.read(self.folder)
            if self.checks_sources:
                before.check(composition, self.id, self.settings.home)
            if not live.sandbox.landlock:
                before.check_together(composition, self.id)
            if (after := before.after(composition)) != before:
                await uninterrupted(asyncio.to_thread(after.write, self.folder))

    def _wake(self) -> None:
        """Start the sandbox for a request that a client has sent to a stopped server."""

        async def wake() -> None:
            try:
                while self.servers.busy and not self.servers.sandbox:
                    async with self.using():
                        pass
            except PlugboxError as error:
                self.servers.fail_waiting(error.message)

        if not self._waking or self._waking.done():
            self._waking = self._tasks.start(wake())

    async def _watch(self, live: Live) -> None:
        """Stop the session once its sandbox has ended, or has been idle for long enough."""
        limit = self.settings.limits.idle_seconds
        while self.live is live:
            since = self.idle_since
            await within(limit if since is None else since + limit - time.monotonic(), live.sandbox.ended())
            async with self._lock:
                since = self.idle_since
                if live.sandbox.cause is not None or (since is not None and time.monotonic() - since >= limit):
                    await self._stop()

    async def _stop(self, *, unused: bool = False) -> None:
        """With `unused`, a session that this start has made is deleted again."""
        live, lease, watching = self.live, self._lease, self._watching
        self.live = self._lease = self._watching = None
        if watching and watching is not asyncio.current_task():
            watching.cancel()
        try:
            if lease:
                await uninterrupted(self._release(live, lease, unused))
        finally:
            self._capacity.members.discard(self)

    async def _release(self, live: Live | None, lease: Lease, unused: bool) -> None:
        if not self.retired and self.plan and (cause := lease.sandbox.cause):
            self._failure = cause
            self.log.warning("sandbox_ended", cause=cause)
        try:
            if live:
                await self.servers.detach()
                live.gate.detach()
        finally:
            await self._provisioner.release(lease, unused=unused)
            await self._activity.save()
        self.log.info("session_stopped")
