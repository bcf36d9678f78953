"""Finding a package's skills (Agent Plugins §7.1), and the rules of Agent Skills for each."""

import posixpath
from unicodedata import normalize

from msgspec.structs import replace

from plugbox.errors import InvalidInput
from plugbox.plugins.findings import Findings, Violation, quoted
from plugbox.plugins.formats.declarations import LAYOUT_RULE, Declarations
from plugbox.plugins.formats.frontmatter import Frontmatter, body_of, first_line, read_frontmatter, read_loosely
from plugbox.plugins.formats.manifest import derived_name
from plugbox.plugins.formats.unsupported import FRONTMATTER_HOOK, not_run
from plugbox.plugins.layouts import MANIFESTS
from plugbox.plugins.model import Finding, Skill
from plugbox.plugins.packages.paths import leaving_root
from plugbox.plugins.packages.tree import Tree
from plugbox.settings.limits import Limits

_KNOWN = frozenset({"name", "description", "license", "compatibility", "metadata", "allowed-tools"})
_LENGTHS = {"name": 64, "description": 1024, "compatibility": 500}


def discover_skills(tree: Tree, limits: Limits, findings: Findings, plugin: str) -> tuple[Skill, ...]:
    """The valid skills among the folders directly in `skills`. A finding has the folder's path."""
    skills = []
    for folder in _skill_folders(tree, findings, "skills"):
        name = folder.rpartition("/")[2]
        try:
            fields = read_frontmatter("SKILL.md", _head(tree, folder, limits), limits)
            _check(fields, name)
        except Violation as violation:
            findings.skipped.append(_placed(violation.finding, folder))
        else:
            findings.warnings += _unknown_keys(fields, folder)
            skills.append(_skill(name, fields, tree, folder, plugin))
    return tuple(skills)


def client_skills(declared: Declarations, plugin: str) -> tuple[Skill, ...]:
    """The skills of a client's layout. One that an agent could use loads, and a broken rule is a warning."""
    tree, findings = declared.tree, declared.findings
    named = declared.paths("skills")
    # The entries of a marketplace can share one folder, from which each picks its skills.
    picks = named and not MANIFESTS.keys() & {it.path for it in declared.manifests}
    folders = [] if picks else _skill_folders(tree, findings, "skills")
    for path in named:
        path = posixpath.dirname(path) if posixpath.basename(path) == "SKILL.md" else path
        if posixpath.join(path, "SKILL.md") in tree.by_path:
            folders.append(path)
        elif path != "skills" or picks:
            folders += _skill_folders(tree, findings, path)
    if "SKILL.md" in tree.by_path and not picks:
        folders.append("")
    skills: dict[str, Skill] = {}
    for folder in dict.fromkeys(folders):
        with findings.isolating():
            skill = _client_skill(declared, folder, plugin)
            if (first := skills.setdefault(skill.name, skill)) is not skill:
                reason = f"The skill in {first.folder} has the same name."
                raise Violation(Finding(folder or "SKILL.md", reason, rule=LAYOUT_RULE, fix="Rename one of the two."))
    return tuple(skills.values())


def standalone_skill(name: str, tree: Tree, limits: Limits) -> Skill:
    """A skill outside any plugin. UHP asks only that it has a SKILL.md, so a fault in that file is a warning."""
    if name in ("", ".", "..") or not name.isprintable() or "/" in name or "\\" in name or len(name.encode()) > 255:
        raise InvalidInput(f"The skill name {quoted(name)} cannot be the name of a folder.")
    if "SKILL.md" not in tree.by_path:
        raise InvalidInput(f"The skill {quoted(name)} has no SKILL.md.")
    fields, findings = Frontmatter(), Findings()
    try:
        fields = read_loosely("SKILL.md", _head(tree, "", limits), limits, findings)
        _check(fields, name)
    except Violation as violation:
        findings.warnings.append(violation.finding)
    warnings = [_placed(it, f"skills/{name}") for it in findings.warnings[:1]] or _unknown_keys(
        fields, f"skills/{name}"
    )
    return replace(_skill(name, fields, tree), warnings=tuple(warnings))


