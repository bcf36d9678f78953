"""What is prepared for one stdio server of a session: its install, and its remembered tool list."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from plugbox.errors import PlugboxError, ServerFailed
from plugbox.log import log
from plugbox.plugins.configuration.composition import NetworkRequest
from plugbox.plugins.model import Plugin
from plugbox.sandbox import layout
from plugbox.sandbox.backend import Install
from plugbox.sandbox.identity import root_of
from plugbox.sandbox.packages import write_packages
from plugbox.sandbox.sandbox import Sandbox
from plugbox.servers.installs import jobs
from plugbox.servers.installs.installs import Installs
from plugbox.servers.installs.store import InstallRecord, key_of, write_file
from plugbox.servers.plans import Launch

if TYPE_CHECKING:
    from plugbox.servers.installs.listing import CleanListing
    from plugbox.servers.installs.request import InstallRequest

_LAUNCHERS = ("npx", "npm", "node", "bun", "bunx", "uv", "uvx", "pipx")
#: A server with nothing to install is listed for other sessions only if its start takes this long.
_SLOW_SECONDS = 1.0
_NO_SECRET = "plugbox-withholds-this-secret"


class PreparedServer:
    """One plan of one server. Making it costs no I/O.

    `folder` is the session's own in the state folder. It may be set later, as a spare has no session at first.
    """

    def __init__(
        self,
        installs: Installs,
        name: str,
        launch: Launch,
        plugin: Plugin,
        network: NetworkRequest | None,
        folder: Path | None = None,
    ) -> None:
        self._installs, self._store = installs, installs.store
        self._name, self._launch, self.plugin, self._network = name, launch, plugin, network
        self.folder = folder
        #: Whether its start is waiting for an install.
        self.installing = False
        self._install: Install | None = None
        self._started = time.monotonic()
        self._recalled: bytes | None = None
        self._pins = reviewed.pins if (reviewed := installs.reviewed.get(name)) else None
        #: The launch as a clean sandbox gets it. It is all that shapes a list there, and so is the list's key.
        self._clean_launch = clean = _without_secrets(launch, plugin.preferences.secrets_in_args)
        self._key = key_of(clean.argv, clean.env, clean.cwd, plugin.name, plugin.package.digest, self._pins)

    @cached_property
    def request(self) -> InstallRequest | None:
        """None if the command runs as it is written."""
        if self._launch.argv[0] not in _LAUNCHERS:
            return None
        from plugbox.servers.installs.request import request_for

        request = request_for(self._launch, self.plugin, self._pins)
        clean = (
            request_for(self._clean_launch, self.plugin, self._pins)
            if self._launch.argv != self._clean_launch.argv
            else request
        )
        # A secret in the arguments may be part of the recipe.
        return request if request and clean and request.recipe == clean.recipe else None

    async def known(self) -> Install | None:
        """Its install, if that is there already. A back end may have to be told before it starts the sandbox."""
        record = self.request and await self._installs.find(self.request, self._network)
        return self.request.install(record.id) if self.request and record and record.id else None

    async def prepared(self, sandbox: Sandbox) -> Launch:
        """The launch to start in this sandbox. At first use this waits for the install, under a limit of its own."""
        launch = await self._from_install(sandbox, self.request) if self.request else None
        if self._pins and not launch:
            raise ServerFailed("it cannot run from the dependencies that the lock file names.", server=self._name)
        self._started = time.monotonic()
        return launch or self._launch

    async def _from_install(self, sandbox: Sandbox, request: InstallRequest) -> Launch | None:
        installs, self._install = self._installs, None
        signs = request.signs_of_own_setup(self._launch.cwd, self._path_in(sandbox))
        # As the plugin, so that a session of format 1 has given it its earlier downloads by then.
        state = await sandbox.ask(jobs.survey, *signs, request.install("").changes, identity=self._launch.identity)
        if state == jobs.OWN_SETUP and self._pins:
            reason = "this session has its own download or registry for it, which the lock file does not cover."
            raise ServerFailed(f"{reason} Name another with --session.", server=self._name)
        if state == jobs.OWN_SETUP:
            return None
        record = await installs.shown(sandbox, request) or await installs.find(request, self._network)
        try:
            launch = await self._show(sandbox, request, record) if record else None
            if not launch and (not record or record.id):
                record = await self._make(request, record)
                launch = await self._show(sandbox, request, record)
        except PlugboxError as error:
            # The command as it is written may yet succeed, unless the policy stops it too. But it would not find
            # what the server has stored beside its code.
            if self._pins or state == jobs.HAS_CHANGES or (error.detail.get("refused") and request.recipe.packages):
                raise
            log.info("install_not_prepared", server=self._name, reason=error.message)
            return None
        if record and installs.is_stale(request, record) and not installs.is_offline(self._network):
            work = key_of(request.plugin.name, request.recipe, self._network)
            installs.in_background(work, self.install_ahead)
        return launch

    async def install_ahead(self, *, refresh: bool = False) -> InstallRecord | None:
        """Install now, or ask the registry again if that is due or `refresh` is set. None if there is no need."""
        if not (request := self.request):
            return None
        record = await self._installs.find(request, self._network)
        is_due = record and self._installs.is_stale(request, record) and not self._installs.is_offline(self._network)
        return await self._installs.make(request, self._network, record) if refresh or is_due or not record else record

    async def resolve(self) -> str | None:
        """Ask the registry what it would install now, and return that as `Recipe.pins`. None if nothing is open."""
        from plugbox.servers.installs.building import Build

        if not (request := self.request) or (request.recipe.pinned and not request.recipe.packages):
            return None
        async with self._installs.time_limit(), self._installs.clean.open(self._network) as clean:
            return await Build(clean, request).resolve()

    async def _make(self, request: InstallRequest, lost: InstallRecord | None) -> InstallRecord:
        self.installing = True
        try:
            if lost and lost.id:
                self._store.disown(lost.id)
            return await self._installs.make(request, self._network, lost)
        finally:
            self.installing = False

    async def _show(self, sandbox: Sandbox, request: InstallRequest, record: InstallRecord) -> Launch | None:
        self._install = install = await self._installs.show(sandbox, request, record) if record.id else None
        if not install:
            return None
        if request.recipe.kind == "node-project":
            paths = f"{request.recipe.project}/node_modules", f"{request.project_in(install.root)}/node_modules"
            await sandbox.ask(jobs.link, *paths, identity=self._launch.identity)
        return request.direct(self._launch, record.program, install.root, self._path_in(sandbox))

    def _path_in(self, sandbox: Sandbox) -> str:
        return sandbox.environment_of(self._launch.identity)["PATH"]

    def remembered(self) -> bytes | None:
        """What the server offered at its last start in this session, or else in a clean sandbox."""
        label, own = _read(self._own_list) if self._own_list else ("", None)
        self._recalled = own if label == self._key else _read(self._store.lists / self._key)[1]
        return self._recalled

    def remember(self, snapshot: bytes) -> None:
        """Keep what the running server offers, for this session alone. Others get a list from a clean sandbox."""
        if snapshot != self._recalled and (path := self._own_list):
            self._recalled = snapshot
            with suppress(OSError):  # Then the next start waits for the server.
                path.parent.mkdir(0o700, exist_ok=True)  # Not its parents: the session may have been removed.
                write_file(path, b"%b\n%b" % (self._key.encode(), snapshot))
        label = self._install.id if self._install else "-"
        was_slow = self._started and time.monotonic() - self._started > _SLOW_SECONDS
        if (self._install or was_slow) and _read(self._store.lists / self._key)[0] != label:
            self._installs.in_background(key_of(self._key, label), self.list_cleanly)
        self._started = 0

    async def list_cleanly(self) -> CleanListing:
        """List the server with no session's data, no secret and no network, and keep that for all sessions."""
        from plugbox.servers.installs.listing import list_server

        plugin, install = self.plugin, await self.known()
        twin = PreparedServer(self._installs, self._name, self._clean_launch, plugin, self._network)
        async with self._installs.clean.open(None, [install] if install else []) as clean:
            await clean.go_offline()
            await write_packages(clean.sandbox, {root_of(plugin): plugin.package}, [layout.plugin_data(plugin.name)])
            launch = await twin.prepared(clean.sandbox) if install else self._clean_launch
            listing = await list_server(clean, self._name, launch)
        label = install.id if install else "-"
        write_file(self._store.lists / self._key, b"%b\n%b" % (label.encode(), listing.snapshot))
        return listing

    @property
    def _own_list(self) -> Path | None:
        return self.folder and self.folder / "lists-v1" / key_of(self._name)


def _without_secrets(launch: Launch, in_arguments: bool) -> Launch:
    argv = launch.argv
    secrets = [launch.env[name] for name in launch.secrets if in_arguments and launch.env[name]]
    for secret in sorted(secrets, key=len, reverse=True):
        argv = (argv[0], *(word.replace(secret, _NO_SECRET) for word in argv[1:]))
    return replace(launch, argv=argv, env=launch.env | dict.fromkeys(launch.secrets, _NO_SECRET))


def _read(path: Path) -> tuple[str, bytes | None]:
    """A stored list's first line, which says what it is a list of, and the list. Reading it counts as a use."""
    try:
        label, _, snapshot = path.read_bytes().partition(b"\n")
        os.utime(path)
    except OSError:
        return "", None
    return label.decode(errors="replace"), snapshot
