"""Plans, makes and undoes the change that connects one client. Every function blocks."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from plugbox.editors import files, jsonc
from plugbox.editors.clients import CLIENTS, ENTRY, Client, Entry
from plugbox.editors.importing import Imported, Stays
from plugbox.errors import InvalidInput, PlugboxError
from plugbox.gate.credentials.store import MAX_BYTES, SecretStore
from plugbox.plugins.configuration.bare_servers import added_server
from plugbox.plugins.formats.client_servers import is_switched_off
from plugbox.plugins.installed import installation
from plugbox.plugins.installed.records import read_records
from plugbox.plugins.model import Plugin, Preferences, StoredGrant
from plugbox.settings import Settings
from plugbox_bridge.oauth.store import TokenStore, digest

#: Goose lists its own parts beside the servers.
_NO_SERVERS = ("builtin", "platform", "frontend", "inline_python")
_TIMEOUTS = ("timeout", "tool_timeout_sec")


class Move(Struct, frozen=True):
    """A client's server, as the plugin that it becomes."""

    name: str
    plugin: Plugin
    imported: Imported


class Change(Struct, frozen=True):
    """What is to be done to a client's file."""

    #: Its servers as they were read.
    servers: dict[str, Any]
    put: dict[str, Entry]
    remove: list[str]
    moves: list[Move] = []
    #: The servers that are not moved, each with the reason.
    stays: dict[str, str] = {}


class _Edit(Struct):
    """What undoes one change. It holds the keys that left the file, so it is stored as a secret is."""

    #: The entries that were replaced or removed.
    entries: dict[str, Any]
    #: While the file has this digest, its text from `start` to `end` is to become `old`, or with None to be deleted.
    digest: str
    start: int
    end: int
    old: str | None


