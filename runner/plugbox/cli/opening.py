"""What the commands that open a session have in common: their flags, and their event loop."""

from __future__ import annotations

import argparse
import asyncio
import os
import signal
from collections.abc import AsyncIterator, Collection, Coroutine, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from msgspec.structs import replace

from plugbox.cli import network
from plugbox.sandbox.backend import Workspace
from plugbox.sessions.plan import Plan, checked_workspace, composed
from plugbox.sessions.runner import Runner
from plugbox.sessions.session import Session
from plugbox.settings import BackendName, Settings

if TYPE_CHECKING:
    from plugbox.plugins.configuration.composition import Configuration
    from plugbox.plugins.model import Plugin
    from plugbox.sessions.plan import Configurable


def add_sandbox_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sandbox", choices=get_args(BackendName), help="the back end")
    parser.add_argument("-v", "--verbose", action="store_true", help="log each tool call and connection on stderr")


def add_session_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-p", "--plugin", action="append", default=[], metavar="SOURCE", help="a package to run; repeatable")
    add("--config", type=Path, metavar="FILE", help="a configuration, as JSON")
    add("--session", default="default", metavar="ID", help="the session, which keeps its data (default: default)")
    add("--disable", action="append", default=[], metavar="TOOL", help="hide TOOL or SERVER/TOOL; repeatable")
    add(
        "--workspace",
        type=_workspace,
        metavar="DIR[:ro|:git]",
        help="show this folder as /workspace; :ro to read only, :git to let it write to .git",
    )
    add("--account", metavar="NAME", help="which of your logins remote servers get")
    add("--strict", action="store_true", help="take Agent Plugins packages only")
    add("--locked", action="store_true", help="run only what the lock file has; by default, all of it")
    add("--lockfile", type=Path, default=Path("plugbox.lock"), metavar="FILE", help="default: plugbox.lock")
    parser.set_defaults(lock=None)
    add_sandbox_flags(parser)
    network.add_flags(parser)


def _workspace(text: str) -> Workspace:
    folder, _, mode = text.rpartition(":") if text.endswith((":ro", ":rw", ":git")) else (text, "", "")
    if not folder:
        raise argparse.ArgumentTypeError("name a folder")
    return Workspace(Path(folder), read_only=mode == "ro", git=mode == "git")


def settings_for(options: argparse.Namespace) -> Settings:
    """The operator's settings under the flags of `add_sandbox_flags`. A command ends too soon to use a pool."""
    settings = Settings.load()
    level = "info" if options.verbose else settings.log_level
    if getattr(options, "account", None):
        settings = replace(settings, oauth=replace(settings.oauth, account=options.account))
    docker = replace(settings.docker, agents=True) if "agent" in options else settings.docker
    return replace(settings, sandbox=options.sandbox or settings.sandbox, docker=docker, log_level=level, pool_size=0)


def _configuration(options: argparse.Namespace, settings: Settings, plugins: Sequence[Plugin]) -> Configuration:
    from plugbox.plugins.configuration.composition import Configuration
    from plugbox.plugins.loading import load

    if options.locked and not options.lock:
        from plugbox.lockfile.holding import Lockfile

        options.lock = Lockfile(options.lockfile, settings)  # Read once, so that a reload keeps to the same one.
    base = Configuration()
    if options.config:
        from plugbox.plugins.config_file import read_configuration

        base = read_configuration(options.config, settings, strict=options.strict)
    elif options.lock and not (options.plugin or plugins):
        base = options.lock.configuration()
    elif not (options.plugin or plugins):
        from plugbox.plugins.installed.installation import enabled_plugins

        base = Configuration(plugins=enabled_plugins(settings))
    named = [load(source, strict=options.strict, settings=settings) for source in options.plugin]
    configuration = replace(
        base,
        plugins=[*base.plugins, *named, *plugins],
        disabled_tools=[*base.disabled_tools, *options.disable],
        strict=options.strict,
    )
    return options.lock.hold(configuration) if options.lock else configuration


def load_settings_and_configuration(
    options: argparse.Namespace, plugins: Sequence[Plugin] = ()
) -> tuple[Settings, Configuration]:
    """Return what the flags of `add_session_flags` describe. `plugins` take the place of the installed ones."""
    settings = settings_for(options)
    configuration = _configuration(options, settings, plugins)
    sources = [each.source or each.digest_source for each in configuration.plugins]
    return network.apply_flags(options, settings, sources), configuration


@asynccontextmanager
async def open_session(
    options: argparse.Namespace,
    *,
    start: Collection[str] | None = None,
    plugins: Sequence[Plugin] = (),
    early: bool = False,
) -> AsyncIterator[Session]:
    """Yield the session that the flags describe. Its servers, or those in `start`, are starting.

    With `early`, a sandbox that is slow to start is left to the session's first use, and clients can connect at once.
    """
    configuration: Configurable
    reviewed = None
    if options.grant_env or options.locked:  # Grants and pins follow the packages, so those must load first.
        settings, configuration = load_settings_and_configuration(options, plugins)
        reviewed = options.lock.reviewed(configuration) if options.lock else None
    else:
        settings = network.apply_flags(options, settings_for(options), [])
        configuration = partial(_configuration, options, settings, plugins)
    async with Runner(settings) as runner:
        if reviewed:
            runner.installs.reviewed = reviewed
        session = runner.session(options.session)
        session.checks_sources = True  # Unlike a program, the user of a command may not know what a session has held.
        if early and not runner.starts_quickly:
            composition = composed(configuration() if callable(configuration) else configuration)
            names, shared = None if start is None else frozenset(start), checked_workspace(options.workspace)
            await session.preload(Plan(composition, shared, names, session.login_owners))
            yield session
            return
        yield await runner.open(options.session, configuration, workspace=options.workspace, start=start, wait=False)


def run_async(command: Coroutine[Any, Any, int]) -> int:
    """Run a command. Ctrl-C, SIGTERM and SIGHUP end it in order, servers first. A second Ctrl-C ends it at once."""

    async def guarded() -> int:
        task = asyncio.current_task()
        assert task
        received: list[int] = []

        def stop(number: int) -> None:
            if number == signal.SIGINT and received:
                os._exit(128 + number)  # The sandbox ends when its stream closes.
            received.append(number)
            task.cancel()

        loop = asyncio.get_running_loop()
        numbers = [
            it for it in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(it) != signal.SIG_IGN
        ]
        for number in numbers:
            loop.add_signal_handler(number, stop, number)
        try:
            return await command
        except asyncio.CancelledError:
            if not received:
                raise
            return 128 + received[0]
        finally:
            for number in numbers:  # asyncio prints a traceback for a signal that comes while its loop closes.
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_DFL)

    return asyncio.run(guarded())
