"""Turns the text of a plugin's commands, skills and agents into what the model is given."""

import asyncio

from msgspec.structs import replace

from plugbox.agents.events import Notice
from plugbox.plugins.configuration.invocation import Shell, expand_command, skill_command
from plugbox.plugins.formats.placeholders import Places, fill_text
from plugbox.plugins.model import Agent, Command, Plugin, Skill
from plugbox.sandbox import layout
from plugbox.sandbox.identity import PluginIdentity
from plugbox.sessions.commands import run_command
from plugbox.sessions.placement import skill_path
from plugbox.sessions.turns.context import TurnContext
from plugbox.sessions.turns.progress import TurnProgress
from plugbox.sessions.turns.slot import AgentSlot

SKILL_COPIES = f"{layout.AGENT_TEMP}/.skills"
_SHELL_SECONDS = 120
_SHELL_BYTES = 100_000


async def command_prompt(
    context: TurnContext, progress: TurnProgress, command: Command, arguments: str, conversation: str
) -> str:
    """A command's prompt, with its arguments and the output of its shell parts. Those run as its plugin."""
    plugin, places = _owner(context, command)
    identity = PluginIdentity.of(plugin) if plugin else context.home.identity
    pieces = []
    for part in expand_command(command, arguments, plugin, replace(places, session=conversation)):
        if isinstance(part, Shell):
            env = part.env | {"CLAUDE_CODE_SESSION_ID": conversation}
            done = await run_command(
                context.live.sandbox, part.argv, b"", env, layout.WORKSPACE, _SHELL_SECONDS, identity
            )
            output = done.stdout + done.stderr
            part = output[:_SHELL_BYTES].decode(errors="replace").strip()
            part += "\n[The output is cut here.]" if len(output) > _SHELL_BYTES else ""
            if done.status:
                cause = f"took over {_SHELL_SECONDS} s" if done.timed_out else f"failed: {part[-300:]}"
                await progress.emit(Notice(f"A shell command of /{command.name} {cause}"))
        pieces.append(part)
    return "".join(pieces)


async def agent_prompt(context: TurnContext, agent: Agent) -> str:
    """An agent's system prompt, followed by the skills that it starts with."""
    plugin = context.plugin(agent.plugin)
    skills = [
        skill for skill in context.composition.skills if {skill.name, f"{skill.plugin}:{skill.name}"} & {*agent.skills}
    ]
    texts = await asyncio.to_thread(lambda: [_skill_text(context, skill_command(skill)) for skill in skills])
    return "\n\n".join([fill_text(agent.prompt, plugin, context.places(plugin), path=agent.path), *texts])


async def skill_files(context: TurnContext) -> dict[str, Skill]:
    """The skills that the model may use, by the file to read. One with placeholders is read from a filled copy."""
    slot, composition = AgentSlot.of(context.live), context.composition
    if slot.skills and slot.skills[0] == composition:
        return slot.skills[1]
    skills = [skill for skill in composition.skills if not skill.disable_model_invocation]
    texts = await asyncio.to_thread(lambda: [_filled(context, skill) for skill in skills]) if skills else []
    files, copies = {}, {}
    for index, (skill, text) in enumerate(zip(skills, texts, strict=True)):
        path = f"{SKILL_COPIES}/{index}/SKILL.md" if text else f"{skill_path(skill, composition)}/SKILL.md"
        files[path] = skill
        if text:
            copies[path] = text
    if copies:
        await context.home.write(copies)
    slot.skills = composition, files
    return files


def _filled(context: TurnContext, skill: Skill) -> str | None:
    """A skill's filled text, or None if its body has nothing to fill. This blocks."""
    command = skill_command(skill)
    _, _, body = command.prompt.partition("\n")  # The first line names the skill's folder.
    return None if (text := _skill_text(context, command)).endswith(body) else text


def _skill_text(context: TurnContext, command: Command) -> str:
    return fill_text(command.prompt, *_owner(context, command), path=command.path)


def _owner(context: TurnContext, command: Command) -> tuple[Plugin | None, Places]:
    plugin = context.composition.plugin_named(command.plugin)
    return plugin, context.places(plugin or next(it for it in context.composition.skills if it.name == command.name))
