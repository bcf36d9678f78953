"""Turns a client's entry into what an installed plugin needs: an entry with no key in it, and preferences."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_plus, urlsplit

from plugbox.editors.clients import Entry
from plugbox.errors import InvalidInput
from plugbox.gate.credentials.secrets import is_credential_header
from plugbox.plugins.formats.options import as_text
from plugbox.plugins.formats.placeholders import FOLDERS
from plugbox.plugins.model import SharedFolder
from plugbox.sandbox.protected_paths import can_show_at_own_path, check_folder
from plugbox_bridge import urls

_SYNONYMS = {"cmd": "command", "envs": "env", "uri": "url", "httpUrl": "url", "http_headers": "headers"}
_USED = {"type", "command", "args", "env", "env_vars", "env_keys", "url", "headers", "oauth"}
_USED |= {"bearer_token_env_var", "env_http_headers", "disabled_tools", "disabledTools", "excludeTools"}
#: Notes, and settings whose loss only makes the client ask or wait as it does by default.
_DROPPED = {"name", "description", "enabled", "disabled", "bundled", "gallery", "version", "required", "transport"}
_DROPPED |= {"timeout", "tool_timeout_sec", "startup_timeout_sec", "startup_timeout_ms", "alwaysLoad"}
_DROPPED |= {"autoApprove", "alwaysAllow", "trust"}
_RUNNERS = ("npx", "uvx", "uv", "pipx", "bunx", "node", "deno")
_REFERENCE = r"\$\{(?:env:)?([^{}]+?)(?::-([^{}]*))?\}"
_SCHEME_PORTS = {"postgres": 5432, "postgresql": 5432, "mysql": 3306, "redis": 6379, "mongodb": 27017}
_URL = re.compile(r"([a-z][a-z0-9+]*)://(?:[^/\s]*@)?(\[[0-9a-f:]+\]|[\w.-]+)(?::(\d{1,5}))?")
_LOGIN_IN_URL = re.compile(r"://[^/\s]*:[^/\s]+@")
#: A long run of letters and digits with both in it, or a UUID.
_RANDOM = re.compile(r"(?i)(?<![a-z\d])(?=[a-z]*+\d)(?=\d*+[a-z])[a-z\d]{16}|[a-f\d]{8}(-[a-f\d]{4}){3}-[a-f\d]{12}")


class Stays(Exception):
    """A server that cannot be moved as it is. The text says why, as a clause."""


class Imported:
    """One entry, taken apart. Raises `Stays` unless the server would work under Plugbox as it did before."""

    def __init__(self, given: Entry, environ: Mapping[str, str], home: Path, *, bare_variables: bool = False) -> None:
        """`home` is the state folder. With `bare_variables`, the client also fills `$VAR` in variables and headers."""
        #: The value of each secret, by the variable that stands for it.
        self.secrets: dict[str, str] = {}
        self.env: dict[str, str] = {}
        self.hosts: list[str] = []
        self.folders: list[SharedFolder] = []
        #: A folder that must be on Plugbox's PATH.
        self.path: str | None = None
        self._environ, self._home, self._bare_variables = environ, home, bare_variables
        self._referenced: list[str] = []
        fields = {_SYNONYMS.get(key, key): value for key, value in given.items() if value not in (None, [], {}, "")}
        if unknown := sorted(fields.keys() - _USED - _DROPPED):
            raise Stays(f"Plugbox has nothing for its `{unknown[0]}`")
        self.disabled = [tool for key in fields if re.match("disabled.|exclude", key) for tool in _list(fields, key)]
        env = {name: self._filled(value, environ) for name, value in _table(fields, "env").items()}
        env |= {name: self._variable(name) for name in _list(fields, "env_keys")}
        env |= {name: self._variable(name) for name in _list(fields, "env_vars") if name in environ}
        self._environ = {**environ, **env}
        if "url" in fields:
            self.entry = self._remote(fields | ({"type": "http"} if "httpUrl" in given else {}))
        elif not isinstance(command := fields.get("command"), str):
            raise Stays("it has neither a command nor a URL")
        else:
            args = [self._filled(it, self._environ, is_argument=True) for it in _list(fields, "args")]
            command = self._filled(command, environ, is_argument=True)
            remote = _behind_mcp_remote(command, args)
            self.entry = self._remote(remote) if remote else self._stdio(command, args, env)

    def _stdio(self, command: str, args: list[str], env: dict[str, str]) -> Entry:
        folder, program = os.path.split(command)
        if program in ("docker", "podman"):
            raise Stays("it starts a container, which a sandbox cannot")
        if os.path.isabs(folder) and program in _RUNNERS:
            command, self.path = program, folder
        elif folder and not command.startswith(("/usr/", "/bin/")):
            raise Stays(f"its program is the file {command}, which a sandbox does not see")
        for name, value in env.items():
            if name == "PATH":  # It names the host's folders.
                self.path = value
                continue
            self._open_what_it_names(value := _with_home(value))
            if self._is_secret(name, value):
                self.secrets[name] = value
            else:
                self.env[name] = value
        words = []
        for before, word in zip(["", *args], args, strict=False):
            flag, equals, value = word.partition("=") if re.match(r"[\w-]+=", word) else ("", "", word)
            self._open_what_it_names(value := _with_home(value))
            label = flag or (before if re.fullmatch(r"--?[\w-]+", before) and value[:1] != "-" else "")
            if self._is_secret(label, value):
                value = self._hidden(label or "argument", value)
            words.append(f"{flag}{equals}{value}")
        return {"command": command, "args": words}

    def _remote(self, fields: dict[str, Any]) -> Entry:
        url = self._filled(as_text(fields["url"]), self._environ, is_argument=True)
        try:
            origin, parts = urls.parse(url)[0], urlsplit(url.strip())
        except ValueError as error:
            raise Stays(str(error)) from None
        self._open_what_it_names(str(origin))
        headers = {name: self._filled(value, self._environ) for name, value in _table(fields, "headers").items()}
        named = _table(fields, "env_http_headers")
        headers |= {name: self._variable(variable) for name, variable in named.items()}
        if variable := fields.get("bearer_token_env_var"):
            headers["Authorization"] = f"Bearer {self._variable(as_text(variable))}"
        for name, value in headers.items():
            if self._is_secret(name, value):
                scheme, key = found.groups() if (found := re.fullmatch(r"(Bearer |Basic )(.+)", value)) else ("", value)
                headers[name] = scheme + self._hidden(name, key)
        path = [self._hidden("path", unquote(it)) if self._is_secret("", it) else it for it in parts.path.split("/")]
        query = [
            f"{name}={self._hidden(name, unquote_plus(value))}" if self._is_secret(name, value) else name + is_ + value
            for name, is_, value in (pair.partition("=") for pair in parts.query.split("&"))
        ]
        guessed = "sse" if parts.path.rstrip("/").endswith("/sse") else "http"
        entry = {"type": fields.get("type", guessed), "headers": headers}
        entry["url"] = f"{origin}{'/'.join(path)}" + (f"?{'&'.join(query)}" if parts.query else "")
        if _table(fields, "oauth").keys() - {"clientId", "callbackPort", "scopes", "enabled"}:
            raise Stays("its `oauth` has settings that belong in Plugbox's [[oauth.servers]]")
        return entry | ({"oauth": fields["oauth"]} if "oauth" in fields else {})

    def _filled(self, text: str, values: Mapping[str, str], *, is_argument: bool = False) -> str:
        """With the references filled in that the client would have filled, since Plugbox reads no environment."""

        def value(found: re.Match[str]) -> str:
            name, default = found[1] or found[3], found[2]
            if name in ("userHome", "/", "pathSeparator"):
                return str(Path.home()) if name == "userHome" else "/"
            return default if default is not None and not values.get(name) else self._variable(name)

        bare = r"|\$([A-Z_][A-Z0-9_]*)" if self._bare_variables and not is_argument else "|(?!)()"
        return re.sub(_REFERENCE + bare, value, text)

    def _variable(self, name: str) -> str:
        if name.startswith("workspace"):
            raise Stays("it works in the editor's project")
        if not (value := self._environ.get(name)):
            raise Stays(f"it reads {name}, which is not set here" if name.isidentifier() else f"it reads ${{{name}}}")
        if is_credential_header(name):
            self._referenced.append(value)
        return value

    def _is_secret(self, name: str, value: str) -> bool:
        """Whether its name says so, or its looks."""
        if _LOGIN_IN_URL.search(value) or "bearer " in value.lower() or any(it in value for it in self._referenced):
            return True
        is_limit = value.isdigit() and re.search("(?i)max|limit|timeout|ttl", name)
        if not value or is_limit or _is_path(value) or value.lower() in ("true", "false"):
            return False
        if _URL.match(value):
            return is_credential_header(value.partition("?")[2]) or any(map(_looks_random, re.split("[/?&=]", value)))
        return is_credential_header(name) or _looks_random(value)

    def _hidden(self, label: str, value: str) -> str:
        """Keep a secret, and return the placeholder that stands for it."""
        base = re.sub(r"\W+", "_", label, flags=re.ASCII).strip("_0123456789").upper() or "KEY"
        names = (f"{base}_{number}" if number > 1 else base for number in count(1))
        name = next(it for it in names if it not in (*self.secrets, *self.env, *FOLDERS, "PATH", "PWD"))
        self.secrets[name] = value
        return f"${{{name}}}"

    def _open_what_it_names(self, value: str) -> None:
        """The user gave the server this folder or this address of their own network, so it keeps them."""
        if value in (".", "..") or value.startswith(("./", "../")):
            raise Stays("it works in the editor's project")
        if _is_path(value):
            self._share(value)
        found = _URL.search(value) or re.fullmatch(r"()(localhost|[\d.]+):(\d{1,5})", value)
        if found and _is_local(found[2]):
            port = found[3] or (urls.DEFAULT_PORTS | _SCHEME_PORTS).get(found[1].partition("+")[0])
            if not port:
                raise Stays(f"it names {found[2]} without a port")
            self.hosts.append(f"{found[2]}:{port}")
        elif value in ("localhost", "127.0.0.1"):
            raise Stays(f"it names {value} without a port")

    def _share(self, value: str) -> None:
        path = Path(os.path.expanduser(value))
        if path.is_relative_to("/usr") or not os.path.exists(path.parent) or not (path.parent.name or path.exists()):
            return  # The sandbox has it, or it is no path of this machine, as an API's `/v1/items` is not.
        with suppress(InvalidInput):
            check_folder(path, self._home)
            if can_show_at_own_path(path) and not Path.home().is_relative_to(path):
                self.folders.append(SharedFolder(path=str(path), read_only=False))
                return
        raise Stays(
            f"it uses {value}, which a sandbox does not see; to move it, use `plugbox plugins add` "
            "with a --folder that holds that"
        )


def _with_home(value: str) -> str:
    """In the sandbox, `~` would be the plugin's own home."""
    return os.path.expanduser(value) if value == "~" or value.startswith("~/") else value


