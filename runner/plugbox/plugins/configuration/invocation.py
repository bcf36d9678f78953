"""Finds the command or agent that a user names, and fills a command's prompt with its arguments."""

import posixpath
import re
import shlex
from collections.abc import Iterable
from typing import TypeVar

from msgspec import Struct

from plugbox.errors import InvalidInput
from plugbox.plugins.configuration.composition import Composition
from plugbox.plugins.formats.documents import decode_text
from plugbox.plugins.formats.frontmatter import body_of
from plugbox.plugins.formats.placeholders import Places, text_values
from plugbox.plugins.model import Agent, Command, Plugin, Skill

Component = TypeVar("Component", bound=Agent | Command | Skill)
_SHELL = r"(?ms)^```!\n(.*?)(?:\n```$|\Z)|(?<!\S)!`([^`\n]++)`"
_PLACEHOLDER = r"\$(?:ARGUMENTS\[(\d{1,4})\]|(\d{1,4})(?!\w)|\{([\w.-]++)\}|([A-Za-z_]\w*+))"
_COMMENT = re.compile(r"(?<![^\s;&|(])#.*")
_HERE_DOCUMENT = re.compile(r"""(?P<operator><<-?)[ \t]*(?P<quote>['"]?)(?P<end>[A-Za-z_]\w*)(?P=quote)""")


class Shell(Struct, frozen=True):
    """A part of a prompt that is run first, in the project's folder. Its output takes its place."""

    argv: tuple[str, ...]
    env: dict[str, str]


def find_command(composition: Composition, prompt: str) -> tuple[Command, str] | None:
    """The command or skill that a prompt starts with, and its arguments. For a skill this reads a file, and blocks."""
    if not (found := re.fullmatch(r"(?s)/(\S++)\s*+(.*)", prompt.strip())):
        return None
    named: list[Command | Skill] = [*composition.commands, *composition.skills]
    if (chosen := _named(named, found[1])) is None:
        return None
    return skill_command(chosen) if isinstance(chosen, Skill) else chosen, found[2]


def find_agent(composition: Composition, name: str) -> Agent | None:
    """The agent `name` or `plugin:name`."""
    return _named(composition.agents, name)


def skill_command(skill: Skill) -> Command:
    """A skill as the command that starts it. This blocks."""
    path = posixpath.join(skill.folder, "SKILL.md")
    file = next(file for file in skill.package.files if file.path == path)
    prompt = body_of(decode_text(path, b"".join(skill.package.read(file))))
    prompt = f"Base directory for this skill: ${{CLAUDE_SKILL_DIR}}\n\n{prompt}"
    return Command(name=skill.name, plugin=skill.plugin, path=path, description=skill.description, prompt=prompt)


def expand_command(command: Command, arguments: str, plugin: Plugin | None, places: Places) -> list[str | Shell]:
    """The parts of the prompt to send. It is one pass, so nothing in `arguments` is expanded or run."""
    values = _Values(command, arguments, text_values(plugin, places, command.path))
    parts: list[str | Shell] = []
    position = 0
    for found in re.finditer(_SHELL, command.prompt):
        parts += (
            values.in_text(command.prompt[position : found.start()]),
            values.in_script(found[1] or found[2] or ""),
        )
        position = found.end()
    parts.append(values.in_text(command.prompt[position:]))
    if arguments and not values.used_arguments:
        parts.append(f"\n\nARGUMENTS: {arguments}")
    return [part for part in parts if part]


def _named(components: Iterable[Component], name: str) -> Component | None:
    """The first that answers to `name`, unless those of two plugins do."""
    by_plugin: dict[str | None, Component] = {}
    for component in components:
        names = (component.name, *(component.aliases if isinstance(component, Skill) else ()))
        if name in names or name.removeprefix(f"{component.plugin}:") in names:
            by_plugin.setdefault(component.plugin, component)
    if len(by_plugin) > 1 and None not in by_plugin:
        choices = " or ".join(f"{plugin}:{name}" for plugin in by_plugin)
        raise InvalidInput(f"More than one plugin has {name}; write {choices}.")
    return by_plugin.get(None) or next(iter(by_plugin.values()), None)


