"""What makes one MCP server valid (Agent Plugins §7.2.1), wherever it was declared."""

import re

from plugbox.plugins.findings import Finding, quoted
from plugbox.plugins.formats.documents import Document, Pointer
from plugbox.plugins.formats.placeholders import RESERVED
from plugbox.plugins.model import RemoteServer, StdioServer
from plugbox.plugins.packages.paths import CONTAINMENT
from plugbox.plugins.packages.sources import is_loopback
from plugbox.plugins.packages.tree import Tree

SERVER_RULE = "Agent Plugins §7.2.1"


class BadServer(Exception):
    """A rule that `field` of a server's entry breaks. The caller knows where the entry stands, and what that costs."""

    def __init__(self, field: str, reason: str, fix: str, rule: str = SERVER_RULE) -> None:
        super().__init__(reason)
        self.field, self.reason, self.fix, self.rule = field, reason, fix, rule

    def finding(self, document: Document, at: Pointer) -> Finding:
        return document.finding(at, self.reason, self.rule, self.fix, near=(self.field,))


def check_stdio(server: StdioServer, tree: Tree) -> None:
    check_process(server)
    _check_command(server.command, tree)
    if server.cwd is not None:
        base, _, rest = server.cwd.partition("/")
        if base not in (".", "${PLUGIN_ROOT}", "${PLUGIN_DATA}") or server.cwd == ".":
            reason = f"The cwd {quoted(server.cwd)} must start with ./, ${{PLUGIN_ROOT}} or ${{PLUGIN_DATA}}."
            raise BadServer("cwd", reason, "Write it as ./folder, or leave it out to run in the plugin's root.")
        if contained(rest, None if base == "${PLUGIN_DATA}" else tree) is None:
            reason = f"The cwd {quoted(server.cwd)} leads outside the plugin's own folders."
            raise BadServer("cwd", reason, "Name a folder in the package or in PLUGIN_DATA.", CONTAINMENT)


def check_process(server: StdioServer) -> None:
    """The rules that hold in every layout."""
    _check_name(server.name)
    for name in server.env:
        if name in RESERVED:
            reason = f"The env must not set {name}."
            raise BadServer("env", reason, "Remove it: every server gets that variable.", "Agent Plugins §9.2")
        if not name or "=" in name or "\0" in name:
            raise BadServer("env", f"No variable can be named {quoted(name)}.", "Rename the variable.")
    texts = {"command": [server.command], "args": server.args, "env": server.env.values(), "cwd": [server.cwd or ""]}
    for field, values in texts.items():
        if any("\0" in value for value in values):
            raise BadServer(field, f"A process cannot be given the NUL character in {field}.", "Remove it.")


def check_remote(server: RemoteServer, *, packaged: bool) -> None:
    """Only a `packaged` server must use HTTPS. No reason quotes a URL or a value, which may hold a secret."""
    _check_name(server.name)
    _check_url(server.url, packaged=packaged)
    seen = set()
    for name, value in server.headers.items():
        if not is_header_name(name):
            raise BadServer("headers", f"{quoted(name)} is not a valid header name.", "Rename the header.")
        if not _is_header_value(value):
            reason = f"The header {quoted(name)} has a character that HTTP does not allow."
            raise BadServer("headers", reason, "Keep the value to one line of ASCII.")
        if name.lower() in seen:
            raise BadServer("headers", f"The header {quoted(name)} is given twice.", "Keep one of the two.")
        seen.add(name.lower())
    if not _is_header_value(server.auth or ""):
        raise BadServer("auth", "The auth token has a character that HTTP does not allow.", "Enter it again.")


def contained(path: str, tree: Tree | None) -> str | None:
    """A relative path in its shortest form, or None if it leaves the root at any step."""
    parts: list[str] = []
    if len(path) > 4096:
        return None  # No system resolves it, and each step below costs its length.
    for part in path.split("/"):
        if part == "..":
            if not parts:
                return None
            parts.pop()
        elif part not in ("", "."):
            parts.append(part)
            if tree and tree.omitted.get("/".join(parts)) == "outside":
                return None
    return "/".join(parts)


def check_bundled(command: str, tree: Tree) -> None:
    if contained(command, tree) is None:
        reason = f"The command {quoted(command)} leads outside the package."
        raise BadServer("command", reason, "Put the program into the package.", CONTAINMENT)


def _check_name(name: str) -> None:
    if not name or len(name) > 255 or re.search(r"[\x00-\x1f\x7f]", name):
        raise BadServer("name", "A server's name must be 1 to 255 characters, none a control character.", "Rename it.")


def _check_command(command: str, tree: Tree) -> None:
    shown = quoted(command)
    if command.startswith("./"):
        check_bundled(command, tree)
    elif "${" in command:
        reason = f"The command {shown} has a placeholder, and commands are never expanded."
        raise BadServer("command", reason, "Name a bundled program as ./path/to/it.")
    elif re.search(r"\s", command):
        raise BadServer("command", f"The command {shown} is more than one word.", "Move its arguments to args.")
    elif command in ("", ".", "..") or "/" in command or "\\" in command:
        reason = f"The command {shown} is neither a bare program name nor a path that starts with ./."
        raise BadServer("command", reason, "Write a name such as node, or ./path/to/a/bundled/program.")


def _check_url(url: str, *, packaged: bool) -> None:
    from urllib.parse import urlsplit

    malformed = BadServer("url", "The url is not an absolute HTTP or HTTPS URL.", "Write it as https://host/path.")
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port
    except ValueError:
        raise malformed from None
    if parts.scheme not in ("http", "https") or not host or port == 0 or re.search(r"[\x00-\x20\x7f\\]", url):
        raise malformed
    if "@" in parts.netloc:
        raise BadServer("url", "The url holds user information.", "Remove it, and grant the secret as a header.")
    if packaged and "#" in url:
        raise BadServer("url", "The url has a fragment.", "Remove the # and what follows it.")
    if packaged and parts.scheme == "http" and not is_loopback(host):
        raise BadServer("url", "The url uses plain HTTP to a host that is not loopback.", "Use https://.")


def is_header_name(name: str) -> bool:
    return re.fullmatch(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+", name) is not None


def _is_header_value(value: str) -> bool:
    return not re.search(r"[^\t\x20-\x7e\x80-\xff]", value)
