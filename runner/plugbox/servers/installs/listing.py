"""Asks a server in a clean sandbox what it offers."""

import asyncio
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from plugbox.errors import ServerFailed
from plugbox.log import log
from plugbox.relay.audit import Audit
from plugbox.relay.link import Link
from plugbox.relay.relay import Relay
from plugbox.servers.installs.clean import CleanSandbox
from plugbox.servers.logs import ServerLog
from plugbox.servers.plans import Launch
from plugbox.servers.stdio import ProcessLink
from plugbox.servers.supervisor import Supervisor
from plugbox.tasks import uninterrupted


class CleanListing(NamedTuple):
    """What a server offered in a clean sandbox."""

    #: As `Relay.recall` takes it.
    snapshot: bytes
    tools: list[str]


async def list_server(clean: CleanSandbox, name: str, launch: Launch) -> CleanListing:
    """Start the server, and stop it once it has answered. Raises `ServerFailed`."""
    sandbox, limits, changed = clean.sandbox, clean.sandbox.limits, asyncio.Event()
    with TemporaryDirectory() as logs:
        output = ServerLog(Path(logs), name, clean.gate.redact, log)
        relay = Relay(name, limits.message_bytes, Audit(log, output.clean), changed.set)
        supervisor = Supervisor(relay, output, limits.server_start_seconds, log.bind(listing=name), changed.set)

        async def start() -> Link:
            process = await sandbox.spawn(
                launch.argv, env=launch.env, cwd=launch.cwd, within=launch.within, identity=launch.identity
            )
            return ProcessLink(sandbox, process, limits.message_bytes, output)

        supervisor.start(start, lambda: None)
        try:
            while supervisor.state == "starting":
                await changed.wait()
                changed.clear()
            if supervisor.error:
                raise ServerFailed(supervisor.error, server=name)
            snapshot = None
            with suppress(TimeoutError):
                async with asyncio.timeout(limits.server_start_seconds):
                    snapshot = await relay.full_snapshot()
            if not snapshot:
                raise ServerFailed("it listed no tools.", server=name)
            return CleanListing(snapshot, relay.tools.names)
        finally:
            sandbox.abort("it was stopped")  # Nothing in it is worth an orderly end.
            await uninterrupted(supervisor.stop("it has been listed."))
            relay.close()