def _behind_mcp_remote(command: str, args: list[str]) -> dict[str, Any] | None:
    """The remote server that an entry reaches through mcp-remote, whose work Plugbox does itself."""
    words = [word for word in args if word not in ("-y", "--yes", "--allow-http")]
    if os.path.basename(command) != "npx" or not words[1:] or not re.fullmatch(r"mcp-remote(@.*)?", words[0]):
        return None
    fields: dict[str, Any] = {"url": words[1], "headers": {}}
    for flag, value in zip(words[2::2], [*words[3::2], ""], strict=False):
        if flag == "--header":
            name, _, text = value.partition(":")
            fields["headers"][name.strip()] = text.strip()
        elif flag == "--transport":
            fields["type"] = value.partition("-")[0]
        else:
            raise Stays("it gives mcp-remote options that Plugbox has not")
    return fields


def _looks_random(word: str) -> bool:
    """With `@` or `#` it is a package at some commit."""
    return not re.search(r"[@#\s]", word) and _RANDOM.search(word) is not None


def _is_path(value: str) -> bool:
    return value.startswith(("/", "~/")) or value == "~"


def _is_local(host: str) -> bool:
    try:
        address = ip_address(host.strip("[]"))
    except ValueError:
        return host == "localhost"
    return address.is_private and not (address.is_link_local or address.is_unspecified)


def _list(fields: Mapping[str, Any], key: str) -> list[str]:
    if not isinstance(values := fields.get(key, []), list) or any(isinstance(it, dict | list) for it in values):
        raise Stays(f"its `{key}` is not a list of strings")
    return [as_text(it) for it in values]


def _table(fields: Mapping[str, Any], key: str) -> dict[str, str]:
    if not isinstance(values := fields.get(key, {}), dict):
        raise Stays(f"its `{key}` is not a table")
    return {str(name): as_text(value) for name, value in values.items() if value is not None}
