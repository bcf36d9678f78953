"""A loaded plugin and its components, in the words of UHP's plugin object."""

from typing import Any, Literal

from msgspec import Struct

from plugbox.plugins.packages.package import Package


class Finding(Struct, frozen=True, omit_defaults=True):
    """An entry of `skipped` or `warnings`."""

    path: str
    reason: str
    plugin: str | None = None
    line: int | None = None
    rule: str | None = None
    fix: str | None = None
    #: The file that `line` is in, where that is not `path` itself.
    file: str | None = None


class StdioServer(Struct, frozen=True, kw_only=True):
    """A server that runs in the sandbox. Placeholders stand as the package wrote them."""

    name: str
    transport: Literal["stdio"] = "stdio"
    command: str
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str | None = None


class RemoteServer(Struct, frozen=True, kw_only=True):
    """A server that the worker dials."""

    name: str
    transport: Literal["http", "sse"] = "http"
    url: str
    headers: dict[str, str] = {}
    auth: str | None = None
    enabled: bool = True


class Skill(Struct, frozen=True, kw_only=True):
    """A skill: the folder `folder` of `package`. A skill outside any plugin is a whole package."""

    name: str
    description: str
    package: Package
    folder: str = ""
    enabled: bool = True
    #: Only for a skill outside any plugin. Those of a plugin's skills are on the plugin.
    warnings: tuple[Finding, ...] = ()


class Plugin(Struct, frozen=True, kw_only=True):
    name: str
    package: Package
    manifest: dict[str, Any] = {}
    mcp_servers: tuple[StdioServer | RemoteServer, ...] = ()
    skills: tuple[Skill, ...] = ()
    skipped: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    enabled: bool = True
    layout: Literal["agent-plugins", "claude"] = "agent-plugins"
    #: Where the operator had it loaded from, in canonical form; None for a package that arrived as data.
    #: Grants follow this, never the name, which the package picks itself.
    source: str | None = None
