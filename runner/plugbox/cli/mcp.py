"""`plugbox mcp`: serves one server, a bare command or all plugins on stdin and stdout."""

from __future__ import annotations

import argparse
import asyncio
import re
import select
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from plugbox.cli.opening import (
    add_session_flags,
    load_settings_and_configuration,
    open_session,
    run_async,
    settings_for,
)
from plugbox.cli.stdio import Stdio
from plugbox.errors import InvalidInput, PlugboxError, ServerFailed, SessionBusy
from plugbox.sessions.session import Session
from plugbox.tasks import task_group
from plugbox.text import printable

if TYPE_CHECKING:
    from plugbox.plugins.model import Plugin
    from plugbox.sessions.live import Live

#: How often the installed plugins are checked for a change.
POLL_SECONDS = 1.0
_LAUNCHER = r"npx|npm|bunx?|uvx?|pipx|deno|node|python[\d.]*|(?:ba)?sh|env|exec|run|tool|x"
_NAME = r"[A-Za-z][\w.-]{0,39}"


class _Caller(Stdio):
    """The client's two pipes."""

    def __init__(self) -> None:
        super().__init__()
        self._input_ended = asyncio.Event()

    async def read(self) -> bytes:
        if not (data := await super().read()):
            self._input_ended.set()
        return data

    async def gone(self) -> None:
        """Wait until nobody is left to take the last answers. asyncio cannot wait for a hang-up alone."""
        await self._input_ended.wait()
        hangup = select.poll()
        hangup.register(1, select.POLLHUP)
        while not hangup.poll(0):
            await asyncio.sleep(0.5)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "plugbox mcp [OPTIONS] [SERVER] [-- COMMAND…]"
    parser.add_argument("server", metavar="SERVER", nargs="?", help="one server; without it, all plugins as one")
    add_session_flags(parser)
    parse = parser.parse_args

    def parse_up_to_the_command(words: list[str], options: argparse.Namespace) -> argparse.Namespace:
        """argparse drops `--`, and so cannot tell SERVER from COMMAND."""
        end = words.index("--") if "--" in words else len(words)
        options.server_command = words[end + 1 :] if "--" in words else None
        return parse(words[:end], options)

    parser.parse_args = parse_up_to_the_command  # type: ignore[method-assign, assignment]


def run(options: argparse.Namespace) -> int:
    return run_async(_serve(options))


def name_for(command: Sequence[str]) -> str:
    """Name a bare server for its package or program: `npx -y @scope/server-memory@1` gives `server-memory`."""
    words = (re.sub(r"(?<=.)[@=<>\[].*|\.\w\w$", "", word.rpartition("/")[2]) for word in command if word[:1] != "-")
    return next((word for word in words if not re.fullmatch(_LAUNCHER, word) and re.fullmatch(_NAME, word)), "server")


def _bare_server(options: argparse.Namespace) -> Plugin:
    """Return the plugin for `-- COMMAND`. Being the only server, it gets each grant, whatever name that has."""
    from plugbox.plugins.configuration.bare_servers import bare_server

    if options.plugin or options.config:
        raise InvalidInput("Give either a COMMAND or -p and --config. `plugbox plugins add` makes a command a plugin.")
    options.server = options.server or name_for(options.server_command)
    options.grant_env = [(options.server, *rest) for _, *rest in options.grant_env]
    return bare_server(options.server, options.server_command, settings_for(options))


async def _serve(options: argparse.Namespace) -> int:
    plugins = [] if options.server_command is None else [_bare_server(options)]
    name: str | None = options.server
    stamp = None if name else _installed(options)
    async with open_session(options, start=[name] if name else None, plugins=plugins, early=True) as session:
        from plugbox.relay.pump import pump

        caller, servers = _Caller(), session.servers
        if name:
            client = servers.connect(name)
        else:
            from plugbox.sessions.hub import connect_hub

            client = connect_hub(session)

        def failure() -> str | None:
            return status.error if name and (status := servers.status(name)).state == "failed" else None

        live: Live | None = None
        start_error: PlugboxError | None = None

        async def keep_running() -> None:
            """Start the sandbox if need be, and end the client when there can be no more answers.

            A client knows what to do about a server that exits, and not about one that refuses everything.
            """
            nonlocal live, start_error
            try:
                async with session.using() as live:
                    while name and not (failure() or live.sandbox.cause):
                        await servers.changed()
                if not name:
                    await _follow_installed(options, session, stamp)
            except PlugboxError as error:
                start_error = error
                servers.fail_waiting(error.message)
            client.end_after_answering()

        async def end_with_the_caller() -> None:
            await caller.gone()
            client.close()

        async with task_group() as group:
            tasks = [group.create_task(it) for it in (keep_running(), end_with_the_caller(), _report(session, name))]
            await pump(caller, client)
            for task in tasks:
                task.cancel()
        if start_error:
            raise start_error
        if name and live:
            live.sandbox.check()
        if cause := failure():
            raise ServerFailed(f"The MCP server {name!r} failed: {cause}", server=name)
    return 0


async def _report(session: Session, fatal: str | None) -> None:
    """Say on stderr, which editors keep, what is wrong with each server. The failure of `fatal` ends the command."""
    said: dict[str, list[str]] = {}
    while True:
        for status in session.servers.statuses():
            error = None if (status.name, status.state) == (fatal, "failed") else status.error
            if status.state != "starting":
                before, said[status.name] = said.get(status.name, []), [*filter(None, [error]), *status.warnings]
                for line in (it for it in said[status.name] if it not in before):
                    _say(f"The MCP server {status.name!r}: {line}")
        await session.servers.changed()


def _installed(options: argparse.Namespace) -> object:
    """Return a value that changes with the installed plugins, if those are what the command serves."""
    from plugbox.plugins.installed.records import installed_stamp

    return None if options.plugin or options.config else installed_stamp(settings_for(options).home)


async def _follow_installed(options: argparse.Namespace, session: Session, stamp: object) -> None:
    """Apply each change of the installed plugins, if those are what the command serves. This never returns."""
    from plugbox.plugins.installed.records import installed_stamp

    if not (session.composition.servers or session.composition.skills or session.composition.commands):
        _say("There is nothing to serve yet. Install a plugin with `plugbox plugins install`, or name one with -p.")
    while True:
        # Being in use spares the servers an idle stop. It ends for a change, which may need a new sandbox.
        with session.in_use():
            while options.plugin or options.config or (latest := installed_stamp(session.settings.home)) == stamp:
                await asyncio.sleep(POLL_SECONDS)
        before, stamp = stamp, latest
        try:
            await session.configure(lambda: load_settings_and_configuration(options)[1])
        except SessionBusy:
            stamp = before
            await asyncio.sleep(POLL_SECONDS)
        except PlugboxError as error:
            _say(f"The change of plugins was not applied: {error.message}")


def _say(text: str) -> None:
    with suppress(OSError):
        print(f"plugbox: {printable(text)}", file=sys.stderr, flush=True)
