"""Reads a server's entry as clients and editors write it.

All that is no secret is filled in here. The plugin's folders and its granted secrets follow at the launch.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from plugbox.plugins.findings import Findings, Violation, quoted
from plugbox.plugins.formats.declarations import LAYOUT_RULE, from_root
from plugbox.plugins.formats.documents import Document, Pointer
from plugbox.plugins.formats.mcp_json import Server, program_warnings
from plugbox.plugins.formats.options import OptionValues, as_text, how_to_set, variable_name
from plugbox.plugins.formats.placeholders import FOLDERS, RESERVED, fill, variables
from plugbox.plugins.formats.server_rules import BadServer, check_bundled, check_process, check_remote, contained
from plugbox.plugins.model import OAuthClient, Option, Preferences, RemoteServer, StdioServer
from plugbox.plugins.packages.paths import CONTAINMENT
from plugbox.plugins.packages.tree import Tree

_TRANSPORTS = {"stdio": "stdio", "local": "stdio", "http": "http", "streamablehttp": "http", "sse": "sse"}
_SYNONYMS = {"httpUrl": "url", "serverUrl": "url", "http_headers": "headers"}
#: Marks an entry whose arguments were typed as a command line. There `${VAR:-x}` is meant for the program.
VERBATIM = "verbatimArgs"
_STDIO_FIELDS = frozenset({"command", "args", "env", "cwd", VERBATIM})
_REMOTE_FIELDS = frozenset({"url", "headers", "oauth", "bearer_token_env_var"})
_NOTES = frozenset({"type", "description", "note", "title", "disabled", "enabled"})
#: What each client's name for a folder or a separator becomes.
_PLACEHOLDERS = {
    **dict.fromkeys(("CLAUDE_PLUGIN_ROOT", "CURSOR_PLUGIN_ROOT", "__dirname"), "${PLUGIN_ROOT}"),
    **dict.fromkeys(("workspaceFolder", "workspaceRoot", "PWD"), "${CLAUDE_PROJECT_DIR}"),
    **dict.fromkeys(("/", "pathSeparator"), "/"),
    **{name.upper(): f"${{HOME}}/{name}" for name in ("Desktop", "Documents", "Downloads")},
    **{name: f"${{{name}}}" for name in FOLDERS},
    "CLAUDE_PLUGIN_DATA": "${PLUGIN_DATA}",
    "userHome": "${HOME}",
}
_FILLED_LENGTH = 1_000_000
_PLACEHOLDER = re.compile(r"\$\{(env:|input:|user_config\.)?([\w./-]++)(:-[^{}]*+)?\}")


class ServerReader:
    """Reads the entries of one plugin, with the values that its user has configured."""

    def __init__(
        self,
        tree: Tree,
        findings: Findings,
        plugin: str,
        options: Mapping[str, Option],
        values: OptionValues,
        preferences: Preferences,
        *,
        in_project: bool,
    ) -> None:
        """With `in_project`, a server that names no `cwd` starts in the project, and else in the plugin's root."""
        self._tree, self._findings, self._plugin = tree, findings, plugin
        self._options, self._values, self._preferences = options, values, preferences
        self._in_project, self._filled_length = in_project, 0

    def read(self, document: Document, at: Pointer, name: str, entry: object) -> Server:
        """The server that `entry` declares. `at` is its place in `document`."""
        warnings: list[BadServer] = []
        try:
            transport, fields = _fields(entry, warnings)
            if transport == "stdio":
                server: Server = self._stdio(name, fields, warnings)
            else:
                server = self._remote(name, transport, fields, warnings)
        except BadServer as bad:
            raise Violation(bad.finding(document, at)) from None
        warnings += (*program_warnings(server, self._tree, "${CLAUDE_PROJECT_DIR}"), *self._ungranted(server))
        self._findings.warnings += dict.fromkeys(it.finding(document, at) for it in warnings)
        return server

    def _stdio(self, name: str, fields: dict[str, Any], warnings: list[BadServer]) -> StdioServer:
        command = from_root(self._settled(_text(fields, "command"), "command", warnings))
        if "/" in command and not command.startswith(("/", "./", "${")):
            command = f"./{command}"
        if command.startswith("./"):
            check_bundled(command, self._tree)
        if unset := next(iter(variables(command)), None):
            raise BadServer("command", f"${{{unset}}} in the command has no value.", self._how_to_set(unset))
        if not command or ("/" not in command and re.search(r"\s", command)):
            raise BadServer("command", f"The command {quoted(command)} is not one word.", "Move its arguments to args.")
        given = fields.get("args", [])
        if not isinstance(given, list) or not all(isinstance(it, str | int | float) for it in given):
            raise BadServer("args", "The field args must be a list of strings.", "Put each value in double quotes.")
        args = tuple(map(as_text, given))
        if not fields.get(VERBATIM):
            args = tuple(self._argument(word, warnings) for arg in args for word in self._words(arg))
        env = {key: self._filled(value) for key, value in _texts(fields, "env").items()}
        # Passing a placeholder on under its own name asks for what every server gets.
        env = {key: value for key, value in env.items() if not (key in RESERVED and value == f"${{{key}}}")}
        server = StdioServer(name=name, command=command, args=args, env=env, cwd=self._cwd(fields, args, warnings))
        check_process(server)
        return server

    def _cwd(self, fields: dict[str, Any], args: tuple[str, ...], warnings: list[BadServer]) -> str | None:
        """None stands for the project."""
        if "cwd" not in fields:
            runs_own_script = (
                bool(args) and not args[0].startswith("/") and contained(args[0], None) in self._tree.by_path
            )
            return None if self._in_project and not runs_own_script else "./"
        cwd = self._settled(_text(fields, "cwd"), "cwd", warnings)
        cwd = cwd if cwd.startswith(("/", "$", "./")) else f"./{cwd}"
        base, _, rest = cwd.partition("/")
        if base not in (".", *(f"${{{name}}}" for name in FOLDERS)) or contained(rest, None) is None:
            reason = f"The cwd {quoted(cwd)} is not in the plugin's own folders or the project."
            raise BadServer("cwd", reason, "Leave it out, or start it with ${CLAUDE_PLUGIN_ROOT}.", CONTAINMENT)
        return cwd

    def _remote(self, name: str, transport: str, fields: dict[str, Any], warnings: list[BadServer]) -> RemoteServer:
        url = self._settled(_text(fields, "url"), "url", warnings)
        # Secrets are pinned to an origin, so the origin must be known before any is filled in.
        if unset := next(iter(variables(re.split(r"(?<![:/])[/?]", url)[0])), None):
            raise BadServer("url", f"${{{unset}}} in the url's host has no value.", self._how_to_set(unset))
        headers = _texts(fields, "headers")
        if "bearer_token_env_var" in fields:
            headers["Authorization"] = f"Bearer ${{{_text(fields, 'bearer_token_env_var')}}}"
        server = RemoteServer(
            name=name,
            transport="sse" if transport == "sse" else "http",
            url=url,
            headers={key: self._filled(value) for key, value in headers.items()},
            oauth=self._oauth(fields["oauth"], warnings) if "oauth" in fields else None,
        )
        check_remote(server, packaged=False)
        try:
            check_remote(server, packaged=True)
        except BadServer as bad:
            warnings.append(bad)
        return server

    def _oauth(self, given: object, warnings: list[BadServer]) -> OAuthClient:
        if isinstance(given, dict) and isinstance(scopes := given.get("scopes"), str):
            given = given | {"scopes": scopes.split()}
        try:
            client = msgspec.convert(given, OAuthClient)
        except msgspec.ValidationError as error:
            raise BadServer("oauth", f"In oauth: {error}.", "Correct the field.", LAYOUT_RULE) from None
        return replace(client, client_id=client.client_id and self._settled(client.client_id, "oauth", warnings))

    def _argument(self, word: str, warnings: list[BadServer]) -> str:
        if self._preferences.secrets_in_args:
            return self._filled(word)
        word = self._settled(word, "args", warnings)
        for name in variables(word):
            reason = f"${{{name}}} in args stays as written, since other programs can read a command line."
            fix = f"{self._how_to_set(name)} For a secret, pass them --secrets-in-args, and grant it."
            warnings.append(BadServer("args", reason, fix, LAYOUT_RULE))
        return word

    def _words(self, arg: str) -> tuple[str, ...]:
        """An option that is a whole argument becomes one argument for each of its values."""
        found = re.fullmatch(r"\$\{user_config\.([\w.-]+)\}", arg)
        if found and found[1] in self._values and self._options[found[1]].multiple:
            return self._option(found[1])
        return (arg,)

    def _option(self, key: str) -> tuple[str, ...]:
        self._filled_length += sum(len(value) + 1 for value in self._values[key])
        if self._filled_length > _FILLED_LENGTH:
            reason = f"Its options fill in over {_FILLED_LENGTH:,} characters, which is the limit."
            raise BadServer("", reason, "Use them in fewer places.", LAYOUT_RULE)
        return self._values[key]

    def _filled(self, text: str) -> str:
        """With options and configured variables filled in, and other placeholders in one spelling."""

        def value(found: re.Match[str]) -> str:
            kind, name, default = found.groups("")
            if kind == "user_config." and name in self._values:
                return _PLACEHOLDER.sub(folder, ",".join(self._option(name))) or default[2:]
            if kind in ("user_config.", "input:"):
                optional = name in self._options and not self._options[name].required
                name, default = variable_name(name), default or ":-" * optional
            return _PLACEHOLDERS.get(name) or f"${{{name}{default}}}"

        def folder(found: re.Match[str]) -> str:
            return _PLACEHOLDERS.get(found[2], found[0])

        return fill(_PLACEHOLDER.sub(value, text), self._preferences.env, defaults=False)

    def _settled(self, text: str, field: str, warnings: list[BadServer]) -> str:
        """As `_filled`, with each default in place of its variable."""
        text = self._filled(text)
        for name, has_default in variables(text).items():
            if has_default:
                reason = f"${{{name}}} in {field} has its default, which no granted secret replaces."
                warnings.append(BadServer(field, reason, self._how_to_set(name), LAYOUT_RULE))
        return fill(text, {})

    def _ungranted(self, server: Server) -> Iterator[BadServer]:
        stored = {(grant.server, grant.variable) for grant in self._preferences.secrets}
        if isinstance(server, StdioServer):
            texts = {"args": server.args if self._preferences.secrets_in_args else (), "env": server.env.values()}
        else:
            texts = {"url": [server.url], "headers": server.headers.values()}
        for field, values in texts.items():
            for name, has_default in variables("\n".join(values)).items():
                if not has_default and (server.name, name) not in stored:
                    reason = f"${{{name}}} in {field} stays as written unless it is granted."
                    fix = f"To give the server that secret, pass --grant-env {server.name}:{name}."
                    yield BadServer(field, reason, fix, LAYOUT_RULE)

    def _how_to_set(self, variable: str) -> str:
        return how_to_set(self._plugin, "--env", variable)


