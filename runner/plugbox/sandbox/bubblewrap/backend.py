"""Runs the guest under bubblewrap, with its storage in the state folder."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from plugbox.errors import SandboxError
from plugbox.sandbox.backend import Backend, Check, Install, Instance, Mounts, SocketInstance, out_of_memory
from plugbox.sandbox.bubblewrap import arguments, toolchains
from plugbox.sandbox.bubblewrap.cgroups import Hierarchy
from plugbox.sandbox.bubblewrap.launch import OUTDATED, Launcher
from plugbox.sandbox.bubblewrap.views import Views, install_folder
from plugbox.sandbox.guest.wire import WINDOW
from plugbox.settings import Limits
from plugbox.tasks import in_spare_thread, uninterrupted


class Bubblewrap(Backend):
    """Runs each sandbox in namespaces of its own, as a child of the worker."""

    @cached_property
    def tools(self) -> toolchains.Toolchains:
        return toolchains.discover(os.environ.get("PATH", ""), self.settings.toolchains)

    @cached_property
    def hierarchy(self) -> Hierarchy:
        return Hierarchy()

    @cached_property
    def has_java(self) -> bool:
        folders = (*self.tools.search, *toolchains.SYSTEM_PATH)
        return "java" in self.tools.commands or any(os.path.exists(f"{folder}/java") for folder in folders)

    @property
    def _storages(self) -> Path:
        return self.settings.home / "storage"

    async def start(self, storage: str, mounts: Mounts) -> Instance:
        launch = Launcher(self.settings, self.tools, self.hierarchy)
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()

        def run() -> None:
            try:
                launch.run(self._storages / storage, mounts.workspace, mounts.folders)
                done.set_result(None)
            except OSError as error:
                done.set_exception(SandboxError(f"The sandbox did not start: {error}."))
            except Exception as error:
                done.set_exception(error)

        thread = threading.Thread(target=run, name="plugbox-launch")
        thread.start()
        try:
            await asyncio.wrap_future(done)
            reader, writer = await asyncio.open_unix_connection(sock=launch.stream, limit=WINDOW)
        except BaseException:
            await uninterrupted(in_spare_thread(_abandon, thread, launch))
            raise
        return _Instance(
            launch,
            Views(self._storages / storage, launch.guest, launch.namespace, self.settings.sandbox_uid),
            reader,
            writer,
            self,
        )

    async def toolchain(self) -> str:
        return toolchains.identify(self.tools)

    async def has_install(self, install: Install) -> bool:
        return install_folder(self._storages, install).is_dir()

    async def remove(self, storage: str) -> None:
        from plugbox.sandbox.guest.trees import remove

        try:
            await in_spare_thread(remove, str(self._storages / storage))
        except OSError as error:
            raise SandboxError(f"The session's data could not be removed: {error}.") from None

    async def collect(self) -> None:
        await asyncio.to_thread(self.hierarchy.collect)

    async def diagnose(self) -> list[Check]:
        from plugbox.sandbox.bubblewrap.diagnosis import diagnose

        return await asyncio.to_thread(diagnose, self.settings.limits, self.hierarchy, self._storages)


def _abandon(thread: threading.Thread, launch: Launcher) -> None:
    thread.join()
    launch.release()
    launch.stream.close()


class _Instance(SocketInstance):
    """One running bubblewrap process, and the socket to its guest."""

    stores_locally = True

    def __init__(
        self,
        launch: Launcher,
        views: Views,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        backend: Bubblewrap,
    ) -> None:
        super().__init__(reader, writer)
        self._launch, self._views = launch, views
        self._limits: Limits = backend.settings.limits
        self.python = backend.tools.python
        self.environment = {"PATH": ":".join([arguments.BIN, *backend.tools.search, *toolchains.SYSTEM_PATH])}
        if backend.has_java:
            # Java looks for a real cgroup mount, and by default takes only a quarter of what it finds.
            self.environment["JAVA_TOOL_OPTIONS"] = f"-XX:MaxRAM={self._limits.memory_bytes} -XX:MaxRAMPercentage=60"
        if launch.shared:
            self.environment, self.home_links = launch.shared.environment(self.environment), launch.shared.home_links
        self.needs_memory_watch = "memory" not in backend.hierarchy.parents
        if "pids" not in backend.hierarchy.parents:
            # Since Linux 5.14 this counts within the sandbox's user namespace alone.
            self.rlimits = {"RLIMIT_NPROC": self._limits.processes}

    async def explain(self) -> str:
        status = await in_spare_thread(self._launch.wait, 1)
        if words := self._launch.last_error():
            return f"{words}; {OUTDATED}" if "Unknown option" in words else words
        if await self.memory_kills():
            return f"it {out_of_memory(self._limits)}"
        return "it was killed" if status in (None, -9, 128 + 9) else f"its guest ended with status {status}"

    async def stop(self) -> None:
        self._writer.transport.abort()
        await in_spare_thread(self._launch.release)
        self._views.release()

    async def hide_processes(self) -> None:
        with suppress(OSError):  # It has just ended.
            await uninterrupted(in_spare_thread(self._views.hide_processes))

    async def route_to_loopback(self, network: str) -> bool:
        with suppress(OSError):  # It has just ended.
            return await uninterrupted(in_spare_thread(self._views.route_to_loopback, network))
        return False

    async def mount(self, install: Install) -> bool:
        return await self._mount(self._views.mount, install)

    async def mount_for_building(self, install: Install) -> bool:
        return await self._mount(self._views.mount_for_building, install)

    async def _mount(self, mount: Callable[[Install], bool], install: Install) -> bool:
        try:
            return await uninterrupted(in_spare_thread(mount, install))
        except OSError as error:
            raise SandboxError(f"The install of {install.name} could not be mounted: {error}.") from None
        finally:
            if self._writer.is_closing():  # It was stopped meanwhile.
                self._views.release()

    async def memory_kills(self) -> int:
        return self._launch.cgroup.memory_kills()

    def memory_used(self) -> int:
        from plugbox.sandbox.bubblewrap.memory import used

        return used(self._launch.guest, self._limits.memory_bytes)
