"""The state of a session's servers and skills, as callers see it."""

from typing import Any

from msgspec import Struct

from plugbox.plugins.configuration.composition import Composition
from plugbox.plugins.configuration.objects import component_lists
from plugbox.plugins.model import Finding
from plugbox.servers.status import ServerStatus
from plugbox.sessions.live import Live
from plugbox.sessions.placement import skill_path


class SkillEntry(Struct, frozen=True):
    """One skill of a session."""

    name: str
    description: str
    #: The skill's folder in the sandbox.
    path: str


class Report(Struct, frozen=True):
    """What a session runs, and what did not load."""

    servers: list[ServerStatus]
    skills: list[SkillEntry]
    skipped: list[Finding]
    warnings: list[Finding]
    commands: list[dict[str, Any]] = []
    agents: list[dict[str, Any]] = []
    hooks: list[dict[str, Any]] = []


def build_report(composition: Composition, live: Live | None, failure: str | None) -> Report:
    """`failure` is why the session's last sandbox ended, if it was not asked to."""
    warnings = [*composition.warnings, *(live.gate.findings() if live else ())]
    if failure:
        warnings.append(Finding("sandbox", f"The sandbox has ended: {failure}. The next use starts another."))
    return Report(
        servers=live.servers.statuses() if live else [],
        skills=[SkillEntry(s.name, s.description, skill_path(s, composition)) for s in composition.skills],
        skipped=list(composition.skipped),
        warnings=warnings,
        **component_lists(composition),
    )
