"""A running sandbox, the same on every back end."""

import asyncio
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

from plugbox.errors import JobFailed, Refused, SandboxError, SpawnFailed
from plugbox.sandbox import bundle, confinement, layout
from plugbox.sandbox.backend import NO_MOUNTS, Backend, Instance, Mounts, Workspace, out_of_memory
from plugbox.sandbox.channel import Channel
from plugbox.sandbox.connection import Connection
from plugbox.sandbox.guest.wire import NEEDS_HANDING_OUT, NEEDS_RECOVERY, OPERATOR
from plugbox.sandbox.identity import AgentIdentity, Identity, PluginIdentity
from plugbox.sandbox.listener import (
    ConnectionHandler,
    Datagram,
    DatagramHandler,
    DatagramListener,
    Listener,
    StreamListener,
)
from plugbox.sandbox.process import Process, job_deadline
from plugbox.settings import Limits
from plugbox.tasks import Tasks, uninterrupted

#: A function of a module in `guest/`, called in the sandbox as `job(stdin, stdout, *arguments)`.
Job = Callable[..., None]
L = TypeVar("L", bound=Listener)

#: For one pass over all of a session's data.
PASS_SECONDS = 1800

_TOO_SLOW = "File work in the sandbox did not end within {}."
_ENVIRONMENT = {
    "USER": "plugbox",
    "LOGNAME": "plugbox",
    "LANG": "C.UTF-8",
    "PLUGBOX_WORKSPACE": layout.WORKSPACE,
    "npm_config_update_notifier": "false",
}


