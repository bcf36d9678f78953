"""Placeholder expansion (Agent Plugins §9). It is one pass, so inserted text is never scanned again."""

import posixpath
import re
from collections.abc import Mapping
from types import MappingProxyType

from msgspec import Struct
from msgspec.structs import replace

from plugbox.plugins.model import Hook, Plugin, RemoteServer, StdioServer

RESERVED = ("PLUGIN_ROOT", "PLUGIN_DATA")
_NONE: Mapping[str, str] = MappingProxyType({})
_VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*+)(?::-((?:\$\{PLUGIN_(?:ROOT|DATA)\}|[^{}])*+))?\}")


class Places(Struct, frozen=True, kw_only=True):
    """The folders that a plugin's placeholders name, as its programs see them."""

    root: str
    data: str
    project: str

    def variables(self) -> dict[str, str]:
        """Each folder under every name that a client gives it."""
        return {
            **dict.fromkeys(("PLUGIN_ROOT", "CLAUDE_PLUGIN_ROOT", "CURSOR_PLUGIN_ROOT"), self.root),
            **dict.fromkeys(("PLUGIN_DATA", "CLAUDE_PLUGIN_DATA"), self.data),
            "CLAUDE_PROJECT_DIR": self.project,
        }


def fill_text(text: str, plugin: Plugin | None, places: Places, *, path: str = "") -> str:
    """The text of the skill, command or agent in the file `path`, with its folders and options filled in."""
    values = text_values(plugin, places, path)
    return re.sub(r"\$\{([\w.]++)\}", lambda found: values.get(found[1], found[0]), text)


def text_values(plugin: Plugin | None, places: Places, path: str = "") -> dict[str, str]:
    """What each `${NAME}` stands for in the text of the file `path`."""
    values = places.variables() | {"CLAUDE_SKILL_DIR": posixpath.dirname(f"{places.root}/{path}")}
    options = plugin.option_values if plugin else {}
    return values | {f"user_config.{key}": ",".join(value) for key, value in options.items()}


def hook_process(hook: Hook, plugin: Plugin, places: Places) -> tuple[tuple[str, ...], dict[str, str]]:
    """The argv and the added environment of a command hook. A script gets its values only as variables."""
    env = places.variables()
    for key, value in plugin.option_values.items():
        env["CLAUDE_PLUGIN_OPTION_" + re.sub(r"\W", "_", key).upper()] = ",".join(value)
    if hook.args is None:
        return ("sh", "-c", hook.command), env
    return tuple(fill_text(word, plugin, places) for word in (hook.command, *hook.args)), env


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
