"""`plugbox prepare`: install and list each server ahead of time."""

import argparse
from collections.abc import Iterator, Sequence
from textwrap import indent

from plugbox.cli.opening import add_session_flags, load_settings_and_configuration, run_async, settings_for
from plugbox.cli.output import print_json
from plugbox.cli.progress import with_progress
from plugbox.plugins.configuration.composition import Configuration, compose
from plugbox.servers.installs.ahead import Preparation, prepare
from plugbox.servers.installs.installs import Reviewed
from plugbox.sessions.runner import Runner
from plugbox.settings import Settings
from plugbox.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add_session_flags(parser)
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--refresh", action="store_true", help="ask the registries for newer versions now")
    either.add_argument("--clear", action="store_true", help="instead, remove every install that is not in use now")


def run(options: argparse.Namespace) -> int:
    return run_async(_clear(options) if options.clear else _prepare(options))


async def _prepare(options: argparse.Namespace) -> int:
    settings, configuration = load_settings_and_configuration(options)
    reviewed = options.lock.reviewed(configuration) if options.lock else None
    report = await prepare_servers(settings, configuration, refresh=options.refresh, reviewed=reviewed)
    if options.json:
        print_json({"servers": report})
    else:
        print(describe(report) or "No stdio servers. Name a package with -p.")
    return int(any(each.state == "failed" for each in report))


async def _clear(options: argparse.Namespace) -> int:
    async with Runner(settings_for(options)) as runner:
        removed = await runner.installs.collect_unused(at_once=True)
    print_json({"removed": removed}) if options.json else print(f"Installs removed: {removed}.")
    return 0


async def prepare_servers(
    settings: Settings,
    configuration: Configuration,
    *,
    refresh: bool = False,
    reviewed: dict[str, Reviewed] | None = None,
) -> list[Preparation]:
    """Install and list each stdio server, with progress on a terminal. A server's failure is in its entry."""
    report: list[Preparation] = []
    async with Runner(settings) as runner:
        runner.installs.reviewed = reviewed or {}
        work = prepare(runner.installs, compose(configuration), report, refresh=refresh)
        await with_progress(work, lambda: [(each.name, each.state) for each in report])
    return report


def describe(report: Sequence[Preparation]) -> str:
    return printable("\n".join(line for each in report for line in _lines(each)))


def _lines(server: Preparation) -> Iterator[str]:
    install = "installed" if server.installed else "runs as it is written"
    tools = "not listed" if server.tools is None else f"{len(server.tools)} tool{'s' * (len(server.tools) != 1)}"
    outcome = "failed" if server.state == "failed" else f"{install}, {tools}"
    yield f"server {server.name}, from {server.plugin}: {outcome}"
    if server.reason:
        yield indent(server.reason[0].upper() + server.reason[1:], "  ")
    if server.installed and server.tools is None:
        yield "  It may need those, or a folder of yours. `plugbox tools` starts it with them, and says if it works."