class _Values:
    """What the placeholders of one run of a command stand for."""

    def __init__(self, command: Command, arguments: str, variables: dict[str, str]) -> None:
        try:
            self._words = shlex.split(arguments)
        except ValueError:  # An apostrophe in plain prose.
            self._words = arguments.split()
        self._variables = variables
        self._arguments = dict.fromkeys(command.argument_names, "")
        self._arguments |= dict(zip(command.argument_names, self._words, strict=False), ARGUMENTS=arguments)
        self.used_arguments = False

    def in_text(self, text: str) -> str:
        return re.sub(_PLACEHOLDER, lambda found: found[0] if (it := self._value(found)) is None else it, text)

    def in_script(self, script: str) -> Shell:
        """Each value goes into a variable, and the script only refers to it."""
        env = {name: value for name, value in self._variables.items() if name.isidentifier()}
        text, at = ['PLUGBOX_WORDS=("$@"); set --; '], 0
        quotes = [""]  # The open quote, for the script and for each `$(` within it.
        documents: list[re.Match[str]] = []  # The here-documents whose bodies follow this line.
        tokens = re.compile(rf"(?s){_PLACEHOLDER}|\$\(|\\[^']|<<<|.")
        while at < len(script):
            if not quotes[-1] and (found := _COMMENT.match(script, at)):
                pass
            elif not quotes[-1] and (found := _HERE_DOCUMENT.match(script, at)):
                documents.append(found)
                text.append(f"{found['operator']}{found['end']}")
            elif found := tokens.match(script, at):
                quote, variable = quotes[-1], self._variable(found, env)
                if not variable:
                    _follow_quotes(quotes, found[0])
                    text.append(found[0])
                elif found[0] in ("$ARGUMENTS", "${ARGUMENTS}") and not quote:
                    text.append('"${PLUGBOX_WORDS[@]}"')
                else:
                    text.append(f'{quote}"{variable}"{quote}')
            assert found
            at = found.end()
            while documents and found[0] == "\n" and not quotes[-1]:
                body, at = self._here_document(documents.pop(0), script, at, env)
                text.append(body)
        return Shell(("bash", "-c", "".join(text), "", *self._words), env)

    def _here_document(self, head: re.Match[str], script: str, at: int, env: dict[str, str]) -> tuple[str, int]:
        """Return the body that starts at `at`, for a delimiter without quotes, and where the script goes on."""
        last_line = re.compile(rf"(?m)^\t*{head['end']}$\n?").search(script, at)
        end = last_line.end() if last_line else len(script)

        def filled(found: re.Match[str]) -> str:
            literal = re.sub(r"[\\$`]", r"\\\g<0>", found[0]) if head["quote"] else found[0]
            return (found.lastindex and self._variable(found, env)) or literal

        return re.sub(rf"{_PLACEHOLDER}|[\\$`]", filled, script[at:end]), end

    def _variable(self, found: re.Match[str], env: dict[str, str]) -> str | None:
        """Put a placeholder's value into `env`, and return the reference to it. None if it is no placeholder."""
        if (value := self._value(found)) is None:
            return None
        # In arithmetic, as in `[[ $0 -gt 1 ]]`, bash runs what a subscript in a variable's value holds.
        if found[3] not in self._variables and "[" in (given := self._arguments["ARGUMENTS"]) and {*"$`"} & {*given}:
            raise InvalidInput("This command passes its arguments to a shell, so they cannot hold both [ and $ or `.")
        env[name := f"PLUGBOX_VALUE_{len(env)}"] = value
        return f"${{{name}}}"

    def _value(self, found: re.Match[str]) -> str | None:
        if index := found[1] or found[2]:
            value = self._words[int(index)] if int(index) < len(self._words) else None
        else:
            value = self._arguments.get(found[3] or found[4])
        self.used_arguments |= value is not None
        return self._variables.get(found[3]) if value is None else value


def _follow_quotes(quotes: list[str], token: str) -> None:
    if token in ("'", '"') and quotes[-1] in ("", token):
        quotes[-1] = "" if quotes[-1] else token
    elif token == "$(" and quotes[-1] != "'":
        quotes.append("")
    elif token == ")" and len(quotes) > 1 and not quotes[-1]:
        quotes.pop()