class Connection:
    """One client's file of servers, and the record of what Plugbox has done to it."""

    def __init__(self, name: str, settings: Settings, environ: Mapping[str, str] = os.environ) -> None:
        self._name, self._settings, self._environ = name, settings, environ
        self.client: Client = CLIENTS[name]
        self.path = self.client.path(environ)
        self._secrets = SecretStore(settings)
        self._records = TokenStore(str(settings.home / "connections"), lambda: settings.secret_store == "keyring")
        self._record = digest(os.fsencode(self.path))

    def plan(self, *, import_servers: bool) -> Change:
        servers = self._servers(files.read_text(self.path))
        if ENTRY in servers and not self._is_plugbox(servers[ENTRY]):
            raise InvalidInput(f"{self.path} has another server named {ENTRY}; rename it.")
        moves: list[Move] = []
        stays = {}
        for name, entry in servers.items() if import_servers else ():
            if isinstance(entry, dict) and entry.get("type") not in _NO_SERVERS and not self._is_plugbox(entry):
                try:
                    moves.append(self._move(name, entry, moves))
                except Stays as reason:
                    stays[str(name)] = str(reason)
        entry = self._entry(servers, moves)
        put = {} if servers.get(ENTRY) == entry else {ENTRY: entry}
        return Change(servers, put, [move.name for move in moves], moves, stays)

    def plan_undo(self) -> Change:
        """An entry that the user has made since, under a moved server's name, is left as it is."""
        servers = self._servers(files.read_text(self.path))
        if not (edits := self._edits()):
            raise InvalidInput(f"`plugbox connect` has made no change to {self.path}.")
        put = {name: entry for edit in edits for name, entry in edit.entries.items() if name not in servers}
        if ENTRY in edits[0].entries:
            return Change(servers, put | {ENTRY: edits[0].entries[ENTRY]}, [])
        return Change(servers, put, [ENTRY] if self._is_plugbox(servers.get(ENTRY)) else [])

    def apply(self, change: Change) -> None:
        """The file changes last, so that a failure before then leaves every server where it was."""
        old = self._unchanged_text(change)
        new = files.edited(old or "", self.client, self.path, change.put, change.remove)
        for move in change.moves:
            for grant in move.plugin.preferences.secrets:
                self._secrets.set(grant.secret, move.imported.secrets[grant.variable])
        installation.install([move.plugin for move in change.moves], self._settings)
        start = _common_length(old or "", new)
        same = _common_length((old or "")[start:][::-1], new[start:][::-1])
        entries = {name: change.servers[name] for name in (*change.put, *change.remove) if name in change.servers}
        edit = _Edit(entries, _digest(new), start, len(new) - same, old and old[start : len(old) - same])
        before = self._edits()
        self._keep([*before, edit])
        try:
            if files.read_text(self.path) != old:  # A running client has written to it meanwhile.
                raise InvalidInput(f"{self.path} has just changed, and was left as it is. Run the command again.")
            files.write_text(self.path, new)
        except (OSError, InvalidInput):
            self._keep(before)
            raise

    def undo(self, change: Change) -> None:
        """Restore the file byte for byte if nothing else has changed it, and else only its servers."""
        text = present = self._unchanged_text(change)
        for edit in reversed(self._edits()):
            if text is None or _digest(text) != edit.digest:
                text = files.edited(present or "", self.client, self.path, change.put, change.remove)
                break
            text = None if edit.old is None else text[: edit.start] + edit.old + text[edit.end :]
        files.write_text(self.path, text)
        self._keep([])

    def _servers(self, text: str | None) -> dict[str, Any]:
        return files.servers_in(text or "", self.client, self.path)

    def _unchanged_text(self, change: Change) -> str | None:
        """A running client writes to its file, so it is read again after the user's answer."""
        if self._servers(text := files.read_text(self.path)) != change.servers:
            raise InvalidInput(f"The servers in {self.path} have just changed. Run the command again.")
        return text

    def _edits(self) -> list[_Edit]:
        return msgspec.json.decode(self._records.get(self._record) or "[]", type=list[_Edit])

    def _keep(self, edits: list[_Edit]) -> None:
        text = msgspec.json.encode(edits).decode() if edits else None
        self._records.swap(self._record, self._records.get(self._record), text, None)

    def _is_plugbox(self, entry: object) -> bool:
        if not isinstance(entry, dict) or not isinstance(args := entry.get("args") or [], list):
            return False
        return "mcp" in args and (
            os.path.basename(str(entry.get(self.client.command))) == "plugbox" or "plugbox" in args
        )

    def _entry(self, servers: dict[str, Any], moves: list[Move]) -> Entry:
        """The one entry. What the user has added to it stays."""
        client, old = self.client, servers.get(ENTRY, {})
        script = os.path.abspath(sys.argv[0])  # An editor that the desktop starts has hardly any PATH.
        command, *args = [script] if os.path.basename(script) == "plugbox" else [sys.executable, "-m", "plugbox"]
        given = old.get("args", ["mcp"])
        hidden = [f"--disable={it.plugin.mcp_servers[0].name}/{tool}" for it in moves for tool in it.imported.disabled]
        entry = {**client.fixed, **old, client.command: command, "args": [*args, *given[given.index("mcp") :], *hidden]}
        if not isinstance(env := old.get(client.env) or {}, dict) or not isinstance(env.get("PATH") or "", str):
            raise InvalidInput(f"In {self.path}, the `{client.env}` of {ENTRY} must hold text by name.")
        env = dict(env)
        if self._settings.home != Path.home() / ".local/share/plugbox":
            env["PLUGBOX_HOME"] = str(self._settings.home)
        if paths := [move.imported.path for move in moves if move.imported.path]:
            folders = os.pathsep.join([*paths, env.get("PATH") or self._environ.get("PATH", os.defpath)])
            env["PATH"] = os.pathsep.join(dict.fromkeys(folders.split(os.pathsep)))
        for field in _TIMEOUTS:
            limits = [it.get(field) for it in (old, *(servers[move.name] for move in moves))]
            if longest := max((it for it in limits if isinstance(it, int | float)), default=None):
                entry[field] = longest
        return entry | ({client.env: env} if env else {})

    def _move(self, name: str, entry: Entry, planned: list[Move]) -> Move:
        if is_switched_off(entry):
            raise Stays("it is switched off")
        if not _is_plain({name: entry}):
            raise Stays("it has a value that no program can be given, such as a date, a NUL or a number as a name")
        if self._has_rules_for(name):
            raise Stays(f"{self.client.title} has rules that restrict its tools by their present names")
        imported = Imported(entry, self._environ, self._settings.home, bare_variables=self._name == "gemini")
        records = read_records(self._settings.home)
        for server in name, f"{name}-{self._name}":
            plugin = self._plugin(server, imported)
            record, grants = records.get(plugin.name), plugin.preferences.secrets
            installed = record and (record.source, record.digest, record.preferences, record.enabled)
            taken = {grant.secret for move in planned for grant in move.plugin.preferences.secrets}
            if (
                installed in (None, (plugin.source, plugin.package.digest, plugin.preferences, True))
                and all(move.plugin.name != plugin.name for move in planned)
                and all(self._secrets.get(it.secret) in (None, imported.secrets[it.variable]) for it in grants)
                and not taken & {grant.secret for grant in grants}
            ):
                return Move(name, plugin, imported)
        raise Stays("another plugin has its name")

    def _plugin(self, server: str, imported: Imported) -> Plugin:
        prefix = re.sub(r"\W", "_", f"mcp_{server}", flags=re.ASCII).upper()[:60]
        if unfit := next((it for it in imported.secrets if not re.fullmatch(r"(?a)[^\W\d]\w{0,60}", it)), None):
            raise Stays(f"a secret cannot be named {unfit}")
        preferences = Preferences(
            env=imported.env,
            secrets=tuple(StoredGrant(server=server, variable=it, secret=f"{prefix}_{it}") for it in imported.secrets),
            secrets_in_args=any("${" in word for word in imported.entry.get("args", ())),
            allow_hosts=tuple(dict.fromkeys(imported.hosts)),
            folders=tuple(dict.fromkeys(imported.folders)),
        )
        if unfit := next(
            (name for name, it in imported.secrets.items() if not 0 < len(it.encode()) <= MAX_BYTES), None
        ):
            raise Stays(f"its secret {unfit} is empty, or has over {MAX_BYTES} bytes")
        try:
            plugin = added_server(server, imported.entry, self._settings)
            return installation.with_preferences(plugin, preferences, self._settings)
        except PlugboxError as error:
            raise Stays(error.message.rstrip(".")) from None

    def _has_rules_for(self, name: str) -> bool:
        """A rule that denies a tool, or asks before it, would no longer match once the tool has Plugbox's name."""
        rules: object = None
        with suppress(ValueError, AttributeError, OSError):
            if self._name == "claude-code":
                folder = Path(self._environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
                permissions = jsonc.loads((folder / "settings.json").read_text("utf-8-sig")).get("permissions", {})
                rules = permissions.get("deny"), permissions.get("ask")
            elif self._name == "gemini":
                rules = jsonc.loads(self.path.read_text("utf-8-sig")).get("mcp", {}).get("excluded")
        return re.search(rf"'(mcp__)?{re.escape(name)}('|__)", repr(rules)) is not None


def _is_plain(value: object) -> bool:
    """Whether JSON holds it as it is, without a NUL. YAML and TOML have more kinds of value."""
    with suppress(TypeError, ValueError, RecursionError):
        text = msgspec.json.encode(value)
        return b"\\u0000" not in text.replace(b"\\\\", b"") and bool(msgspec.json.decode(text) == value)
    return False


def _common_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are not paths)


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()
