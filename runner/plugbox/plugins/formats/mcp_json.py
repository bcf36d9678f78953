"""The rules for `mcp.json` and its entries (Agent Plugins §7.2)."""

import re
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

from plugbox.plugins.findings import Findings, Violation, quoted
from plugbox.plugins.formats.documents import Document, Pointer
from plugbox.plugins.formats.manifest import is_text_list, is_text_map
from plugbox.plugins.formats.placeholders import RESERVED, variables
from plugbox.plugins.formats.server_rules import SERVER_RULE, BadServer, check_remote, check_stdio, contained
from plugbox.plugins.model import RemoteServer, StdioServer
from plugbox.plugins.packages.tree import Tree

MCP_SCHEMA = "https://agent-plugins.org/schemas/1.0.0/mcp.schema.json"

Server = StdioServer | RemoteServer
#: Each type's fields. The first is required.
FIELDS = {"stdio": ("command", "args", "env", "cwd"), "streamable-http": ("url", "headers"), "sse": ("url", "headers")}
_SHAPES: dict[str, tuple[Callable[[object], bool], str]] = {
    "args": (is_text_list, "a list of strings"),
    "env": (is_text_map, "an object of strings"),
    "headers": (is_text_map, "an object of strings"),
}
_TEXT = (lambda value: isinstance(value, str), "a string")
_SCRIPT_SUFFIXES = (".js", ".mjs", ".cjs", ".ts", ".mts", ".py", ".rb", ".sh", ".jar")
_INTERPRETER = re.compile(r"(node|bun|deno|tsx|python[\d.]*|uv|ruby|sh|bash|java)( run| -[\w-]+)*")


def server_entries(document: Document) -> dict[str, Any]:
    """The entries of an `mcp.json`. Raises if the file as a whole is invalid."""
    value, near = document.value, ""
    if not isinstance(value, dict):
        reason, fix = "It must be a JSON object", "Put $schema and mcpServers between { and }."
    elif value.get("$schema") != MCP_SCHEMA:
        reason = "Its $schema is not that of Agent Plugins 1.0.0" if "$schema" in value else "Its $schema is missing"
        near, fix = "$schema", f'Write "$schema": "{MCP_SCHEMA}".'
    elif not isinstance(value.get("mcpServers"), dict):
        reason, near, fix = "It needs an object named mcpServers", "mcpServers", "Put the servers into that object."
    elif unknown := [field for field in value if field not in ("$schema", "mcpServers")]:
        reason, near, fix = f"It has the unknown field {quoted(unknown[0])}", unknown[0], "Remove the field."
    else:
        return dict(value["mcpServers"])
    raise Violation(document.finding((), f"{reason}, so no server is loaded.", SERVER_RULE, fix, near=(near,)))


def read_server(document: Document, at: Pointer, entry: object, tree: Tree, findings: Findings) -> Server:
    """The server that `entry` declares. `at` is its place in `document`, and ends in its name."""
    try:
        server = _parse(at[-1], entry, tree)
    except BadServer as bad:
        raise Violation(bad.finding(document, at)) from None
    warnings = [*program_warnings(server, tree, "./"), *_variable_warnings(server)]
    findings.warnings += (it.finding(document, at) for it in warnings)
    return server


def bundled_program(server: Server) -> str | None:
    """The path in the package of a `./` command."""
    if isinstance(server, StdioServer) and server.command.startswith("./"):
        return contained(server.command, None)
    return None


def _parse(name: str, entry: object, tree: Tree) -> Server:
    if not isinstance(entry, dict):
        raise BadServer("", "The entry must be an object.", "Give it a type, and a command or a url.")
    kind = entry.get("type")
    if not isinstance(kind, str) or kind not in FIELDS:
        reason = f"The type {quoted(kind)} is unknown." if isinstance(kind, str) else "The entry has no type."
        likely = "streamable-http" if "url" in entry else "stdio"
        raise BadServer("type", reason, f'Write "type": "{likely}". The types are stdio, streamable-http and sse.')
    for field, value in entry.items():
        if field != "type" and field not in FIELDS[kind]:
            raise BadServer(field, f"A {kind} server has no field {quoted(field)}.", "Remove the field.")
        fits, shape = _SHAPES.get(field, _TEXT)
        if not fits(value):
            raise BadServer(field, f"The field {field} must be {shape}.", "Put each value in double quotes.")
    if FIELDS[kind][0] not in entry:
        raise BadServer("", f"A {kind} server needs a {FIELDS[kind][0]}.", "Add the field.")
    if kind == "stdio":
        args, env = tuple(entry.get("args", ())), entry.get("env", {})
        local = StdioServer(name=name, command=entry["command"], args=args, env=env, cwd=entry.get("cwd"))
        check_stdio(local, tree)
        return local
    headers = entry.get("headers", {})
    remote = RemoteServer(name=name, transport="sse" if kind == "sse" else "http", url=entry["url"], headers=headers)
    check_remote(remote, packaged=True)
    return remote


def _bundled_script(server: StdioServer, usual_cwd: str) -> str | None:
    """The path in the package of the script that the arguments name, where that is certain."""
    before = list(takewhile(lambda word: not word.endswith(_SCRIPT_SUFFIXES), server.args))
    if len(before) == len(server.args):
        return None
    path = server.args[len(before)]
    # After any other word, it could be a package's name or lie in another folder.
    if _INTERPRETER.fullmatch(" ".join([server.command, *before])) and not path.startswith(("/", "$", "-")):
        path = re.sub(r"^\./", "${PLUGIN_ROOT}/", f"{server.cwd or usual_cwd}/{path}")
    base, _, rest = path.partition("/")
    is_given = base == "${PLUGIN_ROOT}" and not re.search(r"\$|(^|/)(node_modules|\.venv)/", rest)
    return contained(rest, None) if is_given else None


def program_warnings(server: Server, tree: Tree, usual_cwd: str) -> Iterator[BadServer]:
    """`usual_cwd` is where a server that names no folder starts."""
    if not isinstance(server, StdioServer):
        return
    for field, path, fix in (
        ("command", bundled_program(server), "Add the program, and keep its arguments in args."),
        ("args", _bundled_script(server, usual_cwd), "Correct the path, or build the script into the package."),
    ):
        if path is not None and path not in tree.by_path:
            yield BadServer(field, f"The package has no file {quoted(path)}, so this server cannot start.", fix)
    if "." in server.command and server.command in tree.by_path:
        reason = f"A bare command is looked for on PATH, so this is not the package's file {quoted(server.command)}."
        yield BadServer("command", reason, f"Write ./{server.command}.")


def _variable_warnings(server: Server) -> Iterator[BadServer]:
    if isinstance(server, StdioServer):
        holders = {name: key for key, value in server.env.items() for name in variables(value, RESERVED)}
        texts = {"args": server.args, "env": server.env.values(), "cwd": [server.cwd or ""]}
    else:
        texts = {"url": [server.url], "headers": server.headers.values()}
    for field, values in texts.items():
        for name in dict.fromkeys(name for value in values for name in variables(value, RESERVED)):
            reason = f"${{{name}}} in {field} stays as written."
            if isinstance(server, StdioServer) and field == "env":
                key = holders[name]
                fix = f"To replace the value of {key}, set it yourself and pass --grant-env {server.name}:{key}."
            elif field == "headers":
                fix = f"To send the server a secret, pass --grant-header ORIGIN HEADER {name}."
            else:
                fix = "Write the value itself there; Agent Plugins expands no other placeholder than its two folders."
            yield BadServer(field, reason, fix, "Agent Plugins §9.2")