def _skill_folders(tree: Tree, findings: Findings, parent: str) -> list[str]:
    """The folders directly in `parent` that have a SKILL.md."""
    if tree.leaves_root(parent):
        findings.skipped.append(leaving_root(parent).finding)
    elif parent in tree and parent not in tree.folders:
        fix = "Give each skill a folder in it, with a SKILL.md."
        findings.skipped.append(Finding(parent, "It is not a folder.", rule="Agent Plugins §6.2", fix=fix))
    folders = []
    for folder in tree.subfolders.get(parent, ()):
        if tree.leaves_root(f"{folder}/SKILL.md"):
            findings.skipped.append(leaving_root(folder).finding)
        elif f"{folder}/SKILL.md" in tree.by_path:
            folders.append(folder)
        elif f"{folder}/skill.md" in tree.by_path:
            reason, fix = "It is not a skill, since its file is named skill.md.", "Rename the file to SKILL.md."
            findings.warnings.append(Finding(folder, reason, rule="Agent Plugins §7.1", fix=fix))
    return folders


def _client_skill(declared: Declarations, folder: str, plugin: str) -> Skill:
    tree, limits, findings = declared.tree, declared.limits, declared.findings
    path, head = posixpath.join(folder, "SKILL.md"), _head(tree, folder, limits)
    fields = read_loosely(path, head, limits, findings)
    given, own = fields.text("name"), folder.rpartition("/")[2]
    name = (own if _is_skill_name(own) else derived_name(own or given)) or plugin
    try:
        _check(fields, own or name)
    except Violation as violation:
        findings.warnings.append(replace(violation.finding, path=folder or path, file=path))
    if "hooks" in fields:
        findings.skipped.append(not_run(path, FRONTMATTER_HOOK))
    skill = _skill(name, fields, tree, folder, plugin)
    description = skill.description or first_line(body_of(head.decode("utf-8-sig", "replace")))
    return replace(skill, description=description or name, aliases=(given,) if given not in ("", name) else ())


def _head(tree: Tree, folder: str, limits: Limits) -> bytes:
    return tree.head(tree.by_path[posixpath.join(folder, "SKILL.md")], limits.document_bytes)


def _skill(name: str, fields: Frontmatter, tree: Tree, folder: str = "", plugin: str | None = None) -> Skill:
    return Skill(
        name=name,
        description=fields.text("description")[: _LENGTHS["description"]],
        package=tree,
        folder=folder,
        plugin=plugin,
        disable_model_invocation=fields.flag("disable-model-invocation"),
    )


def _is_skill_name(name: str) -> bool:
    return name == name.lower() and all(word.isalnum() for word in normalize("NFKC", name).split("-"))


def _placed(finding: Finding, folder: str) -> Finding:
    return replace(finding, path=folder, file=f"{folder}/SKILL.md")


def _check(fields: Frontmatter, folder_name: str) -> None:
    def refusal(key: str, reason: str, fix: str) -> Violation:
        line = fields[key].line if key in fields else 1
        return Violation(Finding("SKILL.md", reason, line=line, rule=f"Agent Skills, {key}", fix=fix))

    for key, limit in _LENGTHS.items():
        if key in fields and fields[key].text is None:
            raise refusal(key, f"The {key} must be text, not a list or a mapping.", "Put it in quotes.")
        if key != "compatibility" and not fields.text(key):
            raise refusal(key, f"The frontmatter has no {key}.", f"Add a line that starts with '{key}: '.")
        if (length := len(fields.text(key))) > limit:
            raise refusal(key, f"The {key} has {length:,} characters, and the limit is {limit:,}.", "Shorten it.")
    # macOS stores the names of folders decomposed.
    name = normalize("NFKC", fields.text("name"))
    if not _is_skill_name(name):
        reason = f"The name {quoted(name)} must be lower-case letters and digits, with single hyphens between them."
        raise refusal("name", reason, "Rename the skill and its folder.")
    if name != normalize("NFKC", folder_name):
        reason = f"The name {quoted(name)} is not that of its folder, {quoted(folder_name)}."
        raise refusal("name", reason, "Give the skill and its folder the same name.")


def _unknown_keys(fields: Frontmatter, path: str) -> list[Finding]:
    unknown = [key for key in fields if key not in _KNOWN]
    if not unknown:
        return []
    keys = ", ".join(map(quoted, unknown[:10])) + (" and more" if unknown[10:] else "")
    reason = f"The frontmatter has {keys}, which Agent Skills does not define."
    fix = "Move such keys under metadata; a strict client skips this skill."
    return [
        _placed(Finding(path, reason, line=fields[unknown[0]].line, rule="Agent Skills, frontmatter", fix=fix), path)
    ]
