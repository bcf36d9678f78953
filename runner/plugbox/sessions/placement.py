"""Where a configuration's packages go in the sandbox."""

from posixpath import dirname

from plugbox.plugins.configuration.composition import Composition
from plugbox.plugins.model import Skill
from plugbox.plugins.packages.package import Package
from plugbox.sandbox import layout


def skill_path(skill: Skill, composition: Composition) -> str:
    """The skill's folder in the sandbox."""
    for plugin in composition.plugins:
        if (skill.plugin or skill.folder) and plugin.package.digest == skill.package.digest:
            return f"{layout.plugin_root(plugin.name, plugin.package.digest)}/{skill.folder}".rstrip("/")
    return f"{layout.skill_root(skill.name, skill.package.digest)}/{skill.folder}".rstrip("/")


def roots(composition: Composition) -> dict[str, Package]:
    """Return each package that the sandbox needs, by the folder that it goes to."""
    placed = {layout.plugin_root(plugin.name, plugin.package.digest): plugin.package for plugin in composition.plugins}
    digests = {package.digest for package in placed.values()}
    for skill in composition.skills:
        if not (skill.plugin or skill.folder) or skill.package.digest not in digests:
            placed[layout.skill_root(skill.name, skill.package.digest)] = skill.package
    return placed


def stale(current: list[str], newer: list[str]) -> tuple[list[str], list[str]]:
    """The folders in which `newer` may have replaced an older version, and what to keep in them."""
    parents = {dirname(root) for root in newer}
    if any(root.startswith(f"{layout.SKILLS}/") for root in newer):
        parents.add(layout.SKILLS)
    return sorted(parents), [*current, *map(dirname, current)]
