"""JSON files as people save them, with the line of each value for messages."""

import json
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from plugbox.errors import FileTooLarge, InvalidInput
from plugbox.plugins.findings import Violation, quoted
from plugbox.plugins.model import Finding
from plugbox.plugins.packages.paths import SOURCE_GROWTH, leaving_root, readable, too_large
from plugbox.plugins.packages.tree import PIECE_BYTES, Tree
from plugbox.settings.limits import Limits

#: The keys that lead from the top of a document to one value.
Pointer = tuple[str, ...]

# Bounds on a key in a finding's path, and on findings about repeats, so that findings stay smaller than the file.
_KEY_LENGTH, _MAX_REPEATS = 255, 20
#: Decoded, `{},` takes over twenty times its size, so a limit on bytes alone would not bound memory.
MAX_VALUES = 2_000_000
_JSON = "RFC 8259"
_TOKEN = r'("(?>[^"\\]++|\\.)*+")(\s*:)?|[{}\[\]\n]|NaN|Infinity'


class DocumentTooLarge(Violation):
    """A document past its size limit."""


class Document:
    """A parsed JSON file. Raises `Violation` if it is not one."""

    def __init__(self, path: str, data: bytes | bytearray, limits: Limits) -> None:
        self.path = path
        self.text = decode_text(path, data)
        self._has_repeats = False
        too_deep = f"It is nested more than {limits.document_depth} levels deep, which is the limit."
        try:
            self.value: Any = json.loads(self.text, object_pairs_hook=self._object, parse_constant=self._constant)
            if _is_deeper(self.value, limits.document_depth):
                raise RecursionError
            msgspec.json.encode(self.value)
        except RecursionError:
            raise Violation(Finding(path, too_deep, rule="limits.document_depth", fix="Flatten it.")) from None
        except json.JSONDecodeError as error:
            raise Violation(_syntax_finding(path, error)) from None
        except ValueError:
            reason = "It has half of a surrogate pair, or a number of thousands of digits."
            raise Violation(Finding(path, reason, rule=_JSON, fix="Remove that value.")) from None

    def finding(self, at: Pointer, reason: str, rule: str, fix: str, *, near: Pointer = ()) -> Finding:
        """A finding about the value `at`. Its line is that of the member `near` of it, or the nearest above."""
        lines, place = self._places[0], at + near
        while place and place not in lines:
            place = place[:-1]
        line = lines.get(place, 1)
        return Finding(located(self.path, at), reason, line=line, rule=rule, fix=fix, file=self.path if at else None)

    def repeats(self) -> list[Finding]:
        """A finding for each key that an object has twice, since only the last value counts."""
        return [
            self.finding(at, f"The key {quoted(at[-1])} is repeated; only its last value counts.", _JSON, "Keep one.")
            for at in (self._places[1][:_MAX_REPEATS] if self._has_repeats else ())
        ]

    @cached_property
    def _places(self) -> tuple[dict[Pointer, int], list[Pointer]]:
        """The line of each key, and the keys that repeat. A list adds an empty key to the pointers within it."""
        lines: dict[Pointer, int] = {}
        repeats: dict[Pointer, None] = {}
        keys: list[str] = []
        seen: list[set[str]] = []
        line = 1
        for token in re.finditer(_TOKEN, self.text):
            if token[2]:
                keys[-1] = key = json.loads(token[1])
                lines[tuple(keys)] = line
                if key in seen[-1]:
                    repeats[tuple(keys)] = None
                seen[-1].add(key)
            elif token[0] in "{[":
                keys.append("")
                seen.append(set())
            elif token[0] in "}]":
                del keys[-1], seen[-1]
            line += token[0].count("\n")
        return lines, list(repeats)

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        value = dict(pairs)
        self._has_repeats |= len(value) < len(pairs)
        return value

    def _constant(self, name: str) -> None:
        position = next(it.start() for it in re.finditer(_TOKEN, self.text) if it[0] == name.lstrip("-"))
        raise json.JSONDecodeError(f"it has {name}, which is no number", self.text, position)


