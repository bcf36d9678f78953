"""Translates the tools that a Copilot agent names into Claude Code's names, which all layouts use once loaded."""

import re
from collections.abc import Iterable

_EDIT, _SEARCH = ("Edit", "Write", "NotebookEdit"), ("Grep", "Glob", "Read")
#: Copilot's aliases, and VS Code's tools with and without their tool set.
_ALIASES: dict[str, tuple[str, ...]] = {
    name: tools
    for names, tools in (
        ("execute shell bash powershell runcommands runinterminal terminalcommand runtests", ("Bash",)),
        ("runtasks runtask createandruntask", ("Bash",)),
        ("read view readfile viewimage", ("Read",)),
        ("edit write create editfiles createfile createdirectory", _EDIT),
        ("search grep glob codebase usages filesearch textsearch listdirectory findtestfiles", _SEARCH),
        ("web", ("WebFetch", "WebSearch")),
        ("fetch web_fetch", ("WebFetch",)),
        ("web_search websearch", ("WebSearch",)),
        ("agent task custom-agent runsubagent", ("Agent",)),
        ("todo todos", ("TodoWrite",)),
        ("skill", ("Skill",)),
    )
    for name in names.split()
}
_TOOL_SETS = frozenset({"execute", "read", "edit", "search", "web", "agent", "vscode", "runCommands", "runTasks"})


def claude_tool_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(tool for name in names for tool in _translated(name)))


def _translated(name: str) -> tuple[str, ...]:
    if re.match(r"mcp__|[A-Z]\w*(\(|$)", name):
        return (name,)
    owner, _, tool = name.rpartition("/")
    if owner in _TOOL_SETS:  # Such a tool with no alias only looks at the editor.
        return _ALIASES.get((owner if tool == "*" else tool).lower(), ())
    if owner:
        return (f"mcp__{owner}" if tool == "*" else f"mcp__{owner}__{tool}",)
    return _ALIASES.get(name.lower(), (f"mcp__{name}",))