class Sandbox:
    """Starts programs and jobs, and serves sockets, through the guest of one back end's instance."""

    def __init__(self, instance: Instance, storage: str, limits: Limits, workspace: Workspace | None) -> None:
        self.instance, self.storage, self.limits, self.workspace = instance, storage, limits, workspace
        #: What every program starts with, beside the variables of its identity. The gate adds to it.
        self.environment = _ENVIRONMENT | instance.environment
        #: The Python that the guest runs on, as a command for `spawn`.
        self.python = instance.python
        #: Where the agents keep their conversations in this project.
        self.conversations = f"{layout.CONVERSATIONS}/{workspace.project if workspace else layout.OWN_PROJECT}"
        #: Held while the storage is archived or replaced. No program starts meanwhile.
        self.snapshot_lock = asyncio.Lock()
        #: Whether a restore is under way, with the new data beside the old.
        self.restoring = False
        #: Whether `recover` is running, which may need room for the data twice.
        self.unsettled = False
        #: Whether the home and cache that format 1 shared may still hold something that is owed to an identity.
        self.migrating = False
        #: The version of Landlock that keeps plugins apart here, or 0 if nothing does. Known once it is ready.
        self.landlock = 0
        #: How many programs and jobs have been asked for.
        self.starts = 0
        self._connection = Connection(instance)
        self._handlers = Tasks()
        self._memory_kills = 0
        self._processes: WeakValueDictionary[int, Process] = WeakValueDictionary()
        self._labels: set[str] = set()
        instance.write(bundle.program())
        self._booted = asyncio.create_task(self._prepare())
        self._life = asyncio.create_task(self._live())

    @classmethod
    async def launch(cls, backend: Backend, storage: str, mounts: Mounts = NO_MOUNTS) -> Self:
        """Begin a start that `ready` completes. The guest boots meanwhile."""
        return cls(await backend.start(storage, mounts), storage, backend.settings.limits, mounts.workspace)

    @classmethod
    async def start(cls, backend: Backend, storage: str, mounts: Mounts = NO_MOUNTS) -> Self:
        return await (await cls.launch(backend, storage, mounts)).ready()

    async def ready(self) -> Self:
        """Wait until the guest takes requests. If it never does, the sandbox is closed."""
        try:
            await asyncio.shield(self._booted)
        except BaseException as error:
            cause = self.cause or error
            await self.aclose()
            if isinstance(error, SandboxError):
                raise SandboxError(f"The sandbox did not start: {cause}. Run `plugbox doctor`.") from None
            raise
        return self

    async def _prepare(self) -> None:
        self.landlock = await self._connection.answer(0)
        rlimits = {"RLIMIT_CORE": 0, "RLIMIT_NOFILE": 16384, "RLIMIT_SIGPENDING": 4096, **self.instance.rlimits}
        if not self.workspace:
            rlimits["RLIMIT_FSIZE"] = self.limits.disk_bytes
        needs = await self._connection.request(self._connection.reserve(), "prepare", rlimits)
        self.migrating = bool(needs & NEEDS_HANDING_OUT)
        if needs & NEEDS_RECOVERY:
            try:
                await self.recover()
            except SandboxError as error:
                self.abort(f"its storage could not be made ready ({error.message.removesuffix('.')})")
                raise

    async def recover(self) -> None:
        """Finish or undo a restore that was interrupted, and bring the storage to this release's layout."""
        from plugbox.sandbox.guest import migration

        self.unsettled = True
        try:
            arguments = layout.JOURNAL, None if self.workspace else layout.WORKSPACE
            job = "job", None, bundle.modules(migration.__name__), migration.recover.__name__, arguments
            async with job_deadline(PASS_SECONDS, _TOO_SLOW):
                with await self._start(*job) as process:
                    await process.succeeded()
        finally:
            self.unsettled = False

    async def _admit(self, identity: Identity | None) -> None:
        """Wait until a process can start as `identity`."""
        await self._greeted()
        if identity and self.migrating:
            from plugbox.sandbox.guest import migration

            plugins = [it.name for it in identity.reads] if isinstance(identity, AgentIdentity) else [identity.name]
            self.migrating = bool(await self.ask(migration.hand_out, layout.JOURNAL, plugins, seconds=PASS_SECONDS))

    async def _hide_processes(self, identity: Identity | None) -> None:
        """Landlock leaves command lines readable. Hiding them takes time, so it waits for a second identity."""
        if identity and self.landlock and (label := confinement.label(identity)) not in self._labels:
            if len(self._labels) == 1:
                await self.instance.hide_processes()
            self._labels.add(label)

    async def _greeted(self) -> None:
        """A frame that is sent any sooner would be swallowed with the guest's program."""
        if not self._booted.done():
            await asyncio.wait([self._booted])
        self.check()

    @property
    def cause(self) -> str | None:
        """Why the sandbox ended, as a clause; None while it runs."""
        return self._connection.cause

    @property
    def activity(self) -> int:
        """A count that rises whenever the guest says anything."""
        return self._connection.frames_read

    def check(self) -> None:
        """Raise `SandboxError`, with the cause, if the sandbox has ended."""
        self._connection.check()

    async def ended(self) -> None:
        """Wait until the sandbox has ended and its processes are gone."""
        await asyncio.shield(self._life)

    def abort(self, cause: str) -> None:
        self._connection.end(cause)

    async def aclose(self) -> None:
        self.abort("it was stopped")
        await uninterrupted(self.ended())

    async def _live(self) -> None:
        try:
            self._handlers.start(self._connection.run())
            await self._connection.ended.wait()
        finally:
            self.abort("it was stopped")
            await asyncio.gather(self._booted, self._handlers.aclose(), return_exceptions=True)
            await self.instance.stop()

    def environment_of(self, identity: Identity | None) -> dict[str, str]:
        """The variables with which a program of that identity starts."""
        return confinement.environment(identity, self.environment)

    async def spawn(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str = layout.WORKSPACE,
        within: str | None = None,
        terminal: bool = False,
        identity: Identity | None = None,
    ) -> Process:
        """Start a program as `identity`, without a shell. With `within`, `cwd` must lie in that folder, and is made."""
        await self._admit(identity)
        if isinstance(identity, PluginIdentity) and (links := self.instance.home_links.get(identity.name)):
            from plugbox.sandbox.guest import trees

            await self.ask(trees.link, dict(links), identity=identity)
        try:
            async with self.snapshot_lock:  # A program that was frozen half started would never be answered for.
                await self._hide_processes(identity)
                variables = self.environment_of(identity) | dict(env or {})
                return await self._start("spawn", identity, list(argv), variables, cwd, within, terminal)
        except Refused as refusal:
            raise SpawnFailed(f"Cannot start {argv[0]}: {refusal}.") from None

    async def job(self, job: Job, *arguments: object, identity: Identity | None = None) -> Process:
        """Start a job. Its arguments are plain values; `Process.succeeded` raises its error."""
        await self._admit(identity)
        try:
            return await self._start("job", identity, bundle.modules(job.__module__), job.__name__, arguments)
        except Refused as refusal:
            raise JobFailed(f"The sandbox cannot start a process: {refusal}.") from None

    async def ask(
        self,
        job: Job,
        *arguments: object,
        identity: Identity | None = None,
        max_bytes: int = 1 << 20,
        seconds: float = 120,
    ) -> bytes:
        """Run a job that takes no input, and return its output."""
        output = bytearray()
        async with job_deadline(seconds, _TOO_SLOW):
            with await self.job(job, *arguments, identity=identity) as process:
                async for data in process.stdio:
                    output += data
                    if len(output) > max_bytes:
                        raise JobFailed(f"The sandbox answered with more than {max_bytes} bytes.")
                await process.succeeded()
        return bytes(output)

    async def _start(self, operation: str, identity: Identity | None, *arguments: Any) -> Process:
        self.starts += 1
        process = Process(self._connection, identity)
        self._processes[process.number] = process
        described = identity and confinement.describe(identity, self.landlock, self.conversations)
        try:
            await self._connection.request(process.number, operation, *arguments, described)
        except BaseException:
            process.abandon()
            raise
        return process

    async def put(self, files: Mapping[str, bytes]) -> None:
        """Write small new files. Unlike a job, this starts no process."""
        await self._greeted()
        await self._connection.request(self._connection.reserve(), "put", dict(files))

    async def pulse(self) -> int:
        """The CPU time of the living programs, in nanoseconds. This starts no process."""
        await self._greeted()
        return await self._connection.request(self._connection.reserve(), "cpu_time")

    def signal_all(self, number: int) -> None:
        """Signal every process but the guest, such as with SIGSTOP and SIGCONT."""
        self._connection.tell(0, "signal", int(number))

    async def listen(
        self, address: str | tuple[str, int], handler: ConnectionHandler, *, only: Identity | None = None
    ) -> Listener:
        """Serve a unix socket's path, or an address of the sandbox's loopback. Raises `Refused` if it is taken.

        With `only`, no other identity but the operator can connect. That needs a unix socket.
        """
        await self._greeted()
        labels = [confinement.label(only), OPERATOR] if only else []
        return await self._listen(StreamListener(self._connection, self._handlers, handler), address, labels)

    async def peer(self, source: Channel | Datagram) -> Identity | None:
        """Who opened a connection or sent a datagram that is not yet answered. None for the operator, or if unknown."""
        sender = source.sender if isinstance(source, Datagram) else None
        number = await self._connection.request(self._connection.reserve(), "peer", source.number, sender)
        return process.identity if (process := self._processes.get(number)) else None

    async def listen_datagrams(self, address: tuple[str, int], handler: DatagramHandler) -> Listener:
        """Serve UDP on IPv4. What the handler returns is sent back."""
        await self._greeted()
        return await self._listen(DatagramListener(self._connection, self._handlers, handler), address, [])

    async def _listen(self, listener: L, address: str | tuple[str, int], labels: list[str]) -> L:
        datagrams = isinstance(listener, DatagramListener)
        try:
            listener.port = await self._connection.request(listener.number, "listen", address, datagrams, labels)
        except BaseException:
            listener.close()
            raise
        return listener

    async def explain_exit(self, status: int) -> str:
        """How a process ended, as a phrase that follows its name: "exited with status 1"."""
        if status == -signal.SIGKILL and self.cause is not None:
            return f"ended with its sandbox: {self.cause}"
        # A launcher passes its child's death on as 128 plus the signal.
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            seen, self._memory_kills = self._memory_kills, await self.instance.memory_kills()
            if self._memory_kills > seen:
                return f"was killed (SIGKILL) when the sandbox {out_of_memory(self.limits)}"
        names = {each.value: each.name for each in signal.Signals}
        if name := names.get(status - 128):
            return f"exited with status {status}, as a launcher does when its program is killed by {name}"
        if status >= 0:
            return f"exited with status {status}"
        return f"was killed by {names.get(-status, f'signal {-status}')}"
