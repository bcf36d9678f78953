"""What Plugbox adds to a client's system prompt.

Skills are listed here, and not left to the clients, which shorten or omit descriptions, and scan folders to find them.
"""

import json
from collections.abc import Mapping, Sequence

from plugbox.plugins.model import Agent, Skill

_SKILLS = """\
# Skills

A skill is a folder of instructions for one kind of task. When a task fits a skill's description, or the user names \
the skill, first read its SKILL.md, and follow it. Paths in it are relative to its folder, or to the base directory \
that it names.
"""
_AGENTS = """\
# Agents

Each of these agents is a specialist. When a task fits one's description, or you are told to use or launch it, call \
the `task` tool of the server `plugbox`. That is also what instructions mean by the Task or Agent tool.
"""


def instructions(
    system_prompt: str, skills: Mapping[str, Skill], agents: Mapping[str, Agent], forbidden: Sequence[str]
) -> str:
    """`skills` are keyed by their files. A description is quoted, so that it cannot pass for another entry."""
    sections = [system_prompt] if system_prompt.strip() else []
    if skills:
        entries = (f"- {skill.name} ({path}): {_quoted(skill.description)}" for path, skill in skills.items())
        sections.append("\n".join([_SKILLS, *entries]))
    if agents:
        entries = (f"- {name}: {_quoted(agent.description)}" for name, agent in agents.items())
        sections.append("\n".join([_AGENTS, *entries]))
    if forbidden:
        names = ", ".join(map(_quoted, forbidden))
        sections.append(f"# Disabled tools\n\nNever use these tools, nor do their work in another way: {names}.")
    return "\n\n".join(sections)


def with_context(prompt: str, *contexts: str) -> str:
    """A prompt, followed by what hooks have added for the model."""
    return "\n\n".join([prompt, *(f"<system-reminder>\n{each}\n</system-reminder>" for each in contexts if each)])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
