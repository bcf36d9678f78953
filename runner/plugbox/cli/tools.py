"""`plugbox tools`: start the servers, and print the session report."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from textwrap import shorten
from typing import TYPE_CHECKING

from plugbox.cli.describing import one_line
from plugbox.cli.opening import add_session_flags, open_session, run_async
from plugbox.cli.output import print_json
from plugbox.cli.progress import wait_for_servers
from plugbox.plugins.model import Finding

if TYPE_CHECKING:
    from plugbox.sessions.report import Report


def configure(parser: argparse.ArgumentParser) -> None:
    add_session_flags(parser)


def run(options: argparse.Namespace) -> int:
    return run_async(_tools(options))


async def _tools(options: argparse.Namespace) -> int:
    async with open_session(options) as session:
        await wait_for_servers(session)
        report = session.report()
        async with session.using() as live:
            for name in sorted(session.composition.disabled_tools - live.servers.hidden()):
                reason = f"No ready server has the tool {name!r}, so only an agent's own tool of that name is disabled."
                report.warnings.append(Finding("disabledTools", reason))
        if options.json:
            print_json(report)
        else:
            print(
                "\n".join(map(one_line, _lines(report))) or "No servers or skills. Name a package with -p.", flush=True
            )
    return 0  # A failed server is part of the report, as it is of a turn.


def _lines(report: Report) -> Iterator[str]:
    for server in report.servers:
        origin = f", from {server.plugin}" if server.plugin else ""
        yield f"server {server.name} ({server.transport}{origin}): {server.state}"
        lines = server.error.split("\n") if server.error else [", ".join(server.tools) or "no tools"]
        yield from (f"  {line}" for line in lines)
    for skill in report.skills:
        yield f"skill {skill.name}: {shorten(skill.description, 100, placeholder='…')}"
    for kind, entries in (("command", report.commands), ("agent", report.agents)):
        for entry in entries:
            yield f"{kind} {entry['name']}: {shorten(entry['description'] or '', 100, placeholder='…')}"
    for hook in report.hooks:
        yield f"hook {hook['event']} (from {hook['plugin']})"
    for label, findings in (("skipped", report.skipped), ("warning", report.warnings)):
        for each in findings:
            where = f"{each.plugin}: {each.path}" if each.plugin else each.path
            yield f"{label} {where}: {each.reason} {each.fix or ''}".rstrip()
