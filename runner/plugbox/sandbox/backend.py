"""What a back end does: it starts the guest in isolation, and hands over one byte stream to it.

Every back end gives the guest:
- `layout.WORKSPACE` and `layout.STATE`, writable and lasting, and `/tmp` and `layout.SCRATCH`, in memory;
- `layout.VIEWS`, where `installs.py` shows shared installs;
- a PID namespace in which the guest is process 1, so that its exit ends every process;
- no network but its own loopback, where any port may be bound, and `layout.RESOLVER` as name server;
- no root, no capabilities, no new privileges, and a read-only root file system.
"""

import asyncio
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import MappingProxyType

from msgspec import Struct

from plugbox.errors import SessionBusy
from plugbox.sandbox import layout
from plugbox.sandbox.guest.wire import WINDOW
from plugbox.settings import Limits, Settings

#: The guest's command line, after the name of a Python 3.9 or later. It reads its program from stdin.
GUEST_ARGUMENTS = (
    "-I",
    "-S",
    "-c",
    "import sys;r=sys.stdin.buffer;exec(r.read(int(r.readline() or 0)))",
)
LOCALTIME = "/etc/localtime"


class Workspace(Struct, frozen=True):
    """A folder of the user's own, shown as `/workspace`."""

    path: Path
    read_only: bool = False
    #: Whether the sandbox may write to git's own files. Git on the host then runs whatever it puts there.
    git: bool = False

    @property
    def project(self) -> str:
        """A name for the folder that is the same by whatever path it is reached."""
        return _name_for(self.path.resolve())


class PluginFolder(Struct, frozen=True):
    """A folder of the user's that one plugin was configured to have."""

    plugin: str
    #: Absolute, and with no link in it.
    path: Path
    read_only: bool = False

    @property
    def target(self) -> str:
        """Where it is mounted. It is also at the host's path, and is linked from the plugin's home."""
        return f"{layout.plugin_host_folders(self.plugin)}/{_name_for(self.path)}"


def _name_for(path: Path) -> str:
    from hashlib import sha256

    return sha256(bytes(path)).hexdigest()[:16]


class Install(Struct, frozen=True):
    """One version of what a plugin's server needs, installed once and shared by sessions."""

    plugin: str
    #: One part of a path. It is the same for every version, so that a session's changes outlast an update.
    name: str
    #: The storage on which it was built.
    id: str

    @property
    def changes(self) -> str:
        """The folder in a session's storage that holds what the session has written to the install."""
        return f"{layout.plugin_installs(self.plugin)}/{self.name}"

    @property
    def root(self) -> str:
        """Where programs see it, both while it is built and in every session."""
        return layout.VIEWS + self.changes.removeprefix(layout.STATE)

    def in_use(self) -> SessionBusy:
        return SessionBusy(f"This session is running another version of {self.name}; try again once it has stopped.")


class Mounts(Struct, frozen=True):
    """What a sandbox is given at its start, beside its storage."""

    workspace: Workspace | None = None
    folders: Sequence[PluginFolder] = ()
    #: Those that it is expected to be shown.
    installs: Sequence[Install] = ()


NO_MOUNTS = Mounts()


class Check(Struct, frozen=True):
    """One line of `plugbox doctor`."""

    name: str
    ok: bool
    detail: str
    fix: str | None = None


