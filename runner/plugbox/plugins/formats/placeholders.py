"""Placeholder expansion (Agent Plugins §9). It is one pass, so inserted text is never scanned again."""

import posixpath
import re
from collections.abc import Mapping
from types import MappingProxyType

from msgspec.structs import replace

from plugbox.plugins.model import Plugin, RemoteServer, StdioServer

RESERVED = ("PLUGIN_ROOT", "PLUGIN_DATA")
_NONE: Mapping[str, str] = MappingProxyType({})
_VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*+)(?::-((?:\$\{PLUGIN_(?:ROOT|DATA)\}|[^{}])*+))?\}")


def expand(text: str, *, root: str, data: str) -> str:
    """Replace `${PLUGIN_ROOT}` and `${PLUGIN_DATA}`, and nothing else."""
    return re.sub(r"\$\{PLUGIN_(ROOT|DATA)\}", lambda found: root if found[1] == "ROOT" else data, text)


def fill(text: str, values: Mapping[str, str]) -> str:
    """Replace `${VAR}` and `${VAR:-default}`. With neither a value nor a default, the text stays."""

    def value(found: re.Match[str]) -> str:
        name, default = found.groups()
        return values.get(name, found[0]) if default is None else values.get(name) or fill(default, values)

    return _VARIABLE.sub(value, text)


def variables(text: str) -> dict[str, bool]:
    """Each variable in `text` besides the two reserved ones, and whether it has a default."""
    return {found[1]: found[2] is not None for found in _VARIABLE.finditer(text) if found[1] not in RESERVED}


def expand_server(
    server: StdioServer, plugin: Plugin, *, root: str, data: str, secrets: Mapping[str, str] = _NONE
) -> StdioServer:
    """The server as it is launched: `cwd` and a `./` command absolute, and the reserved variables in `env`.

    `secrets` fill variables in the `env` of a Claude-layout plugin. They are not added to `env` themselves.
    """
    places = {"PLUGIN_ROOT": root, "PLUGIN_DATA": data}
    if plugin.layout == "claude":
        env = {name: fill(value, {**secrets, **places}) for name, value in server.env.items()}
        env |= {f"CLAUDE_{name}": place for name, place in places.items()}
    else:
        env = {name: expand(value, root=root, data=data) for name, value in server.env.items()}
    bundled = server.command.startswith("./")
    return replace(
        server,
        command=posixpath.normpath(f"{root}/{server.command}") if bundled else server.command,
        args=tuple(expand(arg, root=root, data=data) for arg in server.args),
        env=env | places,
        cwd=posixpath.normpath(posixpath.join(root, expand(server.cwd or ".", root=root, data=data))),
    )


def fill_headers(server: RemoteServer, plugin: Plugin | None, secrets: Mapping[str, str] = _NONE) -> dict[str, str]:
    """The headers to send. Only a Claude-layout plugin's are filled; one that comes out empty is left out."""
    if plugin is None or plugin.layout != "claude":
        return dict(server.headers)
    return {name: filled for name, value in server.headers.items() if (filled := fill(value, secrets).strip())}