def _fields(entry: object, warnings: list[BadServer]) -> tuple[str, dict[str, Any]]:
    """The transport, and the fields that it uses."""
    if not isinstance(entry, dict):
        raise BadServer("", "The entry must be an object.", "Give it a command or a url.")
    if is_switched_off(entry):
        raise BadServer("", "The entry is switched off.", "Remove its disabled or enabled field.", LAYOUT_RULE)
    fields = {_SYNONYMS.get(field, str(field)): value for field, value in entry.items() if value is not None}
    kind = as_text(fields.get("type", "http" if "url" in fields else "stdio"))
    if not (transport := _TRANSPORTS.get(re.sub("[-_]", "", kind.lower()))):
        raise BadServer("type", f"The type {quoted(kind)} is unknown.", "The types are stdio, http and sse.")
    used = _STDIO_FIELDS if transport == "stdio" else _REMOTE_FIELDS
    for field, value in fields.items():
        if field not in used and field not in _NOTES and value not in ([], {}, ["*"]):
            reason = f"The field {quoted(field)} has no counterpart in Agent Plugins, and is ignored."
            warnings.append(BadServer(field, reason, "Do not depend on it here.", LAYOUT_RULE))
    return transport, fields


def is_switched_off(entry: object) -> bool:
    return isinstance(entry, dict) and (entry.get("disabled") is True or entry.get("enabled") is False)


def _text(fields: dict[str, Any], field: str) -> str:
    if not isinstance(value := fields.get(field), str):
        raise BadServer(field, f"The field {field} must be a string.", "Add it, in double quotes.")
    return value


def _texts(fields: dict[str, Any], field: str) -> dict[str, str]:
    if not isinstance(value := fields.get(field, {}), dict):
        raise BadServer(field, f"The field {field} must be an object of strings.", "Write it between { and }.")
    return {key: as_text(item) for key, item in value.items() if item is not None}