class Instance(ABC):
    """One started guest, and the stream to its stdin and from its stdout."""

    #: Added to the environment of every program in the sandbox, such as a `PATH`.
    environment: dict[str, str]
    #: The command that starts the guest's Python, whatever `PATH` a program has.
    python: str
    #: Limits that the guest sets on itself, by their names in `resource`.
    rlimits: Mapping[str, int] = MappingProxyType({})
    #: For each plugin, the links to its `PluginFolder`s that belong in its home, with their targets.
    home_links: Mapping[str, Mapping[str, str]] = MappingProxyType({})
    #: Whether the watchdog must hold the memory limit, by `memory_used`, because no cgroup does.
    needs_memory_watch = False
    #: Whether the storage is known to be on the state folder's disk, where the watchdog sees it grow.
    stores_locally = False

    @abstractmethod
    async def read(self) -> bytes:
        """The next bytes from the guest, or none once the stream has ended for any reason."""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Queue bytes for the guest. After the stream's end they are dropped."""

    @abstractmethod
    async def drain(self) -> None:
        """Wait until the queue is short, or the stream has ended."""

    @abstractmethod
    async def explain(self) -> str:
        """Why the stream ended, as a clause: "it ran out of memory". Called before `stop`; bounded in time."""

    @abstractmethod
    async def stop(self) -> None:
        """End every process and release all but the storage. Bounded in time; it does not raise."""

    @cached_property
    def views(self) -> dict[str, str]:
        """The id of the install that `installs.show` has put at each root."""
        return {}

    @cached_property
    def view_locks(self) -> defaultdict[str, asyncio.Lock]:
        return defaultdict(asyncio.Lock)

    async def mount(self, install: Install) -> bool:
        """Have an overlay of the install and its changes at `install.root`. False if that cannot be had."""
        return False

    async def mount_for_building(self, install: Install) -> bool:
        """Have the changes alone at `install.root`. False if that cannot be had."""
        return True

    async def hide_processes(self) -> None:  # noqa: B027
        """If it can, show in `/proc` only what the reader may inspect, and all in `layout.ALL_PROCESSES`."""

    async def route_to_loopback(self, network: str) -> bool:
        """Make every address of an IPv4 network one of the sandbox's own. False if that cannot be had."""
        return False

    async def memory_kills(self) -> int:
        """How many of the sandbox's processes the kernel has killed for lack of memory, where that is known."""
        return 0

    def memory_used(self) -> int:
        """The bytes that the sandbox holds, measured from outside. This blocks."""
        raise NotImplementedError


class SocketInstance(Instance):
    """An instance whose stream is a socket."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def read(self) -> bytes:
        with suppress(OSError):
            return await self._reader.read(WINDOW)
        return b""

    def write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    async def drain(self) -> None:
        with suppress(OSError):
            await self._writer.drain()


class Backend(ABC):
    """Starts sandboxes on storage: the pair of lasting folders, under a name that the caller picks.

    Storage is not named for its session, because a warm sandbox starts before its session is known.
    """

    #: Whether workers on other machines can reach the same storage, so that sessions are recorded in the cluster.
    clustered = False
    #: Whether a sandbox can mount an install at all, and whether it can mount one that `start` was not given.
    mounts_installs = mounts_late = True

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    async def connect(self) -> None:  # noqa: B027
        """Raise `SandboxError` if the engine is out of reach, before a session is noted as having storage there."""

    @abstractmethod
    async def start(self, storage: str, mounts: Mounts) -> Instance:
        """Start a guest, making the storage if it is new. Raises `SandboxError` with the cause."""

    @abstractmethod
    async def toolchain(self) -> str:
        """A text that changes with the programs that sandboxes get, and that installs therefore depend on."""

    async def has_install(self, install: Install) -> bool:
        """Whether the storage that the install was built on is still there."""
        return False

    @abstractmethod
    async def remove(self, storage: str) -> None:
        """Delete a storage that no sandbox uses. One that does not exist is no error."""

    @abstractmethod
    async def collect(self) -> None:
        """Remove what dead runners of this state folder left behind. It never removes storage."""

    @abstractmethod
    async def diagnose(self) -> list[Check]:
        """What this back end needs of the machine, and whether it has it."""

    async def aclose(self) -> None:  # noqa: B027
        """Release connections to the engine."""


def out_of_memory(limits: Limits) -> str:
    return f"ran out of memory ({limits.memory_bytes >> 20} MiB, limits.memory_bytes)"


def time_zone() -> str | None:
    """The name of the machine's time zone, such as `Europe/Berlin`, if its link tells it."""
    with suppress(OSError):
        return os.readlink(LOCALTIME).partition("zoneinfo/")[2] or None
    return None


def new_storage() -> str:
    return os.urandom(12).hex()


def open_backend(settings: Settings) -> Backend:
    """The back end that the settings name. Only its own module is imported."""
    backend: Backend = import_module(f"plugbox.sandbox.{settings.sandbox}").create(settings)
    return backend
