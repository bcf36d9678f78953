"""Where a configuration's packages go in the sandbox."""

from posixpath import dirname

from plugbox.plugins.configuration.composition import Composition
from plugbox.plugins.formats.placeholders import Places
from plugbox.plugins.model import Plugin, Skill
from plugbox.plugins.packages.package import Package
from plugbox.sandbox import layout
from plugbox.sandbox.identity import lone_skills, root_of


def skill_path(skill: Skill, composition: Composition) -> str:
    """The skill's folder in the sandbox."""
    return f"{_package_root(skill, composition)}/{skill.folder}".rstrip("/")


def _package_root(skill: Skill, composition: Composition) -> str:
    for plugin in composition.plugins:
        if (skill.plugin or skill.folder) and plugin.package.digest == skill.package.digest:
            return root_of(plugin)
    return layout.skill_root(skill.name, skill.package.digest)


def places_of(owner: Plugin | Skill, composition: Composition) -> Places:
    """What the placeholders stand for in a plugin's prompts and hooks, or in a skill that belongs to no plugin."""
    if isinstance(owner, Skill):
        return Places(root=_package_root(owner, composition), data=layout.HOME, project=layout.WORKSPACE)
    return Places(root=root_of(owner), data=layout.plugin_data(owner.name), project=layout.WORKSPACE)


def roots(composition: Composition) -> dict[str, Package]:
    """Return each package that the sandbox needs, by the folder that it goes to."""
    owners = {root_of(plugin): plugin for plugin in composition.plugins} | lone_skills(composition)
    return {root: owner.package for root, owner in owners.items()}


def stale(current: list[str], newer: list[str]) -> tuple[list[str], list[str]]:
    """The folders in which `newer` may have replaced an older version, and what to keep in them."""
    parents = {dirname(root) for root in newer}
    if any(root.startswith(f"{layout.SKILLS}/") for root in newer):
        parents.add(layout.SKILLS)
    return sorted(parents), [*current, *map(dirname, current)]
