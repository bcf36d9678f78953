"""The YAML frontmatter of a `SKILL.md`. Every scalar is text, as in the reference parser of Agent Skills."""

import re

from msgspec import Struct

from plugbox.plugins.findings import Violation, quoted
from plugbox.plugins.formats.documents import decode_text
from plugbox.plugins.model import Finding
from plugbox.plugins.packages.package import File
from plugbox.plugins.packages.tree import Tree
from plugbox.settings.limits import Limits

_RULE = "Agent Skills, frontmatter"
_FIRST_LINE = 2  # The opening `---` has the line before.
#: Faults that an editor does not show, and that PyYAML would report without their line or cause.
_INVISIBLE_FAULTS = (
    (r"(?m)^[\w-]++:\xa0", "A no-break space follows the key's colon.", "Type an ordinary space there."),
    (r"[\x00-\x08\x0b-\x1f\x7f-\x84\x86-\x9f]", "The frontmatter has a control character.", "Remove it."),
)


class Field(Struct, frozen=True):
    """The value of one top-level key."""

    line: int
    #: None for a list or a mapping.
    text: str | None


def read_frontmatter(tree: Tree, file: File, limits: Limits) -> dict[str, Field]:
    """The top-level fields. Raises `Violation`, with the file's path."""
    head = tree.head(file, limits.document_bytes)
    opening = re.match(rb"(?:\xef\xbb\xbf)?---[ \t]*(?:\r\n?|\n)", head)
    if not opening:
        decode_text(file.path, head.partition(b"\n")[0])
        fix = "Start it with a line of ---, then name and description, then another line of ---."
        raise Violation(Finding(file.path, "SKILL.md does not start with frontmatter.", line=1, rule=_RULE, fix=fix))
    closing = re.compile(rb"[\r\n]---[ \t]*(?:[\r\n]|\Z)").search(head, opening.end() - 1)
    if not closing:
        within = f" within {limits.document_bytes:,} bytes" if file.size > len(head) else ""
        reason, fix = f"The frontmatter does not end{within}.", "Close it with a line of ---."
        raise Violation(Finding(file.path, reason, line=1, rule=_RULE, fix=fix))
    lines = re.split(r"\r\n?|\n", decode_text(file.path, head[: closing.start() + 1]))[1:]
    return plain_fields(lines) or yaml_fields(file.path, "\n".join(lines), limits.document_depth)


def plain_fields(lines: list[str]) -> dict[str, Field] | None:
    """The fields, if every line is `key: plain words`. Most are, and PyYAML takes long to import."""
    fields = {}
    for number, line in enumerate(lines, _FIRST_LINE):
        if not line:
            continue
        found = re.fullmatch(r"([a-z][a-z_-]{0,63}): +(\w.*)", line)
        if not found or found[1] in fields or not line.isprintable() or ": " in found[2] + " " or " #" in line:
            return None
        fields[found[1]] = Field(number, found[2].rstrip(" "))
    return fields


def yaml_fields(path: str, text: str, max_depth: int) -> dict[str, Field]:
    """Reads events and builds no value, so the work is in line with the text's length."""
    import yaml

    def refusal(line: int, reason: str, fix: str) -> Violation:
        return Violation(Finding(path, reason, line=line, rule=_RULE, fix=fix))

    for pattern, reason, fix in _INVISIBLE_FAULTS:
        if found := re.search(pattern, text):
            raise refusal(_FIRST_LINE + text.count("\n", 0, found.start()), reason, fix)
    fields: dict[str, Field] = {}
    key: Field | None = None
    depth = 0
    try:
        for event in yaml.parse(text, Loader=getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if not isinstance(event, yaml.NodeEvent):
                continue
            line = _FIRST_LINE + (event.start_mark.line if event.start_mark else 0)
            if isinstance(event, yaml.AliasEvent):
                raise refusal(line, "The frontmatter uses a YAML alias.", "Write the value out, or put it in quotes.")
            if depth == 0 and not isinstance(event, yaml.MappingStartEvent):
                raise refusal(line, "The frontmatter is not a mapping.", "Write each field as key: value.")
            if depth == 1:
                node = Field(line, event.value if isinstance(event, yaml.ScalarEvent) else None)
                if key is None:
                    key = node
                elif (name := key.text or "") in fields:
                    raise refusal(key.line, f"The frontmatter has the key {quoted(name)} twice.", "Keep one.")
                else:
                    fields[name], key = Field(key.line, node.text), None
            depth += isinstance(event, yaml.CollectionStartEvent)
            if depth > max_depth:
                raise refusal(line, f"The frontmatter is nested more than {max_depth} levels deep.", "Flatten it.")
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "it has a forbidden character")
        fix = "Put a value that holds ': ' or starts with a symbol in quotes, and indent with spaces."
        line = _FIRST_LINE + (mark.line if mark else 0)
        raise refusal(line, f"The frontmatter is not valid YAML: {problem}.", fix) from None
    return fields


def body_of(text: str) -> str:
    """A Markdown file's text after its frontmatter, if it has any."""
    text = re.sub(r"\r\n?", "\n", text)
    return re.sub(r"(?s)\A---[ \t]*\n(?:.*?\n)??---[ \t]*(?:\n|\Z)", "", text).strip()
