"""File tools for an agent that may not use the shell, on a client that reads and searches only through that."""

import posixpath
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from plugbox.relay.local import LocalTool, text_result
from plugbox.sandbox import layout
from plugbox.sessions.commands import run_command
from plugbox.sessions.turns.context import TurnContext
from plugbox.sessions.turns.tool_guard import Json, ToolGuard

_SECONDS = 120
_MOST_BYTES = 50_000


class _FileTool(NamedTuple):
    """A shell script that gets the path as `$1`, and the other arguments after it."""

    description: str
    required: Sequence[str]
    #: With their defaults.
    optional: dict[str, str | int]
    script: str


_TOOLS = {
    "Read": _FileTool(
        "Read `limit` lines of a text file, from line `offset`.",
        ["file_path"],
        {"offset": 1, "limit": 2000},
        'cat -n -- "$1" | tail -n "+$2" | head -n "$3"',
    ),
    "Glob": _FileTool(
        "List the files under `path` that match a glob, such as **/*.py.",
        ["pattern"],
        {"path": "."},
        'cd -- "$1" && shopt -s globstar && compgen -G "$2" | sort',
    ),
    "Grep": _FileTool(
        "Search the files under `path` whose names match `glob` for a regular expression.",
        ["pattern"],
        {"path": ".", "glob": "*"},
        'grep -rnIP --exclude-dir=.git --include="$3" -e "$2" -- "$1"',
    ),
    "Write": _FileTool(
        "Make or replace a file.", ["file_path", "content"], {}, 'mkdir -p -- "${1%/*}" && cat > "$1" && echo Written.'
    ),
}


def file_tool(name: str, context: TurnContext, guard: ToolGuard) -> LocalTool:
    """Claude Code's tool `name`. It runs as the agent, and its calls pass the limits and the hooks."""
    tool = _TOOLS[name]
    types = dict.fromkeys(tool.required, "string")
    types |= {key: "integer" if isinstance(default, int) else "string" for key, default in tool.optional.items()}
    schema = {
        "type": "object",
        "properties": {key: {"type": kind} for key, kind in types.items()},
        "required": tool.required,
    }
    return LocalTool(
        name.lower(), tool.description, schema, partial(guard.call, [name], proceed=partial(_run, tool, context))
    )


async def _run(tool: _FileTool, context: TurnContext, arguments: Json) -> Json:
    given = {key: arguments.get(key) for key in tool.required} | {
        key: arguments.get(key) or default for key, default in tool.optional.items()
    }
    if bad := [key for key, value in given.items() if not isinstance(value, str | int) or "\0" in str(value)]:
        return text_result(f"`{bad[0]}` is missing, or is not text.", is_error=True)
    path = posixpath.join(layout.WORKSPACE, str(given.pop("file_path", None) or given.pop("path", "")))
    content = str(given.pop("content", "")).encode()
    argv = ["bash", "-c", f"{{ {tool.script}; }} | head -c {_MOST_BYTES + 1}", "-", path, *map(str, given.values())]
    done = await run_command(context.live.sandbox, argv, content, None, "/", _SECONDS, context.home.identity)
    text = (done.stdout[:_MOST_BYTES] or done.stderr[:_MOST_BYTES]).decode(errors="replace") or "Nothing was found."
    cut = "\n[The output is cut here. Ask for less.]" if len(done.stdout) > _MOST_BYTES or done.timed_out else ""
    return text_result(text + cut, is_error=bool(done.stderr and not done.stdout))
