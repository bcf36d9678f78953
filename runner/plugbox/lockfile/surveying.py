"""Finds what a configuration's servers depend on and offer, by resolving and running them."""

import os
import re
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from plugbox.errors import InvalidInput, PlugboxError, ServerFailed, SessionNotFound
from plugbox.lockfile.differences import behaviour_differences
from plugbox.lockfile.entries import server_entry
from plugbox.lockfile.model import LockedServer
from plugbox.plugins.configuration.composition import Composition, Configuration, compose
from plugbox.plugins.model import Plugin, StdioServer
from plugbox.relay.snapshot import Snapshot
from plugbox.sandbox.backend import Workspace
from plugbox.servers.installs.ahead import prepared_servers
from plugbox.servers.installs.installs import Reviewed
from plugbox.servers.installs.projects import read_manifest
from plugbox.servers.installs.server import PreparedServer
from plugbox.sessions.runner import Runner
from plugbox.tasks import task_group, uninterrupted

T = TypeVar("T")
_DOWNLOADS = (
    r"(?<![\w.-])(npx|bunx|uvx|pipx|(pnpm|yarn) +dlx|uv +(tool +)?run|(npm|bun|pip3?) +(install|exec|x|i))(?![\w.-])"
)


async def survey(runner: Runner, configuration: Configuration, workspace: Workspace | None) -> dict[str, LockedServer]:
    """Pin each server's dependencies, and list its tools from those, in a new session with the user's grants."""
    composition = compose(configuration)
    servers = await prepared_servers(runner.installs, composition)
    for source in composition.servers:
        spec = source.spec
        if isinstance(spec, StdioServer) and re.search(_DOWNLOADS, _unprepared_part(spec, servers[spec.name])):
            raise InvalidInput(
                f"The server {spec.name} downloads its code in a way that cannot be locked. "
                "Write its command as docs/installs.md shows."
            )
    pins = dict(zip(servers, await _all([_resolve(name, it) for name, it in servers.items()]), strict=True))
    runner.installs.reviewed = {name: Reviewed(text) for name, text in pins.items()}
    name = f"lock-{os.urandom(6).hex()}"
    try:
        session = await runner.open(name, configuration, workspace=workspace)
        found = {}
        for source, status in zip(composition.servers, session.report().servers, strict=True):
            if status.state != "ready":
                raise ServerFailed(
                    f"Cannot lock {status.name}, since it did not start: {status.error}", server=status.name
                )
            tools = {
                tool: msgspec.json.decode(session.servers.tool(status.name, tool) or b"{}") for tool in status.tools
            }
            found[status.name] = replace(
                server_entry(source.spec), dependencies=_lines(pins.get(status.name)), tools=tools
            )
        return found
    finally:
        with suppress(SessionNotFound):
            await uninterrupted(runner.remove(name))


def _unprepared_part(spec: StdioServer, server: PreparedServer) -> str:
    """What runs at each start: the command, and the scripts of a `package.json` that it names."""
    request, package = server.request, server.plugin.package
    if request and request.recipe.kind != "node-project":
        return ""
    words = list(request.command.arguments if request else (spec.command, *spec.args))
    names = {prefix + word for word in words for prefix in ("", "pre", "post")}
    if words[0] in ("npm", "bun", "pnpm", "yarn"):
        for file in package.files:
            if file.path.rpartition("/")[2] == "package.json" and "node_modules/" not in file.path:
                scripts = read_manifest(b"".join(package.read(file))).scripts
                words += [script for name, script in scripts.items() if name in names]
    return " ".join(words)


async def update_differences(runner: Runner, old: Plugin, new: Plugin) -> list[str]:
    """How the dependencies and tools of two versions differ. The new one runs only in clean sandboxes."""
    before, after = [await prepared_servers(runner.installs, _alone(plugin)) for plugin in (old, new)]

    async def compare(name: str) -> list[str]:
        subject, pair = f"server {name}", (before.get(name), after[name])
        recipes = [server and server.request and server.request.recipe for server in pair]
        try:
            entries = [await _describe(server, resolve=recipes[0] != recipes[1]) for server in pair]
        except PlugboxError as error:
            reason = error.message.partition("\n")[0].removesuffix(" Its last output:")
            return [f"? {subject}: its tools could not be compared, since in a clean sandbox {reason}"]
        return list(behaviour_differences(subject, *entries))

    return [line for lines in await _all([compare(name) for name in after]) for line in lines]


async def _all(work: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Run all at once. The first failure ends the others, and is raised as it is."""
    async with task_group() as group:
        tasks = [group.create_task(each) for each in work]
    return [task.result() for task in tasks]


def _alone(plugin: Plugin) -> Composition:
    return compose(Configuration(plugins=[replace(plugin, enabled=True)]))


async def _describe(server: PreparedServer | None, *, resolve: bool) -> LockedServer:
    if not server:
        return LockedServer(target="", tools={})
    pins = await server.resolve() if resolve else None
    if not (stored := server.remembered()):
        await server.install_ahead()
        stored = (await server.list_cleanly()).snapshot
    definitions: list[Mapping[str, Any]] = [
        msgspec.json.decode(it) for it in msgspec.json.decode(stored, type=Snapshot).tools
    ]
    return LockedServer(target="", dependencies=_lines(pins), tools={tool["name"]: tool for tool in definitions})


async def _resolve(name: str, server: PreparedServer) -> str | None:
    try:
        return await server.resolve()
    except PlugboxError as error:
        raise ServerFailed(f"Cannot lock {name}: {error.message}", server=name) from None


def _lines(pins: str | None) -> list[str] | None:
    return pins.split("\n") if pins else None
