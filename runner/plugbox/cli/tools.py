"""`plugbox tools`: start the servers, and print the session report."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from textwrap import shorten
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import asdict

from plugbox.cli.describing import one_line
from plugbox.cli.opening import add_session_flags, open_session, run_async
from plugbox.cli.output import print_json
from plugbox.cli.progress import wait_for_servers
from plugbox.plugins.model import Finding

if TYPE_CHECKING:
    from plugbox.servers.set import ServerSet
    from plugbox.servers.status import ServerStatus
    from plugbox.sessions.report import Report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-l", "--long", action="store_true", help="also show each tool's description and schema")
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
            tools = {it.name: _definitions(live.servers, it) for it in report.servers} if options.long else {}
        if options.json:
            servers = [asdict(it) | {"definitions": tools[it.name]} if tools else it for it in report.servers]
            print_json(asdict(report) | {"servers": servers})
        else:
            print(
                "\n".join(map(one_line, _lines(report, tools))) or "No servers or skills. Name a package with -p.",
                flush=True,
            )
    return 0  # A failed server is part of the report, as it is of a turn.


def _definitions(servers: ServerSet, server: ServerStatus) -> list[dict[str, Any]]:
    return [msgspec.json.decode(found) for name in server.tools if (found := servers.tool(server.name, name))]


def _tool_lines(tool: dict[str, Any]) -> Iterator[str]:
    """The whole description is shown, since that is what a model reads, and where an author could hide orders."""
    yield f"  {tool['name']}"
    yield from (f"    {line}" for line in str(tool.get("description") or "").strip().splitlines())
    match tool.get("inputSchema"):
        case {"properties": dict(properties), **schema}:
            required = names if isinstance(names := schema.get("required"), list) else []
            for name, about in properties.items():
                rest = dict(about) if isinstance(about, dict) else {}
                words, kind = rest.pop("description", ""), rest.pop("type", "")
                facts = [str(kind), "required" * (name in required), msgspec.json.encode(rest).decode() * bool(rest)]
                yield f"    - {name} ({', '.join(filter(None, facts))}) {words}".rstrip()


def _lines(report: Report, tools: dict[str, list[dict[str, Any]]]) -> Iterator[str]:
    for server in report.servers:
        origin = f", from {server.plugin}" if server.plugin else ""
        yield f"server {server.name} ({server.transport}{origin}): {server.state}"
        if tools.get(server.name):
            yield from (line for tool in tools[server.name] for line in _tool_lines(tool))
        else:
            lines = server.error.split("\n") if server.error else [", ".join(server.tools) or "no tools"]
            yield from (f"  {line}" for line in lines)
        yield from (f"  warning: {warning}" for warning in server.warnings)
    for skill in report.skills:
        yield f"skill {skill.name}: {shorten(skill.description, 100, placeholder='…')}"
    for kind, entries in (("command", report.commands), ("agent", report.agents)):
        for entry in entries:
            yield f"{kind} {entry['name']}: {shorten(entry['description'] or '', 100, placeholder='…')}"
    for hook in report.hooks:
        yield f"hook {hook['event']} (from {hook['plugin']})"
    for label, findings in (("skipped", report.skipped), ("warning", report.warnings)):
        for each in findings:
            yield f"{label} {each.place}: {each.advice}"
