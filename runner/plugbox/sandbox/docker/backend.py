"""Starts and removes containers and their volumes."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from plugbox.errors import EngineRefused, InvalidInput, SandboxError
from plugbox.log import log
from plugbox.sandbox import bundle, layout, seccomp
from plugbox.sandbox.backend import Backend, Check, Install, Instance, Mounts, PluginFolder, Workspace, time_zone
from plugbox.sandbox.docker import container, leases, views
from plugbox.sandbox.docker.container import User
from plugbox.sandbox.docker.engine import CALLS, Engine
from plugbox.sandbox.docker.images import Images
from plugbox.sandbox.docker.instance import Container
from plugbox.sandbox.docker.workspace import HostMounts, check_engine, choose_user, share
from plugbox.settings import Settings
from plugbox.tasks import in_spare_thread, uninterrupted

if TYPE_CHECKING:
    from docker import APIClient


class DockerBackend(Backend):
    """Runs each sandbox in a container, with its storage in named volumes."""

    mounts_late = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.engine = Engine()
        self.images = Images(self.engine, settings.docker)
        self._users = User(os.geteuid(), os.getegid()), User(settings.sandbox_uid, settings.sandbox_uid)
        self._lease: leases.RunnerLock | None = None
        # In a burst the first sandboxes are then ready early, and threads stay free for stopping others.
        self._starting = asyncio.Semaphore(CALLS - 2)
        #: Containers that may exist.
        self._containers: set[str] = set()

    async def connect(self) -> None:
        await self.engine.client()

    async def start(self, storage: str, mounts: Mounts) -> Instance:
        if not mounts.workspace and not mounts.folders:
            return await self._start(storage, None, mounts.installs)
        async with AsyncExitStack() as stack:
            host = await uninterrupted(self._share(mounts.workspace, mounts.folders, stack))
            try:
                instance = await self._start(storage, host, mounts.installs)
            except SandboxError as error:
                if "bind source path does not exist" not in error.message:
                    raise
                cause = "The engine does not see the files that Plugbox sees; --workspace needs a local engine."
                raise SandboxError(f"{cause} {error.message}") from None
            instance.environment, instance.home_links = (
                host.shared.environment(instance.environment),
                host.shared.home_links,
            )
            instance.after_stop = stack.pop_all()
            return instance

    async def _start(self, storage: str, host: HostMounts | None, installs: Sequence[Install]) -> Container:
        chosen = await self._owner(storage)
        for folder, owner in sorted(host.owners if host else (), key=lambda it: it[0].read_only):
            chosen = choose_user(*self._users, chosen, folder, owner)
        user = choose_user(*self._users, chosen, None, None)
        image = await self.images.prepare(user, host.links if host else None)
        rules = seccomp.program(
            image.machine,
            shares_files=bool(host),
            pins_cpus=False,
            allows_set_gid=bool(host and host.shared.allows_set_gid),
        )
        mounts = host.mounts if host else []
        runner = self._runner()

        async def launch(shown: views.Views) -> Container:
            labels = {container.RUNNER_LABEL: runner, container.VIEWS_LABEL: shown.label}
            view = shown.mount(container.labels(self.settings, user, storage))
            body = container.configuration(self.settings, image.id, user, storage, labels, [view, *mounts])
            instance = await self._launch(f"plugbox-{storage}-{os.urandom(4).hex()}", body)
            instance.installs = shown.installs
            return instance

        async with leases.starting(self.settings.home, storage), self._starting:
            shown = await self.engine.call(partial(views.choose, storage, installs, user))
            try:
                instance = await launch(shown)
            except EngineRefused as error:
                if not shown.options:
                    raise
                log.info("install_not_mounted", cause=error.message)  # As on a rootless engine. They are copied.
                instance = await launch(views.Views(storage))
        instance.environment = ({"TZ": zone} if (zone := time_zone()) else {}) | image.environment
        instance.write(bundle.entry(rules, host.inodes if host else ()))
        return instance

    async def toolchain(self) -> str:
        return f"{await self.images.runtimes()} {choose_user(*self._users, None, None, None)}"

    async def has_install(self, install: Install) -> bool:
        return await self._owner(install.id) is not None

    async def _launch(self, name: str, body: dict[str, Any]) -> Container:
        self._containers.add(name)
        instance = None
        try:
            # A removal must not overtake the creation.
            created = await uninterrupted(self.engine.call(lambda c: c.create_container_from_config(body, name)))
            _check_limits(created.get("Warnings") or [])
            instance = Container(self.engine, name, await self.engine.attach(name), self.settings.limits, self._discard)
            await uninterrupted(self.engine.call(lambda client: client.start(name)))
        except BaseException:
            await uninterrupted(instance.stop() if instance else self._discard(name))
            raise
        return instance

    async def remove(self, storage: str) -> None:
        for name in container.volumes(storage).values():
            try:
                await self.engine.call(partial(_remove_volume, name))
            except EngineRefused as error:
                if error.http_status != 409:
                    raise
                await self.collect()  # An orphan may hold it.
                await self.engine.call(partial(_remove_volume, name))

    async def collect(self) -> None:
        await self.engine.client()
        for lease in leases.abandoned(self.settings.home, self.engine.host):
            settled = False
            try:
                await self.engine.call(partial(_remove_containers, f"{container.RUNNER_LABEL}={lease.label}"))
                settled = True
            finally:
                lease.release(settled=settled)

    async def diagnose(self) -> list[Check]:
        from plugbox.sandbox.docker.diagnosis import diagnose

        return await diagnose(self.engine, self.images, self.settings)

    async def aclose(self) -> None:
        if self._lease:
            self._lease.release(settled=not self._containers)
        self._lease = None
        self.engine.close()

    def _runner(self) -> str:
        try:
            self._lease = self._lease or leases.acquire(self.settings.home, self.engine.host)
        except OSError as error:
            raise SandboxError(f"The sandbox did not start: {error}.") from None
        return self._lease.label

    async def _share(
        self, workspace: Workspace | None, folders: Sequence[PluginFolder], stack: AsyncExitStack
    ) -> HostMounts:
        info = await self.engine.call(lambda client: client.info())
        try:
            self._runner()  # This makes the state folder, which may have to be hidden.
            host = await in_spare_thread(share, workspace, folders, self.settings.home, self.engine.socket)
        except OSError as error:
            raise InvalidInput(f"A folder cannot be shared: {error}.") from None
        stack.push_async_callback(in_spare_thread, host.shared.release)
        for folder, _ in host.owners:
            check_engine(info, folder)
        return host

    async def _owner(self, storage: str) -> User | None:
        """A storage keeps the user that it was made for."""
        try:
            volume = await self.engine.call(lambda c: c.inspect_volume(container.volumes(storage)[layout.STATE]))
        except EngineRefused as error:
            if error.http_status == 404:
                return None
            raise
        label = (volume["Labels"] or {}).get(container.USER_LABEL)
        return User(*map(int, label.split(":"))) if label else None

    async def _discard(self, name: str) -> None:
        try:
            await self.engine.call(partial(_remove_container, name))
            self._containers.discard(name)
        except SandboxError as error:
            log.info("container_left", container=name, cause=error.message)


def _check_limits(warnings: list[str]) -> None:
    """An engine that cannot hold a limit only warns."""
    if dropped := [warning for warning in warnings if "discarded" in warning.lower()]:
        raise SandboxError(
            f"The Docker engine cannot hold the sandbox's limits: {' '.join(dropped)} Give the engine the memory, "
            "pids and cpu controllers, or use --sandbox bubblewrap."
        )


def _remove_container(name: str, client: "APIClient") -> None:
    """Returns once it is gone."""
    from docker.errors import APIError, NotFound

    with suppress(NotFound):
        try:
            client.remove_container(name, v=True, force=True)
        except APIError as error:
            if error.status_code != 409:
                raise
            client.wait(name, timeout=client.timeout, condition="removed")  # The engine is at it already.


def _remove_containers(label: str, client: "APIClient") -> None:
    for found in client.containers(all=True, filters={"label": label}):
        _remove_container(found["Id"], client)


def _remove_volume(name: str, client: "APIClient") -> None:
    from docker.errors import NotFound

    with suppress(NotFound):
        client.remove_volume(name)
