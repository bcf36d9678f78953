"""Prepares all servers of a configuration ahead of any session."""

from typing import Literal

from msgspec import Struct

from plugbox.errors import PlugboxError
from plugbox.gate.gate import Gate
from plugbox.log import log
from plugbox.plugins.configuration.composition import Composition
from plugbox.servers.installs.installs import Installs
from plugbox.servers.installs.server import PreparedServer
from plugbox.servers.plans import Launch, plan
from plugbox.tasks import task_group


class Preparation(Struct, kw_only=True):
    """How far one stdio server has been prepared."""

    name: str
    plugin: str
    #: `failed` means that its install failed. A server that cannot be listed is still `prepared`.
    state: Literal["installing", "listing", "prepared", "failed"] = "installing"
    #: Whether sessions run it from a shared install. If not, its command runs as it is written.
    installed: bool = False
    #: What a clean sandbox listed; None if it could not.
    tools: list[str] | None = None
    #: Why it is not installed or not listed.
    reason: str | None = None


async def prepare(
    installs: Installs, composition: Composition, report: list[Preparation], *, refresh: bool = False
) -> None:
    """Install and list each stdio server. `report` gets an entry for each, which changes as the work goes on."""
    async with task_group() as group:
        for name, server in (await prepared_servers(installs, composition)).items():
            report.append(entry := Preparation(name=name, plugin=server.plugin.name))
            group.create_task(_prepare(server, entry, refresh))


async def prepared_servers(installs: Installs, composition: Composition) -> dict[str, PreparedServer]:
    """Each stdio server by name, as a session would plan it."""
    permissions = await Gate(installs.settings, log).prepare(composition)
    return {
        source.spec.name: PreparedServer(installs, source.spec.name, launch, source.plugin, composition.network)
        for source in composition.servers
        if source.plugin and isinstance(launch := plan(source, permissions), Launch)
    }


async def _prepare(server: PreparedServer, entry: Preparation, refresh: bool) -> None:
    try:
        record = await server.install_ahead(refresh=refresh)
    except PlugboxError as error:
        entry.state, entry.reason = "failed", error.message
        return
    entry.installed = bool(record and record.id)
    if record and record.reason:
        entry.reason = f"each session installs it anew, because {record.reason}."
    else:
        entry.state = "listing"
        try:
            entry.tools = (await server.list_cleanly()).tools
        except PlugboxError as error:
            entry.reason = f"with no network, secret or session's data, {error.message}"
    entry.state = "prepared"
