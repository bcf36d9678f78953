"""Placeholder expansion (Agent Plugins §9). It is one pass, so inserted text is never scanned again."""

import posixpath
import re
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from plugbox.plugins.model import Hook, Plugin, RemoteServer, StdioServer

RESERVED = ("PLUGIN_ROOT", "PLUGIN_DATA")
#: The placeholders that a server of a client's layout can use for folders, once it is loaded.
FOLDERS = (*RESERVED, "CLAUDE_PROJECT_DIR", "HOME")
_VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*+)(?::-((?>\$\{\w++\}|[^{}])*+))?\}")


class Places(Struct, frozen=True, kw_only=True):
    """The folders that a plugin's placeholders name, as its programs see them."""

    root: str
    data: str
    project: str
    #: Only a server's entry can name this one.
    home: str = "${HOME}"
    #: The conversation's id, which only a prompt can name.
    session: str = "${CLAUDE_SESSION_ID}"

    def variables(self) -> dict[str, str]:
        """Each folder but the home, under every name that a client gives it."""
        return {
            **dict.fromkeys(("PLUGIN_ROOT", "CLAUDE_PLUGIN_ROOT", "CURSOR_PLUGIN_ROOT"), self.root),
            **dict.fromkeys(("PLUGIN_DATA", "CLAUDE_PLUGIN_DATA"), self.data),
            "CLAUDE_PROJECT_DIR": self.project,
        }


def fill_text(text: str, plugin: Plugin | None, places: Places, *, path: str = "") -> str:
    """The text of the skill, command or agent in the file `path`, with its folders and options filled in."""
    values = text_values(plugin, places, path)
    return re.sub(r"\$\{([\w.-]++)\}", lambda found: values.get(found[1], found[0]), text)


def text_values(plugin: Plugin | None, places: Places, path: str = "") -> dict[str, str]:
    """What each `${NAME}` stands for in the text of the file `path`."""
    values = places.variables() | {"CLAUDE_SKILL_DIR": posixpath.dirname(f"{places.root}/{path}")}
    values["CLAUDE_SESSION_ID"] = places.session
    options = plugin.option_values if plugin else {}
    return values | {f"user_config.{key}": ",".join(value) for key, value in options.items()}


def hook_process(hook: Hook, plugin: Plugin, places: Places) -> tuple[tuple[str, ...], dict[str, str]]:
    """The argv and the added environment of a command hook. A script gets its values only as variables."""
    env = plugin.preferences.env | places.variables()
    for key, value in plugin.option_values.items():
        env["CLAUDE_PLUGIN_OPTION_" + re.sub(r"\W", "_", key).upper()] = ",".join(value)
    if hook.args is None:
        return ("bash" if hook.fields.get("shell") else "sh", "-c", hook.command), env
    return tuple(fill_text(word, plugin, places) for word in (hook.command, *hook.args)), env


def expand(text: str, *, root: str, data: str) -> str:
    """Replace `${PLUGIN_ROOT}` and `${PLUGIN_DATA}`, and nothing else."""
    return re.sub(r"\$\{PLUGIN_(ROOT|DATA)\}", lambda found: root if found[1] == "ROOT" else data, text)


def fill(text: str, values: Mapping[str, str], *, defaults: bool = True) -> str:
    """Replace `${VAR}` and `${VAR:-default}`. With neither a value nor a default that counts, the text stays."""

    def value(found: re.Match[str]) -> str:
        name, default = found.groups()
        if default is None or not defaults:
            return values.get(name, found[0])
        return values.get(name) or fill(default, values)

    return _VARIABLE.sub(value, text)


def variables(text: str, known: tuple[str, ...] = FOLDERS) -> dict[str, bool]:
    """Each variable in `text` besides the `known` ones, and whether it has a default."""
    return {found[1]: found[2] is not None for found in _VARIABLE.finditer(text) if found[1] not in known}


def launch_server(
    server: StdioServer, plugin: Plugin, places: Places, secrets: Mapping[str, str], *, shares_project: bool = True
) -> tuple[StdioServer, str]:
    """The server as it is launched, and the folder that its `cwd` must resolve inside (Agent Plugins §7.2.1).

    `secrets` fill the variables of a client's layout. They are not added to `env` themselves. A server of such a
    layout starts in the project only if the user `shares_project`, since runners load code from their working folder,
    and every plugin can write to that one.
    """
    if plugin.layout == "agent-plugins":
        added = {"PLUGIN_ROOT": places.root, "PLUGIN_DATA": places.data}
        args = tuple(expand(arg, root=places.root, data=places.data) for arg in server.args)
        env = {name: expand(value, root=places.root, data=places.data) for name, value in server.env.items()}
        folders, cwd = added, server.cwd or "."
    else:
        added = places.variables()
        folders, cwd = added | {"HOME": places.home}, server.cwd or ("${CLAUDE_PROJECT_DIR}" if shares_project else ".")
        values = {**secrets, **folders}
        allowed = plugin.preferences.secrets_in_args
        args = tuple(fill(arg, values if allowed else folders, defaults=allowed) for arg in server.args)
        env = {name: fill(value, values) for name, value in server.env.items()}
    command = fill(server.command, folders)
    launched = replace(
        server,
        command=posixpath.normpath(f"{places.root}/{server.command}") if command.startswith("./") else command,
        args=args,
        env=env | added,
        cwd=posixpath.normpath(posixpath.join(places.root, fill(cwd, folders, defaults=False))),
    )
    return launched, folders.get(cwd.partition("/")[0][2:-1], places.root)


def fill_remote(server: RemoteServer, plugin: Plugin | None, secrets: Mapping[str, str]) -> RemoteServer:
    """The server as it is dialled. Only a client's layout has variables; a header that comes out empty is left out."""
    from urllib.parse import quote

    if plugin is None or plugin.layout == "agent-plugins":
        return server
    headers = {name: filled for name, value in server.headers.items() if (filled := fill(value, secrets).strip())}
    url = fill(server.url, {name: quote(value, safe="") for name, value in secrets.items()})
    return replace(server, url=url, headers=headers)
