"""What Plugbox adds to a client's system prompt.

Skills are listed here, and not left to the clients, which shorten or omit descriptions, and scan folders to find them.
"""

import json
from collections.abc import Mapping, Sequence

from plugbox.plugins.model import Skill

_SKILLS = """\
# Skills

A skill is a folder of instructions for one kind of task. When a task fits a skill's description, or the user names \
the skill, first read SKILL.md in its folder, and follow it. Paths in it are relative to that folder.
"""


def instructions(system_prompt: str, skills: Mapping[str, Skill], forbidden: Sequence[str]) -> str:
    """`skills` are keyed by their folders. A description is quoted, so that it cannot pass for another entry."""
    sections = [system_prompt] if system_prompt.strip() else []
    if skills:
        entries = (
            f"- {skill.name} ({folder}/SKILL.md): {_quoted(skill.description)}" for folder, skill in skills.items()
        )
        sections.append("\n".join([_SKILLS, *entries]))
    if forbidden:
        names = ", ".join(map(_quoted, forbidden))
        sections.append(f"# Disabled tools\n\nNever use these tools, nor do their work in another way: {names}.")
    return "\n\n".join(sections)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
