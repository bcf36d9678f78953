"""Resolves what a client's manifest declares: paths, files of JSON, and objects written in place."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from plugbox.plugins.findings import Findings, Violation, quoted
from plugbox.plugins.formats.documents import Document, Pointer, read_document
from plugbox.plugins.formats.server_rules import contained
from plugbox.plugins.packages.tree import Tree
from plugbox.settings.limits import Limits

LAYOUT_RULE = "Client layouts"
_MAX_FILES, _MAX_PATTERNS = 8, 16


class Declarations:
    """A package and its manifests: its own, then its marketplace entry. It may have neither."""

    def __init__(self, tree: Tree, manifests: Sequence[Document], limits: Limits, findings: Findings) -> None:
        self.tree, self.manifests, self.limits, self.findings = tree, manifests, limits, findings

    def values(self, field: str) -> list[tuple[Document, Any]]:
        """Each value that a manifest gives `field`, be it one value or a list."""
        given = ((it, it.value[field]) for it in self.manifests if it.value.get(field) is not None)
        return [(it, item) for it, value in given for item in (value if isinstance(value, list) else [value])]

    def paths(self, field: str) -> list[str]:
        """What `field` names in the package. A value that names nothing is skipped."""
        found: list[str] = []
        patterns = 0
        for manifest, value in self.values(field):
            matches = []
            if isinstance(value, str) and "*" in value and (patterns := patterns + 1) <= _MAX_PATTERNS:
                pattern = from_root(value).removeprefix("./").replace("**/", "*")
                matches = [path for path in self.tree.by_path if fnmatchcase(path, pattern)]
            with self.findings.isolating():
                found += matches or [self._path(manifest, field, value)]
        return list(dict.fromkeys(found))

    def tables(self, field: str, defaults: Sequence[str]) -> Iterator[tuple[Document, Pointer, dict[str, Any]]]:
        """The objects for `field`: of the first of `defaults` that exists, then those that a manifest holds or names.

        Each may be wrapped in an object with the key `field`.
        """
        visited: set[str] = set()
        default = [(None, path) for path in defaults if path in self.tree][:1]
        for manifest, value in (*default, *self.values(field)):
            with self.findings.isolating():
                if manifest and isinstance(value, dict):
                    yield _unwrapped(manifest, (field,), value, field)
                elif (path := self._path(manifest, field, value) if manifest else value) not in visited:
                    visited.add(path)
                    if manifest and len(visited) > _MAX_FILES:
                        reason = f"It names more than {_MAX_FILES} files, so {quoted(path)} is not read."
                        raise Violation(manifest.finding((field,), reason, LAYOUT_RULE, "Merge the files."))
                    document = read_document(self.tree, path, self.limits)
                    self.findings.warnings += document.repeats()
                    yield _unwrapped(document, (), document.value, field)

    def _path(self, manifest: Document, field: str, value: object) -> str:
        path = contained(from_root(value), self.tree) if isinstance(value, str) and not value.startswith("/") else None
        if path is None or (path and path not in self.tree):
            reason = f"{quoted(str(value))} is not a path to something in the package."
            raise Violation(manifest.finding((field,), reason, LAYOUT_RULE, "Write a path that starts with ./."))
        return path


def from_root(path: str) -> str:
    """A path that starts with the plugin's root, as one that starts with `./`."""
    return re.sub(r"^\$\{(?:CLAUDE_|CURSOR_)?PLUGIN_ROOT\}/", "./", path)


def _unwrapped(document: Document, at: Pointer, value: object, key: str) -> tuple[Document, Pointer, dict[str, Any]]:
    if isinstance(value, dict) and key in value:
        at, value = (*at, key), value[key]
    if not isinstance(value, dict):
        raise Violation(document.finding(at, "It is not a JSON object.", LAYOUT_RULE, f"Write an object named {key}."))
    return document, at, {name: item for name, item in value.items() if name != "$schema"}
