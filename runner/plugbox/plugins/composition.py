"""The effective configuration: what a session runs with (UHP Plugins §4)."""

from typing import Literal

from msgspec import Struct

from plugbox.plugins.model import Finding, Plugin, RemoteServer, Skill, StdioServer


class NetworkRequest(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """A configuration's own egress policy. It can only narrow the operator's."""

    policy: Literal["public", "allowlist", "none"] = "public"
    allow_hosts: tuple[str, ...] = ()


class EffectiveServer(Struct, frozen=True):
    """A server and the plugin that brought it. A stdio server always has one."""

    spec: StdioServer | RemoteServer
    plugin: Plugin | None = None


class Composition(Struct, frozen=True, kw_only=True):
    """Only what is enabled, with every name unique."""

    plugins: tuple[Plugin, ...] = ()
    servers: tuple[EffectiveServer, ...] = ()
    skills: tuple[Skill, ...] = ()
    disabled_tools: frozenset[str] = frozenset()
    network: NetworkRequest | None = None
    skipped: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
