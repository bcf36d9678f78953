"""Claude Code's tool names and permission rules, such as `Bash(git commit:*)`, in which plugins are written."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, Self

from plugbox.sandbox import layout

#: What the clients call each of Claude Code's tools.
_OWN_NAMES = {
    "Bash": "shell exec_command write_stdin bash run_shell_command run_commands list_background_processes "
    "read_background_output job_kill job_list job_output",
    "Read": "read read_file read_files read_image view_image",
    "Write": "write write_file editor apply_patch",
    "Edit": "edit replace editor apply_patch",
    "Glob": "glob find ls tree list_directory",
    "Grep": "grep grep_search search_codebase",
    "NotebookEdit": "notebook_edit",
    "TodoWrite": "todo todo_write write_todos",
    "WebFetch": "fetch_web_content",
}
#: Those that every client has in some form.
COMMON_TOOLS = ("Bash", "Read", "Write", "Edit", "Glob", "Grep")
#: The tool that hands a task to an agent.
TASK_TOOL = ("Agent", "Task")
_SEARCHES = ("Glob", "Grep")
#: With one of these, a command that starts as a rule allows could do anything.
_SHELL_ESCAPES = re.compile(r"\$\(|`|<\(|>(?!&\d|\s*/dev/null(?!\S))")


def standard_names(own_name: str) -> tuple[str, ...]:
    """Claude Code's names for a client's own tool. One that it does not have keeps its name."""
    return tuple(name for name, own in _OWN_NAMES.items() if own_name in own.split()) or (own_name,)


def mcp_names(plugin: str | None, servers: Iterable[str], tool: str) -> tuple[str, ...]:
    """The names that a plugin may use for an MCP tool, Claude Code's own first."""
    prefixes = (f"plugin_{plugin}_", "") if plugin else ("",)
    return tuple(dict.fromkeys(f"mcp__{prefix}{server}__{tool}" for prefix in prefixes for server in servers))


def listed_names(matcher: str) -> frozenset[str] | None:
    """The names in a hook's matcher, which is none at all for any name. None if it is a regular expression."""
    if matcher in ("*", ".*"):
        return frozenset()
    return frozenset(re.findall(r"[^|, ]+", matcher)) if re.fullmatch(r"[\w|, -]*", matcher) else None


class Rule(NamedTuple):
    """A tool's name, and a pattern for its main argument. Either may hold `*`."""

    tool: str
    pattern: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        tool, _, pattern = text.strip().partition("(")
        pattern = pattern.removesuffix(")")
        return cls(tool, "" if pattern == "*" else pattern)

    def names(self, names: Sequence[str]) -> bool:
        """Whether it is about the tool with these names. `mcp__SERVER` stands for all of a server's tools."""
        return any(_glob(self.tool, name) or name.startswith(f"{self.tool}__") for name in names)

    def covers(self, names: Sequence[str], subject: str) -> bool:
        if not self.names(names) or not self.pattern:
            return self.names(names)
        if "Bash" in names:
            prefix = self.pattern.removesuffix(":*").removesuffix(" *")
            return _glob(prefix, subject) or (prefix != self.pattern and _glob(f"{prefix} *", subject))
        if names[0] in TASK_TOOL:
            return any(name.strip() in (subject, subject.partition(":")[2]) for name in self.pattern.split(","))
        pattern = self.pattern.removeprefix("./").replace("**/", "*")
        return _glob(pattern, subject.removeprefix(f"{layout.WORKSPACE}/")) or _glob(pattern, subject)

    def touches(self, names: Sequence[str], arguments: Mapping[str, Any]) -> bool:
        """Whether it covers any part of a call. A search of a folder takes in all that is below it."""
        subjects = _subjects(names, arguments)
        if names[0] in _SEARCHES and self.names(names):
            searched, ruled = (_absolute(each.partition("*")[0]) for each in (subjects[0], self.pattern))
            if ruled.startswith(searched) or searched.startswith(ruled):
                return True
        return any(self.covers(names, subject) for subject in subjects)


class ToolLimits:
    """Which tools one of a plugin's agents may use. The default allows all."""

    def __init__(self, allowed: Iterable[str] | None = None, denied: Iterable[str] = ()) -> None:
        self._allowed = [*map(Rule.parse, ["*"] if allowed is None else allowed)]
        self._denied = [*map(Rule.parse, denied)]
        self.restricts = Rule("*") not in self._allowed or bool(self._denied)

    def access(self, names: Sequence[str]) -> Literal["all", "some", "none"]:
        """Which calls of a tool are allowed. For `some`, each needs `permits`."""
        allowed, denied = ([it.pattern for it in rules if it.names(names)] for rules in (self._allowed, self._denied))
        if not allowed or "" in denied:
            return "none"
        return "all" if "" in allowed and not denied else "some"

    def permits(self, names: Sequence[str], arguments: Mapping[str, Any]) -> bool:
        if any(rule.touches(names, arguments) for rule in self._denied):
            return False
        if any(rule.names(names) and not rule.pattern for rule in self._allowed):
            return True
        if "Bash" in names and _SHELL_ESCAPES.search(str(arguments.get("command"))):
            return False
        return all(any(rule.covers(names, each) for rule in self._allowed) for each in _subjects(names, arguments))


def _subjects(names: Sequence[str], arguments: Mapping[str, Any]) -> list[str]:
    """What a rule's pattern is matched with: each command of a script, an agent's full name, or a file's path."""
    if "Bash" in names:
        commands = re.split(r"[;|\n()`]|(?<!>)&", str(arguments.get("command", "")))
        return [command.strip() for command in commands if command.strip()] or [""]
    if names[0] in TASK_TOOL:
        return [str(arguments.get("subagent_type"))]
    if names[0] in _SEARCHES:
        pattern = str(arguments.get("pattern")) if names[0] == "Glob" else "*"
        return ["/*" if ".." in pattern else _absolute(posixpath.join(str(arguments.get("path") or ""), pattern))]
    return [_absolute(str(arguments.get("notebook_path" if names[0] == "NotebookEdit" else "file_path", "")))]


def _absolute(path: str) -> str:
    return posixpath.normpath(posixpath.join(layout.WORKSPACE, path))


def _glob(pattern: str, text: str) -> bool:
    """Only `*` is special."""
    return fnmatchcase(text, re.sub(r"[\[?]", r"[\g<0>]", pattern))