def located(path: str, at: Pointer) -> str:
    """A file's path with a JSON Pointer (RFC 6901) into it."""
    pointer = "".join("/" + key[:_KEY_LENGTH].replace("~", "~0").replace("/", "~1") for key in at)
    return f"{path}#{pointer}" if at else path


def read_json_file(path: Path, limits: Limits) -> Any:
    """A JSON file that the operator names, which may hold whole packages. Raises `Violation` if it is not JSON."""
    max_bytes = SOURCE_GROWTH * limits.package_bytes
    data = bytearray()
    try:
        with path.open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                data += piece
                if max(len(data), os.fstat(file.fileno()).st_size) > max_bytes:
                    raise too_large(limits)
    except OSError as error:
        raise InvalidInput(f"Cannot read {readable(str(path))}: {error.strerror}.") from None
    if has_more_values(data, MAX_VALUES):
        message = f"{readable(path.name)} has over {MAX_VALUES:,} JSON values, which is the limit."
        raise FileTooLarge(message, max_values=MAX_VALUES)
    document = Document(readable(path.name), data, limits)
    if repeats := document.repeats():
        raise Violation(repeats[0])
    return document.value


def has_more_values(text: bytes | bytearray, most: int, step: int = 1 << 20) -> bool:
    """Whether JSON has more than `most` commas and opening brackets outside its strings."""
    found, inside, escaped = 0, 0, False
    if len(text) > most:
        for start in range(0, len(text), step):
            piece = bytes(text[start + escaped : start + step])
            if b"\\" in piece:
                piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            escaped, parts = piece.endswith(b"\\"), piece.split(b'"')
            found += sum(map(b"".join(parts[inside::2]).count, b",[{"))
            inside = (inside + len(parts) - 1) % 2
            if found > most:
                return True
    return False


def read_document(tree: Tree, path: str, limits: Limits) -> Document:
    return Document(path, read_file(tree, path, limits), limits)


def read_file(tree: Tree, path: str, limits: Limits) -> bytes:
    """The file at `path`, which the tree is known to have something at."""
    if tree.leaves_root(path):
        raise leaving_root(path)
    if path not in tree.by_path:
        raise Violation(Finding(path, "It is not a regular file.", rule="Agent Plugins §6.2", fix="Make it a file."))
    file = tree.by_path[path]
    if file.size > limits.document_bytes:
        reason = f"It is larger than {limits.document_bytes:,} bytes, which is the limit."
        raise DocumentTooLarge(
            Finding(path, reason, rule="limits.document_bytes", fix="Move bulky data to another file.")
        )
    return b"".join(tree.read(file))


def decode_text(path: str, data: bytes | bytearray) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        finding = Finding(path, "It is not UTF-8 text.", line=line, rule="UTF-8", fix="Save it as UTF-8.")
        raise Violation(finding) from None


def _is_deeper(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        nested = (it.values() if isinstance(it, dict) else it for it in level if isinstance(it, dict | list))
        level = [item for items in nested for item in items]
    return any(isinstance(it, dict | list) for it in level)


def _syntax_finding(path: str, error: json.JSONDecodeError) -> Finding:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 2]
    line, fix = error.lineno, "Correct the syntax there."
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    if "trailing comma" in error.msg or (before.endswith(",") and after.startswith(("}", "]"))):
        line = line if "trailing comma" in error.msg else before.count("\n") + 1
        cause, fix = "a trailing comma is not allowed", "Remove the comma."
    elif after in ("//", "/*"):
        cause, fix = "a comment is not allowed", "Remove the comment."
    elif after.startswith(("'", "“", "”", "‘")):
        cause, fix = "text must stand in straight double quotes", 'Use " for quotes.'
    elif "\0" in after:
        cause, fix = "it is not UTF-8 text", "Save it as UTF-8."
    elif not error.doc.strip():
        cause, fix = "it is empty", "Write a JSON object into it."
    return Finding(path, f"It is not valid JSON: {cause[0].lower()}{cause[1:]}.", line=line, rule=_JSON, fix=fix)
