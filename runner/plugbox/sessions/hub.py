"""A session as one MCP server: its servers' tools, its skills as tools, and its commands as prompts."""

import asyncio
import posixpath
import re
from collections import Counter
from functools import partial
from typing import Any

from msgspec.structs import replace

from plugbox.errors import InvalidInput
from plugbox.plugins.configuration.composition import Composition
from plugbox.plugins.configuration.invocation import Shell, expand_command, skill_command
from plugbox.plugins.formats.placeholders import Places, fill_text, text_values
from plugbox.plugins.model import Command, Skill
from plugbox.relay.client import Client
from plugbox.relay.local import LocalPrompt, LocalTool, text_result
from plugbox.sandbox import layout
from plugbox.sandbox.identity import AgentIdentity, Identity, PluginIdentity
from plugbox.sessions.commands import run_command
from plugbox.sessions.placement import places_of
from plugbox.sessions.session import Session

COMMAND_SECONDS = 600
MAX_TEXT_BYTES = 200_000

#: Claude Code otherwise shows its model only the tool's name, and so never the list of skills.
_ALWAYS_LOAD = {"anthropic/alwaysLoad": True}
_LOAD = """Load a skill: instructions for one kind of task. When a task matches a skill below, load it first, \
and follow it. Give `file` to read a file that the skill refers to.

Skills:
"""
_RUN = f"""Run a bash command that a skill asks for, such as one of its scripts, in the sandbox that holds the skill's \
files. The command starts in {layout.WORKSPACE}, and the skill's own folder is $SKILL_DIR."""


def connect_hub(session: Session) -> Client:
    """Return a new client of everything in the session. It follows changes of configuration. Close it when done."""
    return session.servers.connect_hub(lambda composition: _Components(session, composition).offered())


class _Components:
    """The skills and commands of one configuration, as MCP tools and prompts."""

    def __init__(self, session: Session, composition: Composition) -> None:
        self._session, self._composition = session, composition
        self._skills = {it.name: it for it in composition.skills}

    def offered(self) -> tuple[list[LocalTool], list[LocalPrompt]]:
        tools = []
        if for_model := [it for it in self._skills.values() if not it.disable_model_invocation]:
            listing = "\n".join(f"- {it.name}: {' '.join(it.description.split())}" for it in for_model)
            name = {"type": "string", "enum": [it.name for it in for_model]}
            file = {"type": "string", "description": "A path relative to the skill's folder."}
            schema = _schema({"name": name}, {"file": file})
            tools.append(LocalTool("skill", _LOAD + listing, schema, self._load, _ALWAYS_LOAD))
        if self._skills:
            parameters = {"skill": {"type": "string"}, "command": {"type": "string"}}
            tools.append(LocalTool("run_skill_command", _RUN, _schema(parameters, {}), self._run))
        for_user: list[Command | Skill] = [*self._composition.commands]
        for_user += [it for it in self._skills.values() if it.disable_model_invocation]
        uses = Counter(it.name for it in for_user)
        prompts = [self._prompt(it, it.name if uses[it.name] == 1 else f"{it.plugin}:{it.name}") for it in for_user]
        return [it for it in tools if it.name not in self._composition.disabled_tools], prompts

    def _prompt(self, source: Command | Skill, name: str) -> LocalPrompt:
        hint = source.argument_hint if isinstance(source, Command) else ""
        arguments = [{"name": "arguments", "description": hint or "What follows the command.", "required": False}]
        # Two underscores would make the hub take the start of the name for a server's.
        return LocalPrompt(re.sub("_+", "_", name), source.description, arguments, partial(self._render, source))

    async def _load(self, arguments: dict[str, Any]) -> dict[str, Any]:
        skill = self._skill(arguments.get("name"))
        if file := arguments.get("file"):
            return text_result(await asyncio.to_thread(self._read, skill, str(file)))
        if skill.disable_model_invocation:
            raise InvalidInput(f"Only the user can start the skill {skill.name!r}.")
        command, plugin = await asyncio.to_thread(skill_command, skill), self._composition.plugin_named(skill.plugin)
        return text_result(fill_text(command.prompt, plugin, self._places(skill), path=command.path))

    def _read(self, skill: Skill, name: str) -> str:
        """Return a file of the skill's package, named from the skill's folder or by its path in the sandbox."""
        root = self._places(skill).root
        path = posixpath.relpath(posixpath.join(root, skill.folder, name), root)
        if not (file := next((it for it in skill.package.files if it.path == path), None)):
            raise InvalidInput(f"The skill {skill.name!r} has no file {name!r:.200}.")
        data = b""
        for piece in skill.package.read(file):
            if len(data := data + piece) > MAX_TEXT_BYTES:
                break
        return _text(data)

    async def _run(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The command runs as an agent would that had only this skill's plugin, so it cannot change a server's code."""
        skill, script = self._skill(arguments.get("skill")), arguments.get("command")
        if not isinstance(script, str):
            raise InvalidInput("Give `command` as text.")
        plugin, places = self._composition.plugin_named(skill.plugin), self._places(skill)
        values = text_values(None, places, posixpath.join(skill.folder, "SKILL.md"))
        env = values | {"SKILL_DIR": values["CLAUDE_SKILL_DIR"]}
        if plugin and plugin.bin:
            env["PLUGIN_BIN"], script = f"{places.root}/{plugin.bin}", f'PATH="$PATH:$PLUGIN_BIN"\n{script}'
        identity = AgentIdentity.of(replace(self._composition, plugins=(plugin,) if plugin else (), skills=(skill,)))
        output, failure = await self._shell(Shell(("bash", "-c", script), env), identity)
        return text_result(f"{output}\n[{failure}]".lstrip() if failure else output, is_error=bool(failure))

    async def _render(self, source: Command | Skill, arguments: dict[str, Any]) -> str:
        command = source if isinstance(source, Command) else await asyncio.to_thread(skill_command, source)
        plugin = self._composition.plugin_named(source.plugin)
        identity = PluginIdentity.of(plugin) if plugin else AgentIdentity.of(replace(self._composition, plugins=()))
        parts = expand_command(command, str(arguments.get("arguments") or ""), plugin, self._places(source))
        return "".join([(await self._shell(it, identity))[0].strip() if isinstance(it, Shell) else it for it in parts])

    async def _shell(self, shell: Shell, identity: Identity) -> tuple[str, str | None]:
        """Return a command's output, and how it failed if it did."""
        async with self._session.using() as live:
            done = await run_command(
                live.sandbox, shell.argv, b"", shell.env, layout.WORKSPACE, COMMAND_SECONDS, identity
            )
        failure = f"It took over {COMMAND_SECONDS} s." if done.timed_out else f"It exited with status {done.status}."
        output = (done.stdout + done.stderr)[: 2 * MAX_TEXT_BYTES].decode(errors="replace")
        return _text(self._session.servers.gate.redact(output).encode()), failure if done.status else None

    def _skill(self, name: object) -> Skill:
        if not isinstance(name, str) or name not in self._skills:
            raise InvalidInput(f"There is no skill {name!r:.200}.")
        return self._skills[name]

    def _places(self, source: Command | Skill) -> Places:
        return places_of(self._composition.plugin_named(source.plugin) or self._skills[source.name], self._composition)


def _schema(required: dict[str, Any], optional: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def _text(data: bytes) -> str:
    text = data[:MAX_TEXT_BYTES].decode(errors="replace")
    return f"{text}\n[Cut after {MAX_TEXT_BYTES} bytes.]" if len(data) > MAX_TEXT_BYTES else text
