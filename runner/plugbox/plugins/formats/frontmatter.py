"""The YAML frontmatter of a Markdown file. Every scalar is text, as in the reference parser of Agent Skills."""

import re

from msgspec import Struct
from msgspec.structs import replace

from plugbox.plugins.findings import Findings, Violation, quoted
from plugbox.plugins.formats.documents import decode_text
from plugbox.plugins.model import Finding
from plugbox.settings.limits import Limits

_RULE = "Agent Skills, frontmatter"
_FIRST_LINE = 2  # The opening `---` has the line before.
_MAX_LOOSE_KEYS, _BLANKS = 200, " \t\xa0"
_OPENING = rb"(?:\xef\xbb\xbf)?---[ \t]*(?:\r\n?|\n)"
_WORD = r"(?>[^\s,()\[\]'\"]|\([^()]*+\))++"
_ITEM = r"\w[\w./-]*+|'[^']*+'|\"[^\"\\]*+\""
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
    #: The scalars directly in a list.
    items: tuple[str, ...] = ()


class Frontmatter(dict[str, Field]):
    """The top-level fields by key."""

    def text(self, key: str) -> str:
        return (self[key].text or "").strip() if key in self else ""

    def flag(self, key: str) -> bool:
        return self.text(key).lower() in ("true", "yes", "on", "1")

    def words(self, key: str) -> tuple[str, ...]:
        """A list, or text that is split at commas and spaces outside brackets, as in `Read, Bash(git add:*)`."""
        return self[key].items if key in self and self[key].items else tuple(re.findall(_WORD, self.text(key)))


def read_frontmatter(path: str, head: bytes, limits: Limits) -> Frontmatter:
    """The fields of the file that starts with `head`. Raises `Violation`, with the file's path."""
    lines = _lines(path, head, limits)
    return plain_fields(lines) or yaml_fields(path, "\n".join(lines), limits.document_depth)


def read_loosely(path: str, head: bytes, limits: Limits, findings: Findings) -> Frontmatter:
    """As Claude Code reads it: frontmatter is optional, and a value that is not valid YAML is text."""
    head = head.removeprefix(b"\xef\xbb\xbf").lstrip()  # A blank first line must not cost an agent its tool limit.
    if not re.match(_OPENING, head):
        decode_text(path, head.partition(b"\n")[0])
        return Frontmatter()
    lines = _lines(path, head, limits)
    try:
        return plain_fields(lines) or yaml_fields(path, "\n".join(lines), limits.document_depth)
    except Violation as violation:
        findings.warnings.append(violation.finding)
    fields = Frontmatter()
    line = _FIRST_LINE
    for entry in re.split(r"\n(?=[\w-]++:)", "\n".join(lines), maxsplit=_MAX_LOOSE_KEYS):
        key, _, value = entry.partition(":")
        try:
            field = yaml_fields(path, f"key: {value.lstrip(_BLANKS)}", limits.document_depth)["key"]
        except Violation:
            field = Field(line, " ".join(value.split()).strip("'\""))
        fields[key.strip()] = replace(field, line=line)
        line += entry.count("\n") + 1
    return fields


def _lines(path: str, head: bytes, limits: Limits) -> list[str]:
    opening = re.match(_OPENING, head)
    if not opening:
        decode_text(path, head.partition(b"\n")[0])
        fix = "Start it with a line of ---, then name and description, then another line of ---."
        raise Violation(Finding(path, "SKILL.md does not start with frontmatter.", line=1, rule=_RULE, fix=fix))
    closing = re.compile(rb"[\r\n]---[ \t]*(?:[\r\n]|\Z)").search(head, opening.end() - 1)
    if not closing:
        within = f" within {limits.document_bytes:,} bytes" if len(head) >= limits.document_bytes else ""
        reason, fix = f"The frontmatter does not end{within}.", "Close it with a line of ---."
        raise Violation(Finding(path, reason, line=1, rule=_RULE, fix=fix))
    return re.split(r"\r\n?|\n", decode_text(path, head[: closing.start() + 1]))[1:]


