"""Reads a plugin's commands and agents, each a Markdown file with optional frontmatter."""

import re
from collections.abc import Callable
from typing import TypeVar

from plugbox.plugins.findings import Violation
from plugbox.plugins.formats.declarations import LAYOUT_RULE, Declarations
from plugbox.plugins.formats.documents import decode_text, read_file
from plugbox.plugins.formats.frontmatter import Frontmatter, body_of, first_line, read_loosely
from plugbox.plugins.formats.tool_names import claude_tool_names
from plugbox.plugins.formats.unsupported import FRONTMATTER_HOOK, not_run
from plugbox.plugins.model import Agent, Command, Finding
from plugbox.plugins.packages.paths import parents

Prompt = TypeVar("Prompt", Command, Agent)
#: Prompts stay in memory, so together they may take only this many times the limit for one document.
_DOCUMENTS_IN_MEMORY = 16
_OWN_SERVERS = "A server that one agent declares for itself needs that agent's own client"
_UNSUPPORTED_KEYS = {"mcp-servers": _OWN_SERVERS, "mcpServers": _OWN_SERVERS, "hooks": FRONTMATTER_HOOK}


class PromptReader:
    """Reads the prompts of one plugin, within one bound on their size."""

    def __init__(self, declared: Declarations, plugin: str) -> None:
        self._declared, self._plugin = declared, plugin
        self._bytes_left = _DOCUMENTS_IN_MEMORY * declared.limits.document_bytes

    def commands(self) -> tuple[Command, ...]:
        return self._read_all("commands", self._command)

    def agents(self) -> tuple[Agent, ...]:
        return self._read_all("agents", self._agent)

    def _command(self, name: str, path: str, fields: Frontmatter, prompt: str) -> Command:
        hint = fields.text("argument-hint") or "".join(f"[{it}]" for it in fields.words("argument-hint"))
        return Command(
            name=name,
            plugin=self._plugin,
            path=path,
            description=fields.text("description") or first_line(prompt),
            prompt=prompt,
            argument_hint=hint,
            argument_names=fields.words("arguments"),
        )

    def _agent(self, name: str, path: str, fields: Frontmatter, prompt: str) -> Agent:
        limited = "tools" in fields and fields["tools"].text != "" and "*" not in fields.words("tools")
        denied = (*fields.words("disallowedTools"), *["edit"] * fields.flag("readonly"))
        turns = fields.text("maxTurns")
        return Agent(
            # Copilot's `name` is a title for people, and there the file's name counts.
            name=fields.text("name") if re.fullmatch(r"[a-z0-9][\w.-]{0,63}", fields.text("name")) else name,
            plugin=self._plugin,
            path=path,
            description=fields.text("description") or first_line(prompt),
            prompt=prompt,
            tools=claude_tool_names(fields.words("tools")) if limited else None,
            disallowed_tools=claude_tool_names(denied),
            max_turns=int(turns) if re.fullmatch("[1-9][0-9]{0,8}", turns) else None,
            skills=fields.words("skills"),
            disable_model_invocation=fields.flag("disable-model-invocation"),
        )

    def _read_all(self, field: str, build: Callable[[str, str, Frontmatter, str], Prompt]) -> tuple[Prompt, ...]:
        tree, limits, findings = self._declared.tree, self._declared.limits, self._declared.findings
        prompts: dict[str, Prompt] = {}
        for path, name in self._files(field).items():
            with findings.isolating():
                self._bytes_left -= min(tree.by_path[path].size, limits.document_bytes)
                if self._bytes_left < 0:
                    reason = f"The plugin's prompts take over {_DOCUMENTS_IN_MEMORY * limits.document_bytes:,} bytes."
                    raise Violation(Finding(path, reason, rule="limits.document_bytes", fix="Split the plugin."))
                data = read_file(tree, path, limits)
                fields = read_loosely(path, data, limits, findings)
                prompt = build(name, path, fields, body_of(decode_text(path, data)))
                if not (prompt.prompt or prompt.description):
                    raise Violation(Finding(path, "It is empty.", rule=LAYOUT_RULE, fix="Write its prompt into it."))
                if (first := prompts.setdefault(prompt.name, prompt)) is not prompt:
                    reason = f"{first.path} has the same name."
                    raise Violation(Finding(path, reason, rule=LAYOUT_RULE, fix="Rename one of the two."))
                findings.skipped += (not_run(path, why) for key, why in _UNSUPPORTED_KEYS.items() if key in fields)
        return tuple(prompts.values())

    def _files(self, field: str) -> dict[str, str]:
        """Each file's path, and the name that its path gives it. What a manifest names replaces the default folder."""
        tree = self._declared.tree
        places = set(self._declared.paths(field) if self._declared.values(field) else [field] * (field in tree))
        files = {}
        for path in tree.by_path if places else ():
            if path in places:
                relative = path.rpartition("/")[2]
            elif not path.endswith(".md") or path.lower().endswith("/readme.md"):
                continue
            elif (folder := next((it for it in (*parents(path), "") if it in places), None)) is not None:
                relative = path.removeprefix(f"{folder}/")
            else:
                continue
            stem = re.sub(r"(\.agent|\.prompt)?\.\w+$", "", relative)
            files[path] = re.sub(r"\s+", "-", stem.replace("/", ":"))
        return files
