"""Reads and edits JSON with comments and trailing commas. An edit leaves all other text as it is."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

_STRING, _COMMENT = r'"(?>[^"\\\n]++|\\.)*+"?', r"//[^\n]*+|/\*(?s:.*?)(?:\*/|\Z)"
_NAME, _COMMA = re.compile(rf"\s*+({_STRING})\s*+:\s*+"), re.compile(r"\s*+,")


class _Member(NamedTuple):
    """The positions of an object's member: its name, its value, the value's end, and the comma after it."""

    name: str
    start: int
    value: int
    end: int
    comma: int | None


def _without_comments(text: str) -> str:
    """Text of the same length and lines, so that positions and errors carry over."""
    return re.sub(rf'((?>[^"/]++|{_STRING})++)|{_COMMENT}', lambda it: it[1] or re.sub(".", " ", it[0]), text)


def _without_trailing_commas(plain: str) -> str:
    return re.sub(rf'((?>[^",]++|{_STRING}|,(?!\s*+[]}}]))++)|,', lambda it: it[1] or " ", plain)


def loads(text: str) -> Any:
    """Raises `ValueError`. A file with nothing in it is an empty object."""
    with suppress(ValueError):  # Claude Code's file is plain JSON, and grows to megabytes.
        return json.loads(text)
    strict = _without_trailing_commas(_without_comments(text))
    return json.loads(strict) if strict.strip() else {}


def edited(text: str, key: str, put: Mapping[str, object], remove: Collection[str]) -> str:
    """Change members of the object under a top-level `key`, in text that `loads` reads as an object."""
    if not (plain := _without_comments(text)).strip():
        return f"{text.rstrip()}\n{json.dumps({key: put}, indent=2, ensure_ascii=False)}\n".lstrip()
    top = plain.index("{")
    step = found[1] if (found := re.search(r'\n([ \t]+)"', plain)) else "  "
    holder = {member.name: member for member in _members(plain, top)}.get(key)
    if holder and plain[holder.value] == "{":
        return _with_members(text, plain, holder.value, put, {*put, *remove}, step, depth=2)
    return _with_members(text, plain, top, {key: put}, {key}, step, depth=1)


def _members(plain: str, opening: int) -> Iterator[_Member]:
    """The members of the object whose `{` is at `opening`."""
    strict, at = _without_trailing_commas(plain), opening + 1
    while name := _NAME.match(plain, at):
        _, end = json.JSONDecoder().raw_decode(strict, name.end())
        comma = _COMMA.match(plain, end)
        yield _Member(json.loads(name[1]), name.start(1), name.end(), end, comma.end() - 1 if comma else None)
        at = comma.end() if comma else end


def _with_members(
    text: str, plain: str, opening: int, put: Mapping[str, object], remove: Collection[str], step: str, depth: int
) -> str:
    """New members go first, where no comment can be taken for theirs."""
    members = list(_members(plain, opening))
    kept = [member for member in members if member.name not in remove]
    cuts: list[tuple[int, int]] = []
    for member in members:
        if member.name in remove:
            line = text.rfind("\n", 0, member.start)
            is_own_line = line > opening and not text[line : member.start].strip()
            # A line comment before it needs its line break, unless another follows.
            ends_line = re.compile(r"[ \t]*,?[ \t]*\n").match(text, member.end)
            cuts.append((line if is_own_line and ends_line else member.start, member.end))
        is_last_now = kept and member is kept[-1] and members[-1].comma is None
        if member.comma is not None and (member.name in remove or is_last_now):
            cuts.append((member.comma, member.comma + 1))
    indent = "\n" + step * depth
    written = (f"\n{json.dumps(name)}: {json.dumps(it, indent=step, ensure_ascii=False)}" for name, it in put.items())
    added = ",".join(written).replace("\n", indent) + "," * bool(put and kept)
    if put and not members and "\n" not in text[opening : plain.index("}", opening)]:
        added += indent.removesuffix(step)
    pieces, at = [text[: opening + 1], added], opening + 1
    for start, end in cuts:
        pieces.append(text[at:start])
        at = end
    return "".join([*pieces, text[at:]])