def plain_fields(lines: list[str]) -> Frontmatter | None:
    """The fields, if each has one of a few simple forms. Most have, and PyYAML takes long to import."""
    entries: list[tuple[int, str, list[str]]] = []
    for number, line in enumerate(lines, _FIRST_LINE):
        if not line.isprintable():
            return None
        if entries and line[:1] in ("", " "):
            entries[-1][2].append(line)
        elif line:
            entries.append((number, line, []))
    fields = Frontmatter()
    for number, line, below in entries:
        while below and not below[-1]:
            below.pop()
        found = re.fullmatch(r"([a-z][A-Za-z_-]{0,63}):(?: ++(.+))?", line.rstrip(" "))
        field = found and (_block(number, found[2] or "", below) if below else _inline(number, found[2] or ""))
        if not found or field is None or found[1] in fields:
            return None
        fields[found[1]] = field
    return fields


def _inline(line: int, value: str) -> Field | None:
    """Plain words, quoted text, or a list of words in brackets."""
    if (value[:1].isalnum() or value[:1] == "<") and ": " not in value + " " and " #" not in value:
        return Field(line, value)
    if re.fullmatch(r"'(?>[^']|'')*+'|\"[^\"\\]*+\"", value):
        return Field(line, value[1:-1].replace("''", "'") if value[0] == "'" else value[1:-1])
    if re.fullmatch(rf"\[ *+(?:{_ITEM})(?>, *+(?:{_ITEM}))*+ *+\]", value):
        return Field(line, None, tuple(it[1:-1] if it[0] in "'\"" else it for it in re.findall(_ITEM, value)))
    return None


def _block(line: int, indicator: str, below: list[str]) -> Field | None:
    """Text after `|`, or lines of one indent: text after `>`, or a list of simple values."""
    texts = [it.lstrip(" ") for it in below]
    indent = " " * (len(below[0]) - len(texts[0]))
    if indicator in ("|", "|-") and texts[0] and all(it.startswith(indent) and it.strip(" ") for it in below if it):
        return Field(line, "\n".join(it.removeprefix(indent) for it in below) + "\n" * (indicator == "|"))
    if not all(texts) or len({len(it) - len(text) for it, text in zip(below, texts, strict=True)}) > 1:
        return None
    if indicator in (">", ">-"):
        return Field(line, " ".join(texts) + "\n" * (indicator == ">"))
    values = [_inline(line, it[2:].rstrip(" ")) for it in texts if it.startswith("- ") and not indicator]
    items = tuple(it.text for it in values if it and it.text is not None)
    return Field(line, None, items) if len(items) == len(texts) else None


def yaml_fields(path: str, text: str, max_depth: int) -> Frontmatter:
    """Reads events and builds no value, so the work is in line with the text's length."""
    import yaml

    def refusal(line: int, reason: str, fix: str) -> Violation:
        return Violation(Finding(path, reason, line=line, rule=_RULE, fix=fix))

    for pattern, reason, fix in _INVISIBLE_FAULTS:
        if found := re.search(pattern, text):
            raise refusal(_FIRST_LINE + text.count("\n", 0, found.start()), reason, fix)
    fields = Frontmatter()
    key: Field | None = None
    lists: dict[str, list[str]] = {}
    items: list[str] | None = None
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
                    items = lists.setdefault(name, []) if isinstance(event, yaml.SequenceStartEvent) else None
            elif depth == 2 and items is not None and isinstance(event, yaml.ScalarEvent):
                items.append(event.value)
            depth += isinstance(event, yaml.CollectionStartEvent)
            if depth > max_depth:
                raise refusal(line, f"The frontmatter is nested more than {max_depth} levels deep.", "Flatten it.")
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "it has a forbidden character")
        fix = "Put a value that holds ': ' or starts with a symbol in quotes, and indent with spaces."
        line = _FIRST_LINE + (mark.line if mark else 0)
        raise refusal(line, f"The frontmatter is not valid YAML: {problem}.", fix) from None
    fields.update((name, replace(fields[name], items=tuple(items))) for name, items in lists.items())
    return fields


def first_line(body: str) -> str:
    """What stands in for a missing description."""
    return body.partition("\n")[0].lstrip("# ")[:200]


def body_of(text: str) -> str:
    """A Markdown file's text after its frontmatter, if it has any."""
    text = re.sub(r"\r\n?", "\n", text).lstrip()
    return re.sub(r"(?s)\A---[ \t]*\n(?:.*?\n)??---[ \t]*(?:\n|\Z)", "", text).strip()
