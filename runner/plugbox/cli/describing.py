"""A plugin and its findings, as text for a terminal."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence

from plugbox.plugins.model import Finding, Plugin, RemoteServer, StdioServer
from plugbox.text import printable


def one_line(text: str) -> str:
    """A package's text must not be able to start a line, and so pass for a line of Plugbox's own."""
    return printable(text.replace("\n", "\\n"))


def print_rows(rows: Sequence[Sequence[str]], *, cut: bool = False) -> None:
    """Print a table with its columns aligned. With `cut`, a row on a terminal takes one line."""
    cells = [list(map(one_line, row)) for row in rows]
    widths = [min(max(map(len, column)), 60) for column in zip(*cells, strict=True)]
    room = shutil.get_terminal_size().columns if cut and sys.stdout.isatty() else None
    for row in cells:
        line = "  ".join(map(str.ljust, row, widths)).rstrip()
        print(line if room is None or len(line) <= room else line[: room - 1] + "…")


def title(plugin: Plugin) -> str:
    return one_line(f"{plugin.name} {plugin.manifest.get('version', '')}".rstrip())


def component_lines(plugin: Plugin) -> Iterator[str]:
    """What the plugin will run, what it will contact, and its prompts."""
    for server in plugin.mcp_servers:
        yield one_line(f"server {server.name} {_action(server)}")
    for skill in plugin.skills:
        yield one_line(f"skill {skill.name}")
    for command in plugin.commands:
        yield one_line(f"command /{command.name}")
    for agent in plugin.agents:
        yield one_line(f"agent {agent.name}")
    for hook in plugin.hooks:
        yield one_line(f"hook {' '.join(filter(None, (hook.event, hook.matcher, hook.condition)))} runs {hook.script}")
    if plugin.bin:
        yield f"programs in {plugin.bin}/, on the agent's PATH"


def plugin_findings(plugin: Plugin, root: str = "") -> Iterator[str]:
    for kind, findings in (("skipped", plugin.skipped), ("warning", plugin.warnings)):
        for finding in findings:
            yield from finding_lines(finding, kind, root)


def finding_lines(finding: Finding, kind: str, root: str = "") -> Iterator[str]:
    """In the form `file:line: kind: reason`, which editors and CI systems link to the file."""
    file = finding.file or finding.path
    place = os.path.join(root, file) + (f":{finding.line}" if finding.line else "")
    subject = f" {finding.path.removeprefix(f'{file}#/')}" if finding.path != file else ""
    rule = f" [{finding.rule}]" if finding.rule else ""
    yield one_line(f"{place}: {kind}{subject}: {finding.reason}{rule}")
    if finding.fix:
        yield one_line(f"  fix: {finding.fix}")


def _action(server: StdioServer | RemoteServer) -> str:
    if isinstance(server, RemoteServer):
        headers = f", sending {', '.join(server.headers)}" if server.headers else ""
        return f"contacts {server.url} ({server.transport}{headers})"
    env = [f"{name}={shlex.quote(value)}" for name, value in server.env.items()]
    folder = f" (in {server.cwd})" if server.cwd else ""
    return f"runs {' '.join([*env, shlex.join([server.command, *server.args])])}{folder}"
