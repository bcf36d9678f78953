"""Finding a package's skills (Agent Plugins §7.1), and the rules of Agent Skills for each."""

from unicodedata import normalize

from msgspec.structs import replace

from plugbox.errors import InvalidInput
from plugbox.plugins.findings import Findings, Violation, quoted
from plugbox.plugins.formats.frontmatter import Field, read_frontmatter
from plugbox.plugins.model import Finding, Skill
from plugbox.plugins.packages.paths import leaving_root
from plugbox.plugins.packages.tree import Tree
from plugbox.settings.limits import Limits

_KNOWN = frozenset({"name", "description", "license", "compatibility", "metadata", "allowed-tools"})
_LENGTHS = {"name": 64, "description": 1024, "compatibility": 500}


def discover_skills(tree: Tree, limits: Limits, findings: Findings, parent: str = "skills") -> list[Skill]:
    """The valid skills among the folders directly in `parent`."""
    if tree.leaves_root(parent):
        findings.skipped.append(leaving_root(parent).finding)
    elif parent in tree and parent not in tree.folders:
        fix = "Give each skill a folder in it, with a SKILL.md."
        findings.skipped.append(Finding(parent, "It is not a folder.", rule="Agent Plugins §6.2", fix=fix))
    skills = []
    for folder in tree.subfolders.get(parent, ()):
        with findings.isolating():
            if tree.leaves_root(f"{folder}/SKILL.md"):
                raise leaving_root(folder)
            if f"{folder}/SKILL.md" in tree.by_path:
                skills.append(read_skill(tree, folder, limits, findings))
            elif f"{folder}/skill.md" in tree.by_path:
                reason, fix = "It is not a skill, since its file is named skill.md.", "Rename the file to SKILL.md."
                findings.warnings.append(Finding(folder, reason, rule="Agent Plugins §7.1", fix=fix))
    return skills


def read_skill(tree: Tree, folder: str, limits: Limits, findings: Findings) -> Skill:
    """The skill in `folder`, which has a SKILL.md. A finding has the folder's path, and a line of that file."""
    name = folder.rpartition("/")[2]
    try:
        fields = read_frontmatter(tree, tree.by_path[f"{folder}/SKILL.md"], limits)
        _check(fields, name)
    except Violation as violation:
        raise Violation(_placed(violation.finding, folder)) from None
    findings.warnings += _unknown_keys(fields, folder)
    return Skill(name=name, description=_text(fields, "description"), package=tree, folder=folder)


def standalone_skill(name: str, tree: Tree, limits: Limits) -> Skill:
    """A skill outside any plugin. UHP asks only that it has a SKILL.md, so a fault in that file is a warning."""
    if name in ("", ".", "..") or not name.isprintable() or "/" in name or "\\" in name or len(name.encode()) > 255:
        raise InvalidInput(f"The skill name {quoted(name)} cannot be the name of a folder.")
    if "SKILL.md" not in tree.by_path:
        raise InvalidInput(f"The skill {quoted(name)} has no SKILL.md.")
    fields: dict[str, Field] = {}
    try:
        fields = read_frontmatter(tree, tree.by_path["SKILL.md"], limits)
        _check(fields, name)
        warnings = _unknown_keys(fields, f"skills/{name}")
    except Violation as violation:
        warnings = [_placed(violation.finding, f"skills/{name}")]
    description = _text(fields, "description")[: _LENGTHS["description"]]
    return Skill(name=name, description=description, package=tree, warnings=tuple(warnings))


def _placed(finding: Finding, folder: str) -> Finding:
    return replace(finding, path=folder, file=f"{folder}/SKILL.md")


def _text(fields: dict[str, Field], key: str) -> str:
    return (fields[key].text or "").strip() if key in fields else ""


def _check(fields: dict[str, Field], folder_name: str) -> None:
    def refusal(key: str, reason: str, fix: str) -> Violation:
        line = fields[key].line if key in fields else 1
        return Violation(Finding("SKILL.md", reason, line=line, rule=f"Agent Skills, {key}", fix=fix))

    for key, limit in _LENGTHS.items():
        if key in fields and fields[key].text is None:
            raise refusal(key, f"The {key} must be text, not a list or a mapping.", "Put it in quotes.")
        if key != "compatibility" and not _text(fields, key):
            raise refusal(key, f"The frontmatter has no {key}.", f"Add a line that starts with '{key}: '.")
        if (length := len(_text(fields, key))) > limit:
            raise refusal(key, f"The {key} has {length:,} characters, and the limit is {limit:,}.", "Shorten it.")
    # macOS stores the names of folders decomposed.
    name = normalize("NFKC", _text(fields, "name"))
    if name != name.lower() or not all(word.isalnum() for word in name.split("-")):
        reason = f"The name {quoted(name)} must be lower-case letters and digits, with single hyphens between them."
        raise refusal("name", reason, "Rename the skill and its folder.")
    if name != normalize("NFKC", folder_name):
        reason = f"The name {quoted(name)} is not that of its folder, {quoted(folder_name)}."
        raise refusal("name", reason, "Give the skill and its folder the same name.")


def _unknown_keys(fields: dict[str, Field], path: str) -> list[Finding]:
    unknown = [key for key in fields if key not in _KNOWN]
    if not unknown:
        return []
    keys = ", ".join(map(quoted, unknown[:10])) + (" and more" if unknown[10:] else "")
    reason = f"The frontmatter has {keys}, which Agent Skills does not define."
    fix = "Move such keys under metadata; a strict client skips this skill."
    return [
        _placed(Finding(path, reason, line=fields[unknown[0]].line, rule="Agent Skills, frontmatter", fix=fix), path)
    ]
