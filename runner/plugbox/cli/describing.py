"""A plugin and its findings, as text for a terminal."""

import os
import shlex
from collections.abc import Iterator

from plugbox.plugins.model import Finding, Plugin, RemoteServer, StdioServer
from plugbox.text import printable


def one_line(text: str) -> str:
    """A package's text must not be able to start a line, and so pass for a line of Plugbox's own."""
    return printable(text.replace("\n", "\\n"))


def title(plugin: Plugin) -> str:
    return one_line(f"{plugin.name} {plugin.manifest.get('version', '')}".rstrip())


def component_lines(plugin: Plugin) -> Iterator[str]:
    """What the plugin will run, what it will contact, and its skills."""
    for server in plugin.mcp_servers:
        yield one_line(f"server {server.name} {_action(server)}")
    for skill in plugin.skills:
        yield one_line(f"skill {skill.name}")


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
